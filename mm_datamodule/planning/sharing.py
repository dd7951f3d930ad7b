"""Forming groups of the samples that share prefixes, once for a mixture.

`prefixes.py` finds the tree of shared prefixes, `ties.py` ties the samples under each into groups, and `pools.py` puts
each group into a pool. Afterwards only the few trunks that begin much of the data are still needed of the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mm_datamodule.planning.arrays import Ints, Purpose, Ragged, random_bits, running_totals, sorted_order
from mm_datamodule.planning.groups import Groups, Sorting
from mm_datamodule.planning.packing import Packer
from mm_datamodule.planning.pools import PLAIN, choose_pools
from mm_datamodule.planning.settings import PlanSettings
from mm_datamodule.planning.ties import tie_samples, wide_nodes, within_media_limit
from mm_datamodule.planning.tree import PrefixTree, Trunks

_LEAST_GROUPS = 8  # in an epoch's part of a dataset, so that whole groups can come close to its share
_FULL_ENOUGH = 0.97


@dataclass(frozen=True, kw_only=True, eq=False)
class SharingGroups:
    pools: list[dict[int, Groups]]  # for each of the parts that were given
    reserved: list[int]  # by pool
    trunks: Trunks


def group_by_prefix(
    parts: Sequence[Groups], rates: Sequence[Fraction], tree: PrefixTree, settings: PlanSettings
) -> SharingGroups:
    """Merge small groups into those that share prefixes. `tree` has an entry for each small group of the parts.

    An epoch takes each part `rates` times. No group has samples of two parts.
    """
    small, firsts = Groups.join(parts), running_totals(np.array([len(part) for part in parts]))
    owners, kinds = np.repeat(np.arange(len(parts)), np.diff(firsts)), _kinds(firsts, rates, tree)
    # Groups that each take 60% of a pack leave the rest empty. Smaller ones fill it, but compute their trunks more
    # often. Between the two, an empty slot counts as half of a token that is computed again.
    tried = []
    for pieces in (1, 2, 4):
        grouping = _Grouping(small, kinds, tree, settings, pieces)
        tokens, slots = grouping.load()
        tried.append((tokens + max(slots, tokens), pieces, grouping))
        if tokens >= _FULL_ENOUGH * slots:
            break
    best = min(tried)[2]
    by_part: list[dict[int, Groups]] = [{} for _ in parts]
    keys = owners[best.firsts] * len(best.reserved) + best.pools
    for key in np.unique(keys).tolist():
        part, pool = divmod(key, len(best.reserved))
        by_part[part][pool] = best.groups.take(np.flatnonzero(keys == key))
    return SharingGroups(pools=by_part, reserved=best.reserved.tolist(), trunks=best.trunks)


def _kinds(firsts: Ints, rates: Sequence[Fraction], tree: PrefixTree) -> Ints:
    """Number the samples so that only those with one number may be tied. A row's copies come at different times."""
    kinds, used = np.empty(firsts[-1], np.int64), 0
    for start, stop, rate in zip(firsts, firsts[1:], rates, strict=False):
        own = tree.copies[start:stop].astype(np.int64)
        if rate.denominator > 1:
            order = sorted_order(tree.places[start:stop])
            order = order[sorted_order(own[order])]
            own[order] += np.arange(len(own)) // max(int(rate * len(own)) // _LEAST_GROUPS, 1)
        kinds[start:stop] = used + own
        used += int(own.max()) + 1
    return kinds


class _Grouping:
    """One way to tie the small groups together. `pieces` is as in `tie_samples`."""

    def __init__(self, small: Groups, kinds: Ints, tree: PrefixTree, settings: PlanSettings, pieces: int) -> None:
        # Every group pays for a separator, and the pack gets back the one that its last group does not need.
        self._sorting, self._separator = Sorting.of(settings), int(settings.separator)
        self._capacity = settings.longest_pack + self._separator
        self._bits = random_bits(settings.random_seed, Purpose.SLOTS)
        slots = self._sorting.slots(small) + self._separator
        wide = wide_nodes(tree, slots, self._capacity)
        tied = tie_samples(tree, wide, slots, kinds, self._capacity, pieces=pieces, bits=self._bits)
        if (limit := self._sorting.media_limit) is not None:
            tied = within_media_limit(tied, tree, slots, small.media_tokens, limit)
        self.pools, self.reserved = choose_pools(tree, tied, self._capacity)
        self.trunks, trunk_numbers = tree.trunks(wide)

        members = tree.in_tree_order(tied.samples)
        self.firsts = members.items[members.offsets[:-1]]
        nodes = tree.shared_nodes(members)
        nodes[members.offsets[:-1]] = np.where(self.pools == PLAIN, 0, tied.trunks)  # which the pool pays for
        ordered = small.take(members.items)
        samples, starts = ordered.samples, ordered.offsets[:-1]
        samples["shared"][starts], samples["shared_media"][starts] = tree.depths[nodes], tree.media_depths[nodes]
        self.groups = Groups(samples, ordered.offsets[members.offsets])
        samples["trunk"] = np.repeat(trunk_numbers[tied.trunks], self.groups.sizes)

    def load(self) -> tuple[int, int]:
        """Return the tokens that one pass computes, and the slots of all its packs but the last."""
        lengths, by_pool = self._sorting.lengths(self.groups) + self._separator, Ragged.grouping(self.pools)
        tokens, packs = int(lengths.sum()), 0
        for own, reserved in zip(np.split(by_pool.items, by_pool.offsets[1:-1]), self.reserved.tolist(), strict=False):
            if len(own):
                count = len(Packer(lengths[own].astype(np.int32), self._capacity - reserved, self._bits))
                tokens, packs = tokens + count * reserved, packs + count
        return tokens, (packs - 1) * self._capacity
