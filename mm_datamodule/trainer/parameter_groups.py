"""Which parameters get weight decay or a rate of their own, and loading a state that was saved with other groups."""

import math
import re
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.parts import parameters_of
from mm_datamodule.types.checks import is_number

State: TypeAlias = dict[str, Any]
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that train, under the names that they have without FSDP or torch.compile."""
    return {_WRAPPERS.sub("", name): one for name, one in module.named_parameters() if one.requires_grad}


def decays_by_name(module: nn.Module) -> dict[str, bool]:
    """Say of each parameter whether it is a matrix outside a norm. Call this before FSDP flattens the shapes."""
    return {
        _WRAPPERS.sub("", name): parameter.ndim > 1 and "Norm" not in type(owner).__name__
        for path, owner in module.named_modules()
        for name, parameter in owner.named_parameters(path, recurse=False)
    }


def parts_by_name(module: nn.Module, model: nn.Module, rates: Mapping[str, Any]) -> dict[str, str]:
    """Say which key of `learning_rates` each parameter falls under. Of two parts that hold it, the smaller wins."""
    members = {part: parameters_of(model, part, "learning_rates") for part in sorted(rates)}
    part_of = {one: part for part in sorted(members, key=lambda part: -len(members[part])) for one in members[part]}
    parts = {name: part_of[one] for name, one in trainable_parameters(module).items() if one in part_of}
    for part, rate in rates.items():
        if not (is_number(rate) and 0 <= rate < math.inf):
            raise ConfigError(f"learning_rates gives {part!r} the rate {rate!r}, which is not a number of at least 0.")
        if part not in parts.values():
            raise ConfigError(
                f"learning_rates names {part!r}, and nothing in it would train at that rate: it is frozen, has no LoRA "
                "adapter, or is covered by other names. Take it out, or change freeze or lora."
            )
    return parts


def regrouped(saved: State, optimizer: Optimizer, parameters: Mapping[str, Tensor], by_position: bool) -> State:
    """Convert an optimizer state of version 0.1.0 to this optimizer's groups. Any other is returned as it is.

    That version's first group held the parameters that are named as biases or norms. An optimizer pairs saved states
    with its parameters by position. FSDP has paired them by name instead, and numbered them in this optimizer's order.
    """
    groups = [group["params"] for group in optimizer.param_groups]
    if _fits(saved, groups):
        return saved
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    own = [parameter for group in groups for parameter in group]
    if by_position:
        exempt = [one for name, one in parameters.items() if "bias" in name or "norm" in name.lower()]
        earlier = list(dict.fromkeys([*exempt, *parameters.values(), *own]))
        if len(keys) != len(earlier) or len(saved["param_groups"][0]["params"]) not in (len(exempt), len(parameters)):
            return saved  # it trained other parameters, and the optimizer will say so
        key_of = dict(zip(earlier, keys, strict=True))
    else:
        key_of = {parameter: key for key, parameter in enumerate(own)}
    settings = chain(saved["param_groups"], repeat(saved["param_groups"][-1]))
    return saved | {"param_groups": [next(settings) | {"params": [key_of[one] for one in group]} for group in groups]}


def _fits(saved: State, groups: list[list[Tensor]]) -> bool:
    keys = [group["params"] for group in saved["param_groups"]]
    return list(map(len, keys)) == list(map(len, groups)) and all(
        saved["state"].get(key, {}).get("exp_avg", parameter).shape == parameter.shape
        for key, parameter in zip(chain(*keys), chain(*groups), strict=True)
    )
