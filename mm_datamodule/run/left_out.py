"""The rows that a split leaves out by their ids: those that `exclude` lists, and those that evaluation has too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from mm_datamodule.errors import ConfigError
from mm_datamodule.index.exclude import excluded_ids
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.row_ids import NO_ID, Ids
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.settings import Settings, Split
from mm_datamodule.run.stream_rows import id_of, iterable_seed
from mm_datamodule.storage.array_text import array_as_text, array_from_text
from mm_datamodule.types.text import counted

_EVALUATION: tuple[Split, ...] = ("val", "test")
_MOST_ITERATED = 200_000  # rows of one evaluation dataset, which may have no end


@dataclass(frozen=True)
class LeftOut:
    """Each array has distinct ids, in order."""

    evaluated: Ids
    excluded: Sequence[Ids]  # by dataset

    @classmethod
    def of(cls, configured: ConfiguredData, split: Split, datasets: Sequence[OpenDataset]) -> Self:
        ids = [np.zeros(0, np.int64)]
        for evaluation in compared_with(configured.settings, split):
            selection = configured.selection(evaluation)
            for number, dataset in enumerate(selection.datasets):
                if dataset.source.iterable:
                    own = _iterated_ids(dataset)
                else:
                    indexed = IndexedDataset(dataset, configured.settings.cache_dir)
                    own = indexed.index.ids[indexed.mask_of(selection.rows_of(number)).array()]
                ids.append(np.setdiff1d(own, np.append(excluded_ids(dataset.source.spec), NO_ID)))
        return cls(np.unique(np.concatenate(ids)), [excluded_ids(dataset.source.spec) for dataset in datasets])

    def by_status(self, dataset: int) -> dict[RowStatus, Ids]:
        return {RowStatus.IN_EVALUATION: self.evaluated, RowStatus.EXCLUDED: self.excluded[dataset]}

    def status(self, dataset: int, row_id: int) -> RowStatus | None:
        """Return why a row is left out, if it is."""
        for status, ids in reversed(self.by_status(dataset).items()):
            if len(ids) and ids[ids[:-1].searchsorted(row_id)] == row_id:
                return status
        return None

    @cached_property
    def texts(self) -> list[str]:
        return [array_as_text(ids.astype("<i8")) for ids in (self.evaluated, *self.excluded)]

    @classmethod
    def read(cls, texts: Sequence[str]) -> Self:
        evaluated, *excluded = (array_from_text(text, "<i8") for text in texts)
        return cls(evaluated, excluded)


def compared_with(settings: Settings, split: Split) -> list[Split]:
    """Return the splits whose rows this one leaves out.

    A mixture that is written as training's own is a check that the model can learn it, and leaves nothing out.
    """
    if split != "train" or settings.allow_overlap:
        return []
    mixtures = settings.mixtures
    return [other for other in _EVALUATION if other in mixtures and str(mixtures[other]) != str(mixtures.get(split))]


def left_out_sentences(rows: Counter[RowStatus]) -> list[str]:
    sentences = []
    if count := rows[RowStatus.EXCLUDED]:
        sentences.append(f"`exclude` leaves out {counted(count, 'row')}.")
    if count := rows[RowStatus.IN_EVALUATION]:
        sentences.append(f"Left out, since the validation or test data has them too: {counted(count, 'row')}.")
    return sentences


def _iterated_ids(dataset: OpenDataset) -> Ids:
    rows = islice(dataset.source.stream(0, 1, iterable_seed()), _MOST_ITERATED + 1)
    ids = np.array([id_of(dataset, number, row) for number, row in rows], np.int64)
    if len(ids) > _MOST_ITERATED:
        raise ConfigError(
            f"Training leaves out the rows that evaluation has, so the iterable {dataset.name!r} is read first, and it "
            f"has more than {_MOST_ITERATED:,}. Set its `limit`. If training has none of them, set allow_overlap=True."
        )
    return ids
