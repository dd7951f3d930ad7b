"""Making one conversation for each answer, so that each is trained in the context that it has at inference."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

from mm_datamodule.encoding.text.writer import is_trained
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.boxes import NAME_TAG, OBJECT_TAG, Objects
from mm_datamodule.types.conversation import Conversation, MediaItem, Message
from mm_datamodule.types.layout import FOLLOWS_MAX_LENGTH, Layout

Measured: TypeAlias = list[Layout | BadSampleError]
_FEW_SAMPLES = 16  # of one row; so many are measured whole, and together with other rows


def up_to_each_answer(conversation: Conversation) -> list[Conversation]:
    """Return the conversation up to each answer that is trained, with only that one trained.

    One with no such answer is returned as it is.
    """
    messages = conversation.messages
    history = list(map(as_history, messages))
    places = [] if conversation.plain else [place for place, message in enumerate(messages) if is_trained(message)]
    samples = [with_messages(conversation, range(place + 1), (*history[:place], messages[place])) for place in places]
    return samples or [conversation]


def as_history(message: Message) -> Message:
    return replace(message, loss=False) if message.role == "assistant" else message


def measure_in_linear_time(
    conversations: Sequence[Conversation], measure: Callable[[Sequence[Conversation]], Measured], max_length: int
) -> Measured:
    """Measure conversations, among which may be the many samples of a long one.

    Each of those repeats all turns before its answer. The ones whose answer lies past `max_length` are estimated.
    """
    rows: list[list[Conversation]] = []
    for conversation in conversations:
        if rows and _goes_on(rows[-1][-1].messages, conversation.messages):
            rows[-1].append(conversation)
        else:
            rows.append([conversation])
    short = iter(measure([sample for row in rows if len(row) <= _FEW_SAMPLES for sample in row]))
    measured: Measured = []
    for row in rows:
        measured += _measure_long(row, measure, max_length) if len(row) > _FEW_SAMPLES else (next(short) for _ in row)
    return measured


def _goes_on(earlier: Sequence[Message], later: Sequence[Message]) -> bool:
    """The samples of one row hold the very same message objects."""
    return 1 < len(earlier) < len(later) and earlier[-2] is later[len(earlier) - 2]


def _measure_long(
    samples: Sequence[Conversation], measure: Callable[[Sequence[Conversation]], Measured], max_length: int
) -> Measured:
    """The last sample is always measured, since that finds a fault in any turn.

    A template may drop reasoning when a question or a final answer follows it, which moves later answers forward. So
    once an answer lies past `max_length`, all later ones do only if it directly follows a question.
    """
    measured: list[Layout] = []
    past: Layout | None = None  # of the sample before, if its answer lies past max_length
    for_good, labels, characters = False, 0, 1
    for before, sample in zip([samples[0], *samples], samples[:-1], strict=False):
        *context, answer = sample.messages[len(before.messages) :] or sample.messages
        only_calls = answer.extras.get("tool_calls") and all(message.role != "user" for message in context)
        if past and (for_good or only_calls):
            start = past.length + _characters(*context) * labels // characters
            end = start + 1 + _characters(answer) * labels // characters
            past = replace(past, length=end, label_spans=((start, end),), notices=(FOLLOWS_MAX_LENGTH,))
            measured.append(past)
            continue
        [layout] = measure([sample])
        if isinstance(layout, BadSampleError):
            return [layout] * len(samples)
        measured.append(layout)
        past = layout if layout.label_spans[0][0] >= max_length else None
        for_good = bool(context) and context[-1].role == "user"
        labels += sum(end - start for start, end in layout.label_spans)
        characters += _characters(answer)
    [last] = measure(samples[-1:])
    return [*(measured if isinstance(last, BadSampleError) else _leading_up_to(last, measured)), last]


def _leading_up_to(last: Layout, layouts: list[Layout]) -> list[Layout]:
    """Scale the final run of estimates, so that it ends where the last answer truly begins.

    They count all earlier reasoning, which the template may drop, and a report would then advise too high a length.
    """
    exact = max(place for place, layout in enumerate(layouts) if FOLLOWS_MAX_LENGTH not in layout.notices)
    first, goal = layouts[exact].label_spans[0][0], last.label_spans[0][0]
    if goal <= first:
        return layouts
    scaled = layouts[: exact + 1]
    for layout in layouts[exact + 1 :]:
        [(start, end)] = layout.label_spans
        moved = first + (start - first) * (goal - first) // (layouts[-1].length - first)
        scaled.append(replace(layout, length=moved + end - start, label_spans=((moved, moved + end - start),)))
    return scaled


def _characters(*messages: Message) -> int:
    return sum(len(text) for message in messages for text in message.texts())


def with_messages(conversation: Conversation, places: Container[int], messages: tuple[Message, ...]) -> Conversation:
    """Return the conversation with `messages` for its own at these places, and with only their names and boxes."""
    if (objects := conversation.objects) is None:
        return replace(conversation, messages=messages)
    all_names, all_boxes, all_images = iter(objects.names), iter(objects.boxes), count()
    names, boxes, images = [], [], []
    for place, message in enumerate(conversation.messages):
        tags = [tag[0] for text in message.texts() for tag in OBJECT_TAG.finditer(text)]
        own_names = [next(all_names) for tag in tags if tag == NAME_TAG]
        own_boxes = [next(all_boxes) for tag in tags if tag != NAME_TAG]
        own_images = [
            next(all_images) for part in message.parts if isinstance(part, MediaItem) and part.kind == "image"
        ]
        if place in places:
            names += own_names
            boxes += own_boxes
            images += own_images
    if any(box.image not in images for box in boxes):
        raise BadSampleError(
            "a box is on an image that only a later message brings, or an earlier one that its window leaves out, so "
            "the sample of that answer would lack the image. Move the image to the first question."
        )
    kept = Objects(tuple(names), tuple(replace(box, image=images.index(box.image)) for box in boxes))
    return replace(conversation, messages=messages, objects=kept if names or boxes else None)
