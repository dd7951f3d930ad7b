"""The course of a run that began under release 0.1.0, whose planner holds each epoch as one table in memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from mm_datamodule.index.selection import Selection, as_listed
from mm_datamodule.index.table import SampleTable
from mm_datamodule.planning import PlanSettings, Steps
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.planning.first import FirstPlanner, Group, SampleSizes
from mm_datamodule.planning.lines import Units, unit_keys
from mm_datamodule.planning.steps import planned
from mm_datamodule.run.course import Course, StepLimit
from mm_datamodule.run.stages import match_standings
from mm_datamodule.run.standing import Origin, Standing
from mm_datamodule.run.tally import Tally
from mm_datamodule.storage.digests import digest

_STEPS_AT_A_TIME = 64


class FirstCourse(Course):
    """It knows nothing of a schedule, of trees or of pairs, which that release did not have."""

    def __init__(
        self, table: SampleTable, selection: Selection, settings: PlanSettings, origin: Origin, limit: StepLimit
    ) -> None:
        super().__init__(origin, limit)
        self._table, self._settings = table, settings
        self._selection = selection = replace(selection, schedule=())
        self._groups, pieces, count = [], [], 0
        for share in as_listed(selection, settings.samples_per_epoch).shares:
            start = count
            for part in share.parts:
                units = _in_file_order(table.survey(part.dataset, part.numbered.distinct()).line.items)
                units = units.repeat(np.bincount(part.numbered.array())[units["row"][:, 0]], axis=0)
                pieces.append(np.tile(planned(units, part.dataset, settings)[:, 0], part.repeats if len(units) else 1))
                count += len(pieces[-1])
            if count > start or share.weight is not None:
                group = Group(name=share.name, start=start, stop=count, weight=share.weight, repeats=share.repeats)
                self._groups.append(group)
        self._samples, self._firsts = np.concatenate(pieces), running_totals(np.array(list(map(len, pieces))))
        self._plan = lru_cache(maxsize=1)(lambda epoch: self._planner.epoch(epoch))

    @cached_property
    def _planner(self) -> FirstPlanner:
        samples = self._samples
        sizes = SampleSizes(
            lengths=samples["length"], label_tokens=samples["label_tokens"], media_tokens=samples["media_tokens"]
        )
        return FirstPlanner(sizes, self._groups, self._settings)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each dataset's digest, as that release took it."""
        table, selection = self._table, self._selection
        numbers = sorted({part.dataset for share in selection.shares for part in share.parts})
        return {table.datasets[n].name: old_digest(table.survey(n, selection.rows_of(n)).line.items) for n in numbers}

    @cached_property
    def mixture_digest(self) -> str:
        groups = [(one.start, one.start + (one.stop - one.start) * one.repeats, one.weight) for one in self._groups]
        return digest(repr(groups), self._samples["dataset"], self._samples["row"])

    def steps_in(self, epoch: int) -> int:
        return self._planner.steps

    def _next_other_length(self, epoch: int) -> None:
        return None

    def steps(self, epoch: int, start: int = 0, stop: int | None = None) -> Iterator[Steps]:
        plan, per_step = self._plan(epoch), int(self._settings.micro_batches_per_step)
        stop = self.steps_in(epoch) if stop is None else min(stop, self.steps_in(epoch))
        for first in range(start, stop, _STEPS_AT_A_TIME):
            offsets = plan.offsets[first * per_step : min(first + _STEPS_AT_A_TIME, stop) * per_step + 1]
            samples = self._samples[plan.sample_ids[offsets[0] : offsets[-1]]]
            yield Steps.of(samples, offsets - offsets[0], self._settings)

    def datasets_at(self, epoch: int, step: int) -> list[str]:
        return list(self.digests)

    def samples_in(self, epoch: int) -> int:
        return len(self._plan(epoch).sample_ids)

    def digest(self, epoch: int, step: int) -> str:
        return self._plan(epoch).digest()

    def standings(self, epoch: int, step: int) -> tuple[Standing, ...]:
        table, times = self._table, np.zeros((2, len(self._samples)), np.int64)
        if step:
            plan = self._plan(epoch)
            trained = plan.sample_ids[: plan.offsets[step * plan.micro_batches_per_step]]
            times += np.bincount(trained, minlength=len(self._samples))
        times[0] += self._planner.times_before(epoch)
        by_part = iter(np.split(np.arange(len(self._samples)), self._firsts[1:-1]))
        parts, counts = [], []
        for share in self._selection.shares:
            for part in share.parts:
                ids = next(by_part)
                by_row = [np.bincount(self._samples["row"][ids], own[ids], part.numbered.size) for own in times]
                layers = table.parts_of(replace(share, parts=(part,)))
                parts += layers
                counts += _among_layers(
                    np.array(by_row, np.int64), [(one.survey.line.items, one.repeats) for one in layers]
                )
        standings, _ = match_standings(table, parts, ())
        return tuple(
            replace(standing, records=(Tally(table.indexed[part.dataset], (), epoch).counted(part.survey.line, own),))
            for standing, part, own in zip(standings, parts, counts, strict=True)
        )


def _among_layers(by_row: Ints, layers: list[tuple[Units, int]]) -> list[Ints]:
    """Share out the rows' counts among the layers of a dataset that is drawn more than once, the smallest first."""
    counts = []
    for number, (units, repeats) in reversed(list(enumerate(layers))):
        rows = units["row"][:, 0]
        counts.append(by_row[:, rows] * repeats // sum(times for _, times in layers[: number + 1]))
        by_row[:, rows] -= counts[-1]
    return counts[::-1]


def _in_file_order(units: Units) -> Units:
    return units[np.argsort(unit_keys(units))]


def old_digest(units: Units) -> str:
    samples = _in_file_order(units).ravel()
    return digest(*(samples[name] for name in ("row", "length", "label_tokens", "media_tokens")))
