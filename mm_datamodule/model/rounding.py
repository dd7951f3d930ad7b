"""How much of a fine-tune is lost if its weights are saved in half precision.

bfloat16 has 8 significant bits. A weight of 0.1 that training has moved by 0.0002 is rounded back to where it began.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def share_rounded_away(changes: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype) -> float:
    """Return the share of the update that rounding to `dtype` undoes. Each pair is a weight before and after it.

    Only the error along the update counts. The rest is noise, of which the base model has as much.
    """
    lost = whole = 0.0
    for before, after in changes:
        if before.shape == after.shape and after.is_floating_point():
            exact = after.float()
            update = exact - before.float()
            lost += float((update * (exact - exact.to(dtype).float())).sum())
            whole += float(update.square().sum())
    return lost / whole if whole else 0.0


def changes_by_merging(model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each weight that LoRA adapts, before and after a merge in float32. Only one layer is copied at a time."""
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            merged = copy.deepcopy(layer).float()
            merged.merge()
            yield from zip(layer.get_base_layer().parameters(), merged.get_base_layer().parameters(), strict=True)
