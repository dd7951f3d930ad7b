"""One attention call a layer in Qwen's and GLM's towers, and no waiting for the device to learn their grids.

Without flash attention, a layer cuts its tokens at `cu_seqlens` and calls the attention function once for each window.
A hook tells it that all is one window, and hands the true edges to our attention function.
"""

import inspect
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from mm_datamodule.model.kernel_checks import has_kernel
from mm_datamodule.model.pack import from_host
from mm_datamodule.model.pack_attention import autocast
from mm_datamodule.model.span_attention import attend_in_calls, end_to_end
from mm_datamodule.model.spans import Call

WINDOWED = "windowed_sdpa"
_STACKS_WINDOWS = ("cpu",)  # its variable-length kernel is a loop over the windows
_CHEAP_SCORES = 64**2  # padding a window with this many scores costs less than a call of its own


def use_windowed_attention(model: Any) -> None:
    """Prepare the towers of such a model. Those under flash attention make one call already, and keep it."""
    for tower in model.modules():
        inner = [module for module in tower.modules() if isinstance(module, PreTrainedModel)]
        if inner != [tower] or hasattr(tower, "_takes_host_grids"):
            continue
        layers = [m for m in tower.modules() if "Attention" in type(m).__name__ and _takes(m, "cu_seqlens")]
        if _takes(tower, "grid_thw"):
            tower.register_forward_pre_hook(_lay_out_on_host, with_kwargs=True)
        if layers and tower.config._attn_implementation == "sdpa":
            tower.set_attn_implementation(WINDOWED)
            for layer in layers:
                layer.register_forward_pre_hook(_as_one_window, with_kwargs=True)
            for module in tower.modules():
                if _takes(module, "image_shapes"):
                    module.register_forward_pre_hook(_sizes_to_device)
        tower._takes_host_grids = True


def _takes(module: Any, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lay_out_on_host(tower: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Work out on the host what follows from the grid. The tower takes those results as arguments."""
    if not args or (grid := kwargs.get("grid_thw")) is None:
        return None
    device = args[0].device
    if tower.config._attn_implementation != WINDOWED:
        return args, kwargs | {"grid_thw": from_host(grid, device) if grid.is_cpu else grid}
    from transformers import vision_utils

    grid, merge = grid.cpu(), tower.spatial_merge_size
    results = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    on_host = {"grid_thw": grid}
    if hasattr(tower, "window_size"):
        results["window_index"], on_host["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, merge, tower.window_size, tower.patch_size
        )
    if hasattr(tower, "num_grid_per_side"):
        results["interp_indices"], results["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        )
    return args, {name: from_host(values, device) for name, values in results.items()} | kwargs | on_host


def _sizes_to_device(embeddings: Any, args: Any) -> tuple[Any, ...]:
    """GLM's position embeddings compute with the grid, which the rest of its tower only reads."""
    return tuple(from_host(value, args[0].device) if value.device != args[0].device else value for value in args)


def _as_one_window(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if layer.config._attn_implementation != WINDOWED or "cu_seqlens" not in kwargs:
        return None
    tokens = (args[0] if args else kwargs["hidden_states"]).shape[0]
    return args, kwargs | {"cu_seqlens": torch.tensor([0, tokens], device="cpu"), "windows": kwargs["cu_seqlens"]}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (edges := kwargs.pop("windows", None)) is None:
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    query, key, value = autocast(query, key, value)
    scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    if not dropout and query.device.type not in _STACKS_WINDOWS and has_kernel("flash", query, value):
        longest = int(edges.diff().max()) if edges.is_cpu else query.shape[2]
        bounds = from_host(edges.int(), query.device) if edges.is_cpu else edges.int()
        return attend_in_calls(query, key, value, [Call(bounds, bounds, longest, longest, (-1, -1))], scale), None
    slots, groups, places = _group_windows(tuple(edges.tolist()))
    states = [end_to_end(part) for part in (query, key, value)]
    if slots is not None:
        states = [part.index_select(0, from_host(slots, query.device)) for part in states]
    outputs = []
    for real, *parts in zip(groups, *(part.split([real.size for real in groups]) for part in states), strict=True):
        q, k, v = (part.unflatten(0, real.shape).transpose(1, 2) for part in parts)
        mask = None if real.all() else from_host(real[:, None, None], q.device)
        outputs.append(scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale).transpose(1, 2).flatten(0, 1))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return (output if slots is None else output.index_select(0, from_host(places, query.device)))[None], None


@lru_cache(maxsize=4)  # the layers of a tower take turns between two sets of windows
def _group_windows(edges: tuple[int, ...]) -> tuple[Any, list[Any], Any]:
    """Stack windows of about one length, padded to the longest of them.

    Returns the slots to gather (None if they lie so already), each stack's mask of real tokens, and where each token
    is among the gathered ones.
    """
    starts, lengths = np.array(edges[:-1]), np.diff(edges)
    left, slots, groups = np.ones(len(lengths), bool), [], []
    while left.any():
        longest = lengths[left].max()
        taken = left & (longest**2 - lengths.astype(np.int64) ** 2 <= _CHEAP_SCORES)
        groups.append(np.arange(longest) < lengths[taken, None])
        slots.append((starts[taken, None] + np.arange(longest) * groups[-1]).ravel())
        left &= ~taken
    gathered, real = np.concatenate(slots), np.concatenate([group.ravel() for group in groups])
    places = np.flatnonzero(real)[gathered[real].argsort()]
    return None if np.array_equal(gathered, np.arange(edges[-1])) else gathered, groups, places


AttentionInterface.register(WINDOWED, _attend)
AttentionMaskInterface.register(WINDOWED, AttentionMaskInterface()["sdpa"])
