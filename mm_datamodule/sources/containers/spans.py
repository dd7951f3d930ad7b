"""A table of byte ranges in the cache, and reading them. Open files belong to the process, not to a container."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from mm_datamodule.errors import DataError
from mm_datamodule.sources.containers.base import Container, check_row_size
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter
from mm_datamodule.storage.files import is_url, read_range
from mm_datamodule.types.budgets import Limits

Span: TypeAlias = tuple[int, int, int]  # first byte, end, and the number of the row that it belongs to
_SPANS_AT_ONCE = 2**14
_OPEN_FILES = 128  # of the 1,024 descriptors that a process usually may have
_MAPPED_TABLES = 1024  # a mapping holds no descriptor


class SpanTable:
    """Where a file's rows lie. The table is memory-mapped, so all the workers of a machine share one copy."""

    def __init__(self, file: DataFile, kind: str, scan: Callable[[], Iterable[Span]]) -> None:
        self.file = file.pinned()
        self._path = file.derive(f"{kind}.arrays", lambda output: _write_spans(output, scan()))
        self._count = len(ArrayFile(Path(self._path)).arrays["spans"])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Span:
        try:
            table = _mapped(self._path)
        except FileNotFoundError as error:
            raise DataError(
                f"The cache's table of the rows of {self.file.name} was removed. Resume, and it is rebuilt."
            ) from error
        [[start, end, number]] = table.checked("spans", index, index + 1).tolist()
        return start, end, number

    def read(self, start: int, end: int) -> bytes:
        file = self.file
        if is_url(file.location):
            try:
                return read_range(file.location, start, end, file.mark)
            except FileNotFoundError as error:
                raise DataError(f"{file.name} was removed while it was in use. Put it back.") from error
        file.check_unchanged()
        return _opened(file.location, file.version, os.getpid()).read(start, end)


class SpanRows(Container):
    """A container in which each row is one range of a file's bytes."""

    def __init__(self, file: DataFile, limits: Limits, kind: str, scan: Callable[[], Iterable[Span]]) -> None:
        self.name = file.name
        self._limits = limits
        self._spans = SpanTable(file, kind, scan)

    def __len__(self) -> int:
        return len(self._spans)

    def locate(self, row: int) -> tuple[str, int]:
        return self.name, self._spans[row][2]

    def stored(self, row: int) -> bytes:
        start, end, _ = self._spans[row]
        check_row_size(end - start, self._limits)
        return self._spans.read(start, end)


class _OpenFile:
    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)


@lru_cache(_OPEN_FILES)
def _opened(path: str, version: object, process: int) -> _OpenFile:
    """Each process opens the file for itself, since a forked one would share its parent's position in it."""
    return _OpenFile(path)


@lru_cache(_MAPPED_TABLES)
def _mapped(path: str) -> ArrayFile:
    return ArrayFile(Path(path))


def _write_spans(output: BinaryIO, spans: Iterable[Span]) -> None:
    writer, numbers = ArrayWriter(output, {"spans": (np.int64, (-1, 3))}), chain.from_iterable(spans)
    while len(block := np.fromiter(islice(numbers, 3 * _SPANS_AT_ONCE), np.int64)):
        writer.append("spans", block.reshape(-1, 3))
    writer.finish()
