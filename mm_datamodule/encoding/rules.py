"""What a collator needs to know about a model. The defaults suit a plain causal language model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from mm_datamodule.encoding.fields import sample_from_fields
from mm_datamodule.encoding.media.pixels import joined
from mm_datamodule.errors import DataError
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_FLOAT_MEDIA = ("pixel_values", "pixel_values_videos", "input_features")
# Fields that models take padded, by name and number of axes: the axes that may be padded, and the value.
_PADDED: dict[tuple[str, int], tuple[tuple[int, ...], int]] = {
    ("pixel_values", 5): ((1,), 0),  # tiles
    ("pixel_attention_mask", 4): ((1,), 0),
    ("input_features", 3): ((1, 2), 0),  # masked frames of sound, before or after their features
    ("feature_attention_mask", 2): ((1,), 0),
    ("input_features_mask", 2): ((1,), 0),
    ("padding_mask", 2): ((1,), 0),
    ("image_position_ids", 3): ((1,), -1),
    ("video_position_ids", 3): ((1,), -1),
}
# Fields that may be padded only if the batch has the field that tells the model where the padding is.
_PADDED_GIVEN = {
    ("pixel_values", 4): ((2, 3), "image_sizes"),
    ("pixel_values", 3): ((1,), "image_position_ids"),
    ("pixel_values_videos", 3): ((1,), "video_position_ids"),
    ("input_values", 2): ((1,), "padding_mask"),
    ("input_values", 3): ((2,), "padding_mask"),
}


class BatchRules:
    """How samples become a batch. A model family overrides what differs for it. Instances are pickled into workers."""

    pad_token_id: int = 0
    always_positions: bool = False  # whether padded batches and prompts hold position_ids too
    separator: int = 0  # how many unlabelled pad tokens, at position 0, go between the samples of a pack
    carries_state: bool = False  # some layers do so along the tokens, until `use_packed_attention` resets them
    uses_mrope: bool = False  # a pack with images or videos then needs positions of shape [4, 1, T]
    has_router_loss: bool = False  # batches then say which tokens it should count
    block_field: str = "token_type_ids"  # marks the image tokens that may see each other in both directions

    def adopt(self, fields: Mapping[str, Any]) -> Sample:
        """Turn one already encoded sample, such as a processor's output, into a `Sample`."""
        return sample_from_fields(fields)

    def to_fields(self, sample: Sample) -> dict[str, Any]:
        """Return a sample as a user's collator expects it: tokens with no batch axis, and media ready for the model."""
        mask = torch.ones(len(sample), dtype=torch.long)
        return sample.extras | self.finish({**sample.tokens, "attention_mask": mask, **self.join_media([sample])})

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return a micro-batch's media arguments: each item's tensors, joined on the first axis in token order."""
        return join_tensors([item.tensors for sample in samples for item in sample.media])

    def tower_call(self, kind: MediaKind) -> MediaKind:
        """Return the kind whose tower call encodes `kind`. Some models encode a video's frames as images."""
        return kind

    def adapt_pack(self, batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
        """Make any last changes to a packed batch, which holds `samples` in order."""
        return batch

    def finish(self, batch: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Convert media from the compact form in which they leave the workers to what the model takes."""
        if dtype is None:
            return batch
        floats = [name for name in _FLOAT_MEDIA if torch.is_tensor(batch.get(name)) and batch[name].is_floating_point()]
        return batch | {name: batch[name].to(dtype) for name in floats}


def join_tensors(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the items' fields on the first axis, with padding where models take that."""
    names = dict.fromkeys(name for item in items for name in item)
    return {name: _join(name, [item[name] for item in items if name in item], names) for name in names}


def pad_to(values: torch.Tensor, sizes: Mapping[int, int], fill: int) -> torch.Tensor:
    """Pad the end of each axis in `sizes`, to that size."""
    shortfalls = [sizes.get(axis, size) - size for axis, size in enumerate(values.shape)]
    edges = [edge for short in reversed(shortfalls) for edge in (0, short)]
    return torch.nn.functional.pad(values, edges, value=fill) if any(shortfalls) else values


def _join(name: str, values: list[Any], names: Collection[str]) -> Any:
    if not isinstance(values[0], torch.Tensor):
        return [entry for value in values for entry in (value if isinstance(value, list | tuple) else [value])]
    key = name, values[0].ndim
    axes, fill = _PADDED.get(key, ((), 0))
    if key in _PADDED_GIVEN and _PADDED_GIVEN[key][1] in names:
        axes = _PADDED_GIVEN[key][0]
    if axes and all(value.ndim == key[1] for value in values):
        widest = {axis: max(value.shape[axis] for value in values) for axis in axes}
        values = [pad_to(value, widest, fill) for value in values]
    if len(shapes := {tuple(value.shape[1:]) for value in values}) > 1:
        raise DataError(f"{name} cannot be joined: its items have the shapes {sorted(shapes)}. Give them one size.")
    return joined(values)
