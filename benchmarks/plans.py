"""Planning straight from arrays of numbers, with no dataset, and reading whole epochs of the plan."""

from itertools import pairwise

import numpy as np

from mm_datamodule.planning import Planner, Steps
from mm_datamodule.planning.groups import SAMPLE, Groups, SortedGroups, Sorting
from mm_datamodule.planning.mixture import Component, GroupedComponents, GroupedMixture, Share, epoch_rates
from mm_datamodule.planning.sharing import group_by_prefix


class Epoch(Steps):
    @property
    def sample_ids(self):
        """A sample's place in the arrays. The sides of pair n are 2n and 2n + 1."""
        return self.samples["number"]

    @property
    def shared(self):
        return self.samples["shared"]


def samples_of(lengths, labels=None, media=None):
    samples = np.zeros(len(lengths), SAMPLE)
    samples["row"] = samples["number"] = np.arange(len(samples))
    samples["length"], samples["label_tokens"] = lengths, lengths if labels is None else labels
    samples["media_tokens"] = 0 if media is None else media
    return samples


def as_pairs(samples, trunks):
    """Attach each second sample to the one before, from which it takes `trunks` tokens."""
    samples["row"], samples["part"] = np.divmod(samples["number"], 2)
    samples["attached"][1::2], samples["shared"][1::2] = True, trunks
    return samples


def component_of(number, groups, settings, repeats=1):
    samples = groups.samples
    totals = {"samples": len(groups), "tokens": samples["length"].sum(), "label_tokens": samples["label_tokens"].sum()}
    return Component(dataset=number, samples=len(groups), total=int(totals[settings.weight_by]), repeats=repeats)


def grouped(datasets, shares, settings, tree=None):
    """`tree` has an entry for each row. Datasets that are drawn at one rate may share prefixes."""
    sorting = Sorting.of(settings)
    if tree is None:
        lists = enumerate(SortedGroups.of(groups, sorting) for groups in datasets)
        return GroupedMixture(parts=tuple(GroupedComponents(components=(n,), pools={0: own}) for n, own in lists))
    together = {}
    for number, count in enumerate(epoch_rates(shares, settings).per_epoch()):
        together.setdefault(count / len(datasets[number]), []).append(number)
    parts = [Groups.join([datasets[number] for number in numbers]) for numbers in together.values()]
    for part, numbers in zip(parts, together.values(), strict=True):
        part.samples["component"] = np.repeat(range(len(numbers)), [len(datasets[n].samples) for n in numbers])
    rows = np.concatenate([part.samples["row"][part.offsets[:-1]] for part in parts])
    formed = group_by_prefix(parts, list(together), tree(rows), settings)
    parts = (
        GroupedComponents(
            components=tuple(numbers), pools={n: SortedGroups.of(own, sorting) for n, own in pools.items()}
        )
        for numbers, pools in zip(together.values(), formed.pools, strict=True)
    )
    return GroupedMixture(parts=tuple(parts), reserved=formed.reserved, trunks=formed.trunks)


class ArrayPlanner:
    """The rows are cut into datasets of these `sizes`. A `tree` is of the entries that `in_tree` gives for the rows."""

    def __init__(self, samples, settings, sizes=None, weights=None, tree=None, in_tree=None):
        groups = Groups.of(samples)
        edges = np.cumsum([0, *([len(groups)] if sizes is None else sizes)])
        datasets = [groups.take(np.arange(start, stop)) for start, stop in pairwise(edges)]
        shares = [
            Share(name=chr(ord("a") + n), weight=weights and weights[n], components=(component_of(n, own, settings),))
            for n, own in enumerate(datasets)
        ]
        of_rows = tree and (lambda rows: tree.of_samples(rows if in_tree is None else in_tree[rows]))
        of_rows = of_rows if settings.batching == "pack" else None
        self.planner = Planner(grouped(datasets, shares, settings, of_rows), shares, settings)
        self.steps = self.planner.steps_in(0)

    def epoch(self, number):
        return Epoch(**vars(Steps.join(list(self.planner.steps(number, 0)))))
