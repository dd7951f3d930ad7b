"""Logging how well the data is packed, and how fast it comes."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.errors import ConfigError
from mm_datamodule.run.run import Run
from mm_datamodule.trainer.launch import ends_a_step
from mm_datamodule.trainer.metrics import DataMetrics
from mm_datamodule.trainer.resume import ResumeCallback

_ON_THE_PROGRESS_BAR = ("data/packing_efficiency", "data/tokens_per_step")


class PackingEfficiencyCallback(Callback):
    """Logs the `data/` metrics every `log_every_n_steps` optimizer steps, over those steps and over all ranks."""

    _run: Run
    _metrics: DataMetrics

    def __init__(self) -> None:
        self._window: list[BatchInfo] = []
        self._step_began = self._validation_began = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (resume := ResumeCallback.of(trainer)) is None:
            raise ConfigError("PackingEfficiencyCallback needs trainer.fit(..., datamodule=MultimodalDataModule(...)).")
        self._run = run = resume.run
        train = run.split("train")
        names = [dataset.name for dataset in train.datasets]
        self._metrics = DataMetrics(names, train.settings.weight_by, train.ranks.count, trainer.strategy.root_device)
        self._window, self._step_began = [], time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_began += time.perf_counter() - self._validation_began

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not interval:
            return
        self._window.append(trainer.datamodule.batch_info(batch_idx))  # type: ignore[attr-defined]
        if not ends_a_step(trainer, batch_idx):
            return
        now = time.perf_counter()
        step = BatchInfo.join(self._window, wait_seconds=sum(info.wait_seconds for info in self._window))
        self._metrics.update(step, now - self._step_began)
        self._window, self._step_began = [], now
        if self._run.position.total_steps % interval == 0:
            for name, value in self._metrics.compute().items():
                shown = name in _ON_THE_PROGRESS_BAR
                pl_module.log(name, value.item(), on_step=True, on_epoch=False, prog_bar=shown, batch_size=1)
            self._metrics.reset()
