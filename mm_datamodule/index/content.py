"""A hash of what a row says, which tells whether a dataset's own rows have changed.

It covers texts, roles, weights, tools, and each media item's file name or embedded bytes, but no folder and no media
file. So it is the same on every machine and for every model. Checkpoints store it, so a row's hash must never change.
"""

from collections.abc import Mapping
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, MediaItem, ParsedRow

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
_TOKEN_FIELDS = ("input_ids", "labels")


def row_hash(number: int, row: ParsedRow | BadSampleError | None) -> int:
    """Return 64 bits. The row's number counts, so the sum over a dataset follows the order of its rows too."""
    said: Any
    if isinstance(row, Conversation):
        said = _said(row)
    elif row is None or isinstance(row, BadSampleError):
        said = row is None  # a cause may name a path
    else:
        said = [row.weight, *(row.fields.get(name) for name in _TOKEN_FIELDS)]
    try:
        spelt = orjson.dumps(said, _plain, _OPTIONS)
    except orjson.JSONEncodeError:  # a lone surrogate, a key that is no string, or a huge number
        spelt = ascii(said).encode()
    return xxh3_64_intdigest(spelt, number)


def _said(conversation: Conversation) -> list[Any]:
    said: list[Any] = [conversation.plain, conversation.weight, conversation.tools]
    for message in conversation.messages:
        parts = [part if isinstance(part, str) else _item(part) for part in message.parts]
        said.append((message.role, message.loss, message.weight, message.extras, parts))
    if (objects := conversation.objects) is not None:
        said.append((objects.names, [(box.coordinates, box.image) for box in objects.boxes]))
    if conversation.rejected is not None:
        said.append(_said(conversation.rejected))
    return said


def _item(item: MediaItem) -> tuple[Any, ...]:
    return item.kind, item.start, item.end, _name(item.source)


def _name(source: Any) -> Any:
    """A URL's query may be a signature that expires, and a user's Dataset may draw its decoded media at random."""
    if isinstance(source, str):
        return (source.partition("?")[0] if "://" in source else source).rpartition("/")[2]
    if isinstance(source, bytes):
        return xxh3_64_intdigest(source)
    return list(map(_name, source)) if isinstance(source, tuple) else None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else type(value).__name__
