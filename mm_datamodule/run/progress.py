"""Progress: where a run stands, and how often each of its samples has been trained.

Only differences between a dataset's samples matter, so passes that all of them have had are taken off. Most counts are
then 0 or 1, and a new row is level with those that the current pass has yet to reach.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from operator import or_
from typing import Any, Self

import numpy as np

from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.hold_out import Sides
from mm_datamodule.run.row_list import RowList, counts_as_text, counts_from_text, mask_as_text, mask_from_text
from mm_datamodule.types.counts import Counts, Mask


@dataclass(frozen=True, kw_only=True)
class ComponentProgress:
    rows: Mask  # those that the mixture takes
    times: Counts  # by the samples' numbers
    epoch: int  # the last one whose mixture had this component


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetProgress:
    name: str
    rows: RowList
    held_out: Mask  # by `val_fraction`
    is_new: Mask | None = None  # the rows whose side is not settled yet, if there are any
    is_edited: bool = False  # since the plan that counted its samples
    components: Mapping[int, ComponentProgress] = field(default_factory=dict)  # by rank: 0 is the one with most rows
    has_counted_all: bool = True  # False once passes have been taken off, so that any row may have been trained

    @classmethod
    def new(cls, dataset: IndexedDataset) -> Self:
        nothing = Mask.empty(dataset.size)
        return cls(name=dataset.name, rows=RowList.of(dataset), held_out=nothing, is_new=~nothing)

    def trained_samples(self) -> Mask:
        """Return the samples that have a count in any component."""
        return reduce(or_, (one.times.nonzero() for one in self.components.values()), Mask.empty(self.rows.samples))

    def trained_rows(self) -> Mask:
        """Return the rows of which some sample has a count."""
        flags = np.zeros(self.rows.size, np.bool_)
        if trained := self.trained_samples():
            row_of_sample = np.repeat(np.arange(self.rows.size, dtype=np.int32), self.rows.parts())
            flags[row_of_sample[trained.array()]] = True
        return Mask.of(flags)

    def with_component(self, rank: int, component: ComponentProgress, *, has_lost_passes: bool) -> Self:
        components = dict(sorted({**self.components, rank: component}.items()))
        return replace(self, components=components, has_counted_all=self.has_counted_all and not has_lost_passes)

    def sides(self, *, same_fraction: bool) -> Sides:
        """Under another `val_fraction` the rows are divided anew, but none that may have been trained is held out."""
        known = ~(Mask.empty(self.rows.size) if self.is_new is None else self.is_new)
        if same_fraction:
            return Sides(known & ~self.held_out, self.held_out)
        train = self.trained_rows() if self.has_counted_all else known & ~self.held_out
        return Sides(train, Mask.empty(self.rows.size))

    def plain(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rows": self.rows.plain(),
            "held_out": mask_as_text(self.held_out),
            "components": [[rank, mask_as_text(~one.rows)] for rank, one in self.components.items()],
        }

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Self:
        rows = RowList.read(plain["rows"])
        components = {
            rank: ComponentProgress(rows=~mask_from_text(others, rows.size), times=Counts(rows.samples), epoch=0)
            for rank, others in plain["components"]
        }
        held_out = mask_from_text(plain["held_out"], rows.size)
        return cls(name=plain["name"], rows=rows, held_out=held_out, components=components)


@dataclass(frozen=True, kw_only=True)
class Progress:
    epoch: int = 0
    step: int = 0  # completed steps of that epoch
    total_steps: int = 0  # completed steps of the run
    epoch_left: Fraction = Fraction(1)  # the part of the epoch's samples that is still to come
    val_fraction: float = 0.0  # by which the rows were held out
    # First those of the split, in its order. Any others have rows that have left the data, and may come back.
    datasets: tuple[DatasetProgress, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not self.step and not any(dataset.trained_samples() for dataset in self.datasets)

    @property
    def chosen_rows(self) -> dict[tuple[int, int], Mask]:
        """The rows of each component, by its dataset's number and its rank."""
        numbered = enumerate(self.datasets)
        return {(number, rank): one.rows for number, dataset in numbered for rank, one in dataset.components.items()}

    def restarted(self, epoch: int, total_steps: int) -> Self:
        """Forget the counts. Rows keep their sides."""
        datasets = tuple(
            replace(one, components={}, has_counted_all=one.has_counted_all and not one.trained_samples())
            for one in self.datasets
        )
        return type(self)(epoch=epoch, total_steps=total_steps, val_fraction=self.val_fraction, datasets=datasets)

    def plain_rows(self) -> dict[str, Any]:
        """Return, as plain values, what stays the same under one plan."""
        return {"val_fraction": self.val_fraction, "datasets": [dataset.plain() for dataset in self.datasets]}

    def plain_counts(self) -> dict[str, Any]:
        """Return the rest."""
        return {
            "position": [self.epoch, self.step, self.total_steps],
            "epoch_left": str(self.epoch_left),
            "has_counted_all": [dataset.has_counted_all for dataset in self.datasets],
            "times": [
                [[one.epoch, counts_as_text(one.times)] for one in dataset.components.values()]
                for dataset in self.datasets
            ],
        }

    @classmethod
    def read(cls, rows: Mapping[str, Any], counts: Mapping[str, Any]) -> Self:
        datasets = tuple(map(DatasetProgress.read, rows["datasets"]))
        return cls(val_fraction=rows["val_fraction"], datasets=datasets).with_counts(counts)

    def with_counts(self, plain: Mapping[str, Any]) -> Self:
        datasets = []
        for dataset, has_counted_all, own in zip(self.datasets, plain["has_counted_all"], plain["times"], strict=True):
            components = {
                rank: replace(one, epoch=epoch, times=counts_from_text(times, dataset.rows.samples))
                for (rank, one), (epoch, times) in zip(dataset.components.items(), own, strict=True)
            }
            datasets.append(replace(dataset, components=components, has_counted_all=has_counted_all))
        epoch, step, total_steps = plain["position"]
        left = Fraction(plain["epoch_left"])
        return replace(self, epoch=epoch, step=step, total_steps=total_steps, epoch_left=left, datasets=tuple(datasets))
