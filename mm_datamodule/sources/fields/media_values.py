"""Telling by a value alone whether it holds media, whatever the name that it stands under."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from mm_datamodule.sources.fields.embedded import decode_base64, is_bare_base64, kind_of_content
from mm_datamodule.sources.fields.vocabulary import KIND_OF_EXTENSION
from mm_datamodule.types.conversation import MediaKind

_KIND_OF_ANY_EXTENSION: dict[str, MediaKind] = {
    **KIND_OF_EXTENSION,
    **dict.fromkeys(("heic", "heif", "jfif", "jp2", "jxl", "dcm"), "image"),
    **dict.fromkeys(("flv", "wmv", "3gp", "ogv"), "video"),
    **dict.fromkeys(("wma", "aif", "aiff", "amr", "sph", "oga"), "audio"),
}
_MOST_SPACES_IN_A_NAME = 6  # with more, it is a sentence that ends with a file's name
_LONGEST_PATH = 4096
_DEEPEST = 6
_SHORTEST_BASE64 = 32


class FoundMedia(NamedTuple):
    kind: MediaKind
    source: Any  # a path or a URL as it was written, or else the content


def may_hold_media(value: Any) -> bool:
    """Quickly tell apart numbers, short words and prose, which most unread columns hold."""
    if type(value) is not str:
        return type(value) not in (int, float, bool)
    if len(value) < _SHORTEST_BASE64:
        return "." in value or ":" in value
    return not value[0].isalnum() or value.count(" ", 0, 200) <= _MOST_SPACES_IN_A_NAME


def media_in(value: Any, depth: int = 0) -> Iterator[FoundMedia]:
    """Yield the media that a value holds, alone or within lists, mappings and JSON text."""
    if isinstance(value, str):
        if value.startswith(('["', '{"', "[{")) and depth < _DEEPEST:
            with suppress(orjson.JSONDecodeError):
                yield from media_in(orjson.loads(value), depth + 1)
        elif found := _in_text(value.strip()):
            yield found
    elif isinstance(value, int | float) or value is None or depth > _DEEPEST:
        return
    elif isinstance(value, list | tuple):
        if value and not isinstance(value[0], int):  # spares a walk over token ids
            for entry in value:
                yield from media_in(entry, depth + 1)
    elif isinstance(value, Mapping):
        if value.get("array") is not None and "sampling_rate" in value:
            yield FoundMedia("audio", value["array"])
        elif isinstance(content := value.get("bytes"), bytes) and (kind := kind_of_path(str(value.get("path")))):
            yield FoundMedia(kind, content)
        else:
            for entry in value.values():
                yield from media_in(entry, depth + 1)
    elif isinstance(value, bytes | bytearray | memoryview):
        if kind := kind_of_content(bytes(value[:32])):
            yield FoundMedia(kind, value)
    elif isinstance(value, os.PathLike):
        yield from media_in(os.fspath(value), depth + 1)
    elif is_pil_image(value):
        yield FoundMedia("image", value)


def kind_of_path(text: str) -> MediaKind | None:
    """Return the kind of media that a path or a URL names by its extension."""
    if len(text) > _LONGEST_PATH:
        return None
    stem, _, extension = (text.partition("?")[0] if "://" in text else text).rpartition(".")
    kind = _KIND_OF_ANY_EXTENSION.get(extension.lower())
    return kind if kind and stem and "\n" not in stem and stem.count(" ") <= _MOST_SPACES_IN_A_NAME else None


def is_pil_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def _in_text(text: str) -> FoundMedia | None:
    if kind := kind_of_path(text):
        return FoundMedia(kind, text)
    if text.startswith(("data:image", "data:video", "data:audio")):
        return FoundMedia(text[5:10], text.encode(errors="replace"))  # type: ignore[arg-type]
    if (
        " " not in (head := text[:_SHORTEST_BASE64])
        and is_bare_base64(head)
        and (kind := kind_of_content(decode_base64(head)))
    ):
        return FoundMedia(kind, text.encode(errors="replace"))
    return None
