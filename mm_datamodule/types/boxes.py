"""Grounding data: the objects that a row points at in its images, and the way that they are written as text."""

import re
from dataclasses import dataclass
from typing import Literal

from mm_datamodule.errors import ConfigError
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.overridable import Overridable

NAME_TAG, BOX_TAG = "<ref-object>", "<bbox>"
OBJECT_TAG = re.compile(f"{NAME_TAG}|{BOX_TAG}")
# Only these are fields, so that a format can hold JSON with no escaping. `{x:04}` pads with zeros to four digits.
FIELD = re.compile(r"\{(name|[xy][12]?)(?::0(\d)d?)?\}")
FIELDS_OF = {"name": ("name",), "box": ("x1", "y1", "x2", "y2"), "point": ("x", "y")}


@dataclass(frozen=True, slots=True)
class Box:
    """A box (x1, y1, x2, y2) or a point (x, y), as a row gives it."""

    coordinates: tuple[float, ...]
    image: int = 0  # which of the conversation's images it is on, from 0
    in_fractions: bool = False  # of the image's width and height; otherwise it is in pixels


@dataclass(frozen=True, slots=True)
class Objects:
    """What the tags in a conversation's text stand for, in order."""

    names: tuple[str, ...]  # one for each <ref-object>
    boxes: tuple[Box, ...]  # one for each <bbox>


@dataclass(frozen=True, kw_only=True)
class BoxFormat(Overridable):
    """How objects are written. What a dataset leaves unset comes from the model's family."""

    name: str | None = None  # such as "<ref>{name}</ref>"
    box: str | None = None  # such as "[{x1}, {y1}, {x2}, {y2}]"
    point: str | None = None  # such as "({x}, {y})"
    scale: float | Literal["pixels"] | None = None  # what an image's full side counts as, or its pixels once resized
    drawn_on: Literal["stored", "upright"] | None = None  # whether rows' coordinates are from before EXIF rotation

    def __post_init__(self) -> None:
        for key, fields in FIELDS_OF.items():
            if (text := getattr(self, key)) is not None and {found[1] for found in FIELD.finditer(text)} != set(fields):
                wanted = ", ".join(f"{{{field}}}" for field in fields)
                raise ConfigError(f"boxes.{key} must hold {wanted} and no other field, but it is {text!r}.")
        if not (self.scale in (None, "pixels") or (is_number(self.scale) and 1 <= float(self.scale or 0) <= 1e9)):
            raise ConfigError(f'boxes.scale must be "pixels" or a number such as 1 or 1000, not {self.scale!r}.')
