"""A row's id: 64 bits of what it says, in which each media item stands as a fingerprint of its content.

It does not depend on the file, the row's place, unread columns or the model, and equal rows have equal ids. Checkpoints
and `exclude` files store ids, so a row's id must never change.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mm_datamodule.media.fingerprint import cheap_fingerprint, is_decoded
from mm_datamodule.mixture import DatasetSpec
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaItem, Message, ParsedRow

Ids = NDArray[np.int64]
NO_ID = 0  # of a row that is filtered out, cannot be parsed, or has unreadable media
_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
_MEDIA_FIELDS = ("pixel_values", "input_features", "input_values")


class RowIdentity(NamedTuple):
    """A row's id, and what ties it to other rows when some are held out. All are signed, as the index stores them."""

    id: int = NO_ID
    prompt: int = NO_ID
    group_by: int = NO_ID  # the value in the dataset's `group_by` column
    media: tuple[int, ...] = ()


def id_as_text(row_id: int) -> str:
    return f"{int(row_id) % 2**64:016x}"


def id_from_text(text: str) -> int:
    return _signed(int(text, 16))


def has_decoded_media(row: ParsedRow) -> bool:
    if isinstance(row, EncodedRow):
        return any(name.startswith(_MEDIA_FIELDS) for name in row.fields)
    sources = (item.source for item in row.media)
    return any(is_decoded(source[0] if isinstance(source, tuple) and source else source) for source in sources)


class RowIdentifier:
    """It remembers the files that it has read. Those may change, so it serves one batch of rows and no longer."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._files: dict[str, int] = {}

    def identify(self, row: ParsedRow, in_place_of_media: int | None = None) -> RowIdentity:
        """Raises MediaError. A number `in_place_of_media` serves rows whose media differ each time they are read."""
        media: list[int] = []

        def item_as_values(item: MediaItem) -> tuple[Any, ...]:
            media.append(self._fingerprint(item) if in_place_of_media is None else in_place_of_media)
            return item.kind, item.start, item.end, media[-1]

        def message_as_values(message: Message) -> tuple[Any, ...]:
            parts = [part if isinstance(part, str) else item_as_values(part) for part in message.parts]
            return message.role, message.loss, message.weight, message.extras, parts

        def as_values(side: Conversation) -> list[Any]:
            objects = side.objects and (
                side.objects.names,
                [(box.coordinates, box.image) for box in side.objects.boxes],
            )
            return [list(map(message_as_values, side.messages)), side.plain, side.weight, side.tools, objects]

        if isinstance(row, EncodedRow):
            media += _tensors_of(row) if in_place_of_media is None else [in_place_of_media]
            row_id = prompt = _digest([row.weight, row.fields.get("input_ids"), row.fields.get("labels"), media])
        else:
            values = as_values(row)
            rewards = [side.reward for side in (row, *row.others) if side.reward is not None]
            row_id = _digest([*values, *map(as_values, row.others), *rewards])
            prompt = row_id if row.plain else _digest(_first_question(values[0]))
        value = row.columns.get(self._spec.group_by) if self._spec.group_by else None
        group_by = NO_ID if value is None else _digest([self._spec.group_by, str(value)])
        return RowIdentity(row_id, prompt, group_by, tuple(map(_signed, set(media))))

    def _fingerprint(self, item: MediaItem) -> int:
        if not isinstance(item.source, str):
            return cheap_fingerprint(item.source, item.kind, self._spec.limits)
        if item.source not in self._files:
            self._files[item.source] = cheap_fingerprint(item.source, item.kind, self._spec.limits)
        return self._files[item.source]


def _first_question(messages: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Return the users' parts before the first answer. A system prompt does not make it another question."""
    parts = []
    for role, *_, own in messages:
        if role == "assistant":
            break
        if role != "system":
            parts += own
    return parts


def _tensors_of(row: EncodedRow) -> list[int]:
    values = (value for name, value in sorted(row.fields.items()) if name.startswith(_MEDIA_FIELDS))
    return [_digest(value) % 2**64 for value in values if value is not None]


def _digest(values: Any) -> int:
    try:
        spelt = orjson.dumps(values, as_plain, _OPTIONS)
    except orjson.JSONEncodeError:  # a lone surrogate, a key that is no string, or a huge number
        spelt = ascii(values).encode()
    return _signed(xxh3_64_intdigest(spelt))


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def as_plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else type(value).__name__
