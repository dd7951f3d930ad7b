"""A table of byte ranges in the cache, and reading them. Open files belong to the process, not to a container."""

import mmap
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import BinaryIO, TypeAlias

from mm_datamodule.errors import DataError
from mm_datamodule.sources.containers.base import Container, check_row_size
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.storage.files import is_url, read_range
from mm_datamodule.types.budgets import Limits

Span: TypeAlias = tuple[int, int, int]  # first byte, end, and the number of the row that it belongs to
_RECORD = struct.Struct("<3q")
_OPEN_FILES = 128  # twice that many descriptors, of the 1,024 that a process usually may have


class SpanTable:
    """Where a file's rows lie. The table is memory-mapped, so all the workers of a machine share one copy."""

    def __init__(self, file: DataFile, kind: str, scan: Callable[[], Iterable[Span]]) -> None:
        def write(output: BinaryIO) -> None:
            output.writelines(_RECORD.pack(*span) for span in scan())

        self.file = file.pinned()
        self._path = file.derive(kind, write)
        self._count = os.path.getsize(self._path) // _RECORD.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Span:
        try:
            span = _RECORD.unpack_from(_mapped(self._path), index * _RECORD.size)
            if not any(span):
                raise ValueError("it has a hole")
        except (FileNotFoundError, ValueError, struct.error) as error:
            raise DataError(
                f"The cache's table of the rows of {self.file.name} was removed or damaged ({error}). Delete "
                f"{self._path} if it is there, then resume."
            ) from error
        return span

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


@lru_cache(_OPEN_FILES)
def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
