"""Which row of which dataset stands at any position of a streamed epoch, worked out with no table of the epoch.

Take the weights {a: 3, b: 1} and an epoch of 100 rows. Draws 0 to 74 are a's, and 75 to 99 are b's. A permutation of
the 100 turns a position into a draw. Each share's rows form a sequence, in one seeded order for the whole run. Its
draws go along it, and each epoch takes other places of it until all have had their turn.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from mm_datamodule.errors import ConfigError
from mm_datamodule.index.selection import Part, SelectedShare
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning import PlanSettings
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.planning.order import shuffled
from mm_datamodule.planning.rates import ShareSize, apportion
from mm_datamodule.storage.digests import digest

_MOST_DRAWS = 2**62
_DRAWS_AT_ONCE = 256
_BLOCK = 1024  # a subset keeps one number for each block of this many rows
_BLOCKS_AT_ONCE = 32


class _Subset:
    """Finds the n-th row of a set without listing the set."""

    def __init__(self, rows: RowSet) -> None:
        self._rows = rows
        self._before: Ints | None = None  # for each block, how many rows of the set lie before it
        if rows.count < rows.size:
            blocks = np.arange(-(-rows.size // _BLOCK))
            starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
            counts = [self._held(blocks[start : start + _BLOCKS_AT_ONCE]).sum(axis=1) for start in starts]
            self._before = np.concatenate([[0], *counts]).cumsum()

    def nth(self, numbers: Ints) -> Ints:
        if self._before is None:
            return numbers
        blocks = np.searchsorted(self._before, numbers, side="right") - 1
        passed = self._held(blocks).cumsum(axis=1, dtype=np.int16) > (numbers - self._before[blocks])[:, None]
        rows: Ints = blocks * _BLOCK + passed.argmax(axis=1)
        return rows

    def _held(self, blocks: Ints) -> np.ndarray:
        rows = (blocks[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        return (self._rows.holds(rows) & (rows < self._rows.size)).reshape(-1, _BLOCK)


class Draws:
    """The rows of an epoch, over shares whose datasets all have row numbers."""

    def __init__(self, shares: Sequence[SelectedShare], settings: PlanSettings) -> None:
        self._shuffle = settings.shuffle
        shares = [share for share in shares if share.weight is not None or _size(share.components)]
        sizes = [
            ShareSize(name=one.name, weight=one.weight, samples=_size(one.components), total=_size(one.components))
            for one in shares
        ]
        self._counts = apportion(sizes, settings) if sizes else []
        sequences = list(map(_sequence, shares, self._counts))
        self.size, self._sizes = sum(self._counts), list(map(_size, sequences))
        if max(self.size, sum(self._sizes)) > _MOST_DRAWS:
            raise ConfigError(
                f"The mixture or its epoch comes to more than {_MOST_DRAWS:,} rows. Lower its `*`, num_samples or "
                "samples_per_epoch."
            )
        self._components = [one for sequence in sequences for one in sequence]
        self._subsets = {rows: _Subset(rows) for rows in {one.numbered for one in self._components}}
        self._first_draws = running_totals(np.array(self._counts, np.int64))
        self._sequence_starts = running_totals(np.array(self._sizes, np.int64))
        self._component_starts = running_totals(np.array([_size([one]) for one in self._components], np.int64))
        datasets = [[part.dataset for part in share.parts] for share in shares]
        self._sequence_keys = np.array([_key(settings.seed, *share) for share in enumerate(datasets)], np.uint64)
        self._order_key = _key(settings.seed, datasets)

    def rows(self, epoch: int, shard: int, shards: int, places: Iterator[int]) -> Iterator[tuple[int, int]]:
        """Yield the dataset and the row at these rising places of a shard, which has every `shards`-th position."""
        positions = takewhile(lambda position: position < self.size, (place * shards + shard for place in places))
        while some := list(islice(positions, _DRAWS_AT_ONCE)):
            datasets, rows = self._at(epoch, np.array(some, np.int64))
            yield from zip(datasets.tolist(), rows.tolist(), strict=True)

    def _at(self, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        draws = shuffled(positions, self.size, _key(self._order_key, epoch)) if self._shuffle else positions
        shares = np.searchsorted(self._first_draws, draws, side="right") - 1
        numbered = zip(shares.tolist(), (draws - self._first_draws[shares]).tolist(), strict=True)
        places = np.array([_place(draw, self._counts[share], self._sizes[share], epoch) for share, draw in numbered])
        if self._shuffle:
            places = shuffled(places, np.diff(self._sequence_starts)[shares], self._sequence_keys[shares])
        places += self._sequence_starts[shares]
        components = np.searchsorted(self._component_starts, places, side="right") - 1
        datasets, rows = np.empty_like(places), np.empty_like(places)
        for number in np.unique(components):
            component, here = self._components[number], components == number
            within = (places[here] - self._component_starts[number]) % component.numbered.count
            datasets[here], rows[here] = component.dataset, self._subsets[component.numbered].nth(within)
        return datasets, rows


def _place(draw: int, draws: int, size: int, epoch: int) -> int:
    """Return where on a sequence of `size` one of an epoch's `draws` falls.

    Whole passes come first. The other draws are spread evenly, and move on in each epoch: two draws from six rows
    take 0 and 3, then 1 and 4, then 2 and 5. So the numbers of times that two rows have come differ by one at most.
    """
    extra = draws % size
    if draw < draws - extra:
        return draw % size
    return (draw % size * size + epoch * extra % size) // extra


def _sequence(share: SelectedShare, draws: int) -> list[Part]:
    """Unless it is taken whole, `a*1000` counts as `a`. Otherwise some rows would come twice before others had once."""
    components = [one for one in share.components if one.numbered.count]
    common = 1 if draws == _size(components) else math.gcd(*(one.repeats for one in components))
    return [replace(one, repeats=one.repeats // common) for one in components]


def _size(components: Sequence[Part]) -> int:
    return sum(one.numbered.count * one.repeats for one in components)


def _key(*parts: object) -> int:
    return int(digest(repr(parts)), 16)
