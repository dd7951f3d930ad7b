"""What a checkpoint holds about the data, and how a run goes on from it.

The state has the position, a description of the data, and where each dataset stands. A resume opens the data again and
compares it with the description. If it is the same, the run goes on exactly. If not, `on_changed_data` decides.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_datamodule.errors import DataError
from mm_datamodule.index.row_lists import SavedRows, as_text, without
from mm_datamodule.run.change import continue_from
from mm_datamodule.run.comparison import changed_limit, changed_settings, changes, describe
from mm_datamodule.run.first_state import first_standings
from mm_datamodule.run.identity import Recognised
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import is_first_process
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.standing import Origin, SavedCourse
from mm_datamodule.run.tally import LostLineError
from mm_datamodule.types.text import counted

STATE_KEY = "mm_datamodule"  # marks our state, under whichever class name Lightning files it, and holds its version
STATE_VERSION = 2  # 1 lacks "course" and "bookmark"
# The rows of `left_out` lie beside the state in a Trainer's checkpoint, and otherwise in it. No rows, no key.
LEFT_OUT_KEY = "mm_datamodule_unreadable_rows"
READING_VERSION = 2  # of how rows are read. A state of release 0.1.0 has none.


def make_state(run: Run) -> dict[str, Any]:
    train, position = run.split("train"), run.position
    rows = {} if run.launch.trainers_epoch else left_out(run)
    return {
        STATE_KEY: STATE_VERSION,
        "reading": READING_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "total_steps": position.total_steps,
        **describe(train, position.epoch, position.step),
        **train.saved(position.epoch, position.step),
        **({LEFT_OUT_KEY: rows} if rows else {}),
    }


def left_out(run: Run) -> dict[str, str]:
    """Return the rows whose media were unreadable when the run began. Taking them in later would change its plan."""
    train = run.split("train")
    if not isinstance(train, PlannedSplit):
        return {}
    rows = dict(train.left_out)  # it also has datasets that have left, and may come back
    for name, own in train.table.unreadable.items():
        rows[name] = np.sort(np.concatenate([own, without(rows.get(name, own), own)]), kind="stable")
    return {name: as_text(own) for name, own in rows.items()}


def find_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    return next((value for value in checkpoint.values() if isinstance(value, dict) and STATE_KEY in value), None)


def take_over(train: OpenSplit, state: Mapping[str, Any]) -> list[str]:
    """Have a split go on with a saved run's plan. If it cannot, return the reasons and leave it with its own."""
    _check_version(state)
    train.go_on_from(state)
    try:
        found = changes(state, train)
    except LostLineError as error:
        found = [str(error)]
    if not found:
        found = [sentence for sentence, is_fatal in _unlike_rows(train, state) if is_fatal]
    if found:
        train.start_afresh()
    return found


def restore(run: Run, state: Mapping[str, Any], left_out_before: SavedRows) -> None:
    train, left_out_before = run.split("train"), state.get(LEFT_OUT_KEY, left_out_before)
    found = _differences(train, state, left_out_before)
    if (edits := [] if found else other_rows(train, state)) or found:
        if train.settings.on_changed_data == "continue":
            assert isinstance(train, PlannedSplit)  # the settings refuse it for a stream
            return _continue(run, train, state, left_out_before)
        if found:
            return restart(run, found, state["epoch"], state["total_steps"])
        _say(
            f"The data goes on as if it were unchanged, since its token counts are the same:{_listed(edits)}\n"
            'To have those datasets start afresh, set on_changed_data="continue".'
        )
    return run.position.resume_at(state["epoch"], state["step"], state["total_steps"])


def other_rows(train: OpenSplit, state: Mapping[str, Any]) -> list[str]:
    """After `take_over` has found nothing, return a sentence on each dataset that is still not what it was."""
    return [sentence for sentence, _ in _unlike_rows(train, state)]


def follow(run: Run, earlier: Run) -> bool:
    """Go on from an earlier run in this process, if the data is the same or may continue. Return whether it does."""
    train, state, rows = run.split("train"), make_state(earlier), left_out(earlier)
    may_continue = train.settings.on_changed_data == "continue" and "course" in state
    if not may_continue and (_differences(train, state, rows) or other_rows(train, state)):
        return False
    restore(run, state, rows)
    return True


def start_afresh(run: Run, epoch: int, total_steps: int) -> None:
    """Begin an epoch as if no row had come before."""
    if isinstance(train := run.split("train"), PlannedSplit):
        train.leave_out({})
        train.plan_from(Origin(epoch=epoch, total_steps=total_steps))
    run.position.resume_at(epoch, 0, total_steps)


def restart(run: Run, reasons: Sequence[str], epoch: int, total_steps: int) -> None:
    """Refuse a checkpoint that the data cannot go on from, or start its epoch afresh if the settings allow that."""
    listed, train = _listed(reasons), run.split("train")
    if run.configured.settings.on_changed_data == "raise":
        go_on = 'To have each dataset go on where it stood, set on_changed_data="continue". '
        raise DataError(
            f"The data cannot go on from this checkpoint:{listed}\nUndo that. {go_on * isinstance(train, PlannedSplit)}"
            'To keep the weights and the optimizer and start this epoch\'s data afresh, set on_changed_data="restart".'
        )
    _say(f"The data starts afresh at epoch {epoch}, since it cannot go on:{listed}")
    start_afresh(run, epoch, total_steps)


def _check_version(state: Mapping[str, Any]) -> None:
    if state[STATE_KEY] > STATE_VERSION:
        raise DataError(
            f"The checkpoint's data state has version {state[STATE_KEY]}, and this mm_datamodule reads up to "
            f"{STATE_VERSION}. Upgrade mm_datamodule."
        )


def _differences(train: OpenSplit, state: Mapping[str, Any], rows: SavedRows) -> list[str]:
    """Leave out the rows that the saved run did, and take over its plan or return why that cannot be done."""
    _check_version(state)
    if isinstance(train, PlannedSplit):
        known = Recognised(train.table, SavedCourse.read(state["course"]).standings if "course" in state else ())
        train.leave_out({known.name(name): own for name, own in rows.items() if name not in known.edited})
    return take_over(train, state)


def _unlike_rows(train: OpenSplit, state: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield a sentence on each dataset that has other rows with the same token counts, and whether the run must stop.

    A mere edit need not stop it, as in release 0.1.0, unless the plan follows from where those very rows stood.
    """
    if not isinstance(train, PlannedSplit) or "course" not in state:
        return
    saved = SavedCourse.read(state["course"])
    known, has_changed_before = Recognised(train.table, saved.standings), bool(saved.origin.standings)
    for name in known.edited:
        yield f"The rows of {name!r} have been edited since the checkpoint was saved.", has_changed_before
    for old, name in zip(saved.trained_on, train.course.datasets_at(state["epoch"], state["step"]), strict=False):
        if known.name(old) != name:
            yield (
                f"Dataset {name!r} has taken the place of {old!r}.",
                has_changed_before or not known.say_the_same(old, name),
            )


def _continue(run: Run, train: PlannedSplit, state: Mapping[str, Any], left_out: SavedRows) -> None:
    if state["settings"]["batching"] == "stream":
        raise DataError(
            'This checkpoint is of a run with batching="stream", which does not record where each dataset stands. '
            'Undo the change, or set on_changed_data="restart".'
        )
    here = Origin(epoch=state["epoch"], step=state["step"], total_steps=state["total_steps"])
    if "course" in state:
        saved = SavedCourse.read(state["course"])
        standings, trained_on = saved.standings, saved.trained_on
    else:
        standings = first_standings(state, run.configured, left_out)
        trained_on = list(dict.fromkeys(one.dataset for one in standings))
    settings = changed_settings(state, train)
    lines = [f"{name} was {before!r} and is {current!r}." for name, (before, current) in settings.items()]
    lines += changed_limit(state, train)
    if train.settings.val_fraction > state["settings"]["val_fraction"]:
        lines.append("So validation now has rows that were trained on, and its loss will be too low.")
    lines += continue_from(train, replace(here, standings=standings), trained_on)
    epoch, step = train.course.locate(here.total_steps)
    outlook = f"Epoch {epoch} now has {counted(train.course.trained_in(epoch), 'step')}"
    if epoch > here.epoch:
        outlook = f"Epoch {here.epoch} has nothing left. {outlook}"
    outlook += f", of which {step:,} {'is' if step == 1 else 'are'} done." if step else "."
    _say(f"The data has changed, and goes on from step {here.total_steps}:{_listed(lines)}\n{outlook}")
    run.position.resume_at(epoch, step, here.total_steps)


def _say(message: str) -> None:
    if is_first_process():
        warnings.warn(message, stacklevel=2)


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
