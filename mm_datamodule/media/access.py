"""Opening a media item, and telling a bad file from a failing machine."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

from mm_datamodule.errors import DataError, MediaError, MissingMediaError, UserError
from mm_datamodule.storage.files import is_url, open_binary, request_to_open
from mm_datamodule.storage.prefetch import Request

# What is wrong with this one path. Any other failure would strike sound files too, so skipping would lose good data.
_FAULTS_OF_THE_PATH = (errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES, errno.EPERM)


class Archive(Protocol):
    """A zip or tar file that holds media."""

    def path(self, relative: str) -> "ArchivedPath": ...

    def open(self, member: str) -> BinaryIO: ...

    def request_for(self, member: str, length: int) -> Request | None: ...


class ArchivedPath(str):
    """A path that leads into a zip or tar file, such as `/data/images.zip/cat.jpg`. Only `open_media` can open it."""

    archive: Archive
    member: str


def name_of(source: Any) -> str:
    """Return what an error message calls this item."""
    return str(source) if isinstance(source, str | os.PathLike) else "the media held in the row"


class WatchedFile:
    """A file that remembers a failed read, which decoders would swallow or pass off as damage."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        if self.failure is None:
            try:
                return self._file.read(size if 0 <= size < 2**24 else self._within_file(size))
            except Exception as error:
                self.failure = error
        return b""

    def _within_file(self, size: int) -> int:
        """A damaged header may ask for terabytes, which Python would allocate before reading."""
        position = self._file.tell()
        remaining = max(0, self._file.seek(0, os.SEEK_END) - position)
        self._file.seek(position)
        return remaining if size < 0 else min(size, remaining)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OverflowError, OSError) as error:
            # A damaged file may point outside itself. That is for the decoder to report.
            if isinstance(error, UserError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                self.failure = self.failure or error
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def readline(self, size: int = -1) -> bytes:
        line = bytearray()
        while len(line) != size and not line.endswith(b"\n") and (byte := self.read(1)):
            line += byte
        return bytes(line)


@contextmanager
def open_media(source: Any) -> Iterator[WatchedFile]:
    """Open a path, a URL or bytes. If a read fails, that failure is what leaves the block."""
    with _open(source) as file:
        watched = WatchedFile(file)
        try:
            yield watched
        finally:
            if isinstance(watched.failure, OSError):
                raise _explain(watched.failure, source) from watched.failure
            if watched.failure is not None:
                raise watched.failure


def request_for(location: str, length: int) -> Request | None:
    """Return what to prefetch so that `open_media` has a file's first `length` bytes at hand. None if it is local."""
    if isinstance(location, ArchivedPath):
        return location.archive.request_for(location.member, length)
    return request_to_open(location, length) if is_url(location) else None


def _open(source: Any) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise MediaError(f"expected a media file's path or bytes, not a value of type {type(source).__name__}")
    location = os.fspath(source)
    if "\0" in location:
        raise MediaError(f"{location!r} is not a file name")
    try:
        return source.archive.open(source.member) if isinstance(source, ArchivedPath) else open_binary(location)
    except UnicodeEncodeError as error:
        raise MediaError(f"{location!r} is not a file name") from error
    except OSError as error:
        raise _explain(error, source) from error


def _explain(error: OSError, source: Any) -> UserError:
    name = name_of(source)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingMediaError(f"{name} does not exist")
    if isinstance(error, PermissionError | IsADirectoryError) or error.errno in _FAULTS_OF_THE_PATH:
        return MediaError(f"{name:.500} cannot be opened: {error.strerror or error}")
    return DataError(
        f"Reading {name} failed: {error.strerror or error}. The fault is not in the data, so no row is skipped for it. "
        "Check the disk, the connection and the limit on open files, then run again."
    )
