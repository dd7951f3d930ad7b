"""Turning a row's paths, URLs, bytes and base64 into MediaItems. No file is opened here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import fsspec

from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.access import Archive
from mm_datamodule.media.reach import lies_under
from mm_datamodule.sources.fields.embedded import decode_base64, is_bare_base64
from mm_datamodule.sources.fields.item_settings import with_row_settings
from mm_datamodule.sources.fields.media_values import is_pil_image, media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import describe, first_of, is_missing
from mm_datamodule.sources.fields.vocabulary import (
    CHAT_COLUMNS,
    KIND_OF_COLUMN,
    KIND_OF_EXTENSION,
    MANIFEST_COLUMN,
    SOURCE_KEYS,
    numbered_column,
)
from mm_datamodule.storage.files import split_query
from mm_datamodule.types.conversation import MediaItem, MediaKind
from mm_datamodule.types.text import redacted


@dataclass(frozen=True, kw_only=True)
class MediaResolver:
    media_dir: str  # where relative paths start
    archive: Archive | None = None  # the zip or tar file that media_dir names
    allow_urls: bool
    is_video: bool  # a row's images are the frames of one video
    named_columns: frozenset[str] = frozenset()  # our names for the columns that the dataset's `columns` names

    def listed(self, row: TrackedRow) -> dict[MediaKind, list[MediaItem]]:
        """Return the items in the row's media columns. Only the kinds that it has are keys."""
        media: dict[MediaKind, list[MediaItem]] = {}
        columns, has_numbered = _media_columns(tuple(row))
        for column, kind in columns:
            if (value := row.take((column,))) is None:
                continue
            tags = _tags_of(value) if type(value) not in (str, list) and isinstance(value, Mapping) else {}
            if not (items := self.items(kind, list(tags.values()) if tags else value, row)):
                continue
            if (other := media.setdefault(items[0].kind, items)) is not items and other != items:
                raise BadSampleError(
                    f"the row lists different {items[0].kind} items in {column!r} and in another column, so it is "
                    f"unclear which to use. Choose one, as in `columns: {{{kind}: {column}}}`."
                )
            if tags:
                row.keyed_tags |= {tag: (items[0].kind, number) for number, tag in enumerate(tags, 1)}
        if has_numbered:
            self._add_numbered(media, row)
        if MANIFEST_COLUMN in row and not media and self.named_columns.isdisjoint(KIND_OF_COLUMN):
            self._add_manifest_audio(media, row)
        return media

    def items(self, kind: MediaKind, value: Any, row: TrackedRow) -> list[MediaItem]:
        """Return the items of a value that holds one or a list."""
        values = [each for each in value if not is_missing(each)] if isinstance(value, (list, tuple)) else [value]
        if kind == "image" and self.is_video:
            kind = "video"
        if kind == "video" and values and all(map(_is_still, values)):
            values = [values]
        return [item for each in values if (item := self.item(kind, each, row))]

    def item(self, kind: MediaKind, value: Any, row: TrackedRow) -> MediaItem | None:
        """Return None if `value` names nothing, as `{"type": "image"}` does."""
        if (source := self._source(kind, value)) is None:
            return None
        own = value if type(value) is not str and isinstance(value, (dict, Mapping)) else None
        return with_row_settings(MediaItem(kind, source), own, row)

    def _add_numbered(self, media: dict[MediaKind, list[MediaItem]], row: TrackedRow) -> None:
        """Read image_1, image_2 and so on. Beside other images, their place is unclear unless `columns` names them."""
        taken = {*media, *(KIND_OF_COLUMN[name] for name in self.named_columns if name in KIND_OF_COLUMN)}
        taken |= {found[0] for name in self.named_columns if (found := numbered_column(name))}
        values: dict[MediaKind, list[Any]] = {}
        for (kind, _), column in sorted((found, column) for column in row if (found := numbered_column(column))):
            is_named = column in self.named_columns
            if (is_named or (kind not in taken and any(media_in(row[column])))) and row.take((column,)) is not None:
                values.setdefault(kind, []).append(row[column])
        for kind, entries in values.items():
            for item in self.items(kind, entries, row):
                media.setdefault(item.kind, []).append(item)

    def _add_manifest_audio(self, media: dict[MediaKind, list[MediaItem]], row: TrackedRow) -> None:
        """Messages may carry audio of their own, so beside them the column is read only if `columns` says so."""
        if first_of(row, CHAT_COLUMNS) is not None or (path := row.take((MANIFEST_COLUMN,))) is None:
            return
        if items := self.items("audio", path, row):
            media["audio"] = items

    def _source(self, kind: MediaKind, value: Any) -> Any:
        if is_missing(value):
            return None
        if type(value) is dict and len(value) == 2 and "type" in value and type(path := value.get(kind)) is str:
            return self._source(kind, path)  # the usual content part
        if isinstance(value, (str, os.PathLike)):
            return self._location(os.fspath(value).strip())
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, Mapping):
            if kind == "audio" and value.get("array") is not None:
                return {"array": value["array"], "sampling_rate": value.get("sampling_rate")}
            if isinstance(encoded := first_of(value, ("base64", "data")), str):
                return decode_base64(encoded.rpartition(",")[2])
            inner = first_of(value, SOURCE_KEYS)
            if inner is None and not value.keys() & {"type", "detail", *SOURCE_KEYS}:
                raise BadSampleError(f"the {kind} has the keys {list(value)}, but no 'path', 'url' or 'bytes'.")
            return self._source(kind, inner)
        if kind == "video" and isinstance(value, list | tuple):
            frames = tuple(self._source("image", frame) for frame in value)
            if any(frame is None for frame in frames):
                raise BadSampleError("a frame of the video is empty.")
            return frames
        if kind == "image" and is_pil_image(value):
            return value
        raise BadSampleError(f"the {kind} is {describe(value)}, not a path, a URL or a file's bytes.")

    def _location(self, text: str) -> str | bytes:
        if text.startswith("data:") and "," in text:
            return decode_base64(text.partition(",")[2])
        if is_bare_base64(text):
            return decode_base64(text)
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"))
        if "\0" in text:
            raise BadSampleError(f"the media path {text[:200]!r} holds a NUL character.")
        folder, query = split_query(self.media_dir)
        folder = folder.rstrip("/") + "/"
        if "://" not in text:
            text = text.replace("\\", "/")  # written on Windows
            if text.startswith("/"):
                return text
            if self.archive:
                return self.archive.path(text)
            text = folder + text.removeprefix("./") + query
            if "://" not in folder:
                return text
        if not (self.allow_urls or lies_under(text, folder)):
            raise BadSampleError(
                f"the row names the URL {redacted(text):.200}, which is not under media_dir. Set `allow_urls: true` on "
                "the dataset to fetch it."
            )
        protocol = text.partition("://")[0]
        if protocol not in fsspec.registry and protocol not in fsspec.available_protocols():
            raise BadSampleError(f"the URL {redacted(text):.200} has an unknown protocol.")
        return text


@lru_cache(maxsize=1024)
def _media_columns(columns: tuple[str, ...]) -> tuple[list[tuple[str, MediaKind]], bool]:
    """Return the media columns among these, with their kinds, and whether there are numbered ones such as image_1."""
    return [pair for pair in KIND_OF_COLUMN.items() if pair[0] in columns], any(map(numbered_column, columns))


def _tags_of(value: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items by tag of a mapping such as {"<image_00>": "a.jpg"}, or nothing if it describes one item."""
    if not all(isinstance(key, str) and (key.startswith(("<", "[")) or numbered_column(key)) for key in value):
        return {}
    return {key if key[0] in "<[" else f"<{key}>": item for key, item in value.items() if not is_missing(item)}


def _is_still(value: Any) -> bool:
    """Whether an entry of a video column is one frame, not a clip. A GIF may move."""
    if isinstance(value, str) and is_bare_base64(value):
        value = decode_base64(value)
    name = value.get("path") if isinstance(value, Mapping) else value
    if isinstance(name, str | os.PathLike):
        name = split_query(os.fspath(name).strip())[0]
        extension = name[11:].partition(";")[0] if name.startswith("data:image/") else name.rpartition(".")[2].lower()
        return extension != "gif" and KIND_OF_EXTENSION.get(extension) == "image"
    content = value.get("bytes") if isinstance(value, Mapping) else value
    return content.startswith((b"\xff\xd8\xff", b"\x89PNG")) if isinstance(content, bytes) else is_pil_image(value)
