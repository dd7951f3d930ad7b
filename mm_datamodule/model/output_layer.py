"""Taking over a transformers model's output layer for one forward pass, to compute it in chunks.

A hook keeps the layer's input and lets only one row through. A second hook replaces that row's logits with known
numbers, so that what the model returns shows its logit scale and soft-capping. A third, on the model, then computes the
losses. It does so inside the model's call, where FSDP has gathered the weights and DDP sees the result.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mm_datamodule.model.chunked_loss import LogitTransform, chunk_size, chunked_losses, cross_entropies
from mm_datamodule.model.loss import has_own_loss

_TRANSFORM = "_logit_transform"  # on a model that has been probed; None if it does more than scale and cap
_WRAPPERS = ("torch.", "lightning.", "deepspeed.")


@dataclass
class _Request:
    model: nn.Module
    layer: nn.Module
    at_labels: Callable[[Tensor], Tensor]
    targets: Tensor
    weights: Tensor | None
    inputs: list[Tensor] = field(default_factory=list)  # the layer's, from each time that the model called it
    probe: Any = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.requests: list[_Request] = []  # one or none; torch.compile loses assignments to a thread-local object


_running = _Running()


def run_for_losses(
    model: Any,
    arguments: dict[str, Any],
    at_labels: Callable[[Tensor], Tensor],
    targets: Tensor,
    weights: Tensor | None,
) -> tuple[Tensor, Any]:
    """Run the model, and return each label's loss and the model's output.

    `at_labels` picks the labels' rows from logits or hidden states. `weights` is as in `chunked_losses`.
    """
    inner = _unwrapped(model)
    if inner is not None and (layer := _layer_to_take_over(inner, targets)) is not None:
        request = _Request(inner, layer, at_labels, targets, weights)
        _running.requests.append(request)
        try:
            output = model(**arguments)
        finally:
            _running.requests.clear()
        if request.inputs and getattr(inner, _TRANSFORM) is None:  # the probe has spoilt the logits, this once
            del output
            output = model(**arguments)
        elif output.logits is None:
            return output.loss, output
    else:
        output = model(**arguments)
    return cross_entropies(at_labels(getattr(output, "logits", output)), targets), output


def _unwrapped(model: Any) -> Any:
    """Return the transformers or peft model within DDP, FSDP or `torch.compile`, or None for a user's own module."""
    while not hasattr(type(model), "get_output_embeddings") and not hasattr(type(model), "get_base_model"):
        if not type(model).__module__.startswith(_WRAPPERS) or len(inside := list(model.children())) != 1:
            return None
        model = inside[0]
    return model


def _layer_to_take_over(model: Any, targets: Tensor) -> Any:
    """Return the output layer with our hooks in place, or None if the model should run it as usual.

    The first call probes the model however few its labels. All ranks then repeat that call, or none does.
    """
    if _TRANSFORM in vars(model):
        vocabulary = model.config.get_text_config().vocab_size
        if getattr(model, _TRANSFORM) is None or len(targets) <= chunk_size(vocabulary, targets.device):
            return None
    layer = model.get_output_embeddings()
    if layer is None or has_own_loss(model) or any(map(_is_watched, layer.modules())):
        return None
    if _keep_input not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_keep_input)
        layer.register_forward_hook(_send_probe)
    if _finish not in model._forward_hooks.values():
        model.register_forward_hook(_finish, prepend=True)
    return layer


def _is_watched(module: nn.Module) -> bool:
    """Tell whether other code expects one call of the module, as a user's hook or a unit of FSDP does."""
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    return bool(hooks - {_keep_input, _send_probe}) or type(module).__module__.startswith("torch.distributed.")


def _keep_input(layer: nn.Module, args: Any) -> Any:
    if not _running.requests or _running.requests[0].layer is not layer:
        return None
    _running.requests[0].inputs.append(args[0])
    return args[0][:1][..., :1, :]


def _send_probe(layer: nn.Module, args: Any, logits: Tensor) -> Tensor | None:
    if not _running.requests or _running.requests[0].layer is not layer:
        return None
    # The first value is too small for a cap to bend it, and the second so large that a cap is all that is left.
    probe = torch.linspace(-60, 60, logits.shape[-1], dtype=torch.float32, device=logits.device)
    probe[:1], probe[1:2] = 2.0**-20, 2.0**40
    _running.requests[0].probe = probe
    return probe.clone().expand_as(logits)


def _finish(model: nn.Module, args: Any, output: Any) -> None:
    if _running.requests and _running.requests[0].model is model and _running.requests[0].inputs:
        _replace_probe(_running.requests.pop(), output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _replace_probe(request: _Request, output: Any) -> None:
    """Give the output its true logits if they make one chunk, and otherwise each label's loss in their place."""
    model, layer, targets = request.model, request.layer, request.targets
    if _TRANSFORM not in vars(model):
        setattr(model, _TRANSFORM, _fit(request.probe, output.logits.flatten()) if len(request.inputs) == 1 else None)
    if (transform := getattr(model, _TRANSFORM)) is None:
        return
    states, size = request.at_labels(request.inputs[0]), chunk_size(len(request.probe), targets.device)
    if len(states) <= size:
        output.logits = transform(layer(states))[None]
    else:
        output.loss = chunked_losses(layer, transform, states, targets, request.weights, size)
        output["logits"] = None


def _fit(sent: Tensor, returned: Tensor) -> LogitTransform | None:
    """Return the scale and cap that turn the probe into what the model returned, or None if none do."""
    if returned.shape != sent.shape or returned.requires_grad:
        return None
    (small, large), (from_small, from_large) = sent[:2].tolist(), returned[:2].tolist()
    scale = from_small / small
    transform = LogitTransform(scale, from_large if 0 < from_large < scale * large / 2 else None)
    return transform if torch.allclose(transform(sent), returned.float(), rtol=1e-5, atol=0) else None
