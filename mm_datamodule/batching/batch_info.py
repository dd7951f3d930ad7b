"""A batch's bookkeeping, which travels beside it and never in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from mm_datamodule.batching.loss_use import LossUse, Objective
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.bad_rows import BadRow


@dataclass(frozen=True, kw_only=True, slots=True)
class SampleInfo:
    id: str = ""  # the row's: 16 hexadecimal digits that follow from what it says, as `exclude` takes them
    dataset: str
    index: int  # the row's place in its dataset, from 0
    file: str
    row: int  # as messages name it: from 1, and in JSONL the line
    tokens: int
    label_tokens: int
    part: int = 0  # which of its row's samples it is, from 0, where a row has several
    shared_tokens: int = 0  # its first tokens that an earlier sample of the pack computes
    group: int = 0  # counts from 0 in its micro-batch. A pair's sides, or a row's rated answers, have the same
    reward: float | None = None  # of a rated answer
    preferred: bool | None = None  # a pair is two consecutive samples: the chosen one, and then the rejected one
    digest: int = 0  # in preference data: 64 bits for its tokens and its decoded media
    # What multiplies each label's loss, as runs of (labels, weight) in the labels' order. None if all weights are 1.
    label_weights: tuple[tuple[int, float], ...] | None = None
    references: tuple[str, ...] = ()  # of a prompt: the accepted texts of the answer that was taken off, if any
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # those that the dataset's `keep` names


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchInfo:
    """What `batch_info(batch_idx)` returns. Fillers are in none of the counts."""

    samples: tuple[SampleInfo, ...]  # in the batch's order
    slots: int  # the budget of a pack, or the size of a padded batch
    cost: float  # the modelled compute
    skipped: tuple[BadRow, ...] = ()  # rows that failed as they were loaded
    wait_seconds: float = 0.0  # how long the training process waited for it
    # Where each sample's own tokens begin in `labels.flatten()`. None if a user's collator has rearranged the labels.
    starts: tuple[int, ...] | None = None
    # What the micro-batch's summed loss is divided by, if that is not the batch's `num_items_in_batch`. Like that, it
    # is the whole step's total, less the divisions that come later. It may count pairs or rated answers.
    divisor: float | None = None
    chosen_divisor: float | None = None  # the same for a loss on the labels of the chosen answers
    rated: bool = False  # whether the data is of rated answers, even if this batch holds only fillers
    weighted: bool = False  # whether the run has loss weights or another `loss_mean`, even if this batch shows none
    context_parallel: int = 1  # how many ranks have this batch, and split it between them
    micro_batches: tuple[Self, ...] = ()  # each one's own info, if the batch is a list of micro-batches
    use: LossUse = field(default_factory=LossUse, repr=False, compare=False)  # shared by all batches of a run

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)

    @property
    def label_tokens(self) -> int:
        return sum(sample.label_tokens for sample in self.samples)

    @property
    def shared_tokens(self) -> int:
        """Those of `tokens` that take no slot, since they are computed once for several samples."""
        return sum(sample.shared_tokens for sample in self.samples)

    @property
    def has_pairs(self) -> bool:
        """Whether it is preference data, even if it holds only fillers."""
        return self.chosen_divisor is not None or any(sample.preferred is not None for sample in self.samples)

    @property
    def objective(self) -> Objective:
        return "rated" if self.rated else "preference" if self.has_pairs else "sft"

    @property
    def has_weights(self) -> bool:
        return self.weighted or any(sample.label_weights for sample in self.samples)

    def sample_weights(self) -> Tensor:
        """Return the `loss_weight` of each answer's row, on the CPU. A step on weighted rated rows must ask for it."""
        if self.objective == "sft":
            raise ConfigError("In supervised data each label may have a weight of its own. Use batch_loss.")
        self.use.applies_weights = True
        weights = [sample.label_weights[0][1] if sample.label_weights else 1.0 for sample in self.samples]
        return torch.tensor(weights, dtype=torch.float32, device="cpu")

    def pair_weights(self) -> Tensor:
        """Return each pair's `loss_weight`, on the CPU. A training step on weighted pairs must ask for them."""
        return self.sample_weights()[::2]

    @classmethod
    def join(cls, infos: Sequence[Self], **shared: Any) -> Self:
        """Return the info of a list of micro-batches. `shared` has the fields that it has in common with them."""
        return cls(
            samples=tuple(sample for info in infos for sample in info.samples),
            slots=sum(info.slots for info in infos),
            cost=sum(info.cost for info in infos),
            skipped=tuple(row for info in infos for row in info.skipped),
            rated=any(info.rated for info in infos),
            weighted=any(info.weighted for info in infos),
            micro_batches=tuple(replace(info, **shared) for info in infos),
            **shared,
        )
