"""Stopping for a scheduler: a pre-empted run finishes its step, saves and exits, on all ranks together.

A signal handler only records that its signal came. After each step, and at each batch of a validation or a reference
pass, the ranks exchange what they have recorded, so it does not matter which of them got the signal, or when.
"""

import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from mm_datamodule.batching.lockstep import flag_device, rank_count, sum_over_ranks
from mm_datamodule.loading.loader import Loader
from mm_datamodule.trainer.launch import ends_a_step
from mm_datamodule.trainer.lightning_internals import (
    Undo,
    is_spawned,
    save_and_requeue,
    stop_after_this_batch,
    take_over_signals,
)


class PreemptionCallback(Callback):
    """Ends a run after its step on SIGTERM or SLURM's requeue signal, with a checkpoint. The DataModule adds it."""

    def __init__(self) -> None:
        self._sigterm = self._requeue_signal = 0  # a signal's number, once it has come
        self._stopping, self._agreed_requeue = False, 0  # what the ranks have agreed on
        self._restore_handlers: Undo | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if is_spawned(trainer):
            # Spawned ranks cannot stop cleanly: their parent dies of the signal, or waits for ever if they exit with 0.
            self._restore_handlers = take_over_signals(trainer, _exit_at_once, _exit_at_once)
        else:
            self._restore_handlers = take_over_signals(trainer, self._on_sigterm, self._on_requeue)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._restore_handlers:
            self._restore_handlers()
        self._restore_handlers, self._stopping = None, False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_a_step(trainer, batch_idx) and self.agree_on_stopping():
            stop_after_this_batch(trainer)

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """A validation may take longer than the scheduler waits, so it is abandoned."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if isinstance(trainer.val_dataloaders, Loader):  # another loader may give the ranks unequal numbers of batches
            self.agree_on_stopping()
        if self._stopping:
            raise SIGTERMException

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        preempted = self._stopping and isinstance(exception, SIGTERMException)
        self.teardown(trainer, pl_module, "fit")
        if preempted and self._agreed_requeue:
            save_and_requeue(trainer, self._agreed_requeue)
        elif preempted:
            _save(trainer)
        # Lightning's status is 0, which tells a scheduler that the run has finished. A launcher kills all ranks when
        # one fails, so only the first, which writes the files, may fail.
        if isinstance(exception, SIGTERMException) and not self._agreed_requeue and trainer.is_global_zero:
            exception.code = 128 + signal.SIGTERM

    def _on_sigterm(self, number: int, _frame: object) -> None:
        self._sigterm = number

    def _on_requeue(self, number: int, _frame: object) -> None:
        self._requeue_signal = number

    def agree_on_stopping(self) -> bool:
        """Return whether any rank has had a signal. All ranks must call this together."""
        signals = [self._sigterm, self._requeue_signal]
        if rank_count() > 1:
            shared = torch.tensor(signals, dtype=torch.int32, device=flag_device(dist.get_backend_config()))
            dist.all_reduce(shared, dist.ReduceOp.MAX)
            signals = shared.tolist()
        if any(signals) and not self._stopping:
            self._stopping, self._agreed_requeue = True, signals[1]
        return self._stopping


def is_preempted(trainer: Trainer) -> bool:
    """Tell long work outside the steps to raise SIGTERMException. All ranks must call this together."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    ours = next((callback for callback in callbacks if isinstance(callback, PreemptionCallback)), None)
    if ours is None or trainer.state.fn != "fit":  # there is nothing to save, and Lightning's own handler is in place
        return bool(sum_over_ranks([trainer.received_sigterm])[0])
    return ours.agree_on_stopping()


def _exit_at_once(number: int, _frame: object) -> None:
    sys.exit(128 + number)


def _save(trainer: Trainer) -> None:
    """Save beside the run's other checkpoints, unless one of its callbacks is about to save."""
    savers = trainer.checkpoint_callbacks
    regular = [saver for saver in savers if isinstance(saver, ModelCheckpoint)]
    if any(isinstance(saver, OnExceptionCheckpoint) for saver in savers) or any(
        saver.save_on_exception and not saver.save_weights_only for saver in regular
    ):
        rank_zero_info(f"Pre-empted after step {trainer.global_step:,}.")
    elif regular and regular[0].dirpath:
        # ckpt_path="last" finds this name. It is a new one, since a kill during the save must not cost an older file.
        path = os.path.join(regular[0].dirpath, f"last-{trainer.global_step}.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        rank_zero_info(f"Pre-empted after step {trainer.global_step:,}. Resume from {path}")
    else:
        rank_zero_warn(f"Pre-empted after step {trainer.global_step:,}. Nothing is saved, since checkpointing is off.")
