"""The bundled modules' optimizer and learning-rate schedule."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from mm_datamodule.errors import ConfigError
from mm_datamodule.storage.digests import digest
from mm_datamodule.trainer.parameter_groups import decays_by_name, parts_by_name, trainable_parameters
from mm_datamodule.trainer.schedule import WarmupCosine, total_steps


class _Group(NamedTuple):
    part: str  # its key in `learning_rates`, or ""
    decays: bool


class Optimization:
    """Makes AdamW with a warm-up and a cosine, or what the user gives in their place. `settings` are the module's."""

    layout: dict[str, Any]  # what a saved state must have in common with this optimizer
    decays: dict[str, bool]  # by a parameter's name

    def __init__(
        self,
        make_optimizer: Callable[[Iterable[Any]], Optimizer] | None,
        make_scheduler: Callable[[Optimizer], LRScheduler] | None,
        default_rates: Collection[float],
    ) -> None:
        self._make_optimizer, self._make_scheduler, self._default_rates = make_optimizer, make_scheduler, default_rates

    def note_parameters(self, module: nn.Module, model: nn.Module, settings: Mapping[str, Any]) -> None:
        """Call this before FSDP flattens and renames them."""
        rates = settings["learning_rates"] or {}
        self.decays, self._parts = decays_by_name(module), parts_by_name(module, model, rates)
        self.layout = {
            "trained": digest(" ".join(sorted(trainable_parameters(module)))),
            "parts": sorted(rates),
            "custom": [self._make_optimizer is not None, self._make_scheduler is not None],
        }

    def grouped_names(self, module: nn.Module) -> dict[_Group, list[str]]:
        """Return the names of the parameters in each of the optimizer's groups."""
        decays = decays_by_name(module) | self.decays
        groups: dict[_Group, list[str]] = {}
        for name in trainable_parameters(module):
            groups.setdefault(_Group(self._parts.get(name, ""), decays[name]), []).append(name)
        return dict(sorted(groups.items()))

    def configure(self, module: LightningModule, settings: Mapping[str, Any]) -> OptimizerLRScheduler:
        optimizer, trainer = self._optimizer(module, settings), module.trainer
        if self._make_scheduler:
            scheduler = self._make_scheduler(optimizer)
        elif 0 < trainer.estimated_stepping_batches < math.inf:
            scheduler = WarmupCosine(optimizer, lambda: total_steps(trainer), settings["warmup_fraction"])
        else:
            raise ConfigError("The learning-rate schedule needs the number of steps. Set the Trainer's max_steps.")
        if isinstance(scheduler, ReduceLROnPlateau):
            monitor = getattr(scheduler, "monitor", "val_loss")
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def apply_settings(self, optimizer: Optimizer, settings: Mapping[str, Any]) -> list[float]:
        """Give each of the optimizer's groups its weight decay and its peak rate, and return those rates."""
        rate = settings["learning_rate"]
        if self._make_optimizer:
            rate = _agreed_rate(rate, self._default_rates, optimizer)
        peaks = {"": rate, **(settings["learning_rates"] or {})}
        decay = settings["weight_decay"] or optimizer.defaults.get("weight_decay", 0.0)
        for options, group in zip(optimizer.param_groups, self._groups, strict=True):
            options.update(lr=peaks[group.part], weight_decay=decay * group.decays)
        return [peaks[group.part] for group in self._groups]

    def check_fits(self, saved_layout: Mapping[str, Any]) -> None:
        """The optimizer pairs saved states with parameters by position, so it may not notice by itself."""
        changes = {
            "trained": "trained other parameters, by its model, freeze or lora",
            "parts": f"had learning_rates for {saved_layout.get('parts')}, and not for {self.layout['parts']}",
            "custom": "had another optimizer or lr_scheduler",
        }
        for name, change in changes.items():
            if name in saved_layout and saved_layout[name] != self.layout[name]:
                raise ConfigError(
                    f"This checkpoint's run {change}, so the optimizer's state would not fit. Resume with the same "
                    "settings, or start a new run from the weights."
                )

    def _optimizer(self, module: nn.Module, settings: Mapping[str, Any]) -> Optimizer:
        parameters, self._groups = trainable_parameters(module), self.grouped_names(module)
        if not parameters:
            raise ConfigError(f"freeze={settings['freeze']} leaves nothing to train.")
        groups: list[dict[str, Any]] = [{"params": list(map(parameters.get, names))} for names in self._groups.values()]
        if self._make_optimizer:
            optimizer = self._make_optimizer(groups)
        else:
            # Set on the groups, so that Lightning still unscales float16's gradients before any hook sees them.
            fused = all(parameter.device.type in ("cuda", "cpu") for parameter in parameters.values()) or None
            optimizer = torch.optim.AdamW([group | {"fused": fused} for group in groups], weight_decay=0.0)
            optimizer.register_load_state_dict_pre_hook(partial(_with_fused, fused))
        self.apply_settings(optimizer, settings)
        tells_apart = self._parts or settings["weight_decay"] or optimizer.defaults.get("weight_decay")
        if tells_apart and any(name.endswith("_flat_param") for name in parameters):
            raise ConfigError("weight_decay and learning_rates need FSDP's use_orig_params=True.")
        return optimizer


def _agreed_rate(ours: float, our_defaults: Collection[float], optimizer: Optimizer) -> float:
    """Return `learning_rate` or a user's optimizer's `lr`, whichever was set. A config spells out both defaults."""
    theirs: float = optimizer.defaults["lr"]
    declared = inspect.signature(type(optimizer)).parameters.get("lr")
    is_ours_set, is_theirs_set = ours not in our_defaults, declared is None or theirs != declared.default
    if ours != theirs and is_ours_set == is_theirs_set:
        raise ConfigError(
            f"learning_rate is {ours} and the optimizer's lr is {theirs}, so it is not clear which one to train with. "
            "Set both to the same value."
        )
    return ours if is_ours_set else theirs


def _with_fused(fused: bool | None, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Keep this machine's choice as a state is loaded. It decides on which device the step counts are put."""
    return saved | {"param_groups": [group | {"fused": fused} for group in saved["param_groups"]]}
