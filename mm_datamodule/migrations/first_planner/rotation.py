"""Drawing a fixed number of a group's samples in each epoch, so that all get their turn and the lengths hardly change.

Sort the samples by length, and give each draw its own part of that line. With six samples and two draws an epoch:

    lengths     10  20  30 | 70  80  90
    epoch 0     x          | x
    epoch 1         x      |     x
    epoch 2             x  |         x

The first draw never gives more than 30 tokens, and the second never more than 90. The planner packs for those lengths
once, so every epoch has the same number of steps.

In general, with N samples and k draws, draw i of epoch e is at place (i × N + e × k mod N) // k of the line, with e
counted from a random start. So any epoch follows from its number alone, and the numbers of times that any two samples
have been drawn differ by one at most.
"""

import math

import numpy as np

from mm_datamodule.planning.arrays import Ints, RandomBits, fill_greedily, random_below, sorted_order

_STRETCH = 32  # the most consecutive epochs whose totals are made equal
_ZONES = 32  # the line is cut into this many zones; even and odd ones swap samples at alternate epochs


class Rotation:
    """The draws from one group. If `amounts` gives each sample's tokens, every epoch gets about the same total."""

    def __init__(self, lengths: Ints, amounts: Ints | None, draws: int, bits: RandomBits) -> None:
        self._size, self._draws = len(lengths), draws
        self._line = sorted_order(lengths, bits)
        self._start = int(random_below(self._size, 1, bits)[0])
        self._amounts = amounts[self._line] if amounts is not None and draws % self._size else None

    def epoch(self, number: int) -> Ints:
        """Return the sample that each draw gives in this epoch."""
        places = self._places(number)
        if self._amounts is not None:
            for boundary, neighbour in ((number, number - 1), (number + 1, number + 1)):
                swapped = self._swaps(self._amounts, boundary)
                places[swapped] = self._places(neighbour)[swapped]
        return self._line[places]

    def times_before(self, epoch: int) -> Ints:
        """Return how often the epochs before this one have drawn each sample."""
        places, size, draws = np.arange(self._size, dtype=np.int64), self._size, self._draws
        turns = (size - 1) - (self._start - 1 - places) * (draws % size) % size
        passes, done = divmod(epoch * draws, size)
        times = passes + (turns < done)
        if self._amounts is not None and epoch:
            # Swaps between two earlier epochs cancel out. Only those with this epoch, or with none, remain.
            for boundary, sign in ((epoch, 1), (0, -1)):
                swapped = self._swaps(self._amounts, boundary)
                np.add.at(times, self._places(boundary)[swapped], sign)
                np.add.at(times, self._places(boundary - 1)[swapped], -sign)
        by_sample = np.empty(size, np.int64)
        by_sample[self._line] = times
        return by_sample

    def longest(self) -> Ints:
        """Return the longest sample that each draw gives in any epoch."""
        return self._line[self._last_places()]

    def _last_places(self) -> Ints:
        return self._places_at(self._size - math.gcd(self._size, self._draws))

    def _places_at(self, shift: int) -> Ints:
        return (np.arange(self._draws, dtype=np.int64) * self._size + shift) // self._draws

    def _places(self, epoch: int) -> Ints:
        return self._places_at((self._start + epoch) * self._draws % self._size)

    def _swaps(self, amounts: Ints, boundary: int) -> Ints:
        """Return the draws that swap their samples between the epochs `boundary` - 1 and `boundary`.

        Samples of like length may differ widely in label tokens. If one epoch would hold 900 and the next 1,100, a
        draw that gives 50 in the first and 150 in the second swaps the two, and both epochs hold 1,000.
        """
        # First find `wanted`, the amount by which the epochs before the boundary fall short of an even share.
        extra = self._draws % self._size  # an epoch's whole passes are the same in every epoch
        turns = (self._size - 1) - (self._start - 1 - np.arange(self._size, dtype=np.int64)) * extra % self._size
        done = boundary * extra % self._size  # the places whose turn is below this have had it in this pass
        stretches = -(-self._size // (extra * _STRETCH))
        stretch = done * stretches // self._size
        start, stop = stretch * self._size // stretches, -(-(stretch + 1) * self._size // stretches)
        first, now, last = (int(amounts[turns < turn].sum(dtype=np.int64)) for turn in (start, done, stop))
        wanted = first + (last - first) * (done - start) // (stop - start) - now
        counts = (turns < done).astype(np.int64)

        # Then choose swaps whose gains add up to as much of that as they can.
        before, after = self._places(boundary - 1), self._places(boundary)
        moving = np.flatnonzero(before != after)
        before, after = before[moving], after[moving]
        # Where one draw takes over another's sample, they swap as a chain, which moves only the samples at its ends.
        breaks = np.flatnonzero((after[:-1] != before[1:]) & (before[:-1] != after[1:])) + 1
        chains = np.concatenate([[0], breaks])
        gains = np.add.reduceat(amounts[after].astype(np.int64) - amounts[before], chains) * np.sign(wanted)
        # No sample may come again before all have had their turn, nor be swapped at both ends of an epoch.
        in_turn = np.add.reduceat(counts[before] - counts[after], chains) == 1
        free = (before * _ZONES // self._size % 2 == boundary % 2) & (after * _ZONES // self._size % 2 == boundary % 2)
        chosen = fill_greedily(gains * (in_turn & np.logical_and.reduceat(free, chains)), abs(wanted))
        return moving[np.repeat(chosen, np.diff(chains, append=len(moving)))]
