"""Carrying a run's progress over to its data as that is now. A row that was trained stays trained, wherever it is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.row_ids import NO_ID
from mm_datamodule.planning.arrays import Ints, Ragged, ranges, running_totals
from mm_datamodule.run.progress import ComponentProgress, DatasetProgress, Progress
from mm_datamodule.run.row_list import RowList, parts_of
from mm_datamodule.types.counts import Counts, Mask


def follow_edits(progress: Progress, datasets: Sequence[IndexedDataset]) -> Progress:
    """Return the progress with an entry for each of these datasets first, and then those for rows that have left."""
    found = _unchanged(progress.datasets, datasets)
    sources = [_Source(saved) for saved in progress.datasets if saved not in found.values()]
    targets = {number: _Target(dataset) for number, dataset in enumerate(datasets) if number not in found}
    # A dataset takes its own rows first. Others may have moved to it from any dataset.
    pairs = product(targets.values(), sources)
    for target, source in sorted(pairs, key=lambda pair: pair[0].dataset.name != pair[1].progress.name):
        target.take_from(source)
    found |= {number: target.progress() for number, target in targets.items()}
    present = [replace(found[number], name=dataset.name) for number, dataset in enumerate(datasets)]
    gone = filter(None, (source.rest() for source in sources))
    return replace(progress, datasets=(*present, *gone))


def _unchanged(saved: Sequence[DatasetProgress], datasets: Sequence[IndexedDataset]) -> dict[int, DatasetProgress]:
    """Return, by their numbers, the progress of the datasets that have the same rows and samples under any name."""
    found: dict[int, DatasetProgress] = {}
    for by_name in (True, False):  # two datasets may have equal rows
        for number, dataset in enumerate(datasets):
            digests = dataset.index.digests.ids, dataset.index.digests.tokens
            alike = [one for one in saved if one.rows.digests == digests and (one.name == dataset.name or not by_name)]
            free = [one for one in alike if one not in found.values()]
            if free:
                found.setdefault(number, free[0])
    return found


class _Source:
    """A saved dataset, whose rows are handed out."""

    def __init__(self, progress: DatasetProgress) -> None:
        self.progress, self.has_given = progress, False

    @cached_property
    def firsts(self) -> Ints:
        """Each row's first sample."""
        return running_totals(self.progress.rows.parts())

    @cached_property
    def wanted(self) -> Ints:
        """The rows that are yet to be found. Trained ones come first, so that removing a duplicate repeats no row."""
        return np.argsort(~self.progress.trained_rows().array(), kind="stable").astype(np.int32)

    def give(self, rows: Ints) -> None:
        is_given = np.zeros(self.progress.rows.size, np.bool_)
        is_given[rows] = True
        self.wanted, self.has_given = self.wanted[~is_given[self.wanted]], True

    def rest(self) -> DatasetProgress | None:
        """Return what is worth keeping of the rows that were not found."""
        saved = self.progress
        if not self.has_given:
            return saved
        if not saved.rows.lists_ids:
            return None
        is_kept = saved.rows.ids() != NO_ID
        if saved.has_counted_all:  # then any other row is as good as new
            is_kept &= (saved.trained_rows() | saved.held_out).array()
        rows = np.sort(self.wanted[is_kept[self.wanted]])
        if not len(rows):
            return None
        samples = ranges(self.firsts[rows], np.diff(self.firsts)[rows])
        components = {
            rank: replace(one, rows=Mask.of(one.rows[rows]), times=Counts.of(one.times[samples]))
            for rank, one in saved.components.items()
        }
        return replace(saved, rows=saved.rows.only(rows), held_out=Mask.of(saved.held_out[rows]), components=components)


class _Target:
    """A dataset as it is now, which gathers the progress of its rows."""

    def __init__(self, dataset: IndexedDataset) -> None:
        self.dataset = dataset
        self._found: list[tuple[_Source, Ints, Ints]] = []  # each source, with the rows' numbers there and here
        self._is_new = np.ones(dataset.size, np.bool_)

    def take_from(self, source: _Source) -> None:
        if len(source.wanted) and self._is_new.any():
            theirs, mine = source.progress.rows.find(source.wanted, self.dataset, self._is_new)
            if len(mine):
                source.give(theirs)
                self._is_new[mine] = False
                self._found.append((source, theirs, mine))

    def progress(self) -> DatasetProgress:
        if not self._found:
            return DatasetProgress.new(self.dataset)
        held_out = np.zeros(self.dataset.size, np.bool_)
        for source, theirs, mine in self._found:
            held_out[mine] = source.progress.held_out[theirs]
        ranks = sorted({rank for source, *_ in self._found for rank in source.progress.components})
        return DatasetProgress(
            name=self.dataset.name,
            rows=RowList.of(self.dataset),
            held_out=Mask.of(held_out),
            is_new=Mask.of(self._is_new),
            is_edited=True,
            components={rank: self._component(rank) for rank in ranks},
            has_counted_all=all(source.progress.has_counted_all for source, *_ in self._found),
        )

    def _component(self, rank: int) -> ComponentProgress:
        firsts = running_totals(parts_of(self.dataset).array())
        rows, times, epoch = np.zeros(self.dataset.size, np.bool_), np.zeros(firsts[-1], np.int32), 0
        for source, theirs, mine in self._found:
            saved = source.progress.components.get(rank)
            if saved is None:
                continue
            rows[mine], epoch = saved.rows[theirs], max(epoch, saved.epoch)
            had, has = np.diff(source.firsts)[theirs], np.diff(firsts)[mine]  # each row's samples, then and now
            theirs, mine, had, has = (values[had > 0] for values in (theirs, mine, had, has))
            counts = Ragged(saved.times.array()[ranges(source.firsts[theirs], had)], running_totals(had))
            # A row that is now cut into other samples counts as its least trained one did, so that no label is lost.
            times[ranges(firsts[mine], has)] = np.repeat(counts.reduce(np.minimum, counts.items), has)
            is_alike = had == has
            times[ranges(firsts[mine[is_alike]], has[is_alike])] = counts.items[np.repeat(is_alike, had)]
        return ComponentProgress(rows=Mask.of(rows), times=Counts.of(times), epoch=epoch)
