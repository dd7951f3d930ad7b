"""Batches for VILA-style models, which expand one placeholder token per media item themselves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from mm_datamodule.encoding.fields import token_tensors
from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.standalone.unbatching import is_batch
from mm_datamodule.types.sample import IGNORED

_KINDS = ("image", "video", "speech", "sound")
_SOUND_MASKS = ("sound_feature_masks", "sound_embed_masks")
_METADATA = (*_SOUND_MASKS, "frame_times")


class VilaCollator:
    """Right-pads instances, cut at the tokenizer's `model_max_length`, and lists their media flat, by kind.

    An instance has `input_ids`, `labels` and a list under each kind that it uses, or is a bundle with a list of each.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "media_tokens") or not hasattr(tokenizer, "media_token_ids"):
            raise ConfigError(
                "VilaCollator needs a tokenizer with media_tokens and media_token_ids, as VILA sets them."
            )
        self.tokenizer = tokenizer

    def __call__(self, instances: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rows = []
        for number, instance in enumerate(instances):
            place = f"Instance {number}"
            try:
                for member, fields in self._members(instance):
                    place = f"Instance {number}{member}"
                    rows.append(self._cut(fields))
            except BadSampleError as error:
                raise DataError(f"{place}: {error}") from error
        if not rows:
            raise DataError("A micro-batch needs at least one instance.")

        def flat(name: str) -> list[Any]:
            return [entry for row in rows for entry in row[name]]

        input_ids = pad_sequence([row["input_ids"] for row in rows], True, self.tokenizer.pad_token_id or 0)
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        return {
            "input_ids": input_ids,
            "labels": pad_sequence([row["labels"] for row in rows], True, IGNORED),
            "attention_mask": torch.arange(input_ids.shape[1]) < lengths[:, None],
            "media": {kind: flat(kind) for kind in self.tokenizer.media_tokens},
            "media_config": {kind: {} for kind in self._kinds} | {"image": {"block_sizes": flat("block_sizes")}},
            "media_meta": {name: flat(name) for name in _METADATA},
        }

    @property
    def _kinds(self) -> list[str]:
        return list(dict.fromkeys((*_KINDS, *self.tokenizer.media_tokens)))

    def _members(self, instance: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        if not is_batch(instance):
            yield "", instance
            return
        size = len(instance["input_ids"])
        names = ("input_ids", "labels", "block_sizes", *self._kinds, *_METADATA)
        columns = {name: instance[name] for name in names if _entries(instance, name)}
        for name, column in columns.items():
            if len(column) != size:
                raise BadSampleError(f"the bundle has {size} samples, but {name} has {len(column)} entries.")
        for member in range(size):
            yield f", sample {member} of its bundle", {name: column[member] for name, column in columns.items()}

    def _cut(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Check that a sample's placeholders match its media, and then cut both to the maximum length."""
        tokens = token_tensors(fields, ("input_ids", "labels"))
        if "labels" not in tokens:
            raise BadSampleError("it has no labels.")
        length = min(len(tokens["input_ids"]), self.tokenizer.model_max_length)
        row: dict[str, Any] = {name: values[:length] for name, values in tokens.items()}
        whole, kept = {}, {}
        for kind in self._kinds:
            is_placeholder = tokens["input_ids"] == self.tokenizer.media_token_ids.get(kind, -1)
            whole[kind], kept[kind] = int(is_placeholder.sum()), int(is_placeholder[:length].sum())
            entries = _entries(fields, kind)
            sizes = [1] * len(entries)
            if kind == "image":
                blocks = _entries(fields, "block_sizes") or [None] * len(entries)
                sizes = _tiles_per_image(blocks, len(entries))
                row["block_sizes"] = blocks[: kept[kind]]
            if len(sizes) != whole[kind]:
                raise BadSampleError(f"it has {whole[kind]} {kind} placeholders but {len(sizes)} {kind} items.")
            row[kind] = entries[: sum(sizes[: kept[kind]])]

        for name in _SOUND_MASKS:
            masks = _entries(fields, name) if whole["sound"] else []
            if masks and len(masks) != whole["sound"]:
                raise BadSampleError(f"it has {whole['sound']} sound items but {len(masks)} {name}.")
            row[name] = masks[: kept["sound"]] or [None] * kept["sound"]
        row["frame_times"] = _kept_frame_times(_entries(fields, "frame_times"), whole, kept)
        return row


def _entries(fields: Mapping[str, Any], name: str) -> list[Any]:
    """Return a field as a new list. A tensor stands for the list of its rows."""
    return [] if fields.get(name) is None else list(fields[name])


def _tiles_per_image(blocks: list[Any], tiles: int) -> list[int]:
    """A tiled image has rows × columns tiles, and an equal share of the small-scale ones. A plain image has one."""
    sizes = [1 if block is None else int(block[0]) * int(block[1]) for block in blocks]
    tiled = sum(block is not None for block in blocks)
    small = tiles - sum(sizes)
    if small < 0 or (small % tiled if tiled else small):
        raise BadSampleError(f"its {tiles} image tiles do not divide among the block_sizes {blocks}.")
    return [size if block is None else size + small // tiled for size, block in zip(sizes, blocks, strict=True)]


def _kept_frame_times(times: list[Any], whole: dict[str, int], kept: dict[str, int]) -> list[Any]:
    """Cut with their items where there is an entry for each, and otherwise kept while any item is."""
    for kinds in (("video", "image"), ("video",), ("image",)):
        if len(times) == sum(whole[kind] for kind in kinds):
            return times[: sum(kept[kind] for kind in kinds)]
    return times if kept["video"] or kept["image"] else []
