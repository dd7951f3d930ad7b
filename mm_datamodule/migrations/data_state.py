"""Turning the data's state in an older checkpoint into today's.

Versions 1 (release 0.1.0) and 2 (0.2.0) knew rows by their numbers. Those that were trained and held out are found in
the data as it is now, and get their ids. The rows that remain may then come in another order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from mm_datamodule.errors import DataError
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.migrations import data_0_1_0
from mm_datamodule.migrations.data_0_2_0 import SavedProgress
from mm_datamodule.migrations.old_data import (
    LEFT_OUT_KEY,
    UNLESS_SAVED,
    LostPositionError,
    OldComponent,
    OldData,
    steps_digest,
)
from mm_datamodule.migrations.overlong import changes_by_new_default
from mm_datamodule.migrations.streams import entries_of_stream
from mm_datamodule.run.comparison import LIMIT, describe
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.progress import ComponentProgress, DatasetProgress, Progress
from mm_datamodule.run.row_list import RowList
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import OpenSplit, saved_progress
from mm_datamodule.run.state import STATE_KEY, STATE_VERSION
from mm_datamodule.types.counts import Counts, Mask

State = Mapping[str, Any]


def migrate_state(state: State, run: Run, checkpoint: State | None = None) -> State:
    """Return a state of today's version. `checkpoint` is all of a Trainer's, if the state is from one."""
    if state[STATE_KEY] > STATE_VERSION:
        raise DataError(
            f"The checkpoint's data state has version {state[STATE_KEY]}, and this mm_datamodule reads up to "
            f"{STATE_VERSION}. Upgrade mm_datamodule."
        )
    if state[STATE_KEY] == STATE_VERSION:
        return state
    train, left_out, too_long = run.split("train"), (checkpoint or {}).get(LEFT_OUT_KEY, {}), []
    if (state["settings"].get("overlong"), train.settings.overlong) == ("truncate", "auto"):
        too_long = list(changes_by_new_default(OldData(run.configured, state, left_out)))
        if not too_long:
            state = {**state, "settings": state["settings"] | {"overlong": "auto"}}
    old = OldData(run.configured, state, left_out)
    where = {name: state[name] for name in ("epoch", "step", "total_steps")}
    entries: dict[str, Any] = {"changed": True}
    is_stream = old.settings.batching == "stream"
    if is_stream == run.configured.streams("train"):
        sides = _sides(old, train) if is_stream and old.settings.val_fraction else {}
        try:
            entries = _of_plan(old, train) if isinstance(train, PlannedSplit) else entries_of_stream(old, train, sides)
        except LostPositionError as error:
            if train.settings.on_changed_data != "restart":
                raise DataError(
                    f"{error} To keep the weights and the optimizer and start this epoch's data afresh, set "
                    'on_changed_data="restart".'
                ) from None
            entries = describe(train) | (sides if is_stream else _sides(old, train)) | {"known_changes": [str(error)]}
    settings = UNLESS_SAVED | state["settings"] | {LIMIT: entries.get("settings", {}).get(LIMIT)}
    changes = [*too_long, *entries.get("known_changes", ())]
    return {STATE_KEY: STATE_VERSION, **where, **entries, "settings": settings, "known_changes": changes}


def held_out_in(state: State, run: Run) -> Progress:
    """Return a progress that says which rows a checkpoint's run held out, without opening its training data."""
    if state[STATE_KEY] >= STATE_VERSION:
        return saved_progress(state) or Progress()
    return _held_out(OldData(run.configured, state, {}), run.split("val").indexed)


def _held_out(old: OldData, datasets: Sequence[IndexedDataset]) -> Progress:
    sides = (
        DatasetProgress(name=one.name, rows=RowList.of(one), held_out=old.held_out(one.size), has_counted_all=False)
        for one in datasets
    )
    return Progress(val_fraction=old.settings.val_fraction, datasets=tuple(sides))


def _sides(old: OldData, train: OpenSplit) -> dict[str, Any]:
    """Return the entries of a state that knows only which rows are held out."""
    progress = _held_out(old, train.indexed)
    return {"rows": progress.plain_rows(), "now": progress.plain_counts(), "whole_epoch": None}


def _of_plan(old: OldData, train: PlannedSplit) -> dict[str, Any]:
    where = {name: old.state[name] for name in ("epoch", "step", "total_steps")}
    if "course" not in old.state:
        components, changes = data_0_1_0.components_of(old), []
    else:
        saved = SavedProgress(old)
        start = saved.start_if_plain()
        if start and (split := _with_the_same_plan(old, train, *start)):
            return describe(split) | split.saved(**where) | {"changed": start != (0, 0)}
        components, changes = saved.components(), saved.changes
    progress = _progress(old, train, components)
    trained = sum(int(one.times[1].sum()) for one in components)
    epoch_size = train.reopened(progress).plans.first.rates.epoch_size
    split = train.reopened(replace(progress, epoch_left=Fraction(max(epoch_size - trained, 0), epoch_size)))
    return describe(split) | split.saved(**where) | {"changed": True, "known_changes": changes}


def _with_the_same_plan(old: OldData, train: PlannedSplit, epoch: int, total_steps: int) -> PlannedSplit | None:
    """Return the split as it is for a new run from that point, if that has the old run's steps."""
    sides = _held_out(old, train.indexed)
    datasets = tuple(replace(one, has_counted_all=not total_steps) for one in sides.datasets)
    split = train.reopened(replace(sides, epoch=epoch, total_steps=total_steps, datasets=datasets))
    state, saved = old.state, UNLESS_SAVED | old.state["settings"]
    if any(saved.get(name, value) != value for name, value in describe(split)["settings"].items()):
        return None
    for number, statistics in enumerate(split.index.statistics):  # rows may now be left out
        samples = old.samples(old.indexed[number], old.selection.rows_of(number).mask())
        if statistics.totals["samples"] != np.count_nonzero(~samples["attached"]):
            return None
    coming = split.plans.steps(state["epoch"], state["step"], state["step"] + 1)
    return split if state["plan"] in ("", "".join(map(steps_digest, coming))) else None


def _progress(old: OldData, train: PlannedSplit, components: Sequence[OldComponent]) -> Progress:
    state, settings = old.state, train.settings
    shares = next(own for step, own in reversed(train.selection.mixtures) if step <= state["total_steps"])
    takes_whole_passes = shares[0].weight is None and settings.temperature == 1 and not settings.samples_per_epoch
    present = {dataset.name: dataset for dataset in train.indexed}
    datasets: dict[str, DatasetProgress] = {}
    for one in components:
        dataset, (in_all, in_epoch) = present.get(one.dataset.name, one.dataset), one.times
        times = in_epoch if takes_whole_passes and dataset.name in present else in_all
        own = ComponentProgress(rows=_padded(one.rows, dataset), times=_by_sample(times, dataset), epoch=state["epoch"])
        has_lost_passes = not np.array_equal(times > 0, in_all > 0)
        before = datasets.get(dataset.name) or _untrained(old, dataset, one.rows.size)
        datasets[dataset.name] = before.with_component(one.rank, own, has_lost_passes=has_lost_passes)
    # The datasets of a schedule's later mixtures have no components yet, but their rows are already held out.
    later = [one for one in train.indexed if one.name not in datasets and "mixture_schedule" in state["settings"]]
    return Progress(
        epoch=state["epoch"],
        step=state["step"],
        total_steps=state["total_steps"],
        val_fraction=old.settings.val_fraction,
        datasets=(*datasets.values(), *(_untrained(old, one, one.size) for one in later)),
    )


def _untrained(old: OldData, dataset: IndexedDataset, size: int) -> DatasetProgress:
    """The dataset had `size` rows. Any others have been appended since."""
    held_out, is_old = _padded(old.held_out(size), dataset), _padded(~Mask.empty(size), dataset)
    return DatasetProgress(name=dataset.name, rows=RowList.of(dataset), held_out=held_out, is_new=~is_old)


def _padded(mask: Mask, dataset: IndexedDataset) -> Mask:
    return Mask.of(np.pad(mask.array(), (0, dataset.size - mask.size)))


def _by_sample(times: np.ndarray, dataset: IndexedDataset) -> Counts:
    """A row that was one sample, or a pair, gives its count to all the samples that it is now."""
    rows = dataset.index.samples[:, 0]
    times = np.pad(times, [(0, dataset.size - len(times)), (0, 0)])
    parts = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return Counts.of(times[rows, 0 if dataset.dataset.has_pairs else np.minimum(parts, times.shape[1] - 1)])
