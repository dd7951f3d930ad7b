"""Telling whether two media items are the same to the model, and decoding such items only once.

Equal tokens prove nothing, since any two images of one size have the same placeholders. Two items are the same if they
have the same content, wherever it is stored, and the same clip, frames and budget.
"""

from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.items import MediaEncoder, PlannedItem
from mm_datamodule.encoding.media.modality import MediaView
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.media.fingerprint import fingerprint
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from mm_datamodule.types.layout import Content
from mm_datamodule.types.sample import Sample

# Where it matters that an image is not its sample's only one, the count of its tokens says so.
_view_values = attrgetter(*(field.name for field in fields(MediaView) if field.name != "alone"))
_clip_values = attrgetter(*(field.name for field in fields(MediaItem) if field.name != "source"))


class MediaMemory:
    """What is known of the items met so far. Files may change, so it serves one batch of rows and no longer."""

    def __init__(self) -> None:
        self._fingerprints: dict[tuple[str, bool], int] = {}
        self._loaded: dict[tuple[int, object], PlannedItem] = {}

    def identity(self, media: MediaEncoder, item: PlannedItem, options: EncodeOptions) -> int:
        """Return 64 bits that are equal for items that the model sees alike."""
        seen = _view_values(item.view), _clip_values(item.source), media.length(item)
        content = self._fingerprint(item.source.source, options.limits, sampled=item.kind == "video")
        augmented_in = "" if item.kind == "audio" else options.augmented_in
        return xxh3_64_intdigest((repr(seen) + augmented_in).encode(), content)

    def load(
        self, media: MediaEncoder, item: PlannedItem, options: EncodeOptions, augment: Augmentation | None
    ) -> PlannedItem:
        """Load an item, or give it the tensors of an earlier one that is the same."""
        key, limits = (
            (self.identity(media, item, options), augment and (id(augment.augment), augment.seed)),
            options.limits,
        )
        earlier = self._loaded.get(key)
        if earlier is None or (item.kind == "video" and not self._wholly_equal(item, earlier, limits)):
            earlier = self._loaded[key] = media.load(item, limits, augment)
        return replace(item, view=earlier.view if item.kind == "video" else item.view, tensors=earlier.tensors)

    def _wholly_equal(self, item: PlannedItem, other: PlannedItem, limits: Limits) -> bool:
        mine, theirs = item.source.source, other.source.source
        if isinstance(mine, str) and mine == theirs:
            return True
        return self._fingerprint(mine, limits, sampled=False) == self._fingerprint(theirs, limits, sampled=False)

    def _fingerprint(self, source: Any, limits: Limits, *, sampled: bool) -> int:
        if not isinstance(source, str):
            return fingerprint(source, limits, sampled=sampled)
        if (source, sampled) not in self._fingerprints:
            self._fingerprints[source, sampled] = fingerprint(source, limits, sampled=sampled)
        return self._fingerprints[source, sampled]


def content_of(sample: Sample) -> Content:
    """Return the content of a sample that came encoded. Its other fields for each token count as part of the token."""
    others = {name: values for name, values in sample.tokens.items() if name not in ("input_ids", "labels")}
    salts = np.zeros(len(sample), np.uint64)
    for name, values in others.items():
        for number, row in enumerate(values.reshape(-1, len(sample)).double().numpy()):
            bits = np.ascontiguousarray(row).view(np.uint64)
            salts += (bits ^ bits >> np.uint64(32)) * np.uint64(xxh3_64_intdigest(name.encode(), number) | 1)
    identities = []
    for item in sample.media:
        hasher = xxh3_64(item.kind.encode())
        for name, values in sorted(item.tensors.items()):
            hasher.update(repr((name, values.dtype, values.shape)).encode())
            hasher.update(values.detach().flatten().contiguous().view(torch.uint8).numpy())
        identities.append(hasher.intdigest())
    return Content(sample.tokens["input_ids"].numpy(), tuple(identities), salts if others else None)
