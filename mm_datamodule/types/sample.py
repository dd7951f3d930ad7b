"""An encoded row: what every collator takes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.layout import Layout, cut_lengths

IGNORED = -100  # the label that the loss skips


class FeatureEntry(NamedTuple):
    """A media item's place in the cache of features."""

    path: Path
    notes: dict[str, Any]  # what a sample needs of the item, beside its features
    features: tuple[Tensor, ...] = ()  # none if they are yet to be computed and kept


@dataclass(frozen=True, slots=True)
class EncodedMedia:
    """One media item of a sample."""

    kind: MediaKind
    start: int  # the tokens that it takes, with those that wrap it; the whole sample where that is unknown
    end: int
    tensors: dict[str, Any]  # its share of the model's arguments, such as pixel_values and image_grid_thw
    entry: FeatureEntry | None = None

    @property
    def features(self) -> tuple[Tensor, ...]:
        """The tower's output, if it was cached. `tensors` then has only the item's grid."""
        return self.entry.features if self.entry else ()


@dataclass(frozen=True, slots=True)
class Sample:
    """One sample, with no batch axis and no padding."""

    # Everything with an entry per token, on the last axis: input_ids, labels (not in a prompt), token types, and
    # position_ids of shape [3, length] under M-RoPE.
    tokens: dict[str, Tensor]
    media: tuple[EncodedMedia, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # a user's own per-sample fields
    # In a pack: how many leading tokens equal those of the sample before it, and are not computed again.
    shared: int = 0
    # Loss weights, as (start, end, weight) in tokens. A later span wins over an earlier one, and elsewhere it is 1.
    weights: tuple[tuple[int, int, float], ...] = ()

    def __len__(self) -> int:
        return self.tokens["input_ids"].shape[-1]

    @property
    def label_tokens(self) -> int:
        """The tokens that carry loss. Nothing predicts the first one."""
        return int((self.tokens["labels"][1:] != IGNORED).sum()) if "labels" in self.tokens else 0

    @property
    def media_tokens(self) -> int:
        return min(len(self), sum(item.end - item.start for item in self.media))

    def label_weights(self, factor: float = 1.0) -> tuple[tuple[int, float], ...] | None:
        """Return the labels' weights times `factor`, as runs of (labels, weight), or None if all of them are 1."""
        if "labels" not in self.tokens or (factor == 1 and not self.weights):
            return None
        weights = torch.ones(len(self), dtype=torch.float64)
        for start, end, weight in self.weights:
            weights[start:end] = weight
        values, counts = (factor * weights[1:][self.tokens["labels"][1:] != IGNORED]).unique_consecutive(
            return_counts=True
        )
        return None if (values == 1).all() else tuple(zip(counts.tolist(), values.tolist(), strict=True))

    def layout(self) -> Layout:
        labelled = torch.zeros(len(self) + 1, dtype=torch.bool)
        if "labels" in self.tokens:
            labelled[1:-1] = self.tokens["labels"][1:] != IGNORED
        edges = (labelled.diff().nonzero()[:, 0] + 1).tolist()
        label_spans = tuple(zip(edges[::2], edges[1::2], strict=True))
        media_spans = tuple((item.start, item.end, item.kind) for item in self.media)
        highest_id = int(self.tokens["input_ids"].max()) if len(self) else 0
        return Layout(len(self), label_spans, media_spans, highest_id=highest_id)

    def cut(self, max_length: int) -> Self:
        """At most `max_length` tokens, and whole media items only. What is left may be empty."""
        if len(self) <= max_length:
            return self
        starts, ends = [item.start for item in self.media], [item.end for item in self.media]
        kept = int(cut_lengths([len(self)], [0] * len(starts), starts, ends, max_length)[0])
        tokens = {name: values[..., :kept] for name, values in self.tokens.items()}
        return replace(self, tokens=tokens, media=tuple(item for item in self.media if item.end <= kept))

    def as_prompt(self) -> Self:
        return replace(self, tokens={name: values for name, values in self.tokens.items() if name != "labels"})
