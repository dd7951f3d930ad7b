"""One dataset's parsed rows, which the index and the loader read.

`Source.read(n)` finds the container that holds row n, which gives the row as it is stored (`containers/`). After any
`transform`, a RowParser (`rows.py`) lets a dialect (`dialects/`) read its turns, and returns a Conversation.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeAlias

from mm_datamodule.errors import AmbiguousRowError, BadSampleError, DataError
from mm_datamodule.mixture.spec import DatasetSpec, where_option_goes
from mm_datamodule.sources.containers.base import AmendedRow, Container
from mm_datamodule.sources.parsing.token_fields import TokenColumns
from mm_datamodule.sources.parsing.whole_table import WHOLE_TABLE, is_a_whole_table
from mm_datamodule.sources.row_reader import RowReader
from mm_datamodule.storage.files import is_url
from mm_datamodule.storage.prefetch import Request
from mm_datamodule.types.conversation import EncodedRow, ParsedRow

StreamedRow: TypeAlias = tuple[int, ParsedRow | BadSampleError | None]
_ROWS_COMPARED = 32


class Source:
    """Rows by number, over the containers of one dataset. It can be pickled, and used on both sides of a fork."""

    iterable = False

    def __init__(self, spec: DatasetSpec, parts: Sequence[tuple[Container, RowReader]], key: str | None) -> None:
        self.spec = spec
        self.key = key  # changes with anything that changes what read() returns; None if that cannot be known
        self._parts = parts
        places = [spec.media_dir or "", *(container.name for container, _ in parts)]
        self.may_be_remote = spec.allow_urls or any(map(is_url, places))  # its rows, or their media
        self._token_columns = TokenColumns()
        self._starts = list(accumulate((len(container) for container, _ in parts), initial=0))
        available = max(0, self._starts[-1] - spec.skip)
        self._count = available if spec.limit is None else min(available, spec.limit)

    def __len__(self) -> int:
        return self._count

    @property
    def file_names(self) -> list[str]:
        return [container.name for container, _ in self._parts]

    def read(self, row: int) -> ParsedRow | None:
        """Return the parsed row, or None if a filter or the transform leaves it out. Raises BadSampleError."""
        if isinstance(parsed := self._parse(row), EncodedRow):
            spread = range(0, len(self), 1 + len(self) // _ROWS_COMPARED)
            return self._token_columns.mark(parsed, (result_or_error(self._parse, other) for other in spread))
        return parsed

    def requests_for(self, row: int) -> list[Request]:
        """Return what to prefetch so that reading the row waits for no server."""
        container, _, row_in_container = self._find(row)
        return container.requests_for(row_in_container)

    def locate(self, row: int) -> tuple[str, int]:
        """Return the file, and the row's number in it, counted from 1. For JSON Lines that is its line."""
        container, _, row_in_container = self._find(row)
        return container.locate(row_in_container)

    def stream(self, shard: int, shards: int, seed: int = 0) -> Iterator[StreamedRow]:
        """Yield every `shards`-th row, in order. A bad row's error is yielded, so that the stream can go on."""
        for row in range(shard, len(self), shards):
            yield row, result_or_error(self.read, row)

    def _parse(self, row: int) -> ParsedRow | None:
        container, reader, row_in_container = self._find(row)
        stored = container.read(row_in_container)
        try:
            parsed = reader.read(stored, int(row) + self.spec.skip)
        except AmbiguousRowError as error:
            raise self.stop_at(row, error) from None
        except BadSampleError as error:
            if type(error) is BadSampleError and len(container) == 1 and is_a_whole_table(stored):
                raise BadSampleError(WHOLE_TABLE) from error
            raise
        if parsed is not None and isinstance(stored, AmendedRow):
            return replace(parsed, notices=parsed.notices + stored.notices)
        return parsed

    def stop_at(self, row: int, error: AmbiguousRowError) -> DataError:
        file, number = self.locate(row)
        return DataError(f"Dataset {self.spec.name!r}: {file}, row {number}: {error}\n{where_option_goes('ignore')}")

    def _find(self, row: int) -> tuple[Container, RowReader, int]:
        if not 0 <= row < len(self):
            raise IndexError(f"dataset {self.spec.name!r} has {self._count} rows, and no row {row}")
        stored = int(row) + self.spec.skip
        part = bisect_right(self._starts, stored) - 1
        return *self._parts[part], stored - self._starts[part]


def result_or_error(read: Callable[[Any], ParsedRow | None], row: Any) -> ParsedRow | BadSampleError | None:
    try:
        return read(row)
    except BadSampleError as error:
        return error
