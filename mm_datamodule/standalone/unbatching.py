"""Splits a padded batch back into the fields of each of its samples."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.encoding.fields import (
    GRIDS,
    MEDIA_FIELDS,
    TOKEN_FIELDS,
    TokenIds,
    as_tensor,
    masks_in,
    placeholder_runs,
    token_tensors,
)
from mm_datamodule.errors import DataError
from mm_datamodule.types.conversation import MediaKind

_Runs = Sequence[Sequence[tuple[int, int]]]  # for each sample, the runs of one kind's placeholders


def is_batch(fields: Mapping[str, Any]) -> bool:
    """Return whether `input_ids` has a batch axis."""
    ids = fields.get("input_ids")
    return ids is not None and len(ids) > 0 and (isinstance(ids[0], list | tuple) or getattr(ids[0], "ndim", 0) > 0)


def take_apart(
    batch: Mapping[str, Any], token_ids: TokenIds, token_fields: Collection[str], sample_fields: Collection[str]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return each sample's fields, without padding, and the fields that belong to no one sample."""
    rest = {name: value for name, value in batch.items() if value is not None}
    size = len(rest["input_ids"])
    per_token = (*TOKEN_FIELDS, *masks_in(rest), *token_fields)
    if getattr(rest.get("position_ids"), "ndim", 0) == 3:
        rest["position_ids"] = _samples_first(as_tensor("position_ids", rest["position_ids"]), rest)
    elif "position_ids" in rest and len(rest["position_ids"]) == 1:  # one row may stand for all
        rest["position_ids"] = [rest["position_ids"][0]] * size

    columns = {name: rest.pop(name) for name in (*per_token, "attention_mask", *sample_fields) if name in rest}
    for name, column in columns.items():
        if not hasattr(column, "__len__") or len(column) != size:
            raise DataError(f"{name} must have an entry for each of the batch's {size} samples.")
    samples = [{name: column[row] for name, column in columns.items()} for row in range(size)]
    for sample in samples:
        sample |= token_tensors(sample, per_token)
        sample.pop("attention_mask", None)

    for kind, names in MEDIA_FIELDS.items():
        tensors = {name: as_tensor(name, rest.pop(name)) for name in names if name in rest}
        if tensors and all(tensor.numel() for tensor in tensors.values()):
            runs = [placeholder_runs(kind, sample, token_ids) for sample in samples]
            for sample, share in zip(samples, _share_out(kind, tensors, runs), strict=True):
                sample |= share
    # Copies, so that a sample that waits does not keep its whole batch in memory.
    return [{name: _own(value) for name, value in sample.items()} for sample in samples], rest


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _samples_first(positions: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """M-RoPE positions come as [rows, samples, L] from transformers, and as [samples, rows, L] from default_collate."""
    size = len(batch["input_ids"])
    layouts = [layout for layout in (positions.transpose(0, 1), positions) if len(layout) == size]
    layouts = [layout for layout in layouts if layout.shape[1] in (3, 4)] or [positions]
    if len(layouts) == 1:
        return layouts[0]
    # The shape fits both. A sample ends in text, where the three rows agree.
    mask = as_tensor("attention_mask", batch.get("attention_mask", torch.ones_like(positions[0])))
    last = mask.long().cumsum(-1).argmax(-1)
    return min(layouts, key=lambda layout: int(layout[torch.arange(size), -3:, last].diff().count_nonzero()))


def _share_out(kind: MediaKind, tensors: dict[str, Tensor], runs: _Runs) -> list[dict[str, Tensor]]:
    """Split one kind's tensors among the samples, by what their placeholder tokens show."""
    pixels = tensors.get("pixel_values")
    if pixels is not None and pixels.ndim == 5 and len(pixels) == len(runs) and "image_sizes" not in tensors:
        return [_real_tiles(tensors, row) for row in range(len(runs))]
    if len(runs) == 1:
        return [tensors]
    for patches, grid in GRIDS.items():
        if patches in tensors and grid in tensors:
            return _share_by_grid(kind, tensors, runs, patches)

    listed = tensors.pop("batch_num_images", None)
    items = len(next(iter(tensors.values())))
    if listed is not None and len(listed) == len(runs):
        counts = listed.tolist()
    elif listed is not None and len(listed) == sum(map(bool, runs)):  # it leaves out the samples with no image
        remaining = iter(listed.tolist())
        counts = [next(remaining) if own else 0 for own in runs]
    elif sum(map(len, runs)) == items:
        counts = [len(own) for own in runs]
    elif kind == "audio" or "image_sizes" in tensors:  # items differ in length, so token counts say nothing
        raise _unknown_owners(kind)
    else:
        counts = _in_proportion(kind, [1] * items, _placeholder_counts(runs))
    shares = _split(tensors, counts)
    if listed is None:
        return shares
    return [share and share | {"batch_num_images": listed.new_tensor([len(share["image_sizes"])])} for share in shares]


def _real_tiles(tensors: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    """Return one row of Idefics3's [samples, tiles, C, H, W], without the all-zero tiles that pad it."""
    real = tensors["pixel_values"][row].flatten(1).any(1)
    return {name: values[row, real][None] for name, values in tensors.items()} if real.any() else {}


def _share_by_grid(kind: MediaKind, tensors: dict[str, Tensor], runs: _Runs, name: str) -> list[dict[str, Tensor]]:
    patches, grid = tensors.pop(name), GRIDS[name]
    tensors = {other: values.reshape((-1, 3) if other == grid else -1) for other, values in tensors.items()}
    sizes = tensors[grid].prod(-1).tolist()
    is_stacked = patches.ndim > 2 and len(patches) == len(runs)  # by default_collate, so all samples have as many
    patches = patches.flatten(0, -2)
    if sum(sizes) != len(patches):
        raise DataError(f"{grid} counts {sum(sizes)} patches, but {name} has {len(patches)}.")
    weights = [1] * len(runs) if is_stacked and not any(runs) else _placeholder_counts(runs)
    shares = _split(tensors, _in_proportion(kind, sizes, weights))
    parts = patches.split([int(share[grid].prod(-1).sum()) if share else 0 for share in shares])
    return [share and share | {name: part} for share, part in zip(shares, parts, strict=True)]


def _placeholder_counts(runs: _Runs) -> list[int]:
    return [sum(end - start for start, end in own) for own in runs]


def _in_proportion(kind: MediaKind, sizes: list[int], weights: list[int]) -> list[int]:
    """Return how many items each sample takes, in order, so that it has equal shares of the sizes and the weights.

    For images of 4, 4 and 8 patches, and samples with 2, 0 and 2 placeholders, that is 2, 0 and 1.
    """
    total_size, total_weight = sum(sizes), sum(weights)
    items_before = {size * total_weight: count for count, size in enumerate(accumulate(sizes, initial=0))}
    edges = [weight * total_size for weight in accumulate(weights, initial=0)]
    if not total_weight or not all(edge in items_before for edge in edges):
        raise _unknown_owners(kind)
    return [items_before[end] - items_before[start] for start, end in pairwise(edges)]


def _split(tensors: dict[str, Tensor], counts: list[int]) -> list[dict[str, Tensor]]:
    for name, values in tensors.items():
        if len(values) != sum(counts):
            raise DataError(f"{name} has {len(values)} entries, but the batch has {sum(counts)} such items.")
    parts = {name: values.split(counts) for name, values in tensors.items()}
    return [{name: parts[name][row] for name in parts} if count else {} for row, count in enumerate(counts)]


def _unknown_owners(kind: MediaKind) -> DataError:
    return DataError(
        f"This batch's placeholder tokens do not show which sample each {kind} belongs to. Pass model=<its name or "
        f'path> or media_token_ids={{"{kind}": <the id>}}, or wrap a loader that yields samples or lists of them.'
    )
