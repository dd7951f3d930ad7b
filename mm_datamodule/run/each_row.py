"""A split's rows as evaluation would take them: each once, in order, whatever the mixture's weights and repeats."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.selection import Part, SelectedShare, Selection
from mm_datamodule.mixture import RowSet
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.settings import Split
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.counts import Mask


def each_row_once(split: PlannedSplit, datasets: Collection[str]) -> PlannedSplit:
    """Return a split of all the rows that any epoch may draw from the named datasets."""
    both = zip(split.datasets, split.index.filtered, strict=True)
    return rows_once(split, {dataset.name: filtered.rows for dataset, filtered in both if dataset.name in datasets})


def rows_once(split: PlannedSplit, rows: Mapping[str, Mask]) -> PlannedSplit:
    """Return a split of these rows of each named dataset."""
    return split_of(split, "val", {one: rows[one.name] for one in split.indexed if one.name in rows})


def split_of(like: OpenSplit, name: Split, rows: Mapping[IndexedDataset, Mask]) -> PlannedSplit:
    shares = tuple(
        SelectedShare(name=one.name, weight=None, parts=(Part(dataset=number, rows=RowSet.of(rows[one])),))
        for number, one in enumerate(rows)
    )
    configured = like.configured.with_settings(replace(like.settings, val_fraction=0.0))
    selection = Selection(datasets=tuple(one.dataset for one in rows), shares=shares)
    return PlannedSplit(configured, name, like.launch, written=selection, indexed=list(rows))
