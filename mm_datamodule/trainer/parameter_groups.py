"""Which parameters get weight decay or a rate of their own."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.frozen import plain_name
from mm_datamodule.model.parts import parameters_of
from mm_datamodule.types.checks import is_number


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that train, under the names that they have without FSDP or torch.compile."""
    return {plain_name(name): one for name, one in module.named_parameters() if one.requires_grad}


def decays_by_name(module: nn.Module) -> dict[str, bool]:
    """Say of each parameter whether it is a matrix outside a norm. Call this before FSDP flattens the shapes."""
    return {
        plain_name(name): parameter.ndim > 1 and "Norm" not in type(owner).__name__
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
