"""Finding the prefixes that are worth sharing, from digests alone.

The index holds some prefix hashes for each sample: a length, and a digest of the sample's tokens and media up to
there. A digest that two samples have is a prefix that they share, and becomes a node of the tree. Sharing puts a node's
samples into one step, so a node is kept only if it saves enough to pay for that.
"""

from dataclasses import dataclass

import numpy as np

from mm_datamodule.planning.arrays import Ints, running_totals, sorted_order
from mm_datamodule.planning.tree import Nodes, PrefixTree

_CHUNK = 1 << 16  # hashes at a time, since there may be a hundred million
_LEAST_TOKENS = 16
_PAYS = 10  # a trunk of text must be one in this many of the tokens that its samples have left
_COMMON = 4  # unless it begins one in this many of all samples, and so hardly ties any of them together,
_PAYS_IF_COMMON = 32  # in which case this is enough


@dataclass(frozen=True, kw_only=True, eq=False)
class PrefixHashes:
    """The hashes of all samples, end to end. Each sample's own go from the shortest to the longest."""

    samples: Ints  # whose hash it is
    depths: Ints  # the prefix's length
    media_depths: Ints  # its media tokens
    digests: Ints  # 64 bits


def grow_tree(hashes: PrefixHashes, lengths: Ints, limits: Ints, rows: Ints) -> PrefixTree:
    """Return the tree of distinct samples, given each one's length, the most tokens that it may take, and its row."""
    whole = _all_shared_prefixes(hashes, len(lengths))
    kept = _pruned(whole, lengths, rows)
    leaves, takes = _within_limits(kept, limits)
    return PrefixTree(
        nodes=kept.nodes,
        depths=kept.depths,
        media_depths=kept.media_depths,
        leaves=leaves.astype(np.int32),
        takes=takes.astype(np.int32),
        copies=np.zeros(len(lengths), np.int32),
    )


@dataclass(frozen=True, eq=False)
class _Draft:
    nodes: Nodes
    depths: Ints
    media_depths: Ints
    leaves: Ints


def _all_shared_prefixes(hashes: PrefixHashes, samples: int) -> _Draft:
    repeated = _RepeatedDigests(hashes.digests)
    depths, media_depths, parents = np.zeros((3, repeated.count + 1), np.int64)
    leaves = np.zeros(samples, np.int64)  # so far: each sample's longest shared prefix
    for start in range(0, len(hashes.digests), _CHUNK):
        nodes = repeated.numbers(hashes.digests[start : start + _CHUNK])
        shared = np.flatnonzero(nodes)
        nodes, shared = nodes[shared], shared + start
        owners = hashes.samples[shared]
        depths[nodes], media_depths[nodes] = hashes.depths[shared], hashes.media_depths[shared]
        firsts, lasts = np.flatnonzero(np.diff(owners, prepend=-1)), np.flatnonzero(np.diff(owners, append=-1))
        before = np.roll(nodes, 1)
        before[firsts] = leaves[owners[firsts]]
        leaves[owners[lasts]] = nodes[lasts]
        # Samples differ in which lengths they hash, so a node's parent is the longest that any of them has before it.
        np.maximum.at(parents, nodes, depths[before] << 32 | before)
    return _Draft(Nodes(parents & 0xFFFFFFFF), depths, media_depths, leaves)


class _RepeatedDigests:
    """Numbers the digests that come more than once, from 1."""

    def __init__(self, digests: Ints) -> None:
        ordered = np.sort(digests)
        again = ordered[1:] == ordered[:-1]
        again[1:] &= ~again[:-1]
        self._sorted = ordered[1:][again]
        self.count = len(self._sorted)
        # A table on the low bits settles most digests, where a binary search for each would take several times as long.
        self._table = np.zeros(1 << (4 * self.count).bit_length(), np.int32)
        self._table[self._sorted & (len(self._table) - 1)] = np.arange(1, self.count + 1)

    def numbers(self, digests: Ints) -> Ints:
        """Return each digest's number, or 0 if it comes only once."""
        numbers: Ints = self._table[digests & (len(self._table) - 1)].astype(np.int64)
        found = np.flatnonzero(numbers)
        missed = found[self._sorted[numbers[found] - 1] != digests[found]]
        nearest = np.searchsorted(self._sorted[:-1], digests[missed])
        numbers[missed] = (nearest + 1) * (self._sorted[nearest] == digests[missed])
        return numbers


def _pruned(draft: _Draft, lengths: Ints, rows: Ints) -> _Draft:
    nodes, depths, leaves = draft.nodes, draft.depths, draft.leaves

    def least(values: Ints) -> Ints:
        own = np.full(len(nodes), np.iinfo(np.int64).max)
        np.minimum.at(own, leaves, values.astype(np.int64))
        return nodes.reduce_below(np.minimum, own)

    attached = np.bincount(leaves, minlength=len(nodes))
    samples, tokens = nodes.reduce_below(np.add, attached), nodes.reduce_below(np.add, nodes.sum_at(leaves, lengths))
    forks = attached + nodes.sum_at(nodes.parents[1:], np.sign(samples[1:])) > 1
    one_row = least(rows) == -least(-rows)
    common = (samples * _COMMON >= len(leaves)) & (depths >= _LEAST_TOKENS)
    common &= depths * samples * _PAYS_IF_COMMON >= tokens

    anchors = np.zeros(len(nodes), np.int64)  # each node if it is kept, and otherwise its nearest ancestor that is
    for level in nodes.levels:
        above = anchors[nodes.parents[level]]
        gains, left = depths[level] - depths[above], tokens[level] - samples[level] * depths[above]
        pays = (gains >= _LEAST_TOKENS) & (gains * samples[level] * _PAYS >= left)
        spares_a_tower = draft.media_depths[level] > draft.media_depths[above]
        anchors[level] = np.where(forks[level] & (pays | spares_a_tower | one_row[level] | common[level]), level, above)

    kept = np.flatnonzero(anchors == np.arange(len(nodes)))
    numbers = np.zeros(len(nodes), np.int64)
    numbers[kept] = np.arange(len(kept))
    parents = anchors[nodes.parents]
    # Siblings go by their first samples, so that the plan does not depend on the digests' values.
    numbers[kept] = _depth_first_numbers(Nodes(numbers[parents[kept]]), least(np.arange(len(leaves)))[kept])
    kept = kept[sorted_order(numbers[kept])]
    return _Draft(Nodes(numbers[parents[kept]]), depths[kept], draft.media_depths[kept], numbers[anchors[leaves]])


def _depth_first_numbers(nodes: Nodes, ranks: Ints) -> Ints:
    """Number the nodes depth first, with siblings in the order of their `ranks`."""
    children = sorted_order(ranks[1:]) + 1
    children = children[sorted_order(nodes.parents[children])]
    before = running_totals(nodes.reduce_below(np.add, np.ones(len(nodes), np.int64))[children])[:-1]
    parents = nodes.parents[children]
    after_parent = np.zeros(len(nodes), np.int64)
    after_parent[children] = 1 + before - before[np.searchsorted(parents, parents)]
    return nodes.sum_above(after_parent)


def _within_limits(draft: _Draft, limits: Ints) -> tuple[Ints, Ints]:
    """Return the samples' leaves and takes. A leaf that reaches into a sample's labels must be computed by that sample.

    Only one sample can be the first to compute a node, so any others move up to a prefix that they may take.
    """
    parents, takes = draft.nodes.parents, draft.leaves.copy()
    beyond = moving = np.flatnonzero(draft.depths[takes] > limits)
    while len(moving):
        takes[moving] = parents[takes[moving]]
        moving = moving[draft.depths[takes[moving]] > limits[moving]]
    able = beyond[takes[beyond] == parents[draft.leaves[beyond]]]
    givers = able[np.unique(draft.leaves[able], return_index=True)[1]]
    leaves = takes.copy()
    leaves[givers] = draft.leaves[givers]
    return leaves, takes
