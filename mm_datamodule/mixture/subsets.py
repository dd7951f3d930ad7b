"""Fixed choices of rows, for `#`.

Each row's number is hashed, and the rows with the lowest hashes are chosen. So a larger choice holds every smaller
one, and no random generator is involved whose stream a new numpy might change. Changing a constant here would change
users' subsets.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.types.counts import Mask

Rows = NDArray[np.integer[Any]]
_Ranks = NDArray[np.uint64]

_SEED = 1
_BLOCK = 2**15  # rows hashed at a time, to stay in the processor's cache
_BIN_BITS = 16


@dataclass(frozen=True, kw_only=True)
class RowSet:
    """`count` rows of a dataset, taken from a pool of them. It lists no rows, so it is small however many they are."""

    size: int  # all the dataset's rows
    count: int  # more than the pool has if some rows are taken several times
    head: bool = False  # whether the pool's first rows are taken, or a scattered choice
    among: Mask | None = None  # the pool, if it is not all rows
    preferred: Mask | None = None  # rows to take first: a run keeps its subset, wherever edits have moved the rows

    @classmethod
    def of(cls, pool: Mask) -> Self:
        return cls(size=pool.size, count=pool.count(), among=pool)

    @cached_property
    def pool(self) -> int:
        return self.size if self.among is None else self.among.count()

    def __len__(self) -> int:
        return self.count

    def taking(self, count: int, *, head: bool = False) -> Self:
        return replace(self, count=count, head=head and count < self.pool)

    def distinct(self) -> Self:
        return self if self.count <= self.pool else self.taking(self.pool)

    def layers(self) -> list[tuple[Self, int]]:
        """Return sets of distinct rows, and how often each is taken. 250 of 100 rows are all twice, and 50 once."""
        if self.count <= self.pool:
            return [(self, 1)]
        times, extra = divmod(self.count, self.pool)
        return [(self.distinct(), times), *([(self.taking(extra), 1)] if extra else [])]

    def holds(self, rows: Rows) -> NDArray[np.bool_]:
        """Tell which of these rows are in the set. The first call takes time in proportion to the dataset's size."""
        if not self.count:
            return np.zeros(len(rows), np.bool_)
        held = self._in_pool(rows)
        return held if self.count >= self.pool else held & (self._rank(rows) <= self._last_taken)

    def known_mask(self) -> Mask | None:
        """Return the distinct rows, if that needs no pass over them."""
        pool = ~Mask.empty(self.size) if self.among is None else self.among
        if self.count >= self.pool:
            return pool
        kept = None if self.preferred is None else self.preferred & pool
        return kept if kept is not None and kept.count() == self.count else None

    def mask(self) -> Mask:
        return Mask.where(self.size, self.holds)

    def array(self) -> NDArray[np.int32]:
        """List the rows in file order, each as often as it is taken."""
        rows = np.arange(self.size, dtype=np.int32)
        return np.repeat(rows, sum(layer.holds(rows) * times for layer, times in self.layers()))

    def _in_pool(self, rows: Rows) -> NDArray[np.bool_]:
        return np.ones(len(rows), np.bool_) if self.among is None else self.among[np.minimum(rows, self.size - 1)]

    def _rank(self, rows: Rows) -> _Ranks:
        ranks = rows.astype(np.uint64) << np.uint64(32) if self.head else hashed(rows, _SEED)
        if self.preferred is None:
            return ranks
        return np.asarray((~self.preferred[rows]).astype(np.uint64) << np.uint64(63) | ranks >> np.uint64(1))

    @cached_property
    def _last_taken(self) -> np.uint64:
        return _nth_lowest(self.count, self.size, lambda rows: self._rank(rows[self._in_pool(rows)]))


def _nth_lowest(n: int, size: int, ranks_of: Callable[[Rows], _Ranks]) -> np.uint64:
    """Find the rank in two passes and little memory: first the bin of its top bits, and then its place in that bin."""

    def blocks() -> Iterator[tuple[_Ranks, Rows]]:
        for start in range(0, size, _BLOCK):
            ranks = ranks_of(np.arange(start, min(start + _BLOCK, size)))
            yield ranks, (ranks >> np.uint64(64 - _BIN_BITS)).astype(np.int64)

    counts = np.zeros(1 << _BIN_BITS, np.int64)
    for _, bins in blocks():
        np.add.at(counts, bins, 1)
    wanted = int(np.searchsorted(counts.cumsum(), n))
    within = np.sort(np.concatenate([ranks[bins == wanted] for ranks, bins in blocks()]))
    return np.uint64(within[n - 1 - counts[:wanted].sum()])


def hashed(rows: Rows, seed: int) -> _Ranks:
    """Apply splitmix64. It is one-to-one, so distinct rows never tie."""
    values = rows.astype(np.uint64)
    values += np.uint64(seed)
    values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
