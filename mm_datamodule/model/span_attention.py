"""Attention in one or more kernel calls, whose results for a query are merged by their log-sum-exps.

Autograd through the merge would be wrong, since the kernels ignore the gradient of the log-sum-exp. Instead, each
call's backward kernel is given the merged output and log-sum-exp, which yields its exact share of the gradients.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.model.kernels import KERNELS
from mm_datamodule.model.pack import read_table
from mm_datamodule.model.spans import Call, plan_calls


def attend_in_calls(query: Tensor, key: Tensor, value: Tensor, calls: Sequence[Call], scale: float | None) -> Tensor:
    """Take `[rows, heads, tokens, features]`, and return `[rows, tokens, heads, features]`, as transformers does.

    Only the states and the result are kept for the backward pass.
    """
    kernel = KERNELS[query.device.type]
    if kernel.is_one_operator and len(calls) == 1 and calls[0].key_slots is None:
        output, _ = kernel.forward(calls[0], scale, *(end_to_end(part).contiguous() for part in (query, key, value)))
        return output.view(query.shape[0], -1, *output.shape[1:])
    return _Attention.apply(query, key, value, calls, scale)  # type: ignore[no-any-return]


def end_to_end(states: Tensor) -> Tensor:
    """Turn `[rows, heads, tokens, features]` into the kernels' `[tokens, heads, features]`."""
    return states.transpose(1, 2).flatten(0, 1)


class _Attention(torch.autograd.Function):
    """It changes the states' shapes itself, which saves the host a graph node for each change."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: Any, scale: float | None) -> Tensor:
        states = [end_to_end(part).contiguous() for part in (query, key, value)]
        output, lse = _forward(calls, scale, *states)
        ctx.save_for_backward(*states, output, lse)
        ctx.options = calls, scale
        return output.view(query.shape[0], -1, *output.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, tokens, _, features = gradient.shape
        parts = _backward(*ctx.options, gradient.flatten(0, 1).contiguous(), *ctx.saved_tensors)
        return *(part.view(rows, tokens, -1, features).transpose(1, 2) for part in parts), None, None


def _forward(
    calls: Sequence[Call], scale: float | None, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    kernel, merged = KERNELS[query.device.type], None
    for call in calls:
        states = _gather(query, call.query_slots), _gather(key, call.key_slots), _gather(value, call.key_slots)
        part = kernel.forward(call, scale, *states)
        if merged is None and call.query_slots is None:
            merged = part
        else:
            merged = _merge(merged or _nothing(query, part[1].dtype), part, call.query_slots)
    assert merged is not None
    return _as(query.dtype, merged[0]), merged[1]


def _nothing(query: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the result of attending to no keys. Its log-sum-exp is finite, so that differences of it are not NaN."""
    return torch.zeros_like(query, dtype=dtype), query.new_full(query.shape[:2], torch.finfo(dtype).min, dtype=dtype)


def _merge(merged: tuple[Tensor, Tensor], part: tuple[Tensor, Tensor], slots: Tensor | None) -> tuple[Tensor, Tensor]:
    """Add a call's results, which may have several rows for one slot. The sum has the log-sum-exp's type."""
    (output, lse), (rows, rows_lse) = merged, part
    slots = torch.arange(len(lse), device=lse.device) if slots is None else slots
    largest = lse.scatter_reduce(0, slots[:, None].expand_as(rows_lse), rows_lse, "amax")
    weights, rows_weights = (lse - largest).exp_(), (rows_lse - largest[slots]).exp_()
    totals = weights.index_add(0, slots, rows_weights)
    output = output * (weights / totals)[..., None]
    return output.index_add_(0, slots, rows * (rows_weights / totals[slots])[..., None]), largest + totals.log_()


def _backward(calls: Sequence[Call], scale: float | None, *tensors: Tensor) -> list[Tensor]:
    """`tensors` are the output's gradient, the three states, the output and its log-sum-exp."""
    states, kernel = tensors[1:4], KERNELS[tensors[0].device.type]
    totals: list[Any] = [None] * 3
    for call in calls:
        of_queries, of_keys = call.query_slots, call.key_slots
        gathered = map(_gather, tensors, (of_queries, of_queries, of_keys, of_keys, of_queries, of_queries))
        parts = kernel.backward(call, scale, *gathered)
        totals = list(map(_add, totals, parts, (of_queries, of_keys, of_keys), states))
    return [_as(like.dtype, total) for total, like in zip(totals, states, strict=True)]


def _add(total: Tensor | None, part: Tensor, slots: Tensor | None, like: Tensor) -> Tensor:
    """Sum in float32 at least, since a trunk may get gradients from hundreds of branches."""
    if total is None and slots is None:
        return part
    dtype = torch.promote_types(like.dtype, torch.float32)
    total = torch.zeros_like(like, dtype=dtype) if total is None else _as(dtype, total)
    return total.add_(part) if slots is None else total.index_add_(0, slots, _as(dtype, part))


def _as(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values if values.dtype == dtype else values.to(dtype)  # even a `to` that does nothing takes the host's time


def _gather(states: Tensor, slots: Tensor | None) -> Tensor:
    return states if slots is None else states.index_select(0, slots)


# To torch.compile all of this is one operator, so that its graph is the same for every pack and tree.


@lru_cache(maxsize=8)  # the layers share their calls
def _calls_of(table: tuple[int, ...], window: int | None, chunk: int | None, device: torch.device) -> list[Call]:
    return plan_calls(read_table(table), window, chunk, device)


@torch.library.custom_op("mm_datamodule::attend", mutates_args=())
def attend_by_table(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, window: int | None, chunk: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    calls = _calls_of(tuple(table.tolist()), window, chunk, query.device)
    output, lse = _forward(calls, scale, query.contiguous(), key.contiguous(), value.contiguous())
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op("mm_datamodule::attend_backward", mutates_args=())
def _backward_by_table(
    tensors: list[Tensor], table: Tensor, window: int | None, chunk: int | None, scale: float | None
) -> list[Tensor]:
    calls = _calls_of(tuple(table.tolist()), window, chunk, tensors[0].device)
    return [part.contiguous() for part in _backward(calls, scale, *(one.contiguous() for one in tensors))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor, _of_lse: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, table = ctx.saved_tensors
    return *_backward_by_table([gradient, *tensors], table, *ctx.options), None, None, None, None


def _shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
    return query.new_empty(query.shape), lse


attend_by_table.register_fake(_shapes)
attend_by_table.register_autograd(_differentiate, setup_context=_save)
_backward_by_table.register_fake(lambda tensors, *_: [part.new_empty(part.shape) for part in tensors[1:4]])
