"""Making a mixture's experts follow autocast.

transformers casts an expert's input to its weights' type, so float32 weights compute in float32 under autocast. CUDA
has a grouped product only in bfloat16, and otherwise loops over the experts and waits for the device.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

AUTOCAST = "autocast"
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def autocast_experts(decoder: Any) -> None:
    """Put our function in front of the default implementation. One that the user has chosen stays."""
    weights = (weight for name, weight in decoder.named_parameters() if name.endswith(_WEIGHTS))
    if any(weight.dtype == torch.float32 for weight in weights) and decoder.get_experts_implementation()[""] == "auto":
        decoder.set_experts_implementation({"": AUTOCAST})


class _Cast:
    """Stands for the experts' module, with other weights."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self._experts = experts
        for name in _WEIGHTS:
            if (weight := getattr(experts, name, None)) is not None:
                setattr(self, name, weight.to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device = hidden_states.device.type
    # A step of `generate` reaches few of the experts, so casting them all would cost more than it saves.
    is_worth_it = torch.is_grad_enabled() or top_k_index.numel() >= experts.num_experts
    if device != "meta" and torch.is_autocast_enabled(device) and is_worth_it:
        experts = _Cast(experts, torch.get_autocast_dtype(device))
    return _IMPLEMENTATIONS["auto"](experts, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]


_IMPLEMENTATIONS = ExpertsInterface()
ExpertsInterface.register(AUTOCAST, _forward)
