"""Fixed choices of rows, for `#` and for `val_fraction`.

Each row's number is hashed, and the rows with the lowest hashes are chosen. So a larger choice holds every smaller
one, and no random generator is involved whose stream a new numpy might change. Changing a constant here would move
rows between users' training and validation sets.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import ConfigError
from mm_datamodule.types.checks import is_number

Rows = NDArray[np.integer[Any]]
_Ranks = NDArray[np.uint64]

_SUBSET_SEED, _HOLD_OUT_SEED = 1, 2**40  # far apart, so that the two choices are unrelated
_BLOCK = 2**15  # rows hashed at a time, to stay in the processor's cache
_BIN_BITS = 16


@dataclass(frozen=True, kw_only=True)
class RowSet:
    """Some of a dataset's rows, described by a few numbers however many they are.

    `val_fraction` first divides the rows in two. One side is the pool, and `count` rows are taken from the pool.
    """

    size: int  # all the dataset's rows
    held_out: int = 0  # how many of them are for validation
    validation: bool = False  # whether the pool is those, or all the others
    count: int  # more than the pool has if some rows are taken several times
    head: bool = False  # whether the pool's first rows are taken, or a scattered choice

    @classmethod
    def pool_of(cls, size: int, val_fraction: float = 0.0, *, validation: bool = False) -> Self:
        """Return one side of a dataset. The nearest whole number of rows is held out, at least one and never all."""
        if not is_number(val_fraction) or not 0 <= float(val_fraction) < 1:
            raise ConfigError(f"val_fraction must be at least 0 and below 1, such as 0.02, not {val_fraction!r}.")
        nearest = math.floor(Fraction(str(val_fraction)) * size + Fraction(1, 2))
        held_out = max(min(max(nearest, 1), size - 1), 0) if val_fraction else 0
        return cls(
            size=size, held_out=held_out, validation=validation, count=held_out if validation else size - held_out
        )

    @property
    def pool(self) -> int:
        return self.held_out if self.validation else self.size - self.held_out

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

    def array(self) -> NDArray[np.int32]:
        """List the rows in file order, each as often as it is taken."""
        rows = np.arange(self.size, dtype=np.int32)
        if self.count <= self.pool:
            return rows[self.holds(rows)]
        return np.repeat(rows, sum(layer.holds(rows) * times for layer, times in self.layers()))

    def _in_pool(self, rows: Rows) -> NDArray[np.bool_]:
        if not self.held_out:
            return np.full(len(rows), not self.validation)
        in_pool: NDArray[np.bool_] = (_hashed(rows, _HOLD_OUT_SEED) <= self._last_held_out) == self.validation
        return in_pool

    def _rank(self, rows: Rows) -> _Ranks:
        return rows.astype(np.uint64) << np.uint64(32) if self.head else _hashed(rows, _SUBSET_SEED)

    @cached_property
    def _last_held_out(self) -> np.uint64:
        return _nth_lowest(self.held_out, self.size, partial(_hashed, seed=_HOLD_OUT_SEED))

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


def _hashed(rows: Rows, seed: int) -> _Ranks:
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
