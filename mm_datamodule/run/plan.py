"""A plan: every step of one mixture, from some progress on. It never changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import numpy as np

from mm_datamodule.index.grouping import Grouping, IndexedComponent
from mm_datamodule.index.selection import SelectedShare
from mm_datamodule.index.split_index import MixtureComponent, SplitIndex
from mm_datamodule.planning import PLANNER_VERSION, Planner, PlanSettings, Steps
from mm_datamodule.planning.groups import Samples
from mm_datamodule.planning.mixture import Component, Share, epoch_rates, takes_whole_passes
from mm_datamodule.run.progress import ComponentProgress, Progress
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.counts import Counts, Mask

StepLimit = Callable[[int], int | None]  # what `limit_train_batches` leaves of so many steps, or None for all


class Plan:
    """Samples that have been trained less often than others of their dataset come first.

    If it begins inside an epoch, a mixture without weights ends that epoch by finishing each dataset's passes. Any
    other has its own shares from the first step on, for the part of the epoch that is left.
    """

    def __init__(
        self,
        index: SplitIndex,
        shares: Sequence[SelectedShare],
        settings: PlanSettings,
        progress: Progress,
        *,
        limit: StepLimit,
        share_prefixes: bool,
        cache_dir: Path,
    ) -> None:
        self._settings, self._limit = settings, limit
        self.components = index.components(shares, progress.chosen_rows)
        self._shares = self._sizes_of(shares)
        self.rates = epoch_rates(self._shares, settings)  # in samples, for each component
        self.takes_whole_passes = takes_whole_passes(self._shares, settings)
        self.progress = self._begun(progress, index)

        together = self._drawn_together() if share_prefixes and settings.batching == "pack" else None
        indexed = [IndexedComponent(index.indexed[one.dataset], one.filtered) for one in self.components]
        self._grouping = Grouping(indexed, settings, cache_dir, together)
        levels, whole_passes = zip(
            *map(self._passes, (part.components for part in self._grouping.groups.parts)), strict=True
        )
        groups = self._grouping.behind(self._times(self.progress), levels)
        if self.takes_whole_passes and self.progress.step:
            behind = (own.sample_count for part in groups.parts for pools in part.behind for own in pools.values())
            whole = (part.sample_count * count for part, count in zip(groups.parts, whole_passes, strict=True))
            self.progress = replace(self.progress, epoch_left=Fraction(sum(behind) + sum(whole), self.rates.epoch_size))
        self._planner = Planner(
            groups,
            self._shares,
            settings,
            first_epoch=self.progress.epoch,
            first_step=self.progress.step,
            whole_passes=whole_passes,
            epoch_left=self.progress.epoch_left,
        )

    def steps_in(self, epoch: int) -> int:
        """Return how many steps an epoch has, before `limit_train_batches`."""
        return self._planner.steps_in(epoch)

    def trained_in(self, epoch: int) -> int:
        """Return the steps that `limit_train_batches` leaves of an epoch."""
        steps = self.steps_in(epoch)
        return max(self._limit(steps) or steps, self.first_step_of(epoch))

    def first_step_of(self, epoch: int) -> int:
        return self.progress.step if epoch == self.progress.epoch else 0

    def steps(self, epoch: int, start: int, stop: int | None = None) -> Iterator[Steps]:
        """Yield an epoch's steps from `start` to `stop` or its end, some at a time."""
        return self._planner.steps(epoch, start, stop)

    def total_before(self, epoch: int) -> int:
        """Return the run's steps before an epoch."""
        current, total = self.progress.epoch, self.progress.total_steps - self.progress.step
        while current < epoch and not self._planner.is_settled(current):
            current, total = current + 1, total + self.trained_in(current)
        return total + (epoch - current) * self.trained_in(current)

    def locate(self, total_steps: int) -> tuple[int, int]:
        """Turn the run's step, as a logger counts it, into an epoch and a step within that."""
        epoch, step = self.progress.epoch, total_steps - self.progress.total_steps + self.progress.step
        while step >= self.trained_in(epoch) and not self._planner.is_settled(epoch):
            epoch, step = epoch + 1, step - self.trained_in(epoch)
        later, step = divmod(step, self.trained_in(epoch))
        return epoch + later, step

    def advance(self, progress: Progress, epoch: int, step: int) -> Progress:
        """Return the progress just before a step, given this plan's progress at some earlier one."""
        times, left, start = [one.copy() for one in self._times(progress)], progress.epoch_left, progress.step
        took_off = self.takes_whole_passes and epoch > progress.epoch
        if took_off:  # each epoch begins level, so the epochs between do not matter
            times = [own.cleared(one.filtered.usable) for own, one in zip(times, self.components, strict=True)]
        for current in range(epoch if took_off else progress.epoch, epoch + 1):
            if current > progress.epoch:
                left, start = Fraction(1), 0
            for steps in self.steps(current, start, step if current == epoch else self.trained_in(current)):
                _mark_trained(times, steps.samples)
                left -= Fraction(int(np.count_nonzero(~steps.samples["attached"])), self.rates.epoch_size)
        total = self.total_before(epoch) + step
        progress = replace(progress, epoch=epoch, step=step, total_steps=total, epoch_left=max(left, Fraction(0)))
        return self._with_times(progress, times, [took_off] * len(times), level=not self.takes_whole_passes)

    @cached_property
    def key(self) -> str:
        """Changes with anything of ours that would give other steps."""
        progress, sizes = self.progress, [(share.weight, share.components) for share in self._shares]
        begun = progress.epoch, progress.step, progress.total_steps, progress.epoch_left, self._times(progress)
        inputs = PLANNER_VERSION, self._settings, sizes, self._grouping.keys, begun, self.trained_in(progress.epoch)
        return digest(repr(inputs), length=24)

    def _sizes_of(self, shares: Sequence[SelectedShare]) -> list[Share]:
        by_share: list[list[Component]] = [[] for _ in shares]
        for one in self.components:
            totals = one.filtered.statistics.totals
            size = Component(
                dataset=one.dataset,
                samples=totals["samples"],
                total=totals[self._settings.weight_by],
                repeats=one.repeats,
            )
            by_share[one.share].append(size)
        return [
            Share(name=share.name, weight=share.weight, components=tuple(own))
            for share, own in zip(shares, by_share, strict=True)
            if own or share.weight is not None
        ]

    def _begun(self, progress: Progress, index: SplitIndex) -> Progress:
        """Give each component an entry, and take off the passes that no longer count."""
        times, took_off = [], []
        for one in self.components:
            dataset, usable = progress.datasets[one.dataset], one.filtered.usable
            before = dataset.components.get(one.rank)
            own = Counts(dataset.rows.samples) if before is None else before.times
            if self.takes_whole_passes and not progress.step:
                lowered = own.cleared(usable)
            elif before is not None and before.epoch < progress.epoch:
                lowered = own.lowered(own.least(usable), usable)
            else:
                lowered = own
            took_off.append(repr(lowered) != repr(own))
            if before is not None and not (self.takes_whole_passes or dataset.has_counted_all or dataset.is_edited):
                lowered = _with_subset_grown(lowered, before.rows, one, index)
            times.append(lowered)
        progress = replace(progress, datasets=tuple(replace(one, is_edited=False) for one in progress.datasets))
        return self._with_times(progress, times, took_off, level=not self.takes_whole_passes)

    def _with_times(self, progress: Progress, times: list[Counts], took_off: list[bool], *, level: bool) -> Progress:
        """With `level`, take off the passes that all of a component's samples have had."""
        changed = []
        for one, own, has_lost_passes in zip(self.components, times, took_off, strict=True):
            if passes := own.least(one.filtered.usable) if level else 0:
                own = own.lowered(passes, one.filtered.usable)
            entry = ComponentProgress(rows=one.filtered.rows, times=own, epoch=progress.epoch)
            changed.append((one.dataset, one.rank, entry, has_lost_passes or passes > 0))
        return progress.with_components(changed)

    def _times(self, progress: Progress) -> list[Counts]:
        return [progress.datasets[one.dataset].components[one.rank].times for one in self.components]

    def _drawn_together(self) -> list[tuple[tuple[int, ...], Fraction]]:
        """Return the components that an epoch takes equally often, and how often. Their samples may share a group."""
        together: dict[tuple[Fraction, int | None], list[int]] = {}
        each = zip(self.components, self.rates.per_epoch(), self._times(self.progress), strict=True)
        for number, (one, count, times) in enumerate(each):
            # Weights would not hold for components that stand at different places of their passes.
            is_apart = not self.takes_whole_passes and times.most(one.filtered.usable) > 0
            rate = count / one.filtered.groups.sample_count
            together.setdefault((rate, number if is_apart else None), []).append(number)
        return [(tuple(numbers), rate) for (rate, _), numbers in together.items()]

    def _passes(self, numbers: tuple[int, ...]) -> tuple[range, int]:
        """Return the counts at which some components' samples are behind, and the whole passes left of the epoch."""
        own = [(self._times_of(number), self.components[number].filtered.usable) for number in numbers]
        least, most = min(times.least(among) for times, among in own), max(times.most(among) for times, among in own)
        if not self.takes_whole_passes:
            return range(least, most), 0
        repeats = self.components[numbers[0]].repeats
        return range(least, min(most, repeats)), max(repeats - most, 0)

    def _times_of(self, number: int) -> Counts:
        one = self.components[number]
        return self.progress.datasets[one.dataset].components[one.rank].times


def _with_subset_grown(times: Counts, rows_before: Mask, component: MixtureComponent, index: SplitIndex) -> Counts:
    """Give a subset's rows back one of the passes that were taken off, so that rows which join it come first."""
    if not component.filtered.rows & ~rows_before:
        return times
    return Counts.of(times.array().astype(np.int32) + rows_before[index.indexed[component.dataset].index.samples[:, 0]])


def _mark_trained(times: Sequence[Counts], samples: Samples) -> None:
    for component in np.unique(samples["component"]).tolist():
        times[component].add(samples["number"][samples["component"] == component])
