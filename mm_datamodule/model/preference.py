"""The losses on preference pairs, from each answer's summed log-probability."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from mm_datamodule.errors import ConfigError
from mm_datamodule.types.checks import is_number

LossName = Literal["dpo", "ipo", "simpo", "orpo"]
DEFAULT_SIMPO_GAMMA = 0.5


class PairLosses(NamedTuple):
    losses: Tensor  # [pairs]
    rewards: Tensor  # [pairs, 2], without gradient


@dataclass(frozen=True, kw_only=True)
class PreferenceLoss:
    """Its tensors have a row for each pair, with the chosen answer first."""

    name: LossName
    beta: float
    sft_weight: float
    simpo_gamma: float

    def __post_init__(self) -> None:
        if self.name not in get_args(LossName):
            raise ConfigError(f"loss must be one of {', '.join(get_args(LossName))}, not {self.name!r}.")
        if not (is_number(self.beta) and 0 < self.beta < torch.inf):
            raise ConfigError(f"beta must be a positive number, not {self.beta!r}.")
        for name in ("sft_weight", "simpo_gamma"):
            if not (is_number(value := getattr(self, name)) and 0 <= value < torch.inf):
                raise ConfigError(f"{name} must be a number of at least 0, not {value!r}.")
        if self.name != "simpo" and self.simpo_gamma != DEFAULT_SIMPO_GAMMA:
            raise ConfigError(f'simpo_gamma has no effect under loss="{self.name}". Set loss="simpo", or take it out.')

    @property
    def needs_reference(self) -> bool:
        return self.name in ("dpo", "ipo")

    @property
    def supervised_weight(self) -> float:
        """What multiplies the token mean of the chosen answers' loss. That term is a part of ORPO."""
        return self.sft_weight + (self.name == "orpo")

    def __call__(self, log_probs: Tensor, labels: Tensor, reference: Tensor | None) -> PairLosses:
        """Return the losses without the supervised term. `labels` has each answer's number of labels."""
        gains = log_probs if reference is None else log_probs - reference
        means = gains / labels
        match self.name:
            case "dpo":
                losses = -logsigmoid(self.beta * _lead(gains))
            case "ipo":
                losses = (_lead(means) - 1 / (2 * self.beta)) ** 2
            case "simpo":
                losses = -logsigmoid(self.beta * _lead(means) - self.simpo_gamma)
            case "orpo":
                # An answer whose probability rounds to 1 would have infinite odds.
                log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()
                losses = -self.beta * logsigmoid(_lead(log_odds))
        return PairLosses(losses, self.beta * (gains if self.needs_reference else means).detach())


def disable_dropout(model: nn.Module) -> None:
    """Turn off all noise, which would pass for a difference from the reference.

    Attention's dropout, stochastic depth and a router's jitter are not layers, but numbers on a module or its config.
    Evaluation mode would turn gradient checkpointing off too.
    """
    for module in model.modules():
        if type(module).__module__ == nn.Dropout.__module__:
            vars(module)["p"] = 0.0
        for owner in (module, getattr(module, "config", None)):
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, float) and ("drop" in name or "jitter" in name):
                    setattr(owner, name, 0.0)


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
