"""A split's datasets as numbers: the statistics of each, and the components of its mixtures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.filtered import FilteredIndex, IndexedDataset, RowFilter
from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.piece_reader import PieceReader
from mm_datamodule.index.selection import SelectedShare, Selection
from mm_datamodule.index.statistics import holds
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning.groups import Samples
from mm_datamodule.planning.steps import SampleKey, keys_of, planned
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.counts import Mask

ChosenRows = Mapping[tuple[int, int], Mask]  # by dataset and rank: the rows that a run's subsets have had so far


class MixtureComponent(NamedTuple):
    """Distinct rows of one dataset, of which some are usable, and how often a share has them."""

    share: int
    dataset: int
    rank: int  # among its dataset's components, from the largest down
    repeats: int
    filtered: FilteredIndex


class SplitIndex:
    """Opening it takes the same time and memory at any size, once the cache has the groups for these settings."""

    def __init__(
        self, selection: Selection, indexed: Sequence[IndexedDataset], filters: Sequence[RowFilter], chosen: ChosenRows
    ) -> None:
        self.datasets, self.indexed, self.filters = selection.datasets, indexed, filters
        self.has_pairs, self.has_groups = self.datasets[0].has_pairs, self.datasets[0].has_groups
        # Of all the rows that any of the split's mixtures takes
        self.filtered = [self._filtered(n, selection.rows_of(n), chosen.get((n, 0))) for n in range(len(indexed))]
        self.statistics = [one.statistics for one in self.filtered]
        self.largest_group = max(one.largest_group for one in self.statistics)

    def components(self, shares: Sequence[SelectedShare], chosen: ChosenRows) -> list[MixtureComponent]:
        """A dataset's largest component goes on from its largest one before, and so on down."""
        listed = [(number, part) for number, share in enumerate(shares) for part in share.components]
        counted: Counter[int] = Counter()
        components = {}
        for place, (share, part) in sorted(enumerate(listed), key=lambda one: -one[1][1].numbered.count):
            rank = counted[part.dataset]
            counted[part.dataset] += 1
            filtered = self._filtered(part.dataset, part.numbered, chosen.get((part.dataset, rank)))
            components[place] = MixtureComponent(share, part.dataset, rank, part.repeats, filtered)
        return [components[place] for place in range(len(listed)) if len(components[place].filtered.groups)]

    def _filtered(self, dataset: int, rows: RowSet, preferred: Mask | None) -> FilteredIndex:
        indexed = self.indexed[dataset]
        return indexed.filtered(indexed.mask_of(replace(rows, preferred=preferred)), self.filters[dataset])

    def piece_reader(self) -> PieceReader:
        return PieceReader(self.datasets, [one.index for one in self.indexed])

    def keys_of(self, samples: Samples) -> list[SampleKey]:
        """Return the samples' keys with their rows' ids."""
        return [key._replace(id=int(self.indexed[key.dataset].index.ids[key.row])) for key in keys_of(samples)]

    @cached_property
    def notable(self) -> Samples:
        """A few samples of each dataset, among them the extremes: see `notable_among`."""
        samples = np.concatenate([planned(one.notable, number) for number, one in enumerate(self.statistics)])
        samples["shared"] = samples["shared_media"] = 0
        return samples

    def notable_with(self, kind: MediaKind) -> Samples:
        return self.notable[holds(self.notable, kind)]

    def datasets_with(self, kind: MediaKind) -> list[int]:
        return [number for number, statistics in enumerate(self.statistics) if statistics.with_media[kind]]

    def shortest(self, kind: MediaKind | None = None) -> SampleKey | None:
        """The shortest sample that has media of this kind, or the shortest of all."""
        samples = self.notable_with(kind) if kind else self.notable
        return keys_of(samples)[samples["length"].argmin()] if len(samples) else None

    @property
    def has_bad_rows(self) -> bool:
        return any(one.bad_rows for one in self.statistics)

    def bad_rows(self) -> Iterator[BadRow]:
        return chain.from_iterable(one.bad_rows for one in self.statistics)

    def rows_without_sample(self) -> Iterator[BadRow]:
        """Yield the bad rows, and those that overlong="drop" leaves out. Only the latter take a pass to find."""
        yield from self.bad_rows()
        for indexed, row_filter, filtered in zip(self.indexed, self.filters, self.filtered, strict=True):
            if filtered.statistics.statuses[RowStatus.DROPPED]:
                fitted = indexed.fitted(0, indexed.size, row_filter.rules)
                dropped = np.flatnonzero(fitted.statuses == RowStatus.DROPPED)
                for row in dropped[filtered.rows[dropped]].tolist():
                    cause = f'it has {fitted.uncut_lengths[row]:,} tokens, and overlong="drop" leaves it out.'
                    yield BadRow.at(indexed.dataset, row, cause, too_long=True)

    @cached_property
    def bad_rows_digest(self) -> str:
        return digest(*(one.bad_rows.digest for one in self.statistics if one.bad_rows))

    def refuse_overlong(self) -> None:
        for statistics in self.statistics:
            if statistics.overlong_error:
                raise statistics.overlong_error
