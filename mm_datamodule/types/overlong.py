"""What `max_length` costs some data, and when that stops a run. Indexes, streams and the wrapper all ask here."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from mm_datamodule.errors import DataError
from mm_datamodule.types.text import counted

Overlong: TypeAlias = Literal["auto", "window", "truncate", "drop", "raise"]
USUAL_MOST_LOST = 0.01
_ENOUGH_ROWS = 20  # that lose labels, so that a few long rows near the start of a stream do not stop it


def keeps_answers_whole(overlong: Overlong) -> bool:
    """Under these settings documents also go on in further samples, and a large loss stops the run."""
    return overlong in ("auto", "window")


@dataclass(kw_only=True)
class LengthLoss:
    """The labels and media items of some rows, and how many of them are lost for the rows' length."""

    labels: int = 0
    lost_labels: int = 0
    media: int = 0
    lost_media: int = 0
    lost_in_documents: int = 0  # those of the lost media that no piece has room for, which costs no label
    rows: int = 0  # that lose labels
    needs: Counter[int] = field(default_factory=Counter)  # the lost labels, by the max_length that would keep them

    def __iadd__(self, other: "LengthLoss") -> Self:
        for name in ("labels", "lost_labels", "media", "lost_media", "lost_in_documents", "rows"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.needs.update(other.needs)
        return self

    @staticmethod
    def total(parts: Iterable["LengthLoss"]) -> "LengthLoss":
        total = LengthLoss()
        for part in parts:
            total += part
        return total

    @property
    def label_share(self) -> float:
        return self.lost_labels / max(self.labels, 1)

    @property
    def media_share(self) -> float:
        return self.lost_media / max(self.media, 1)

    def least_max_length(self, most_lost: float) -> int:
        """Return the shortest max_length that loses no more than this share of the labels."""
        lost = 0
        for length in sorted(self.needs, reverse=True):
            lost += self.needs[length]
            if lost > most_lost * self.labels:
                return length
        return 0


def lost_shares(labels: float, media: float) -> str:
    """Return such as "3.4% of the labels and 1.0% of the media", or nothing if nothing is lost."""
    shares = {"labels": labels, "media": media}
    return " and ".join(f"{_percent(share)} of the {what}" for what, share in shares.items() if share)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


@dataclass(frozen=True, kw_only=True)
class LossPolicy:
    overlong: Overlong
    max_length: int
    most_lost: float = USUAL_MOST_LOST
    pad_to_multiple_of: int = 1
    other_ways: str  # sentences on how to go on without a higher max_length

    def enforce(self, subject: str, loss: LengthLoss, *, so_far: bool = False, example: str = "") -> None:
        """Raise if `subject` loses too many labels or media. With `so_far`, more of its rows are still to come."""
        if not keeps_answers_whole(self.overlong):
            return
        fewest = _ENOUGH_ROWS if so_far else 0
        if loss.lost_in_documents > max(self.most_lost * loss.media, fewest):
            raise DataError(
                f"{subject}: max_length={self.max_length} loses {lost_shares(loss.label_share, loss.media_share)}"
                f"{' so far' * so_far}. A document has more media in a row than fit in a sample with their text.\n"
                "Raise max_length, or fit them with image.max_tokens or video.max_tokens. To accept the loss, raise "
                f"max_bad_fraction from {self.most_lost}."
            )
        if loss.label_share <= self.most_lost or loss.rows < fewest:
            return
        target, multiple = min(self.most_lost, USUAL_MOST_LOST), self.pad_to_multiple_of
        length = math.ceil(loss.least_max_length(target) / multiple) * multiple
        lines = [
            f"{subject}: max_length={self.max_length} loses {lost_shares(loss.label_share, loss.media_share)}"
            f"{' so far' * so_far}, in {counted(loss.rows, 'row')}. An answer is trained whole or not at all.",
            example and f"  {example}",
            f"Raise max_length to {length}, which would keep {100 * (1 - target):g}% of the labels. {self.other_ways}",
        ]
        raise DataError("\n".join(filter(None, lines)))
