"""Reading Lightning's checkpoints, sharded or not, and saving one whenever a run has gone long without."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from mm_datamodule.migrations.optimizer import TUNER_KEY, migrating_sharded_optimizer
from mm_datamodule.model.frozen import state_without
from mm_datamodule.storage.files import is_url
from mm_datamodule.trainer.launch import ends_a_step
from mm_datamodule.trainer.parameter_groups import trainable_parameters

SECONDS_BETWEEN_SAVES = 30 * 60
_STEPS_BETWEEN_LOOKS = 10  # the ranks must agree on the time, which costs a collective


def read_checkpoint(path: str | Path, *, weights_only: bool | None, with_weights: bool = True) -> dict[str, Any]:
    """Read a checkpoint in one process. Of a sharded one, which is a folder, the optimizer's state is left out."""
    load: Callable[..., dict[str, Any]] = partial(torch.load, map_location="cpu", weights_only=weights_only)
    if is_url(str(path)):
        with fsspec.open(path) as file:
            return load(file)
    if not Path(path).is_dir():
        return load(path, mmap=True)
    checkpoint = load(Path(path, "meta.pt"))
    return checkpoint | {"state_dict": _sharded_weights(path)} if with_weights else checkpoint


def _sharded_weights(path: str | Path) -> dict[str, torch.Tensor]:
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    entries: dict[str, Any] = FileSystemReader(path).read_metadata().state_dict_metadata
    weights = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if key.startswith(("state_dict.", "model."))  # as FSDP2 and the older FSDP call them
    }
    load(weights, checkpoint_id=path, no_dist=True)
    return {key.partition(".")[2]: weight for key, weight in weights.items()}


def prepare_sharded_loading(trainer: Trainer) -> None:
    """Have a sharding strategy ask a checkpoint only for what it holds. It loads the weights before any hook runs."""
    strategy: Any = trainer.strategy
    if isinstance(strategy, FSDPStrategy | ModelParallelStrategy) and "load_checkpoint" not in vars(strategy):
        vars(strategy)["load_checkpoint"] = partial(_load_sharded, strategy.load_checkpoint, trainer)


def _load_sharded(
    load: Callable[..., Any], trainer: Trainer, path: str | Path, weights_only: bool | None = None
) -> Any:
    module, path = trainer.lightning_module, Path(trainer.strategy.broadcast(path))
    is_fsdp2 = isinstance(trainer.strategy, ModelParallelStrategy)
    # The older FSDP unpickles whatever a single file holds.
    checkpoint = read_checkpoint(
        path, weights_only=weights_only if is_fsdp2 else bool(weights_only), with_weights=False
    )
    with ExitStack() as stack:
        if trainer.state.fn == "fit" and len(trainer.optimizers) == 1:
            parameters = trainable_parameters(module)
            stack.enter_context(migrating_sharded_optimizer(trainer.optimizers[0], parameters, path, checkpoint))
        if left_out := checkpoint.get(TUNER_KEY, {}).get("frozen"):  # on_load_checkpoint compares them afterwards
            stack.callback(setattr, module, "strict_loading", module.strict_loading)
            module.strict_loading = False
            if path.is_dir():
                stack.enter_context(state_without(trainer.strategy.model or module, left_out))
        return load(path, weights_only=weights_only)


def start_optimizer_state(optimizer: Optimizer) -> None:
    """Give every trainable parameter the state that it would start from at its first gradient.

    Under FSDP2, torch refuses a checkpoint that lacks a parameter's state, as that of one that has never had a gradient
    would. Only optimizers whose state is known to start at zero are treated.
    """
    starts_at_zero = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.SGD)
    if optimizer.state or not starts_at_zero or any(group.get("dampening") for group in optimizer.param_groups):
        return
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * 0
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for value in (value for state in optimizer.state.values() for value in state.values()):
        if torch.is_tensor(value):
            value.zero_()


class RegularCheckpoint(Callback):
    """Saves `last-STEP.ckpt` when half an hour has passed with no checkpoint to resume from, in place of its last."""

    def __init__(self) -> None:
        self._saved_at = 0.0
        self._path: str | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = time.monotonic()  # Lightning does not call this for a checkpoint of the weights alone

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        saver = trainer.checkpoint_callback
        if not ends_a_step(trainer, batch_idx) or trainer.global_step % _STEPS_BETWEEN_LOOKS:
            return
        is_due = trainer.strategy.broadcast(time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES)
        if is_due and isinstance(saver, ModelCheckpoint) and saver.dirpath:
            earlier, self._path = self._path, os.path.join(saver.dirpath, f"last-{trainer.global_step}.ckpt")
            trainer.save_checkpoint(self._path, weights_only=False)
            if earlier:
                trainer.strategy.remove_checkpoint(earlier)
