"""Which rows a run's progress counts, so that they can be found again after the data is edited.

A checkpoint lists each row's id. For a very large dataset it has only a digest of each file's ids, which is enough to
follow files that are added, removed or appended to.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from mm_datamodule.errors import DataError
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.row_ids import NO_ID, Ids
from mm_datamodule.planning.arrays import Ints
from mm_datamodule.storage.array_text import array_as_text, array_from_text
from mm_datamodule.types.counts import Counts, Mask

MOST_LISTED_ROWS = 10_000_000
_ID_BYTES = 7  # as text, that is under ten bytes a row. Among ten million rows, one in seven billion is mistaken
_PROBES = 16  # ids of each file of a very large dataset, which tell a file that was edited from one that was removed
_BLOCK = 1 << 18  # saved digests depend on it

Flags = NDArray[np.bool_]


def mask_as_text(mask: Mask) -> str:
    return array_as_text(mask.bits) if mask else ""


def mask_from_text(text: str, size: int) -> Mask:
    return Mask(size, array_from_text(text)) if text else Mask.empty(size)


def counts_as_text(counts: Counts) -> list[str]:
    return list(map(mask_as_text, counts.planes))


def counts_from_text(texts: list[str], size: int) -> Counts:
    return Counts(size, (mask_from_text(text, size) for text in texts))


@dataclass(frozen=True, kw_only=True, eq=False)
class RowList:
    size: int
    samples: int
    digests: tuple[str, str]  # of the rows' ids, and of their samples' tokens
    details: Callable[[], dict[str, Any]]  # plain values. A live dataset's are made only once they are saved

    @classmethod
    def of(cls, dataset: IndexedDataset) -> Self:
        index = dataset.index
        digests = index.digests.ids, index.digests.tokens
        return cls(
            size=dataset.size, samples=len(index.samples), digests=digests, details=cache(partial(_details, dataset))
        )

    @classmethod
    def read(cls, plain: dict[str, Any]) -> Self:
        ids, tokens = plain["digests"]
        return cls(size=plain["size"], samples=plain["samples"], digests=(ids, tokens), details=lambda: plain)

    def plain(self) -> dict[str, Any]:
        return self.details() | {"size": self.size, "samples": self.samples, "digests": list(self.digests)}

    @property
    def lists_ids(self) -> bool:
        return "ids" in self.details()

    def ids(self) -> Ids:
        """Return the part of each id that is saved."""
        whole = np.zeros((self.size, 8), np.uint8)
        whole[:, :_ID_BYTES] = array_from_text(self.details()["ids"]).reshape(-1, _ID_BYTES)
        return whole.view("<i8")[:, 0]

    def parts(self) -> Ints:
        """Return how many samples each row has."""
        return counts_from_text(self.details()["parts"], self.size).array().astype(np.int32)

    def only(self, rows: Ints) -> "RowList":
        parts = self.parts()[rows]
        details = {"ids": _ids_as_text(self.ids()[rows]), "parts": counts_as_text(Counts.of(parts)), "unreadable": ""}
        return RowList(size=len(rows), samples=int(parts.sum()), digests=("", ""), details=lambda: details)

    def is_mended_in(self, dataset: IndexedDataset) -> bool:
        """Whether the dataset has these rows, and differs only in that some of their media have become readable."""
        if dataset.size != self.size or dataset.index.digests.ids == self.digests[0]:
            return False
        return bool(self.details()["unreadable"]) and self._digest(dataset.index.ids, 0) == self.details()["all_ids"]

    def find(self, wanted: Ints, dataset: IndexedDataset, free: Flags) -> tuple[Ints, Ints]:
        """Find rows among the dataset's `free` ones, and return their numbers here and there.

        Of equal rows, those that `wanted` lists first are found first.
        """
        if self.digests[0] == dataset.index.digests.ids:
            return wanted[free[wanted]], wanted[free[wanted]]
        if self.lists_ids:
            return _equal_ids(self.ids(), wanted, dataset.index.ids & (1 << 8 * _ID_BYTES) - 1, np.flatnonzero(free))
        there = self._find_files(wanted, dataset)[wanted]
        is_found = (there >= 0) & free[there]
        return wanted[is_found], there[is_found]

    def _find_files(self, wanted: Ints, dataset: IndexedDataset) -> Ints:
        """Return each row's number in the dataset, or -1 if its file is not there or has no `wanted` row."""
        ids, starts = dataset.index.ids, np.array([start for start, _ in _files_of(dataset)], np.int64)
        found, is_new = np.full(self.size, -1, np.int32), np.ones(len(ids), np.bool_)
        is_wanted = np.zeros(self.size, np.bool_)
        is_wanted[wanted] = True
        files, missing = self.details()["files"], []
        for file, (first, stop) in zip(files, pairwise([0, *accumulate(one["rows"] for one in files)]), strict=True):
            if not is_wanted[first:stop].any():
                continue
            start = self._start_of(file, first, ids, starts[is_new[starts]])
            if start is None:
                missing.append(file)
            else:
                found[first:stop] = np.arange(start, start + file["rows"])
                is_new[start : start + file["rows"]] = False
        if missing and _has_remains_of(missing, ids[is_new]):
            raise DataError(
                f"Dataset {dataset.name!r} has rows of files that have been edited. Past {MOST_LISTED_ROWS:,} rows, a "
                "checkpoint can follow only files that are added, removed or appended to. Undo the edit, and leave "
                'rows out with `exclude`. Or set on_changed_data="restart".'
            )
        found[self._unreadable().array()] = -1
        return found

    def _start_of(self, file: dict[str, Any], first: int, ids: Ids, starts: Ints) -> int | None:
        """Return the one of `starts` at which `ids` have a saved file's rows. Its first row was number `first`."""
        count, (offset, probe) = file["rows"], file["probes"][0]
        fitting = starts[starts + count <= len(ids)]
        likely: list[int] = fitting[ids[fitting + offset] == probe].tolist()
        return next((start for start in likely if self._digest(ids[start : start + count], first) == file["ids"]), None)

    def _unreadable(self) -> Mask:
        return mask_from_text(self.details()["unreadable"], self.size)

    def _digest(self, ids: Ids, first: int) -> str:
        """Digest the ids as they were when the rows from `first` on were saved, with the same ones unreadable."""
        return _digest_of(ids, first, self._unreadable() if self.details()["unreadable"] else None)


def _details(dataset: IndexedDataset) -> dict[str, Any]:
    index, unreadable = dataset.index, Mask.empty(dataset.size)
    unreadable.flip(index.unreadable)
    details = {"parts": counts_as_text(parts_of(dataset)), "unreadable": mask_as_text(unreadable)}
    if unreadable:
        details["all_ids"] = _digest_of(index.ids)
    if dataset.size <= MOST_LISTED_ROWS:
        return details | {"ids": _ids_as_text(index.ids)}
    return details | {"files": [_file_details(index.ids[start:stop]) for start, stop in _files_of(dataset)]}


def parts_of(dataset: IndexedDataset) -> Counts:
    """Return how many samples each row has."""
    rows, planes = dataset.index.samples[:, 0], list[Mask]()
    for start in range(0, dataset.size, _BLOCK):
        stop = min(start + _BLOCK, dataset.size)
        own_rows = rows[bisect_left(rows, start) : bisect_left(rows, stop)]
        own = Counts.of(np.bincount(own_rows - start, minlength=stop - start))
        planes += (Mask.empty(dataset.size) for _ in own.planes[len(planes) :])
        for plane, part in zip(planes, own.planes, strict=False):
            plane.bits[start // 8 : (start + _BLOCK) // 8] = part.bits
    return Counts(dataset.size, planes)


def _files_of(dataset: IndexedDataset) -> Iterator[tuple[int, int]]:
    """Yield each file's first row, and the row after its last."""
    locate, start = dataset.dataset.source.locate, 0
    while start < dataset.size:
        name = locate(start)[0]
        stop = bisect_left(range(dataset.size), True, start, key=lambda row: locate(row)[0] != name)
        yield start, stop
        start = stop


def _file_details(ids: Ids) -> dict[str, Any]:
    places = np.unique(np.linspace(0, len(ids) - 1, _PROBES, dtype=int)).tolist()
    probes = sorted(([place, int(ids[place])] for place in places), key=lambda probe: probe[1] == NO_ID)
    return {"rows": len(ids), "ids": _digest_of(ids), "probes": probes}


def _has_remains_of(files: list[dict[str, Any]], ids: Ids) -> bool:
    """Whether `ids` have some of a file's probes, so that it was edited and not removed. One may be a duplicate."""
    probes = [np.array([probe for _, probe in file["probes"] if probe != NO_ID], np.int64) for file in files]
    remaining = ids[np.isin(ids, np.concatenate(probes))]
    return any(np.isin(own, remaining).sum() >= min(len(own), 2) for own in probes if len(own))


def _digest_of(ids: Ids, first: int = 0, unreadable: Mask | None = None) -> str:
    digests = ""
    for start in range(0, len(ids), _BLOCK):
        block = ids[start : start + _BLOCK].copy()
        if unreadable is not None:
            block[unreadable[first + start + np.arange(len(block))]] = NO_ID
        digests += xxh3_64_hexdigest(block.data)
    return xxh3_64_hexdigest(digests.encode())


def _ids_as_text(ids: Ids) -> str:
    return array_as_text(np.ascontiguousarray(ids, "<i8").view(np.uint8).reshape(-1, 8)[:, :_ID_BYTES].ravel())


def _equal_ids(ids: Ids, rows: Ints, other_ids: Ids, other_rows: Ints) -> tuple[Ints, Ints]:
    """Pair the n-th of `rows` that has some id with the n-th of `other_rows` that has it."""
    rows, other_rows = rows[ids[rows] != NO_ID], other_rows[np.argsort(other_ids[other_rows], kind="stable")]
    rows = rows[np.argsort(ids[rows], kind="stable")]
    mine, theirs = ids[rows], other_ids[other_rows]
    places = np.searchsorted(theirs, mine) + np.arange(len(mine)) - np.searchsorted(mine, mine)
    is_found = np.append(theirs, NO_ID)[np.minimum(places, len(theirs))] == mine
    return rows[is_found], other_rows[places[is_found]]
