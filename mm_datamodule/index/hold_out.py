"""Choosing the rows that `val_fraction` holds out, so that validation has nothing that training sees.

Rows are tied together, over all datasets, by each media item and each `group_by` value that they have in common. Rows
with neither are tied by their first question, and equal rows are always tied. A set of tied rows goes to one side, by a
hash of what ties them. So a row's side does not change as other rows come and go, and the share that is held out is
`val_fraction` on average.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.derived import DerivedCache, Draft
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.row_ids import NO_ID, Ids
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.planning.order import mixed
from mm_datamodule.types.counts import Mask

Flags = NDArray[np.bool_]
_SIGN = -(2**63)
_LEAST_ROWS_OF_A_LOGO = 10  # in a smaller dataset, an image of most rows may well be what they are about
_LARGEST_SET = 0.1  # of all rows. Tied rows that are more than this, and than twice val_fraction, are never held out


class Sides(NamedTuple):
    """The rows of one dataset whose side a run has already settled."""

    train: Mask
    validation: Mask


def hold_out(
    datasets: Sequence[IndexedDataset], fraction: float, settled: Sequence[Sides], cache_dir: Path
) -> list[Mask]:
    """Return each dataset's validation rows. Settled rows keep their side, and rows that are tied to them join it."""
    if not any(~(sides.train | sides.validation) for sides in settled):
        return [sides.validation for sides in settled]

    def draft() -> Draft:
        ties = _Ties(datasets)
        train = np.concatenate([sides.train.array() for sides in settled])
        validation = np.concatenate([sides.validation.array() for sides in settled])
        held = _choose(ties, fraction, train, validation) | _still_held_out(ties, train, validation)
        by_dataset = np.split(held, ties.first_rows[1:-1])
        return Draft(arrays={str(number): Mask.of(own).bits for number, own in enumerate(by_dataset)})

    cache = DerivedCache([one.dataset for one in datasets], cache_dir)
    found = cache.get("held-out", ([one.index.digest for one in datasets], fraction, settled), draft)
    return [Mask(dataset.size, found.read(str(number))) for number, dataset in enumerate(datasets)]


class _Ties:
    """The rows of all datasets, numbered through, and the keys that tie them together."""

    def __init__(self, datasets: Sequence[IndexedDataset]) -> None:
        self.first_rows = running_totals(np.array([dataset.size for dataset in datasets]))
        ties = list(map(_ties, datasets))
        rows = [own + first for (own, _), first in zip(ties, self.first_rows, strict=False)]
        self.keys, numbers = np.unique(np.concatenate([keys for _, keys in ties]), return_inverse=True)
        # The ids of equal rows are numbered after the keys, so that no set goes by one of them.
        equal_rows, id_numbers = _equal_rows(np.concatenate([dataset.index.ids for dataset in datasets]))
        self._rows = np.concatenate([*rows, equal_rows])
        self._numbers = np.append(numbers, len(self.keys) + id_numbers)
        self._count = len(self.keys) + len(equal_rows)
        self.sets = self._sets(self._rows, self._numbers)

    def sets_among(self, rows: Flags) -> Ints:
        """Return the sets that some of the rows would make without the others."""
        is_kept = rows[self._rows]
        return self._sets(self._rows[is_kept], self._numbers[is_kept])

    def _sets(self, rows: Ints, numbers: Ints) -> Ints:
        """Return each row's set, as the number of its lowest key. Rows with no key are in one more set, the last."""
        return np.minimum(_connected(rows, numbers, self.first_rows[-1], self._count), len(self.keys))


def _choose(ties: _Ties, fraction: float, train: Flags, validation: Flags) -> Flags:
    """Return the rows of the sets that are held out whole."""
    sets, last = ties.sets, len(ties.keys)
    lots = np.append(mixed(ties.keys.view(np.uint64)) / 2.0**64, np.inf)
    must_train = np.bincount(sets[train], minlength=len(lots)) > 0
    must_train[last] = True
    must_validate = (np.bincount(sets[validation], minlength=len(lots)) > 0) & ~must_train
    is_large = np.bincount(sets, minlength=len(lots)) > max(_LARGEST_SET, 2 * fraction) * len(sets)
    is_held = must_validate | ((lots < fraction) & ~must_train & ~is_large)
    # A small dataset has a set on each side, if it has two.
    for start, stop in pairwise(ties.first_rows):
        own = sets[start:stop][sets[start:stop] != last]
        free = own[~must_train[own] & ~must_validate[own]]
        if not len(free):
            continue
        if is_held[own].all():
            is_held[free[lots[free].argmax()]] = False
        elif not is_held[own].any() and not validation[start:stop].any() and (own != own[0]).any():
            is_held[free[(lots[free] + is_large[free]).argmin()]] = True
    return is_held[sets]


def _still_held_out(ties: _Ties, train: Flags, validation: Flags) -> Flags:
    """A new row may have both a trained image and a held-out one. It is trained, so the latter's rows must be too."""
    if not validation.any():
        return validation
    before = ties.sets_among(train | validation)
    is_newly_tied = np.isin(ties.sets, ties.sets[train]) & ~np.isin(before, before[train])
    return validation & ~is_newly_tied


def _equal_rows(ids: Ids) -> tuple[Ints, Ints]:
    """Return the rows that equal another, and for each a number that only its equals have too."""
    ordered = np.sort(ids)
    repeated = np.setdiff1d(ordered[1:][ordered[1:] == ordered[:-1]], NO_ID)
    rows = np.flatnonzero(np.isin(ids, repeated))
    return rows, np.searchsorted(repeated, ids[rows])


def _ties(dataset: IndexedDataset) -> tuple[Ints, Ids]:
    """Return rows, and for each of them something that ties it to others. A row comes once for each."""
    index = dataset.index
    _, ids, prompts, group_values = index.identities.T
    count = int(np.count_nonzero(ids != NO_ID))
    rows, media = index.media_ids.T
    is_telling = ~_is_in_most(media, count)
    grouped = np.flatnonzero(group_values != NO_ID)
    rows = np.append(rows[is_telling], grouped)
    is_loose = ids != NO_ID
    is_loose[rows] = False
    loose = np.flatnonzero(is_loose)
    questions = np.where(_is_in_most(prompts[loose], count), ids[loose], prompts[loose])
    # A set goes by its lowest key. That is to be its `group_by` value, which stays the same as it gains media.
    keys = media[is_telling] & ~_SIGN, group_values[grouped] | _SIGN, questions & ~_SIGN
    return np.append(rows, loose), np.concatenate(keys)


def _is_in_most(keys: Ids, rows: int) -> Flags:
    """What most of a dataset's rows have, such as a logo or the question "Write a poem", ties nothing together."""
    distinct, counts = np.unique(keys, return_counts=True)
    return np.isin(keys, distinct[(2 * counts > rows) & (counts >= _LEAST_ROWS_OF_A_LOGO)])


def _connected(rows: Ints, keys: Ints, row_count: int, key_count: int) -> Ints:
    """Return for each row the lowest key that can be reached from it, going between rows and their keys."""
    roots = np.arange(key_count)
    while True:
        of_row = np.full(row_count, key_count)
        np.minimum.at(of_row, rows, roots[keys])
        if (of_row[rows] == roots[keys]).all():
            return of_row
        np.minimum.at(roots, roots[keys], of_row[rows])
        while (roots[roots] != roots).any():
            roots = roots[roots]
