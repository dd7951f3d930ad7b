"""Batches that make the model compute logits only where there is a label."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_datamodule.encoding.miniature import IGNORE_LOGITS_TO_KEEP, takes_logits_to_keep
from mm_datamodule.types.sample import IGNORED


class LabelLogits:
    """Adds `logits_to_keep` and `shift_labels` to a batch. The logits then come in the labels' order."""

    def __init__(self, config: Any) -> None:
        # A stock model that ignores `logits_to_keep` must not get `shift_labels`, which would not match its logits.
        self._adds_targets = config is None or takes_logits_to_keep(config)
        self.is_possible = self._adds_targets or config.model_type in IGNORE_LOGITS_TO_KEEP

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        has_own = "logits_to_keep" in batch or "shift_labels" in batch
        if has_own or not self.is_possible or not isinstance(batch.get("labels"), Tensor):
            return batch
        targets = next_labels(batch["labels"])
        keep = targets != IGNORED
        keep[0, -1:] |= ~keep.any()  # a filler keeps one logit, so that the output layer still gets a gradient
        if len(keep) == 1:
            keep = keep[0].nonzero()[:, 0]
        return batch | {"logits_to_keep": keep} | ({"shift_labels": kept(targets, keep)} if self._adds_targets else {})


def next_labels(labels: Tensor) -> Tensor:
    """Return, for each position, the label that it predicts."""
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def kept(values: Tensor, keep: Tensor) -> Tensor:
    """Select from `[rows, width, ...]` by `logits_to_keep`: the positions in a pack, or a mask over a padded batch."""
    return values[keep][None] if keep.dtype == torch.bool else values[:, keep]
