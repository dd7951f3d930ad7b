"""Tying the samples under a prefix into groups, which are then drawn and packed as if each were one sample.

Five questions of 20 tokens on an image of 600 make a group of 700. Fifty of them, in packs of 1,000, make groups of
1,000, 1,000 and 800, each with the image.

A prefix that begins a large part of the data, such as a system prompt, is *wide*. It ties nothing, since groups under
it would meet the same mates in every epoch. Packs keep room for it instead: see `pools.py`.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.planning.arrays import Ints, Ragged, RandomBits, sorted_order
from mm_datamodule.planning.groups import MediaLimit
from mm_datamodule.planning.tree import ROOT, PrefixTree

# A prefix is wide if its samples fill more than this many packs, and have one in this many of all tokens.
_WIDE = ((8, 64), (1, 4))


@dataclass(frozen=True, kw_only=True, eq=False)
class Ties:
    """Groups of samples that share a prefix."""

    samples: Ragged
    trunks: Ints  # the wide prefix that each lies under, or the root
    sizes: Ints  # the token slots that each takes beyond that prefix


def wide_nodes(tree: PrefixTree, lengths: Ints, capacity: int) -> NDArray[np.bool_]:
    """Return whether each node is wide. The root is, and so are all ancestors of a wide node."""
    nodes, edges = tree.nodes, tree.depths - tree.depths[tree.nodes.parents]
    own = nodes.sum_at(tree.leaves, (lengths - tree.depths[tree.leaves]) * (tree.copies == 0))
    below = nodes.reduce_below(np.add, own + edges) - edges
    wide = np.zeros(len(nodes), np.bool_)
    for packs, share in _WIDE:
        wide |= (below > packs * (capacity - tree.depths)) & (below * share >= below[ROOT])
    wide[ROOT] = True
    return nodes.reduce_below(np.maximum, wide.astype(np.int8)) > 0


def tie_samples(
    tree: PrefixTree,
    wide: NDArray[np.bool_],
    lengths: Ints,
    kinds: Ints,
    capacity: int,
    *,
    pieces: int,
    bits: RandomBits,
) -> Ties:
    """Tie the samples from the tips of the tree inwards. Samples of different `kinds` are never in one group.

    With `pieces` above 1, that many groups are to fit in a pack, as far as their trunks are short enough to repeat.
    """
    nodes, depths = tree.nodes, tree.depths
    trunks = np.arange(len(nodes))
    for level in nodes.levels:
        trunks[level] = np.where(wide[level], level, trunks[nodes.parents[level]])
    repeated = depths - depths[trunks]  # what each further group of a node computes again
    rooms = np.minimum(capacity - depths, np.maximum((capacity - depths[trunks]) // pieces - repeated, 2 * repeated))

    # Each sample starts as a group. Groups that are tied together live on as the one with the first sample.
    at = np.where(wide[tree.leaves], tree.takes, tree.leaves)
    sizes, firsts = lengths - depths[at], np.arange(len(lengths))
    loose = np.flatnonzero(~wide[at])
    by_level = Ragged.grouping(nodes.level_numbers[at[loose]])
    rising = loose[:0]
    for level_number in range(len(by_level) - 1, 0, -1):
        own = by_level.items[by_level.offsets[level_number] : by_level.offsets[level_number + 1]]
        if not len(ids := np.concatenate([rising, loose[own]])):
            continue
        ids = ids[sorted_order(kinds[ids], bits)]
        ids = ids[sorted_order(at[ids])]
        starts = np.flatnonzero(np.diff(at[ids], prepend=-1) | np.diff(kinds[ids], prepend=-1))
        bins = Ragged.grouping(_bin_numbers(sizes[ids], starts, rooms[at[ids[starts]]]))
        ids = ids[bins.items]
        tied = bins.reduce(np.minimum, ids)
        firsts[ids] = np.repeat(tied, bins.sizes)
        parents = nodes.parents[at[tied]]
        sizes[tied] = bins.reduce(np.add, sizes[ids]) + depths[at[tied]] - depths[parents]
        at[tied] = parents
        rising = tied[~wide[parents]]

    while ((further := firsts[firsts]) != firsts).any():
        firsts = further
    is_first = firsts == np.arange(len(lengths))
    return Ties(samples=Ragged.grouping((np.cumsum(is_first) - 1)[firsts]), trunks=at[is_first], sizes=sizes[is_first])


def within_media_limit(ties: Ties, tree: PrefixTree, lengths: Ints, media_tokens: Ints, limit: MediaLimit) -> Ties:
    """Cut the groups that have too many media tokens. Samples that add none to a larger one's stay with it."""
    members = tree.in_tree_order(ties.samples)
    whole = media_tokens[members.items]
    added = whole - tree.media_depths[tree.shared_nodes(members)]
    cuts = []
    for group in np.flatnonzero(members.reduce(np.add, added) > limit.media_tokens).tolist():
        total = 0
        for place in range(members.offsets[group], members.offsets[group + 1]):
            total += added[place]
            if added[place] and total > max(limit.media_tokens, whole[place]):
                cuts.append(place)
                total = whole[place]
    groups = Ragged(members.items, np.union1d(members.offsets, np.array(cuts, np.int64)))
    nodes, trunks = tree.shared_nodes(groups), ties.trunks[members.owners()[groups.offsets[:-1]]]
    slots = groups.reduce(np.add, lengths[groups.items] - tree.depths[nodes]) - tree.depths[trunks]
    for_media = limit.slots_for(groups.reduce(np.add, whole - tree.media_depths[nodes]))
    return Ties(samples=groups, trunks=trunks, sizes=np.maximum(slots, for_media))


def _bin_numbers(sizes: Ints, starts: Ints, rooms: Ints) -> Ints:
    """Share out each run of `sizes`, from one of `starts` to the next, over as few bins of its room as we can."""
    counts, stops = np.ones(len(starts), np.int64), np.append(starts[1:], len(sizes))
    within_run = np.zeros(len(sizes), np.int64)
    for run in np.flatnonzero((np.add.reduceat(sizes, starts) > rooms) & (stops - starts > 1)).tolist():
        span = slice(starts[run], stops[run])
        within_run[span], counts[run] = _best_fit(sizes[span].tolist(), int(rooms[run]))
    numbers: Ints = np.repeat(np.cumsum(counts) - counts, stops - starts) + within_run
    return numbers


def _best_fit(sizes: list[int], room: int) -> tuple[list[int], int]:
    """Return each item's bin and the count of bins. It runs for many short lists, where numpy would be slower."""
    numbers, count, smallest = [0] * len(sizes), 0, min(sizes)
    gaps: list[tuple[int, int]] = []
    for item in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if (place := bisect_left(gaps, (sizes[item],))) < len(gaps):
            gap, numbers[item] = gaps.pop(place)
        else:
            gap, numbers[item], count = room, count, count + 1
        if gap - sizes[item] >= smallest:
            insort(gaps, (gap - sizes[item], numbers[item]))
    return numbers, count
