"""Which rows of which datasets a mixture asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mm_datamodule.errors import ConfigError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.mixture import RowSet, Share, Term
from mm_datamodule.types.counts import Mask


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some rows of one dataset."""

    dataset: int  # its place in `Selection.datasets`
    rows: RowSet | None  # None for an iterable dataset, which has no row numbers
    repeats: int = 1
    term: Term | None = None  # that chose the rows; None if they are all

    @property
    def numbered(self) -> RowSet:
        assert self.rows is not None
        return self.rows


@dataclass(frozen=True, kw_only=True)
class SelectedShare:
    name: str
    weight: float | None
    parts: tuple[Part, ...]

    @property
    def components(self) -> list[Part]:
        """Its parts as sets of distinct rows. 250 of 100 rows are all of them twice, and 50 once."""
        return [
            Part(dataset=part.dataset, rows=rows, repeats=part.repeats * times)
            for part in self.parts
            for rows, times in part.numbered.layers()
        ]


@dataclass(frozen=True, kw_only=True)
class Selection:
    datasets: tuple[OpenDataset, ...]
    shares: tuple[SelectedShare, ...]
    schedule: tuple[tuple[int, tuple[SelectedShare, ...]], ...] = ()  # later mixtures, each with its first step

    @property
    def mixtures(self) -> list[tuple[int, tuple[SelectedShare, ...]]]:
        return [(0, self.shares), *self.schedule]

    def parts_of(self, dataset: int) -> list[Part]:
        return self._parts_by_dataset[dataset]

    @cached_property
    def _parts_by_dataset(self) -> list[list[Part]]:
        parts: list[list[Part]] = [[] for _ in self.datasets]
        for part in (part for _, shares in self.mixtures for share in shares for part in share.parts):
            parts[part.dataset].append(part)
        return parts

    def rows_of(self, dataset: int) -> RowSet:
        """The distinct rows that any share takes from a dataset. Its subsets nest, so they are the largest one's."""
        return max((part.numbered for part in self.parts_of(dataset)), key=lambda rows: rows.count).distinct()

    def within(self, pools: Sequence[Mask]) -> "Selection":
        """Choose again, from only these rows of each dataset."""

        def narrowed(part: Part) -> Part:
            pool = RowSet.of(pools[part.dataset])
            return replace(part, rows=part.term.select(pool) if part.term else pool)

        (_, shares), *schedule = (
            (step, tuple(replace(share, parts=tuple(map(narrowed, share.parts))) for share in own))
            for step, own in self.mixtures
        )
        return replace(self, shares=shares, schedule=tuple(schedule))

    def each_once(self, *, whole: bool = False) -> "Selection":
        """Return the same rows without weights or repeats, as evaluation takes them. `whole` drops subsets too."""
        shares = []
        for number, dataset in enumerate(self.datasets):
            rows = _all_rows(dataset) if whole or dataset.source.iterable else self.rows_of(number)
            shares.append(SelectedShare(name=dataset.name, weight=None, parts=(Part(dataset=number, rows=rows),)))
        return Selection(datasets=self.datasets, shares=tuple(shares))


def select_rows(mixtures: Sequence[tuple[int, Sequence[Share]]], datasets: Mapping[str, OpenDataset]) -> Selection:
    """Apply subsets and repeats. Each mixture comes with its first step."""
    numbers = {name: number for number, name in enumerate(datasets)}

    def part(term: Term) -> Part:
        pool = _all_rows(datasets[term.dataset.name])
        if pool is None and term.count(10_000) < 10_000:
            raise ConfigError(f"Dataset {term.dataset.name!r} is iterable, so it has no size to take a '#' of.")
        rows = None if pool is None else term.select(pool)
        return Part(dataset=numbers[term.dataset.name], rows=rows, repeats=term.repeats, term=term)

    def selected(share: Share) -> SelectedShare:
        return SelectedShare(name=share.name, weight=share.weight, parts=tuple(map(part, share.terms)))

    (_, shares), *schedule = ((step, tuple(map(selected, own))) for step, own in mixtures)
    return Selection(datasets=tuple(datasets.values()), shares=shares, schedule=tuple(schedule))


def _all_rows(dataset: OpenDataset) -> RowSet | None:
    return None if dataset.source.iterable else RowSet(size=len(dataset.source), count=len(dataset.source))
