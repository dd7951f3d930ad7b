"""The text that goes to the tokenizer, and how its places in characters become places in tokens."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.encoding.text.tokenised import TokenisedText
from mm_datamodule.encoding.text.tokens import BREAK, SEAM, MediaTokens, Span
from mm_datamodule.types.notices import Notice


@dataclass(frozen=True, slots=True)
class PreparedText:
    """A conversation that is ready to tokenise. The index and the loader both work from it, so they always agree."""

    text: str
    labelled: list[Span]  # in characters
    start_ids: list[int]  # what the tokenizer puts before the text, such as BOS
    notices: tuple[Notice, ...] = ()
    media: Sequence[tuple[int, MediaTokens]] = ()  # each item, and the character at which its short text starts
    weights: Sequence[float] = ()  # one for each of `labelled`, unless they are all 1
    lookahead: int = 0  # characters at the end that are tokenised with the text, but are not in the sample

    def unescaped(self) -> "PreparedText":
        """Let the escaped tokens be tokens after all. It is safe once the answers have been found."""
        text, labelled, _ = self._replace([(found.span(), "") for found in re.finditer(BREAK, self.text)])
        return replace(self, text=text, labelled=labelled)

    def with_seam(self, place: int) -> "PreparedText":
        """Keep the tokens before `place` as they would be if the text ended there."""
        text, labelled, _ = self._replace([((place, place), SEAM)])
        return replace(self, text=text, labelled=labelled)

    def with_ends(self, changes: Sequence[tuple[Span, str]], trained: Sequence[bool]) -> "PreparedText":
        """Replace each span with its text. One that is `trained` is labelled, with the weight of the labels before."""
        text, labelled, starts = self._replace(changes)
        ends = [(start, start + len(new)) for start, (_, new) in zip(starts, changes, strict=True)]
        added = list(compress(ends, trained))
        if not self.weights:
            return replace(self, text=text, labelled=sorted([*subtract_spans(labelled, ends), *added]))
        weighted = [(span, self.weights[max(bisect_left(labelled, (span[0], 0)) - 1, 0)]) for span in added]
        for span, weight in zip(labelled, self.weights, strict=True):
            weighted += [(piece, weight) for piece in subtract_spans([span], ends)]
        spans, weights = zip(*sorted(weighted), strict=True)
        return replace(self, text=text, labelled=list(spans), weights=weights)

    def with_media(self, places: Sequence[tuple[Span, MediaTokens]]) -> "PreparedText":
        """Replace each of these spans, where the template wrote a placeholder, with the short text of its item."""
        text, labelled, starts = self._replace([(span, item.short_text + item.gap) for span, item in places])
        media = [(start, item) for start, (_, item) in zip(starts, places, strict=True)]
        return PreparedText(text, labelled, self.start_ids, self.notices, media, self.weights, self.lookahead)

    def token_spans(self, tokens: TokenisedText) -> tuple[int, list[Span], list[Span]]:
        """Return the sample's length, its label spans and the span of each media item, all in tokens."""
        shifts = [len(self.start_ids)]  # how many tokens the tokenizer did not see, before each item and in all
        starts: list[int] = []
        media: list[Span] = []
        for char, item in self.media:
            start = tokens.first_token(char) + shifts[-1]
            starts.append(char)
            shifts.append(shifts[-1] + item.omitted)
            end = tokens.tokens_before(char + len(item.short_text)) + shifts[-1]
            media.append((max(start, media[-1][1]) if media else start, end))  # two items' edges may share a token
        labels = [
            (
                tokens.first_token(a) + shifts[bisect_left(starts, a)],
                tokens.tokens_before(b) + shifts[bisect_left(starts, b)],
            )
            for a, b in self.labelled
            if a < b
        ]
        length = tokens.tokens_before(len(self.text) - self.lookahead) if self.lookahead else tokens.length
        return length + shifts[-1], subtract_spans(labels, [(0, 1), *media]), media

    def weight_spans(self, tokens: TokenisedText) -> list[tuple[int, int, float]]:
        """Return the spans, in tokens, of the labels whose weight is not 1, each with that weight."""
        by_weight: dict[float, list[Span]] = {}
        for span, weight in zip(self.labelled, self.weights, strict=False):
            by_weight.setdefault(weight, []).append(span)
        by_weight.pop(1.0, None)
        return [
            (*span, weight)
            for weight, spans in by_weight.items()
            for span in replace(self, labelled=spans).token_spans(tokens)[1]
        ]

    def input_ids(self, tokens: TokenisedText, items: int, length: int) -> NDArray[np.int64]:
        """Return the first `length` ids, which hold the first `items` media items."""
        text_ids = np.array(tokens.ids, np.int64)
        parts, done = [np.array(self.start_ids, np.int64)], 0
        for char, item in self.media[:items]:
            anchor = tokens.first_token(char + item.anchor) + 1
            parts += [text_ids[done:anchor], np.repeat(item.ids, item.counts)]
            done = anchor
        return np.concatenate([*parts, text_ids[done:length]])[:length]

    def _replace(self, changes: Sequence[tuple[Span, str]]) -> tuple[str, list[Span], list[int]]:
        """Return the text with each span replaced, the labelled spans in it, and where each new piece starts."""
        pieces, firsts, starts, growth, done = [], [], [], [0], 0
        for (first, last), new in changes:
            pieces += [self.text[done:first], new]
            firsts.append(first)
            starts.append(first + growth[-1])
            growth.append(growth[-1] + len(new) - (last - first))
            done = last
        labelled = [(a + growth[bisect_left(firsts, a)], b + growth[bisect_left(firsts, b)]) for a, b in self.labelled]
        return "".join(pieces) + self.text[done:], labelled, starts


def subtract_spans(spans: Iterable[Span], holes: Sequence[Span]) -> list[Span]:
    """Remove sorted holes from sorted spans, and join spans that touch: (0, 9) less (2, 4) is (0, 2) and (4, 9)."""
    left: list[Span] = []

    def keep(start: int, end: int) -> None:
        if start < end:
            left.append((left.pop()[0] if left and left[-1][1] >= start else start, end))

    passed = 0  # the holes that end before the current span
    for start, end in spans:
        while passed < len(holes) and holes[passed][1] <= start:
            passed += 1
        hole = passed
        while hole < len(holes) and holes[hole][0] < end:
            keep(start, holes[hole][0])
            start, hole = max(start, holes[hole][1]), hole + 1
        keep(start, end)
    return left
