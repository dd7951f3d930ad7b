"""The dataset options that work on a row's columns: `filters`, `columns`, `ignore`, `keep` and `group_by`."""

from collections.abc import Mapping
from typing import Any

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects.apis import without_request
from mm_datamodule.sources.fields.meanings import COUNTINGS, NAMED_ONLY, meaning_of
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import describe, is_missing
from mm_datamodule.sources.fields.vocabulary import (
    END_KEYS,
    KIND_OF_COLUMN,
    MEDIA_COLUMNS,
    START_KEYS,
    is_webdataset_row,
    numbered_column,
)
from mm_datamodule.types.class_label import class_name

TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
_READ_MEANINGS = (
    *("messages", "texts", "caption", "system", "tools", "history", "instruction", "passage", "question", "input"),
    *("choices", "reasoning", "answer", "tool_calls", "loss_weight", "completions", "rewards"),
)
# The keys that `columns` takes, besides the other spellings of those meanings.
_KEYS = {*NAMED_ONLY, *_READ_MEANINGS, *COUNTINGS, *KIND_OF_COLUMN, *START_KEYS, *END_KEYS, *TOKEN_COLUMNS}
_KEYS |= {"text", "fps", "offset", "duration", "objects", "loss_mask"}
_KEYS |= {"chosen", "rejected", "rejected_images", "rejected_videos", "rejected_audios"}
_ABSENT = object()


class ColumnChooser:
    def __init__(self, spec: DatasetSpec) -> None:
        self._renaming, self._filters, self._ignore = spec.columns, spec.filters, frozenset(spec.ignore)
        dropped = {name.removeprefix("row.") for name in spec.ignore}
        # Alpaca's instruction is only half of its question.
        self._named = frozenset({*spec.columns, *(["input"] if spec.columns.get("source") == "instruction" else [])})
        # A media column that `columns` names replaces all others of its kind, and `passages.0` replaces `passages`.
        kinds = {KIND_OF_COLUMN[name] for name in spec.columns if name in KIND_OF_COLUMN}
        replaced = {*spec.columns.values(), *(column for kind in kinds for column in MEDIA_COLUMNS[kind])}
        wholes = {column.partition(".")[0] for column in spec.columns.values()}
        replaced |= {column for column in wholes if meaning_of(column) in ("passage", "choices")}
        self._kept, self._group_by = kept_columns(spec), spec.group_by
        used = [*spec.columns.values(), *(test.column for test in spec.filters), *self._kept]
        self._used = {name for column in used for name in (column, column.partition(".")[0])}
        self._hidden = sorted((replaced | spec.columns.keys()) - self._used - dropped)
        self._left_out = replaced | dropped

    def passes_filters(self, stored: Mapping[str, Any]) -> bool:
        return all(test.matches(value_at(stored, test.column, None)) for test in self._filters)

    def choose(self, stored: Mapping[str, Any]) -> TrackedRow:
        """Return the row under our names, without the columns that are ignored."""
        row = TrackedRow(self._renamed(stored, stored) if self._left_out else stored, self._ignore, self._named)
        if ("request" in row.meanings or "input" in row) and (columns := without_request(stored, row.meanings)):
            row = TrackedRow(self._renamed(columns, stored), self._ignore, self._named)
        if self._used:
            row.read |= self._used
        if is_webdataset_row(row):
            row.read |= {"json", "txt", "text"} if "txt" in self._used else {"json", "txt"}
        elif self._hidden:
            for name in self._hidden:
                if not is_missing(stored.get(name)):
                    row.note_unread(name, "row")
        return row

    def _renamed(self, columns: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in columns.items() if name not in self._left_out}
        return others | {ours: value_at(stored, theirs, None) for ours, theirs in self._renaming.items()}

    def kept_values(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of the columns that `keep` and `group_by` name, under the file's names."""
        values = {column: class_name(value_at(stored, column, None)) for column in self._kept}
        if self._group_by and is_missing(values[self._group_by]):
            raise BadSampleError(
                f"it has no value in {self._group_by!r}, which `group_by` names, so it is unclear which rows it must "
                "be held out with. Fill it in."
            )
        return values


def as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, list | tuple) and row and all(isinstance(entry, Mapping) for entry in row):
        return row[0] if len(row) == 1 and "input_ids" in row[0] else {"messages": row}
    raise BadSampleError(f"the row is {describe(row)}, not an object with named columns.")


def value_at(row: Mapping[str, Any], column: str, default: Any) -> Any:
    """Return a column's value. In `meta.score` or `captions.0`, a dot reaches into an object or a list."""
    if column in row:
        return row[column]
    value: Any = row
    for key in column.split("."):
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return default
    return value


def has_column(row: Mapping[str, Any], column: str) -> bool:
    return value_at(row, column, _ABSENT) is not _ABSENT


def kept_columns(spec: DatasetSpec) -> tuple[str, ...]:
    """Return the columns whose values a parsed row carries along."""
    return (*spec.keep, spec.group_by) if spec.group_by else spec.keep


def columns_in_use(spec: DatasetSpec) -> set[str]:
    """Return the file's columns that `filters` tests, that are kept, or that `columns` gives another name."""
    renamed = {theirs for ours, theirs in spec.columns.items() if ours != theirs}
    return {*renamed, *(test.column for test in spec.filters), *kept_columns(spec)}


def check_column_names(spec: DatasetSpec) -> None:
    others = [name for name in spec.columns if name not in _KEYS and not numbered_column(name)]
    if unknown := sorted(name for name in others if meaning_of(name) not in (*_READ_MEANINGS, "option")):
        raise ConfigError(
            f"`columns` has the key {unknown[0]!r}. Keys are our names and values are the file's, as in "
            f"`{{image: photo}}`. Ours are: {', '.join(sorted(_KEYS))}."
        )
