"""Notices: what a user should know about a row that is used all the same, such as a column that nothing reads.

A row gathers its notices as it is parsed and encoded. They are counted for each dataset, and reported once.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Self

_MOST_UNREAD_NAMES = 200  # rows that use their data as keys would otherwise add names without end


class Notice(NamedTuple):
    """Equal notices are counted together, so the text must not quote what differs from row to row."""

    # For a warning, a sentence about one row, with the remedy. Otherwise a name, as `ignore` takes it.
    text: str
    # "harmless" is unread too, but only bookkeeping such as an id. A "fact" is never shown.
    kind: Literal["warning", "unread", "harmless", "fact"] = "warning"
    place: str = ""  # what the name is, such as "column"
    ignore_as: str = ""  # such as "row.fps", where the name alone would also hide something that is read


# Some of the row's labels have a loss weight other than 1.
WEIGHTED = Notice("weighted", "fact")


class NoticeCounts:
    """How many of a dataset's rows have each notice, and the first row that has it."""

    def __init__(self, counted: Iterable[tuple[Notice, int, int]] = ()) -> None:
        self._counts: dict[Notice, tuple[int, int]] = {}
        for notice, rows, first in counted:
            self._add(notice, rows, first)

    def __iter__(self) -> Iterator[tuple[Notice, int, int]]:
        """Yield each notice with its count and its first row."""
        return ((notice, *numbers) for notice, numbers in self._counts.items())

    def __contains__(self, notice: Notice) -> bool:
        return notice in self._counts

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(entry for part in parts for entry in part)

    def add(self, row: int, notices: Iterable[Notice]) -> None:
        for notice in dict.fromkeys(notices):
            self._add(notice, 1, row)

    def _add(self, notice: Notice, rows: int, first: int) -> None:
        if (known := self._counts.get(notice)) is not None:
            self._counts[notice] = known[0] + rows, min(known[1], first)
        elif len(self._counts) < _MOST_UNREAD_NAMES or notice.kind not in ("unread", "harmless"):
            self._counts[notice] = rows, first
