"""The output layer and the cross-entropy, a chunk of labels at a time, so that all logits never exist at once.

A linear layer's gradients are worked out while a chunk's logits are still there, so no product is computed twice. Any
other output layer, such as one with an adapter, is run again in the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from mm_datamodule.types.sample import IGNORED

CHUNK_LOGITS = 2**26  # 256 MB in float32


class LogitTransform(NamedTuple):
    """What a model does to the result of its output layer."""

    scale: float = 1.0
    cap: float | None = None  # of soft-capping, which follows the scaling

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale


def chunk_size(vocabulary: int, device: torch.device) -> int:
    """Return how many labels a chunk has. A GPU gets more, since each chunk costs a pass over the weights' gradient."""
    return max(1, CHUNK_LOGITS * (1 if device.type == "cpu" else 2) // vocabulary)


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.float(), targets.to(logits.device), ignore_index=IGNORED, reduction="none")


def chunked_losses(
    layer: Any, transform: LogitTransform, states: Tensor, targets: Tensor, weights: Tensor | None, size: int
) -> Tensor:
    """Return each label's loss in float32, from its row of `states`.

    Give `weights` only if what is differentiated will be a multiple of `(losses * weights).sum()`. Without them, a
    linear layer that trains computes its logits again in the backward pass.
    """
    if type(layer) is not nn.Linear or "forward" in vars(layer):

        def losses(states: Tensor, targets: Tensor) -> Tensor:
            return cross_entropies(transform(layer(states)), targets)

        chunks = zip(states.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
    trains = any(parameter.requires_grad for parameter in layer.parameters())
    # In float16, gradients stay in range only with the loss's scale, which is not known before the backward pass.
    early = torch.is_grad_enabled() and dtype != torch.float16 and (weights is not None or not trains)
    options = _Options(transform, size, dtype, early)
    return _LinearLosses.apply(states, layer.weight, layer.bias, targets, weights, options)  # type: ignore[no-any-return]


class _Options(NamedTuple):
    transform: LogitTransform
    size: int
    dtype: torch.dtype  # of the products
    early: bool  # whether the forward pass computes the gradients


class _LinearLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Any, targets: Tensor, weights: Any, options: _Options
    ) -> Tensor:
        wanted = [options.early and needed for needed in ctx.needs_input_grad[:3]]
        losses, *gradients = _run_chunks(states, weight, bias, targets, weights, options, wanted)
        ctx.save_for_backward(*((*gradients, weights) if options.early else (states, weight, bias, targets)))
        ctx.options = options
        return losses  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.options.early:
            of_states, *of_layer, weights = ctx.saved_tensors
            if weights is not None:
                multiple = (upstream * weights).sum() / weights.square().sum().clamp(min=1e-30)
                of_layer = [None if gradient is None else gradient * multiple for gradient in of_layer]
        else:
            states, weight, bias, targets = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            _, of_states, *of_layer = _run_chunks(states, weight, bias, targets, upstream, ctx.options, wanted)
        return None if of_states is None else of_states * upstream[:, None], *of_layer, None, None, None


def _run_chunks(
    states: Tensor, weight: Tensor, bias: Any, targets: Tensor, weights: Any, options: _Options, wanted: Any
) -> list[Any]:
    """Return the losses and the `wanted` gradients.

    Those are each loss's by its own state, and the weighted sum's by the layer's weight and bias.
    """
    transform, size, dtype, _ = options
    states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    is_label, columns = targets != IGNORED, targets.clamp(min=0)[:, None]
    losses = torch.empty_like(targets, dtype=torch.float32)
    of_states, of_weight, of_bias = (
        torch.zeros_like(like, dtype=torch.promote_types(dtype, torch.float32)) if is_wanted else None
        for like, is_wanted in zip((states, weight, bias), wanted, strict=True)
    )

    def run(rows: slice) -> None:
        logits = transform(linear(states[rows], weight, bias))
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        losses[rows] = -log_probs.gather(1, columns[rows])[:, 0]
        if not any(wanted):
            return
        of_logits = log_probs.exp_()
        of_logits.scatter_add_(1, columns[rows], torch.full_like(of_logits[:, :1], -1))
        if transform.cap is not None:
            of_logits *= logits.float().div_(transform.cap).square_().neg_().add_(1)
        del logits
        of_logits = of_logits.to(dtype)
        factors = is_label[rows, None] * transform.scale
        if of_states is not None:
            of_states[rows] = (of_logits @ weight) * factors
        if of_weight is not None:
            _add_product(of_weight, of_logits.T, (states[rows] * (factors * weights[rows, None])).to(dtype))
        if of_bias is not None:
            _add_product(of_bias[:, None], of_logits.T, (factors * weights[rows, None]).to(dtype))

    for start in range(0, len(states), size):
        run(slice(start, start + size))
    return [torch.where(is_label, losses, 0.0), of_states, of_weight, of_bias]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
