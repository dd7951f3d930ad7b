"""Writes a row's objects into its text, in the coordinates of the images that the model will see."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle
from typing import TypeAlias

from PIL import Image

from mm_datamodule.encoding.media.items import PlannedItem
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.image import load_image
from mm_datamodule.types.boxes import FIELD, FIELDS_OF, NAME_TAG, OBJECT_TAG, Box, BoxFormat, Objects
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import Conversation, MediaKind
from mm_datamodule.types.notices import Notice
from mm_datamodule.types.text import counted

Draw: TypeAlias = Callable[
    [Image.Image, int, list[float]], None
]  # an image, a box's number, and its place in fractions

BOXES_TURNED = Notice(
    "an image has an EXIF rotation, and its boxes were turned with it. Set `boxes: {drawn_on: stored}` on the dataset "
    "if that is right, or `boxes: {drawn_on: upright}` if they were drawn on the image as a viewer shows it."
)

_NUMBER = r"\s*\d{1,6}(?:\.\d+)?\s*"
_BOX_IN_TEXT = re.compile(
    rf"\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)|[\[(>](?:{_NUMBER},){{3}}{_NUMBER}[\])<]"
    rf"|(?:point_2d\W+\[|box_start\|>\(){_NUMBER},{_NUMBER}|<points? x1?=\W?\d+"
    # The clicks of agents that work a screen, and coordinates between tags.
    rf"""|(?:coordinates?|point|position|_box)["']?\s*[:=]\s*["']?[\[(]{_NUMBER},{_NUMBER}"""
    rf"""|(?:[cC]lick|tap|moveTo|dragTo)\((?:x=)?{_NUMBER},\s*(?:y=)?{_NUMBER}|"x":{_NUMBER},\s*"y":{_NUMBER}"""
    r"|<(?:b?box|point)>[\[(\s]*\d{1,6}[,\s]+\d{1,6}"
)
_BEFORE_A_NUMBER = re.compile(r"""[\[(>=:"']\s*\d""")  # far quicker to search for, and every box has it
_ROUNDING = 17  # pixels; a processor moves a side by less than this just to reach a whole number of tokens
_OVERSHOOT = 0.05  # annotations often reach a little past the edge, and are clipped to it
# What each EXIF orientation does to a point: whether it swaps x and y, and then whether it mirrors x, and y.
_TURNS = {
    1: (0, 0, 0), 2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)
}  # fmt: skip


class Grounding:
    """The images of one conversation, in its order, and the format in which boxes on them are written."""

    def __init__(self, images: list[PlannedItem], modalities: Mapping[MediaKind, Modality], form: BoxFormat) -> None:
        self._images, self._modalities, self._form = images, modalities, form

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        return [self._modalities["image"].seen_size(image.view) for image in self._images]

    def write(self, conversation: Conversation) -> Conversation:
        """Replace the tags in the text with names and coordinates."""
        objects = conversation.objects or Objects((), ())
        names, boxes = iter(objects.names), iter(objects.boxes)

        def written(tag: re.Match[str]) -> str:
            if tag[0] == NAME_TAG:
                return _filled(self._form.name or "{name}", {"name": next(names)})
            return self._written_box(next(boxes))

        messages = (message.map_text(partial(OBJECT_TAG.sub, written)) for message in conversation.messages)
        return replace(conversation, messages=tuple(messages))

    def notices(self, conversation: Conversation) -> list[Notice]:
        """Say what may make this row's boxes point at the wrong place."""
        boxes = conversation.objects.boxes if conversation.objects and self._form.drawn_on is None else ()
        return [BOXES_TURNED] if any(self._view(box).orientation != 1 for box in boxes) else []

    def refuse_resized(self) -> None:
        """Refuse a resized image, in a row whose text gives pixels. One that names its size is taken to mean those."""
        for image, (width, height) in zip(self._images, self._sizes, strict=True):
            view = image.view
            if view.asked_size is None and max(abs(width - view.width), abs(height - view.height)) >= _ROUNDING:
                raise BadSampleError(
                    f"its text gives coordinates in pixels, but its image of {view.width}×{view.height} is resized to "
                    f"{width}×{height}, and this model reads coordinates in the pixels that it sees. Give them as "
                    "`objects`, which follow the resize, or set an image budget that keeps the size. If they are meant "
                    "for the new size, give the image that resized_width and resized_height. If they are no pixels, "
                    "set `boxes: {scale: 1000}`."
                )

    def drawn(self, boxes: Sequence[Box], limits: Limits, draw: Draw) -> Iterator[Image.Image]:
        """Yield each image that has a box, as the model will see it, after `draw` has put its boxes on it."""
        for place in sorted({box.image for box in boxes}):
            image = load_image(self._images[place].source, limits).resize(self._sizes[place])
            for number, box in enumerate(boxes):
                if box.image == place:
                    draw(image, number, self._upright_fractions(box))
            yield self._modalities["image"].as_seen(image)

    def _written_box(self, box: Box) -> str:
        kind, scale = "box" if len(box.coordinates) == 4 else "point", self._form.scale
        if (text := getattr(self._form, kind)) is None or scale is None:
            fields = ", ".join(f"{{{field}}}" for field in FIELDS_OF[kind])
            raise BadSampleError(
                f"the row has a {kind}, and no way of writing one is known for this model. Give the dataset one, as in "
                f'`boxes: {{{kind}: "[{fields}]", scale: 1000}}`.'
            )
        places = self._upright_fractions(box)
        sides = self._sizes[box.image] if scale == "pixels" else (scale, scale)
        numbers = (f"{at * side:.{3 if scale == 1 else 0}f}" for at, side in zip(places, cycle(sides)))
        return _filled(text, dict(zip(FIELDS_OF[kind], numbers, strict=True)))

    def _upright_fractions(self, box: Box) -> list[float]:
        """Return a box's or a point's coordinates as fractions of its image, once that is turned upright."""
        view = self._view(box)
        swap, *mirrors = _TURNS[1 if self._form.drawn_on == "upright" else view.orientation]
        width, height = (1, 1) if box.in_fractions else (view.height, view.width) if swap else (view.width, view.height)
        xs, ys = [x / width for x in box.coordinates[::2]], [y / height for y in box.coordinates[1::2]]
        if not all(-_OVERSHOOT <= at <= 1 + _OVERSHOOT for at in (*xs, *ys)):
            turned = " If it was drawn after the EXIF rotation, set `boxes: {drawn_on: upright}`." * swap
            raise BadSampleError(
                f"the box {list(box.coordinates)} lies outside its image, which is {width}×{height}. Give it in pixels "
                f'of the file, or in fractions with "bbox_type": "norm1".{turned}'
            )
        axes = zip((ys, xs) if swap else (xs, ys), mirrors, strict=True)
        xs, ys = (sorted(1 - at if mirror else at for at in axis) for axis, mirror in axes)
        return [min(1.0, max(0.0, at)) for point in zip(xs, ys, strict=True) for at in point]

    def _view(self, box: Box) -> MediaView:
        if box.image >= len(self._images):
            images = counted(len(self._images), "image")
            raise BadSampleError(f"a box is on image {box.image}, counted from 0, but the row has {images}.")
        return self._images[box.image].view


def spells_pixels(conversation: Conversation) -> bool:
    """Whether the text seems to give a box or a point in pixels. Small numbers are fractions, or no coordinates."""
    texts = [text for message in conversation.messages for text in message.texts()]
    texts += [json.dumps(calls, default=str) for m in conversation.messages if (calls := m.extras.get("tool_calls"))]
    text = "\n".join(texts)
    boxes = _BOX_IN_TEXT.findall(text) if _BEFORE_A_NUMBER.search(text) else ()
    return any(float(number) >= _ROUNDING for box in boxes for number in re.findall(_NUMBER, box))


def _filled(text: str, values: dict[str, str]) -> str:
    return FIELD.sub(lambda field: values[field[1]].zfill(int(field[2] or 0)), text)
