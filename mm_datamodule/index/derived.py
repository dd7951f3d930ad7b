"""What is derived from an index, such as its sorted groups. If that is large, all ranks map one copy in the cache."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.cache import CHECKED_AT_ONCE, IndexFolder
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.planning import PLANNER_VERSION
from mm_datamodule.planning.groups import SAMPLE, CountingSort, Groups, SortedGroups
from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter, DamagedFileError
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError
from mm_datamodule.storage.digests import digest

log = logging.getLogger(__name__)
FEWEST_STORED_ROWS = 1 << 14  # fewer are sorted in a few milliseconds


@dataclass(frozen=True, kw_only=True)
class Draft:
    sorts: Sequence[CountingSort] = ()
    notes: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)


class Derived(NamedTuple):
    key: str  # of its inputs
    groups: tuple[SortedGroups, ...]  # one for each of the draft's sorts
    notes: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]  # not checked for damage, since that takes time with their size
    file: ArrayFile | None = None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return self.file.checked(name, start, stop) if self.file else self.arrays[name][start:stop]


def is_stored(datasets: Sequence[OpenDataset]) -> bool:
    sources = [dataset.source for dataset in datasets]
    return any(source.key is not None for source in sources) and sum(map(len, sources)) >= FEWEST_STORED_ROWS


class DerivedCache:
    """Keeps what is derived from some datasets, beside the index of the first that has one."""

    def __init__(self, datasets: Sequence[OpenDataset], cache_dir: Path) -> None:
        self._name, self._folder = datasets[0].name, None
        if is_stored(datasets):
            self._folder = IndexFolder(next(one for one in datasets if one.source.key is not None), cache_dir).path
        self._open: dict[str, Derived] = {}

    def get(self, kind: str, inputs: object, draft: Callable[[], Draft]) -> Derived:
        """`repr(inputs)` must cover all that `draft` depends on, and be the same on every machine."""
        key = f"{kind}-{digest(repr((PLANNER_VERSION, inputs)), length=24)}"
        if key not in self._open:
            self._open[key] = self._stored(key, draft) or _in_memory(key, draft())
        return self._open[key]

    def _stored(self, key: str, draft: Callable[[], Draft]) -> Derived | None:
        if self._folder is None:
            return None
        file = CacheFile(self._folder / f"{key}.arrays", f"the sorted rows of {self._name!r}")
        try:
            try:
                stored = ArrayFile(file.find_or_write(lambda output: _write(draft(), output)))
                if stored.size <= CHECKED_AT_ONCE:  # in a larger one, the worker that loads a damaged sample notices
                    stored.check_all()
            except DamagedFileError:
                file.report_damage()
                file.remove()
                stored = ArrayFile(file.write(lambda output: _write(draft(), output)))
        except UnwritableCacheError as error:
            log.warning("Each rank sorts the rows of %r for itself, and holds them in memory. %s", self._name, error)
            return None
        groups = (
            SortedGroups(
                groups=Groups(stored.arrays[f"samples{n}"], stored.arrays[f"offsets{n}"]),
                lengths=stored.checked(f"lengths{n}"),
                ends=stored.checked(f"ends{n}"),
                sample_count=count,
            )
            for n, count in enumerate(stored.notes["sample_counts"])
        )
        return Derived(key, tuple(groups), stored.notes, stored.arrays, stored)


def _write(draft: Draft, output: BinaryIO) -> None:
    arrays, shapes = dict(draft.arrays), dict[str, Any]()
    for n, sort in enumerate(draft.sorts):
        arrays |= {f"lengths{n}": sort.lengths, f"ends{n}": sort.ends}
        shapes |= {f"samples{n}": (SAMPLE, sort.shape[0]), f"offsets{n}": (np.int32, sort.shape[1])}
    writer = ArrayWriter(output, {name: (one.dtype, one.shape) for name, one in arrays.items()} | shapes)
    for name, array in arrays.items():
        writer.append(name, array)
    for n, sort in enumerate(draft.sorts):
        sort.sort_into(Groups(writer.mapped(f"samples{n}"), writer.mapped(f"offsets{n}")))
    writer.finish({**draft.notes, "sample_counts": [sort.sample_count for sort in draft.sorts]})


def _in_memory(key: str, draft: Draft) -> Derived:
    return Derived(key, tuple(sort.in_memory() for sort in draft.sorts), draft.notes, draft.arrays)
