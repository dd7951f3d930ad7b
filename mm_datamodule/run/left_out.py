"""The rows that a split leaves out by their ids: those that `exclude` lists, and those that evaluation has too."""

import numpy as np

from mm_datamodule.index.exclude import excluded_ids
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.row_ids import NO_ID, Ids
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.settings import Split

_EVALUATION: tuple[Split, ...] = ("val", "test")


def evaluation_ids(configured: ConfiguredData) -> Ids:
    """Return the distinct ids that training must leave out, in order.

    A mixture that is written as training's own is a check that the model can learn it, and leaves nothing out.
    """
    settings, ids = configured.settings, [np.zeros(0, np.int64)]
    for split in () if settings.allow_overlap else _EVALUATION:
        if split in settings.mixtures and str(settings.mixtures[split]) != str(settings.mixtures["train"]):
            selection = configured.selection(split)
            for number, dataset in enumerate(selection.datasets):
                if not dataset.source.iterable:
                    indexed = IndexedDataset(dataset, settings.cache_dir)
                    own = indexed.index.ids[indexed.mask_of(selection.rows_of(number)).array()]
                    ids.append(np.setdiff1d(own, np.append(excluded_ids(dataset.source.spec), NO_ID)))
    return np.unique(np.concatenate(ids))


def left_out_of(dataset: OpenDataset, evaluated: Ids) -> dict[RowStatus, Ids]:
    return {RowStatus.IN_EVALUATION: evaluated, RowStatus.EXCLUDED: excluded_ids(dataset.source.spec)}
