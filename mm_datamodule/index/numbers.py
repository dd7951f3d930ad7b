"""The index itself: every row's layout as flat arrays."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from mm_datamodule.errors import BadSampleError, MediaError
from mm_datamodule.index.causes import Causes
from mm_datamodule.index.prefix_hashes import SampleHashes
from mm_datamodule.index.row_ids import Ids, RowIdentity
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MEDIA_KINDS
from mm_datamodule.types.layout import Layout
from mm_datamodule.types.notices import NoticeCounts

FORMAT_VERSION = 10
MOST = 2**31 - 1  # rows, and samples, of one dataset

Numbers = NDArray[np.int32]
Arrays = dict[str, NDArray[Any]]
_BY_SAMPLE = ("label_spans", "media_spans", "prefix_hashes")
_BY_ROW = ("identities", "media_ids", "pieces")
_FIELDS = ("samples", *_BY_SAMPLE, "alike", "unreadable", *_BY_ROW)


class MeasuredRow(NamedTuple):
    number: int
    samples: Sequence[Layout] | BadSampleError
    hashes: Sequence[SampleHashes] = ()  # one for each sample, if prefixes are to be shared or the row is one group
    identity: RowIdentity = RowIdentity()


@dataclass(frozen=True, kw_only=True, eq=False)
class RowIndex:
    """The measured rows of a source, or some of them. A row that a filter left out is only in `identities`.

    A row has one sample or several, which lie side by side in `samples`. Other arrays name a sample by its place there.
    Every array is in the order of the rows.
    """

    samples: Numbers  # [samples, 3]: row, tokens, the most tokens that it may take from another sample
    label_spans: Numbers  # [spans, 3]: sample, start, end
    media_spans: Numbers  # [spans, 4]: sample, start, end, place of the kind in MEDIA_KINDS
    prefix_hashes: Numbers  # [hashes, 5]: sample, a prefix's tokens, its media tokens, the two halves of its digest
    alike: Numbers  # [samples], if each row is one group: how many tokens each begins with like the one before it
    unreadable: Numbers  # the bad rows whose media file may be mended while the row stays the same
    identities: Ids  # [rows, 4]: the row, and the first three fields of its `RowIdentity`
    media_ids: Ids  # [items, 2]: row, the fingerprint of one of its distinct media items
    # [pieces, 5], one for each sample of a row that is divided: row, the fields of its `Piece`, the row's whole length
    pieces: Numbers = field(default_factory=lambda: np.zeros((0, 5), np.int32))
    causes: Causes  # why each bad row is bad
    has_video: bool  # whether the numbers depend on the video budget
    highest_id: tuple[int, int] = (0, 0)  # of all its tokens, and a row that has it
    divisible_length: int = 0  # the highest of its layouts'
    notices: NoticeCounts = field(default_factory=NoticeCounts)

    @classmethod
    def from_rows(cls, measured: Iterable[MeasuredRow], has_video: bool) -> Self:
        samples: list[tuple[int, ...]] = []
        labels: list[tuple[int, ...]] = []
        media: list[tuple[int, ...]] = []
        hashed: list[tuple[int, SampleHashes]] = []
        identities: list[tuple[int, ...]] = []
        media_ids: list[tuple[int, int]] = []
        pieces: list[tuple[int, ...]] = []
        errors, highest_id, divisible_length = {}, (0, 0), 0
        for row, layouts, hashes, identity in sorted(measured, key=lambda one: one.number):
            identities.append((row, *identity[:3]))
            media_ids += [(row, item) for item in sorted(identity.media)]
            if isinstance(layouts, BadSampleError):
                errors[row] = layouts
                continue
            hashed += enumerate(hashes, len(samples))
            for part, layout in enumerate(layouts):
                sample, highest_id = len(samples), max(highest_id, (layout.highest_id, row))
                samples.append((row, layout.length, hashes[part].limit if hashes else 0))
                divisible_length = max(divisible_length, layout.divisible_length)
                if layout.piece:
                    pieces.append((row, *layout.piece, layout.divisible_length))
                labels += [(sample, start, end) for start, end in layout.label_spans]
                media += [(sample, start, end, MEDIA_KINDS.index(kind)) for start, end, kind in layout.media_spans]
        return cls(
            samples=np.array(samples, np.int32).reshape(-1, 3),
            label_spans=np.array(labels, np.int32).reshape(-1, 3),
            media_spans=np.array(media, np.int32).reshape(-1, 4),
            prefix_hashes=_table_of_hashes(hashed),
            alike=np.array([hashes.alike for _, hashes in hashed if hashes.alike is not None], np.int32),
            unreadable=np.array([row for row, error in errors.items() if isinstance(error, MediaError)], np.int32),
            identities=np.array(identities, np.int64).reshape(-1, 4),
            media_ids=np.array(media_ids, np.int64).reshape(-1, 2),
            pieces=np.array(pieces, np.int32).reshape(-1, 5),
            causes=Causes.of({row: str(error) for row, error in errors.items()}),
            has_video=has_video,
            highest_id=highest_id,
            divisible_length=divisible_length,
        )

    @staticmethod
    def join(parts: Sequence["RowIndex"]) -> "RowIndex":
        """Join indexes of different rows, which may come in any order."""
        pieces = list(end_to_end(parts))
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return RowIndex(
            **fields_of(_in_row_order(arrays)),
            has_video=any(part.has_video for part in parts),
            highest_id=max(part.highest_id for part in parts),
            divisible_length=max(part.divisible_length for part in parts),
            notices=NoticeCounts.join(part.notices for part in parts),
        )

    @property
    def arrays(self) -> Arrays:
        arrays = {name: getattr(self, name) for name in _FIELDS}
        return dict(arrays, bad_rows=self.causes.rows, cause_ends=self.causes.ends, cause_text=self.causes.text)

    @property
    def ids(self) -> Ids:
        return self.identities[:, 1]

    @cached_property
    def digests(self) -> "IndexDigests":
        hasher = IndexHasher()
        hasher.add(self.arrays)
        return hasher.result()

    @property
    def digest(self) -> str:
        return self.digests.everything

    def block(self, start: int, stop: int, *, renumber: bool = True) -> "RowIndex":
        """Return a copy of the rows from `start` to `stop`, without notices. They count from 0 in it."""
        start, stop, arrays = int(start), int(stop), self.arrays

        def between(name: str, low: int, high: int) -> tuple[int, int]:
            keys = arrays[name] if arrays[name].ndim == 1 else arrays[name][:, 0]
            first = bisect_left(keys, low)  # np.searchsorted would copy the whole column
            last = bisect_left(keys, high, first)
            self._check(name, max(first - 1, 0), last + 1)  # if the neighbours are sound, the search was right
            return first, last

        first, last = between("samples", start, stop)
        first_bad, last_bad = between("bad_rows", start, stop)
        self._check("cause_ends", max(first_bad - 1, 0), last_bad)
        text_start, text_end = (int(self.causes.ends[bad - 1]) if bad else 0 for bad in (first_bad, last_bad))
        places = {
            "samples": (first, last),
            **{name: between(name, first, last) for name in _BY_SAMPLE},
            "alike": (first, last),
            **{name: between(name, start, stop) for name in ("unreadable", *_BY_ROW)},
            "bad_rows": (first_bad, last_bad),
            "cause_ends": (first_bad, last_bad),
            "cause_text": (text_start, text_end),
        }
        for name in ("alike", "cause_text"):
            self._check(name, *places[name])
        own = {name: arrays[name][begin:end].copy() for name, (begin, end) in places.items()}
        for name in _BY_SAMPLE:
            own[name][:, 0] -= first
        own["cause_ends"] -= text_start
        if renumber:
            for rows in (
                own["samples"][:, 0],
                own["unreadable"],
                own["bad_rows"],
                *(own[name][:, 0] for name in _BY_ROW),
            ):
                rows -= start
        return RowIndex(**fields_of(own), has_video=self.has_video, highest_id=self.highest_id)

    def pieces_of(self, row: int) -> Numbers:
        """Return the `Piece` of each of a row's samples, or none if the row is not divided."""
        first, last = (bisect_left(self.pieces[:, 0], number) for number in (row, row + 1))
        self._check("pieces", max(first - 1, 0), last + 1)
        return self.pieces[first:last, 1:4]

    def without_unreadable(self) -> "RowIndex":
        kept = np.setdiff1d(self.causes.rows, self.unreadable).tolist()
        identities = self.identities[~np.isin(self.identities[:, 0], self.unreadable)]
        causes = Causes.of({row: self.causes[row] for row in kept})
        return replace(self, unreadable=self.unreadable[:0], identities=identities, causes=causes)

    def _check(self, name: str, start: int, stop: int) -> None:
        """Raise if these entries of an array are damaged, which only those in a file can be."""


class IndexDigests(NamedTuple):
    everything: str
    ids: str  # of the rows' ids in their order, which no model or setting changes
    tokens: str  # of each sample's length, labels and media


class IndexHasher:
    """Takes an index's arrays piece by piece. The digests do not depend on where they are cut."""

    def __init__(self) -> None:
        self._hashers = {name: xxh3_128() for name in ("ids", "lengths", *_FIELDS, "bad_rows")}

    def add(self, arrays: Arrays) -> None:
        arrays = arrays | {"ids": arrays["identities"][:, 1], "lengths": arrays["samples"][:, :2]}
        for name, hasher in self._hashers.items():
            hasher.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)

    def result(self) -> IndexDigests:
        each = {name: hasher.hexdigest() for name, hasher in self._hashers.items()}
        tokens = digest(each["lengths"], each["label_spans"], each["media_spans"])
        return IndexDigests(digest(*each.values()), each["ids"], tokens)


def end_to_end(parts: Iterable[RowIndex]) -> Iterator[Arrays]:
    """Yield each part's arrays as they are to lie behind those of the parts before it."""
    samples = text = 0
    for part in parts:
        arrays = part.arrays
        for name in _BY_SAMPLE:
            if samples and len(arrays[name]):
                arrays[name] = arrays[name].copy()
                arrays[name][:, 0] += samples
        arrays["cause_ends"] = arrays["cause_ends"] + text
        samples, text = samples + len(part.samples), text + len(part.causes.text)
        yield arrays


def fields_of(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Undo `RowIndex.arrays`."""
    causes = Causes(arrays["bad_rows"], arrays["cause_ends"], arrays["cause_text"])
    return {name: arrays[name] for name in _FIELDS} | {"causes": causes}


def _in_row_order(arrays: Arrays) -> Arrays:
    rows, bad = arrays["samples"][:, 0], arrays["bad_rows"]
    if (rows[1:] < rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        places = np.argsort(order)
        arrays["samples"] = arrays["samples"][order]
        if len(arrays["alike"]):
            arrays["alike"] = arrays["alike"][order]
        for name in _BY_SAMPLE:
            arrays[name][:, 0] = places[arrays[name][:, 0]]
            arrays[name] = arrays[name][np.argsort(arrays[name][:, 0], kind="stable")]
    for name in _BY_ROW:
        if (arrays[name][1:, 0] < arrays[name][:-1, 0]).any():
            arrays[name] = arrays[name][np.argsort(arrays[name][:, 0], kind="stable")]
    if (bad[1:] < bad[:-1]).any():
        texts = np.split(arrays["cause_text"], arrays["cause_ends"][:-1])
        order = np.argsort(bad)
        arrays["bad_rows"] = bad[order]
        arrays["cause_ends"] = np.diff(arrays["cause_ends"], prepend=0)[order].cumsum()
        arrays["cause_text"] = np.concatenate([texts[place] for place in order])
        arrays["unreadable"].sort()
    return arrays


def _table_of_hashes(hashed: Sequence[tuple[int, SampleHashes]]) -> Numbers:
    counts = [len(hashes.depths) for _, hashes in hashed]
    table = np.empty((sum(counts), 5), np.int32)
    if len(table):
        table[:, 0] = np.repeat([sample for sample, _ in hashed], counts)
        table[:, 1] = [depth for _, hashes in hashed for depth in hashes.depths]
        table[:, 2] = [depth for _, hashes in hashed for depth in hashes.media_depths]
        table[:, 3:] = np.concatenate([hashes.digests for _, hashes in hashed]).view(np.int32).reshape(-1, 2)
    return table
