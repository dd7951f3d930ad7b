"""Builds a `Sample` from a mapping of encoded fields, such as a processor's output or a tokenised row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import IGNORED, EncodedMedia, Sample

TokenIds: TypeAlias = Mapping[MediaKind, int | Collection[int]]  # each kind's placeholder tokens

# A token where one of these is 0 gets no label. TRL's two are then removed, and the others stay for a user's own loss.
_TRL_MASKS = ("assistant_masks", "completion_mask")
_MASKED = ("loss", "label", "labels", "target", "answer", "response", "assistant", "completion", "train", "action")
# These are masks only if they are given for each token.
_WEIGHTS = ("loss_scale", "loss_weight", "loss_weights", "token_weights", "sample_weight")
MASKS = (*(f"{what}_{word}" for what in _MASKED for word in ("mask", "masks")), "assistant_tokens_mask", *_WEIGHTS)
TOKEN_FIELDS = (
    "input_ids",
    "labels",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "loss_mask",
    "image_mask",
    "video_mask",
    "audio_mask",
    *_TRL_MASKS,
)
MEDIA_FIELDS: dict[MediaKind, tuple[str, ...]] = {
    "image": (
        "pixel_values",
        "image_grid_thw",
        "pixel_attention_mask",
        "image_sizes",
        "batch_num_images",
        "image_position_ids",
        "spatial_shapes",
    ),
    "video": (
        "pixel_values_videos",
        "video_grid_thw",
        "second_per_grid_ts",
        "video_second_per_grid",
        "video_position_ids",
        "num_frames_per_video",
    ),
    "audio": ("input_features", "feature_attention_mask", "input_features_mask"),
}
GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}  # flat patches, and their grids
TOKEN_TYPES: dict[MediaKind, int] = {"image": 1, "video": 2, "audio": 3}  # as in mm_token_type_ids
_VILA_KINDS: dict[str, MediaKind] = {"image": "image", "video": "video", "speech": "audio", "sound": "audio"}


def sample_from_fields(fields: Mapping[str, Any], token_ids: TokenIds | None = None) -> Sample:
    """Read one encoded sample. Fields are lists, arrays or tensors, perhaps padded or with a batch axis of 1.

    Media are found by `mm_token_type_ids`, or else by the placeholders in `token_ids`. An item that cannot be found
    spans the whole sample, so that no cut splits it.
    """
    fields = {name: value for name, value in fields.items() if value is not None}
    masks = masks_in(fields)
    tokens = token_tensors(fields, (*TOKEN_FIELDS, *masks))
    tokens.setdefault("labels", tokens["input_ids"])
    for name in masks:
        mask = tokens.pop(name) if name in _TRL_MASKS else tokens[name]
        tokens["labels"] = tokens["labels"].masked_fill(mask == 0, IGNORED)
    if "position_ids" in tokens and (positions := _mrope_rows(tokens.pop("position_ids"))) is not None:
        tokens["position_ids"] = positions

    length = len(tokens["input_ids"])
    media: list[EncodedMedia] = []
    for kind, names in MEDIA_FIELDS.items():
        tensors = {name: as_tensor(name, fields[name]) for name in names if name in fields}
        if tensors and all(tensor.numel() for tensor in tensors.values()):
            runs = placeholder_runs(kind, tokens, token_ids or {})
            media += _media_items(kind, _with_item_axis(tensors), runs, length)
    for name, kind in _VILA_KINDS.items():  # the model expands these itself, so they stay as they are, in `extras`
        if isinstance(items := fields.get(name), list | tuple | Tensor | np.ndarray):
            media += [EncodedMedia(kind, 0, length, {}) for item in items if not isinstance(item, str)]

    known = {"attention_mask", *TOKEN_FIELDS, *masks}.union(*MEDIA_FIELDS.values())
    extras = {name: value for name, value in fields.items() if name not in known}
    return Sample(tokens, _merge_overlaps(media), extras)


def masks_in(fields: Mapping[str, Any]) -> list[str]:
    """Return the names of the fields that choose the labels of a sample or of a padded batch."""
    present = [name for name in MASKS if fields.get(name) is not None]
    return [name for name in present if name not in _WEIGHTS or _is_per_token(fields[name], fields.get("input_ids"))]


def _is_per_token(values: Any, input_ids: Any) -> bool:
    """Axes of size 1 do not count, since a sample's fields may or may not have a batch axis."""
    sizes, expected = ([size for size in _lengths(field) if size != 1] for field in (values, input_ids))
    return bool(sizes) and sizes == expected


def _lengths(values: Any) -> tuple[int, ...]:
    """Return an array's shape, or that of nested lists as their first entries show it."""
    if isinstance(values, list | tuple):
        return (len(values), *_lengths(values[0])) if values else (0,)
    return tuple(getattr(values, "shape", ()))


def token_tensors(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Tensor]:
    """Return those of the named per-token fields that the sample has, without batch axis or padding."""
    if fields.get("input_ids") is None:
        raise BadSampleError(f"an encoded sample needs input_ids, but this one has only {sorted(fields)}.")
    ids = as_tensor("input_ids", fields["input_ids"])
    if ids.ndim == 0 or ids.numel() == 0 or ids.numel() != ids.shape[-1] or ids.is_floating_point():
        raise BadSampleError(f"input_ids must be one row of integers, not {ids.dtype} of shape {list(ids.shape)}.")
    tensors = {}
    for name in (*names, "attention_mask"):
        if fields.get(name) is None:
            continue
        values = ids if name == "input_ids" else as_tensor(name, fields[name])
        rows = values.numel() // ids.numel()
        if values.shape[-1:] != ids.shape[-1:] or (rows != 1 and name != "position_ids"):
            raise BadSampleError(f"{name} has shape {list(values.shape)}, but input_ids has {ids.numel()} tokens.")
        values = values.reshape(-1) if rows == 1 else values.reshape(rows, -1)
        is_whole = name in ("input_ids", "labels") or (name == "position_ids" and not (values % 1).any())
        tensors[name] = values.long() if is_whole else values
    mask = tensors.pop("attention_mask", None)
    if mask is None or bool((mask == 1).all()):
        return tensors
    if mask.unique().tolist() != [0, 1]:
        raise BadSampleError(f"attention_mask must be 1 for tokens and 0 for padding, not {mask.unique().tolist()}.")
    return {name: values[..., mask.bool()] for name, values in tensors.items()}


def placeholder_runs(kind: MediaKind, tokens: Mapping[str, Tensor], token_ids: TokenIds) -> list[tuple[int, int]]:
    """Find the unbroken runs of one kind's placeholder tokens, from the sample's fields or else from `token_ids`."""
    if f"{kind}_mask" in tokens:
        found = tokens[f"{kind}_mask"].bool().numpy()
    elif "mm_token_type_ids" in tokens and TOKEN_TYPES[kind] in tokens["mm_token_type_ids"]:
        found = (tokens["mm_token_type_ids"] == TOKEN_TYPES[kind]).numpy()
    else:
        ids = token_ids.get(kind, ())
        found = np.isin(tokens["input_ids"].numpy(), [ids] if isinstance(ids, int) else list(ids))
    edges = np.flatnonzero(np.diff(found, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def as_tensor(name: str, value: Any) -> Tensor:
    """Convert a field to a tensor. A tensor is returned as it is."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        tensor = torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadSampleError(f"{name} is not a rectangular array of numbers: {error}") from error
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _mrope_rows(positions: Tensor) -> Tensor | None:
    """Return M-RoPE's three rows of positions, or None for plain positions, which the collator makes itself."""
    if positions.ndim == 2 and len(positions) not in (3, 4):
        raise BadSampleError(f"position_ids has {len(positions)} rows. Give one row, or 3 or 4 for M-RoPE.")
    plain = positions if positions.ndim == 1 else positions[:-3]
    if bool((plain.diff() != 1).any()):
        raise BadSampleError("position_ids do not count up by one, as if already packed. Give one sample at a time.")
    return positions[-3:] if positions.ndim == 2 else None


def _with_item_axis(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo what datasets do to a processor's output: squeeze a lone item's axis, or add a batch axis to patches."""
    tensors = {name: torch.atleast_1d(values) for name, values in tensors.items()}
    for patches, grid in GRIDS.items():
        if patches in tensors and grid in tensors:
            flat = {patches: tensors[patches].flatten(0, -2), grid: tensors[grid].reshape(-1, 3)}
            return {name: flat.get(name, values.reshape(-1)) for name, values in tensors.items()}
    if "image_position_ids" in tensors and tensors["image_position_ids"].ndim == 3:  # Gemma 4's rows of patches
        return tensors
    if "spatial_shapes" in tensors:  # the three axes are images, patches and their values
        return tensors
    for name, axes in (("pixel_values", 3), ("pixel_values_videos", 4), ("input_features", 2)):
        if name in tensors and tensors[name].ndim == axes:
            return {name: values if name == "batch_num_images" else values[None] for name, values in tensors.items()}
    return tensors


def _media_items(
    kind: MediaKind, tensors: dict[str, Tensor], runs: list[tuple[int, int]], length: int
) -> list[EncodedMedia]:
    """Make an item for each run of placeholders if the tensors can be split that way, and otherwise one for all."""
    parts: dict[str, Sequence[Tensor]] = {
        name: values.split(1) for name, values in tensors.items() if name not in GRIDS
    }
    runs_per_item = [1] * len(runs)
    for name in GRIDS.keys() & tensors.keys():
        if (grid := tensors.get(GRIDS[name])) is None:
            parts[name] = tensors[name].split(1)
            continue
        sizes = grid.prod(-1).tolist()
        if sum(sizes) != len(tensors[name]):
            raise BadSampleError(f"{GRIDS[name]} counts {sum(sizes)} patches, but {name} has {len(tensors[name])}.")
        parts[name] = tensors[name].split(sizes)
        if len(runs) == grid[:, 0].sum():  # timestamps stand between a video's frames
            runs_per_item = grid[:, 0].tolist()
    if any(len(values) != len(runs_per_item) for values in parts.values()):
        start, end = (runs[0][0], runs[-1][1]) if runs else (0, length)
        return [EncodedMedia(kind, start, end, tensors)]
    items, first = [], 0
    for number, count in enumerate(runs_per_item):
        own = {name: values[number] for name, values in parts.items()}
        items.append(EncodedMedia(kind, runs[first][0], runs[first + count - 1][1], own))
        first += count
    return items


def _merge_overlaps(media: list[EncodedMedia]) -> tuple[EncodedMedia, ...]:
    """Give interleaved items, such as a video and its sound, one span, so that a cut keeps or drops them together."""
    groups: list[list[EncodedMedia]] = []
    for item in sorted(media, key=lambda item: item.start):
        if groups and item.start < max(other.end for other in groups[-1]):
            groups[-1].append(item)
        else:
            groups.append([item])
    return tuple(
        replace(item, start=group[0].start, end=max(other.end for other in group)) for group in groups for item in group
    )
