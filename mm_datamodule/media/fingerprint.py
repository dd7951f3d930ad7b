"""A digest of a media item's content, which is the same wherever that content is stored."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from mm_datamodule.media.access import open_media
from mm_datamodule.media.image import load_image
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem, MediaKind

_BLOCK = 2**16
# Rows' ids follow from these, so they must never change. Sounds may begin with silence, and scans with a white margin.
_IMAGE_START, _CLIP_START, _UNCOMPRESSED_START = 2**14, 2**18, 2**24
_UNCOMPRESSED_IMAGES = (b"BM", b"II*\0", b"MM\0*", b"P4", b"P5", b"P6")


def fingerprint(source: Any, limits: Limits, *, sampled: bool = False) -> int:
    """Return 64 bits for any source that a `MediaItem` may have.

    With `sampled`, only a file's size and its first, middle and last 64 KiB count. That tells compressed videos
    apart without reading gigabytes, but does not prove them equal.
    """
    hasher = xxh3_64()
    if isinstance(source, tuple | list):
        hasher.update(repr([fingerprint(frame, limits) for frame in source]).encode())
    elif isinstance(source, Mapping):
        array = np.asarray(source["array"])
        hasher.update(repr((source["sampling_rate"], array.dtype.str, array.shape)).encode() + array.tobytes())
    elif isinstance(source, Image.Image):
        image = load_image(MediaItem("image", source), limits)
        hasher.update(repr(image.size).encode() + image.tobytes())
    else:
        with open_media(source) as file:
            if sampled and (size := file.seek(0, os.SEEK_END)) > 3 * _BLOCK:
                for start in (0, (size - _BLOCK) // 2, size - _BLOCK):
                    file.seek(start)
                    hasher.update(str(start).encode() + file.read(_BLOCK))
            else:
                file.seek(0)
                while block := file.read(_BLOCK):
                    hasher.update(block)
    return hasher.intdigest()


def cheap_fingerprint(source: Any, kind: MediaKind, limits: Limits) -> int:
    """Return 64 bits that recognise an item from about what reading its header fetches. They do not prove it equal.

    A file stands as its size and its first bytes, and a list of frames as their number and three of them.
    """
    if isinstance(source, tuple | list):
        frames = [source[place] for place in (0, len(source) // 2, -1)] if source else []
        seen = [cheap_fingerprint(frame, "image", limits) for frame in frames]
        return xxh3_64_intdigest(repr(seen).encode(), len(source))
    if is_decoded(source):
        return fingerprint(source, limits)
    with open_media(source) as file:
        start = file.read(_IMAGE_START if kind == "image" else _CLIP_START)
        if start.startswith(_UNCOMPRESSED_IMAGES):
            start += file.read(_UNCOMPRESSED_START)
        return xxh3_64_intdigest(start, max(file.seek(0, os.SEEK_END), 0))


def is_decoded(source: Any) -> bool:
    return isinstance(source, Mapping | Image.Image)
