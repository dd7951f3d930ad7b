"""Attention over a pack: by a variable-length kernel where that will do, and else by a call for each segment."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from mm_datamodule.model.kernel_checks import has_kernel
from mm_datamodule.model.kernels import as_additive, memory_efficient
from mm_datamodule.model.pack import Segment
from mm_datamodule.model.pack_mask import PackMask, causal_mask
from mm_datamodule.model.span_attention import attend_by_table, attend_in_calls, end_to_end


def attend_to_pack(
    query: Tensor, key: Tensor, value: Tensor, mask: PackMask, scale: float | None, dropout: float, eager: Any
) -> Tensor:
    """Take `[rows, heads, tokens, features]`, and return `[rows, tokens, heads, features]`, as transformers does.

    `eager`, if given, is the model's own attention function, to be called with a segment's states and mask.
    """
    if eager is None:
        query, key, value = autocast(query, key, value)
    is_fused = eager is None and not dropout and not mask.has_own_rule and has_kernel("flash", query, value)
    if is_fused and not torch.compiler.is_compiling():
        return attend_in_calls(query, key, value, mask.calls, scale)
    states = [end_to_end(part) for part in (query, key, value)]
    if is_fused:
        output, _ = attend_by_table(*states, mask.pack.table, mask.window, mask.chunk, scale)
    else:
        output = _attend_by_path(*states, mask, scale, dropout, eager)
    return torch.unflatten(output, 0, (query.shape[0], -1))


def autocast(*states: Tensor) -> Sequence[Tensor]:
    """Cast as autocast does for sdpa. It does not know the variable-length kernels."""
    device = states[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return states
    return [part.to(torch.get_autocast_dtype(device)) for part in states]


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the lengths differ in every pack
def _attend_by_path(
    query: Tensor, key: Tensor, value: Tensor, mask: PackMask, scale: float | None, dropout: float, eager: Any
) -> Tensor:
    """Give each segment a copy of its path's keys. If the copies are many, the backward pass makes them again."""
    is_one_call = eager is None and not dropout and mask.is_causal and has_kernel("efficient", query, value)
    outputs, queries = [], query.split([sum(one.length for one in mask.segments[part]) for part, _ in mask.paths])
    for (part, call), own in zip(mask.paths, queries, strict=True):
        if is_one_call:
            attend = partial(memory_efficient, call, scale)
        else:
            attend = partial(_by_segment, mask.segments[part], mask.masks(query.dtype)[part], scale, dropout, eager)
        attend = partial(_with_gathered, attend, call.key_slots)
        if len(queries) == 1:
            return attend(query, key, value)
        outputs.append(checkpoint(attend, own, key, value, use_reentrant=False))
    return torch.cat(outputs)


def _with_gathered(attend: Any, slots: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if slots is not None:  # through float32, in which the gradients that a trunk gets from its branches are then summed
        key, value = (states.float().index_select(0, slots).to(states.dtype) for states in (key, value))
    return attend(query, key, value)  # type: ignore[no-any-return]


def _by_segment(
    segments: list[Segment],
    masks: Sequence[Tensor | None],
    scale: float | None,
    dropout: float,
    eager: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    if eager is None and not query.is_cpu and (groups := query.shape[1] // key.shape[1]) > 1:
        # Elsewhere, the kernels that take a mask or float32 need a key head for each query head.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    # One split, not a slice for each segment: each slice's gradient would be as large as the whole pack.
    queries = query[None].split([segment.length for segment in segments], 1)
    keys, values = (states[None].split([s.shared + s.length for s in segments], 1) for states in (key, value))
    outputs = []
    for segment, mask, *states in zip(segments, masks, queries, keys, values, strict=True):
        q, k, v = (part.transpose(1, 2) for part in states)
        if eager is not None:
            mask = as_additive(causal_mask(segment, q.device), q.dtype) if mask is None else mask.to(q.device)
            outputs.append(eager(q, k, v, mask[None, None])[0])
            continue
        # The causal kernel lines the first query up with the first key, so the shared keys get blank queries.
        blanks = segment.shared if mask is None else 0
        q, mask = pad(q, (0, 0, blanks, 0)) if blanks else q, None if mask is None else mask.to(q.device)
        grouped = q.shape[1] != k.shape[1]
        output = scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
        outputs.append((output[:, :, blanks:] if blanks else output).transpose(1, 2))
    return torch.cat(outputs, 1).squeeze(0)
