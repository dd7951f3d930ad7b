"""A split's rows as evaluation would take them: each once, in order, whatever the mixture's weights and repeats."""

from collections.abc import Collection
from dataclasses import replace

from mm_datamodule.index.selection import Part, SelectedShare, Selection
from mm_datamodule.mixture import RowSet
from mm_datamodule.run.planned_split import PlannedSplit


def each_row_once(split: PlannedSplit, datasets: Collection[str]) -> PlannedSplit:
    """Return a split of all the rows that any epoch may draw from the named datasets."""
    numbers = [number for number, dataset in enumerate(split.datasets) if dataset.name in datasets]
    parts = (Part(dataset=new, rows=RowSet.of(split.index.filtered[old].rows)) for new, old in enumerate(numbers))
    taken = tuple(split.datasets[number] for number in numbers)
    shares = tuple(SelectedShare(name=taken[part.dataset].name, weight=None, parts=(part,)) for part in parts)
    configured = split.configured.with_settings(replace(split.settings, val_fraction=0.0))
    selection, indexed = Selection(datasets=taken, shares=shares), [split.indexed[number] for number in numbers]
    return PlannedSplit(configured, "val", split.launch, written=selection, indexed=indexed)
