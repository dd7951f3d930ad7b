"""Two packers that work on the count of each length, so that their time hardly grows with the number of samples."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mm_datamodule.planning.arrays import Ints, RandomBits, random_below, ranges, sorted_order

_VARIETY = 1000  # one pattern of lengths is repeated for at most one in this many of the packs still to come
_DRAWS = 1024  # random mates drawn at a time
_PAIR_SEARCH = 2048  # lengths tried as the shorter of a closing pair


@dataclass(frozen=True, kw_only=True, eq=False)
class Placements:
    """Entry i puts one sample of `lengths[i]` into each of the `copies[i]` packs from `first_packs[i]` on."""

    lengths: Ints
    first_packs: Ints
    copies: Ints

    @property
    def packs(self) -> int:
        return int((self.first_packs + self.copies).max())

    def pack_numbers(self) -> Ints:
        """Return the pack of each sample, from the shortest to the longest."""
        order = sorted_order(self.lengths)
        return ranges(self.first_packs[order], self.copies[order])


def best_fit_decreasing(lengths: Ints, counts: Ints, capacity: int) -> Placements:
    """Put each sample, longest first, into the fullest pack that has room for it. `lengths` must ascend."""
    samples = int(counts.sum())
    runs = [(capacity, 0, samples)]  # (room, first pack, packs) of neighbouring packs that are alike, sorted
    placed = []
    shortest = int(lengths[0])
    for length, left in zip(lengths[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            room, first, packs = runs.pop(bisect_left(runs, (length,)))
            each = min(room // length, left)  # a pack stays the best fit for as long as it has room
            used = min(packs, left // each)
            placed.append((length, first, used, each))
            left -= used * each
            if used < packs:
                insort(runs, (room, first + used, packs - used))
            if room - each * length >= shortest:
                insort(runs, (room - each * length, first, used))
    table = np.array(placed)
    table = np.repeat(table[:, :3], table[:, 3], axis=0)
    return Placements(lengths=table[:, 0], first_packs=table[:, 1], copies=table[:, 2])


def exact_fit(lengths: Ints, counts: Ints, capacity: int, bits: RandomBits) -> Placements:
    """Start each pack with the longest sample left, add random ones, and close it exactly with one or two more.

    Using up the long samples first leaves short ones for the end, when there is little choice. A pattern of lengths
    is repeated for several packs, but only so often that the mates still look random.
    """
    unpacked = _Unpacked(lengths, counts, bits)
    placed: list[int] = []
    sizes, copies = [], []
    while unpacked.samples:
        pattern = _take_pattern(unpacked, capacity)
        copies.append(unpacked.repeat(pattern, unpacked.tokens // capacity // _VARIETY))
        sizes.append(len(pattern))
        placed += pattern
    return Placements(
        lengths=np.array(placed),
        first_packs=np.repeat(np.cumsum(copies) - copies, sizes),
        copies=np.repeat(copies, sizes),
    )


class _Unpacked:
    """The samples that are not yet in a pack."""

    def __init__(self, lengths: Ints, counts: Ints, bits: RandomBits) -> None:
        self._array = np.zeros(int(lengths[-1]) + 1, np.int64)
        self._array[lengths] = counts
        self.counts = self._array.data  # the same memory, and much faster than numpy for one entry at a time
        self.lengths: list[int] = lengths.tolist()  # those that are left, ascending
        self.samples, self.tokens = int(counts.sum()), int(counts @ lengths.astype(np.int64))
        self._distinct, self._bits = lengths, bits
        self._redraw()

    def _redraw(self) -> None:
        totals = np.cumsum(self._array[self._distinct])
        draws = np.searchsorted(totals, random_below(int(totals[-1]), _DRAWS, self._bits), side="right")
        self._draws: list[int] = self._distinct[draws].tolist()
        self.median = int(self._distinct[np.searchsorted(totals, totals[-1] // 2, side="right")])
        self._stale_at = self.samples * 7 // 8

    def random_length(self) -> int:
        while True:
            if not self._draws or self.samples < self._stale_at:
                self._redraw()
            if self.counts[length := self._draws.pop()]:
                return length

    def longest_within(self, room: int) -> int:
        return self.lengths[bisect_right(self.lengths, room) - 1]

    def closing_length(self, room: int) -> int:
        """Return a length that fills the room exactly, alone or with one other, or else the longest that fits.

        The most plentiful lengths are preferred, which keeps some of every length for the packs to come.
        """
        longest = self.lengths[-1]
        alone = self.counts[room] if room <= longest else 0
        high = (room - 1) // 2
        low = max(self.lengths[0], room - longest, high - _PAIR_SEARCH)
        if low <= high:
            pairs = self._array[low : high + 1] * self._array[room - low : room - high - 1 : -1]
            shorter = low + int(pairs.argmax())
            if min(self.counts[shorter], self.counts[room - shorter]) > 4 * alone:
                return room - shorter
        return self.longest_within(room)

    def take(self, length: int, count: int = 1) -> int:
        self.counts[length] -= count
        self.samples -= count
        self.tokens -= length * count
        if not self.counts[length]:
            del self.lengths[bisect_left(self.lengths, length)]
        return length

    def repeat(self, pattern: list[int], most: int) -> int:
        """Take up to `most` more copies of a pattern that was just taken, and return how many there are in all."""
        if not most or not self.counts[pattern[0]]:
            return 1
        needs = Counter(pattern).items()
        more = min(most, *(self.counts[length] // need for length, need in needs))
        if more:
            for length, need in needs:
                self.take(length, need * more)
        return 1 + more


def _take_pattern(unpacked: _Unpacked, capacity: int) -> list[int]:
    """Take one pack's samples from those that are left, and return their lengths."""
    longest = unpacked.lengths[-1]
    # If average samples fit no more to a pack than the longest do, short ones are too scarce to spend on these.
    long_together = capacity * unpacked.samples // unpacked.tokens == capacity // longest
    pattern, room = [unpacked.take(longest)], capacity - longest
    while unpacked.samples and room >= unpacked.lengths[0]:
        if long_together:
            length = unpacked.longest_within(room)
        elif room <= 2 * unpacked.median or room - (length := unpacked.random_length()) < 2 * unpacked.median:
            length = unpacked.closing_length(room)
        pattern.append(unpacked.take(length))
        room -= length
    return pattern
