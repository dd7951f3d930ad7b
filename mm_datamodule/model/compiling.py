"""Compiling a language model layer by layer. Layers of one kind share a graph, which serves every pack and tree."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.pack import mark_length_dynamic
from mm_datamodule.model.sharding import layers_of

# Each kind of layer has graphs for training and for evaluation. Past its own limit of 8, torch would stop compiling.
_MOST_GRAPHS = 64


def compile_layers(model: Any, backend: Any = "inductor") -> None:
    """Compile the layers of a transformers or peft model's language model, in place. Its weights keep their names.

    Only each layer's own `forward` is compiled, so FSDP's hooks and gradient checkpointing stay outside the graph.
    Towers are left alone, since their shapes differ with every image.
    """
    in_decoder = set(model.get_decoder().modules())
    if not (layers := [layer for layer in layers_of(model) if layer in in_decoder]):
        raise ConfigError(f"{type(model).__name__} does not name the layers to compile. Turn compile off.")
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_GRAPHS)
    for layer in layers:
        layer.forward = partial(_forward, backend, layer)


def _forward(backend: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    # With a cache, as in `generate`, each layer would need a graph of its own.
    if kwargs.get("cache", kwargs.get("past_key_values")) is not None:
        return _own_forward(layer, *args, **kwargs)
    run = partial(_run_compiled, backend, layer, **kwargs)
    # transformers checkpoints within `forward`, in a way that torch.compile cannot trace. So we do it out here.
    if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, *args)
    return run(*args)


def _run_compiled(backend: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        for states in value if isinstance(value, tuple) else [value]:
            if isinstance(states, Tensor) and states.ndim >= 2:  # hidden states, rotary angles and positions
                mark_length_dynamic(states, -2 if states.ndim > 2 and states.is_floating_point() else -1)
    checkpoints = getattr(layer, "gradient_checkpointing", False)
    layer.gradient_checkpointing = False
    try:
        return _compiled(backend)(layer, *args, **kwargs)
    finally:
        layer.gradient_checkpointing = checkpoints


def _own_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _compiled(backend: Any) -> Any:
    return torch.compile(_own_forward, backend=backend)
