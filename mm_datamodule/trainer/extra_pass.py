"""A pass over some rows outside Lightning's loops, which all ranks make together."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.loading.batch_log import BatchLog
from mm_datamodule.loading.loader import SizedLoader
from mm_datamodule.loading.planned_steps import PlannedSteps
from mm_datamodule.model.sample_loss import sample_log_probs
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.run import Run
from mm_datamodule.trainer.preemption import is_preempted
from mm_datamodule.trainer.strategies import through_strategy

T = TypeVar("T")
_SHARE_EVERY = 64  # micro-batches


@contextmanager
def batches_of(
    trainer: Trainer, run: Run, split: PlannedSplit, title: str
) -> Iterator[Iterator[tuple[Any, BatchInfo]]]:
    """Open a pass in which every rank has as many micro-batches, with the fillers that FSDP needs."""
    batch_log = BatchLog(split)
    loader = SizedLoader(run, split, PlannedSteps(split), batch_log)
    is_shown = trainer.is_global_zero and trainer.progress_bar_callback is not None
    batches: Any = track(loader, title, console=Console(stderr=True), disable=not is_shown, transient=True)
    with closing(loader), closing(batches):
        yield ((batch, batch_log.infos.pop(number)) for number, batch in enumerate(batches))


def share_results(trainer: Trainer, results: Generator[T, None, None], keep: Callable[[list[T]], object]) -> None:
    """Go through this rank's result of each micro-batch, and now and then give those of all ranks to `keep`.

    A pre-empted pass shares what it has, and stops. After an error, `keep` gets what this rank has not yet shared.
    """
    unshared: list[T] = []

    def share() -> None:
        everyones = [result for theirs in gather(unshared) for result in theirs]
        unshared.clear()
        if everyones:
            keep(everyones)

    try:
        with closing(results):
            for number, result in enumerate(results, 1):
                unshared.append(result)
                if is_preempted(trainer):
                    share()
                    raise SIGTERMException
                if number % _SHARE_EVERY == 0:
                    share()
        share()
    finally:
        if unshared:
            keep(unshared)


def evaluate(module: LightningModule, forward: Callable[[Any], Any], batch: Any) -> Any:
    """Call `forward` on a batch as a validation step would."""
    precision, modes = module.trainer.precision_plugin, {part: part.training for part in module.modules()}
    batch = precision.convert_input(batch)
    module.eval()
    try:
        with torch.no_grad(), precision.val_step_context():
            return through_strategy(module, forward, batch)
    finally:
        for part, training in modes.items():
            part.training = training


def log_probs_of(module: Any, batch: Any, info: BatchInfo) -> NDArray[np.float32]:
    log_probs: torch.Tensor = evaluate(module, partial(sample_log_probs, module.model, info=info), batch)
    return log_probs.cpu().numpy()
