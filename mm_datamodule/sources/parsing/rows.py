"""Parsing a stored row into a Conversation, under the dataset's options.

The row is filtered and its columns are renamed. A dialect then reads its turns, and its media are put where the tags
in the text say. What is then left unread makes the row bad if it changes the row's meaning, and is listed otherwise.
A row that is already tokenised becomes an EncodedRow instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.access import Archive
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects import COLUMNS, read_turns
from mm_datamodule.sources.dialects.chat import read_tools
from mm_datamodule.sources.dialects.turns import ReadOptions, Turn
from mm_datamodule.sources.fields.item_settings import ROW_SETTINGS, check_setting_objects
from mm_datamodule.sources.fields.media_items import MediaResolver
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.training_columns import (
    RATING_COLUMNS,
    check_ratings,
    read_training_columns,
    read_weight,
    side_columns,
)
from mm_datamodule.sources.fields.unread import check_columns, list_scalar_columns
from mm_datamodule.sources.fields.values import as_text, describe, first_key, is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN, LIKELY_MEDIA_COLUMNS, ROLES, is_webdataset_row
from mm_datamodule.sources.parsing.columns import SYSTEM_COLUMNS, TOKEN_COLUMNS, ColumnChooser, value_at
from mm_datamodule.sources.parsing.grounding import may_have_object_tags, with_objects
from mm_datamodule.sources.parsing.pairs import UNPAIRED, read_sides
from mm_datamodule.sources.parsing.placeholders import (
    mark_slots,
    may_spell_placeholders,
    read_inline_media,
    report_leftovers,
)
from mm_datamodule.sources.parsing.tags import fill_document, mark_keyed_tags, place_media, usual_messages
from mm_datamodule.sources.parsing.token_fields import passed_on
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaItem, MediaKind, Message, ParsedRow
from mm_datamodule.types.notices import WEIGHT_IN_THE_BATCH, WEIGHTED

_Listed: TypeAlias = Mapping[MediaKind, list[MediaItem]]  # the items in a row's media columns


class RowParser:
    def __init__(self, spec: DatasetSpec, media_dir: str, archive: Archive | None = None) -> None:
        self._spec = spec
        role_keys, content_keys = ("role", "from"), ("content", "value")
        self._options = ReadOptions(
            media=MediaResolver(
                media_dir=media_dir,
                archive=archive,
                allow_urls=spec.allow_urls,
                is_video=spec.is_video,
                named_columns=frozenset(spec.columns),
            ),
            roles=ROLES | {str(name).strip().lower(): role for name, role in spec.roles.items()},
            role_keys=(spec.message_keys.get("role", "role"), *role_keys),
            content_keys=(spec.message_keys.get("content", "content"), *content_keys),
            # Alpaca's instruction is only half of its question.
            named_columns=frozenset(
                {*spec.columns, *(["input"] if spec.columns.get("source") == "instruction" else [])}
            ),
            limits=spec.limits,
        )
        self._columns = ColumnChooser(spec)
        self._never_lost = frozenset() if KIND_OF_COLUMN.keys().isdisjoint(spec.columns) else LIKELY_MEDIA_COLUMNS
        self._rating_columns = frozenset(RATING_COLUMNS) - {test.column for test in spec.filters}

    def parse(self, stored: Any) -> ParsedRow | None:
        """Return the parsed row, or None if a filter leaves it out."""
        if type(stored) is not dict:
            stored = _as_mapping(stored)
        for test in self._spec.filters:
            if not test.matches(value_at(stored, test.column, None)):
                return None
        parsed = self._parse(stored)
        if self._spec.keep or self._spec.group_by:
            return replace(parsed, columns=self._columns.kept_values(stored))
        return parsed

    def _parse(self, stored: Mapping[str, Any]) -> ParsedRow:
        row = self._columns.choose(stored)
        if row.get("input_ids") is not None and self._options.named_columns.isdisjoint(COLUMNS):
            if self._spec.reads == "pairs":
                raise BadSampleError(UNPAIRED)
            return _encoded(row, passed_on(stored, self._spec.ignore), self._spec.columns)
        try:
            weight = read_training_columns(row, takes_pairs=self._spec.reads != "answers")
            conversation = self._conversation(row) if self._spec.reads == "answers" else self._pair(row)
        except BadSampleError as error:
            # A refusal often explains the other fault too, as lost media explain a tag that has none.
            raise BadSampleError(row.refusal) if row.refusal else error from None
        if row.refusal:
            raise BadSampleError(row.refusal)
        return conversation if weight == 1 else _weighted(conversation, weight)

    def _pair(self, row: TrackedRow) -> Conversation:
        """Return the chosen side, which holds the rejected one. To predict, a row need not be a pair."""
        if self._spec.reads == "prompts" and not side_columns(row, "rejected"):
            return self._conversation(row)
        sides: list[Conversation] = []
        for own, turns in read_sides(row, self._options):
            if sides:  # the first side has dealt with what is unread
                own.read.update(own)
            if turns[0].plain:
                self._check_unread((), {}, own)
                turns[0].parts.insert(0, self._spec.prefix)
                turns[-1].parts.append(self._spec.suffix)
                sides.append(Conversation(tuple(turn.message() for turn in turns), plain=True))
            else:
                try:
                    sides.append(self._chat(turns, self._options.media.listed(own), own))
                except BadSampleError as error:
                    row.refusal = row.refusal or own.refusal
                    raise BadSampleError(f"{'on its rejected side, ' * len(sides)}{error}") from None
            row.refusal = row.refusal or own.refusal
        chosen = replace(sides[0], notices=(*row.notices, *sides[0].notices))
        if self._spec.reads == "pairs":
            return replace(chosen, rejected=sides[1])
        return replace(chosen, messages=chosen.messages[:1]) if chosen.plain else chosen

    def _conversation(self, row: TrackedRow) -> Conversation:
        spec = self._spec
        listed = self._options.media.listed(row)
        turns = read_turns(row, self._options, has_media=bool(listed))
        if turns is None:
            if not (text := as_text(row.take(("text",)), "the text")) or text.isspace():
                raise BadSampleError(_no_dialect(row))
            self._check_unread((), listed, row)
            message = Message("assistant", (spec.prefix + text + spec.suffix,))
            return Conversation((message,), plain=True, notices=tuple(row.notices))
        if turns and turns[0].plain:
            return self._document(turns[0], listed, row)
        return self._chat(turns, listed, row)

    def _chat(self, turns: list[Turn], listed: _Listed, row: TrackedRow) -> Conversation:
        spec = self._spec
        if not self._rating_columns.isdisjoint(row):
            check_ratings(row, sorted(self._rating_columns))
        _drop_empty_turns(turns)
        if spec.system_prompt or "system" in row or "system_prompt" in row:
            self._add_system_prompt(turns, row)
        tools = read_tools(row.take(("tools",)), spec.limits) if "tools" in row else ()
        objects = row.take(("objects",)) if "objects" in row else None
        conversation = Conversation(self._messages(turns, listed, row), tools, notices=tuple(row.notices))
        if "objects" in row.ignore or (objects is None and not may_have_object_tags(conversation)):
            return conversation
        if (grounded := with_objects(conversation, objects)).objects is not None or objects is None:
            return grounded
        row.note_unread("objects", "row")
        return replace(conversation, notices=tuple(row.notices))

    def _messages(self, turns: list[Turn], listed: _Listed, row: TrackedRow) -> tuple[Message, ...]:
        spec = self._spec
        if not (spec.prefix or spec.suffix or row.keyed_tags) and (messages := usual_messages(turns, listed)):
            self._check_unread(turns, listed, row)
            return messages
        if row.keyed_tags:
            mark_keyed_tags(turns, row)
        if (spelt := may_spell_placeholders(turns)) and spec.special_tokens != "none":
            read_inline_media(turns, row, self._options)
            mark_slots(turns, listed, row)
        self._check_unread(turns, listed, row)
        messages = place_media(turns, listed, row, prefix=spec.prefix, suffix=spec.suffix)
        if spelt or any("<" in text for turn in turns if turn.role == "user" for text in turn.texts()):
            report_leftovers(turns, row)
        return messages

    def _document(self, turn: Turn, listed: _Listed, row: TrackedRow) -> Conversation:
        self._check_unread([turn], listed, row)
        fill_document(turn, listed, row)
        turn.parts = [self._spec.prefix, *turn.parts, self._spec.suffix]
        return Conversation((turn.message(),), plain=True, notices=tuple(row.notices))

    def _add_system_prompt(self, turns: list[Turn], row: TrackedRow) -> None:
        if turns[0].role != "system":
            if system := row.take(SYSTEM_COLUMNS) or self._spec.system_prompt:
                turns.insert(0, Turn("system", [as_text(system, "the system prompt")]))
        elif (column := first_key(row, SYSTEM_COLUMNS)) and turns[0].texts() == [row[column]]:
            row.read.add(column)

    def _check_unread(self, turns: Sequence[Turn], listed: _Listed, row: TrackedRow) -> None:
        if not row.read.issuperset(row):
            # Among a WebDataset row's members, `columns` makes a choice.
            never_lost = row.keys() if self._never_lost and is_webdataset_row(row) else self._never_lost
            check_columns(row, _items(turns, listed), never_lost)
        if not ROW_SETTINGS.isdisjoint(row):
            check_setting_objects(row)


def _items(turns: Sequence[Turn], listed: _Listed) -> Iterator[MediaItem]:
    yield from (part for turn in turns for part in turn.parts if isinstance(part, MediaItem))
    for media in (listed, *(turn.media for turn in turns)):
        yield from chain.from_iterable(media.values())


def _as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, list | tuple) and row and all(isinstance(entry, Mapping) for entry in row):
        return row[0] if len(row) == 1 and "input_ids" in row[0] else {"messages": row}
    raise BadSampleError(f"the row is {describe(row)}, not an object with named columns.")


def _encoded(row: TrackedRow, ignored: Mapping[str, Any], named: Mapping[str, str]) -> EncodedRow:
    for name in TOKEN_COLUMNS:
        values = row.get(name)
        if values is not None and not isinstance(values, list | tuple) and not hasattr(values, "shape"):
            raise BadSampleError(f"{name} is {describe(values)}, not a list of integers.")
    # A list has a weight for each token. Other spellings may be a user's own fields, which their loss reads.
    weight = read_weight(row, ["loss_weight"]) if isinstance(row.get("loss_weight"), str | int | float) else 1.0
    if row.refusal or not weight:
        zero = "the row has no token to train on, since its loss_weight is 0. To keep it, set `ignore: [loss_weight]`."
        raise BadSampleError(row.refusal or zero)
    if weight != 1:
        row.notices.append(WEIGHTED if "loss_weight" in named else WEIGHT_IN_THE_BATCH)
    list_scalar_columns(row)
    fields = {name: value for name, value in row.items() if value is not None}
    extra = {name: value for name, value in ignored.items() if name not in fields and name not in named.values()}
    return EncodedRow(fields | extra, notices=tuple(row.notices), weight=weight, passed_on=tuple(extra))


def _weighted(conversation: Conversation, weight: float) -> Conversation:
    """A weight of 0 takes the labels away, as it does on a message."""
    if weight:
        return replace(conversation, weight=weight)
    return replace(conversation, messages=tuple(replace(message, loss=False) for message in conversation.messages))


def _drop_empty_turns(turns: list[Turn]) -> None:
    """Drop an empty last answer, which test sets leave to be predicted. Refuse any other: it would teach silence."""
    if turns and turns[-1].role == "assistant" and turns[-1].is_empty():
        turns.pop()
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant" and turn.is_empty():
            raise BadSampleError(
                f"the answer in message {number} is empty, which would teach the model to say nothing. Fill it in, or "
                "remove that exchange."
            )
    if turns and turns[0].role == "system" and turns[0].is_empty():
        del turns[0]
    if not turns:
        raise BadSampleError("the row has no question and no answer.")


def _no_dialect(row: Mapping[str, Any]) -> str:
    if empty := [name for name in row if name in {*COLUMNS, "text"} - {"source", "target"} and is_missing(row[name])]:
        return f"the row's {empty[0]!r} is empty."
    return (
        f"none of the row's columns {list(row)[:20]} holds a conversation. Name those that do, as in "
        "`columns: {source: question, target: answer}`. For a caption or a transcript, `target` is enough."
    )
