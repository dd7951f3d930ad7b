"""Following a run's steps under a Trainer, and going on from a checkpoint."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer

from mm_datamodule.errors import DataError
from mm_datamodule.migrations.data_state import migrate_state
from mm_datamodule.run.ranks import on_all_ranks
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import saved_progress
from mm_datamodule.run.state import find_state, follow, make_state, restart, restore, start_afresh
from mm_datamodule.trainer.launch import ends_a_step
from mm_datamodule.trainer.lightning_internals import (
    Undo,
    correct_step_estimate,
    forget_train_loader,
    realign_fit_loop,
    realign_running_fit_loop,
    renew_train_loader,
    when_weights_begin_to_move,
)
from mm_datamodule.types.text import counted

log = logging.getLogger(__name__)
_HALF_A_STEP = (
    "No checkpoint is written: the optimizer has begun to change the weights, and the step is not yet complete, so a "
    "resume would train on its rows twice."
)


class ResumeCallback(Callback):
    """Records each completed step, and restores the loader's position from a checkpoint. The DataModule adds it.

    From the optimizer's update until the step is recorded, the weights and the position disagree. It lets no checkpoint
    be written in that time.
    """

    def __init__(self, run: Run, earlier: "ResumeCallback | None" = None) -> None:
        """`earlier` is that of the same Trainer's last fit, which this one goes on from."""
        self.run, self._earlier = run, earlier
        self._weights_are_ahead = self._has_failed = False
        self._adjustments = ExitStack()  # undoes what was done to the Trainer for epochs of several lengths
        self._stop_watching: Undo | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> Self | None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return next((callback for callback in callbacks if isinstance(callback, cls)), None)

    def has_set_accumulation(self, trainer: Trainer) -> bool:
        """Whether the Trainer's accumulation is still what this run's `global_batch_size` made it."""
        is_unchanged = trainer.accumulate_grad_batches == self.run.launch.accumulate_grad_batches
        return is_unchanged and self.run.configured.settings.global_batch_size is not None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        earlier, self._earlier = self._earlier, None
        if earlier and earlier.run.position.total_steps and trainer.global_step:
            self._plan_on_all_ranks(lambda: self._go_on_from(earlier, trainer))
        self._adjust(trainer, self.run.position.epoch)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._adjustments.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_watching = when_weights_begin_to_move(trainer, self._note_update)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stop_watching:
            self._stop_watching()
        self._stop_watching = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        self._adjustments.close()
        self._has_failed = True
        if self._weights_are_ahead and trainer.checkpoint_callbacks:
            log.warning(_HALF_A_STEP)
            for saver in trainer.checkpoint_callbacks:  # refusing their saves would hide the exception behind ours
                _pass_over_once(saver, "on_exception")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adjust(trainer, trainer.current_epoch)  # the loader is not to be renewed again

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_a_step(trainer, batch_idx):
            step = batch_idx // trainer.accumulate_grad_batches
            self.run.position.complete_step(trainer.current_epoch, step, last=trainer.is_last_batch)
        self._weights_are_ahead = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning reads a loader's length only once, and would cut a longer epoch short without a word.
        train, epoch = self.run.split("train"), trainer.current_epoch
        if train.steps_in(epoch + 1) != train.steps_in(epoch):
            self._adjust(trainer, epoch + 1)
            self._adjustments.callback(renew_train_loader(trainer))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._weights_are_ahead:
            raise DataError(f"{_HALF_A_STEP} Save in on_train_batch_end.")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        summarised = self.run.split("train").steps
        if state := find_state(checkpoint):
            self._plan_on_all_ranks(lambda: restore(self.run, migrate_state(state, self.run, checkpoint)))
        else:
            reason = "It was not saved with a MultimodalDataModule's position."
            self._plan_on_all_ranks(lambda: restart(self.run, [reason], checkpoint["epoch"], checkpoint["global_step"]))
        self._correct_summary(summarised)
        realign_fit_loop(trainer, checkpoint, self.run.position)
        forget_train_loader(trainer)
        self._adjust(trainer, self.run.position.epoch)

    def _correct_summary(self, summarised: int | None) -> None:
        """Setup has printed the steps of an epoch, before Lightning showed that there is a checkpoint."""
        train, epoch = self.run.split("train"), self.run.position.epoch
        if (steps := train.steps_in(epoch)) is not None and steps != summarised:
            self.run.announce(
                f"The summary above is of a run that starts afresh. This one goes on in epoch {epoch}, which has "
                f"{counted(steps, 'step')}."
            )

    def _go_on_from(self, earlier: "ResumeCallback", trainer: Trainer) -> None:
        """Other data begins with the Trainer's next epoch. So does any, if the user has set its epochs back."""
        stood = earlier.run.position
        if trainer.current_epoch + earlier._has_failed >= stood.epoch and follow(self.run, earlier.run):
            realign_running_fit_loop(trainer, self.run.position)
        else:
            start_afresh(self.run, trainer.current_epoch, stood.total_steps, saved_progress(make_state(earlier.run)))

    def _plan_on_all_ranks(self, plan: Callable[[], None]) -> None:
        """Nodes may have caches of their own, so one rank alone may fail, or plan other steps."""

        def attempt() -> dict[str, object]:
            plan()
            train, position = self.run.split("train"), self.run.position
            coming = train.order_digest(position.epoch, position.step)
            return {"the steps that they go on with": (position.epoch, position.step, train.steps, coming)}

        on_all_ranks(attempt, dict)

    def _adjust(self, trainer: Any, epoch: int) -> None:
        """Fit to the coming epoch what Lightning takes to be the same in all."""
        self._adjustments.close()
        train = self.run.split("train")
        if train.steps is None:
            return
        if not train.has_one_length:
            self._adjustments.callback(correct_step_estimate(trainer, self.run.steps_by_the_end_of))
        interval, batches = trainer.val_check_interval, train.trained_in(epoch) * train.batches_per_step
        if isinstance(interval, int) and interval > batches and trainer.check_val_every_n_epoch is not None:
            trainer.val_check_interval = batches  # Lightning would raise, so this epoch is validated at its end
            self._adjustments.callback(setattr, trainer, "val_check_interval", interval)

    def _note_update(self) -> None:
        self._weights_are_ahead = True


def _pass_over_once(callback: Callback, hook: str) -> None:
    setattr(callback, hook, lambda *_: delattr(callback, hook))
