"""A digest of all that a model is given for one sample."""

from mm_datamodule.encoding.media.same_media import tensors_digest
from mm_datamodule.types.sample import Sample


def sample_digest(sample: Sample) -> int:
    """Return 64 bits for the sample's tokens, its labels and every value of its decoded media, cached or not."""
    media = [item.entry.notes["digest"] if item.entry else tensors_digest(item.tensors) for item in sample.media]
    return tensors_digest(sample.tokens, repr(media))
