"""Arrow and Parquet files.

Parquet cannot give one row without decoding its whole row group, so it is unpacked once into an uncompressed Arrow
file in the cache, as is compressed Arrow. That file is memory-mapped, and any row of it costs the same.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.arrow_batches import (
    count_rows,
    map_content,
    read_batches,
    single_row,
    write_table_of_batches,
)
from mm_datamodule.sources.containers.base import Container, check_row_size
from mm_datamodule.sources.containers.class_labels import classes_in_metadata, with_class_names
from mm_datamodule.sources.containers.data_file import CHUNK_BYTES, DataFile
from mm_datamodule.sources.fields.values import parse_json
from mm_datamodule.types.budgets import Limits

_MAX_BATCH_ROWS = 8192


class ArrowRows(Container):
    """An uncompressed Arrow file, read where it lies."""

    def __init__(self, file: DataFile, limits: Limits) -> None:
        self.name = file.name
        self._file, self._limits = file, limits

        def scan(output: BinaryIO) -> None:
            with _readable(file):
                write_table_of_batches(file.location, output)

        self._table = file.derive("batches", scan)
        self._count = count_rows(self._table)

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> Any:
        self._file.check_unchanged()
        return row_of(single_row(self._file.location, self._file.version, self._table, row), self._limits)


def open_parquet(file: DataFile, spec: DatasetSpec) -> Container:
    def unpack(output: BinaryIO) -> None:
        import pyarrow.parquet as pq

        stored = file.local() if file.compressed else file
        with _readable(file), stored.open() as stream:
            parquet = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
            _write(output, parquet.schema_arrow, _parquet_batches(parquet))

    return ArrowRows(file.copied_to(file.derive("arrow", unpack)), spec.limits)


def open_arrow(file: DataFile, spec: DatasetSpec) -> Container:
    local = file.local()

    def unpack_if_compressed(output: BinaryIO) -> None:
        with _readable(file):
            content = map_content(local.location)
            if not all(_lies_within(batch, content) for batch in read_batches(content)):
                _write(output, next(read_batches(content)).schema, read_batches(content))

    copy = local.derive("arrow", unpack_if_compressed)
    return ArrowRows(file.copied_to(copy) if Path(copy).stat().st_size else local, spec.limits)


def _parquet_batches(parquet: Any) -> Iterator[Any]:
    """Yield batches of a few megabytes, however large the row groups and their embedded media are."""
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(_MAX_BATCH_ROWS, 1 + CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size))
        yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)


def _write(output: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    import pyarrow as pa

    with pa.ipc.new_stream(output, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    pa.default_memory_pool().release_unused()  # or every forked worker would inherit it


def _lies_within(batch: Any, content: Any) -> bool:
    buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer is not None and buffer.size)
    return all(0 <= buffer.address - content.address < content.size for buffer in buffers)


@contextmanager
def _readable(file: DataFile) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault; Arrow's own complaints have no number
            raise
        raise DataError(f"{file.name} is cut short, damaged or of another format ({error}). Fetch it again.") from error


def row_of(single: Any, limits: Limits) -> dict[str, Any]:
    """Return the only row of an Arrow batch or table, with the Python values that it would have in JSON."""
    if single.get_total_buffer_size() > limits.max_row_bytes:  # a cheap bound on the size
        check_row_size(single.nbytes, limits)
    row, schema = {}, single.schema
    for name, column in zip(schema.names, single.columns, strict=True):
        try:
            value = column.to_pylist()[0]
        except UnicodeDecodeError:
            raise BadSampleError(f"the column {name!r} is not UTF-8 text.") from None
        restore = _restorer(column.type) if isinstance(value, str | list | dict) else None
        row[name] = restore(value, limits) if restore else value
    features = (schema.metadata or {}).get(b"huggingface")
    if features and (classes := classes_in_metadata(features)):
        row = with_class_names(row, classes)
    return row


@lru_cache(1024)
def _restorer(kind: Any) -> Callable[[Any, Limits], Any] | None:
    """Return a function that undoes what storing did to values of this type, or None if it did nothing."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return lambda text, limits: parse_json(text.encode(), limits, "a JSON column")
    if pa.types.is_map(kind):
        return lambda pairs, limits: dict(pairs)
    if pa.types.is_struct(kind):
        # A struct has the keys of all rows together. Left in, their nulls would be trained on as a tool's arguments.
        fields = {field.name: _restorer(field.type) or _keep for field in kind}
        return lambda struct, limits: {
            name: fields[name](value, limits) for name, value in struct.items() if value is not None
        }
    if hasattr(kind, "value_field") and (restore := _restorer(kind.value_type)):
        return lambda values, limits: [None if value is None else restore(value, limits) for value in values]
    return None


def _keep(value: Any, limits: Limits) -> Any:
    return value
