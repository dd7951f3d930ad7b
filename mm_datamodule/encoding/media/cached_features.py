"""A worker's side of the cache of features: it reads an item's features, if they are there, in place of decoding it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.items import MediaEncoder, PlannedItem
from mm_datamodule.encoding.media.same_media import MediaMemory, how_seen, tensors_digest
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.access import open_media
from mm_datamodule.media.fingerprint import fingerprint
from mm_datamodule.storage.bounded_folder import read_and_touch
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.sample import FeatureEntry

_LARGEST_CLIP = 256 * 2**20  # bytes; hashing a larger file for each of its clips could take longer than the tower


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureLookup:
    """What the workers know of the cache."""

    folder: Path  # its name covers the preprocessing, the weights and the precision
    calls: Mapping[MediaKind, int]  # the tower calls that the cache stands in for, with each one's placeholder
    kinds: tuple[MediaKind, ...]  # the kinds that those calls encode
    only_alone: bool  # leave out the images of a sample that has several
    is_sharded: bool  # then every rank must run the tower in every micro-batch
    to_keep: Mapping[str, Mask | None]  # by dataset: the rows whose media will come again, or None for all

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # which covers a mask's bits


class FeatureMemory(MediaMemory):
    """Asks the cache once for each item of a micro-batch, so that the samples which share one all get the same."""

    def __init__(self, lookup: FeatureLookup) -> None:
        super().__init__()
        self._lookup, self._file_content = lookup, cache(_content)
        self._found: dict[str, PlannedItem] = {}
        self._keeps = False  # whether the row that is being encoded has media that will come again

    def begin_row(self, dataset: str, row: int) -> None:
        rows = self._lookup.to_keep.get(dataset)
        self._keeps = dataset in self._lookup.to_keep and (rows is None or bool(rows[np.array([row])][0]))

    def load(
        self, media: MediaEncoder, item: PlannedItem, options: EncodeOptions, augment: Augmentation | None
    ) -> PlannedItem:
        lookup, source = self._lookup, item.source.source
        is_left_out = augment or item.kind not in lookup.kinds or (lookup.only_alone and not item.view.alone)
        content_of = self._file_content if isinstance(source, str) else _content
        if is_left_out or (content := content_of(source, item.kind, options.limits)) is None:
            return super().load(media, item, options, augment)
        key = digest(repr((content, item.in_video, how_seen(media, item, options))), length=32)
        if key not in self._found:
            path = lookup.folder / f"{key}.arrays"
            self._found[key] = _read(item, path) or self._decode(media, item, options.limits, path, content)
        found = self._found[key]
        view = found.view if item.kind == "video" else item.view
        return replace(item, view=view, tensors=found.tensors, entry=found.entry)

    def _decode(self, media: MediaEncoder, item: PlannedItem, limits: Limits, path: Path, content: int) -> PlannedItem:
        loaded = media.load(item, limits)
        if not self._keeps or _content(item.source.source, item.kind, limits) != content:  # it changed as it was read
            return loaded
        tensors = loaded.tensors or {}
        grids = {name: values.tolist() for name, values in tensors.items() if "grid" in name}  # for M-RoPE
        notes = {"digest": tensors_digest(tensors), "times": loaded.view.times, "grids": grids}
        return replace(loaded, entry=FeatureEntry(path, notes))


def _read(item: PlannedItem, path: Path) -> PlannedItem | None:
    if (stored := read_and_touch(path)) is None:
        return None
    arrays, notes = stored
    features = tuple(
        torch.from_numpy(values).view(getattr(torch, notes["dtypes"][at])) for at, values in arrays.items()
    )
    grids = {name: torch.tensor(values) for name, values in notes["grids"].items()}
    view = replace(item.view, times=tuple(notes["times"]))
    return replace(item, view=view, tensors=grids, entry=FeatureEntry(path, notes, features))


def _content(source: object, kind: MediaKind, limits: Limits) -> int | None:
    """Hash all of an item's bytes. Return None if it is too large or unreadable, which is for decoding to judge."""
    try:
        if kind != "image" and isinstance(source, str):
            with open_media(source) as file:
                if file.seek(0, os.SEEK_END) > _LARGEST_CLIP:
                    return None
        return fingerprint(source, limits)
    except BadSampleError:
        return None
