"""Dialects: the layouts in which rows hold their turns. Each row is recognised on its own."""

from mm_datamodule.sources.dialects.chat import CHAT
from mm_datamodule.sources.dialects.documents import read_other_document
from mm_datamodule.sources.dialects.question_answer import (
    CAPTION,
    CAULDRON,
    PROBLEM,
    QUESTION_ANSWER,
    SOURCE_TARGET,
    read_text_as_caption,
)
from mm_datamodule.sources.dialects.turns import Dialect, ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import is_missing

# A row is read by the first dialect for which it has a key column.
DIALECTS: tuple[Dialect, ...] = (SOURCE_TARGET, CHAT, CAULDRON, QUESTION_ANSWER, CAPTION, PROBLEM)
COLUMNS = frozenset(column for dialect in DIALECTS for column in (*dialect.key_columns, *dialect.other_columns))


def read_turns(row: TrackedRow, options: ReadOptions, *, has_media: bool) -> list[Turn] | None:
    """Return the row's turns, or None if no dialect knows it, as with plain text."""
    if options.named_columns:  # columns that the user named go before any that happen to have a known name
        for dialect in DIALECTS:
            if not options.named_columns.isdisjoint(dialect.key_columns):
                return dialect.read(row, options)
    if "text" not in options.named_columns:
        for dialect in DIALECTS[1:]:
            for column in dialect.key_columns:
                if column in row and not is_missing(row[column]):
                    return dialect.read(row, options)
    if is_missing(row.get("text")):
        return read_other_document(row, options)
    return read_text_as_caption(row, options) if has_media else None
