"""A digest of all that a model is given for one sample."""

from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64

from mm_datamodule.types.sample import Sample


def sample_digest(sample: Sample) -> int:
    """Return 64 bits for the sample's tokens, its labels and every value of its decoded media."""
    hasher = xxh3_64()
    _add_fields(hasher, sample.tokens)
    for item in sample.media:
        _add_fields(hasher, item.tensors)
    return hasher.intdigest()


def _add_fields(hasher: xxh3_64, fields: Mapping[str, Any]) -> None:
    for name, values in sorted(fields.items()):
        if isinstance(values, torch.Tensor):
            hasher.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            hasher.update(values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            hasher.update(f"{name} {values!r}".encode())
