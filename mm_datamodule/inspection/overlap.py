"""Counts rows that stand more than once in the data, and media that training shares with validation."""

from collections.abc import Iterable

import numpy as np

from mm_datamodule.index.row_ids import NO_ID, Ids
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.text import counted


def count_duplicates(split: PlannedSplit, dataset: int) -> int:
    """Return how many of the rows that the split takes from a dataset equal an earlier one of them."""
    ids = split.indexed[dataset].index.ids[split.index.filtered[dataset].rows.array()]
    ids = np.sort(ids[ids != NO_ID])
    return int(np.count_nonzero(ids[1:] == ids[:-1]))


def repeated_media_notes(split: PlannedSplit) -> list[str]:
    """Say, from the index that is there, whether `share_prefixes` is worth an estimate."""
    media = media_of(split, range(len(split.datasets)))
    if (distinct := len(np.unique(media))) == len(media):
        return []
    return [f"The rows have {len(media):,} media items, of which {distinct:,} differ, so share_prefixes may save much."]


def shared_media_notes(train: PlannedSplit, validation: PlannedSplit) -> list[str]:
    evaluated = np.unique(media_of(validation, range(len(validation.datasets))))
    if not (shared := int(np.isin(evaluated, media_of(train, range(len(train.datasets)))).sum())):
        return []
    return [
        f"Training has {shared:,} of the validation data's {counted(len(evaluated), 'media item')} too, so the "
        "validation loss may be too low. val_fraction would hold rows out by their media."
    ]


def media_of(split: PlannedSplit, datasets: Iterable[int]) -> Ids:
    """Return the fingerprints in each row that the split uses of these datasets."""
    found = []
    for number in datasets:
        indexed, filtered = split.indexed[number], split.index.filtered[number]
        is_used = np.zeros(indexed.size, np.bool_)
        is_used[indexed.index.samples[:, 0][filtered.usable.array()]] = True
        rows, media = indexed.index.media_ids.T
        found.append(media[is_used[rows]])
    return np.concatenate(found)
