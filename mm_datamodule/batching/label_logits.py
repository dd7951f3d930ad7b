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
        keep = label_positions(targets)
        return batch | {"logits_to_keep": keep} | ({"shift_labels": kept(targets, keep)} if self._adds_targets else {})


def next_labels(labels: Tensor) -> Tensor:
    """Return, for each position, the label that it predicts."""
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def label_positions(targets: Tensor, most: int | None = None) -> Tensor:
    """Return the `logits_to_keep` for these `next_labels`: positions in a pack, or a mask over a padded batch.

    Fillers keep one logit, so that the output layer still gets a gradient. Given the `most` labels of a pack,
    this does not wait for the device, and fills up with positions that have no label.
    """
    keep = targets != IGNORED
    if len(keep) == 1 and most is not None:
        return keep[0].byte().argsort(descending=True, stable=True)[: max(1, most)]
    keep[0, -1:] |= ~keep.any()
    return keep[0].nonzero()[:, 0] if len(keep) == 1 else keep


def kept(values: Tensor, keep: Tensor) -> Tensor:
    """Select from `[rows, width, ...]` by `logits_to_keep`: the positions in a pack, or a mask over a padded batch."""
    return values[keep][None] if keep.dtype == torch.bool else values[:, keep]
