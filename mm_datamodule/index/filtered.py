"""Going through a dataset's index once for a run's settings, to get its usable samples and their statistics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.build import load_index
from mm_datamodule.index.derived import Derived, DerivedCache, Draft
from mm_datamodule.index.fitting import NO_LABEL, FittedRows, LengthRules, RowStatus, fit_rows
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import Numbers, RowIndex
from mm_datamodule.index.row_ids import Ids
from mm_datamodule.index.statistics import BadRows, Counting, Statistics
from mm_datamodule.index.stored import StoredIndex
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning.groups import SAMPLE, CountingSort, Groups, Samples, SortedGroups, Sorting
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.overlong import LengthLoss

_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True, kw_only=True, eq=False)
class RowFilter:
    """What decides, besides the mixture, which of a dataset's samples are used and how they are sorted."""

    rules: LengthRules
    sorting: Sorting
    left_out: Mapping[RowStatus, Ids] = field(default_factory=dict)  # distinct ids in order, by why they are left out

    def __repr__(self) -> str:
        left_out = {status.name: digest(ids) for status, ids in self.left_out.items() if len(ids)}
        return repr((self.rules, self.sorting, left_out))


class FilteredIndex(NamedTuple):
    key: str  # changes with any of its samples
    rows: Mask  # those that the mixture takes
    usable: Mask  # by the samples' numbers
    groups: SortedGroups  # one for each sample, pair or rated row
    statistics: Statistics


class IndexedDataset:
    """A dataset with its index open."""

    def __init__(self, dataset: OpenDataset, cache_dir: Path, index: RowIndex | None = None) -> None:
        """An `index` that is given need only have measured the rows that will be taken."""
        self.dataset, self.name, self.size = dataset, dataset.name, len(dataset.source)
        self.index, self.cache = index or load_index(dataset, cache_dir), DerivedCache([dataset], cache_dir)

    def mask_of(self, rows: RowSet) -> Mask:
        if (known := rows.known_mask()) is not None:
            return known
        subset = self.cache.get("subset", rows, lambda: Draft(arrays={"bits": rows.mask().bits}))
        return Mask(self.size, subset.read("bits"))

    def filtered(self, rows: Mask, row_filter: RowFilter) -> FilteredIndex:
        inputs = self.index.digest, rows, row_filter
        derived = self.cache.get("groups", inputs, partial(self._draft, rows, row_filter))
        usable = Mask(len(self.index.samples), derived.read("usable"))
        key = digest(repr((self.index.digest, usable, row_filter.rules, row_filter.sorting)), length=24)
        return FilteredIndex(key, rows, usable, derived.groups[0], self._statistics(row_filter.rules, derived))

    def fitted(self, start: int, stop: int, rules: LengthRules) -> FittedRows:
        """Fit some rows, which count from 0 in the result."""
        return fit_rows(self.index.block(start, stop), stop - start, rules)

    def _draft(self, rows: Mask, row_filter: RowFilter) -> Draft:
        counting, blocks = Counting(len(self.index.samples)), partial(self._blocks, rows, row_filter)
        sort = CountingSort(blocks, row_filter.sorting, blocks(counting))
        return Draft(sorts=[sort], notes=counting.notes(), arrays=counting.arrays())

    def _blocks(self, rows: Mask, row_filter: RowFilter, counting: Counting | None = None) -> Iterator[Groups]:
        first_sample = 0
        for start in range(0, max(self.size, 1), _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, self.size)
            fitted, ids = self.fitted(start, stop, row_filter.rules), self.index.ids[start:stop]
            for status, listed in row_filter.left_out.items():
                if len(listed):
                    fitted.statuses[listed[np.searchsorted(listed[:-1], ids)] == ids] = status
            taken = np.flatnonzero(rows[np.arange(start, stop)]).astype(np.int32)
            samples = _samples(fitted, taken, is_packed=row_filter.sorting.separator is not None)
            samples["row"] += start
            samples["number"] += first_sample
            first_sample += len(fitted.rows)
            if counting:
                counting.add(start, fitted, taken, samples)
            yield Groups.of(samples)

    def _statistics(self, rules: LengthRules, derived: Derived) -> Statistics:
        notes, overlong_error = derived.notes, None
        if (row := notes["first_overlong"]) is not None:
            fitted = self.fitted(row, row + 1, rules)
            overlong_error = rules.overlong_error(fitted, np.zeros(1, np.int32), lambda _: self.dataset.describe(row))
        return Statistics(
            statuses=dict(zip(RowStatus, notes["statuses"], strict=True)),
            bad_rows=BadRows(
                size=len(derived.arrays["lost"]),
                read=partial(derived.read, "lost"),
                explain=partial(self._explain, rules),
                key=self._key_of_bad_rows(derived),
            ),
            overlong_error=overlong_error,
            loss=LengthLoss(**notes["loss"] | {"needs": Counter(dict(notes["loss"]["needs"]))}),
            notices=self.index.notices,
            totals=notes["totals"],
            with_media=notes["with_media"],
            largest_group=notes["largest_group"],
            notable=derived.read("notable"),
        )

    def _key_of_bad_rows(self, derived: Derived) -> str | None:
        """A cached file's path has a fingerprint of its content. The index has the causes, and this file the rows."""
        if derived.file is None or not isinstance(self.index, StoredIndex):
            return None
        source = self.dataset.source
        return digest(repr((derived.file.path.name, self.index.file.path.name, source.file_names)))

    def _explain(self, rules: LengthRules, row: int, status: RowStatus, uncut_length: int) -> BadRow:
        fitted = self.fitted(row, row + 1, rules) if self.dataset.has_groups else None
        if fitted and fitted.groups and fitted.groups.causes:
            return BadRow.at(self.dataset, row, fitted.groups.causes[0], too_long=status != RowStatus.BAD)
        if status != RowStatus.BAD:
            return BadRow.at(self.dataset, row, rules.lost_by_cut(uncut_length), too_long=True)
        return BadRow.at(self.dataset, row, self.index.causes.get(row, NO_LABEL))


def _samples(fitted: FittedRows, taken: Numbers, *, is_packed: bool) -> Samples:
    """Return the usable samples of some rows. Only in a pack do a group's samples share their trunk."""
    numbers = fitted.samples_of(taken)
    samples, rows = np.zeros(len(numbers), SAMPLE), fitted.rows[numbers]
    samples["row"], samples["part"], samples["number"] = rows, numbers - fitted.firsts[rows], numbers
    samples["length"] = fitted.lengths[numbers]
    for name in ("label_tokens", "media_tokens", "media_kinds"):
        samples[name] = getattr(fitted, name)[numbers]
    if groups := fitted.groups:
        samples["attached"] = samples["part"] > 0
        if is_packed:
            samples["shared"], samples["shared_media"] = groups.shared[numbers], groups.shared_media[numbers]
    return samples
