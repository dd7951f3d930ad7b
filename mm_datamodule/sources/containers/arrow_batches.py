"""Reaching one batch of a memory-mapped Arrow file without reading those before it.

An open batch takes some kilobytes, and 100 million rows may be 100,000 batches. So a table in the cache says where each
batch lies, and only the latest few are kept open.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mm_datamodule.storage.array_file import ArrayFile, write_arrays

_MAPPED_FILES = 1024  # a mapping holds no file descriptor
_OPEN_BATCHES = 64


def map_content(path: str) -> Any:
    import pyarrow as pa

    with pa.memory_map(path) as mapped:
        return mapped.read_buffer()


def read_batches(content: Any) -> Iterator[Any]:
    reader = _reader(content)
    if _has_a_footer(content):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader


def write_table_of_batches(path: str, output: BinaryIO) -> None:
    """Write each batch's first row and, if the file is a stream with no dictionary, its first byte."""
    import pyarrow as pa

    content, rows, offsets = map_content(path), array("q", [0]), array("q")
    if _has_a_footer(content):
        rows.extend(map(len, read_batches(content)))
    else:
        reader = _reader(content, stream := pa.BufferReader(content))
        offsets.append(stream.tell())
        for batch in reader:
            rows.append(len(batch))
            offsets.append(stream.tell())
        if reader.stats.num_dictionary_batches:
            del offsets[:]
    write_arrays(output, {"starts": np.cumsum(rows), "offsets": np.asarray(offsets)}, {"rows": sum(rows)})


def count_rows(table: str) -> int:
    return int(ArrayFile(Path(table)).notes["rows"])


def single_row(path: str, version: object, table: str, row: int) -> Any:
    """Return a batch that holds only this row."""
    starts, _ = _opened(path, version, table)
    number = bisect_right(starts, row) - 1
    return _batch(path, version, table, number).slice(row - starts[number], 1)


@lru_cache(_OPEN_BATCHES)
def _batch(path: str, version: object, table: str, number: int) -> Any:
    return _opened(path, version, table)[1](number)


@lru_cache(_MAPPED_FILES)
def _opened(path: str, version: object, table: str) -> tuple[memoryview, Callable[[int], Any]]:
    """Return each batch's first row, and a function that gives a batch by its number."""
    import pyarrow as pa

    content, stored = map_content(path), ArrayFile(Path(table))
    starts, offsets = stored.checked("starts").data, stored.checked("offsets")
    if _has_a_footer(content):
        return starts, _reader(content).get_batch
    if not len(offsets):  # a batch with a dictionary depends on the messages before it, so all are read once
        return starts, list(read_batches(content)).__getitem__
    read = partial(pa.ipc.read_record_batch, schema=_reader(content).schema)
    return starts, lambda number: read(content.slice(offsets[number]))


def _reader(content: Any, stream: Any = None) -> Any:
    import pyarrow as pa

    open_reader = pa.ipc.open_file if _has_a_footer(content) else pa.ipc.open_stream
    return open_reader(content if stream is None else stream, options=pa.ipc.IpcReadOptions(use_threads=False))


def _has_a_footer(content: Any) -> bool:
    return bool(content[:6].to_pybytes() == b"ARROW1")
