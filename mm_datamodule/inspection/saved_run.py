"""Reads a checkpoint, to check that the data has not changed since and to plan the steps of its run."""

import warnings
from pathlib import Path
from pickle import UnpicklingError

import torch

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.migrations.data_state import migrate_state
from mm_datamodule.run.comparison import compare
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import saved_progress
from mm_datamodule.run.state import find_state, restore


class SavedRun:
    def __init__(self, checkpoint: str | Path) -> None:
        path = Path(checkpoint).expanduser()
        file = path / "meta.pt" if path.is_dir() else path  # a sharded one keeps all but the weights there
        try:
            saved = torch.load(file, map_location="meta", weights_only=True, mmap=True)
        except (OSError, RuntimeError, UnpicklingError) as error:
            raise ConfigError(f"The checkpoint {path} cannot be read: {error}") from error
        if not isinstance(saved, dict) or (state := find_state(saved)) is None:
            raise ConfigError(f"The checkpoint {path} was not saved with a MultimodalDataModule's position.")
        self._state, self._checkpoint = state, saved

    def go_on_with(self, run: Run, step: int) -> list[str]:
        """Give the run the plan that has this step, and return notes on it.

        That is the saved run's own plan. If the data differs and is to "continue", it is the plan of a resume.
        """
        state, train = migrate_state(self._state, run, self._checkpoint), run.split("train")
        changes, may_continue = compare(state, train), train.settings.on_changed_data == "continue"
        if changes and not (may_continue and step >= state["total_steps"]):
            remedy = "Give the config and the --world-size of that run."
            if may_continue:
                remedy += f" With this config, the checkpoint tells only of steps from {state['total_steps']} on."
            raise DataError("\n  ".join(["These are not the steps of the checkpoint's run:", *changes]) + f"\n{remedy}")
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            restore(run, state)
        if run.was_changed:
            notes = [str(one.message) for one in said if one.category is UserWarning]
            return ["This is the step of a run that goes on from this checkpoint.", *notes] if notes else []
        # The checkpoint has only the plan of its own step. Earlier entries of a schedule follow from the start.
        run.go_on_with(train.reopened((saved_progress(state) or Progress()).restarted(0, 0)))
        return []
