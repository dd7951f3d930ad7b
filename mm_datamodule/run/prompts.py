"""Some of a split's rows as prompts, to generate the answers that task metrics score."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import RowIndex
from mm_datamodule.run.each_row import split_of
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import gather, on_all_ranks
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.counts import Mask

Row: TypeAlias = tuple[str, int]  # a dataset's name, and a place in it


class Prompts(NamedTuple):
    split: PlannedSplit | None  # None if no row has an answer
    references: dict[Row, tuple[str, ...]]  # each row's accepted answers, in the rows' order


def open_as_prompts(split: OpenSplit) -> list[OpenDataset]:
    """A dataset's bounds on length are for its whole samples, so they are left out."""
    for dataset in split.datasets:
        if dataset.source.iterable:
            raise ConfigError(f"`metrics` cannot read the rows of the iterable {dataset.name!r} again. Give a file.")
    specs = (replace(dataset.source.spec, min_length=None, max_length=None) for dataset in split.datasets)
    return [split.configured.open_dataset(spec, "predict") for spec in specs]


def prompts_of(
    split: OpenSplit, datasets: list[OpenDataset], rows: Collection[Row], process: int, count: int
) -> Prompts:
    """Measure only these rows, since they may be few in a large dataset. All `count` processes share that work."""
    own = sorted(rows)[process::count]
    measured = gather(on_all_ranks(lambda: [_measure(dataset, own) for dataset in datasets]))
    taken = {}
    references: dict[Row, tuple[str, ...]] = {}
    for whole, dataset, parts in zip(split.indexed, datasets, zip(*measured, strict=True), strict=True):
        answers = dict(sorted(entry for _, theirs in parts for entry in theirs.items()))
        references |= {(dataset.name, row): accepted for row, accepted in answers.items()}
        if answers:
            index = replace(RowIndex.join([index for index, _ in parts]), identities=whole.index.identities)
            is_taken = np.zeros(whole.size, np.bool_)
            is_taken[list(answers)] = True
            taken[IndexedDataset(dataset, split.settings.cache_dir, index)] = Mask.of(is_taken)
    return Prompts(split_of(split, "predict", taken) if taken else None, references)


def _measure(dataset: OpenDataset, rows: list[Row]) -> tuple[RowIndex, dict[int, tuple[str, ...]]]:
    """Return the index and the accepted answers of those of the rows that are the dataset's, and have any."""
    references = {}
    for row in (row for name, row in rows if name == dataset.name):
        with suppress(BadSampleError):
            parsed = dataset.source.read(row)
            if parsed and (accepted := dataset.encoder.references(parsed, dataset.options)):
                references[row] = accepted
    return dataset.measure(list(references)), references
