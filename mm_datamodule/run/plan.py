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
from mm_datamodule.planning.mixture import Component, GroupedComponents, Share, epoch_rates, takes_whole_passes
from mm_datamodule.run.progress import ComponentProgress, Progress
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.counts import Counts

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
        passes = [self._passes(part.components) for part in self._grouping.groups.parts]
        whole_passes = [count for _, count in passes]
        groups = self._grouping.behind(self._times(self.progress), [levels for levels, _ in passes])
        if self.takes_whole_passes and self.progress.step:
            left = sum(map(_samples_left, groups.parts, whole_passes))
            self.progress = replace(self.progress, epoch_left=Fraction(left, self.rates.epoch_size))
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
        if self.takes_whole_passes and epoch > progress.epoch:  # each epoch begins level, so earlier ones can go
            progress = self._at_start_of(epoch, progress)
        times, left, start = [one.copy() for one in self._times(progress)], progress.epoch_left, progress.step
        for current in range(progress.epoch, epoch + 1):
            if current > progress.epoch:
                left, start = Fraction(1), 0
            stop = step if current == epoch else self.trained_in(current)
            for steps in self.steps(current, start, stop):
                _mark_trained(times, steps.samples)
                left -= Fraction(int(np.count_nonzero(~steps.samples["attached"])), self.rates.epoch_size)
        total = self.total_before(epoch) + step
        progress = replace(progress, epoch=epoch, step=step, total_steps=total, epoch_left=max(left, Fraction(0)))
        return self._with_times(progress, times)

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
        times = []
        for one in self.components:
            dataset = progress.datasets[one.dataset]
            before = dataset.components.get(one.rank)
            if before is None:
                times.append(Counts(dataset.rows.samples))
            elif self.takes_whole_passes or dataset.has_counted_all or dataset.is_edited:
                times.append(before.times)
            else:
                times.append(_with_subset_grown(before, one, index))
        progress = replace(progress, datasets=tuple(replace(one, is_edited=False) for one in progress.datasets))
        return self._with_times(progress, times)

    def _at_start_of(self, epoch: int, progress: Progress) -> Progress:
        """For a mixture that takes whole passes. Any of its rows may have been trained in the epochs before."""
        datasets = list(progress.datasets)
        for one in self.components:
            datasets[one.dataset] = replace(datasets[one.dataset], has_counted_all=False)
        progress = replace(progress, epoch=epoch, step=0, epoch_left=Fraction(1), datasets=tuple(datasets))
        return self._with_times(progress, self._times(progress))

    def _with_times(self, progress: Progress, times: Sequence[Counts]) -> Progress:
        """Return the progress with these counts for the components, less the passes that no longer count."""
        datasets = list(progress.datasets)
        for one, own in zip(self.components, times, strict=True):
            dataset, usable = datasets[one.dataset], one.filtered.usable
            before = dataset.components.get(one.rank)
            if self.takes_whole_passes and not progress.step:
                kept = own.cleared(usable)
            elif self.takes_whole_passes and (before is None or before.epoch == progress.epoch):
                kept = own  # this epoch's passes tell how many are left of it
            else:
                kept = own.lowered(own.least(usable), usable)
            entry = ComponentProgress(rows=one.filtered.rows, times=kept, epoch=progress.epoch)
            has_lost_passes = kept.most(usable) < own.most(usable)
            datasets[one.dataset] = dataset.with_component(one.rank, entry, has_lost_passes=has_lost_passes)
        return replace(progress, datasets=tuple(datasets))

    def _times(self, progress: Progress) -> list[Counts]:
        return [_times_of(one, progress) for one in self.components]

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
        components = [self.components[number] for number in numbers]
        least = min(_times_of(one, self.progress).least(one.filtered.usable) for one in components)
        most = max(_times_of(one, self.progress).most(one.filtered.usable) for one in components)
        if not self.takes_whole_passes:
            return range(least, most), 0
        repeats = components[0].repeats
        return range(least, min(most, repeats)), max(repeats - most, 0)


def _times_of(component: MixtureComponent, progress: Progress) -> Counts:
    return progress.datasets[component.dataset].components[component.rank].times


def _samples_left(part: GroupedComponents, whole_passes: int) -> int:
    behind = sum(groups.sample_count for pools in part.behind for groups in pools.values())
    return behind + whole_passes * part.sample_count


def _with_subset_grown(before: ComponentProgress, component: MixtureComponent, index: SplitIndex) -> Counts:
    """Give a subset's rows back one of the passes that were taken off, so that rows which join it come first."""
    if not component.filtered.rows & ~before.rows:
        return before.times
    row_of_sample = index.indexed[component.dataset].index.samples[:, 0]
    return Counts.of(before.times.array().astype(np.int32) + before.rows[row_of_sample])


def _mark_trained(times: Sequence[Counts], samples: Samples) -> None:
    for component in np.unique(samples["component"]).tolist():
        times[component].add(samples["number"][samples["component"] == component])
