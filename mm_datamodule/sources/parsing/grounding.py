"""Reads ms-swift's `objects` column, which says what the tags <ref-object> and <bbox> in a row's text stand for."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.fields.values import as_text, describe, is_missing
from mm_datamodule.types.boxes import BOX_TAG, NAME_TAG, OBJECT_TAG, Box, Objects
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.conversation import Conversation
from mm_datamodule.types.text import counted

_KEYS = ("ref", "bbox", "bbox_type", "image_id")


def with_objects(conversation: Conversation, column: Any) -> Conversation:
    """Attach a row's `objects` to its conversation. If the text has no tag, the column is left unread."""
    texts = [text for message in conversation.messages for text in message.texts() if "<" in text]
    if not (texts and (tags := Counter(tag for text in texts for tag in OBJECT_TAG.findall(text)))):
        return conversation
    if is_missing(column):
        # With a closing tag, <bbox> is markup around coordinates. With no image, the text is only about the tag.
        if not conversation.media or (NAME_TAG not in tags and any("</bbox>" in text for text in texts)):
            return conversation
        raise _bad(f"the text has the tag {min(tags)}, but the row has no `objects`.")
    if isinstance(column, str):  # tables often hold an object as JSON
        with suppress(orjson.JSONDecodeError):
            column = orjson.loads(column)
    if not isinstance(column, Mapping):
        raise _bad(f"`objects` is {describe(column)}.")
    if unknown := [key for key, value in column.items() if key not in _KEYS and not is_missing(value)]:
        raise _bad(f"`objects` has the unknown key {unknown[0]!r}.")
    names = tuple(as_text(name, "a name in objects.ref") for name in _as_list(column, "ref"))
    objects = Objects(names, _boxes(column))
    has_answer = conversation.messages[-1].role == "assistant"  # a test set keeps the boxes of the answer that it lacks
    for tag, key, count in ((NAME_TAG, "ref", len(names)), (BOX_TAG, "bbox", len(objects.boxes))):
        if tags[tag] > count or (has_answer and tags[tag] < count and (tags[tag] or tag == BOX_TAG)):
            raise _bad(f"the text has {counted(tags[tag], f'{tag} tag')}, but objects.{key} lists {count}.")
    return replace(conversation, objects=objects)


def _boxes(column: Mapping[str, Any]) -> tuple[Box, ...]:
    boxes, images, units = _as_list(column, "bbox"), _as_list(column, "image_id"), column.get("bbox_type") or "real"
    if boxes and all(map(is_number, boxes)):
        boxes = [boxes]
    if units not in ("real", "norm1"):
        raise _bad(f'objects.bbox_type is {describe(units)}, not "real" (pixels) or "norm1" (fractions).')
    if len(images) > len(boxes) or not all(is_number(image) and image >= 0 and image % 1 == 0 for image in images):
        raise _bad(f"objects.image_id is {images[:20]}, not an image's number, from 0, for each box.")
    images += [0] * (len(boxes) - len(images))
    read = [Box(_coordinates(box), int(image), units == "norm1") for box, image in zip(boxes, images, strict=True)]
    numbers = [number for box in read for number in box.coordinates]
    if units == "real" and any(number % 1 for number in numbers) and max(numbers) <= 1:
        raise _bad('the boxes lie within one pixel. If they are fractions, add "bbox_type": "norm1" to `objects`.')
    return tuple(read)


def _coordinates(box: Any) -> tuple[float, ...]:
    numbers = tuple(box) if isinstance(box, list | tuple) else ()
    if len(numbers) not in (2, 4) or not all(is_number(number) and math.isfinite(number) for number in numbers):
        raise _bad(f"a box in objects.bbox is {box!r:.80}, not [x1, y1, x2, y2] or a point [x, y].")
    if len(numbers) == 4 and (numbers[2] < numbers[0] or numbers[3] < numbers[1]):
        raise _bad(f"the box {list(numbers)} ends before it starts. Give two corners, not a width and a height.")
    return numbers


def _as_list(column: Mapping[str, Any], key: str) -> list[Any]:
    value = column.get(key)
    value = value.tolist() if value is not None and hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _bad(cause: str) -> BadSampleError:
    return BadSampleError(
        f'{cause} Give names and boxes as in "objects": {{"ref": ["kite"], "bbox": [[60, 40, 215, 305]]}}. To keep '
        "the tags as text, set `ignore: [objects]` on the dataset."
    )
