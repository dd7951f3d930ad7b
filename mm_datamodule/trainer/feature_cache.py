"""Connects the cache of features to a model, a run and its Trainer."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from mm_datamodule.errors import ConfigError
from mm_datamodule.loading.feature_cache import FeaturePass, ModelUse, autocast_types, begin_pass
from mm_datamodule.run.repeats import rows_that_come_again
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.trainer.running_data import has_own_batch_hooks, loaders_of
from mm_datamodule.trainer.schedule import total_steps
from mm_datamodule.types.counts import Mask

Keep: TypeAlias = bool | float | Literal["auto"]


def use_feature_cache(model: nn.Module, data: Any, keep: Keep = "auto") -> None:
    """Have `data` give `model` the cached output of its frozen towers, in place of media that it has seen before.

    Batches then suit only this model. Without a Trainer, call this under the `torch.autocast` that the model runs in.

    Args:
        model: A transformers model, which may be wrapped by peft, DDP or FSDP.
        data: A MultimodalDataModule.
        keep: As FineTuner's `feature_cache`.
    """
    if not isinstance(model, nn.Module) or not hasattr(data, "_feature_cache"):
        raise ConfigError("use_feature_cache takes a model and then a MultimodalDataModule.")
    data._feature_cache = FeatureCache(model, keep, data._running_trainer) if check_keep(keep) else None
    if data._latest:
        data._latest[1].run.feature_cache = data._feature_cache


def cache_features_of(module: LightningModule, model: nn.Module, keep: Keep) -> None:
    """Serve a bundled module's present run. By default, a user's code that gets the batch gets it with its media."""
    loaders = loaders_of(module)
    if loaders and keep and not (keep == "auto" and has_own_batch_hooks(module)):
        loaders.run.feature_cache = FeatureCache(model, keep, lambda: module.trainer)


def check_keep(keep: Keep) -> Keep:
    if keep != "auto" and not (isinstance(keep, int | float) and 0 <= keep < math.inf):
        raise ConfigError(f'feature_cache must be "auto", true, false or a size in GB, not {keep!r}.')
    return keep


class FeatureCache:
    """A run's `feature_cache`, which loaders call as each pass begins."""

    def __init__(self, model: nn.Module, keep: Keep, running_trainer: Callable[[], Trainer | None]) -> None:
        self._model, self._keep, self._running_trainer = model, keep, running_trainer
        self._bound = None if isinstance(keep, bool | str) else keep * 1e9
        self._autocast, self._began = autocast_types(), time.time()

    def __call__(self, run: Run, split: OpenSplit) -> FeaturePass | None:
        use = ModelUse(model=self._model, outermost=self._model, autocast=self._autocast)
        if trainer := self._running_trainer():
            with trainer.precision_plugin.forward_context():
                autocast = autocast_types()
            precision = repr((trainer.precision, getattr(trainer.strategy, "mixed_precision_config", None)))
            outermost = trainer.strategy.model or self._model
            use = ModelUse(model=self._model, outermost=outermost, autocast=autocast, precision=precision)
        return begin_pass(use, split, partial(self._to_keep, run, split, trainer), self._bound, self._began)

    def _to_keep(self, run: Run, split: OpenSplit, trainer: Trainer | None) -> Mapping[str, Mask | None]:
        is_for_a_reference = split is not run.splits.get(split.name) and split.settings.objective != "sft"
        if self._keep is True or is_for_a_reference:
            return dict.fromkeys(dataset.name for dataset in split.datasets)
        return rows_that_come_again(split, _passes(run, split, trainer), list(run.splits.values()))


def _passes(run: Run, split: OpenSplit, trainer: Trainer | None) -> float:
    """Return about how many passes the run makes over a split. A loop of the user's own is taken to make many."""
    if trainer is None:
        return math.inf
    if trainer.state.fn != "fit":
        return 1
    epochs = math.inf if trainer.max_epochs in (None, -1) else float(trainer.max_epochs or 0)
    if trainer.max_steps > 0 and (steps := run.split("train").trained_in(run.position.epoch)):
        epochs = total_steps(trainer) / steps
    if split.name == "train":
        return epochs
    interval = trainer.val_check_interval
    return math.ceil(min(epochs, 2)) if isinstance(interval, float) and interval == 1 else math.inf
