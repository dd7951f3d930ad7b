"""Telling which of a checkpoint's datasets each present one is.

A name is not enough, since a file's name changes when a namesake joins the mixture. Nor are the rows, since two
datasets may have the same text and file names, on clean images in one folder and on noisy ones in another.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mm_datamodule.index.table import SampleTable
from mm_datamodule.run.standing import Standing
from mm_datamodule.storage.digests import digest


class Identity(NamedTuple):
    dataset: str
    content: str
    place: str


def identity(table: SampleTable, dataset: int) -> Identity:
    spec, place = table.datasets[dataset].source.spec, ""
    if any(table.censuses[dataset].with_media.values()):
        where = spec.path or spec.hub or spec.name, spec.hub_config, spec.split, spec.media_dir
        place = digest(repr(where), length=8)
    return Identity(spec.name, table.indexed[dataset].index.content_digest, place)


class Recognised:
    """How the datasets of saved standings relate to those of a table."""

    def __init__(self, table: SampleTable, standings: Sequence[Standing]) -> None:
        before = {one.dataset: Identity(one.dataset, one.content, one.place) for one in standings}
        now = {one.name: identity(table, number) for number, one in enumerate(table.datasets)}
        taken, self._before, self._now = {*before, *now}, dict(before), dict(now)
        self.old_names: dict[str, str] = {}  # of the present datasets that have a standing
        # A dataset may have another name or another place, but not both.
        for key in (tuple, lambda one: (one.content, one.place), lambda one: (one.dataset, one.content)):
            free = defaultdict(list)
            for name, one in before.items():
                free[key(one)].append(name)
            for name, one in list(now.items()):
                if alike := free[key(one)]:
                    self.old_names[name] = old = alike.pop(0)
                    del before[old], now[name]
        self.edited = [name for name in now if name in before]  # those whose own rows have changed
        self._names = {old: name for name, old in self.old_names.items()}
        for old in (old for old in before if old in self.old_names):  # its name has passed to other rows
            name = old
            while name in taken:
                name += " (earlier)"
            taken.add(name)
            self._names[old] = name

    def name(self, old: str) -> str:
        return self._names.get(old, old)

    def say_the_same(self, old: str, name: str) -> bool:
        return self._before[old].content == self._now[name].content

    def kept(self, standings: Sequence[Standing]) -> tuple[Standing, ...]:
        """Return the standings that still hold, under their datasets' present names."""
        return tuple(
            replace(one, dataset=self.name(one.dataset)) for one in standings if one.dataset not in self.edited
        )
