"""Arrays as short text, for the data's state. Any checkpoint format can hold text, JSON too."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TRIED = 1 << 16  # bytes


def array_as_text(array: NDArray[Any]) -> str:
    """Write a flat array of little-endian numbers. Random bits are not compressed, which would only take time."""
    content = np.ascontiguousarray(array).view(np.uint8)
    probe = content[:: len(content) // _TRIED + 1].tobytes()
    level = 1 if len(zlib.compress(probe, 1)) < 0.9 * len(probe) or len(probe) < 256 else 0
    return base64.b64encode(zlib.compress(content.data, level)).decode()


def array_from_text(text: str, dtype: str = "u1") -> NDArray[Any]:
    """The array is read-only."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
