"""Sharding a transformers model under Lightning's strategies."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import BitsandbytesPrecision, TransformerEnginePrecision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.mapped import cast_to_float32
from mm_datamodule.model.sharding import layers_of, shard_by_layer, wider_adapters

_COMPUTE_DTYPES = {"bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16, "16-true": torch.float16}


def check_precision(trainer: Trainer) -> None:
    """Refuse the precisions under which FineTuner would not train, or would not export what it trained."""
    plugin = trainer.precision_plugin
    if isinstance(plugin, BitsandbytesPrecision | TransformerEnginePrecision):
        raise ConfigError(
            f"FineTuner cannot train under {type(plugin).__name__}, which replaces the model's linear layers, adapters "
            'and tied weights included. Use precision="bf16-mixed".'
        )
    if trainer.precision == "16-true":
        raise ConfigError(
            'FineTuner cannot train with precision="16-true": AdamW\'s second moments round to 0 in float16, and the '
            'weights become NaN. Use "bf16-mixed" or "16-mixed".'
        )


def shard(model: Any, trainer: Trainer) -> bool:
    """Have a sharding strategy shard the model layer by layer. Return whether the strategy is one that shards."""
    strategy = trainer.strategy
    if not isinstance(strategy, ModelParallelStrategy):
        cast_to_float32(model)
    if isinstance(strategy, FSDPStrategy):
        from torch.distributed.fsdp.wrap import CustomPolicy

        keeps_types = trainer.precision.endswith("mixed")  # otherwise Lightning casts all weights to one
        units = {*layers_of(model), *(wider_adapters(model) if keeps_types else ())}
        strategy.kwargs.setdefault("auto_wrap_policy", CustomPolicy(units.__contains__))
        return True
    if not isinstance(strategy, ModelParallelStrategy):
        return False
    if strategy.device_mesh["tensor_parallel"].size() > 1:
        raise ConfigError(
            "FineTuner has no tensor-parallel plan. "
            f"Set tensor_parallel_size=1 and data_parallel_size={trainer.world_size}."
        )
    shard_by_layer(model, strategy.device_mesh["data_parallel"], _COMPUTE_DTYPES.get(trainer.precision))
    return True


def clip_by_norm(trainer: Trainer, optimizer: Optimizer, max_norm: float) -> Tensor:
    """Return the norm of the gradient over all shards, and scale it down to `max_norm` unless that is 0."""
    strategy: Any = trainer.strategy
    norm: Any
    if isinstance(strategy, FSDPStrategy):
        wrapped: Any = strategy.model
        norm = wrapped.clip_grad_norm_(max_norm or math.inf)
    else:
        parameters = [one for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        if max_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    result: Tensor = norm.float()
    return result


def through_strategy(module: LightningModule, forward: Callable[[Any], Tensor], batch: Any) -> Tensor:
    """Call `forward` outside a step. The older FSDP gathers the outermost weights only when its wrapper is called."""
    strategy: Any = module.trainer.strategy
    if not isinstance(strategy, FSDPStrategy) or strategy.model is None:
        return forward(batch)
    vars(module)["forward"] = forward
    try:
        result: Tensor = strategy.model(batch)
    finally:
        del vars(module)["forward"]
    return result
