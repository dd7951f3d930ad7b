"""Sorting units onto lines with flat memory, and keeping large lines in the cache, where all ranks map one copy."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.cache import CHECKED_AT_ONCE, IndexFolder
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.planning.arrays import Ints, running_totals, sorted_order
from mm_datamodule.planning.lines import SAMPLE, SIDE, Line, Sorting, Units
from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter, DamagedFileError
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError

log = logging.getLogger(__name__)
FEWEST_STORED_ROWS = 1 << 14  # fewer are sorted in a few milliseconds


class Unsorted:
    """A line in the making. A counting sort reads its units twice: here to count them, and later to place them."""

    def __init__(self, blocks: Callable[[], Iterable[Units]], sorting: Sorting, first: Iterable[Units] | None = None):
        """`first` stands in for the first pass over `blocks`, if the caller has more to do in that."""
        self._blocks, self._sorting = blocks, sorting
        counts = np.zeros(0, np.int64)
        for units in blocks() if first is None else first:
            more = np.bincount(sorting.lengths(units), minlength=len(counts))
            more[: len(counts)] += counts
            counts = more
        self.lengths: Ints = np.flatnonzero(counts)
        self.ends: Ints = counts[self.lengths].cumsum()
        self.size = int(counts.sum())

    def sort_into(self, target: Units) -> None:
        free = np.append(0, self.ends[:-1])  # the next place for each length
        for units in filter(len, self._blocks()):
            bins = np.searchsorted(self.lengths, self._sorting.lengths(units))
            counts = np.bincount(bins, minlength=len(free))
            places = np.repeat(free - running_totals(counts)[:-1], counts) + np.arange(len(units))
            # As plain bytes, records move several times as fast.
            _as_bytes(target)[places] = _as_bytes(units)[sorted_order(bins)]
            free += counts


def _as_bytes(units: Units) -> NDArray[np.void]:
    return units.reshape(-1).view(np.dtype((np.void, units.strides[0])))


@dataclass(frozen=True)
class Draft:
    lines: Sequence[Unsorted]
    notes: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)


class Shelved(NamedTuple):
    lines: tuple[Line, ...]
    notes: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]  # not checked for damage, since that takes time with their size
    file: ArrayFile | None = None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return self.file.checked(name, start, stop) if self.file else self.arrays[name][start:stop]


def is_stored(dataset: OpenDataset) -> bool:
    return dataset.source.key is not None and len(dataset.source) >= FEWEST_STORED_ROWS


class Shelf:
    """One dataset's lines. They derive from its index, and lie beside it."""

    def __init__(self, dataset: OpenDataset, cache_dir: Path) -> None:
        self._name, self._shape = dataset.name, (SIDE, 2) if dataset.has_pairs else (SAMPLE, 1)
        self._folder = IndexFolder(dataset, cache_dir).path if is_stored(dataset) else None
        self._open: dict[str, Shelved] = {}

    def get(self, key: str, draft: Callable[[], Draft]) -> Shelved:
        """Return the lines that are kept under a key, which must cover all that `draft` depends on."""
        if key not in self._open:
            self._open[key] = self._stored(key, draft) or self._in_memory(draft())
        return self._open[key]

    def _stored(self, key: str, draft: Callable[[], Draft]) -> Shelved | None:
        if self._folder is None:
            return None
        file = CacheFile(self._folder / f"lines-{key}.arrays", f"the sorted rows of {self._name!r}")
        try:
            try:
                stored = ArrayFile(file.find_or_write(lambda output: self._write(draft(), output)))
                if stored.size <= CHECKED_AT_ONCE:  # in a larger one, the worker that loads a damaged unit notices
                    stored.check_all()
            except DamagedFileError:
                file.report_damage()
                file.remove()
                stored = ArrayFile(file.write(lambda output: self._write(draft(), output)))
        except UnwritableCacheError as error:
            log.warning("Each rank sorts the rows of %r for itself, and holds them in memory. %s", self._name, error)
            return None
        arrays, checked = stored.arrays, stored.checked
        lines = (
            Line(items=arrays[f"units{n}"], lengths=checked(f"lengths{n}"), ends=checked(f"ends{n}"))
            for n in range(sum(name.startswith("units") for name in arrays))
        )
        return Shelved(tuple(lines), stored.notes, arrays, stored)

    def _write(self, draft: Draft, output: BinaryIO) -> None:
        dtype, sides = self._shape
        arrays, shapes = dict(draft.arrays), {}
        for n, line in enumerate(draft.lines):
            arrays |= {f"lengths{n}": line.lengths, f"ends{n}": line.ends}
            shapes[f"units{n}"] = dtype, (line.size, sides)
        writer = ArrayWriter(output, {**{name: (one.dtype, one.shape) for name, one in arrays.items()}, **shapes})
        for name, array in arrays.items():
            writer.append(name, array)
        for name, line in zip(shapes, draft.lines, strict=True):
            line.sort_into(writer.mapped(name))
        writer.finish(draft.notes)

    def _in_memory(self, draft: Draft) -> Shelved:
        (dtype, sides), lines = self._shape, []
        for line in draft.lines:
            line.sort_into(units := np.zeros((line.size, sides), dtype))
            lines.append(Line(items=units, lengths=line.lengths, ends=line.ends))
        return Shelved(tuple(lines), draft.notes, draft.arrays)
