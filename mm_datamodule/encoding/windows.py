"""Dividing a conversation that is longer than `max_length` into windows, so that every answer is trained once.

Each window has the turns up to the first question, then as many whole recent turns as fit, and then its own answers:

    conversation   system q1 a1 q2 a2 q3 a3 q4 a4 q5 a5
    windows        system q1 [a1] q2 [a2] q3 [a3]      system q1 q3 a3 q4 [a4] q5 [a5]

A later window's own answers take at most half of the room, unless one alone needs more, so each has recent context.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from mm_datamodule.encoding.conversations import ConversationEncoder
from mm_datamodule.encoding.each_answer import as_history, with_messages
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.text.writer import is_trained
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, MediaItem, Message
from mm_datamodule.types.layout import Layout, Piece


class Windows:
    """A conversation's windows. The places of a `Piece` count its messages."""

    def __init__(self, row: Conversation, encoder: ConversationEncoder) -> None:
        self._row, self._encoder = row, encoder
        self._roles = roles = [message.role for message in row.messages]
        question = roles.index("user") if "user" in roles else 0
        self._pinned = next((place for place in range(question, len(roles)) if roles[place] == "assistant"), len(roles))

    def piece(self, piece: Piece) -> Conversation:
        """Of the turns that are left out, system turns stay, and so does the question that the context works on."""
        roles, left_out = self._roles, range(self._pinned, piece.context)
        if piece.stop > len(roles):
            raise BadSampleError("it has changed since it was indexed, and now has fewer turns.")
        kept = [place for place in left_out if roles[place] == "system"]
        if left_out and roles[piece.context] == "assistant":
            kept += [place for place in left_out if roles[place] == "user"][-1:]
        places = [*range(min(self._pinned, piece.stop)), *sorted(kept), *range(piece.context, piece.stop)]
        own = self._row.messages
        messages = tuple(as_history(own[place]) if place < piece.start else own[place] for place in places)
        window = replace(with_messages(self._row, set(places), messages), is_piece=True)
        if left_out and self._encoder.needs_alternating_turns:
            return replace(window, messages=tuple(_with_questions_joined(messages)))
        return window

    def layouts(self, parts: Sequence[Conversation], first_label: int, options: EncodeOptions) -> Iterator[Layout]:
        """Measure the windows. If the row has several `parts`, one for each answer, it has as many windows.

        An answer that fits in no window gets one that is too long, by which it is counted as lost.
        """
        trained = self._row if len(parts) > 1 else parts[0]
        answers = [place for place, message in enumerate(trained.messages) if is_trained(message)]
        beginnings, max_length = self._beginnings(), options.max_length
        half = (first_label + max_length) // 2

        @cache
        def measure(piece: Piece) -> Layout:
            [layout] = self._encoder.measure([self.piece(piece)], options)
            if isinstance(layout, BadSampleError):
                raise layout
            return replace(layout, piece=piece)

        def fit(contexts: Sequence[int], start: int, lasts: Sequence[int], room: int, guess: int) -> int:
            """Return how many of the windows fit, which grow either by their context or by their last answer."""
            pieces = [Piece(context, start, last + 1) for context in contexts for last in lasts]
            return _how_many(lambda count: measure(pieces[count - 1]).label_spans[-1][1] <= room, len(pieces), guess)

        done, count, turns, seen = 0, 1, 0, 0
        while done < len(answers):
            start = answers[done]
            contexts = beginnings[: max(bisect_left(beginnings, start), 1)][::-1]
            if len(parts) == 1:
                context, room = (contexts[0], half) if done else (self._pinned, max_length)
                count = max(fit([context], start, answers[done:], room, count), 1)
            last = answers[done + count - 1]
            turns = fit(contexts, start, [last], max_length, turns)
            layout = measure(Piece(contexts[max(turns - 1, 0)], start, last + 1))
            yield layout if turns else self._with_media_from(seen, last + 1, layout)
            done, seen = done + count, last + 1
            measure.cache_clear()

    def _beginnings(self) -> list[int]:
        """Return where a context may begin: at a question or after a tool's results, so a result has its call."""
        roles = self._roles
        later = range(self._pinned + 1, len(roles))
        turns = (("assistant", "user"), ("tool", "user"), ("system", "user"), ("tool", "assistant"))
        return [self._pinned, *(place for place in later if (roles[place - 1], roles[place]) in turns)]

    def _with_media_from(self, start: int, stop: int, lost: Layout) -> Layout:
        """A window that is lost takes with it only the media that no window before it has."""
        items = sum(isinstance(part, MediaItem) for message in self._row.messages[start:stop] for part in message.parts)
        return replace(lost, media_spans=lost.media_spans[-items:] if items else ())


def _how_many(fits: Callable[[int], bool], most: int, guess: int) -> int:
    """Return the highest count up to `most` that fits, or 0. Each try is costly, so the search spreads from `guess`."""
    low, high, step = 0, most + 1, 1
    count = min(max(guess, 1), most)
    while high - low > 1:
        if fits(count):
            low, count = count, count + step
        else:
            high, count = count, count - step
        step *= 2
        if not low < count < high:
            count = (low + high) // 2
    return low


def _with_questions_joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "user":
            joined[-1] = replace(joined[-1], parts=(*joined[-1].parts, "\n\n", *message.parts))
        else:
            joined.append(message)
    return joined
