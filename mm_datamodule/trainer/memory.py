"""Running out of memory in a run's first minute if ever, and saying which rows and which settings it was."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.device import to_device
from mm_datamodule.batching.loss_use import LossUse
from mm_datamodule.loading.assembler import Assembler
from mm_datamodule.loading.samples import WantedSample
from mm_datamodule.model.memory import MemoryModel, Placement, Sizes
from mm_datamodule.model.sample_loss import batch_loss, sample_log_probs
from mm_datamodule.planning.steps import Samples, Steps
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.run import Run
from mm_datamodule.trainer.finetuner import FineTuner
from mm_datamodule.trainer.running_data import has_own_batch_hooks
from mm_datamodule.trainer.schedule import total_steps
from mm_datamodule.trainer.strategies import through_strategy
from mm_datamodule.types.text import counted, first_few

_DEVICES = ("cuda",)  # a host that runs out of memory kills the process, and raises nothing
_LEAST_MICRO_BATCHES = 200  # of a rank, in a run that is long enough for the trial to pay
_SAMPLES_SEARCHED = 1 << 17  # of each mixture


class MemoryCallback(Callback):
    """Tries a bundled module on the heaviest micro-batches first, and adds a note to an out-of-memory error."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._latest: BatchInfo | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        train = self._run.split("train")
        if trainer.strategy.root_device.type not in _DEVICES or not isinstance(train, PlannedSplit):
            return
        if not isinstance(pl_module, FineTuner) or has_own_batch_hooks(pl_module):  # they may change what it takes
            return
        end = math.inf if trainer.max_epochs == trainer.max_steps == -1 else total_steps(trainer)
        if (end - self._run.position.total_steps) * train.accumulation >= _LEAST_MICRO_BATCHES:
            self._try_heaviest(pl_module, train, end)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._latest = None
        with suppress(LookupError):  # the batch is another loader's
            self._latest = trainer.datamodule.batch_info(batch_idx)  # type: ignore[attr-defined]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, torch.OutOfMemoryError):
            remedies = "".join(f"\n  {remedy}" for remedy in _remedies(self._run, pl_module))
            exception.add_note(f"{_described(self._latest)}These settings would take less memory:{remedies}")

    def _try_heaviest(self, module: FineTuner, train: PlannedSplit, end: float) -> None:
        trainer, device = module.trainer, module.trainer.strategy.root_device
        memory = MemoryModel(module.model, Placement(precision=trainer.precision, context_parallel=train.ranks.peers))
        heaviest = _heaviest(self._run, train, memory, end)
        rank_zero_info(
            f"Trying the {counted(len(heaviest), 'heaviest micro-batch')} first, to see that memory suffices."
        )
        uncached = copy.copy(train)
        uncached.features = None  # the tower must have room to run, whatever the cache holds
        assembler, trained = Assembler(uncached), [one for one in module.parameters() if one.requires_grad]
        # They stand for what a step holds beside its activations: the gradients so far, and Adam's two moments.
        copies = 1 + 2 * all(not optimizer.state for optimizer in trainer.optimizers)
        ballast = [torch.empty_like(weight) for weight in trained for _ in range(copies)]
        with _leaving_no_trace(module, device):
            for samples in heaviest:
                made = assembler.assemble([WantedSample(key) for key in train.index.keys_of(samples)])
                self._latest = replace(made.info, context_parallel=train.ranks.peers, use=LossUse())
                batch = train.configured.encoder.rules.finish(to_device(made.arguments, device), train.settings.dtype)
                _forward_and_backward(module, trainer.precision_plugin.convert_input(batch), self._latest, trained)
        del ballast


def _heaviest(run: Run, train: PlannedSplit, memory: MemoryModel, end: float) -> list[Samples]:
    """Return the micro-batch that should take the most memory and, in case that is wrong, the one with most media."""
    plans, now, found = train.plans, run.position, []
    starts = {now.total_steps, *(plan.progress.total_steps for plan in plans.all)}
    starts |= {plans.total_before(now.epoch + 1)} if now.step else set()  # little may be left of this epoch
    for total in sorted(start for start in starts if now.total_steps <= start < end):
        epoch, step = plans.locate(total)
        stop = int(min(plans.trained_in(epoch), step + end - total))
        found.append(plans.first_steps(epoch, _SAMPLES_SEARCHED, stop, start=step))
    searched = Steps.join(found)
    sizes = Sizes.of(searched, train.plan_settings)
    peaks = memory.activations(sizes)
    numbers = int(peaks.argmax()), int(np.lexsort((-peaks, -sizes.media_tokens))[0])
    return [searched.samples_of(number) for number in dict.fromkeys(numbers)]


def _forward_and_backward(module: Any, batch: Any, info: BatchInfo, trained: list[Any]) -> None:
    def forward(batch: Any) -> Tensor:
        is_supervised = info.objective == "sft"
        return (batch_loss if is_supervised else sample_log_probs)(module.model, batch, info).sum()

    with module.trainer.precision_plugin.train_step_context():
        loss = through_strategy(module, forward, batch)
    if module._sharded:  # FSDP frees a layer's gathered weights as their gradients are accumulated
        loss.backward()
        module.zero_grad()
    else:  # without accumulating, which DDP would take note of
        torch.autograd.grad(loss, trained, allow_unused=True)


@contextmanager
def _leaving_no_trace(module: LightningModule, device: torch.device) -> Iterator[None]:
    """Dropout draws random numbers, and batch normalisation changes its buffers."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        yield
    for buffer, before in buffers:
        buffer.copy_(before)


def _described(info: BatchInfo | None) -> str:
    if info is None or not info.samples:
        return ""
    rows = first_few(f"{sample.file}, row {sample.row}" for sample in info.samples)
    return (
        f"The latest micro-batch has {counted(info.tokens - info.shared_tokens, 'token')} and "
        f"{counted(info.label_tokens, 'label')}, from {rows}.\n"
    )


def _remedies(run: Run, module: LightningModule) -> Iterator[str]:
    """Yield only those that the run does not have yet, first the ones that leave the result as it is."""
    train, trainer = run.split("train"), module.trainer
    settings = train.settings
    if not any(getattr(part, "gradient_checkpointing", False) for part in module.modules()):
        yield "model.gradient_checkpointing: true"
    if settings.micro_batch_size > 1:
        yield f"a data.micro_batch_size below {settings.micro_batch_size}, with the same global_batch_size"
    if trainer.precision in ("32-true", "64-true"):
        yield "trainer.precision: bf16-mixed"
    if trainer.world_size > 1 and not train.ranks.shards_weights:
        yield "trainer.strategy: ModelParallelStrategy, which shards the weights and the optimizer"
    if train.configured.batching in ("pack", "stream") and train.ranks.count > 1:
        yield f"a data.context_parallel above {train.ranks.peers}"
    if train.media_kinds and settings.batching in ("pack", "bucket"):
        yield f"a data.max_media_tokens below {settings.max_media_tokens or settings.budget}"
    if train.media_kinds:
        yield "lower budgets in data.image and data.video"
    yield f"a data.max_length below {settings.max_length}"
    if all(weight.requires_grad for weight in module.parameters()):
        yield "model.lora or model.freeze"
