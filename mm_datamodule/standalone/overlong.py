"""What the packing wrapper does with a sample that is too long."""

import warnings
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mm_datamodule.errors import DataError
from mm_datamodule.types.sample import Sample

Overlong: TypeAlias = Literal["auto", "truncate", "drop", "raise"]
_MOST_LOST = 0.01  # of the labels
_ENOUGH_CUTS = 20  # so that a few long samples near the start do not stop the run


@dataclass
class LengthLimit:
    max_length: int
    overlong: Overlong
    _labels: int = 0
    _lost_labels: int = 0
    _cuts: int = 0

    def fit(self, sample: Sample) -> Sample | None:
        """Return the sample at a length that fits, or None if it is dropped."""
        self._labels += sample.label_tokens
        if len(sample) <= self.max_length:
            return sample
        if self.overlong == "raise":
            raise DataError(
                f"A sample has {len(sample):,} tokens, and max_length is {self.max_length:,}. Raise max_length, or set "
                'overlong to "truncate" or "drop".'
            )
        if self.overlong == "drop":
            return None
        cut = sample.cut(self.max_length)
        self._count_cut(sample.label_tokens - cut.label_tokens)
        if cut.label_tokens:
            return cut
        warnings.warn(
            f"Cutting to {self.max_length} tokens, with media kept whole, leaves some samples with no label. They are "
            "dropped, and counted in dropped_samples. Raise max_length to keep them.",
            stacklevel=1,
        )
        return None

    def _count_cut(self, lost_labels: int) -> None:
        self._cuts += 1
        self._lost_labels += lost_labels
        if self.overlong == "auto" and self._cuts >= _ENOUGH_CUTS and self._lost_labels > _MOST_LOST * self._labels:
            raise DataError(
                f"Cutting {self._cuts:,} samples to max_length={self.max_length} has lost "
                f"{self._lost_labels / self._labels:.1%} of the labels so far. Raise max_length, or accept the loss "
                'with overlong="truncate".'
            )
