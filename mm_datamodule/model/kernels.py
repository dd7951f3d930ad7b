"""torch's attention kernels, each behind the arguments of a `Call`. No other file names these private operators.

States are `[tokens, heads, features]`, gathered already, and a log-sum-exp is `[tokens, heads]`. The public
`varlen_attn` runs the same flash kernel. But it has no backward pass for merged results, and may choose cuDNN, which
plans anew for each shape.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_datamodule.model.spans import Call

aten = torch.ops.aten
_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's `custom_mask_type`


class Kernel(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]  # (call, scale, query, key, value) -> output, log-sum-exp
    backward: Callable[..., Any]  # (call, scale, gradient, query, key, value, output, log-sum-exp) -> three gradients
    is_one_operator: bool  # autograd then differentiates `forward` at less cost to the host than we could


def _flash_arguments(call: Call, scale: float | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # Told that no span has more than one query, the kernel takes a path for decoding, with other shapes.
    lengths = call.bounds, call.key_bounds, max(call.longest, 2), max(call.longest_key, 2)
    options = {"scale": scale, "window_size_left": call.window[0], "window_size_right": call.window[1]}
    return (*lengths, 0.0, call.window == (-1, 0)), options


def _flash_forward(call: Call, scale: float | None, *states: Tensor) -> tuple[Tensor, Tensor]:
    arguments, options = _flash_arguments(call, scale)
    output, lse, *_ = aten._flash_attention_forward(*states, *arguments, False, **options)
    return output, lse.T


def _flash_backward(call: Call, scale: float | None, *tensors: Tensor) -> Any:
    arguments, options = _flash_arguments(call, scale)
    *states, lse = tensors
    random_state, unused = lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0)  # only dropout reads them
    return aten._flash_attention_backward(*states, lse.T.contiguous(), *arguments, random_state, unused, **options)


def _cpu_forward(call: Call, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    results = []
    for queries, keys, blanks, options in _each_span(call, query.dtype):
        states = _heads_first(query[queries], blanks), _heads_first(key[keys]), _heads_first(value[keys])
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(*states, scale=scale, **options)
        results.append((_tokens_first(output, blanks), _tokens_first(lse, blanks)))
    output, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    return output, lse


def _cpu_backward(call: Call, scale: float | None, *tensors: Tensor) -> Any:
    gradient, query, key, value, output, lse = tensors
    results = []
    for queries, keys, blanks, options in _each_span(call, query.dtype):
        upstream, q, *result = (_heads_first(one[queries], blanks) for one in (gradient, query, output, lse))
        of_query, of_key, of_value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            upstream, q, _heads_first(key[keys]), _heads_first(value[keys]), *result, scale=scale, **options
        )
        results.append((_tokens_first(of_query, blanks), _tokens_first(of_key), _tokens_first(of_value)))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _each_span(call: Call, dtype: torch.dtype) -> Iterator[tuple[slice, slice, int, dict[str, Any]]]:
    """Yield each span's queries and keys, how many blank queries go before its own, and the CPU kernel's options."""
    behind, ahead = call.window
    spans = zip(pairwise(call.bounds.tolist()), pairwise(call.key_bounds.tolist()), strict=True)
    for (start, end), (key_start, key_end) in spans:
        queries, keys = end - start, key_end - key_start
        earlier, is_causal, mask = keys - queries, ahead == 0, None
        # The causal kernel lines the first query up with the first key. A few earlier keys get blank queries.
        if 0 <= behind < keys - 1 or (is_causal and earlier >= queries):
            seen = torch.ones(queries, keys, dtype=torch.bool, device="cpu")
            seen = seen.tril_(earlier if is_causal else keys).triu_(earlier - behind if behind >= 0 else -queries)
            is_causal, mask = False, as_additive(seen, dtype)
        options = {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask}
        yield slice(start, end), slice(key_start, key_end), earlier if is_causal else 0, options


def _heads_first(states: Tensor, blanks: int = 0) -> Tensor:
    return (pad(states, (0, 0) * (states.ndim - 1) + (blanks, 0)) if blanks else states).transpose(0, 1)[None]


def _tokens_first(states: Tensor, blanks: int = 0) -> Tensor:
    return states[0].transpose(0, 1)[blanks:]


def as_additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into the kind that is added to the scores."""
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


KERNELS = {
    "cpu": Kernel(_cpu_forward, _cpu_backward, is_one_operator=False),
    "cuda": Kernel(_flash_forward, _flash_backward, is_one_operator=True),
}


def memory_efficient(call: Call, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention on CUDA for what the flash kernel does not take: float32, and heads of over 256 features."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    states = query.contiguous()[None], key[None], value[None]
    lengths = call.bounds, call.key_bounds, call.longest, call.longest_key
    output, *_ = aten._efficient_attention_forward(
        *states, None, *lengths, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale
    )
    return output.squeeze(0)  # type: ignore[no-any-return]
