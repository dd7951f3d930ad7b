"""A row that keeps account of what is read from it, so that nothing in it is silently ignored."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.fields.values import is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.notices import Notice, corrected
from mm_datamodule.types.text import yaml_list

# In `ignore`, this name keeps the rows bad that release 0.1.0 could not read, so that a run of it keeps its plan.
REFUSED_BEFORE = "rows_refused_by_0.1.0"
# These names are read in one place and may be unread in another, so a remedy spells out the place, as in "row.fps".
_READ_IN_SOME_PLACES = frozenset(
    {"weight", "loss", "name", "reasoning_content", "tool_calls", "fps", "start", "end", "video_start", "video_end"}
)
_COLUMNS_THAT_ARE_READ = frozenset(
    {
        *KIND_OF_COLUMN,
        "text",
        "caption",
        "system",
        "tools",
        "input",
        "output",
        "answer",
        "question",
        "response",
        "value",
        "label",
        "labels",
    }
)


class TrackedRow(dict[str, Any]):
    """A row's columns, together with the notices that it gathers as it is parsed.

    A scope says where a name stands: "row" for a column, "message", the kind of a part ("text", "image", "video",
    "frames", "audio"), or "nested" for an object within a part. `ignore` takes "fps" for all scopes, or "video.fps".
    """

    __slots__ = ("ignore", "keyed_tags", "notices", "read", "refusal")

    def __init__(self, columns: Mapping[str, Any], ignore: frozenset[str]) -> None:
        super().__init__(columns)
        self.ignore = ignore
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

    def note_corrected(self, name: str, scope: str = "row") -> None:
        """Note that a name was applied which release 0.1.0 passed over."""
        self.notices.append(corrected(_ignore_as(name, scope)))

    def note_refused_before(self) -> None:
        """Note that release 0.1.0 could not read this row."""
        if REFUSED_BEFORE in self.ignore:
            raise BadSampleError(f"release 0.1.0 could not read it, and `ignore` has {REFUSED_BEFORE}.")
        self.notices.append(corrected(REFUSED_BEFORE))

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
    is_shared = name in _READ_IN_SOME_PLACES or (scope != "row" and name in _COLUMNS_THAT_ARE_READ)
    return f"{scope}.{name}" if is_shared else name
