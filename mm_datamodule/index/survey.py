"""Going through a dataset's index once for a run's settings, to get its usable samples as a line, and its census."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.build import load_index
from mm_datamodule.index.census import BadRows, Census, Counting
from mm_datamodule.index.fitting import NO_LABEL, Fate, FittedRows, LengthRules, fit_rows
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import Numbers
from mm_datamodule.index.row_lists import without
from mm_datamodule.index.shelf import Draft, Shelf, Shelved, Unsorted
from mm_datamodule.index.stored import StoredIndex
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning import PLANNER_VERSION
from mm_datamodule.planning.lines import SAMPLE, SIDE, Line, Sorting, Units
from mm_datamodule.storage.digests import digest

_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides a line, besides the index."""

    rows: RowSet
    rules: LengthRules
    sorting: Sorting


class Survey(NamedTuple):
    recipe: Recipe
    line: Line
    census: Census


class IndexedDataset:
    """A dataset with its index open. `left_out` has the rows that a resumed run began without."""

    def __init__(self, dataset: OpenDataset, cache_dir: Path, left_out: Numbers | None = None) -> None:
        self.dataset, self.cache_dir = dataset, cache_dir
        self.index, self.shelf = load_index(dataset, cache_dir), Shelf(dataset, cache_dir)
        rows = np.zeros(0, np.int32) if left_out is None else left_out
        self.left_out = rows[rows < len(dataset.source)]
        self._mended = without(self.left_out, self.index.unreadable)
        self._surveys: dict[Recipe, Survey] = {}

    def survey(self, recipe: Recipe) -> Survey:
        if recipe not in self._surveys:
            key = digest(repr((PLANNER_VERSION, self.index.digest, recipe)), self._mended, length=24)
            shelved = self.shelf.get(key, partial(self._draft, recipe))
            self._surveys[recipe] = Survey(recipe, shelved.lines[0], self._census(recipe.rules, shelved))
        return self._surveys[recipe]

    def unreadable(self, census: Census) -> Numbers:
        """Return those of its bad rows that a mended media file would bring back, in order."""
        if not len(self.index.unreadable) and not len(self._mended):
            return self._mended
        rows = census.bad_rows.read(0, len(census.bad_rows))["row"]
        otherwise_bad = without(without(rows, self.index.unreadable), self._mended)
        return without(rows, otherwise_bad)

    def fitted(self, start: int, stop: int, rules: LengthRules) -> FittedRows:
        """Fit some rows, which count from 0 in the result."""
        rows = fit_rows(self.index.block(start, stop), stop - start, rules)
        rows.fates[self._mended_among(start, stop) - start] = Fate.BAD
        return rows

    def _mended_among(self, start: int, stop: int) -> Numbers:
        return self._mended[slice(*np.searchsorted(self._mended, np.array([start, stop], np.int32)))]

    def _draft(self, recipe: Recipe) -> Draft:
        counting = Counting()
        line = Unsorted(partial(self._blocks, recipe), recipe.sorting, self._blocks(recipe, counting.add))
        return Draft([line], counting.notes(), counting.arrays())

    def _blocks(
        self, recipe: Recipe, note: Callable[[int, FittedRows, Numbers, Units], None] | None = None
    ) -> Iterator[Units]:
        size = len(self.dataset.source)
        for start in range(0, max(size, 1), _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, size)
            fitted = self.fitted(start, stop, recipe.rules)
            taken = np.flatnonzero(recipe.rows.holds(np.arange(start, stop))).astype(np.int32)
            units = self._units(start, fitted, taken)
            if note:
                note(start, fitted, taken, units)
            yield units

    def _units(self, start: int, fitted: FittedRows, taken: Numbers) -> Units:
        samples, has_pairs = fitted.samples_of(taken), self.dataset.has_pairs
        units, rows = np.zeros(len(samples), SIDE if has_pairs else SAMPLE), fitted.rows[samples]
        units["row"], units["part"], units["length"] = (
            start + rows,
            samples - fitted.firsts[rows],
            fitted.lengths[samples],
        )
        for name in ("label_tokens", "media_tokens", "media_kinds"):
            units[name] = getattr(fitted, name)[samples]
        if pairs := fitted.pairs:
            units["shared"][1::2] = pairs.trunks[samples[1::2] // 2]
            units["shared_media"][1::2] = pairs.trunk_media[samples[1::2] // 2]
        return units.reshape(-1, 2 if has_pairs else 1)

    def _census(self, rules: LengthRules, shelved: Shelved) -> Census:
        notes, overlong_error = shelved.notes, None
        if (row := notes["first_overlong"]) is not None:
            fitted = self.fitted(row, row + 1, rules)
            overlong_error = rules.overlong_error(fitted, np.zeros(1, np.int32), lambda _: self.dataset.describe(row))
        return Census(
            fates=dict(zip(Fate, notes["fates"], strict=True)),
            bad_rows=BadRows(
                size=len(shelved.arrays["lost"]),
                read=partial(shelved.read, "lost"),
                explain=partial(self._explain, rules),
                key=self._key_of_bad_rows(shelved),
            ),
            overlong_error=overlong_error,
            digest=notes["digest"],
            notices=self.index.notices,
            totals=notes["totals"],
            with_media=notes["with_media"],
            notable=shelved.read("notable"),
        )

    def _key_of_bad_rows(self, shelved: Shelved) -> str | None:
        """A cached file's path has a fingerprint of its content. The index has the causes, and the line the rows."""
        if shelved.file is None or not isinstance(self.index, StoredIndex):
            return None
        source = self.dataset.source
        return digest(repr((shelved.file.path.name, self.index.file.path.name, source.spec.path, source.file_names)))

    def _explain(self, rules: LengthRules, row: int, fate: Fate, uncut_length: int) -> BadRow:
        if self.dataset.has_pairs and (pairs := self.fitted(row, row + 1, rules).pairs) and pairs.causes:
            return BadRow.at(self.dataset, row, pairs.causes[0], too_long=fate != Fate.BAD)
        if fate != Fate.BAD:
            return BadRow.at(self.dataset, row, rules.lost_by_cut(uncut_length), too_long=True)
        is_mended = len(self._mended) and len(self._mended_among(row, row + 1))
        otherwise = "its media were unreadable when this run began." if is_mended else NO_LABEL
        return BadRow.at(self.dataset, row, self.index.causes.get(row, otherwise))
