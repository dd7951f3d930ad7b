"""Sorting, shuffling and ragged arrays, with the same results on every CPU and numpy version.

numpy promises a stable stream for its bit generators but not for `Generator`'s methods, so all randomness here is
raw bits. Its fast sorts order ties differently from CPU to CPU, so they are only given keys that are all distinct.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
RandomBits = np.random.PCG64

_CHUNK = 1 << 15  # temporaries of this size stay in the CPU's cache


class Purpose(IntEnum):
    """Each use of a seed has a stream of its own."""

    SLOTS = 0
    EPOCH = 1
    ORDER = 3
    BALANCE = 4


def random_bits(seed: int, purpose: int, number: int = 0, *more: int) -> RandomBits:
    return RandomBits(np.random.SeedSequence(seed, spawn_key=(int(purpose), number, *more)))


def random_below(bound: int, count: int, bits: RandomBits) -> Ints:
    return (bits.random_raw(count) % np.uint64(bound)).astype(np.int64)


def sorted_order(keys: Ints, bits: RandomBits | None = None) -> Ints:
    """Return the argsort of `keys`, which are 0 to 2**32. Ties are shuffled with `bits`, or else keep their order.

    Key, random bits and position share one 64-bit word, so this is one in-place sort of distinct values.
    """
    key_bits, position_bits = max(1, int(keys.max(initial=0)).bit_length()), len(keys).bit_length()
    words = np.empty(len(keys), np.uint64)
    for start in range(0, len(keys), _CHUNK):
        chunk = keys[start : start + _CHUNK].astype(np.uint64) << np.uint64(64 - key_bits)
        if bits is not None:
            chunk |= bits.random_raw(len(chunk)) >> np.uint64(key_bits + position_bits) << np.uint64(position_bits)
        words[start : start + _CHUNK] = chunk | np.arange(start, start + len(chunk), dtype=np.uint64)
    words.sort()
    words &= np.uint64((1 << position_bits) - 1)
    return words.astype(np.int32)


def permutation(count: int, bits: RandomBits) -> Ints:
    return sorted_order(np.zeros(count, np.int8), bits)


def round_up(lengths: Ints, multiple: int) -> Ints:
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple


def running_totals(counts: Ints) -> Ints:
    """Return the cumulative sums with a zero in front, so that [2, 3] gives [0, 2, 5]."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Join `range(start, start + count)` for each pair, so that [0, 7] and [2, 3] give [0, 1, 7, 8, 9]."""
    joined = np.repeat((starts - running_totals(counts)[:-1]).astype(np.int32), counts)
    joined += np.arange(len(joined), dtype=np.int32)
    return joined


def fill_greedily(gains: Ints, target: int) -> NDArray[np.bool_]:
    """Choose positive gains, the greatest first, for as long as their sum stays within the target."""
    chosen = np.zeros(len(gains), np.bool_)
    left = np.flatnonzero(gains > 0)
    left = left[sorted_order(gains[left])[::-1]]
    while len(left := left[gains[left] <= target]):
        totals = running_totals(gains[left])
        count = int(np.searchsorted(totals, target, side="right")) - 1
        chosen[left[:count]] = True
        left, target = left[count:], target - int(totals[count])
    return chosen


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of numbers, end to end in one array."""

    items: Ints
    offsets: Ints  # list i is items[offsets[i] : offsets[i + 1]]

    @classmethod
    def grouping(cls, owners: Ints, bits: RandomBits | None = None) -> "Ragged":
        """Group positions by their owner, so that [1, 0, 1] gives the lists [1] and [0, 2]."""
        return cls(sorted_order(owners, bits), running_totals(np.bincount(owners)))

    @classmethod
    def single(cls, items: Ints) -> "Ragged":
        return cls(items, np.array([0, len(items)]))

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        sizes = np.concatenate([part.sizes for part in parts])
        return cls(np.concatenate([part.items for part in parts]), running_totals(sizes))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    def owners(self) -> Ints:
        """Return the number of the list that each item is in."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)

    def reduce(self, operation: np.ufunc, values: Ints) -> Ints:
        """Return each list's sum or maximum of `values`, which has an entry an item. Empty lists must come last."""
        results = np.zeros(len(self), np.int64)
        filled = np.searchsorted(self.offsets, len(values))
        operation.reduceat(values, self.offsets[:filled], dtype=np.int64, out=results[:filled])
        return results

    def take(self, numbers: Ints) -> "Ragged":
        sizes = self.sizes[numbers]
        return Ragged(self.items[ranges(self.offsets[numbers], sizes)], running_totals(sizes))

    def where(self, kept: NDArray[np.bool_]) -> "Ragged":
        """Keep some of the items, and the lists that still have any."""
        return Ragged(self.items[kept], np.unique(running_totals(kept.view(np.int8))[self.offsets]))

    def expand(self, lists: "Ragged") -> "Ragged":
        """Replace each item with the items of the list in `lists` that it numbers."""
        taken = lists.take(self.items)
        return Ragged(taken.items, taken.offsets[self.offsets])
