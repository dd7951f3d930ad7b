"""A digest of a media item's content, which is the same wherever that content is stored."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64

from mm_datamodule.media.access import open_media
from mm_datamodule.media.image import load_image
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem

_BLOCK = 2**16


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
