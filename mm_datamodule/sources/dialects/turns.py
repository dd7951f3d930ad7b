"""What a dialect is given, and what it returns."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from mm_datamodule.sources.fields.media_items import MediaResolver
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem, MediaKind, Message, Role


@dataclass(slots=True)
class Slot:
    """The place of an item from the row's media columns."""

    kind: MediaKind
    tag: str | None = None  # as the text spells it; None for a content part
    number: int | None = None  # from 1, as in <sound-2>; otherwise slots are filled in order
    spelt: bool = False  # it stands for another model's placeholder, or for a key of the row's own
    own: Mapping[str, Any] | None = None  # a content part's keys, which may hold settings for the item


Part: TypeAlias = str | MediaItem | Slot


def split_text(part: Part, tag: re.Pattern[str], stand_in: Callable[[re.Match[str]], Part | None]) -> list[Part]:
    """Replace the tags for which `stand_in` gives a part. A tag's line break goes too: templates add their own."""
    if not isinstance(part, str):
        return [part]
    pieces: list[Part] = []
    start = 0
    for match in tag.finditer(part):
        if (found := stand_in(match)) is not None:
            before = part[start : match.start()]
            start = match.end() + (2 if part.startswith("\r\n", match.end()) else part.startswith("\n", match.end()))
            if start == len(part):
                before = before.removesuffix("\n").removesuffix("\r")
            pieces += (before, found)
    return [piece for piece in (*pieces, part[start:]) if piece]


@dataclass(slots=True)
class Turn:
    """A message whose tags are still text."""

    role: Role
    parts: list[Part]
    loss: bool = True
    extras: dict[str, Any] = field(default_factory=dict)
    media: dict[MediaKind, list[MediaItem]] = field(default_factory=dict)  # items that the message lists for itself
    plain: bool = False  # it is a whole document, which gets no chat template
    weight: float = 1.0

    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    def is_empty(self) -> bool:
        for part in self.parts:
            if not isinstance(part, str) or (part and not part.isspace()):
                return False
        return "tool_calls" not in self.extras

    def is_blank_text(self) -> bool:
        """Whether the turn has a text, and no words in it. A caption's question has no text at all."""
        return bool(texts := self.texts()) and not "".join(texts).strip()

    def message(self) -> Message:
        """Return the finished message. All slots must have been filled."""
        parts: list[Any] = []
        for part in self.parts:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
        return Message(self.role, tuple(parts), self.loss, self.extras, self.weight)


def kinds_in_parts(turns: Iterable[Turn]) -> set[MediaKind]:
    """Return the kinds of media that content parts place, as opposed to placeholders in the text."""
    placed = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
    return {part.kind for part in placed if not (isinstance(part, Slot) and part.spelt)}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """A dataset's options, as dialects need them."""

    media: MediaResolver
    roles: Mapping[str, str]  # a lower-case spelling -> a Role, or "function_call"
    role_keys: tuple[str, ...]  # where a message may hold its role
    content_keys: tuple[str, ...]
    limits: Limits


@dataclass(frozen=True, kw_only=True)
class Dialect:
    meanings: tuple[str, ...]  # a row with a value in a column of one of these meanings is of this dialect
    read: Callable[[TrackedRow, ReadOptions], list[Turn]]
