"""Reading a path or URL, and writing a file so that nobody sees half of it."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
import tenacity
from braceexpand import braceexpand

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.storage.prefetch import Request, prefetched
from mm_datamodule.storage.servers import (
    HUB,
    WEB,
    FileStart,
    Mark,
    connect,
    describe,
    fetch,
    fetch_start,
    in_time,
    mark_of,
    status_of,
)
from mm_datamodule.types.text import for_message, redacted

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_PAUSES = (0.2, 1.0, 4.0, 15.0, 40.0)  # seconds; together they outlast a server's restart
_GIVE_UP_SECONDS = 75  # tries that each wait for a time-out are fewer
_WORTH_A_LINE_SECONDS = 5
_LISTING_PATIENCE = 10
_BYTES_PER_DEADLINE = 16 * 2**20
_READ_AHEAD = 256 * 2**10  # a header, or a typical photo, in one request
_MOST_READ_AHEAD = 4 * 2**20
MOST_EXPANSIONS = 1_000_000
_BRACE_MARKS = re.compile(
    r"\{(?P<first>-?\d+)\.\.(?P<last>-?\d+)(\.\.(?P<step>-?\d+))?\}|\{(?P<low>[A-Za-z])\.\.(?P<high>[A-Za-z])\}|[{},]"
)
_PROTOCOL = re.compile(r"[A-Za-z][\w:.-]*://")


def is_url(location: str) -> bool:
    return _PROTOCOL.match(location) is not None


def split_query(location: str) -> tuple[str, str]:
    """Return a web address's path, and its query with the question mark. Elsewhere that mark is part of a name."""
    if not location.startswith(WEB):
        return location, ""
    path, mark, query = location.partition("?")
    return path, mark + query


def shown(location: str) -> str:
    """Return what messages, reports and predictions call a file."""
    return redacted(location) if is_url(location) else location


def expand_braces(pattern: str) -> Iterator[str]:
    """Expand `{00..99}` and `{a,b}` as a shell does. Braces that do not pair up are part of the name."""
    if count_expansions(pattern) > MOST_EXPANSIONS:
        raise ConfigError(f"The braces in {pattern} stand for over {MOST_EXPANSIONS:,} names. Narrow them.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        return iter([pattern])


def count_expansions(pattern: str) -> int:
    """Return how many names the braces stand for, without making any of them."""
    levels = [[1]]  # for each open brace, the count of each of its choices so far
    for mark in _BRACE_MARKS.finditer(pattern):
        if mark["first"]:
            span = abs(int(mark["last"]) - int(mark["first"]))
            levels[-1][-1] *= span // (abs(int(mark["step"] or 1)) or 1) + 1
        elif mark["low"]:
            levels[-1][-1] *= abs(ord(mark["high"]) - ord(mark["low"])) + 1
        elif mark[0] == "{":
            levels.append([1])
        elif len(levels) > 1 and mark[0] == ",":
            levels[-1].append(1)
        elif len(levels) > 1:
            choices = levels.pop()
            levels[-1][-1] *= sum(choices)
    return levels[0][0]


def open_binary(location: str) -> BinaryIO:
    """Open a local path or an fsspec URL for seekable reading.

    A missing file is a FileNotFoundError. A failed request is tried again, and if the server stays out of reach or
    refuses access, opening or reading raises DataError: that says nothing about the file, so it must not be skipped.
    Reading also raises DataError if the remote file has been replaced since it was opened.
    """
    if not is_url(location):
        return open(location, "rb")
    found = prefetched(location, 0, 1)
    start: FileStart = found[1] if found else _read_start(location, _READ_AHEAD)
    return RemoteFile(location, start.size, start.mark, start.data)


def request_to_open(url: str, length: int) -> Request:
    """Return what to prefetch so that `open_binary` and reading the first `length` bytes need no request."""
    return Request(url, 0, length, partial(_read_start, url, length))


def _read_start(url: str, length: int) -> FileStart:
    start = ask_server(url, lambda filesystem, path: fetch_start(url, filesystem, path, length), patience=1)
    if start is not None:
        return start
    info = remote_info(url)
    if info["type"] == "directory":
        raise IsADirectoryError(redacted(url))
    if info["size"] is None:
        data = ask_server(url, lambda filesystem, path: filesystem.cat_file(path))
        return FileStart(data, len(data), None)
    return FileStart(_read_range(url, 0, min(length, info["size"]), mark := mark_of(info)), info["size"], mark)


def remote_info(url: str) -> dict[str, Any]:
    """Return what the server knows of a file or folder: its type, its size and often a version tag."""
    return ask_server(url, partial(describe, url), patience=1)


def read_range(url: str, start: int, end: int, mark: Mark | None) -> bytes:
    """Fetch bytes `start:end` of the version of a remote file that has this mark, and is known to hold them."""
    if found := prefetched((url, mark), start, end):
        first, data = found
        return bytes(data[start - first : end - first])
    return _read_range(url, start, end, mark)


def request_to_read(url: str, start: int, end: int, mark: Mark | None) -> Request:
    """Return what to prefetch so that `read_range` needs no request for any part of this range."""
    return Request((url, mark), start, end, partial(_read_range, url, start, end, mark))


def _read_range(url: str, start: int, end: int, mark: Mark | None) -> bytes:
    if start >= end:
        return b""

    def request(filesystem: Any, path: str) -> bytes:
        data, described, _ = fetch(url, filesystem, path, start, end)
        if mark and not mark.is_in(described if described.get(mark.tag) else filesystem.info(path)):
            raise _overwritten(url)
        if len(data) > end - start:  # a plain web server ignores the range, and starts at the first byte
            data = data[start:end]
        if len(data) != end - start:
            raise ConnectionError(f"got {len(data)} of {end - start} bytes")
        return data

    return ask_server(url, request, patience=1 + (end - start) / _BYTES_PER_DEADLINE)


def _overwritten(url: str) -> DataError:
    return DataError(f"{url} was changed while it was in use. Put it back, or start a new run.")


class RemoteFile(fsspec.spec.AbstractBufferedFile):  # type: ignore[misc]
    """A file whose reads are separate requests, so that a dropped connection loses only one of them.

    Requests grow while the file is read from front to back. Its `head` is kept, since decoders go back there.
    """

    def __init__(self, url: str, size: int, mark: Mark | None, head: bytes = b"") -> None:
        super().__init__(None, url, size=size, cache_type="none")
        self._mark, self._head = mark, head
        self._block_start, self._block, self._ahead = 0, head, _READ_AHEAD

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (end := min(end, self.size)) <= len(self._head):
            return self._head[start:end]
        block_end = self._block_start + len(self._block)
        if start < self._block_start or end > block_end:
            goes_on = bool(self._block) and self._block_start <= start <= block_end + self._ahead
            self._ahead = min(2 * self._ahead, _MOST_READ_AHEAD) if goes_on else _READ_AHEAD
            kept = self._block[start - self._block_start :] if goes_on else b""
            more = read_range(self.path, start + len(kept), min(end + self._ahead, self.size), self._mark)
            self._block_start, self._block = start, kept + more
        return self._block[start - self._block_start : end - self._block_start]


def ask_server(url: str, request: Callable[[Any, str], T], patience: float = _LISTING_PATIENCE) -> T:
    """Call `request(filesystem, path)`, and call it again while it fails for a reason that may pass."""

    def tell(state: tenacity.RetryCallState) -> None:
        if state.outcome and time.monotonic() - state.start_time > _WORTH_A_LINE_SECONDS:
            log.warning(for_message(f"Still trying to read {url} ({state.outcome.exception()})."))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ConnectionError),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_PAUSES)),
        stop=tenacity.stop_after_attempt(len(RETRY_PAUSES) + 1)
        | (tenacity.stop_after_attempt(2) & tenacity.stop_after_delay(_GIVE_UP_SECONDS)),
        before_sleep=tell,
        reraise=True,
    )
    try:
        return retrying(lambda: _ask_once(url, request, patience))
    except ConnectionError as error:
        raise DataError(
            f"Could not read {url} in {retrying.statistics['attempt_number']} tries ({error}). "
            "Check the server and the network, then resume."
        ) from None


def _ask_once(url: str, request: Callable[[Any, str], T], patience: float) -> T:
    """Make one request, and sort its failure: the file is missing or changed, access is refused, or it may pass.

    A client's own exception is left out of the traceback, since it quotes the URL with its secrets.
    """
    try:
        return in_time(url, lambda: request(*connect(url)), patience)  # some clients connect as they are made
    except DataError:
        raise
    except Exception as error:
        # fsspec reports any failure of an HTTP lookup, and the Hub's refusal, as the cause of a FileNotFoundError.
        wrapped = isinstance(error, FileNotFoundError) and url.lower().startswith((*WEB, HUB))
        cause = (error.__cause__ or error) if wrapped else error
        status = status_of(cause)
        if status == 416:  # the file no longer reaches to the range
            raise _overwritten(url) from None
        if isinstance(cause, PermissionError) or status in (401, 403, 407) or "Credential" in type(cause).__name__:
            raise DataError(f"Access to {url} was refused ({cause}). Check the credentials.") from None
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise FileNotFoundError(f"No such file: {redacted(url)}") from None
        # Each client library has its own exceptions. Python's others, such as TypeError, are programming errors.
        if isinstance(cause, OSError | EOFError) or type(cause).__module__ != "builtins":
            raise ConnectionError(f"{type(cause).__name__}: {cause}") from error
        raise cause from None


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing that appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
