"""Showing a run's progress in steps: as a bar on a terminal, and as plain lines in a log."""

import math
import resource
import sys
import time
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from mm_datamodule.trainer.launch import ends_a_step
from mm_datamodule.trainer.schedule import total_steps

_OF_A_STEP = {
    "train_loss": "loss {:.4f}",
    "learning_rate": "learning rate {:.2e}",
    "grad_norm": "gradient norm {:.3g}",
    "data/tokens_per_second": "{:,.0f} tokens/s",
    "peak_memory_gb": "peak memory {:.1f} GB",
}
_OF_THE_DATA = {
    "data/packing_efficiency": "packing efficiency {:.1%}",
    "data/tokens_per_step": "{:,.0f} tokens a step",
}


class StepBar(TQDMProgressBar):
    """Counts the whole run's optimizer steps, where Lightning's bars count an epoch's micro-batches."""

    def on_train_start(self, *arguments: Any) -> None:
        super().on_train_start(*arguments)
        bar = self.train_progress_bar
        bar.total = _known_steps(self.trainer)
        bar.n = bar.initial = self.trainer.global_step
        bar.set_description("Step")

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """The bar goes on."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        bar = self.train_progress_bar
        if not bar.disable and trainer.global_step > bar.n:
            bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)
            bar.update(trainer.global_step - bar.n)


class StepLog(Callback):
    """Logs the peak memory and the time left. It prints a line at each validation, and without a bar at each log."""

    def __init__(self) -> None:
        self._began_at, self._first_step = 0.0, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._began_at = self._began_at or time.monotonic()  # after the module's own start, which may take long

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, interval = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not ends_a_step(trainer, batch_idx) or not interval or step % interval:
            return
        memory = trainer.strategy.reduce(_peak_bytes(trainer.strategy.root_device), reduce_op="max")
        pl_module.log("peak_memory_gb", memory / 1e9, batch_size=1)
        place, ending = f"Step {step:,}", []
        if total := _known_steps(trainer):
            seconds_a_step = (time.monotonic() - self._began_at) / max(1, step - self._first_step)
            seconds = seconds_a_step * max(0, total - step)
            pl_module.log("hours_left", seconds / 3600, batch_size=1)
            place, ending = f"Step {step:,}/{total:,}", [f"{timedelta(seconds=round(seconds))} left"]
        if trainer.progress_bar_callback is None:
            _print(pl_module, place, [*_figures(trainer, _OF_A_STEP), *ending])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = [name for name in trainer.callback_metrics if name.startswith("val_") and "/" not in name]
        forms = {
            name: f"{name.removeprefix('val_').replace('_', ' ')} {{:.3f}}" for name in names if name != "val_loss"
        }
        figures = _figures(trainer, {"val_loss": "validation loss {:.4f}"} | forms | _OF_THE_DATA)
        if shared := float(trainer.callback_metrics.get("data/shared_tokens_fraction", 0)):
            figures.append(f"{shared:.0%} of them saved by sharing")
        is_partial = trainer.sanity_checking and math.isfinite(trainer.num_sanity_val_steps)
        if figures and not is_partial:
            _print(pl_module, f"Step {trainer.global_step:,}", figures)


def _known_steps(trainer: Trainer) -> int | None:
    return total_steps(trainer) if 0 < trainer.estimated_stepping_batches < math.inf else None


def _peak_bytes(device: torch.device) -> torch.Tensor:
    """Return the most that this process has had allocated on its GPU, or without one in the host's memory."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.full((), float(peak), dtype=torch.float32, device=device)


def _figures(trainer: Trainer, forms: dict[str, str]) -> list[str]:
    metrics = trainer.callback_metrics
    return [form.format(float(metrics[name])) for name, form in forms.items() if name in metrics]


def _print(module: LightningModule, place: str, figures: list[str]) -> None:
    module.print(f"{place}: {', '.join(figures)}")
    sys.stdout.flush()
