"""A mixture's groups, as the planner takes them. Those of large data are formed once, into the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.derived import DerivedCache, Draft
from mm_datamodule.index.filtered import FilteredIndex, IndexedDataset
from mm_datamodule.index.sharing import tree_of
from mm_datamodule.planning import PlanSettings
from mm_datamodule.planning.groups import CountingSort, Groups, SortedGroups, Sorting
from mm_datamodule.planning.mixture import GroupedComponents, GroupedMixture
from mm_datamodule.planning.sharing import group_by_prefix
from mm_datamodule.planning.tree import Trunks
from mm_datamodule.types.counts import Counts


class IndexedComponent(NamedTuple):
    dataset: IndexedDataset
    filtered: FilteredIndex


class Grouping:
    """`groups` has one part for each component, or else, if `together` is given, one for each of its lists.

    `together` lists the components whose samples may share prefixes in one group, with how often an epoch takes them.
    """

    def __init__(
        self,
        components: Sequence[IndexedComponent],
        settings: PlanSettings,
        cache_dir: Path,
        together: Sequence[tuple[tuple[int, ...], Fraction]] | None = None,
    ) -> None:
        self._components, self._settings, self._sorting = components, settings, Sorting.of(settings)
        self.keys = [one.filtered.key for one in components]  # of each part. They change with any of its groups
        self._caches = [one.dataset.cache for one in components]
        parts = (GroupedComponents(components=(n,), pools={0: one.filtered.groups}) for n, one in enumerate(components))
        self.groups = GroupedMixture(parts=tuple(parts))
        if together is not None:
            cache = DerivedCache([one.dataset.dataset for one in components], cache_dir)
            inputs = self.keys, together, settings.longest_pack, settings.random_seed
            shared = cache.get("shared", inputs, partial(self._share_prefixes, together))
            lists = iter(shared.groups)
            parts = (
                GroupedComponents(components=numbers, pools={pool: next(lists) for pool in pools})
                for (numbers, _), pools in zip(together, shared.notes["pools"], strict=True)
            )
            trunks = Trunks(*shared.read("trunks"))
            self.groups = GroupedMixture(parts=tuple(parts), reserved=shared.notes["reserved"], trunks=trunks)
            self.keys, self._caches = [f"{shared.key}-{n}" for n in range(len(together))], [cache] * len(together)

    def behind(self, times: Sequence[Counts], levels: Sequence[range]) -> GroupedMixture:
        """Return the groups with, for each part and each of its levels, a pass of those that have come no more often.

        `times` says, for each component, how often its samples have come.
        """
        parts = list(self.groups.parts)
        for number, (part, own_levels) in enumerate(zip(parts, levels, strict=True)):
            if own_levels:
                own = [times[component] for component in part.components]
                draft = partial(self._draft_behind, part, own, own_levels)
                lists = iter(self._caches[number].get("behind", (self.keys[number], own, own_levels), draft).groups)
                parts[number] = replace(
                    part, behind=tuple({pool: next(lists) for pool in part.pools} for _ in own_levels)
                )
        return replace(self.groups, parts=tuple(parts))

    def _share_prefixes(self, together: Sequence[tuple[tuple[int, ...], Fraction]]) -> Draft:
        parts, lists = [], []
        for numbers, _ in together:
            own = [(self._components[n].dataset, self._components[n].filtered.groups.groups) for n in numbers]
            parts.append(joined := Groups.join([groups for _, groups in own]))
            joined.samples["component"] = np.repeat(range(len(own)), [len(groups.samples) for _, groups in own])
            lists += own
        tree = tree_of(lists, self._sorting)
        formed = group_by_prefix(parts, [rate for _, rate in together], tree, self._settings)
        trunks = formed.trunks
        return Draft(
            sorts=[CountingSort(groups.blocks, self._sorting) for pools in formed.pools for groups in pools.values()],
            notes={"pools": list(map(list, formed.pools)), "reserved": formed.reserved},
            arrays={"trunks": np.array([trunks.parents, trunks.depths, trunks.media_depths], np.int64)},
        )

    def _draft_behind(self, part: GroupedComponents, times: Sequence[Counts], levels: range) -> Draft:
        passes = (partial(_no_more_than, whole, times, level) for level in levels for whole in part.pools.values())
        return Draft(sorts=[CountingSort(blocks, self._sorting) for blocks in passes])


def _no_more_than(whole: SortedGroups, times: Sequence[Counts], level: int) -> Iterator[Groups]:
    for groups in whole.groups.blocks():
        numbers, kept = groups.samples["number"], np.zeros(len(groups.samples), np.bool_)
        for component, own in enumerate(times):
            is_own = groups.samples["component"] == component
            kept[is_own] = own[numbers[is_own]] <= level
        yield groups.where(kept)
