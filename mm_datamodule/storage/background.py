"""Waiting for many requests at once, in threads that each end with their call.

There is no pool. So a forked process inherits nothing that it needs, and Python does not wait for a frozen request as
it exits.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 32


def in_background(call: Callable[[], R], answer: Future[R] | None = None) -> Future[R]:
    """Start a call, and return the future that gets its result or its exception."""
    answer = answer or Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


def map_at_once(function: Callable[[T], R], items: Iterable[T], at_once: int = REQUESTS_AT_ONCE) -> Iterator[R]:
    """Yield what `map` would, and raise where it would, with several calls under way."""
    started: deque[Future[R]] = deque()
    for item in items:
        started.append(in_background(partial(function, item)))
        if len(started) >= at_once:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
