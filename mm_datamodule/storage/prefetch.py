"""Requests that are made before their answers are needed.

Only the waiting moves to other threads. Whoever reads a file makes the same calls in the same order as before, and
`files.py` answers them from here where it can. A request that failed raises its error in the reader, at that moment.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sized
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mm_datamodule.errors import DataError
from mm_datamodule.storage.background import REQUESTS_AT_ONCE, in_background

MOST_BYTES = 256 * 2**20
_CLOSING_SECONDS = 2


class Request(NamedTuple):
    """A call that fetches bytes `start:end` of a file, or fewer if the file ends sooner."""

    file: Hashable
    start: int
    end: int
    fetch: Callable[[], Sized]


@dataclass(slots=True)
class _Job:
    request: Request
    answer: Future[Any] = field(default_factory=Future)


class Prefetcher:
    """Makes requests in their order, several at once, until their answers would take more than MOST_BYTES.

    What does not fit is not prefetched, so it is fetched when it is read.
    """

    def __init__(self) -> None:
        self._jobs: dict[Hashable, list[_Job]] = {}
        self._waiting: deque[_Job] = deque()
        self._running = self._bytes = 0  # a running request counts with the most that it may bring
        self._lock = threading.Lock()

    def add(self, request: Request) -> None:
        if self._covering(request.file, request.start, request.end) is None:
            self._jobs.setdefault(request.file, []).append(job := _Job(request))
            with self._lock:
                self._waiting.append(job)
                self._start_more()

    def answer(self, file: Hashable, start: int, end: int) -> tuple[int, Any] | None:
        """Wait for a request that covers the range, and return its first byte's place and its answer."""
        job = self._covering(file, start, end)
        if job is None or job.answer.cancel():  # one that has not started is left to the reader
            return None
        return job.request.start, job.answer.result()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Let this thread's reads take the answers."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def close(self) -> None:
        """Drop the answers. Those that nobody asked for get a moment to come, since a fork may follow."""
        with self._lock:
            self._waiting.clear()
        if running := [job.answer for jobs in self._jobs.values() for job in jobs if job.answer.running()]:
            wait(running, _CLOSING_SECONDS)
        self._jobs.clear()

    def _covering(self, file: Hashable, start: int, end: int) -> _Job | None:
        jobs = self._jobs.get(file, ())
        return next((job for job in jobs if job.request.start <= start and end <= job.request.end), None)

    def _start_more(self) -> None:
        while self._waiting and self._running < REQUESTS_AT_ONCE:
            most = self._waiting[0].request.end - self._waiting[0].request.start
            if self._bytes + most > MOST_BYTES and self._running:
                return  # the running ones may bring less than they count with
            job = self._waiting.popleft()
            if self._bytes + most <= MOST_BYTES and job.answer.set_running_or_notify_cancel():
                self._running += 1
                self._bytes += most
                in_background(partial(self._run, job.request), job.answer)

    def _run(self, request: Request) -> Sized:
        answer: Sized = b""
        try:
            answer = request.fetch()
            return answer
        except DataError:  # the run will stop, so a failing server is spared the other requests
            with self._lock:
                self._waiting.clear()
            raise
        finally:
            with self._lock:
                self._running -= 1
                self._bytes += len(answer) - (request.end - request.start)
                self._start_more()


_in_use: ContextVar[Prefetcher | None] = ContextVar("prefetcher", default=None)


def prefetched(file: Hashable, start: int, end: int) -> tuple[int, Any] | None:
    """Return `Prefetcher.answer` of the prefetcher that is in use, if there is one."""
    prefetcher = _in_use.get()
    return prefetcher.answer(file, start, end) if prefetcher else None
