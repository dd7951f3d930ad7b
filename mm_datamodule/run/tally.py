"""Replaying a standing, to find how often each row has come and which rows are behind the others."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import DataError
from mm_datamodule.index.shelf import Draft, Unsorted
from mm_datamodule.index.survey import IndexedDataset, Survey
from mm_datamodule.planning.arrays import Ints
from mm_datamodule.planning.lanes import Progress
from mm_datamodule.planning.lines import Line, Units
from mm_datamodule.run.standing import Counted, Record, Walked
from mm_datamodule.storage.digests import digest

_BLOCK = 1 << 18
_FOLLOW_THE_SETTINGS = ("image", "video", "exact_tokens")


class LostLineError(DataError):
    """A record's line cannot be made again, so it no longer tells which rows have come."""

    def __init__(self, message: str, dataset: str = "") -> None:
        super().__init__(message)
        self.dataset = dataset


def walked(dataset: IndexedDataset, survey: Survey, progress: Progress, epoch: int) -> Walked:
    measuring = {name: getattr(dataset.dataset.options, name) for name in _FOLLOW_THE_SETTINGS}
    return Walked(
        epoch=epoch, progress=progress, recipe=survey.recipe, measuring=measuring, digest=survey.census.digest
    )


def behind(
    dataset: IndexedDataset, survey: Survey, records: Sequence[Record], epoch: int
) -> tuple[tuple[Line, ...], int]:
    """Return the lines that bring all units of a survey level, and how many of its units have come in `epoch`.

    If the rows a, b, c have come 0, 1 and 2 times, the lines are [a] and [a, b].
    """
    if not records or _is_level(records, survey, epoch):
        return (), 0

    def draft() -> Draft:
        tally = Tally(dataset, records, epoch)
        least, most, trained = tally.summary(survey.line)
        blocks = partial(tally.no_more_than, survey.line)
        lines = [Unsorted(partial(blocks, times), survey.recipe.sorting) for times in range(least, most)]
        return Draft(lines, {"trained": trained})

    recorded = json.dumps([record.plain() for record in records], sort_keys=True)
    is_current = [record.epoch == epoch for record in records]
    key = digest(recorded, repr((is_current, survey.census.digest, survey.recipe.sorting)), length=24)
    shelved = dataset.shelf.get(key, draft)
    return shelved.lines, shelved.notes["trained"]


def _is_level(records: Sequence[Record], survey: Survey, epoch: int) -> bool:
    """Tell without a replay whether a whole pass has just ended, as it has between most epochs."""
    if len(records) > 1 or not isinstance(record := records[0], Walked) or record.digest != survey.census.digest:
        return False
    progress = record.progress
    has_begun = record.epoch == epoch and progress.epoch_start < progress.stop
    return (
        not has_begun
        and not len(progress.pending)
        and not (progress.stop - progress.route.starts[-1]) % len(survey.line)
    )


class Tally:
    """Counts each sample of a dataset, in all and in one epoch. For a while, it takes about two bytes a row."""

    def __init__(self, dataset: IndexedDataset, records: Sequence[Record], epoch: int) -> None:
        self._dataset, self._epoch = dataset, epoch
        shape = 2, len(dataset.dataset.source), dataset.index.most_parts
        self._times = np.zeros(shape, np.min_scalar_type(-2 - sum(map(_most_times, records))))
        for number, record in enumerate(records):
            if isinstance(record, Walked):
                self._replay(record, records[:number])
            else:
                kept, parts = 1 + (record.epoch == epoch), min(shape[2], record.times.shape[2])
                self._times[:kept, :, :parts] = record.times[:kept, :, :parts]

    def counted(self, line: Line | None = None, more: Ints | None = None) -> Counted:
        """Return the counts as a record. `more` adds to those of a line's units, as [in all, in the epoch]."""
        if line is not None and more is not None:
            self._times = self._times.astype(np.result_type(self._times, np.min_scalar_type(-128 - int(more.max()))))
            self._times[:, line.items["row"][:, 0], line.items["part"][:, 0]] += more
            self._forget_whole_passes(line)
        return Counted(epoch=self._epoch, times=self._times)

    def summary(self, line: Line) -> tuple[int, int, int]:
        """Return the least and the most times that a line's units have come, and their sum within the epoch."""
        figures = []
        for units in _blocks(line):
            times, in_epoch = self._times[:, *_places(units)]
            figures.append((int(times.min()), int(times.max()), int(in_epoch.sum(dtype=np.int64))))
        least, most, trained = zip(*figures, strict=True)
        return min(least), max(most), sum(trained)

    def no_more_than(self, line: Line, times: int) -> Iterator[Units]:
        return (units.compress(self._times[0][_places(units)] <= times, 0) for units in _blocks(line))

    def _replay(self, record: Walked, earlier: Sequence[Record]) -> None:
        progress, survey = record.progress, self._survey_of(record)
        whole_from = progress.route.starts[-1]
        lines: dict[int, Line] = {len(progress.route.sizes) - 1: survey.line}
        if record.caught_up:
            for units in _blocks(survey.line):
                self._times[0][_places(units)] = whole_from > 0
            progress = replace(progress, epoch_start=max(progress.epoch_start, whole_from))
        elif whole_from:
            lines |= enumerate(behind(self._dataset, survey, earlier, earlier[-1].epoch)[0])
        for line, places, count, in_its_last_epoch in progress.visits(whole_from if record.caught_up else 0):
            where = _places(lines[line].items.take(np.sort(places), 0))  # in order, which is much faster from a disk
            for times in self._times[: 1 + (in_its_last_epoch and record.epoch == self._epoch)]:
                times[where] += count
        self._forget_whole_passes(survey.line)

    def _forget_whole_passes(self, line: Line) -> None:
        """Keep one, so that these rows count as seen if others join them later, as when "a#10" grows to "a"."""
        if (surplus := self.summary(line)[0] - 1) > 0:
            for units in _blocks(line):
                self._times[0][_places(units)] -= surplus

    def _survey_of(self, record: Walked) -> Survey:
        indexed, dataset = self._dataset, self._dataset.dataset
        if (options := replace(dataset.options, **record.measuring)) != dataset.options:
            indexed = IndexedDataset(replace(dataset, options=options), indexed.cache_dir, indexed.left_out)
        if (survey := indexed.survey(record.recipe)).census.digest != record.digest:
            raise LostLineError(
                f"The token counts of {dataset.name!r} are not those of an earlier stage of the run, as with another "
                "tokenizer or template, so which of its rows have come can no longer be told. Undo that, or set "
                'on_changed_data="continue" to start it afresh.',
                dataset.name,
            )
        return survey


def _most_times(record: Record) -> int:
    if isinstance(record, Counted):
        return int(record.times.max(initial=0))
    sizes = record.progress.route.sizes
    return len(sizes) + record.progress.stop // sizes[-1]


def _places(units: Units) -> tuple[NDArray[Any], NDArray[Any]]:
    return units["row"][:, 0], units["part"][:, 0]


def _blocks(line: Line) -> Iterator[Units]:
    return (line.items[start : start + _BLOCK] for start in range(0, len(line), _BLOCK))
