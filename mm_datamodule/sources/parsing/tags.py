"""Putting a row's media where its tags say."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.turns import Part, Slot, Turn, kinds_in_parts, split_text
from mm_datamodule.sources.fields.item_settings import with_own_settings
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.vocabulary import KIND_OF_TAG, TAG
from mm_datamodule.sources.parsing.placeholders import MADE_UP_PLACEHOLDER
from mm_datamodule.types.conversation import MediaItem, MediaKind, Message
from mm_datamodule.types.text import counted


def usual_messages(turns: list[Turn], listed: Mapping[MediaKind, Sequence[MediaItem]]) -> tuple[Message, ...] | None:
    """Finish the commonest rows quickly: each turn is a text with no bracket, perhaps after one item.

    That item is a content part, or the row's only image. Any other row gives None, and needs `place_media`.
    """
    images = listed.get("image", ())
    if len(images) != len(listed) or len(images) > 1:
        return None
    messages, has_untagged_image = [], False
    for turn in turns:
        parts: tuple[Any, ...] = tuple(turn.parts)
        if not parts or type(text := parts[-1]) is not str or turn.media:
            return None
        if len(parts) > 1 and (listed or len(parts) > 2 or type(parts[0]) is not MediaItem):
            return None
        if images and turn.role == "user":
            has_untagged_image = not text.startswith("<image>\n")
            text = text.removeprefix("<image>\n")
            parts, images = (images[0], text), ()
        if not text or (turn.role != "assistant" and ("<" in text or "[" in text or text.isspace())):
            return None
        if has_untagged_image and "<image" in text:
            return None
        if turn.role == "user" and "{" in text and MADE_UP_PLACEHOLDER.search(text):
            return None
        messages.append(Message(turn.role, parts, turn.loss, turn.extras, turn.weight))
    return None if images else tuple(messages)


def place_media(
    turns: list[Turn], listed: Mapping[MediaKind, Sequence[MediaItem]], row: TrackedRow, *, prefix: str, suffix: str
) -> tuple[Message, ...]:
    """Return the finished messages. `listed` holds the items of the row's media columns."""
    for turn in turns:
        if turn.media:
            _place_own_media(turn, row)
    question = next((turn for turn in turns if turn.role == "user"), None)
    if question is None and (listed or prefix or suffix):
        question = Turn("user", [])
        turns.insert(turns[0].role == "system", question)
    prompts = [turn for turn in turns if turn.role != "assistant"]
    in_parts = kinds_in_parts(turns)
    meanings = _tag_meanings(prompts, listed, in_parts) if listed else {}
    for turn in prompts:
        if "<" not in (text := "".join(turn.texts())):
            continue
        if turn.role == "user" and not in_parts:
            _check_for_lost_media(text, meanings)
        if meanings:
            turn.parts = [piece for part in turn.parts for piece in _split(part, meanings)]
    if question is not None:
        if prefix or suffix:
            at = next((at for at, part in enumerate(question.parts) if isinstance(part, str)), len(question.parts))
            question.parts[at:at] = _split(prefix, meanings)
            question.parts += _split(suffix, meanings)
        if listed or in_parts:
            untagged = _fill_slots(turns, listed, in_parts, row)
            _check_for_tags_in_answers(turns, {item.kind for item in untagged}, row)
            question.parts[:0] = untagged
    elif in_parts:
        _fill_slots(turns, listed, in_parts, row)
    if question is not None and question.is_empty():
        raise BadSampleError(
            "the row has no question and no media to answer from. If those are in a column of another name, name it "
            "in `columns`. To ask every row the same question, set `prefix`."
        )
    return tuple([turn.message() for turn in turns])


def _tag_meanings(
    prompts: list[Turn], listed: Mapping[MediaKind, Sequence[MediaItem]], in_parts: set[MediaKind]
) -> dict[str, MediaKind]:
    """Return the tags that are placeholders in this row. Where content parts place a kind, its tags are text."""
    meanings = {tag: kind for tag, kind in KIND_OF_TAG.items() if kind in listed and kind not in in_parts}
    # LLaVA's video datasets mark the video with <image>.
    borrows_image_tag = "video" in meanings and "image" not in listed and "image" not in in_parts
    if borrows_image_tag and not any("<video" in text for turn in prompts for text in turn.texts()):
        meanings["image"] = "video"
    return meanings


def _check_for_lost_media(text: str, meanings: Mapping[str, MediaKind]) -> None:
    """Refuse a tag with no media at the start or end of a question. Within a sentence, it may be about HTML."""
    if not (strays := [tag for tag in TAG.finditer(text) if tag[1] not in meanings]):
        return
    at_edges = strays[:1] if not TAG.sub("", text[: strays[0].start()]).strip() else []
    if not meanings and not text[strays[-1].end() :].strip():
        at_edges.append(strays[-1])
    for tag in at_edges:
        if f"</{tag[1]}>" not in text:
            raise BadSampleError(
                f"the question has the tag {tag[0]} but the row lists no {KIND_OF_TAG[tag[1]]}. If it is in a column "
                f"of another name, set `columns: {{{KIND_OF_TAG[tag[1]]}: that_name}}`."
            )


def _check_for_tags_in_answers(turns: list[Turn], untagged: set[MediaKind], row: TrackedRow) -> None:
    """Refuse a row whose only tags for some media are in an answer, as in ms-swift's rows for pre-training."""
    for text in (text for turn in turns if untagged and turn.role == "assistant" for text in turn.texts()):
        for tag in TAG.finditer(text):
            kind, spelling = KIND_OF_TAG[tag[1]], f"<{tag[1]}>"
            if kind in untagged and f"</{tag[1]}>" not in text and spelling not in row.ignore:
                cause = (
                    f"only an answer has the tag {spelling}, where it is text. The {kind} would go into the question, "
                    "and the model would learn to write the tag. Move the tag to a question, or write the row as an "
                    "interleaved document, with a list of parts under `content`."
                )
                row.refuse(cause, "row", spelling)


def _split(part: Part, meanings: Mapping[str, MediaKind]) -> list[Part]:
    def slot(tag: re.Match[str]) -> Slot | None:
        return Slot(meanings[tag[1]], tag[1], int(tag[2]) if tag[2] else None) if tag[1] in meanings else None

    return split_text(part, TAG, slot)


def _place_own_media(turn: Turn, row: TrackedRow) -> None:
    in_parts = kinds_in_parts([turn])
    meanings = _tag_meanings([turn], turn.media, in_parts)
    turn.parts = [piece for part in turn.parts for piece in _split(part, meanings)]
    turn.parts[:0] = _fill_slots([turn], turn.media, in_parts, row)


def mark_keyed_tags(turns: list[Turn], row: TrackedRow) -> None:
    """Replace the tags that a media column has as its keys with slots."""
    any_tag = re.compile("|".join(map(re.escape, row.keyed_tags)))

    def slot(tag: re.Match[str]) -> Slot:
        kind, number = row.keyed_tags[tag[0]]
        return Slot(kind, tag[0], number, spelt=True)

    for turn in turns:
        if turn.role != "assistant":
            turn.parts = [piece for part in turn.parts for piece in split_text(part, any_tag, slot)]


def fill_document(turn: Turn, listed: Mapping[MediaKind, Sequence[MediaItem]], row: TrackedRow) -> None:
    turn.parts[:0] = _fill_slots([turn], listed, kinds_in_parts([turn]), row)


def _fill_slots(
    turns: list[Turn], listed: Mapping[MediaKind, Sequence[MediaItem]], in_parts: set[MediaKind], row: TrackedRow
) -> list[MediaItem]:
    """Put the listed items into the slots, and return the items of the kinds that have none."""
    slots: dict[MediaKind, list[tuple[list[Part], int, Slot]]] = {kind: [] for kind in listed}
    for turn in turns:
        for at, part in enumerate(turn.parts):
            if isinstance(part, Slot):
                slots.setdefault(part.kind, []).append((turn.parts, at, part))
    unplaced: list[MediaItem] = []
    for kind, places in slots.items():
        items = listed.get(kind, ())
        if places:
            for (parts, at, slot), item in zip(places, _in_order(items, [slot for *_, slot in places]), strict=True):
                parts[at] = item if slot.own is None else with_own_settings(item, slot.own, row)
        elif kind not in in_parts:
            unplaced += items
        elif [item.source for item in items] != [
            part.source for turn in turns for part in turn.parts if isinstance(part, MediaItem) and part.kind == kind
        ]:
            raise BadSampleError(
                f"the messages carry their own {kind}, and the row lists another with no place for it. Give that one a "
                "content part too, or name its column in `ignore`."
            )
    return unplaced


def _in_order(items: Sequence[MediaItem], slots: list[Slot]) -> Sequence[MediaItem]:
    first = slots[0]
    has = f"the row lists {counted(len(items), first.kind if first.kind != 'audio' else 'sound')}"
    numbers = [slot.number for slot in slots if slot.number is not None]
    if spelt := next((slot for slot in slots if slot.spelt), None):
        lowest = min(numbers, default=1)
        if len(numbers) == len(slots) and lowest < 2 and set(numbers) == set(range(lowest, lowest + len(items))):
            return [items[number - lowest] for number in numbers]
        if numbers or len(slots) != len(items):
            raise BadSampleError(
                f"the text has {counted(len(slots), 'placeholder')}, such as {spelt.tag}"
                f"{f', for the items {numbers}' * bool(numbers)}, but {has}. If they are meant as text, set "
                "`special_tokens: none` on the dataset."
            )
    if not numbers:
        if len(slots) != len(items):
            marks = counted(len(slots), f"<{first.tag}> tag" if first.tag else f"empty {first.kind} part")
            raise BadSampleError(f"the text has {marks} but {has}.")
        return items
    if len(numbers) != len(slots):
        raise BadSampleError(f"the text has <{first.tag}> tags both with and without a number. Number all or none.")
    if set(numbers) != set(range(1, len(items) + 1)):
        raise BadSampleError(
            f"the text has <{first.tag}-N> tags numbered {sorted(set(numbers))} but {has}. Number them from 1, and "
            "use every item."
        )
    return [items[number - 1] for number in numbers]
