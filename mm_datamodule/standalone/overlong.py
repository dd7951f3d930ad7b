"""What the packing wrapper does with a sample that is too long. The rules are the DataModule's for tokenised rows."""

import torch.distributed as dist

from mm_datamodule.batching.lockstep import rank_count
from mm_datamodule.encoding.token_documents import is_document, piece_of, token_pieces
from mm_datamodule.errors import DataError
from mm_datamodule.types.overlong import LengthLoss, LossPolicy, Overlong
from mm_datamodule.types.sample import Sample

_SUBJECT = "The loader's samples"
_OTHER_WAYS = 'To accept the loss, set overlong="truncate" or "drop".'


class LengthLimit:
    def __init__(self, max_length: int, overlong: Overlong, pad_to_multiple_of: int) -> None:
        self._max_length, self._overlong, self._loss = max_length, overlong, LengthLoss()
        self._policy = LossPolicy(
            overlong=overlong, max_length=max_length, pad_to_multiple_of=pad_to_multiple_of, other_ways=_OTHER_WAYS
        )

    def fit(self, sample: Sample) -> list[Sample]:
        """Return the sample at a length that fits, or its pieces, or nothing if it is dropped."""
        self._loss.labels += sample.label_tokens
        self._loss.media += len(sample.media)
        if len(sample) <= self._max_length:
            return [sample]
        if self._overlong == "raise":
            raise DataError(
                f"A sample has {len(sample):,} tokens, and max_length is {self._max_length:,}. Raise max_length, or "
                'set overlong to "auto" or "drop".'
            )
        if self._overlong == "drop":
            return []
        layout, is_auto = sample.layout(), self._overlong == "auto"
        places = token_pieces(layout, self._max_length) if is_auto and is_document(layout) else []
        length = layout.cut_length(self._max_length, whole_answers=is_auto)
        fitted = [piece_of(sample, place) for place in places] or [sample.cut(length)]
        fitted = [one for one in fitted if one.label_tokens]
        spans = () if places else zip(layout.label_spans, layout.answer_ends(), strict=True)
        lost = [(need, end - start) for (start, end), need in spans if need > length]
        for need, labels in lost:
            self._loss.needs[need] += labels
            self._loss.lost_labels += labels
        self._loss.rows += bool(lost)
        self._loss.lost_media += len(sample.media) - sum(len(one.media) for one in fitted)
        self._policy.enforce(_SUBJECT, self._loss, so_far=True)
        return fitted

    def end_pass(self, group: "dist.ProcessGroup | None") -> None:
        """Judge all that the ranks have met. All must call this together."""
        losses = [self._loss] * rank_count(group)
        if len(losses) > 1:
            dist.all_gather_object(losses, self._loss, group)
        self._policy.enforce(_SUBJECT, LengthLoss.total(losses))
