"""A tree of the prefixes that samples share, and what a sequence of samples saves by it.

    root ── system prompt (40) ─┬─ image A (640) ── samples 0, 1, 2
       │                        └─ image B (640) ── samples 3, 4
       └─ samples 5, 6

A node is a prefix, here with its length in brackets. In the order 0, 1, 2, 3, 4, 5, 6, the samples take 0, 640, 640,
40, 640, 0 and 0 tokens from the sample before, and each token of the tree is computed once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.planning.arrays import Ints, Ragged, sorted_order
from mm_datamodule.planning.groups import Groups

ROOT = 0


@dataclass(frozen=True, eq=False)
class Nodes:
    """The shape of a tree. The root is its own parent."""

    parents: Ints

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def levels(self) -> list[Ints]:
        """The root's children, then theirs, and so on."""
        by_level = Ragged.grouping(self.level_numbers)
        return np.split(by_level.items, by_level.offsets[1:-1])[1:]

    @cached_property
    def level_numbers(self) -> Ints:
        return self.sum_above(np.sign(np.arange(len(self))))

    def sum_above(self, values: Ints) -> Ints:
        """Return for each node the sum of `values` over its path. The root's value must be 0."""
        sums, above = values.astype(np.int64), self.parents
        while above.any():
            sums, above = sums + sums[above], above[above]
        return sums

    def reduce_below(self, operation: np.ufunc, values: Ints) -> Ints:
        """Return for each node the sum, minimum or maximum of `values` over it and all nodes under it."""
        results = values.astype(np.int64)
        for nodes in reversed(self.levels):
            operation.at(results, self.parents[nodes], results[nodes])
        return results

    def common_ancestors(self, mine: Ints, theirs: Ints) -> Ints:
        """Return the deepest for each two nodes, which must be numbered depth first."""
        mine, theirs, apart = mine.copy(), theirs.copy(), np.arange(len(mine))
        while len(apart := apart[mine[apart] != theirs[apart]]):
            # Of two nodes, the one with the higher number is never the other's ancestor.
            one, other = mine[apart], theirs[apart]
            mine[apart], theirs[apart] = np.minimum(one, other), self.parents[np.maximum(one, other)]
        return mine

    def sum_at(self, nodes: Ints, values: Ints) -> Ints:
        """Return for each node the sum of the `values` whose entry in `nodes` names it."""
        sums = np.zeros(len(self), np.int64)
        np.add.at(sums, nodes, values.astype(np.int64, copy=False))
        return sums


@dataclass(frozen=True, kw_only=True, eq=False)
class PrefixTree:
    """Nodes are numbered depth first, so that those under a node come right after it."""

    nodes: Nodes
    depths: Ints  # of each node, in tokens
    media_depths: Ints  # how many of those tokens stand for media
    leaves: Ints  # of each sample: the longest prefix that it can give to the next sample
    # Of each sample: the longest prefix that it can take from the one before. That is its leaf, or the leaf's parent if
    # the leaf reaches into its labels, as when a conversation's first answer is history for the second.
    takes: Ints
    copies: Ints  # of each sample: 0, or n if the mixture has already had this same sample n times

    def of_samples(self, samples: Ints) -> Self:
        """Return the tree for a list of these samples, in which some may come several times."""
        order = sorted_order(samples)
        copies = np.empty(len(samples), np.int32)
        firsts = np.flatnonzero(np.diff(samples[order], prepend=-1))
        copies[order] = np.arange(len(samples)) - np.repeat(firsts, np.diff(firsts, append=len(samples)))
        return replace(self, leaves=self.leaves[samples], takes=self.takes[samples], copies=copies)

    @cached_property
    def places(self) -> Ints:
        """Samples that are sorted by this share the most. One that cannot take its leaf comes first, and gives it."""
        places: Ints = 2 * self.leaves + (self.takes == self.leaves)
        return places

    def in_tree_order(self, packs: Ragged) -> Ragged:
        order = sorted_order(self.places[packs.items])
        return Ragged(packs.items[order[sorted_order(packs.owners()[order])]], packs.offsets)

    def shared_nodes(self, packs: Ragged) -> Ints:
        """Return for each sample of the packs the prefix that it takes from the sample before it."""
        mine, theirs = self.takes[packs.items], np.roll(self.leaves[packs.items], 1)
        theirs[packs.offsets[:-1][packs.sizes > 0]] = ROOT
        return self.nodes.common_ancestors(mine, theirs)

    def trunks(self, kept: NDArray[np.bool_]) -> tuple["Trunks", Ints]:
        """Return the tree of some nodes, among which are all their ancestors, and each node's number in it."""
        numbers = np.cumsum(kept) - 1
        return Trunks(numbers[self.nodes.parents[kept]], self.depths[kept], self.media_depths[kept]), numbers


@dataclass(frozen=True, eq=False)
class Trunks:
    """The few prefixes that much of the data begins with, as a tree. A sample's `trunk` is one of its nodes."""

    parents: Ints
    depths: Ints
    media_depths: Ints

    def share_among(self, groups: Groups, offsets: Ints) -> Groups:
        """Order the groups within each pack, and have each take from the one before what their trunks share."""
        packs = Ragged(np.arange(len(groups)), offsets)
        order = sorted_order(groups.samples["trunk"][groups.offsets[:-1]].astype(np.int32))
        groups = groups.take(order[sorted_order(packs.owners()[order])])
        samples, firsts = groups.samples, groups.offsets[:-1]
        mine = samples["trunk"][firsts].astype(np.int64)
        theirs = np.roll(mine, 1)
        theirs[offsets[:-1][packs.sizes > 0]] = ROOT
        nodes = Nodes(self.parents).common_ancestors(mine, theirs)
        samples["shared"][firsts], samples["shared_media"][firsts] = self.depths[nodes], self.media_depths[nodes]
        return groups
