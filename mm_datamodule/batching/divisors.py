"""What a step's summed loss is divided by. It follows from the label counts of the step's samples alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.loss_use import Objective

LossMean: TypeAlias = Literal["token", "sample", "sqrt"]
_POWERS: dict[LossMean, float] = {"token": 1.0, "sample": 0.0, "sqrt": 0.5}  # a sample of n labels counts n ** power


def label_share(loss_mean: LossMean, labels: int) -> float:
    """Return what each of a sample's labels counts for: 1, 1 / n or 1 / √n."""
    return math.pow(max(labels, 1), _POWERS[loss_mean] - 1)


def label_total(loss_mean: LossMean, label_counts: Sequence[int]) -> float:
    """Return what the labels of samples with these counts count for together."""
    return math.fsum(labels * label_share(loss_mean, labels) for labels in label_counts)


def with_divisors(
    info: BatchInfo, label_counts: Sequence[int], later_divisions: int, loss_mean: LossMean, objective: Objective
) -> BatchInfo:
    """Fill in the divisors, given the label count of each sample that the loss is a mean over.

    `later_divisions` is what the loss will yet be divided by, as gradients are averaged and accumulated.
    """
    if objective == "rated":
        return replace(info, divisor=max(len(label_counts), 1) / later_divisions, rated=True)
    if objective == "preference":
        count, chosen_labels = max(len(label_counts) // 2, 1), max(sum(label_counts[::2]), 1)
        return replace(info, divisor=count / later_divisions, chosen_divisor=chosen_labels / later_divisions)
    if loss_mean == "token":  # the batch's num_items_in_batch is the divisor
        return info
    return replace(info, divisor=(label_total(loss_mean, label_counts) or 1) / later_divisions)
