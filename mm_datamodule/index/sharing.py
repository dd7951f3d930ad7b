"""Joining the prefix hashes of a mixture's datasets into one tree, so that rows can share across datasets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.numbers import Numbers
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.planning.groups import Groups, Sorting
from mm_datamodule.planning.prefixes import PrefixHashes, grow_tree
from mm_datamodule.planning.tree import PrefixTree


class _Hashed(NamedTuple):
    """The distinct samples that a mixture takes from one dataset, in file order. A group's first one stands for it."""

    lengths: Ints
    limits: Ints
    rows: Ints
    hashes: Numbers  # as in `RowIndex`
    owners: Ints  # the sample of each hash
    listed: list[Ints]  # the samples of each list of groups that was given


def tree_of(lists: Sequence[tuple[IndexedDataset, Groups]], sorting: Sorting) -> PrefixTree:
    """Return a tree with an entry for each of these groups, end to end."""
    by_dataset: dict[IndexedDataset, list[Groups]] = {}
    for dataset, groups in lists:
        by_dataset.setdefault(dataset, []).append(groups)
    datasets = [_hashed(dataset, own, sorting) for dataset, own in by_dataset.items()]
    firsts = running_totals(np.array([len(one.lengths) for one in datasets]))
    first_rows = running_totals(np.array([one.size for one in by_dataset]))
    hashes = PrefixHashes(
        samples=np.concatenate([one.owners + int(first) for one, first in zip(datasets, firsts, strict=False)]),
        depths=np.concatenate([one.hashes[:, 1] for one in datasets]),
        media_depths=np.concatenate([one.hashes[:, 2] for one in datasets]),
        digests=np.concatenate([one.hashes[:, 3:] for one in datasets]).view(np.int64)[:, 0],
    )
    tree = grow_tree(
        hashes,
        lengths=np.concatenate([one.lengths for one in datasets]),
        limits=np.concatenate([one.limits for one in datasets]),
        rows=np.concatenate([one.rows + first for one, first in zip(datasets, first_rows, strict=False)]),
    )
    listed = {key: (first, iter(one.listed)) for key, one, first in zip(by_dataset, datasets, firsts, strict=False)}
    return tree.of_samples(np.concatenate([listed[key][0] + next(listed[key][1]) for key, _ in lists]))


def _hashed(dataset: IndexedDataset, lists: Sequence[Groups], sorting: Sorting) -> _Hashed:
    index = dataset.index.block(0, dataset.size)
    rows, _, limits = index.samples.T
    listed, lengths = [groups.samples["number"][groups.offsets[:-1]] for groups in lists], np.zeros(len(rows), np.int32)
    for samples, groups in zip(listed, lists, strict=True):
        lengths[samples] = sorting.slots(groups)
    numbers, taken = np.cumsum(lengths > 0, dtype=np.int32) - 1, np.flatnonzero(lengths)
    used = index.prefix_hashes[:, 1] <= lengths[index.prefix_hashes[:, 0]]
    hashes = index.prefix_hashes if used.all() else index.prefix_hashes[used]
    listed = [numbers[samples] for samples in listed]
    return _Hashed(lengths[taken], limits[taken], rows[taken], hashes, numbers[hashes[:, 0]], listed)
