"""Short fingerprints, for cache keys and for noticing that data has changed."""

import hashlib

import numpy as np


def digest(*parts: str | np.ndarray, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of the parts, joined end to end.

    Checkpoints store these, so the result for given parts must never change.
    """
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return hasher.hexdigest()[:length]
