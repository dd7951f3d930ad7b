"""A media item's own clip range, size and frame rate, wherever in a part or a row the common tools put them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.mixture.values import as_number
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import describe, is_missing
from mm_datamodule.sources.fields.vocabulary import END_KEYS, MANIFEST_COLUMN, SOURCE_KEYS, START_KEYS
from mm_datamodule.types.conversation import ItemSettings, MediaItem

_SIZES = {name: name for name in ("min_pixels", "max_pixels", "resized_width", "resized_height")}
# For each scope, the field of ItemSettings that a key sets.
_SETTINGS = {
    "image": _SIZES | {"image_min_pixels": "min_pixels", "image_max_pixels": "max_pixels"},
    "video": {field.name: field.name for field in fields(ItemSettings)}
    | {"video_min_pixels": "min_pixels", "video_max_pixels": "max_pixels", "video_total_pixels": "total_pixels"}
    | {"num_frames": "nframes", "n_frames": "nframes", "video_fps": "fps", "sample_fps": "fps"}
    | {"max_num_frames": "max_frames", "video_maxlen": "max_frames", "fps_max_frames": "max_frames"}
    | {"fps_min_frames": "min_frames", "frame_timestamps": "timestamps", "frame_times": "timestamps"},
    "audio": {},
}
_RATES = ("fps", "sample_fps", "video_fps")
_SETTINGS["frames"] = {key: name for key, name in _SETTINGS["video"].items() if key not in _RATES}
# As columns, names such as fps and num_frames describe the file. They ask for nothing, so they are not among these.
_SETTING_COLUMNS = frozenset(
    {key for key in _SETTINGS["video"] | _SETTINGS["image"] if "pixels" in key or "resized" in key}
)
_SETTING_COLUMNS |= {"nframes", "min_frames", "max_frames", "video_maxlen"}
_SETTING_OBJECTS = ("mm_processor_kwargs", "processor_kwargs", "chat_template_kwargs", "images_kwargs", "videos_kwargs")
ROW_SETTINGS = _SETTING_COLUMNS.union(_SETTING_OBJECTS)

_OTHER_STARTS = ("start_time", "start_sec", "start_seconds", "clip_start", "begin", "begin_time")
_OTHER_ENDS = ("end_time", "end_sec", "end_seconds", "clip_end")
_RANGES_IN_OTHER_UNITS = tuple(f"{edge}_{unit}" for unit in ("ms", "frame", "sample") for edge in ("start", "end"))
_STRUCTURE = frozenset({*SOURCE_KEYS, "type", "index", "base64", "data", "array", "sampling_rate"})
_DESCRIPTIONS = frozenset({"format", "media_type", "mime_type"})  # the file itself says the same
_NOT_APPLIED = ("frame_indices", "frames_indices")


class _Keys:
    """The keys of one item. Those of an object within it, such as OpenAI's `image_url`, count as its own."""

    def __init__(self, value: Mapping[str, Any], scope: str, row: TrackedRow) -> None:
        self._row = row
        self.left: dict[str, tuple[Any, str]] = {}  # what is not yet taken, with its scope
        self._add(value, scope)

    def _add(self, keys: Mapping[str, Any], scope: str) -> None:
        for key, value in self._row.without_ignored(keys, scope, _STRUCTURE).items():
            if isinstance(value, Mapping):
                is_clip = key == "video_metadata" and not value.keys().isdisjoint(("start_offset", "end_offset"))
                if key in _STRUCTURE or key in _SETTING_OBJECTS or is_clip:
                    self._add(value, "nested")
                    continue
            if key not in _STRUCTURE and key not in _DESCRIPTIONS and not is_missing(value):
                self.left[key] = self.left.get(key, (value, scope)) if scope == "nested" else (value, scope)

    def take(self, keys: Iterable[str]) -> Any:
        """Return the first of these keys' values."""
        for key in keys:
            if key in self.left:
                return self.left.pop(key)[0]
        return None


def with_row_settings(item: MediaItem, own: Mapping[str, Any] | None, row: TrackedRow) -> MediaItem:
    """Apply what an item's own keys and its row's columns ask for. The item's own go first."""
    if own is not None:
        item = with_own_settings(item, own, row)
    if item.kind != "image" and item.start is None and item.end is None:
        item = _cut_by_row(item, row)
    if isinstance(item.source, tuple) and item.fps is None and not (own and "fps" in own):
        item = _at_rate(item, row.take(("fps",)))
    if not ROW_SETTINGS.isdisjoint(row):
        item = _with_settings(item, _asked_by_row(_scope(item), row), row, wins=False)
    return item


def with_own_settings(item: MediaItem, own: Mapping[str, Any], row: TrackedRow) -> MediaItem:
    """Apply the keys of the object or the content part that stands for an item, and list those that mean nothing."""
    if _STRUCTURE.issuperset(own) and dict not in map(type, own.values()):
        return item
    scope = _scope(item)
    keys = _Keys(own, scope, row)
    if item.kind != "image":
        start = keys.take((*START_KEYS, "audio_start", "offset", "start_offset", *_OTHER_STARTS))
        end = keys.take((*END_KEYS, "audio_end", "end_offset", *_OTHER_ENDS))
        # Alone, a duration beside a row's range describes the whole file.
        lasts = end is None and (start is not None or row.keys().isdisjoint(START_KEYS + END_KEYS))
        duration = keys.take(("duration",)) if lasts else None
        if (start, end, duration) != (None, None, None):
            item = _cut(item, start, end, duration)
    if scope == "frames" and (rate := keys.take(_RATES)) is not None:
        item = _at_rate(item, rate)
    asked: dict[str, Any] = {}
    for key, name in _SETTINGS[scope].items():
        if key in keys.left and name not in asked:
            asked[name] = keys.take((key,))
    for key, (value, place) in keys.left.items():
        if key in _NOT_APPLIED and scope == "video":
            row.refuse(f"a video has {key}, and frames are chosen by time. Give `timestamps` in seconds.", place, key)
        elif key in _RANGES_IN_OTHER_UNITS and item.kind != "image":
            row.refuse(f"the {item.kind} has {key}. Give `start` and `end` in seconds.", place, key)
        elif key != "detail" or value != "auto":
            check_keys({key: value}, [key], place, row)
    return _with_settings(item, asked, row, wins=True)


def check_setting_objects(row: TrackedRow) -> None:
    """List the keys that mean nothing to us in columns such as `chat_template_kwargs`."""
    for column in row.read.intersection(_SETTING_OBJECTS):
        keys = row.without_ignored(row[column], "nested") if isinstance(row.get(column), Mapping) else {}
        check_keys(keys, [key for key in keys if key not in _SETTINGS["video"] | _SETTINGS["image"]], "nested", row)


def _scope(item: MediaItem) -> str:
    return "frames" if isinstance(item.source, tuple) else item.kind


def _asked_by_row(scope: str, row: TrackedRow) -> dict[str, Any]:
    asked: dict[str, Any] = {}
    for column in sorted(ROW_SETTINGS.intersection(row)):
        value = row[column]
        is_object = column in _SETTING_OBJECTS and isinstance(value, Mapping)
        for key, entry in (row.without_ignored(value, "nested") if is_object else {column: value}).items():
            if key in _SETTINGS[scope] and not is_missing(entry):
                asked[_SETTINGS[scope][key]] = entry
                row.read.add(column)
    return asked


def _with_settings(item: MediaItem, asked: dict[str, Any], row: TrackedRow, *, wins: bool) -> MediaItem:
    if not asked:
        return item
    asked = {name: as_number(value) for name, value in asked.items()}
    if isinstance(asked.get("timestamps"), list | tuple):
        asked["timestamps"] = [_seconds(time, "a timestamp") for time in asked["timestamps"]]
    if item.settings is None:
        return replace(item, settings=ItemSettings(**asked))
    kept = {name: value for name, value in asked.items() if wins or getattr(item.settings, name) is None}
    return replace(item, settings=replace(item.settings, **kept))


def _cut_by_row(item: MediaItem, row: TrackedRow) -> MediaItem:
    start, end = (row.take(("audio_start",)), row.take(("audio_end",))) if item.kind == "audio" else (None, None)
    if start is None and end is None:
        start, end = row.take(START_KEYS), row.take(END_KEYS)
    if start is None:
        start = row.take(("offset",))
    # Outside a speech manifest, a duration with no start only describes the file.
    duration = row.take(("duration",)) if end is None and (start is not None or MANIFEST_COLUMN in row.read) else None
    is_cut = (start, end, duration) != (None, None, None)
    # A row that embeds its item holds just the clip, so its times say where that was cut from.
    if is_cut or isinstance(item.source, str | tuple):
        unread = _OTHER_STARTS * (start is None) + _OTHER_ENDS * (end is None and duration is None)
        _refuse_other_range(item, unread + _RANGES_IN_OTHER_UNITS * (not is_cut), row)
    return _cut(item, start, end, duration) if is_cut else item


def _refuse_other_range(item: MediaItem, columns: Iterable[str], row: TrackedRow) -> None:
    if others := [column for column in columns if column in row and not is_missing(row[column])]:
        edges = [
            f"{'end' if one in _OTHER_ENDS else 'start'}: {one}" for one in others if one not in _RANGES_IN_OTHER_UNITS
        ]
        remedy = f"Set `columns: {{{', '.join(edges)}}}`" if edges else "Give `start` and `end` in seconds"
        cause = f"{others[0]} may ask for a part of the {item.kind}, or only say where the file was cut from."
        row.refuse(f"{cause} {remedy} to cut it.", "row", *others)


def _cut(item: MediaItem, start: Any, end: Any, duration: Any) -> MediaItem:
    start, end = _seconds(start, "start"), _seconds(end, "end")
    if duration := _seconds(duration, "duration"):  # manifests write 0 for the rest of the file
        end = (start or 0) + duration
    if end is not None and end <= (start or 0):
        raise BadSampleError(f"the {item.kind} ends at {end:g} s, which is not after its start at {start or 0:g} s.")
    return replace(item, start=start, end=end)


def _at_rate(item: MediaItem, fps: Any) -> MediaItem:
    if (rate := _seconds(fps, "fps")) == 0:
        raise BadSampleError("the fps of a list of frames must be above 0.")
    return replace(item, fps=rate)


def _seconds(value: Any, name: str) -> float | None:
    """Read a number, also from text, or a time such as 1:02:03.5 or 12s."""
    if value is None:
        return None
    try:
        parts = str(value).removesuffix("s").split(":")
        number = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadSampleError(f"{name} is {describe(value)}, not a number of at least 0 or a time such as 1:02.5.")
    return float(number)
