"""The report's figures for the whole run: each dataset's share over time, and the passes over it that this makes."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

from mm_datamodule.inspection.display import abbreviated, one_line
from mm_datamodule.inspection.epoch_figures import Finding, HeaviestMicroBatch, heaviest_of
from mm_datamodule.inspection.first_epoch import FirstEpoch, beginning_of
from mm_datamodule.inspection.totals import AMOUNTS, PlanSpan, Totals, end_of_first_whole_epoch, spans_until, totals_of
from mm_datamodule.model.memory import MemoryModel
from mm_datamodule.planning import Steps
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.text import counted

RUN_COLUMNS = ("Dataset", "Passes", "Samples", "Tokens", "Labels", "Share")
_ESTIMATED = "The steps are exact. Each dataset's counts are estimated from the mixture's rates."
_SAMPLES_WEIGHED = 1 << 19  # over all later stages, in search of the heaviest micro-batch

Flag = Literal["max_steps", "max_epochs"]


@dataclass(frozen=True, kw_only=True)
class DatasetInRun:
    name: str
    passes: float  # samples ÷ distinct usable samples
    samples: int
    tokens: int
    label_tokens: int
    share: float  # of what `weight_by` counts

    def cells(self) -> list[str]:
        """Return the text under each of the `RUN_COLUMNS`."""
        counts = map(abbreviated, (self.samples, self.tokens, self.label_tokens))
        passes = f"{self.passes:,.2f}" if self.passes >= 0.1 or not self.passes else f"{self.passes:.2g}"
        return [one_line(self.name), passes, *counts, f"{self.share:.1%}"]


@dataclass(frozen=True, kw_only=True)
class StageFigures:
    """Steps with one mixture. A change within an epoch makes two: the rest of that epoch, and the epochs after it."""

    first_step: int
    steps: int
    first_epoch: int
    last_epoch: int
    samples: dict[str, int]  # this and `shares` are by dataset, and have all of the run's
    shares: dict[str, float]

    def when(self) -> tuple[str, str]:
        last_step = self.first_step + self.steps - 1
        return _between("Step", self.first_step, last_step), _between("epoch", self.first_epoch, self.last_epoch)

    def listed_shares(self) -> str:
        return ", ".join(f"{one_line(name)} {share:.1%}" for name, share in self.shares.items() if self.samples[name])


@dataclass(frozen=True, kw_only=True)
class RunFigures:
    steps: int
    epochs: int  # those that it begins
    ended_by: Flag | None  # with None, it is counted to the end of the last mixture's first whole epoch
    datasets: tuple[DatasetInRun, ...]
    stages: tuple[StageFigures, ...]
    heaviest: HeaviestMicroBatch | None  # after a change of mixture, if that is heavier than the first epoch's
    estimated: tuple[str, ...]  # which of the datasets' counts are not exact. The steps always are
    notes: tuple[str, ...]  # on the epochs whose length a change alters, and on estimates
    warnings: tuple[str, ...]  # on the mixtures that are never trained on

    def title(self) -> str:
        length = f"{counted(self.steps, 'step')} in {counted(self.epochs, 'epoch')}"
        if self.ended_by:
            return f"The whole run: {length}, ended by {self.ended_by}"
        return f"The first {length}, since neither max_steps nor max_epochs is set"

    def findings(self) -> list[Finding]:
        return [self.heaviest.finding("Heaviest after a change")] if self.heaviest else []

    def mean_shares(self, name: str, columns: int) -> list[float]:
        """Cut the run into equal columns, and return a dataset's share in each."""
        shares = [0.0] * columns
        for stage in self.stages:
            left, right = (step * columns / self.steps for step in (stage.first_step, stage.first_step + stage.steps))
            for column in range(columns):
                shares[column] += stage.shares[name] * max(min(right, column + 1) - max(left, column), 0)
        return shares


def _between(noun: str, first: int, last: int) -> str:
    return f"{noun} {first:,}" if first == last else f"{noun}s {first:,} to {last:,}"


def measure_run(
    split: PlannedSplit, first: FirstEpoch, ends: dict[Flag, int], memory: MemoryModel | None
) -> RunFigures | None:
    """Return None if the run has neither an end nor a schedule, and so is only its first epoch again and again."""
    plans, share_by, names = split.plans, split.settings.weight_by, [one.name for one in split.datasets]
    if not ends and not split.selection.schedule:
        return None
    last_steps = {flag: plans.total_before(count) if flag == "max_epochs" else count for flag, count in ends.items()}
    ended_by = min(last_steps, key=last_steps.__getitem__, default=None)
    end = last_steps[ended_by] if ended_by else end_of_first_whole_epoch(split)
    by_span = {span: totals_of(split, span) for span in spans_until(split, end)}
    totals = sum(by_span.values(), Totals.zero(split))
    datasets = (
        DatasetInRun(
            name=name,
            passes=samples / max(statistics.totals["samples"], 1),
            samples=samples,
            tokens=tokens,
            label_tokens=label_tokens,
            share=share,
        )
        for name, statistics, (samples, tokens, label_tokens, _), share in zip(
            names, split.index.statistics, totals.amounts.T, totals.shares(share_by), strict=True
        )
    )
    stages = (
        StageFigures(
            first_step=span.start,
            steps=span.stop - span.start,
            first_epoch=plans.locate(span.start)[0],
            last_epoch=plans.locate(span.stop - 1)[0],
            samples=dict(zip(names, own["samples"], strict=True)),
            shares=dict(zip(names, own.shares(share_by), strict=True)),
        )
        for span, own in by_span.items()
    )
    return RunFigures(
        steps=end,
        epochs=plans.locate(end - 1)[0] + 1 if end else 0,
        ended_by=ended_by,
        datasets=tuple(datasets),
        stages=tuple(stages),
        heaviest=_heaviest_of_later(split, list(by_span)[1:], first.steps, memory),
        estimated=tuple(sorted(AMOUNTS)) if totals.is_estimated else (),
        notes=(*_altered_epochs(split, end), *[_ESTIMATED] * totals.is_estimated),
        warnings=tuple(_unreached(split, end, ended_by)),
    )


def _heaviest_of_later(
    split: PlannedSplit, spans: list[PlanSpan], first: Steps, memory: MemoryModel | None
) -> HeaviestMicroBatch | None:
    heaviest = partial(heaviest_of, settings=split.plan_settings, memory=memory, mean_cost=float(first.costs.mean()))
    each = [heaviest(beginning_of(split, one, _SAMPLES_WEIGHED // len(spans)), first_step=one.start) for one in spans]
    later = max(each, key=lambda one: one.weight, default=None)
    return later if later and later.weight > heaviest(first).weight else None


def _altered_epochs(split: PlannedSplit, end: int) -> Iterator[str]:
    for earlier, plan in pairwise(split.plans.all):
        begun = plan.progress
        if not begun.step or begun.total_steps > end:
            continue
        before, after = earlier.trained_in(begun.epoch), plan.trained_in(begun.epoch)
        change = f"The change at step {begun.total_steps:,}"
        if after == begun.step:
            yield (
                f"{change} ends epoch {begun.epoch} at once, after {after:,} of its {before:,} steps, since it has "
                "already had all that the new mixture asks for."
            )
        elif after < before:
            yield f"{change} ends epoch {begun.epoch} early, after {after:,} of its {before:,} steps."
        elif after > before:
            yield f"{change} lengthens epoch {begun.epoch} from {before:,} to {after:,} steps."


def _unreached(split: PlannedSplit, end: int, ended_by: Flag | None) -> Iterator[str]:
    steps = [step for step, _ in split.selection.schedule]
    if late := steps[bisect_right(steps, end - 1) :]:
        yield (
            f"mixture_schedule has {'an entry' if len(late) == 1 else 'entries'} for step "
            f"{', '.join(map(str, late))}, which the run never reaches: {ended_by} ends it after "
            f"{counted(end, 'step')}. Raise {ended_by}, or change the mixture earlier."
        )
