"""Finding the parameters that a batch would give a gradient to."""

from typing import Any

import torch
from torch import Tensor, nn

from mm_datamodule.encoding.families import media_towers


def trained_models_in(module: nn.Module) -> list[Any]:
    """Return the transformers language models that `module` trains, the outermost first."""
    from transformers import GenerationMixin

    models: list[Any] = [part for part in module.modules() if isinstance(part, GenerationMixin)]
    return [model for model in models if any(parameter.requires_grad for parameter in model.parameters())]


def multimodal_model_in(module: nn.Module) -> nn.Module | None:
    """Return the transformers model with media towers that `module` trains, if it holds one."""
    return next(filter(media_towers, trained_models_in(module)), None)


def parameters_reached(model: nn.Module, batch: dict[str, Any]) -> set[Tensor]:
    """Run the model in evaluation mode, which changes no statistic and draws no dropout, and read its graph."""
    modes = {part: part.training for part in model.modules()}
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):  # layer drop may draw even in evaluation
            waiting = [model.eval()(**batch).loss.grad_fn]
    finally:
        for part, training in modes.items():
            part.training = training
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
