"""Packed attention for a model that has attention layers of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.batching.pack_layout import read_layout
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.pack import Pack
from mm_datamodule.model.pack_attention import attend_to_pack
from mm_datamodule.model.pack_mask import PackMask

_MARKERS = ("attention_mask", "pack_layout", "cu_seq_lens_q")  # every batch has one of these
# The latest batch's marker, and its mask for each shape and window. All the layers of a forward pass share them.
_latest: tuple[Any, dict[Any, PackMask]] = (None, {})


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Mapping[str, Any],
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Causal attention in which each sample of a pack, a tree or a padded batch sees only itself.

    It takes the place of `scaled_dot_product_attention(query, key, value, is_causal=True)`, with the same shapes:
    `[rows, heads, tokens, features]`. Keys and values may have fewer heads. Take the tokens' positions from the batch's
    `position_ids`, since a sample may start anywhere in a row.

    Args:
        batch: The micro-batch, or what is left of it after your `forward` has taken its ids, labels and media.
        scale: Multiplies the scores; by default 1/√features.
        dropout_p: Applies whenever it is not 0, so pass 0 in evaluation.
        window: For sliding attention, how many tokens a token sees, itself included.
    """
    if query.ndim != 4 or key.shape[2] != query.shape[2]:
        raise ConfigError(
            f"packed_attention takes queries and keys as [rows, heads, tokens, features], not {tuple(query.shape)} and "
            f"{tuple(key.shape)}. To generate with a cache, call scaled_dot_product_attention instead."
        )
    if window is not None and window < 1:
        raise ConfigError(f"window must be at least 1, or None, not {window!r}.")
    mask = _mask_of(batch, (query.shape[0], query.shape[2]), query.device, window)
    return attend_to_pack(query, key, value, mask, scale, dropout_p, None).transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the segments differ in every batch
def _mask_of(batch: Mapping[str, Any], shape: tuple[int, int], device: torch.device, window: int | None) -> PackMask:
    global _latest
    marker = next((batch[name] for name in _MARKERS if batch.get(name) is not None), None)
    if marker is None:
        raise ConfigError(
            f"packed_attention cannot tell the samples apart by {sorted(batch)}. Pass it the batch with its "
            "attention_mask and pack_layout, whichever of them it has."
        )
    masks = _latest[1] if _latest[0] is marker else {}
    _latest = marker, masks
    # What was made under inference mode cannot be saved for a backward pass.
    if (key := (shape, device, window, torch.is_inference_mode_enabled())) not in masks:
        rule = {"local_size": window, "allow_is_causal_skip": True, "config": None}
        pack = Pack.of(torch.empty(shape, device=device), read_layout(batch, *shape))
        masks[key] = PackMask(pack, rule, additive=False)
    return masks[key]
