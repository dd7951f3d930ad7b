"""Choosing the rows that `val_fraction` holds out, so that validation has nothing that training sees.

Rows are tied together, over all datasets, by each media item and each `group_by` value that they have in common. Rows
with neither are tied by their first question. Tied rows go to one side, by a hash of what ties them. So a row's side
does not change as other rows come and go, and the share that is held out is `val_fraction` on average.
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
    if not fraction or not any(~(sides.train | sides.validation) for sides in settled):
        return [sides.validation if fraction else Mask.empty(sides.train.size) for sides in settled]
    firsts = running_totals(np.array([dataset.size for dataset in datasets]))

    def draft() -> Draft:
        train, validation = (np.concatenate([mask.array() for mask in masks]) for masks in zip(*settled, strict=True))
        held = np.split(_choose(datasets, firsts, fraction, train, validation), firsts[1:-1])
        return Draft(arrays={str(number): Mask.of(own).bits for number, own in enumerate(held)})

    cache = DerivedCache([one.dataset for one in datasets], cache_dir)
    found = cache.get("held-out", ([one.index.digest for one in datasets], fraction, settled), draft)
    return [Mask(dataset.size, found.read(str(number))) for number, dataset in enumerate(datasets)]


def _choose(
    datasets: Sequence[IndexedDataset],
    firsts: Ints,
    fraction: float,
    train: NDArray[np.bool_],
    validation: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    ties = [_ties(dataset) for dataset in datasets]
    rows = np.concatenate([own + first for (own, _), first in zip(ties, firsts, strict=False)])
    keys, numbers = np.unique(np.concatenate([own for _, own in ties]), return_inverse=True)
    sets = _connected(rows, numbers, len(train), len(keys))  # a row with no id is in a last set of its own
    lots = np.append(mixed(keys.view(np.uint64)) / 2.0**64, np.inf)

    def have(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(sets[flags], minlength=len(lots)) > 0

    must_train = have(train)
    must_train[-1] = True
    is_large = np.bincount(sets, minlength=len(lots)) > max(_LARGEST_SET, 2 * fraction) * len(sets)
    must_validate = have(validation) & ~must_train
    is_held = must_validate | ((lots < fraction) & ~must_train & ~is_large)
    # A small dataset has a set on each side, if it has two.
    for start, stop in pairwise(firsts):
        own = sets[start:stop][sets[start:stop] < len(keys)]
        free = own[~must_train[own] & ~must_validate[own]]
        if not len(free):
            continue
        if is_held[own].all():
            is_held[free[lots[free].argmax()]] = False
        elif not is_held[own].any() and not validation[start:stop].any() and (own != own[0]).any():
            is_held[free[(lots[free] + is_large[free]).argmin()]] = True
    held: NDArray[np.bool_] = validation | is_held[sets]
    return held


def _ties(dataset: IndexedDataset) -> tuple[Ints, Ids]:
    """Return rows, and for each of them something that ties it to others. A row comes once for each."""
    index = dataset.index
    _, ids, prompts, group_values = index.identities.T
    count = int(np.count_nonzero(ids))
    rows, media = index.media_ids.T
    is_telling = ~_is_in_most(media, count)
    grouped = np.flatnonzero(group_values != NO_ID)
    rows = np.append(rows[is_telling], grouped)
    is_loose = ids != NO_ID
    is_loose[rows] = False
    loose = np.flatnonzero(is_loose)
    questions = np.where(_is_in_most(prompts[loose], count), ids[loose], prompts[loose])
    # A set goes by its lowest key. That is to be its `group_by` value, which stays the same as it gains media.
    return np.append(rows, loose), np.concatenate(
        [media[is_telling] & ~_SIGN, group_values[grouped] | _SIGN, questions & ~_SIGN]
    )


def _is_in_most(keys: Ids, rows: int) -> NDArray[np.bool_]:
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
