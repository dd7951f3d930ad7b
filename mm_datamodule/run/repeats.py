"""Which rows have media that a run will meet more than once. This only saves time and space, so fingerprints serve."""

from collections.abc import Sequence

import numpy as np

from mm_datamodule.index.derived import DerivedCache, Draft
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.counts import Mask


def rows_that_come_again(split: OpenSplit, passes: float, others: Sequence[OpenSplit]) -> dict[str, Mask | None]:
    """Return by dataset the rows whose media come again, or None for all of them, if the split has so many passes."""
    if not isinstance(split, PlannedSplit):  # a stream has no index
        return {dataset.name: None for dataset in split.datasets if passes > 1}
    plan, again = split.plans.first, dict[str, Mask | None]()
    for component, count in zip(plan.components, plan.rates.per_epoch(), strict=True):
        if passes * count > component.filtered.statistics.totals["samples"]:
            again[split.datasets[component.dataset].name] = None
    if len(again) == len(split.datasets):
        return again
    planned = [one for one in (split, *others) if isinstance(one, PlannedSplit)]
    indexed = {dataset.name: dataset for one in planned for dataset in one.indexed}
    inputs = [(name, dataset.index.digests.ids, dataset.index.digest) for name, dataset in indexed.items()]
    found = DerivedCache(split.datasets, split.settings.cache_dir).get(
        "repeats", inputs, lambda: Draft(arrays=_with_repeated_media(list(indexed.values())))
    )
    masks = {dataset.name: Mask(dataset.size, found.read(dataset.name)) for dataset in split.indexed}
    return {name: rows for name, rows in masks.items() if rows} | again


def _with_repeated_media(datasets: Sequence[IndexedDataset]) -> dict[str, np.ndarray]:
    """Mark the rows that have an item in common with another, or whose media are in several samples."""
    everything = np.sort(np.concatenate([dataset.index.media_ids[:, 1] for dataset in datasets]))
    repeated = everything[1:][everything[1:] == everything[:-1]]
    marked = {}
    for dataset in datasets:
        rows, media = dataset.index.media_ids.T
        samples = np.bincount(dataset.index.samples[:, 0], minlength=dataset.size)
        flags = np.zeros(dataset.size, np.bool_)
        flags[rows[np.isin(media, repeated) | (samples[rows] > 1 + dataset.dataset.has_pairs)]] = True
        marked[dataset.name] = Mask.of(flags).bits
    return marked
