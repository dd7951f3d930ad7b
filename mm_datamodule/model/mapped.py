"""Leaving a large model's weights in their files until it is known which of them this rank needs.

transformers maps the files into memory, and copies a weight only to cast it. We put that cast off. All ranks of a node
then share the files' pages, and FSDP2 casts one layer at a time, just before it keeps a shard of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

LARGE = 2 * 10**9  # weights. A smaller model is cast at once
_WAITS = "waits_for_float32"  # on a parameter
_HALF = (torch.bfloat16, torch.float16)


@contextmanager
def without_casts() -> Iterator[None]:
    """Have `from_pretrained` leave each weight in the half precision that it is stored in. Then call `put_off_cast`."""
    from transformers import core_model_loading

    stock: Any = getattr(core_model_loading, "_materialize_copy", None)

    def materialize(tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        stored = stock(tensor, device)
        return stored if dtype is None or (dtype == torch.float32 and stored.dtype in _HALF) else stored.to(dtype)

    with mock.patch.object(core_model_loading, "_materialize_copy", materialize, create=True):
        yield


def put_off_cast(model: Any) -> None:
    """Mark the weights that `cast_to_float32` is to cast. Those of a small model, and all buffers, are cast now."""
    for buffer in model.buffers():
        if buffer.dtype in _HALF:
            buffer.data = buffer.data.float()
    for weight in model.parameters():
        if weight.dtype in _HALF:
            setattr(weight, _WAITS, True)
    if model.num_parameters() < LARGE or getattr(model, "is_quantized", False):
        cast_to_float32(model)


def cast_on_first_use(model: Any) -> None:
    """See to it that the model is never run, or loaded into, before it is cast."""
    if any(hasattr(weight, _WAITS) for weight in model.parameters()):
        for part in {model, getattr(model, "get_base_model", lambda: model)()}:  # peft's `generate` calls the base
            part.register_forward_pre_hook(cast_to_float32)
            part.register_load_state_dict_pre_hook(cast_to_float32)


def cast_to_float32(module: nn.Module, *_: Any) -> None:
    """Make the casts that were put off, if there are any."""
    for weight in module.parameters():
        if vars(weight).pop(_WAITS, False):
            with torch.inference_mode(False):
                weight.data = weight.data.float()


def as_cast(weight: Tensor) -> Tensor:
    """Return the values that a weight has, or will have once it is cast."""
    return weight.detach().float() if hasattr(weight, _WAITS) else weight.detach()
