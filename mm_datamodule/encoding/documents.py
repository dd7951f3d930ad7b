"""Dividing a document that is longer than `max_length` into pieces, each of which is a sample.

Nothing predicts a sample's first token, so a later piece begins with the last token of the piece before, unlabelled:

    document   Once upon a time . ¶ The end . <eos>
    pieces     Once [upon a time . ¶]      ¶ [The end . <eos>]

A place in a text document counts its characters, and 1 for each media item. In a tokenised one it counts tokens.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby, takewhile
from typing import Any

import numpy as np

from mm_datamodule.encoding.conversations import ConversationEncoder
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.text.tokenised import TokenisedText
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, MediaItem, Message
from mm_datamodule.types.layout import Content, Layout, Piece

_PARAGRAPH_ENDS = ("\n\n", "\n\r\n")
_OTHER_ENDS = ("\n", ". ", "。", " ")  # the best first
_UP_TO_A_WORD = re.compile(r"\s{0,8}\S?")
_MARGIN = 16  # tokens; the end of an excerpt changes only the last few


class _IndivisibleError(Exception):
    """Some media item, or some character, is too long for a sample of its own."""


class Document:
    """A row of plain text, perhaps with media. Taking a piece out costs no more than the piece's own length."""

    def __init__(self, row: Conversation) -> None:
        self._row = row
        self.parts: list[str | MediaItem] = []
        for is_text, run in groupby(filter(None, row.messages[0].parts), lambda part: isinstance(part, str)):
            parts = list(run)
            self.parts += ["".join(map(str, parts))] if is_text else parts
        self.starts = list(accumulate((len(part) if isinstance(part, str) else 1 for part in self.parts), initial=0))
        self.size = self.starts[-1]

    def piece(self, piece: Piece) -> Conversation:
        context = Message("user", self._between(piece.context, piece.start), loss=False)
        body = replace(self._row.messages[0], parts=self._between(piece.start, piece.stop))
        messages = (context, body) if piece.start else (body,)
        return replace(self._row, messages=messages, is_piece=True, following=self._following(piece.stop))

    def part_at(self, place: int) -> int:
        return bisect_right(self.starts, place) - 1

    def _between(self, start: int, stop: int) -> tuple[str | MediaItem, ...]:
        numbers = range(self.part_at(start), min(self.part_at(stop - 1) + 1, len(self.parts))) if start < stop else ()
        placed = ((self.parts[number], self.starts[number]) for number in numbers)
        return tuple(part[max(start - at, 0) : stop - at] if isinstance(part, str) else part for part, at in placed)

    def _following(self, stop: int) -> str | None:
        """How white space is tokenised depends on what comes after it."""
        if stop >= self.size:
            return None
        number = self.part_at(stop)
        part, place = self.parts[number], stop - self.starts[number]
        found = isinstance(part, str) and part[place - 1 : place].isspace() and _UP_TO_A_WORD.match(part, place)
        return found[0] if found else ""


def measure_pieces(row: Conversation, encoder: ConversationEncoder, options: EncodeOptions) -> list[Layout]:
    """Return the layouts of a document's pieces, or none if it cannot be divided. Raises BadSampleError."""
    try:
        return list(_Divider(Document(row), encoder, options).layouts())
    except _IndivisibleError:
        return []


class _Divider:
    """Finds where each piece ends from the tokens of its bare text, and then measures it as it will be encoded."""

    def __init__(self, document: Document, encoder: ConversationEncoder, options: EncodeOptions) -> None:
        self._document, self._encoder, self._options = document, encoder, options
        self._tokenizer = encoder.writer.tokenizer
        self._room = options.max_length - len(self._tokenizer.start_ids)
        self._characters_a_token = 4.0
        self._item_tokens = cache(self._count_item)

    def layouts(self) -> Iterator[Layout]:
        context = start = 0
        max_length, room = self._options.max_length, self._room
        while start < self._document.size:
            next_context, stop = self._find_end(context, start, room)
            layout = self._measure(Piece(context, start, stop))
            if layout.length > max_length and layout.label_spans:  # as with the end token, or escaped tokens
                room = min(room - 1, room * max_length // layout.length)
            else:
                yield layout
                context, start, room = next_context, stop, self._room

    def _measure(self, piece: Piece) -> Layout:
        number = self._document.part_at(piece.start)
        item = self._document.parts[number]
        if isinstance(item, MediaItem) and piece.stop == piece.start + 1 < self._document.size:
            # With no text it has no label, so it is only counted as lost.
            tokens, nothing = self._item_tokens(number), Content(np.zeros(0, np.int64), ())
            return Layout(tokens, (), ((0, tokens, item.kind),), content=nothing, piece=piece)
        [layout] = self._encoder.measure([self._document.piece(piece)], self._options)
        if isinstance(layout, BadSampleError):
            raise layout
        return replace(layout, piece=piece)

    def _find_end(self, context: int, start: int, room: int) -> tuple[int, int]:
        """Return where the next piece's context begins, and where this one stops. Media go with the text after them."""
        parts, starts = self._document.parts, self._document.starts
        number, text_tokens, items = self._document.part_at(context), 0, list[int]()
        before_media: int | None = None  # the latest place, with text before it, at which media begin
        while number < len(parts):
            part, place = parts[number], starts[number]
            if isinstance(part, str):
                first, free = max(context - place, 0), room - text_tokens - self._media_tokens(items)
                tokens = self._tokenise(part, first, free)
                if tokens.length > free:
                    excerpt, done = part[first : first + tokens.read], max(start - place - first, 0)
                    span = _last_token(excerpt, tokens, done, free, room // 4, before_media is not None)
                    if span:
                        return place + first + span[0], place + first + span[1]
                    if before_media is None:
                        raise _IndivisibleError
                    return before_media, before_media
                number, text_tokens = number + 1, text_tokens + tokens.length
                continue
            run = list(takewhile(lambda n: isinstance(parts[n], MediaItem), range(number, len(parts))))
            if text_tokens + self._media_tokens(items + run) >= room:
                stop = place + self._items_left_behind(run, items, room - text_tokens, has_text=place > start)
                return stop, stop
            before_media = place if text_tokens > 1 else None
            number, items = number + len(run), items + run
        return self._document.size, self._document.size

    def _items_left_behind(self, run: list[int], earlier: list[int], room: int, *, has_text: bool) -> int:
        """Return how many items of a run that does not fit stay in this piece. The others begin the next."""
        if not has_text:
            if len(run) == 1:
                raise _IndivisibleError
            return 1
        if self._media_tokens(run) < self._room:
            return 0
        return sum(takewhile(bool, (self._media_tokens(earlier + run[: n + 1]) <= room for n in range(len(run)))))

    def _tokenise(self, text: str, first: int, wanted: int) -> TokenisedText:
        """Tokenise the text from `first` on, to its end or until there are more than `wanted` tokens."""
        while True:
            characters = int((max(wanted, 0) + 2 * _MARGIN) * self._characters_a_token)
            [tokens] = self._tokenizer.encode([text[first : first + characters]])
            if first + characters >= len(text):
                return tokens
            self._characters_a_token = 1.1 * characters / max(tokens.length, 1)
            if tokens.length > max(wanted, 0) + _MARGIN:
                return tokens

    def _media_tokens(self, numbers: Sequence[int]) -> int:
        parts = self._document.parts
        images = sum(self._item_tokens(n) for n in numbers if getattr(parts[n], "kind", None) == "image")
        others = sum(map(self._item_tokens, numbers)) - images
        return others + min(images, self._options.image.max_tokens or images)

    def _count_item(self, number: int) -> int:
        item = self._document.parts[number]
        assert isinstance(item, MediaItem)
        [planned] = self._encoder.media.plan([item], self._options)
        return self._encoder.media.tokens_alone(planned.kind, planned.view)


def _last_token(
    text: str, tokens: TokenisedText, done: int, most: int, near: int, may_end_earlier: bool
) -> tuple[int, int] | None:
    """Return the characters of the token after which a piece best ends: one of the `near` last among the first `most`.

    It lies past the first `done` characters. None means that the piece should end before this text.
    """
    if most < 1:
        return None
    chars: Any = tokens.encoding.token_to_chars
    low, high = max(chars(max(most - 1 - near, 0))[0], done + 1), chars(most - 1)[1]
    keeps_little = may_end_earlier and most < near  # it would part media from the text that they belong to
    ends = _PARAGRAPH_ENDS if keeps_little else (*_PARAGRAPH_ENDS, *_OTHER_ENDS)
    places = (place + len(end.rstrip(" ")) for end in ends if (place := text.rfind(end, low, high)) >= 0)
    stop = next(places, None if keeps_little else high)
    count = 0 if stop is None else min(tokens.tokens_before(stop), most)
    while count and chars(count)[0] < chars(count - 1)[1]:  # a character may take several tokens
        count -= 1
    if not count or chars(count - 1)[1] <= done:
        return None
    first, last = chars(count - 1)
    return min(first, last - 1), last
