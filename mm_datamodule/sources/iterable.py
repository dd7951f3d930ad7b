"""Sharing out a user's IterableDataset over ranks and workers.

Whether a dataset shares itself out over workers cannot be seen from outside, and guessing wrong repeats or loses
rows. So every shard runs it as a lone process would, with no worker info and the same random state, and keeps
every n-th row.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data._utils import worker  # private: the only place where get_worker_info() can be overruled

from mm_datamodule.errors import AmbiguousRowError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.class_labels import classes_in, with_class_names
from mm_datamodule.sources.containers.objects import without_decoding
from mm_datamodule.sources.parsing.columns import has_column
from mm_datamodule.sources.row_reader import RowReader
from mm_datamodule.sources.source import Source, StreamedRow, result_or_error
from mm_datamodule.sources.user_code.global_random import GlobalRandom
from mm_datamodule.sources.user_code.transform import KEEPS_NONE
from mm_datamodule.types.conversation import EncodedRow, ParsedRow

_ROWS_SEARCHED = 1000


class IterableSource(Source):
    """A user's IterableDataset, which can only be streamed."""

    iterable = True

    def __init__(self, spec: DatasetSpec, dataset: Any, reader: RowReader) -> None:
        if not isinstance(dataset, Iterable) or (isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__")):
            raise ConfigError(
                f"a {type(dataset).__name__} cannot be read in every epoch. Give a Dataset with __len__ and "
                "__getitem__, or an IterableDataset."
            )
        super().__init__(spec, (), key=None)
        self._dataset, self._reader = without_decoding(dataset), reader
        features = getattr(dataset, "features", None)  # of a Hugging Face stream
        self._classes = classes_in(features.to_dict()) if features and hasattr(features, "to_dict") else None

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise ConfigError(
            f'Dataset {self.spec.name!r} is iterable, so it cannot be indexed. Set batching="stream", or give a '
            "map-style Dataset."
        )

    def locate(self, row: int) -> tuple[str, int]:
        return type(self._dataset).__name__, self.spec.skip + row + 1

    def stream(self, shard: int, shards: int, seed: int = 0) -> Iterator[StreamedRow]:
        """`seed` seeds the dataset's own use of the global random generators, and must be the same in all shards."""
        stop = None if self.spec.limit is None else self.spec.skip + self.spec.limit
        generators, kept, dropped = GlobalRandom(seed), 0, 0
        with _as_a_lone_process(generators):
            used = islice(self._dataset, self.spec.skip, stop)
        rows = islice(enumerate(self._with_kept_columns(used)), shard, None, shards)
        while True:
            with _as_a_lone_process(generators):
                numbered = next(rows, None)
            if numbered is None:
                if self.spec.transform and dropped and not kept and not self.spec.filters:
                    warnings.warn(f"Dataset {self.spec.name!r}: the {self.spec.transform} {KEEPS_NONE}", stacklevel=1)
                return
            row = result_or_error(partial(self._parse_streamed, numbered[0]), numbered[1])
            kept, dropped = kept + (row is not None), dropped + (row is None)
            yield numbered[0], self._token_columns.mark(row, ()) if isinstance(row, EncodedRow) else row

    def _with_kept_columns(self, rows: Iterator[Any]) -> Iterator[Any]:
        """Pass the rows on, and stop if the first ones all lack a column of `keep`. A transform may add any."""
        unseen = set() if self.spec.transform else set(self.spec.keep)
        example = None
        for stored in islice(rows, _ROWS_SEARCHED):
            if unseen and isinstance(stored, Mapping):
                example = example or list(stored)
                unseen = {column for column in unseen if not has_column(stored, column)}
            yield stored
        if unseen and example:
            raise ConfigError(
                f"Dataset {self.spec.name!r}: `keep` names the column {min(unseen)!r}, which none of its first rows "
                f"has. The first has {example}. Mend the name, or give the first row that column, if only as None."
            )
        yield from rows

    def _parse_streamed(self, row: int, stored: Any) -> ParsedRow | None:
        if self._classes:
            stored = with_class_names(stored, self._classes)
        try:
            return self._reader.read(stored, self.spec.skip + row)
        except AmbiguousRowError as error:
            raise self.stop_at(row, error) from None


@contextmanager
def _as_a_lone_process(generators: GlobalRandom) -> Iterator[None]:
    info, worker._worker_info = worker._worker_info, None
    try:
        with generators.in_use():
            yield
    finally:
        worker._worker_info = info
