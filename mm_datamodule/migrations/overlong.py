"""The default of `overlong` was "truncate". Where no row is too long, today's default gives the same samples."""

from collections.abc import Iterator
from itertools import islice

from mm_datamodule.errors import BadSampleError
from mm_datamodule.index.filtered import IndexedDataset, RowFilter
from mm_datamodule.index.fitting import LengthRules, RowStatus, fit_row
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.migrations.old_data import OldData
from mm_datamodule.planning.groups import Sorting

_MOST_INDEXED, _MOST_ITERATED = 2_000_000, 100_000  # rows of a stream's dataset, which had no index
_REMEDY = 'To go on as before, set overlong="truncate", which was the default.'


def changes_by_new_default(old: OldData) -> Iterator[str]:
    """Yield a sentence on each dataset that has a row which "auto" may treat otherwise than "truncate" did."""
    for number, dataset in enumerate(old.written.datasets):
        rules, source = old.configured.length_rules("train").for_dataset(dataset), dataset.source
        if source.iterable:
            found = _iterated_statuses(dataset, rules)
        elif old.settings.batching == "stream" and len(source) > _MOST_INDEXED:
            found = None
        else:
            indexed = IndexedDataset(dataset, old.settings.cache_dir)
            row_filter = RowFilter(rules=rules, sorting=Sorting.of(old.plan_settings))
            statuses = indexed.filtered(indexed.mask_of(old.written.rows_of(number)), row_filter).statistics.statuses
            found = {status for status, rows in statuses.items() if rows}
        if found is None:
            yield f"Dataset {dataset.name!r} is too large to be searched for rows past max_length. {_REMEDY}"
        elif found & {RowStatus.CUT, RowStatus.UNLABELLED}:
            yield f"Dataset {dataset.name!r} has rows past max_length, which are no longer cut there. {_REMEDY}"


def _iterated_statuses(dataset: OpenDataset, rules: LengthRules) -> set[RowStatus] | None:
    rows, found = dataset.source.stream(0, 1), set()
    for _, row in islice(rows, _MOST_ITERATED):
        if row is not None and not isinstance(row, BadSampleError):
            [layouts] = dataset.layouts([row])
            if isinstance(layouts, list) and max(layout.length for layout in layouts) > rules.max_length:
                found.add(RowStatus(fit_row(layouts, rules, str).statuses[0]))
    return found if next(rows, None) is None else None
