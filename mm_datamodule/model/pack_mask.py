"""A pack's attention mask, kept as one small mask for each segment in place of T×T entries."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.kernels import as_additive
from mm_datamodule.model.pack import Pack, Segment, from_host, key_paths
from mm_datamodule.model.spans import Call, Span, plan_calls, within_call_size


class PackMask:
    """Which keys each token of a pack sees on its own path, in one kind of layer.

    `arguments` are those that transformers passes to a mask function. They describe a single sample, because the pack
    is hidden from transformers. Where they allow sdpa to skip the mask, the rule is causal apart from `local_size`.
    This object goes to the attention layers in the mask's place. A model that computes with it gets the dense mask.
    """

    ndim = 4

    def __init__(self, pack: Pack, arguments: dict[str, Any], *, additive: bool) -> None:
        self.pack, self._arguments = pack, arguments
        self.dtype = arguments["dtype"] if additive else torch.bool
        self.device = pack.positions.device
        size = arguments.get("local_size")
        self.chunk = size if size == getattr(arguments["config"], "attention_chunk_size", None) else None
        self.window = None if self.chunk else size
        self.has_own_rule = not arguments.get("allow_is_causal_skip")
        self._additive: dict[torch.dtype, list[Tensor | None]] = {}

    @property
    def shape(self) -> torch.Size:
        rows, width = self.pack.positions.shape
        return torch.Size((rows, 1, width, width))

    @property
    def segments(self) -> list[Segment]:
        return self.pack.segments

    @cached_property
    def is_causal(self) -> bool:
        """Whether each token sees all of its path up to itself, and no more."""
        return not (self.has_own_rule or self.window or self.chunk or any(one.blocks for one in self.segments))

    @cached_property
    def calls(self) -> list[Call]:
        return plan_calls(self.segments, self.window, self.chunk, self.device)

    @cached_property
    def paths(self) -> list[tuple[slice, Call]]:
        """The segments in a few parts, each with the causal call that attends to their whole paths."""
        slots, paths = self.pack.positions.numel(), key_paths(self.segments)
        spans = [Span(path[segment.shared :], path) for segment, path in zip(self.segments, paths, strict=True)]
        return [(part, Call.of(spans[part], (-1, 0), slots, self.device)) for part in within_call_size(spans, slots)]

    def masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        """Return each segment's additive mask, or None where causal attention needs none. The layers share them."""
        if dtype not in self._additive:
            masks = map(self._segment_mask, self.segments)
            self._additive[dtype] = [None if mask is None else as_additive(mask, dtype) for mask in masks]
        return self._additive[dtype]

    @cached_property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def dense(self) -> Tensor:
        rows, width = self.pack.positions.shape
        seen = torch.zeros((rows * width, width), dtype=torch.bool, device=self.device)
        for segment, path in zip(self.segments, key_paths(self.segments), strict=True):
            mask = self._segment_mask(segment)
            mask = causal_mask(segment, self.device) if mask is None else mask
            seen[segment.start : segment.start + segment.length, from_host(path % width, self.device)] = mask
        seen = seen.view(self.shape)
        return seen if self.dtype == torch.bool else as_additive(seen, self.dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.dense[index]

    def __getattr__(self, name: str) -> Any:
        # Wrappers such as FSDP look for `to` to find what they should move.
        if name.startswith("_") or name == "to" or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_made_dense(args), **{name: _made_dense(value) for name, value in (kwargs or {}).items()})

    def _segment_mask(self, segment: Segment) -> Tensor | None:
        if self.has_own_rule:
            return self._apply_own_rule(segment)
        return _plain_mask(segment, self.window, self.chunk, self.device)

    def _apply_own_rule(self, segment: Segment) -> Tensor:
        """Evaluate a rule that the model added. It may mean places in the row or positions, so the two must agree."""
        if self.pack.is_tree:
            raise ConfigError(
                "This model adds a rule of its own to the attention mask, under which shared tokens might depend on "
                "what follows them. Turn share_prefixes off."
            )
        row, offset = divmod(segment.start, self.pack.positions.shape[1])
        rule, positions = self._arguments["mask_function"], self.pack.positions
        span = {"q_length": segment.length, "kv_length": segment.length, "q_offset": offset, "kv_offset": offset}
        arguments = self._arguments | span | {"batch_size": 1, "attention_mask": None}
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        by_place, by_position = (
            AttentionMaskInterface()["sdpa"](**arguments | {"mask_function": function})[0, 0]
            for function in (
                lambda b, head, q, k: rule(b + row, head, q, k),
                lambda b, head, q, k: rule(b + row, head, positions[b + row, q], positions[b + row, k]),
            )
        )
        # Without vmap the rule is transformers' own, whose blocks of image tokens are looked up by place.
        if (arguments.get("use_vmap") or self.chunk) and not torch.equal(by_place, by_position):
            raise ConfigError(
                "This model adds a rule of its own to the attention mask, and what that rule means for the later "
                'samples of a pack is ambiguous. Pad instead, with batching="bucket" or PaddingCollator.'
            )
        return by_place  # type: ignore[no-any-return]


def _plain_mask(segment: Segment, window: int | None, chunk: int | None, device: torch.device) -> Tensor | None:
    """Return which of its keys each of a segment's queries sees, or None if causal attention without a mask will do.

    A short branch of a long trunk gets a mask, since the causal kernel would need a query for each of its keys.
    """
    _, length, shared, blocks = segment
    if not blocks and shared < length and shared + length <= (window or chunk or shared + length):
        return None
    seen = causal_mask(segment, device)
    for start, end in blocks:
        seen[start:end, shared + start : shared + end] = True
    if window:
        seen.triu_(shared - window + 1)
    if chunk:
        chunks = torch.arange(shared + length, device=device) // chunk
        seen &= chunks == chunks[shared:, None]
    return seen


def causal_mask(segment: Segment, device: torch.device) -> Tensor:
    shape = (segment.length, segment.shared + segment.length)
    return torch.ones(shape, dtype=torch.bool, device=device).tril_(segment.shared)


def _made_dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_made_dense, value))
    return value.dense if isinstance(value, PackMask) else value
