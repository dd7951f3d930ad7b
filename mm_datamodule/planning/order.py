"""Seeded orders that can be read at any position, with no table.

`shuffled` is a plain permutation. `PassOrder` goes through samples that are sorted by length in such a way that any
few consecutive ones cover all lengths evenly, which is what lets one packing serve every window of an epoch.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mm_datamodule.planning.arrays import Ints

_Words = NDArray[np.uint64]
_ROUNDS = 8  # a Feistel network on a few bits needs more rounds than the usual four to look random


def shuffled(positions: Ints, size: ArrayLike, key: ArrayLike) -> Ints:
    """Return what stands at these positions of a random order of `range(size)`. Each key below 2**64 gives another.

    `size` and `key` may also have an entry for each position.
    """
    values = positions.astype(np.uint64)
    sizes, keys = (np.broadcast_to(np.asarray(one, np.uint64), values.shape) for one in (size, key))
    keys = mixed(keys)
    # A Feistel network permutes a rectangle that is a little larger than the range. What lands outside goes again.
    widths = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    heights = (sizes + widths - np.uint64(1)) // widths
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], widths[outside], heights[outside], keys[outside])
        outside = outside[values[outside] >= sizes[outside]]
    return values.astype(np.int64)


def _feistel(values: _Words, widths: _Words, heights: _Words, keys: _Words) -> _Words:
    left, right = np.divmod(values, heights)
    for turn in range(_ROUNDS):
        left, right = right, (left + (mixed(keys + (right << np.uint64(8)) + np.uint64(turn)) >> np.uint64(1))) % widths
        widths, heights = heights, widths
    return left * heights + right


def mixed(values: ArrayLike) -> _Words:
    """Hash 64-bit numbers, with the finaliser of MurmurHash3."""
    words = np.array(values, np.uint64, ndmin=1)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words ^= words >> np.uint64(33)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(33)
    return words


@dataclass(frozen=True, kw_only=True)
class PassOrder:
    """The order in which the places of sorted groups are visited, pass after pass.

    With 12 places and a `take` of 3, they are cut into three cells. Any three consecutive positions get one place
    from each, such as 2, 7, 9 or 0, 5, 11. So they are never longer than the samples at 3, 7 and 11, the `bounds`.

    That holds for any sizes: the positions walk a lattice, on which `take` consecutive ones lie evenly spaced, and
    the places are then shuffled only within their cells.
    """

    size: int
    take: int | None  # the most positions that one window takes; None keeps their own order
    key: int = 0
    reshuffles: bool = False  # whether each pass has an order of its own

    @property
    def cells(self) -> int:
        """How many cells the places are cut into. The fewer they are, the more random is the order.

        If all passes have one order, a window's whole passes hold every place anyway, and only the rest needs cells.
        A rest of 9 in 12 is even if the 3 places that it leaves out are, so there are never more cells than half.
        """
        take = self.take or 0
        return take if self.reshuffles else max(min(take % self.size, -take % self.size), 1)

    def places(self, positions: Ints) -> Ints:
        """Return the place at each position. Each run of `size` positions from 0 on has every place once."""
        passes, positions = np.divmod(positions.astype(np.int64), self.size)
        if not self.take:
            return positions
        size, count = self.size, self.cells
        blocks = math.gcd(size, count)
        step, block = np.divmod(positions, blocks)
        stride = size // blocks
        if blocks < len(block):  # as it mostly is, and then a table is faster
            block = shuffled(np.arange(blocks), blocks, self.key)[block]
        else:
            block = shuffled(block, blocks, self.key)
        places = block * stride + step * pow(count // blocks, -1, stride) % stride
        cells = places * count // size
        starts, stops = -(-cells * size // count), -(-(cells + 1) * size // count)
        keys = mixed(np.uint64(self.key) + (passes.astype(np.uint64) if self.reshuffles else np.uint64(0)))
        within: Ints = starts + shuffled(places - starts, stops - starts, keys + cells.astype(np.uint64))
        # The lattice errs towards low places. Where its cells are for what a window leaves out, it must err upwards.
        return size - 1 - within if (self.take - count) % size else within

    def bounds(self) -> Ints:
        """Return `take` places. Sorted, the places of any `take` consecutive positions are one by one no higher."""
        take = self.take or 0
        return (np.arange(1, take + 1, dtype=np.int64) * self.size - 1) // max(take, 1)
