"""Recognising a model's weights, and running a model for a while with other weights."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
import xxhash
from torch import Tensor, nn

from mm_datamodule.model.mapped import as_cast

_LORA_FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)[AB](\..*)")


def weights_digest(model: nn.Module) -> str:
    """Hash the weights, or this rank's part of them, apart from new LoRA adapters: random, but with no effect."""
    hasher, parameters = xxhash.xxh3_128(), {name: _local(one) for name, one in model.named_parameters()}
    for name, parameter in parameters.items():
        if not _is_idle_adapter(name, parameters):
            hasher.update(as_cast(parameter).cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _is_idle_adapter(name: str, parameters: Mapping[str, Tensor]) -> bool:
    """LoRA adds the product of two factors. B starts as zeros in a linear layer, and A does in an embedding."""
    if (found := _LORA_FACTOR.fullmatch(name)) is None:
        return False
    factors = (parameters.get(found[1] + letter + found[2]) for letter in "AB")  # only B can have a bias
    return any(factor is not None and not factor.any() for factor in factors)


@contextmanager
def borrowed_weights(module: nn.Module, weights: Mapping[str, Tensor], *, sharded: bool) -> Iterator[None]:
    """Load whole `weights` into a module, whose own wait in host memory. If it is sharded, all ranks must call this."""
    with local_tensors(module) as tensors:
        own = [tensor.to("cpu", copy=True) for tensor in tensors]
    try:
        if sharded:
            from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

            set_model_state_dict(module, dict(weights), options=StateDictOptions(full_state_dict=True, strict=False))
        else:
            module.load_state_dict(weights, strict=False)
        yield
    finally:
        with local_tensors(module) as tensors:
            for tensor, saved in zip(tensors, own, strict=True):
                tensor.copy_(saved)


def is_sharded(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(isinstance(part, FSDPModule | FullyShardedDataParallel) for part in module.modules())


@contextmanager
def local_tensors(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield this rank's part of each weight, to be read or written.

    Both kinds of FSDP keep the outermost weights gathered after a forward pass, and would go on using that copy.
    """
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()
    is_wrapped = isinstance(module, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(module, recurse=False) if is_wrapped else nullcontext():
        tensors = (tensor.detach() for tensor in (*module.parameters(), *module.buffers()))
        yield list(map(_local, tensors))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
