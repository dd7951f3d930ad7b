"""From a mixture as written to the datasets that it reaches."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.document import raise_faults, refuse_subset_comments
from mm_datamodule.mixture.grammar import Part, parse_expression
from mm_datamodule.mixture.paths import absolute, short_names
from mm_datamodule.mixture.registry import Entry, Registry
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.subsets import RowSet
from mm_datamodule.mixture.values import as_number
from mm_datamodule.types.checks import is_number

_MOST_TERMS = 100_000
_MOST_NESTING = 100
_MOST_REPEATS = 10**18

_Written = str | os.PathLike[str] | Sequence[str] | Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Term:
    """Some of a dataset's rows, some number of times."""

    dataset: DatasetSpec
    repeats: int = 1
    percents: tuple[Decimal, ...] = ()  # the `#` subsets, innermost first

    def count(self, rows: int) -> int:
        """Return how many rows `select` gives of so many."""
        count = rows if self.dataset.draw is None or not rows else self.dataset.draw
        for percent in self.percents:
            count = Fraction(percent) * count // 100
        return count

    def select(self, pool: RowSet) -> RowSet:
        """Return the rows of the pool that the subsets keep."""
        return pool.taking(self.count(pool.count), head=self.dataset.subset == "head")


@dataclass(frozen=True, kw_only=True)
class Share:
    """The terms under one weight, or, in a mixture without weights, those of one dataset."""

    name: str
    weight: float | None
    terms: tuple[Term, ...]


class _Reach(NamedTuple):
    """A dataset, and the subsets on the way to it."""

    name: str
    is_path: bool
    percents: tuple[Decimal, ...]


def resolve_mixture(
    mixture: _Written, registry: Registry, *, written_order: bool = False, beside: Sequence[_Written] = ()
) -> list[Share]:
    """The mixture's shares, sorted by name unless `written_order`. No data is opened.

    Datasets that are given by path get names that also tell them apart from those of the mixtures `beside` it.
    """
    walk = _Walk(registry)
    for other in beside:
        for written in [key for key in other if _weight(key, other[key])] if isinstance(other, Mapping) else [other]:
            walk.expand(walk.parse(written, Path.cwd()))
    shares = _weighted(mixture, walk) if isinstance(mixture, Mapping) else _unweighted(mixture, walk)
    if written_order:
        return shares
    return [
        Share(name=share.name, weight=share.weight, terms=tuple(sorted(share.terms, key=_term_order)))
        for share in sorted(shares, key=lambda share: share.name)
    ]


def _term_order(term: Term) -> tuple[str, tuple[Decimal, ...]]:
    return term.dataset.name, term.percents


def _unweighted(mixture: Any, walk: "_Walk") -> list[Share]:
    by_dataset: dict[str, list[Term]] = {}
    for term in walk.terms(walk.expand(walk.parse(mixture, Path.cwd()))):
        by_dataset.setdefault(term.dataset.name, []).append(term)
    return [Share(name=name, weight=None, terms=tuple(terms)) for name, terms in by_dataset.items()]


def _weighted(mixture: Mapping[Any, Any], walk: "_Walk") -> list[Share]:
    keys = [(walk.parse(key, Path.cwd()), _weight(key, weight)) for key, weight in mixture.items()]
    # Bare paths are named only once all of them are known.
    expanded = [(parts, walk.expand(parts), weight) for parts, weight in keys if weight]
    if not expanded:
        raise ConfigError(f"The mixture {dict(mixture)!r} needs at least one weight above 0.")
    shares: dict[str, Share] = {}
    for parts, reached, weight in expanded:
        name = "+".join(sorted(map(walk.spell, parts)))
        if name in shares:
            raise ConfigError(f"The mixture gives {name!r} two weights. Keep one.")
        shares[name] = Share(name=name, weight=weight, terms=walk.terms(reached))
    return list(shares.values())


def _weight(key: Any, written: Any) -> float:
    weight = as_number(written)
    if not is_number(weight) or not 0 <= weight <= sys.float_info.max:
        raise ConfigError(f"The weight of {key!r} in the mixture must be a number of at least 0, not {written!r:.200}.")
    return float(weight)


class _Walk:
    """One descent through a registry, which reads each entry once."""

    def __init__(self, registry: Registry) -> None:
        self._entries = registry.entries
        self._specs: dict[str, DatasetSpec] = {}
        self._paths: set[str] = set()
        self._mixtures: dict[str, Counter[_Reach]] = {}

    def parse(self, mixture: Any, folder: Path) -> list[Part]:
        expressions = mixture if isinstance(mixture, list | tuple) else [mixture]
        if not expressions:
            raise ConfigError("The mixture is empty. Name at least one dataset.")
        return [part for one in expressions for part in parse_expression(_expression(one), self._entries, folder)]

    def expand(self, parts: Iterable[Part], trail: tuple[str, ...] = ()) -> Counter[_Reach]:
        """How often the parts reach each dataset. `trail` lists the named mixtures that led here."""
        total: Counter[_Reach] = Counter()
        for part in parts:
            for reach, repeats in self._expand_name(part, trail).items():
                total[reach._replace(percents=reach.percents + part.percents)] += repeats * part.repeats
            if len(total) > _MOST_TERMS:
                raise ConfigError(
                    f"The mixture reaches over {_MOST_TERMS:,} datasets and subsets of them. Nest fewer `#`, or list "
                    "many files under one dataset's `path`."
                )
        if beyond := [reach.name for reach, repeats in total.items() if repeats > _MOST_REPEATS]:
            raise ConfigError(f"The mixture repeats {beyond[0]!r} over {_MOST_REPEATS:,} times. Lower its `*`.")
        return total

    def terms(self, reached: Counter[_Reach]) -> tuple[Term, ...]:
        return tuple(
            Term(dataset=(self._bare if is_path else self._specs)[name], repeats=repeats, percents=percents)
            for (name, is_path, percents), repeats in reached.items()
        )

    def spell(self, part: Part) -> str:
        """The one spelling of a part, whatever its spaces and its folder."""
        name = self._bare[part.name].name if part.is_path else part.name
        subsets = "".join(f"#{percent.normalize():f}" for percent in part.percents)
        return name + subsets + (f"*{part.repeats}" if part.repeats > 1 else "")

    @cached_property
    def _bare(self) -> dict[str, DatasetSpec]:
        """The datasets that are given by path. Their names depend on one another, so expand every part first."""
        return {
            path: DatasetSpec(name=name, path=path) for path, name in short_names(self._paths, self._entries).items()
        }

    def _expand_name(self, part: Part, trail: tuple[str, ...]) -> Counter[_Reach]:
        if part.is_path:
            self._paths.add(part.name)
        elif (entry := self._entries[part.name]).is_mixture:
            return self._expand_mixture(entry, trail)
        elif part.name not in self._specs:
            self._specs[part.name] = entry.spec()
        return Counter({_Reach(part.name, part.is_path, ()): 1})

    def _expand_mixture(self, entry: Entry, trail: tuple[str, ...]) -> Counter[_Reach]:
        if entry.name in trail:
            cycle = " -> ".join([*trail[trail.index(entry.name) :], entry.name])
            raise ConfigError(f"{entry.origin}: the mixtures form a cycle, {cycle}. Remove one of those links.")
        if len(trail) >= _MOST_NESTING:
            raise ConfigError(f"{entry.origin}: {trail[0]!r} nests mixtures over {_MOST_NESTING} deep. Flatten it.")
        if entry.name not in self._mixtures:
            with entry.blamed():
                raise_faults(entry.value)
                parts = self.parse(entry.value, entry.folder)
            self._mixtures[entry.name] = self.expand(parts, (*trail, entry.name))
        return self._mixtures[entry.name]


def _expression(value: Any) -> str:
    refuse_subset_comments(value)
    if isinstance(value, Mapping):
        raise ConfigError(f"Weights such as {value!r:.200} go in the DataModule's `mixture` itself, as one mapping.")
    if isinstance(value, os.PathLike):
        return absolute(os.fsdecode(value), Path.cwd())
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(
            f"A mixture is text such as charts*2+chat#10, or a list of such, not {value!r:.200}. In YAML, quote it."
        )
    return str(value)
