"""Dialects: the layouts in which rows hold their turns. Each row is recognised on its own."""

from mm_datamodule.media.access import Archive
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects.chat import CHAT
from mm_datamodule.sources.dialects.documents import read_other_document
from mm_datamodule.sources.dialects.question_answer import CAPTION, CAULDRON, QUESTION_ANSWER, read_text_as_caption
from mm_datamodule.sources.dialects.turns import Dialect, ReadOptions, Turn
from mm_datamodule.sources.fields.meanings import MEANINGS, NAMED_ONLY
from mm_datamodule.sources.fields.media_items import MediaResolver
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import is_missing
from mm_datamodule.sources.fields.vocabulary import ROLES

# A row is read by the first dialect for which it has a column.
DIALECTS: tuple[Dialect, ...] = (CHAT, CAULDRON, QUESTION_ANSWER, CAPTION)
_DIALECT_OF = {meaning: dialect for dialect in DIALECTS for meaning in dialect.meanings}
COLUMNS = frozenset(NAMED_ONLY).union(*(MEANINGS[meaning] for meaning in _DIALECT_OF))


def read_options(spec: DatasetSpec, media_dir: str, archive: Archive | None = None) -> ReadOptions:
    return ReadOptions(
        media=MediaResolver(
            media_dir=media_dir,
            archive=archive,
            allow_urls=spec.allow_urls,
            is_video=spec.is_video,
            named_columns=frozenset(spec.columns),
        ),
        roles=ROLES | {str(name).strip().lower(): role for name, role in spec.roles.items()},
        role_keys=(spec.message_keys.get("role", "role"), "role", "from"),
        content_keys=(spec.message_keys.get("content", "content"), "content", "value", "parts"),
        limits=spec.limits,
    )


def read_turns(row: TrackedRow, options: ReadOptions, *, has_media: bool) -> list[Turn] | None:
    """Return the row's turns, or None if no dialect knows it, as with plain text."""
    if row.named:  # columns that the user named go before any that happen to have a known name
        for meaning, dialect in _DIALECT_OF.items():
            if meaning in row.meanings and row.is_named(meaning):
                return dialect.read(row, options)
    if "text" not in row.named:
        for meaning, dialect in _DIALECT_OF.items():
            if meaning in row.meanings and row.column(meaning):
                return dialect.read(row, options)
    if is_missing(row.get("text")):
        return read_other_document(row, options)
    return read_text_as_caption(row, options) if has_media else None
