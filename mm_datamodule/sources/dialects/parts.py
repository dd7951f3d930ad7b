"""Content parts, such as {"type": "text", "text": "Hi"} and {"type": "image", "image": "a.jpg"}."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mm_datamodule.sources.dialects.message_keys import check_part_loss
from mm_datamodule.sources.dialects.turns import Part, ReadOptions, Slot
from mm_datamodule.sources.fields.media_values import media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import as_text, first_key, first_of
from mm_datamodule.sources.fields.vocabulary import KIND_OF_TAG, REASONING_WORDS
from mm_datamodule.types.conversation import Role

_TEXT_KEYS = ("content", "value", "text")
_NEEDED = ("type", *_TEXT_KEYS)
_OTHER_SOURCE_KEYS = ("value", "content", "source", "file", "src", "image_path", "video_path", "audio_path")


class Reasoning(NamedTuple):
    text: str


def read_part(entry: Any, role: Role, row: TrackedRow, options: ReadOptions) -> Part | Reasoning | None:
    """Return None if the entry is no part that we know."""
    if type(entry) is not dict and not isinstance(entry, Mapping):
        return entry if isinstance(entry, str) else None
    if len(entry) == 2 and entry.get("type") == "text" and type(text := entry.get("text")) is str:  # the usual one
        return text
    # Qwen's parts have no type, and are named by their key.
    name = entry.get("type") or next((key for key in ("text", *KIND_OF_TAG) if entry.get(key) is not None), "")
    name = str(name).lower().removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if name == "text":
        return _text(entry, _TEXT_KEYS, role, row)
    if name in KIND_OF_TAG:
        return _media(entry, name, row, options)
    if name in REASONING_WORDS and role == "assistant":
        if name in row.ignore:
            return Reasoning("")
        if isinstance(pieces := entry.get(name), list):  # Mistral's reasoning is a list of text parts
            texts = [piece.get("text") if isinstance(piece, Mapping) else piece for piece in pieces]
            entry = {**entry, name: "".join(as_text(text, "the reasoning") for text in texts)}
        return Reasoning(_text(entry, (name, *_TEXT_KEYS), role, row))
    return None


def _text(entry: Mapping[str, Any], keys: tuple[str, ...], role: Role, row: TrackedRow) -> str:
    key = first_key(entry, keys) or "text"
    if len(entry) > 2 or "type" not in entry or key not in entry:
        entry = row.without_ignored(entry, "text", (key, *_NEEDED))
        read = ["type", "index", "signature", key, *(check_part_loss(entry, row) if role == "assistant" else ())]
        check_keys(entry, [other for other in entry if other not in read], "text", row)
    return as_text(entry.get(key), "a text part")


def _media(entry: Mapping[str, Any], name: str, row: TrackedRow, options: ReadOptions) -> Part:
    kind = KIND_OF_TAG[name]
    if item := options.media.item(kind, entry, row):
        return item
    shown = row.without_ignored(entry, kind, _NEEDED)
    for key in _OTHER_SOURCE_KEYS if len(shown) > 1 else ():
        value = first_of(shown, (key,))
        # Under `value`, a path needs no extension. Some tools put the tag there, with the item in a column.
        if value is not None and (any(media_in(value)) or (key == "value" and not str(value).startswith("<"))):
            others = {other: entry[other] for other in entry if other != key}
            if item := options.media.item(kind, others | {"url": value}, row):
                return item
    index = entry.get("index")  # from 0, in the datasets that TRL trains on
    return Slot(kind, name, index + 1, own=entry) if isinstance(index, int) else Slot(kind, own=entry)
