"""Sharding a transformers model with FSDP, and gathering its weights again."""

from typing import Any

import torch
from torch import nn

from mm_datamodule.model.mapped import cast_to_float32


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that are sharded one by one. transformers lists their classes in a private attribute."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return [module for module in model.modules() if type(module).__name__ in names]


def wider_adapters(model: nn.Module) -> list[nn.Module]:
    """Return the float32 adapters of a half-precision model. The older FSDP cannot flatten the two types together."""
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return []
    linear = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [module for module in linear if module.weight.requires_grad and module.weight.dtype == torch.float32]


def shard_by_layer(model: nn.Module, mesh: Any, compute_dtype: torch.dtype | None) -> None:
    """Shard with FSDP2. Weights are gathered in `compute_dtype`, if given, and gradients are summed in float32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    # A layer's inputs keep their types, as they do under autocast on one device. Some are rotary angles in float32.
    policy = MixedPrecisionPolicy(compute_dtype, compute_dtype and torch.float32, cast_forward_inputs=False)
    for module in (*reversed(layers_of(model)), model):
        cast_to_float32(module)  # only now, so that a rank never holds more than one layer whole
        fully_shard(module, mesh=mesh, mp_policy=policy)
    register_fsdp_forward_method(model, "generate")


def whole_weights(module: nn.Module) -> dict[str, Any]:
    """Gather a sharded module's weights on the first rank's CPU. All ranks must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
