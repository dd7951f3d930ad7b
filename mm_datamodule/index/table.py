"""A split's datasets as numbers: their censuses, and the lines that the planner draws from."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.census import holds
from mm_datamodule.index.fitting import LengthRules
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import Numbers
from mm_datamodule.index.selection import SelectedShare, Selection
from mm_datamodule.index.sharing import tree_of
from mm_datamodule.index.shelf import is_stored
from mm_datamodule.index.survey import IndexedDataset, Recipe, Survey
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning import PlanSettings, PrefixTree
from mm_datamodule.planning.lines import Sorting
from mm_datamodule.planning.steps import SampleKey, Samples, keys_of, planned
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MediaKind

Shares = tuple[SelectedShare, ...]


class SurveyedPart(NamedTuple):
    """Distinct rows of one dataset, of which some are usable, and how often a share has them."""

    dataset: int
    survey: Survey
    repeats: int


def _recipe(dataset: OpenDataset, rows: RowSet, rules: LengthRules, settings: PlanSettings) -> Recipe:
    return Recipe(rows=rows, rules=rules.for_dataset(dataset), sorting=Sorting.of(settings, pairs=dataset.has_pairs))


def store_lines(selection: Selection, cache_dir: Path, rules: LengthRules, settings: PlanSettings) -> None:
    """Make ahead those of a table's lines that are kept in the cache."""
    for number, dataset in enumerate(selection.datasets):
        if is_stored(dataset):
            indexed = IndexedDataset(dataset, cache_dir)
            for rows, _ in chain.from_iterable(part.numbered.layers() for part in selection.parts_of(number)):
                indexed.survey(_recipe(dataset, rows, rules, settings))


class SampleTable:
    """Opening it takes the same time and memory at any size, once the cache has the lines for these settings.

    `left_out` has, by dataset, the rows that a resumed run began without and must go on leaving out.
    """

    def __init__(
        self,
        selection: Selection,
        cache_dir: Path,
        rules: LengthRules,
        settings: PlanSettings,
        left_out: Mapping[str, Numbers],
        *,
        share_prefixes: bool,
    ) -> None:
        self.datasets, self._selection = selection.datasets, selection
        self.has_pairs, self.shares_prefixes = self.datasets[0].has_pairs, share_prefixes
        self._rules, self._settings = rules, settings
        self.indexed = [IndexedDataset(one, cache_dir, left_out.get(one.name)) for one in self.datasets]
        self.censuses = [self.survey(number, selection.rows_of(number)).census for number in range(len(self.datasets))]
        self._trees: dict[Shares, PrefixTree] = {}

    def survey(self, dataset: int, rows: RowSet) -> Survey:
        return self.indexed[dataset].survey(_recipe(self.datasets[dataset], rows, self._rules, self._settings))

    def parts_of(self, share: SelectedShare) -> list[SurveyedPart]:
        parts = (
            SurveyedPart(part.dataset, self.survey(part.dataset, rows), part.repeats * times)
            for part in share.parts
            for rows, times in part.numbered.layers()
        )
        return [part for part in parts if len(part.survey.line)]

    def tree(self, shares: Shares) -> PrefixTree | None:
        """Return the prefixes that a mixture's parts share, if they are to. Only a tree is held in memory."""
        parts = list(chain.from_iterable(map(self.parts_of, shares))) if self.shares_prefixes else []
        if parts and shares not in self._trees:
            self._trees[shares] = tree_of([(self.indexed[part.dataset], part.survey) for part in parts])
        return self._trees.get(shares)

    @cached_property
    def notable(self) -> Samples:
        """A few samples of each dataset, among them the extremes: see `notable_among`."""
        numbered = enumerate(self.censuses)
        return np.concatenate(
            [planned(one.notable[:, None], at, self._settings, alone=True)[:, 0] for at, one in numbered]
        )

    def notable_with(self, kind: MediaKind) -> Samples:
        return self.notable[holds(self.notable, kind)]

    def datasets_with(self, kind: MediaKind) -> list[OpenDataset]:
        return [one for one, census in zip(self.datasets, self.censuses, strict=True) if census.with_media[kind]]

    def shortest(self, kind: MediaKind | None = None) -> SampleKey | None:
        """The shortest sample that has media of this kind, or the shortest of all."""
        samples = self.notable_with(kind) if kind else self.notable
        return keys_of(samples)[samples["length"].argmin()] if len(samples) else None

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of each dataset's numbers, and of what its samples share, which follows the content of their media too."""
        digests = [census.digest for census in self.censuses]
        for _, shares in self._selection.mixtures:
            if (tree := self.tree(shares)) is None:
                continue
            start = 0
            for part in chain.from_iterable(map(self.parts_of, shares)):
                own = slice(start, start := start + len(part.survey.line))
                digests[part.dataset] = digest(digests[part.dataset], tree.places[own], tree.depths[tree.leaves[own]])
        return {dataset.name: own for dataset, own in zip(self.datasets, digests, strict=True)}

    @cached_property
    def mixture_digest(self) -> str:
        """Of how often, in what order, with what weight and from what step on the datasets' rows are taken."""
        taken = [
            (
                step,
                share.weight,
                [(part.dataset, part.survey.census.digest, part.repeats) for part in self.parts_of(share)],
            )
            for step, shares in self._selection.mixtures
            for share in shares
        ]
        return digest(repr(taken))

    @property
    def has_bad_rows(self) -> bool:
        return any(census.bad_rows for census in self.censuses)

    def bad_rows(self) -> Iterator[BadRow]:
        return chain.from_iterable(census.bad_rows for census in self.censuses)

    @cached_property
    def bad_rows_digest(self) -> str:
        return digest(*(census.bad_rows.digest for census in self.censuses if census.bad_rows))

    def refuse_overlong(self) -> None:
        for census in self.censuses:
            if census.overlong_error:
                raise census.overlong_error

    @cached_property
    def unreadable(self) -> dict[str, Numbers]:
        pairs = zip(self.indexed, self.censuses, strict=True)
        found = {indexed.dataset.name: indexed.unreadable(census) for indexed, census in pairs}
        return {name: rows for name, rows in found.items() if len(rows)}
