"""JSON files that are one object with the rows inside: `{"data": [...]}`, and COCO's captions.

Such a file is parsed whole, once, and its rows are written to the cache as JSON Lines. Of the keys beside
them, some are columns of every row, such as `system`, and the others are listed as unread.
"""

import os
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import orjson

from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.base import AmendedRow, Container
from mm_datamodule.sources.containers.data_file import DataFile, extension_of
from mm_datamodule.sources.containers.json_rows import JsonRows
from mm_datamodule.sources.containers.text_rows import HEAD_BYTES, open_text
from mm_datamodule.sources.dialects import COLUMNS
from mm_datamodule.sources.fields.meanings import MEANINGS
from mm_datamodule.sources.fields.media_values import media_in
from mm_datamodule.sources.fields.unread import unread_beside_rows
from mm_datamodule.sources.fields.values import first_key, is_missing, parse_json
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import Limits

_ROW_KEYS = frozenset({*COLUMNS, "text", "input_ids"} - {"source", "target"})
_FOR_EVERY_ROW = frozenset({*MEANINGS["system"], "tools", "loss_weight"})
_UNKNOWN_IMAGE = "__unknown_image__"  # marks a COCO annotation whose image is not listed
_ANY_NESTING = Limits(max_nesting=2**62)  # the dataset's limit applies to each row, when that is read


class _Content(NamedTuple):
    rows: list[Any]
    shared: dict[str, Any]  # the keys beside the rows that are columns of each
    unread: dict[str, bool]  # the other keys, and whether each is a list that `rows_key` could name


class ListedRows(JsonRows):
    def __init__(self, file: DataFile, spec: DatasetSpec, shared: dict[str, Any], unread: dict[str, bool]) -> None:
        super().__init__(file, spec)
        ignored = {name.removeprefix("file.") for name in spec.ignore}
        self._shared = {name: value for name, value in shared.items() if f"file.{name}" not in spec.ignore}
        self._notices = tuple(unread_beside_rows(name, harmless=unread[name]) for name in unread if name not in ignored)

    def read(self, row: int) -> Any:
        stored = super().read(row)
        if isinstance(stored, dict) and _UNKNOWN_IMAGE in stored:
            raise BadSampleError(f"no entry of `images` has the id {stored.get('image_id')!r} and a file_name.")
        if isinstance(stored, list) and len(stored) > 1:
            stored = {"messages": stored}
        if not isinstance(stored, dict) or not (self._shared or self._notices):
            return stored
        amended = AmendedRow(stored)
        amended.notices = self._notices
        for name, value in self._shared.items():
            if not first_key(stored, MEANINGS["system"] if name in MEANINGS["system"] else (name,)):
                amended[name] = value
        return amended


def open_json(file: DataFile, spec: DatasetSpec) -> Container:
    """Return the rows of a JSON file: its lines, its array's elements, or the list inside its one object."""
    rows = JsonRows(file, spec)
    if spec.rows_key is None and not (extension_of(file.name) == ".json" and rows.may_be_one_object()):
        return rows
    local = file.local()
    content = cache(lambda: _content(local, spec) or _Content([], {}, {}))
    # A folder may have a small file for each row, and those should not each add a file to the cache.
    if os.path.getsize(local.location) < HEAD_BYTES and spec.rows_key is None and not content().rows:
        return rows

    def write(output: BinaryIO) -> None:
        output.writelines(orjson.dumps(row) + b"\n" for row in content().rows)

    choice = digest(repr((spec.rows_key, sorted(spec.columns.values()))))
    lines = local.derive(f"list-{choice}", write)
    if spec.rows_key is None and not os.path.getsize(lines):
        return rows
    shared, unread = local.remember(f"beside-{choice}", lambda: content()[1:])
    listed = DataFile(location=lines, name=file.name, digest=f"{file.digest}-{choice}", cache_dir=file.cache_dir)
    return ListedRows(listed, spec, shared, unread)


def _content(file: DataFile, spec: DatasetSpec) -> _Content | None:
    """Return what the file's object holds, or None if the file is no object or the object is itself a row."""
    with open_text(file) as stream:
        start, is_object = stream.tell(), stream.read(HEAD_BYTES).lstrip().startswith(b"{")
        stream.seek(start)
        try:
            document = parse_json(stream.read(), _ANY_NESTING, "it") if is_object else {}
        except BadSampleError as error:
            if spec.rows_key is not None:
                raise DataError(f"{file.name} should be one object that has {spec.rows_key!r}, but {error}") from None
            return None
    lists = [key for key, value in document.items() if isinstance(value, list) and any(type(x) is dict for x in value)]
    lists = [key for key in lists if key != "tools"]
    named = {name for column in spec.columns.values() for name in (column, column.partition(".")[0])}
    if spec.rows_key is None:
        if not lists or not document.keys().isdisjoint(_ROW_KEYS | named):
            return None
    elif not isinstance(document.get(spec.rows_key), list):
        raise ConfigError(f"{file.name} has no list under {spec.rows_key!r}. Unset `rows_key`, or use one of {lists}.")
    if spec.rows_key in (None, "annotations") and _is_coco(document, lists):
        rows, read = _coco_rows(document), ["images", "annotations"]
    elif spec.rows_key is None and len(lists) > 1:
        raise ConfigError(
            f"{file.name} has the lists {lists}. Name the one with the rows, as in `rows_key: {lists[0]}`."
        )
    else:
        rows, read = document[key := spec.rows_key or lists[0]], [key]
    beside = {name: value for name, value in document.items() if name not in read and not is_missing(value)}
    shared = {
        name: value
        for name, value in beside.items()
        if name in _FOR_EVERY_ROW or name in named or (isinstance(value, str) and any(media_in(value)))
    }
    return _Content(rows, shared, {name: name in lists for name in beside if name not in shared})


def _is_coco(document: dict[str, Any], lists: list[str]) -> bool:
    entries = document["annotations"] if "images" in lists and "annotations" in lists else ()
    return any(isinstance(entry, dict) and "image_id" in entry for entry in entries)


def _coco_rows(document: dict[str, Any]) -> list[Any]:
    """Return a row for each annotation, with its image's file name."""
    names = {str(image.get("id")): image.get("file_name") for image in document["images"] if isinstance(image, dict)}
    for annotation in document["annotations"]:
        if isinstance(annotation, dict):
            name = names.get(str(annotation.get("image_id")))
            annotation.update({"image": name} if name else {_UNKNOWN_IMAGE: True})
    return list(document["annotations"])
