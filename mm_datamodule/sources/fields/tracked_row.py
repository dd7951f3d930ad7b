"""A row that keeps account of what is read from it, so that nothing in it is silently ignored."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from mm_datamodule.sources.fields.meanings import by_meaning, meaning_of
from mm_datamodule.sources.fields.values import first_key, is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.notices import Notice
from mm_datamodule.types.text import yaml_list

# These names are read in one place and may be unread in another, so a remedy spells out the place, as in "row.fps".
_READ_IN_SOME_PLACES = frozenset(
    {"weight", "loss", "name", "reasoning_content", "tool_calls", "fps", "start", "end", "video_start", "video_end"}
)
_COLUMNS_THAT_ARE_READ = frozenset({*KIND_OF_COLUMN, "text", "value", "labels"})


class TrackedRow(dict[str, Any]):
    """A row's columns, together with the notices that it gathers as it is parsed.

    A scope says where a name stands: "row" for a column, "message", the kind of a part ("text", "image", "video",
    "frames", "audio"), or "nested" for an object within a part. `ignore` takes "fps" for all scopes, or "video.fps".
    """

    __slots__ = ("has_messages", "ignore", "keyed_tags", "meanings", "named", "notices", "read", "refusal")

    def __init__(self, columns: Mapping[str, Any], ignore: frozenset[str], named: frozenset[str]) -> None:
        dict.__init__(self, columns)
        self.ignore = ignore
        self.named = named  # our names for the columns that the dataset's `columns` names
        self.meanings = by_meaning(tuple(columns), named)
        self.has_messages = False  # whether its turns came ready, or are assembled from columns
        self.read: set[str] = set()  # the columns that were used
        self.notices: list[Notice] = []
        self.refusal: str | None = None
        # For a media column that maps tags to items: each tag's kind, and its item's number from 1.
        self.keyed_tags: dict[str, tuple[MediaKind, int]] = {}

    def take(self, columns: Iterable[str]) -> Any:
        """Return the first value in these columns that is not missing, and count that column as read."""
        for column in columns:
            if column in self and not is_missing(value := self[column]):
                self.read.add(column)
                return value
        return None

    def column(self, meaning: str) -> str | None:
        """Return the first column of this meaning that has a value."""
        return first_key(self, self.meanings[meaning]) if meaning in self.meanings else None

    def take_meaning(self, meaning: str) -> Any:
        return self.take(self.meanings.get(meaning, ()))

    def is_named(self, meaning: str) -> bool:
        return not self.named.isdisjoint(self.meanings.get(meaning, ()))

    def is_lone_text(self, answer: str) -> bool:
        """Whether the answer is the column `text`, which was taken only for want of another."""
        return "text" in self.read and "text" not in self.named and self.get("text") == answer

    @property
    def has_choices(self) -> bool:
        return bool(self.column("choices") or self.column("option"))

    def without_ignored(self, keys: Mapping[str, Any], scope: str, needed: Collection[str] = ()) -> Mapping[str, Any]:
        """Drop what `ignore` names. A `needed` key, such as a part's type, is safe from a column of the same name."""
        if not self.ignore:
            return keys
        return {
            key: value
            for key, value in keys.items()
            if f"{scope}.{key}" not in self.ignore and (key in needed or key not in self.ignore)
        }

    def note_unread(self, name: str, scope: str, *, harmless: bool = False) -> None:
        self.notices.append(_unread(name, scope, harmless))

    def refuse(self, cause: str, scope: str, *names: str) -> None:
        """Make the row bad because of names that cannot be applied. The first such cause is the one reported."""
        listed = yaml_list(_ignore_as(name, scope) for name in names)
        self.refusal = self.refusal or f"{cause} To use the row anyway, set `ignore: {listed}` on the dataset."


@lru_cache(maxsize=1024)
def _unread(name: str, scope: str, harmless: bool) -> Notice:
    place = {"row": "column", "message": "message key", "texts": "message key"}.get(scope, "part key")
    ignore_as = _ignore_as(name, scope)
    return Notice(name, "harmless" if harmless else "unread", place, "" if ignore_as == name else ignore_as)


def _ignore_as(name: str, scope: str) -> str:
    is_shared = name in _READ_IN_SOME_PLACES or (
        scope != "row" and (name in _COLUMNS_THAT_ARE_READ or meaning_of(name))
    )
    return f"{scope}.{name}" if is_shared else name
