"""Telling whether two media items are the same to the model, and decoding such items only once.

Equal tokens prove nothing, since any two images of one size have the same placeholders. Two items are the same if they
have the same content, wherever it is stored, and the same clip, frames and budget.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.items import MediaEncoder, PlannedItem
from mm_datamodule.encoding.media.modality import MediaView
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.media.clips import requested_span
from mm_datamodule.media.fingerprint import fingerprint
from mm_datamodule.media.packets import packets_digest
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem, MediaKind
from mm_datamodule.types.layout import Content
from mm_datamodule.types.sample import Sample

# Where it matters that an image is not its sample's only one, the count of its tokens says so.
_view_values = attrgetter(*(field.name for field in fields(MediaView) if field.name != "alone"))
_clip_values = attrgetter(*(field.name for field in fields(MediaItem) if field.name != "source"))


class MediaMemory:
    """What is known of the items met so far. Files may change, so it serves one batch of rows and no longer."""

    def __init__(self) -> None:
        self._file_digest = cache(_digest)
        self._loaded: dict[Hashable, PlannedItem] = {}

    def identity(self, media: MediaEncoder, item: PlannedItem, options: EncodeOptions) -> int:
        """Return 64 bits that are equal for items that the model sees alike."""
        source, spans = item.source.source, _spans_decoded(item)
        digest = self._file_digest if isinstance(source, str) else _digest
        content = digest(source, item.kind, spans, options.limits)
        return xxh3_64_intdigest(how_seen(media, item, options).encode(), content)

    def load(
        self, media: MediaEncoder, item: PlannedItem, options: EncodeOptions, augment: Augmentation | None
    ) -> PlannedItem:
        """Load an item, or give it the tensors of an earlier one that is the same."""
        same: Hashable
        if _spans_decoded(item) and isinstance(path := item.source.source, str):
            same = path, how_seen(media, item, options)  # its identity would read the clip a second time
        else:
            same = self.identity(media, item, options)
        key = same, augment and (id(augment.augment), augment.seed)
        if key not in self._loaded:
            self._loaded[key] = media.load(item, options.limits, augment)
        earlier = self._loaded[key]
        return replace(item, view=earlier.view if item.kind == "video" else item.view, tensors=earlier.tensors)


def how_seen(media: MediaEncoder, item: PlannedItem, options: EncodeOptions) -> str:
    seen = _view_values(item.view), _clip_values(item.source), media.tokens_alone(item.kind, item.view)
    return repr(seen) + ("" if item.kind == "audio" else options.augmented_in)


def _spans_decoded(item: PlannedItem) -> tuple[tuple[float, float], ...]:
    """Return the seconds of a video or sound file that the model gets, or nothing if it gets all of the source."""
    clip = item.source
    if isinstance(clip.source, tuple | Mapping) or item.kind == "image":
        return ()
    start, end = requested_span(clip)
    if item.kind == "video":
        return tuple((start + time, start + time) for time in item.view.times)
    return () if (start, end) == (0, math.inf) and not item.in_video else ((start, end),)


def _digest(source: Any, kind: MediaKind, spans: Sequence[tuple[float, float]], limits: Limits) -> int:
    """Of a long file, the packets that are decoded count, and a sample of its bytes that has the headers."""
    packets = packets_digest(source, kind, spans, limits) if spans else None
    return fingerprint(source, limits) if packets is None else packets ^ fingerprint(source, limits, sampled=True)


def content_of(sample: Sample) -> Content:
    """Return the content of a sample that came encoded. Its other fields for each token count as part of the token."""
    others = {name: values for name, values in sample.tokens.items() if name not in ("input_ids", "labels")}
    salts = np.zeros(len(sample), np.uint64)
    for name, values in others.items():
        for number, row in enumerate(values.reshape(-1, len(sample)).double().numpy()):
            bits = np.ascontiguousarray(row).view(np.uint64)
            salts += (bits ^ bits >> np.uint64(32)) * np.uint64(xxh3_64_intdigest(name.encode(), number) | 1)
    identities = tuple(tensors_digest(item.tensors, item.kind) for item in sample.media)
    return Content(sample.tokens["input_ids"].numpy(), identities, salts if others else None)


def tensors_digest(fields: Mapping[str, Any], salt: str = "") -> int:
    hasher = xxh3_64(salt.encode())
    for name, values in sorted(fields.items()):
        if isinstance(values, torch.Tensor):
            hasher.update(repr((name, values.dtype, values.shape)).encode())
            hasher.update(values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            hasher.update(repr((name, values)).encode())
    return hasher.intdigest()
