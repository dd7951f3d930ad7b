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
from mm_datamodule.migrations.data_0_2_0 import SavedCourse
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
    state, changes = old.state, []
    where = {name: state[name] for name in ("epoch", "step", "total_steps")}
    if "course" in state:
        course = SavedCourse(old)
        if origin := course.origin_if_plain():
            begun = replace(_held_out(old, train.indexed), epoch=origin[0], total_steps=origin[1])
            begun = replace(begun, datasets=tuple(replace(one, has_counted_all=True) for one in begun.datasets))
            if _has_the_same_plan(split := train.reopened(begun), old):
                return describe(split) | split.saved(**where) | {"changed": origin != (0, 0)}
        components, changes = course.components(), course.changes
    else:
        components = data_0_1_0.components_of(old)
    split = train.reopened(_progress(old, train, components))
    return describe(split) | split.saved(**where) | {"changed": True, "known_changes": changes}


def _has_the_same_plan(split: PlannedSplit, old: OldData) -> bool:
    state, saved = old.state, UNLESS_SAVED | old.state["settings"]
    is_set_alike = all(saved.get(name, value) == value for name, value in describe(split)["settings"].items())
    statistics = zip(split.index.statistics, old.indexed, strict=True)
    has_same_samples = all(
        now.totals["samples"] == np.count_nonzero(~old.samples(one, old.selection.rows_of(n).mask())["attached"])
        for n, (now, one) in enumerate(statistics)
    )
    if not (is_set_alike and has_same_samples):
        return False
    coming = split.plans.steps(state["epoch"], state["step"], state["step"] + 1)
    return not state["plan"] or state["plan"] == "".join(map(steps_digest, coming))


def _progress(old: OldData, train: PlannedSplit, components: Sequence[OldComponent]) -> Progress:
    state, settings = old.state, train.settings
    shares = next(own for step, own in reversed(train.selection.mixtures) if step <= state["total_steps"])
    takes_whole_passes = shares[0].weight is None and settings.temperature == 1 and not settings.samples_per_epoch
    present = {dataset.name: dataset for dataset in train.indexed}
    datasets: dict[str, DatasetProgress] = {}
    for one in components:
        dataset, size = present.get(one.dataset.name, one.dataset), one.rows.size
        times = one.times[1 if takes_whole_passes and dataset.name in present else 0]
        before = datasets.get(dataset.name) or DatasetProgress(
            name=dataset.name,
            rows=RowList.of(dataset),
            held_out=_padded(old.held_out(size), dataset),
            is_new=~_padded(~Mask.empty(size), dataset),
        )
        own = ComponentProgress(rows=_padded(one.rows, dataset), times=_by_sample(times, dataset), epoch=state["epoch"])
        datasets[dataset.name] = replace(
            before,
            components={**before.components, one.rank: own},
            has_counted_all=before.has_counted_all and np.array_equal(times > 0, one.times[0] > 0),
        )
    later = [one for one in train.indexed if one.name not in datasets and "mixture_schedule" in state["settings"]]
    sides = 2 if train.index.has_pairs else 1
    trained = sum(int(one.times[1, :, : None if sides == 1 else 1].sum()) for one in components)
    return Progress(
        epoch=state["epoch"],
        step=state["step"],
        total_steps=state["total_steps"],
        epoch_left=max(1 - Fraction(trained, train.plans.first.rates.epoch_size), Fraction(0)),
        val_fraction=old.settings.val_fraction,
        datasets=(*datasets.values(), *_held_out(old, later).datasets),
    )


def _padded(mask: Mask, dataset: IndexedDataset) -> Mask:
    return Mask.of(np.pad(mask.array(), (0, dataset.size - mask.size)))


def _by_sample(times: np.ndarray, dataset: IndexedDataset) -> Counts:
    """A row that was one sample, or a pair, gives its count to all the samples that it is now."""
    rows = dataset.index.samples[:, 0]
    times = np.pad(times, [(0, dataset.size - len(times)), (0, 0)])
    parts = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return Counts.of(times[rows, 0 if dataset.dataset.has_pairs else np.minimum(parts, times.shape[1] - 1)])
