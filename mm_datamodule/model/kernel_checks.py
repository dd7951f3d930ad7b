"""Whether a kernel takes some states, and gives what plain attention does. Each is tried once, on a small tree."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.model import kernels
from mm_datamodule.model.pack import key_paths, read_table
from mm_datamodule.model.span_attention import attend_in_calls
from mm_datamodule.model.spans import Call, Span, plan_calls

# A trunk with enough branches to be attended to once, a branch of a branch, and a sample that shares nothing.
_LENGTHS, _SHARED = [96, *[3] * 12, 2, 5], [0, *[90] * 12, 92, 0]
_TREE = read_table([len(_LENGTHS), *_LENGTHS, *_SHARED])
_PATHS = [Span(path[segment.shared :], path) for segment, path in zip(_TREE, key_paths(_TREE), strict=True)]
_SLOTS, _SCALE = sum(_LENGTHS), 0.1
_TOLERANCE = 0.03  # bfloat16 is off by a sixth of this


def has_kernel(name: str, query: Tensor, value: Tensor) -> bool:
    """`name` is "flash", for `attend_in_calls`, or "efficient", for `kernels.memory_efficient`."""
    features = int(query.shape[-1])
    is_even = value.shape[-1] == features and value.dtype == query.dtype
    return is_even and _has_kernel(name, query.device, query.dtype, features)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # torch.compile would trace through the cache
def _has_kernel(name: str, device: torch.device, dtype: torch.dtype, features: int) -> bool:
    return _works(name, device, dtype, features)


@cache
def _works(name: str, device: torch.device, dtype: torch.dtype, features: int) -> bool:
    if not _is_offered(name, device, dtype, features):
        return False
    # A new thread is free of the caller's autocast, inference mode and activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_error, _ATTEND[name], device, dtype, features).result()
            fault = None if error < _TOLERANCE else f"is off by {error:.0%}"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as refusal:
            fault = f"raises {refusal!r}"
    if fault:
        warnings.warn(
            f"torch's {name} attention kernel {fault} on a test in {dtype} on {device}, so each sample gets a call of "
            "its own. That is right, but slower. Please report this with your version of torch.",
            stacklevel=1,
        )
    return fault is None


def _is_offered(name: str, device: torch.device, dtype: torch.dtype, features: int) -> bool:
    if device.type != "cuda":
        return device.type == "cpu" and name == "flash"
    states = torch.empty((1, 1, 8, features), device=device, dtype=dtype, requires_grad=True)
    call = torch.backends.cuda.SDPAParams(states, states, states, None, 0.0, True, False)
    cuda = torch.backends.cuda
    can_use = cuda.can_use_flash_attention if name == "flash" else cuda.can_use_efficient_attention
    return features % 8 == 0 and can_use(call)  # sdpa would pad the features


def _error(attend: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, features: int) -> float:
    """Return the worst relative error of the output and the three gradients."""
    generator = torch.Generator().manual_seed(0)
    random = torch.randn(_SLOTS, 12, features, generator=generator, dtype=torch.float32, device="cpu")
    *states, upstream = random.split([4, 2, 2, 4], 1)  # heads

    def results(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        inputs = [part.detach().requires_grad_() for part in inputs]
        output = attend(*inputs)
        return [part.detach().cpu() for part in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))]

    found, expected = results(attend, [part.to(device, dtype) for part in states]), results(_plain, states)
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    seen = np.zeros((_SLOTS, _SLOTS), bool)
    for queries, keys in _PATHS:
        seen[np.ix_(queries, keys)] = queries[:, None] >= keys
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * _SCALE
    weights = scores.masked_fill(torch.from_numpy(~seen), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))


def _flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend to the first sample as a pack of its own, and to the others as a tree, since the two take other routes."""
    states, first = [part.transpose(0, 1)[None] for part in (query, key, value)], _TREE[0].length
    q, k, v = (part[:, :, :first] for part in states)
    pack = attend_in_calls(q, k, v, plan_calls(_TREE[:1], None, None, query.device), _SCALE)
    q, k, v = states
    tree = attend_in_calls(q, k, v, plan_calls(_TREE, None, None, query.device), _SCALE)
    return torch.cat([pack[0], tree[0, first:]])


def _efficient(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    call = Call.of(_PATHS, (-1, 0), _SLOTS, query.device)
    return kernels.memory_efficient(call, _SCALE, query, key[call.key_slots], value[call.key_slots])


_ATTEND = {"flash": _flash, "efficient": _efficient}
