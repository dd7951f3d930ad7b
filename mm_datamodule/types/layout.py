"""Where a sample's labels and media lie, in numbers alone, and where a sample is cut."""

from dataclasses import dataclass, field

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

    def cut_length(self, max_length: int) -> int:
        """Return how many tokens are kept under `max_length`, by the same rule as `cut_lengths`."""
        return min(self.length, max_length, *(start for start, end, _ in self.media_spans if start < max_length < end))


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
