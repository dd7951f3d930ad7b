"""Making one conversation for each answer, so that each is trained in the context that it has at inference."""

from dataclasses import replace

from mm_datamodule.encoding.text.writer import says_something
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.boxes import NAME_TAG, OBJECT_TAG
from mm_datamodule.types.conversation import Conversation


def up_to_each_answer(conversation: Conversation) -> list[Conversation]:
    """Return the conversation up to each answer that is trained. One with no such answer is returned as it is."""
    ends = [
        place + 1
        for place, message in enumerate(conversation.messages)
        if message.role == "assistant" and message.loss and says_something(message)
    ]
    return [_first_messages(conversation, end) for end in ends] if ends and not conversation.plain else [conversation]


def _first_messages(conversation: Conversation, count: int) -> Conversation:
    start = replace(conversation, messages=conversation.messages[:count])
    if (objects := conversation.objects) is None:
        return start
    tags = [tag[0] for message in start.messages for text in message.texts() for tag in OBJECT_TAG.finditer(text)]
    names = tags.count(NAME_TAG)
    boxes = objects.boxes[: len(tags) - names]
    if any(box.image >= sum(item.kind == "image" for item in start.media) for box in boxes):
        raise BadSampleError(
            f"a box in the first {count} messages is on an image that only a later message brings, so under "
            'train_on="each_answer" its sample would lack the image. Move the image before the box.'
        )
    return replace(start, objects=replace(objects, names=objects.names[:names], boxes=boxes) if tags else None)
