"""A text's tokens, and the way from a place in characters to a place in tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from tokenizers import Encoding

_FEW_TOKENS = 2048  # up to here, the tokenizer's own linear search is faster than bisecting in Python


class TokenisedText:
    """The tokens of a text's first `read` characters. Places in the rest are estimated at the same rate."""

    __slots__ = ("_count", "encoding", "length", "read", "seams")

    def __init__(self, encoding: Encoding, read: int, characters: int, seams: Sequence[int] = ()) -> None:
        self.encoding, self.read, self._count = encoding, read, len(encoding)
        self.seams = seams  # the places in `encoding` that only keep their neighbours apart, and are no tokens
        self.length = self._count - len(seams) if read == characters else self._estimate(characters)  # in tokens

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.encoding.ids
        for place in reversed(self.seams):
            del ids[place]
        return ids

    def first_token(self, char: int) -> int:
        """Return the first token that reaches past `char`."""
        return self._estimate(char) if char >= self.read else self._without_seams(self._first_place(char))

    def tokens_before(self, char: int) -> int:
        """Count the tokens that start before `char`."""
        if char > self.read:
            return self._estimate(char)
        place = self._first_place(char - 1)
        while (span := self.encoding.token_to_chars(place)) and span[0] < char:  # a character may take several tokens
            place += 1
        return self._without_seams(place)

    def _first_place(self, char: int) -> int:
        token: int | None = self.encoding.char_to_token(char) if self._count <= _FEW_TOKENS else None
        if token is not None:
            return token
        # Offsets may leave out white space, so a token may be empty, and no token may hold the character.
        chars: Any = self.encoding.token_to_chars
        first = token = bisect_left(range(self._count), True, key=lambda n: chars(n)[1] > char or chars(n)[0] >= char)
        while (span := chars(token)) and span[1] <= char:
            token += 1
        return token if span and span[0] <= char else first

    def _without_seams(self, place: int) -> int:
        return place - bisect_left(self.seams, place)

    def _estimate(self, char: int) -> int:
        return -(-char * (self._count - len(self.seams)) // max(1, self.read))
