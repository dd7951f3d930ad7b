"""Parsing a stored row into a Conversation, under the dataset's options.

The row is filtered and its columns are renamed. A dialect then reads its turns, columns such as a passage are added to
them, and its media are put where the tags in the text say. What is then left unread stops setup if it may belong in the
sample, makes the row bad if it cannot be applied, and is listed otherwise.
A row that is already tokenised becomes an EncodedRow instead.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.access import Archive
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects import COLUMNS, read_options, read_turns
from mm_datamodule.sources.dialects.apis import read_tools
from mm_datamodule.sources.dialects.question_answer import answer_column, by_votes
from mm_datamodule.sources.dialects.turns import Turn
from mm_datamodule.sources.fields.item_settings import ROW_SETTINGS, check_setting_objects
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.training_columns import (
    check_ratings,
    read_weight,
    refuse_preferences,
    side_columns,
)
from mm_datamodule.sources.fields.unread import check_columns, list_scalar_columns, refuse_ids_of_absent_media
from mm_datamodule.sources.fields.values import as_text, describe, is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN, LIKELY_MEDIA_COLUMNS, is_webdataset_row
from mm_datamodule.sources.parsing.additions import add_columns
from mm_datamodule.sources.parsing.ambiguous import check_ambiguous, check_weight
from mm_datamodule.sources.parsing.columns import TOKEN_COLUMNS, ColumnChooser, as_mapping
from mm_datamodule.sources.parsing.grounding import with_objects
from mm_datamodule.sources.parsing.pairs import UNPAIRED, Side, read_sides
from mm_datamodule.sources.parsing.placeholders import (
    check_leftovers,
    mark_slots,
    may_spell_placeholders,
    read_inline_media,
)
from mm_datamodule.sources.parsing.rated import pass_over_rewards, read_rated
from mm_datamodule.sources.parsing.tags import fill_document, mark_keyed_tags, place_media, usual_messages
from mm_datamodule.sources.parsing.token_fields import passed_on
from mm_datamodule.sources.parsing.tool_text import with_tool_use
from mm_datamodule.sources.parsing.whole_dataset import WholeDataset
from mm_datamodule.types.boxes import OBJECT_TAG
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaItem, MediaKind, Message, ParsedRow
from mm_datamodule.types.notices import WEIGHTED

_TAG_START = re.compile(f"<tool|{OBJECT_TAG.pattern}")
_RATINGS = frozenset({"label", "rating", "rewards"})
_NO_QUESTION = (
    "the row has no question: its text is empty. Fill it in. If the media are the whole question, write their tag as "
    "the text, such as <image>."
)
_Listed: TypeAlias = Mapping[MediaKind, list[MediaItem]]  # the items in a row's media columns


class RowParser:
    def __init__(
        self, spec: DatasetSpec, media_dir: str, archive: Archive | None = None, dataset: WholeDataset | None = None
    ) -> None:
        self._spec, self._dataset = spec, dataset or WholeDataset(spec)
        self._options = read_options(spec, media_dir, archive)
        self._columns = ColumnChooser(spec)
        self._never_lost = frozenset() if KIND_OF_COLUMN.keys().isdisjoint(spec.columns) else LIKELY_MEDIA_COLUMNS
        self._filtered = {test.column for test in spec.filters}

    def parse(self, stored: Any) -> ParsedRow | None:
        """Return the parsed row, or None if a filter leaves it out."""
        if type(stored) is not dict:
            stored = as_mapping(stored)
        if self._filtered and not self._columns.passes_filters(stored):
            return None
        row = self._columns.choose(stored)
        if "split" in row.meanings and self._filtered.isdisjoint(row.meanings["split"]):
            for column in row.meanings["split"]:
                self._dataset.check_split(row, column)
        if "weight" in row.meanings:
            check_weight(row)
        parsed: ParsedRow
        if row.get("input_ids") is not None and row.named.isdisjoint(COLUMNS):
            if self._spec.reads == "pairs":
                raise BadSampleError(UNPAIRED)
            if self._spec.reads == "rated":
                raise BadSampleError('it is tokenised, and objective="rated" needs the prompt and answers as text.')
            parsed = _encoded(row, passed_on(stored, self._spec.ignore), self._spec.columns)
        else:
            parsed = self._untokenised(row)
        if self._spec.keep or self._spec.group_by:
            return replace(parsed, columns=self._columns.kept_values(stored))
        return parsed

    def _untokenised(self, row: TrackedRow) -> Conversation:
        if "side" in row.meanings and self._spec.reads in ("answers", "rated"):
            refuse_preferences(row)
        weight = read_weight(row, row.meanings["loss_weight"]) if "loss_weight" in row.meanings else 1.0
        try:
            conversation = self._read(row)
        except BadSampleError as error:
            # A refusal often explains the other fault too, as lost media explain a tag that has none.
            raise BadSampleError(row.refusal) if row.refusal else error from None
        if row.refusal:
            raise BadSampleError(row.refusal)
        return conversation if weight == 1 else _weighted(conversation, weight)

    def _read(self, row: TrackedRow) -> Conversation:
        reads = self._spec.reads
        if reads == "answers":
            return self._conversation(row)
        if reads != "prompts":
            return self._group(row, (read_rated if reads == "rated" else read_sides)(row, self._options))
        if not side_columns(row, "rejected"):  # to predict, a row need not be a pair
            pass_over_rewards(row)
            return self._conversation(row)
        chosen = replace(self._group(row, read_sides(row, self._options)), others=())
        return replace(chosen, messages=chosen.messages[:1]) if chosen.plain else chosen

    def _group(self, row: TrackedRow, read: Sequence[Side]) -> Conversation:
        """Return the conversation with the first answer, which holds the others."""
        sides: list[Conversation] = []
        for own, turns, where, reward in read:
            if sides:  # the first side has dealt with what is unread
                own.read.update(own)
            if turns[0].plain:
                self._check_unread(turns, {}, own)
                turns[0].parts.insert(0, self._spec.prefix)
                turns[-1].parts.append(self._spec.suffix)
                sides.append(Conversation(tuple(turn.message() for turn in turns), plain=True))
            else:
                try:
                    sides.append(replace(self._chat(turns, self._options.media.listed(own), own), reward=reward))
                except BadSampleError as error:
                    row.refusal = row.refusal or own.refusal
                    raise BadSampleError(f"{where * bool(sides)}{error}") from None
            row.refusal = row.refusal or own.refusal
        return replace(sides[0], others=tuple(sides[1:]), notices=(*row.notices, *sides[0].notices))

    def _conversation(self, row: TrackedRow) -> Conversation:
        spec = self._spec
        listed = self._options.media.listed(row)
        turns = read_turns(row, self._options, has_media=bool(listed))
        if turns is None:
            if not (text := as_text(row.take(("text",)), "the text")) or text.isspace():
                raise BadSampleError(_no_dialect(row))
            if len(row) > 1:
                self._check_unread([Turn("assistant", [text], plain=True)], listed, row)
            message = Message("assistant", (spec.prefix + text + spec.suffix,))
            return Conversation((message,), plain=True, notices=tuple(row.notices))
        if turns and turns[0].plain:
            return self._document(turns[0], listed, row)
        conversation = self._chat(turns, listed, row)
        if "answer" in row.meanings and (accepted := _accepted(row)):
            return replace(conversation, accepted=accepted)
        return conversation

    def _chat(self, turns: list[Turn], listed: _Listed, row: TrackedRow) -> Conversation:
        spec = self._spec
        self._check_empty_turns(turns, row)
        add_columns(turns, row, spec, self._dataset)
        if not _RATINGS.isdisjoint(row.meanings) and turns[-1].role == "assistant":
            check_ratings(row, "".join(turns[-1].texts()), self._filtered, self._dataset.has_classes)
        tools = self._tools(row) if "tools" in row.meanings else ()
        objects = row.take(("objects",)) if "objects" in row else None
        conversation = Conversation(self._messages(turns, listed, row), tools, notices=tuple(row.notices))
        if not tools and objects is None and not _may_have_tags(conversation):
            return conversation
        if "tools" not in row.ignore:
            conversation = with_tool_use(conversation, spec.limits)
        if "objects" in row.ignore:
            return conversation
        if (grounded := with_objects(conversation, objects)).objects is not None or objects is None:
            return grounded
        row.note_unread("objects", "row")
        return replace(conversation, notices=tuple(row.notices))

    def _check_empty_turns(self, turns: list[Turn], row: TrackedRow) -> None:
        """Drop an empty last answer, which test sets leave to be predicted. Any other would teach silence."""
        for number, turn in enumerate(turns, 1):
            if turn.parts and type(text := turn.parts[-1]) is str and text and not text.isspace():
                continue
            if turn.role == "user" and turn.is_blank_text() and self._dataset.has_questions:
                row.refusal = row.refusal or _NO_QUESTION
            elif turn.role == "assistant" and turn.is_empty():
                if number < len(turns):
                    raise BadSampleError(
                        f"the answer in message {number} is empty, which would teach the model to say nothing. Fill it "
                        "in, or remove that exchange."
                    )
                turns.pop()
        if turns and turns[0].role == "system" and turns[0].is_empty():
            del turns[0]
        if not turns:
            raise BadSampleError("the row has no question and no answer.")

    def _tools(self, row: TrackedRow) -> tuple[Mapping[str, Any], ...]:
        if column := row.column("tools"):
            try:
                return tuple(read_tools(row.take((column,)), self._spec.limits))
            except BadSampleError as error:
                row.refuse(str(error), "row", column)
        return ()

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
            check_leftovers(turns, row, as_text=spec.special_tokens == "none")
        return messages

    def _document(self, turn: Turn, listed: _Listed, row: TrackedRow) -> Conversation:
        self._check_unread([turn], listed, row)
        fill_document(turn, listed, row)
        turn.parts = [self._spec.prefix, *turn.parts, self._spec.suffix]
        return Conversation((turn.message(),), plain=True, notices=tuple(row.notices))

    def _check_unread(self, turns: Sequence[Turn], listed: _Listed, row: TrackedRow) -> None:
        if not row.read.issuperset(row):
            # Among a WebDataset row's members, `columns` makes a choice.
            never_lost = row.keys() if self._never_lost and is_webdataset_row(row) else self._never_lost
            unread = check_columns(row, _items(turns, listed), never_lost)
            if unread and not listed and not turns[0].plain:
                refuse_ids_of_absent_media(row, unread, _items(turns, listed))
            if unread and not row.refusal:
                check_ambiguous(row, unread, turns)
        if not ROW_SETTINGS.isdisjoint(row):
            check_setting_objects(row)


def _accepted(row: TrackedRow) -> tuple[str, ...]:
    """Return the answers that people have given, if the row's own is the commonest of several."""
    column = answer_column(row)
    if column is None or column not in row.read or row.has_messages or type(row[column]) is str:
        return ()
    answers = by_votes(row[column], column)
    return tuple(answers) if len(answers) > 1 else ()


def _items(turns: Sequence[Turn], listed: _Listed) -> Iterator[MediaItem]:
    yield from (part for turn in turns for part in turn.parts if isinstance(part, MediaItem))
    for media in (listed, *(turn.media for turn in turns)):
        yield from chain.from_iterable(media.values())


def _may_have_tags(conversation: Conversation) -> bool:
    """Quickly tell apart the usual conversation, which has no tag of a tool or of an object."""
    for message in conversation.messages:
        for part in message.parts:
            if type(part) is str and "<" in part and _TAG_START.search(part):
                return True
        if message.extras:
            return True
    return False


def _encoded(row: TrackedRow, ignored: Mapping[str, Any], named: Mapping[str, str]) -> EncodedRow:
    for name in TOKEN_COLUMNS:
        values = row.get(name)
        if values is not None and not isinstance(values, list | tuple) and not hasattr(values, "shape"):
            raise BadSampleError(f"{name} is {describe(values)}, not a list of integers.")
    # A list has a weight for each token, which the encoder applies.
    numbers = [name for name in row.meanings.get("loss_weight", ()) if isinstance(row[name], str | Real)]
    if not (weight := read_weight(row, numbers)):
        row.refuse(f"the row has no token to train on, since its {' or '.join(numbers)} is 0.", "row", *numbers)
    if row.refusal:
        raise BadSampleError(row.refusal)
    if weight != 1:
        row.notices.append(WEIGHTED)
    list_scalar_columns(row)
    fields = {name: value for name, value in row.items() if value is not None}
    extra = {name: value for name, value in ignored.items() if name not in fields and name not in named.values()}
    return EncodedRow(fields | extra, notices=tuple(row.notices), weight=weight, passed_on=tuple(extra))


def _weighted(conversation: Conversation, weight: float) -> Conversation:
    """A weight of 0 takes the labels away, as it does on a message."""
    if weight:
        return replace(conversation, weight=weight)
    return replace(conversation, messages=tuple(replace(message, loss=False) for message in conversation.messages))


def _no_dialect(row: Mapping[str, Any]) -> str:
    if empty := [name for name in row if name in {*COLUMNS, "text"} - {"source", "target"} and is_missing(row[name])]:
        return f"the row's {empty[0]!r} is empty."
    return (
        f"none of the row's columns {list(row)[:20]} holds a conversation. Name those that do, as in "
        "`columns: {source: question, target: answer}`. For a caption or a transcript, `target` is enough."
    )
