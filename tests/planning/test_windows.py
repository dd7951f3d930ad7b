"""Random mixtures in windows of a few draws, checked against a count of the samples that the steps really hold."""

import random
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.plans import as_pairs, component_of, grouped, samples_of
from mm_datamodule.planning import Planner, PlanSettings, Steps
from mm_datamodule.planning.groups import Groups, SortedGroups, Sorting
from mm_datamodule.planning.mixture import Share
from mm_datamodule.planning.prefixes import PrefixHashes, grow_tree

LONGEST, PROMPT = 64, 30


class Case:
    """A row is a sample or a pair. `times` says how often each had come before the plan begins."""

    def __init__(self, seed, monkeypatch):
        self.rng = rng = random.Random(seed)
        window = rng.choice([5, 23, 50, 10**4])
        for name in ("LEAST_WINDOW", "MOST_WINDOW"):
            monkeypatch.setattr(f"mm_datamodule.planning.epochs.{name}", window)
        monkeypatch.setattr("mm_datamodule.planning.planner._DRAWS_AT_A_TIME", rng.choice([1, 20, 500]))
        self.has_tree, self.sides, self.weighted = seed % 3 == 0, rng.choice([1, 1, 2]), rng.random() < 0.6
        self.settings = settings = PlanSettings(
            batching="pack" if self.has_tree else rng.choice(["pack", "pack", "bucket", "pad", "pad"]),
            max_length=LONGEST,
            micro_batch_size=rng.randint(self.sides, 4),
            micro_batches_per_step=rng.choice([1, 2, 5, 5, 32]),
            separator=rng.randint(0, 2 - self.sides),
            shuffle=rng.random() < 0.7,
            seed=seed,
            balance_window=rng.choice([1, 3, 100]),
            weight_by=rng.choice(["samples", "tokens", "label_tokens"]),
            samples_per_epoch=rng.randint(40, 150) if self.weighted else None,
        )
        sizes = [[rng.choice([1, 3, 12, 31, 70]) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2))]
        edges = np.cumsum([0, *(size for own in sizes for size in own)])
        self.rows, self.groups = [np.arange(*own) for own in pairwise(edges)], self._groups(edges[-1])
        datasets = [self.groups.take(rows) for rows in self.rows]
        self.components = [component_of(n, own, settings, rng.choice([1, 1, 1, 2])) for n, own in enumerate(datasets)]
        components = iter(self.components)
        self.shares = [
            Share(
                name="a",
                weight=rng.randint(1, 2) if self.weighted else None,
                components=tuple(next(components) for _ in own),
            )
            for own in sizes
        ]
        self.first_epoch, self.first_step = rng.choice([(0, 0), (2, 0), (2, 0), (1, 7), (1, 7)])
        self.times = np.zeros(len(self.groups), int)
        for rows in self.rows if self.first_step or (self.first_epoch and self.weighted) else ():
            most = rng.randint(0, 2)
            self.times[rows[1:]] = [rng.randint(0, most) for _ in rows[1:]]
        self.mixture = grouped(datasets, self.shares, settings, self._tree() if self.has_tree else None)

    def _groups(self, count):
        rng, shortest = self.rng, self.rng.choice([PROMPT + 2, PROMPT + 2, LONGEST] + [2] * (3 - 3 * self.has_tree))
        lengths = [rng.randint(shortest, LONGEST) for _ in range(count * self.sides)]
        samples = samples_of(lengths, [rng.randint(1, 9) for _ in lengths])
        trunk = PROMPT if self.has_tree else self.settings.batching == "pack"
        return Groups.of(as_pairs(samples, trunk) if self.sides == 2 else samples)

    def _tree(self):
        """Most rows begin with one of two common prompts, and some with a prompt that a few rows share."""
        rng, count = self.rng, len(self.groups)
        self.prompts = np.array([rng.choice([0, 0, 1, 2 + row // 12, 1000 + row]) for row in range(count)])
        rows, depths = np.arange(count), np.full(count, PROMPT)
        hashes = PrefixHashes(samples=rows, depths=depths, media_depths=0 * depths, digests=self.prompts + 1)
        return grow_tree(hashes, Sorting.of(self.settings).lengths(self.groups), depths, rows).of_samples

    def planner(self):
        parts, whole_passes = [], []
        for part in self.mixture.parts:
            most = max(self.times[self.rows[number]].max() for number in part.components)
            repeats = self.components[part.components[0]].repeats
            behind = (
                {pool: self._no_more_than(whole.groups, level) for pool, whole in part.pools.items()}
                for level in range(most if self.weighted else min(most, repeats))
            )
            parts.append(replace(part, behind=tuple(behind)))
            whole_passes.append(max(repeats - int(most), 0))
        first = {"first_epoch": self.first_epoch, "first_step": self.first_step, "epoch_left": Fraction(1, 2)}
        mixture = replace(self.mixture, parts=tuple(parts))
        return Planner(mixture, self.shares, self.settings, whole_passes=whole_passes, **first)

    def _no_more_than(self, groups, level):
        return SortedGroups.of(groups.where(self.times[groups.samples["row"]] <= level), Sorting.of(self.settings))

    def epochs(self, planner):
        """Yield the number, the first step and the steps of a few epochs."""
        for epoch in range(self.first_epoch, self.first_epoch + 4):
            start = self.first_step * (epoch == self.first_epoch)
            yield epoch, start, Steps.join(list(planner.steps(epoch, start)))


@pytest.fixture(params=range(45))
def case(request, monkeypatch):
    return Case(request.param, monkeypatch)


def check_micro_batches(case, steps):
    settings, sizes = case.settings, np.diff(steps.offsets)
    assert sizes[: len(sizes) - settings.micro_batches_per_step + 1].all()
    for samples in map(steps.samples_of, np.flatnonzero(sizes)):
        lengths, shared, rows = samples["length"], samples["shared"], samples.reshape(-1, case.sides)
        assert (lengths == case.groups.samples["length"][samples["number"]]).all()
        assert (rows["row"] == rows["row"][:, :1]).all() and (rows["part"] == range(case.sides)).all()
        assert all(row in case.rows[dataset] for dataset, row in samples[["dataset", "row"]].tolist())
        if settings.batching == "pack":
            assert lengths.sum() - shared.sum() + settings.separator * (len(samples) - 1) <= settings.budget
        else:
            assert lengths.max() * len(rows) <= settings.budget
            assert settings.batching == "bucket" or len(rows) <= settings.micro_batch_size
        if case.has_tree:
            assert not shared[0] and not (shared[1:] * np.diff(case.prompts[samples["row"]])).any()


def check_counts(case, counts, times, is_partial):
    """`counts` are an epoch's, and `times` those of the whole run."""
    if case.weighted and not case.has_tree:
        assert abs(counts.sum() - case.settings.samples_per_epoch / (1 + is_partial)) < 1
    for rows, component in zip(case.rows, case.components, strict=True):
        if not case.weighted:
            assert (counts[rows] == np.maximum(component.repeats - case.times[rows] * is_partial, 0)).all()
        elif not case.has_tree or not case.times.any():
            # Those that have come the least are all that may have come at all, until they have caught up.
            has_come = times[rows] > case.times[rows]
            assert times[rows][has_come].max(initial=0) <= times[rows].min() + 1


def test_epochs_are_whole_steps_within_the_budget_and_rows_come_in_turn(case):
    planner, times, lengths = case.planner(), case.times.copy(), set()
    for epoch, start, steps in case.epochs(planner):
        assert len(steps.costs) == (planner.steps_in(epoch) - start) * case.settings.micro_batches_per_step
        check_micro_batches(case, steps)
        counts = np.bincount(steps.samples["row"][:: case.sides], minlength=len(times))
        times += counts
        check_counts(case, counts, times, start > 0)
        if planner.is_settled(epoch):
            lengths |= {len(steps), planner.steps_in(epoch + 1000)}
    assert len(lengths) <= 1


def test_a_fresh_planner_gives_the_same_steps_in_any_ranges(case):
    fresh = case.planner()
    for epoch, first, steps in reversed(list(case.epochs(case.planner()))):
        cuts = sorted({0, len(steps), *case.rng.choices(range(len(steps)), k=3)})
        for start, stop in reversed(list(pairwise(cuts))):
            parts = fresh.steps(epoch, first + start, first + stop)
            assert Steps.join(list(parts)).digest() == steps[start:stop].digest()
