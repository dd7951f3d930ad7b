"""An estimate of a training step's peak memory on one device, from a model's shapes and a micro-batch's counts.

It adds up what autograd keeps of each token in each layer, as transformers' layers are written, and what AdamW keeps of
each weight. It reads no weight, so the model may be on the meta device, or sharded.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn

from mm_datamodule.encoding.architecture import patches_per_token, size_in
from mm_datamodule.encoding.families import media_towers
from mm_datamodule.model.chunked_loss import chunk_size
from mm_datamodule.planning import PlanSettings, Steps
from mm_datamodule.planning.arrays import Floats, Ints, Ragged, round_up

Strategy: TypeAlias = Literal["single", "ddp", "fsdp"]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """How a Trainer runs a model."""

    precision: str = "32-true"
    strategy: Strategy = "single"
    processes: int = 1
    context_parallel: int = 1
    device: str = "cuda"


class Sizes(NamedTuple):
    """What each of some micro-batches computes."""

    tokens: Ints  # with any padding
    labels: Ints
    media_tokens: Ints

    @classmethod
    def of(cls, steps: Steps, settings: PlanSettings) -> "Sizes":
        samples, batches = steps.samples, Ragged(steps.samples["row"], steps.offsets)
        if settings.batching == "pack":
            tokens = batches.reduce(np.add, samples["length"] - samples["shared"])
        else:
            tokens = (
                round_up(batches.reduce(np.maximum, samples["length"]), settings.pad_to_multiple_of) * batches.sizes
            )
        media_tokens = batches.reduce(np.add, samples["media_tokens"] - samples["shared_media"])
        return cls(tokens, batches.reduce(np.add, samples["label_tokens"]), media_tokens)


class _Stack(NamedTuple):
    """The bytes that some layers take for one position."""

    kept: float  # from the forward pass to the backward pass
    working: float  # beside those, while one layer is computed


class MemoryModel:
    def __init__(self, model: Any, placement: Placement) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft's wrapper
        self.placement, text = placement, model.config.get_text_config()
        weight = next(one for one in model.parameters() if one.is_floating_point())
        bits, _, kind = placement.precision.removeprefix("bf").partition("-")
        cast_to = int(bits) // 8 if bits in ("16", "64") else None
        self._weight_bytes = cast_to if kind == "true" else None  # Lightning casts all weights to that
        self._compute_bytes = cast_to or weight.itemsize
        self._stream_bytes = self._compute_bytes if placement.strategy == "fsdp" else self._bytes_of(weight)
        self._recomputes = any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        layers = _layers_in([model.get_decoder()])
        self.state = self._state(model, layers)  # the bytes of weights, gradients and the optimizer
        self._decoder = self._stack(layers, is_trained=True, config=text)
        towers = media_towers(model)
        tower = _layers_in(towers.get("image") or towers.get("audio") or [])
        self._tower = self._stack(tower, is_trained=any(map(_trains, tower)))
        self._patches = patches_per_token(model.config) if tower else 0
        vision = getattr(model.config, "vision_config", None)
        pixels = 3 * size_in(vision, "patch_size") ** 2 * (size_in(vision, "temporal_patch_size") or 1)  # of a patch
        # The batch has them in float32, and a tower that trains keeps its copy in half precision.
        self._pixel_bytes = pixels * (4 + 2 * (self._compute_bytes == 2 and self._tower.kept > 0))
        self._vocabulary, self._width = text.vocab_size, size_in(text, "hidden_size")
        self._head_trains = _trains(model.get_output_embeddings())

    def activations(self, sizes: Sizes) -> Floats:
        """Return the bytes that each micro-batch takes at its peak, beside `state`."""
        tokens, labels, patches = (count / self.placement.context_parallel for count in sizes)
        patches = patches * self._patches
        after_tower = sizes.media_tokens * self._patches * self._pixel_bytes + patches * self._tower.kept
        after_decoder = after_tower + tokens * self._decoder.kept + sizes.tokens * 3 * self._width * self._stream_bytes
        peaks = after_decoder + np.maximum(tokens * self._decoder.working, self._loss(labels))
        return np.maximum(peaks, after_tower + patches * self._tower.working)

    def _loss(self, labels: Floats) -> Floats:
        """Autograd has three float32 copies of the logits. A chunk has two, and sums the layer's gradient apart."""
        chunk = chunk_size(self._vocabulary, torch.device(self.placement.device))
        gradient = 4 * self._vocabulary * self._width * self._head_trains
        in_chunks = 8 * self._vocabulary * chunk + 2 * gradient
        return np.where(labels > chunk, in_chunks, np.maximum(12 * self._vocabulary * labels, 2 * gradient))  # type: ignore[no-any-return]

    def _bytes_of(self, weight: torch.Tensor) -> int:
        return self._weight_bytes or weight.itemsize

    def _state(self, model: nn.Module, layers: list[nn.Module]) -> float:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        weights, gradients = (
            sum(one.numel() * self._bytes_of(one) for one in own) for own in (model.parameters(), trained)
        )
        state = weights + 3 * gradients  # AdamW has two moments
        if self.placement.strategy == "fsdp":
            # What lies outside the layers stays gathered. So do one layer, with its gradients, and the next.
            in_layers = [_count(layer.parameters()) for layer in _layers_in([model])]
            outside, largest = _count(model.parameters()) - sum(in_layers), max(in_layers, default=0)
            of_gradients = (self._compute_bytes + 4) * largest * gradients / weights
            return state / self.placement.processes + self._compute_bytes * (outside + 2 * largest) + of_gradients
        if self._compute_bytes < self._stream_bytes:  # autocast's copies, which autograd or its own cache keeps
            copied = trained if self._recomputes else [weight for layer in layers for weight in layer.parameters()]
            state += self._compute_bytes * _count({*copied, *model.get_output_embeddings().parameters()})  # type: ignore[operator]
        return state + gradients * (self.placement.strategy == "ddp")  # DDP's buckets

    def _stack(self, layers: list[nn.Module], *, is_trained: bool, config: Any = None) -> _Stack:
        each = [self._layer(layer, config) for layer in layers]
        if not each:
            return _Stack(0, 0)
        working = max(one.working for one in each)
        if not is_trained:
            return _Stack(0, 2 * working)
        if self._recomputes:  # only each layer's input is kept
            inputs = sum(map(_width_of, layers)) * self._stream_bytes
            return _Stack(inputs, max(one.kept for one in each))
        return _Stack(sum(one.kept for one in each), working)

    def _layer(self, layer: nn.Module, config: Any) -> _Stack:
        """A layer has attention and an MLP. Each normalises its input, widens it, and projects it back."""
        width, linears, compute = _width_of(layer), _linears_in(layer), self._compute_bytes
        inner = max(one.in_features for one in linears)
        widened = sum(one.out_features for one in linears) - 2 * width  # queries, keys, values and the MLP's
        attended = sum(one.in_features for one in linears) - inner - (len(linears) - 2) * width
        is_gated = sum(one.out_features for one in linears if one.out_features >= inner) >= 2 * inner
        values: float = widened + attended + inner * is_gated
        if any("Expert" in type(part).__name__ for part in layer.modules()):
            chosen = size_in(config, "num_experts_per_tok")
            values += chosen * (4 * size_in(config, "moe_intermediate_size", "intermediate_size") + 2 * width)
        kept = compute * values
        if _trains(layer):  # a linear layer keeps its input. Layers share one, unless each casts it for itself
            trained = max(self._bytes_of(weight) for weight in layer.parameters() if weight.requires_grad)
            is_cast = compute < self._stream_bytes or (trained > compute and self.placement.strategy != "fsdp")
            copy_bytes = compute if self.placement.precision.endswith("mixed") else max(trained, compute)
            kept += copy_bytes * (inner + width * (len(linears) - 2 if is_cast else 2))
        for name, norm in _norms_in(layer).items():
            size = attended * 2 / 3 if "." in name else width  # one within attention is of the queries or the keys
            kept += size * (4 + self._stream_bytes * (_trains(norm) and not isinstance(norm, nn.LayerNorm)))
        return _Stack(kept, compute * inner * (1 + is_gated) / 2 + 2 * width * self._stream_bytes)


def _layers_in(modules: Iterable[nn.Module]) -> list[nn.Module]:
    lists = (part for module in modules for part in module.modules() if isinstance(part, nn.ModuleList))
    return [layer for layers in lists for layer in layers if len(_linears_in(layer)) >= 4 and _norms_in(layer)]


def _linears_in(layer: nn.Module) -> list[nn.Linear]:
    return [part for name, part in layer.named_modules() if isinstance(part, nn.Linear) and "lora_" not in name]


def _norms_in(layer: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in layer.named_modules() if "Norm" in type(part).__name__}


def _width_of(layer: nn.Module) -> int:
    """Most of its linear layers read the hidden states."""
    return Counter(one.in_features for one in _linears_in(layer)).most_common(1)[0][0]


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _count(weights: Iterable[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
