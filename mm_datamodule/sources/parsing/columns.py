"""The dataset options that choose among a row's columns: `columns` renames them, and `ignore` drops them."""

from collections.abc import Mapping
from typing import Any

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects import COLUMNS
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.training_columns import WEIGHT_COLUMNS
from mm_datamodule.sources.fields.values import is_missing
from mm_datamodule.sources.fields.vocabulary import (
    END_KEYS,
    KIND_OF_COLUMN,
    MEDIA_COLUMNS,
    START_KEYS,
    is_webdataset_row,
    numbered_column,
)

SYSTEM_COLUMNS = ("system", "system_prompt")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
_RENAMEABLE = {*COLUMNS, *KIND_OF_COLUMN, *SYSTEM_COLUMNS, *START_KEYS, *END_KEYS, *TOKEN_COLUMNS, WEIGHT_COLUMNS[0]}
_RENAMEABLE |= {"text", "tools", "fps", "offset", "duration", "objects", "loss_mask"}
_RENAMEABLE |= {"chosen", "rejected", "rejected_images", "rejected_videos", "rejected_audios"}
_ABSENT = object()


class ColumnChooser:
    def __init__(self, spec: DatasetSpec) -> None:
        self._renaming, self._ignore = spec.columns, frozenset(spec.ignore)
        # A media column that `columns` names replaces all others of its kind.
        kinds = {KIND_OF_COLUMN[name] for name in spec.columns if name in KIND_OF_COLUMN}
        self._replaced = {*spec.columns.values(), *(column for kind in kinds for column in MEDIA_COLUMNS[kind])}
        self._kept, self._group_by = kept_columns(spec), spec.group_by
        used = [*spec.columns.values(), *(test.column for test in spec.filters), *self._kept]
        self._used = {name for column in used for name in (column, column.partition(".")[0])}
        self._hidden = sorted((self._replaced | spec.columns.keys()) - self._used)

    def choose(self, stored: Mapping[str, Any]) -> TrackedRow:
        """Return the row under our names, without the columns that are ignored."""
        row = TrackedRow(stored, self._ignore)
        for name in self._ignore:
            row.pop(name, None)
            row.pop(name.removeprefix("row."), None)
        if self._used:
            row.read |= self._used
        if self._renaming:
            for name in self._hidden:
                if not is_missing(row.get(name)) and not is_webdataset_row(row):
                    row.note_unread(name, "row")
            for name in self._replaced:
                row.pop(name, None)
            row.update({ours: value_at(stored, theirs, None) for ours, theirs in self._renaming.items()})
        if is_webdataset_row(row):
            row.read |= {"json", "txt", "text"} if "txt" in self._used else {"json", "txt"}
        return row

    def kept_values(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of the columns that `keep` and `group_by` name, under the file's names."""
        values = {column: value_at(stored, column, None) for column in self._kept}
        if self._group_by and is_missing(values[self._group_by]):
            raise BadSampleError(
                f"it has no value in {self._group_by!r}, which `group_by` names, so it is unclear which rows it must "
                "be held out with. Fill it in."
            )
        return values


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
    if unknown := sorted(name for name in spec.columns if name not in _RENAMEABLE and not numbered_column(name)):
        raise ConfigError(
            f"`columns` has the key {unknown[0]!r}. Keys are our names and values are the file's, as in "
            f"`{{image: photo}}`. Ours are: {', '.join(sorted(_RENAMEABLE))}."
        )
