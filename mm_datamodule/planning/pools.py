"""Deciding which wide prefixes go into the same packs.

A pool is a set of packs that all keep room for the same wide prefixes, and so can take any group under those. Two
system prompts of 30 tokens make one pool, at 60 tokens a pack, and their rows mix as freely as without sharing. Two of
1,500 make two pools, since packs with both would have little room for anything else.
"""

from dataclasses import dataclass

import numpy as np

from mm_datamodule.planning.arrays import Ints
from mm_datamodule.planning.ties import Ties
from mm_datamodule.planning.tree import ROOT, PrefixTree

_PRICE_OF_MIXING = 1.02  # the most packs that a pool may need, against its prefixes each on their own
# Long samples hash their prefixes more coarsely, and so stop up to this many tokens short of a prompt's end. Pools that
# kept them apart would sort the samples by length.
_HASH_SPACING = 64
PLAIN = 0  # the pool that keeps no room, for groups that are too large for their own


@dataclass(frozen=True, eq=False)
class _Pool:
    trunks: tuple[int, ...]
    edges: dict[int, int]  # each node on the paths to the trunks, and the tokens that it adds to its parent
    tokens: int  # of its groups
    packs_apart: float  # what its trunks would need each on their own

    @property
    def reserved(self) -> int:
        return sum(self.edges.values())

    def __or__(self, other: "_Pool") -> "_Pool":
        return _Pool(
            self.trunks + other.trunks,
            self.edges | other.edges,
            self.tokens + other.tokens,
            self.packs_apart + other.packs_apart,
        )


def choose_pools(tree: PrefixTree, ties: Ties, capacity: int) -> tuple[Ints, Ints]:
    """Return each group's pool, and the tokens that each pool's packs keep for its prefixes."""
    tokens = tree.nodes.sum_at(ties.trunks, ties.sizes)
    pools: list[_Pool] = []
    for trunk in sorted(np.flatnonzero(tokens).tolist(), key=lambda node: -tokens[node]):
        own = _Pool((trunk,), _path(tree, trunk), int(tokens[trunk]), tokens[trunk] / (capacity - tree.depths[trunk]))
        place = next((place for place, pool in enumerate(pools) if _mixes(pool | own, tree, capacity)), None)
        if place is None:
            pools.append(own)
        else:
            pools[place] |= own
    pools = [pool for pool in pools if pool.reserved]
    of_node = np.full(len(tokens), PLAIN)
    for number, pool in enumerate(pools, 1):
        of_node[list(pool.trunks)] = number
    reserved, numbers = np.array([0, *(pool.reserved for pool in pools)]), of_node[ties.trunks]
    numbers[ties.sizes + reserved[numbers] > capacity] = PLAIN
    return numbers, reserved


def _path(tree: PrefixTree, node: int) -> dict[int, int]:
    edges = {}
    while node != ROOT:
        parent = int(tree.nodes.parents[node])
        edges[node], node = int(tree.depths[node] - tree.depths[parent]), parent
    return edges


def _mixes(pool: _Pool, tree: PrefixTree, capacity: int) -> bool:
    depths, reserved = tree.depths[list(pool.trunks)], pool.reserved
    if reserved == depths.max() and reserved - depths.min() <= min(_HASH_SPACING, reserved // 4):
        return True
    # A pool of its own would leave its last pack half empty, on average.
    return pool.tokens <= (capacity - reserved) * (pool.packs_apart * _PRICE_OF_MIXING + 0.5)
