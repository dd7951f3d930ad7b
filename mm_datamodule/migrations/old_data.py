"""The datasets as releases 0.1.0 and 0.2.0 saw them. Those knew a row by its number, and held rows out by it too."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.index.filtered import IndexedDataset, RowFilter
from mm_datamodule.index.fitting import LengthRules
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.row_ids import as_plain
from mm_datamodule.index.selection import Selection
from mm_datamodule.mixture.subsets import hashed
from mm_datamodule.planning import PlanSettings, Steps
from mm_datamodule.planning.groups import SAMPLE, Groups, Samples, Sorting
from mm_datamodule.run.comparison import PER_STEP
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.settings import Settings
from mm_datamodule.sources.source import result_or_error
from mm_datamodule.storage.array_text import array_from_text
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import Conversation, MediaItem, ParsedRow
from mm_datamodule.types.counts import Mask

LEFT_OUT_KEY = "mm_datamodule_unreadable_rows"  # beside the state in a Trainer's checkpoint, and otherwise in it
UNLESS_SAVED = {"share_prefixes": False, "objective": "sft", "mixture_schedule": "unset", "max_media_tokens": None}
_HOLD_OUT_SEED = 2**40
_SAMPLE = [
    ("row", "<i4"),
    ("part", "<u2"),
    *((name, SAMPLE[name]) for name in ("length", "label_tokens", "media_tokens", "media_kinds")),
]
_SIDE = [*_SAMPLE, ("shared", "<i4"), ("shared_media", "<i4")]


class LostPositionError(DataError):
    """The old order of the rows cannot be made again, so a position in it does not tell which were trained."""


@dataclass(frozen=True, kw_only=True)
class OldComponent:
    """What an old checkpoint tells of one component of its mixture."""

    dataset: IndexedDataset
    rank: int
    rows: Mask  # of the dataset's first rows, since others may have been appended
    times: NDArray[np.integer[Any]]  # [2, rows, samples of a row]: in all, and in the current epoch


class OldData:
    """The present datasets under a checkpoint's settings."""

    def __init__(self, configured: ConfiguredData, state: Mapping[str, Any], left_out: Mapping[str, Any]) -> None:
        self.state, self._left_out = state, state.get(LEFT_OUT_KEY, left_out)
        names = {field.name for field in fields(Settings)}
        saved = {name: value for name, value in (UNLESS_SAVED | state["settings"]).items() if name in names}
        unplanned: dict[str, Any] = (
            {"schedule": (), "on_changed_data": "raise"} if saved["batching"] == "stream" else {}
        )
        mixtures: Any = {"train": configured.settings.mixtures["train"]}
        self.configured = configured.with_settings(
            replace(configured.settings, **saved, **unplanned, mixtures=mixtures)
        )
        self.settings = self.configured.settings

    @cached_property
    def written(self) -> Selection:
        return self.configured.selection("train")

    @cached_property
    def selection(self) -> Selection:
        return self.written.within([~self.held_out(len(dataset.source)) for dataset in self.written.datasets])

    @cached_property
    def indexed(self) -> list[IndexedDataset]:
        return [IndexedDataset(dataset, self.settings.cache_dir) for dataset in self.written.datasets]

    @property
    def plan_settings(self) -> PlanSettings:
        per_step = self.state["settings"][PER_STEP]
        return replace(self.configured.plan_settings("train"), micro_batches_per_step=per_step)

    def held_out(self, size: int) -> Mask:
        return held_out(size, self.settings.val_fraction)

    def groups(self, dataset: IndexedDataset, rows: Mask, rules: LengthRules | None, sorting: Sorting) -> Groups:
        """Return the usable samples of some rows, less those that were unreadable as the run began."""
        flags = np.zeros(dataset.size, np.bool_)
        flags[: rows.size] = rows.array()
        unreadable = _rows_from(self._left_out.get(dataset.name, []))
        flags[unreadable[unreadable < dataset.size]] = False
        rules = rules or self.configured.length_rules("train").for_dataset(dataset.dataset)
        return dataset.filtered(Mask.of(flags), RowFilter(rules=rules, sorting=sorting)).groups.groups

    def samples(self, dataset: IndexedDataset, rows: Mask, rules: LengthRules | None = None) -> Samples:
        """Return the same in file order."""
        return self.groups(dataset, rows, rules, Sorting(by_length=False, separator=0)).samples


def held_out(size: int, fraction: float) -> Mask:
    """The nearest whole number of rows was held out, at least one and never all."""
    nearest = math.floor(Fraction(str(fraction)) * size + Fraction(1, 2))
    return first_held_out(size, max(min(max(nearest, 1), size - 1), 0) if fraction else 0)


def first_held_out(size: int, count: int) -> Mask:
    if not count:
        return Mask.empty(size)
    ranks = hashed(np.arange(size), _HOLD_OUT_SEED)
    return Mask.of(ranks <= np.partition(ranks, count - 1)[count - 1])


def samples_digest(samples: Samples) -> str:
    """As 0.2.0 took it."""
    old = np.zeros(len(samples), _SIDE if samples["attached"].any() else _SAMPLE)
    for name in old.dtype.names or ():
        old[name] = samples[name]
    return hashlib.sha256(old.tobytes()).hexdigest()[:16]


def steps_digest(steps: Steps) -> str:
    """As 0.2.0 took it."""
    names = ("dataset", "row", "length", "label_tokens", "part", "shared")
    columns = (steps.samples[name].astype("<u2" if name == "part" else "<i4") for name in names)
    return digest(np.asarray(steps.offsets, "<i8"), *columns)


def content_digest(dataset: OpenDataset, rows: int) -> str:
    """Return 0.2.0's digest of what a dataset's first rows say, and of their order. No media file is opened."""
    read = partial(result_or_error, dataset.source.read)
    return f"{sum(_row_hash(number, read(number)) for number in range(rows)) % 2**64:016x}"


def _rows_from(saved: str | Sequence[int]) -> NDArray[np.int32]:
    if not isinstance(saved, str):
        return np.array(saved, np.int32)
    return array_from_text(saved).reshape(4, -1).T.copy().view("<i4").cumsum(dtype=np.int32)


def _row_hash(number: int, row: ParsedRow | BadSampleError | None) -> int:
    said: Any
    if isinstance(row, Conversation):
        said = _said(row)
    elif row is None or isinstance(row, BadSampleError):
        said = row is None
    else:
        said = [row.weight, row.fields.get("input_ids"), row.fields.get("labels")]
    try:
        spelt = orjson.dumps(said, as_plain, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        spelt = ascii(said).encode()
    return xxh3_64_intdigest(spelt, number)


def _said(conversation: Conversation) -> list[Any]:
    said: list[Any] = [conversation.plain, conversation.weight, conversation.tools]
    for message in conversation.messages:
        parts = [part if isinstance(part, str) else _item(part) for part in message.parts]
        said.append((message.role, message.loss, message.weight, message.extras, parts))
    if (objects := conversation.objects) is not None:
        said.append((objects.names, [(box.coordinates, box.image) for box in objects.boxes]))
    return said + [_said(other) for other in conversation.others]


def _item(item: MediaItem) -> tuple[Any, ...]:
    return item.kind, item.start, item.end, _name(item.source)


def _name(source: Any) -> Any:
    if isinstance(source, str):
        return (source.partition("?")[0] if "://" in source else source).rpartition("/")[2]
    if isinstance(source, bytes):
        return xxh3_64_intdigest(source)
    return list(map(_name, source)) if isinstance(source, tuple) else None
