"""Packs from any loader, with no index and no Trainer."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from mm_datamodule.batching.buffer import PackBuffer, unshared
from mm_datamodule.batching.collators import (
    Model,
    PackingCollator,
    field_names,
    lacks_mrope_positions,
    require_positive,
)
from mm_datamodule.encoding.fields import GRIDS
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.standalone.fillers import FillerSamples
from mm_datamodule.standalone.overlong import LengthLimit
from mm_datamodule.standalone.sharding import own_items
from mm_datamodule.standalone.unbatching import is_batch, take_apart
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.overlong import Overlong
from mm_datamodule.types.sample import IGNORED, Sample

_BATCH_FIELDS = "mm_datamodule.batch_fields"  # in a sample's extras: what its batch held for no one sample


class PackingDataLoader:
    """Wraps an iterable of samples, lists of samples or padded batches, and yields packs of shape `[1, T]`.

    It has no `len()`, since the number of packs is known only at the end. Under torch.distributed, every rank must
    iterate. A `loader` that gives all ranks the same items is sharded, and a rank that runs out yields fillers.

    Args:
        max_length: The longest sample. A pack holds up to `micro_batch_size × max_length` tokens.
        buffer_size: How many samples to choose each pack from.
        drop_last: Drop the last pack if it is not full.
        vision_layout: "TND" joins all items' patches flat. "stacked" gives `[items, patches, features]`.
        consumed_samples: Where the attribute of that name counts on from. No sample is skipped.
        overlong: What happens to a sample longer than `max_length`. A cut never splits a media item. Under "auto",
            a document goes on in further samples, and a conversation ends after its last whole answer that fits. If
            that loses more than 1% of the labels, the run stops.
        model: A model's name or path, for what its family needs.
        media_token_ids: Each kind's placeholder, where neither `model` nor `mm_token_type_ids` shows it.
        token_fields: Your own fields with an entry per token.
        sample_fields: Your own fields with an entry per sample of a batch. A batch's other fields pass through.
        mindspeed_fields: Add `seqlens`, `indices` and an all-ones `attention_mask`. Never for a stock model.
        group: The data-parallel ranks, which share out the items and end together; all of them by default.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        max_length: int,
        micro_batch_size: int = 1,
        buffer_size: int = 200,
        drop_last: bool = False,
        vision_layout: Literal["TND", "stacked"] = "TND",
        consumed_samples: int = 0,
        *,
        overlong: Overlong = "auto",
        model: Model = None,
        pad_to_multiple_of: int = 1,
        media_token_ids: Mapping[MediaKind, int] | None = None,
        token_fields: Collection[str] = (),
        sample_fields: Collection[str] = (),
        mindspeed_fields: bool = False,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        require_positive(max_length=max_length, micro_batch_size=micro_batch_size, buffer_size=buffer_size)
        _require_one_of("vision_layout", vision_layout, ("TND", "stacked"))
        _require_one_of(
            "overlong", overlong, [one for one in get_args(Overlong) if one != "window"]
        )  # no turns are known
        for kind in media_token_ids or ():
            _require_one_of("A key of media_token_ids", kind, MEDIA_KINDS)
        if isinstance(consumed_samples, bool) or not isinstance(consumed_samples, int) or consumed_samples < 0:
            raise ConfigError(f"consumed_samples must be 0 or a positive integer, not {consumed_samples!r}.")
        self.loader = loader
        self.consumed_samples = consumed_samples  # in the packs yielded so far
        self.dropped_samples = 0  # for their length, or with the last pack
        self._collator = PackingCollator(model, pad_to_multiple_of=pad_to_multiple_of, token_fields=token_fields)
        self._collator.media_token_ids.update(media_token_ids or {})
        budget = micro_batch_size * max_length
        if pad_to_multiple_of > budget:
            raise ConfigError(f"pad_to_multiple_of={pad_to_multiple_of} is more than a pack's {budget} tokens.")
        self._buffer = PackBuffer(budget - budget % pad_to_multiple_of, buffer_size, self._collator.rules.separator)
        self._limit = LengthLimit(min(max_length, self._buffer.capacity), overlong, pad_to_multiple_of)
        self._drop_last = drop_last
        self._vision_layout = vision_layout
        self._sample_fields = field_names(sample_fields)
        self._mindspeed_fields = mindspeed_fields
        self._group = group
        self._fillers = FillerSamples(self._collator.rules, group)
        self._uses_mrope = False  # both are known from the first sample that shows them
        self._lacks_mrope_positions = False

    @property
    def sampler(self) -> Any:
        """The wrapped loader's sampler, so that Lightning can call its `set_epoch`."""
        return getattr(self.loader, "sampler", None)

    @property
    def batch_sampler(self) -> Any:
        return getattr(self.loader, "batch_sampler", None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        items = own_items(self.loader, self._samples_in, self._group)
        fitted = (one for item in items for sample in self._samples_in(item) for one in self._fit(sample))
        packs = self._pack(map(self._admit, fitted))
        for pack, fillers in self._fillers.in_lockstep(packs):
            batch = self._collate([*pack, *fillers])
            self.consumed_samples += len(pack)
            yield batch
        self._limit.end_pass(self._group)

    def _samples_in(self, item: Any) -> Iterator[Sample]:
        collator = self._collator
        if not (isinstance(item, Mapping) and is_batch(item)):
            return map(collator.adopt, item if isinstance(item, list | tuple) else [item])
        rows, shared = take_apart(item, collator.media_token_ids, collator.token_fields, self._sample_fields)
        shared.pop("num_items_in_batch", None)  # it counted another batch's labels
        return (collator.adopt(row | {_BATCH_FIELDS: shared}) for row in rows)

    def _fit(self, sample: Sample) -> list[Sample]:
        fitted = self._limit.fit(sample)
        self.dropped_samples += not fitted
        return fitted

    def _admit(self, sample: Sample) -> Sample:
        """Prepare a sample for the buffer, and note what it shows about positions and fillers."""
        media = tuple(replace(item, tensors=unshared(item.tensors)) for item in sample.media)
        sample = Sample(unshared(sample.tokens), media, unshared(sample.extras))
        self._uses_mrope |= "position_ids" in sample.tokens
        self._lacks_mrope_positions |= lacks_mrope_positions(sample)
        self._fillers.offer(sample)
        return sample

    def _pack(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        packs = self._buffer.packs(samples)
        if not self._drop_last:
            yield from packs
            return
        last: list[Sample] = []
        for pack in packs:  # only the next pack shows that this one is not the last
            if last:
                yield last
            last = pack
        if self._collator.segments(last)[1][-1] == self._buffer.capacity:
            yield last
        else:
            self.dropped_samples += len(last)

    def _collate(self, pack: Sequence[Sample]) -> dict[str, Any]:
        leave_positions_to_model = self._mindspeed_fields and (
            self._lacks_mrope_positions or any(map(lacks_mrope_positions, pack))
        )
        batch = self._collator.join(pack) if leave_positions_to_model else self._collator(pack)
        if leave_positions_to_model:
            del batch["position_ids"]
        elif self._uses_mrope and batch["position_ids"].ndim == 2:  # Qwen-VL finds no samples in a single row
            batch["position_ids"] = batch["position_ids"].repeat(4, 1, 1)
        if "labels" in batch and bool((batch["labels"] == IGNORED).all()):
            batch["num_items_in_batch"] = 1.0  # the loss is then 0, where a mean over no labels is NaN
        if self._vision_layout == "stacked":
            batch |= _stacked(batch)
        if self._mindspeed_fields:
            batch["seqlens"] = torch.tensor(self._collator.segments(pack)[1]).diff()
            batch["indices"] = torch.arange(batch["input_ids"].shape[-1])
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch = self._collator.rules.finish(batch)
        return self._passed_through(batch.pop(_BATCH_FIELDS, [])) | batch

    def _passed_through(self, origins: Sequence[dict[str, Any] | None]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for origin in filter(None, origins):
            for name, value in origin.items():
                if fields.setdefault(name, value) is value or _same(fields[name], value):
                    continue
                cause = f"{name!r} differs from batch to batch, and a pack can hold the value of only one batch."
                remedy = "If it has an entry per sample or per token, name it in sample_fields or token_fields."
                if getattr(value, "ndim", 0):  # the model or the loss may read it
                    raise DataError(f"{cause} {remedy} Otherwise take it out of the batch.")
                warnings.warn(f"{cause} {remedy}", stacklevel=1)
        return fields


def _require_one_of(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {list(choices)}, not {value!r}.")


def _stacked(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    stacked = {}
    for patches, grid in GRIDS.items():
        if grid in batch:
            if len(sizes := batch[grid].prod(-1).unique().tolist()) > 1:
                raise DataError(
                    f'Items of {sizes} patches cannot be stacked. Give them one size, or use vision_layout="TND".'
                )
            stacked[patches] = batch[patches].unflatten(0, (-1, sizes[0]))
    return stacked


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "shape") or hasattr(other, "shape"):
        return getattr(one, "shape", None) == getattr(other, "shape", None) and bool((one == other).all())
    return bool(one == other)
