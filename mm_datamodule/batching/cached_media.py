"""Batches in which some media come as features from the cache, and only the others as pixels or sound."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from mm_datamodule.batching.device import to_device
from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.fields import MEDIA_FIELDS
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import FeatureEntry, Sample

_ON_THE_WAY = "cached_features"  # the batch's key for them, until the loader has finished the other media


class Item(NamedTuple):
    rows: int  # of the cached features if it is cached, and otherwise of the tower's output: one for each placeholder
    is_cached: bool
    to_keep: FeatureEntry | None = None


class CallItems(NamedTuple):
    """The items of one tower call, in the order of their tokens."""

    items: list[Item]
    cached: list[Tensor]  # the cached items' features end to end, and then any of DeepStack's


class _NoPixels(ConfigError, AttributeError):
    """Also an AttributeError, so that code which moves a batch can ask what `CachedMedia` supports."""


class CachedMedia:
    """Stands where the batch had its pixels, so that any other model raises, and does not go without its media."""

    def __init__(self, call: CallItems, new: Tensor | None, compute: Callable[..., Any]) -> None:
        self.call, self.new, self.compute = call, new, compute

    def to(self, device: Any, *_: Any, **__: Any) -> "CachedMedia":
        if not isinstance(device, torch.device | str | int):
            self.__getattr__("to")
        moved = to_device({"call": self.call, "new": self.new}, torch.device(device))
        return CachedMedia(moved["call"], moved["new"], self.compute)

    def __getattr__(self, name: object) -> NoReturn:
        raise _NoPixels(
            "This batch holds a frozen tower's cached features in place of its media, and only the model that the "
            "cache was made for can take it. To read or change the media, or to give them to another model, set "
            "feature_cache=False, or do not call use_feature_cache."
        )

    __getitem__ = __getattr__


def join_new_media(samples: Sequence[Sample], family: Family, calls: Mapping[MediaKind, int]) -> dict[str, Any]:
    """Return `join_media` of the items that are not cached, and what the model needs to put the others among them.

    `calls` has the placeholder token of each tower call that the cache stands in for.
    """
    items: dict[MediaKind, list[Item]] = {}
    cached: dict[MediaKind, list[tuple[Tensor, ...]]] = {}
    for sample in samples:
        counted: dict[MediaKind, int] = {}  # up to which token. A video's own sound lies among the video's tokens.
        for item in sample.media:
            if (call := family.tower_call(item.kind)) not in calls:
                continue
            ids = sample.tokens["input_ids"][counted.get(call, 0) : item.end]
            counted[call] = item.end
            if item.features:
                cached.setdefault(call, []).append(item.features)
                items.setdefault(call, []).append(Item(len(item.features[0]), True))
            else:
                items.setdefault(call, []).append(Item(int((ids == calls[call]).sum()), False, item.entry))
    new = [
        replace(sample, media=tuple(family.for_tower_call(item) for item in sample.media if not item.features))
        for sample in samples
    ]
    joined = {call: list(map(torch.cat, zip(*cached.get(call, ()), strict=True))) for call in items}
    return family.join_media(new) | {_ON_THE_WAY: {call: CallItems(items[call], joined[call]) for call in items}}


def with_cached_media(batch: dict[str, Any], compute: Callable[..., Any]) -> dict[str, Any]:
    """Put a `CachedMedia` in the place of each call's pixels or sound."""
    batch = dict(batch)
    for kind, call in batch.pop(_ON_THE_WAY, {}).items():
        name = MEDIA_FIELDS[kind][0]
        batch[name] = CachedMedia(call, batch.get(name), compute)
        if kind == "audio" and batch[name].new is None:  # Gemma 4 would skip sound that has no mask
            batch["input_features_mask"] = batch[name]
    return batch
