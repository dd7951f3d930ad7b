"""What a checkpoint holds about the data, and how a run goes on from it.

The state has the position, a description of the data, the progress that the plan began from, and the progress now. If
the data is the same, a resume makes that plan again. If not, it makes a new plan from the progress now, or from none,
or it stops, as `on_changed_data` says.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mm_datamodule.errors import DataError
from mm_datamodule.run.comparison import compare, describe
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.ranks import is_first_process
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import saved_progress

STATE_KEY = "mm_datamodule"  # marks our state, under whichever class name Lightning files it, and holds its version
STATE_VERSION = 3
_REPLANNED = "It is planned in another order, as when media have become readable or the validation data has changed."


def make_state(run: Run) -> dict[str, Any]:
    train, position = run.split("train"), run.position
    where = {"epoch": position.epoch, "step": position.step, "total_steps": position.total_steps}
    return {STATE_KEY: STATE_VERSION, **where, **describe(train), **train.saved(**where), "changed": run.was_changed}


def find_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    return next((value for value in checkpoint.values() if isinstance(value, dict) and STATE_KEY in value), None)


def restore(run: Run, state: Mapping[str, Any]) -> None:
    """Go on from a state of this version."""
    train = run.split("train")
    changes = compare(state, train)
    if changes and train.settings.on_changed_data != "continue":
        restart(run, changes, state["epoch"], state["total_steps"], saved_progress(state))
        return
    train = train.continued(state) if changes else train.resumed(state)
    run.go_on_with(train)
    run.resume_at(state["epoch"], state["step"], state["total_steps"])
    run.was_changed = state["changed"] or train.is_replanned
    if train.is_replanned:
        sentences = [*(changes or [_REPLANNED]), *train.outlook()]
        _say(f"The data has changed, and goes on from step {state['total_steps']}:{_listed(sentences)}")


def restart(run: Run, reasons: Sequence[str], epoch: int, total_steps: int, progress: Progress | None = None) -> None:
    """Refuse a checkpoint that the data cannot go on from, or start its epoch afresh if the settings allow that."""
    settings = run.configured.settings
    if settings.on_changed_data == "raise":
        go_on = 'To go on with the rows that have not been trained, set on_changed_data="continue". '
        raise DataError(
            f"The data cannot go on from this checkpoint:{_listed(reasons)}\n"
            f"If you did not mean that, undo it. {go_on * (settings.batching != 'stream')}To keep the weights and the "
            'optimizer and start this epoch\'s data afresh, set on_changed_data="restart".'
        )
    _say(f"The data starts afresh at epoch {epoch}, since it cannot go on:{_listed(reasons)}")
    start_afresh(run, epoch, total_steps, progress)


def start_afresh(run: Run, epoch: int, total_steps: int, progress: Progress | None = None) -> None:
    """Begin an epoch as if no row had come before. Only for holding rows out does an earlier `progress` still count."""
    train, known = run.split("train"), Progress()
    if progress is not None and (train.holds_rows_out or not run.configured.streams("train")):
        with suppress(DataError):  # a very large dataset's rows cannot be followed through all edits
            known = train.reopened(progress).progress
    run.go_on_with(train.reopened(known.restarted(epoch, total_steps)))
    run.resume_at(epoch, 0, total_steps)
    run.was_changed = True


def follow(run: Run, earlier: Run) -> bool:
    """Go on from an earlier run in this process, if the data is the same or may continue. Return whether it does."""
    train, state = run.split("train"), make_state(earlier)
    may_continue = train.settings.on_changed_data == "continue" and state["settings"]["batching"] != "stream"
    if not may_continue and compare(state, train):
        return False
    restore(run, state)
    return True


def _say(message: str) -> None:
    if is_first_process():
        warnings.warn(message, stacklevel=2)


def _listed(sentences: Sequence[str]) -> str:
    return "".join(f"\n  {sentence}" for sentence in sentences)
