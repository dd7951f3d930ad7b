"""Where a sample's labels and media lie, in numbers alone, and where a sample is cut."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.notices import Notice

# A layout with this notice holds only under the `max_length` with which it was measured.
FOLLOWS_MAX_LENGTH = Notice("follows max_length", "fact")


@dataclass(frozen=True, slots=True, eq=False)
class Content:
    """What a sample begins with, as far as is needed to find others that begin alike."""

    ids: NDArray[np.int64]
    media: tuple[int, ...]  # 64 bits for each item among the ids, equal for items that the model sees alike
    salts: NDArray[np.uint64] | None = None  # for each token, a digest of what else the model is given with it


class Piece(NamedTuple):
    """Where one sample of a long row lies in that row: in characters, tokens or messages, as the row is divided."""

    context: int  # from here on it repeats what an earlier piece has, with no labels
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Layout:
    """One uncut sample. Spans are half-open, in tokens, and in order."""

    length: int
    label_spans: tuple[tuple[int, int], ...]  # never holds position 0, which nothing predicts
    media_spans: tuple[tuple[int, int, MediaKind], ...]  # a whole item each, with the tokens that wrap it
    # The encoder's own. A stream's checkpoint holds a digest of repr(layout), so they stay out of that.
    notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)
    highest_id: int = field(default=0, repr=False, compare=False)  # of its tokens
    content: Content | None = field(default=None, repr=False, compare=False)  # only where prefixes are to be shared
    piece: Piece | None = field(default=None, repr=False, compare=False)
    # The undivided length, in a row whose layouts are others under a max_length below it. Otherwise 0.
    divisible_length: int = field(default=0, repr=False, compare=False)

    def cut_length(self, max_length: int, *, whole_answers: bool = False) -> int:
        """Return how many tokens are kept under `max_length`, as `cut_lengths` or `whole_answer_lengths` does."""
        if self.length <= max_length:
            return self.length
        if whole_answers:
            return max((end for end in self.answer_ends() if end <= max_length), default=0)
        return self.cut_outside_media(max_length)

    def cut_outside_media(self, place: int) -> int:
        return min((start for start, end, _ in self.media_spans if start < place < end), default=place)

    def answer_ends(self) -> list[int]:
        tables = ([(0, *span[:2]) for span in spans] for spans in (self.label_spans, self.media_spans))
        ends: list[int] = answer_ends(*(np.array(table, np.int32).reshape(-1, 3) for table in tables)).tolist()
        return ends


def cut_lengths(
    lengths: ArrayLike, span_owners: ArrayLike, span_starts: ArrayLike, span_ends: ArrayLike, max_length: int
) -> NDArray[np.int32]:
    """What is left of each sample under `max_length`: a cut that would split a media item moves to its start.

    Media span `i` covers `span_starts[i]:span_ends[i]` of sample `span_owners[i]`.
    """
    kept: NDArray[np.int32] = np.minimum(lengths, max_length).astype(np.int32)
    owners, starts, ends = (np.asarray(values, np.int64) for values in (span_owners, span_starts, span_ends))
    split = (starts < max_length) & (ends > max_length)
    np.minimum.at(kept, owners[split], starts[split])
    return kept


def whole_answer_lengths(
    lengths: NDArray[np.int32], label_spans: NDArray[np.int32], media_spans: NDArray[np.int32], max_length: int
) -> NDArray[np.int32]:
    """What is left of each sample if a long one ends after its last whole answer that fits. That may be nothing."""
    too_long = lengths > max_length
    kept = np.where(too_long, np.int32(0), lengths)
    if too_long.any():
        spans = label_spans[too_long[label_spans[:, 0]]]
        ends = answer_ends(spans, media_spans)
        np.maximum.at(kept, spans[:, 0], ends * (ends <= max_length))
    return kept


def answer_ends(label_spans: NDArray[np.int32], media_spans: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return where each label span's answer ends. Where a media item breaks the labels off, the answer goes on.

    A span is its sample, its start and its end.
    """
    owners, _, ends = label_spans.T
    media_starts = media_spans[:, 0].astype(np.int64) << 32 | media_spans[:, 1]
    goes_on = np.isin(owners.astype(np.int64) << 32 | ends, media_starts) & (np.diff(owners, append=-1) == 0)
    lasts = np.flatnonzero(~goes_on)
    found: NDArray[np.int32] = ends[lasts[np.searchsorted(lasts, np.arange(len(ends)))]]
    return found
