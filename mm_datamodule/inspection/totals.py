"""Counts what each dataset gives to some steps of a run: step by step, or from the mixture's rates if they are many."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.split_index import MixtureComponent
from mm_datamodule.planning.groups import Samples
from mm_datamodule.run.plan import Plan
from mm_datamodule.run.planned_split import PlannedSplit

AMOUNTS = ("samples", "tokens", "label_tokens", "media_tokens")  # as statistics name them. A pair is one sample
_MOST_READ, _MOST_EPOCHS_READ = 1 << 21, 64  # samples and epochs that are gone through step by step


class PlanSpan(NamedTuple):
    """Some steps of one plan, as the logger counts them."""

    plan: Plan
    start: int
    stop: int


@dataclass(frozen=True)
class Totals:
    amounts: NDArray[Any]  # [AMOUNTS, datasets] of Python's integers, since tokens may pass 64 bits
    is_estimated: bool = False

    @classmethod
    def zero(cls, split: PlannedSplit) -> "Totals":
        return cls(np.zeros((len(AMOUNTS), len(split.datasets)), object))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.amounts + other.amounts, self.is_estimated or other.is_estimated)

    def __getitem__(self, amount: str) -> list[int]:
        return list(self.amounts[AMOUNTS.index(amount)])

    def shares(self, amount: str) -> list[float]:
        whole = max(sum(self[amount]), 1)
        return [own / whole for own in self[amount]]


def spans_until(split: PlannedSplit, end: int) -> Iterator[PlanSpan]:
    """Yield the plans that have some of the run's first `end` steps. The rest of an epoch is a span of its own."""
    plans = split.plans.all
    for plan, stop in zip(plans, [*(min(later.progress.total_steps, end) for later in plans[1:]), end], strict=True):
        start = plan.progress.total_steps
        middle = min(plan.total_before(plan.progress.epoch + 1), stop) if plan.progress.step else start
        yield from (PlanSpan(plan, *edges) for edges in ((start, middle), (middle, stop)) if edges[0] < edges[1])


def end_of_first_whole_epoch(split: PlannedSplit) -> int:
    """Return the run's steps until its last mixture has had a whole epoch."""
    plan = split.plans.all[-1]
    return plan.total_before(plan.progress.epoch + 1 + (plan.progress.step > 0))


def totals_of(split: PlannedSplit, span: PlanSpan) -> Totals:
    plan, totals = span.plan, Totals.zero(split)
    (first, start), (last, last_step) = plan.locate(span.start), plan.locate(span.stop - 1)
    epoch_steps = plan.steps_in(last + 1)
    if plan.takes_whole_passes and not start and plan.trained_in(first) == epoch_steps:
        whole_epochs = (span.stop - span.start) // epoch_steps
        totals, first = _at_the_rates(split, plan, Fraction(whole_epochs)), first + whole_epochs
    epochs_left = Fraction(span.stop - max(plan.total_before(first), span.start), epoch_steps)
    if epochs_left * plan.rates.epoch_size > _MOST_READ or last - first >= _MOST_EPOCHS_READ:
        return totals + Totals(_at_the_rates(split, plan, epochs_left).amounts, is_estimated=True)
    for epoch in range(first, last + 1):
        stop = last_step + 1 if epoch == last else plan.trained_in(epoch)
        for steps in plan.steps(epoch, start if epoch == first else 0, stop):
            totals += _added_up(steps.samples, len(split.datasets))
    return totals


def totals_of_all_rows(split: PlannedSplit) -> Totals:
    """Count the first mixture's usable rows with their repeats, which needs no plan."""
    totals = Totals.zero(split)
    for component in split.index.components(split.selection.shares, {}):
        totals.amounts[:, component.dataset] += _of_one_pass(component) * component.repeats
    return totals


def _at_the_rates(split: PlannedSplit, plan: Plan, epochs: Fraction) -> Totals:
    totals = Totals.zero(split)
    for component, count in zip(plan.components, plan.rates.per_epoch(), strict=True):
        passes = epochs * count / component.filtered.groups.sample_count
        totals.amounts[:, component.dataset] += [round(amount * passes) for amount in _of_one_pass(component)]
    return totals


def _added_up(samples: Samples, datasets: int) -> Totals:
    columns = ~samples["attached"], samples["length"], samples["label_tokens"], samples["media_tokens"]
    return Totals(
        np.array([np.bincount(samples["dataset"], own, datasets) for own in columns], np.int64).astype(object)
    )


def _of_one_pass(component: MixtureComponent) -> NDArray[Any]:
    return np.array([component.filtered.statistics.totals[name] for name in AMOUNTS], object)
