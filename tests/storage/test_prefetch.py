import threading
import time
from functools import partial

import pytest

from mm_datamodule.errors import DataError
from mm_datamodule.storage import prefetch
from mm_datamodule.storage.background import REQUESTS_AT_ONCE, map_at_once
from mm_datamodule.storage.prefetch import Prefetcher, Request


def test_calls_at_once_give_their_results_and_their_first_error_in_order():
    def late_ones_first(number):
        time.sleep((8 - number) / 500)
        return 12 // (number - 4) // (number - 6)

    results = map_at_once(late_ones_first, range(8), 3)
    assert [next(results) for _ in range(4)] == list(map(late_ones_first, range(4)))
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("brought", "fetched"), [(30, 3), (10, 8), (0, 20)])
def test_answers_never_take_more_than_the_bound(monkeypatch, brought, fetched):
    monkeypatch.setattr(prefetch, "MOST_BYTES", 100)
    prefetcher, calls = Prefetcher(), []
    for file in range(20):
        prefetcher.add(Request(file, 0, 30, lambda: calls.append(1) or bytes(brought)))
    answers = [prefetcher.answer(file, 0, 30) for file in range(20)]
    assert answers == [(0, bytes(brought))] * fetched + [None] * (20 - fetched)
    assert len(calls) == fetched


def test_a_failing_server_gets_no_more_requests_than_were_under_way():
    prefetcher, calls, all_added = Prefetcher(), [], threading.Event()

    def fail(file):
        calls.append(file)
        all_added.wait(20)
        raise DataError(f"no {file}")

    for file in range(3 * REQUESTS_AT_ONCE):
        prefetcher.add(Request(file, 0, 1, partial(fail, file)))
    all_added.set()
    for file in range(REQUESTS_AT_ONCE):
        with pytest.raises(DataError, match=f"no {file}$"):
            prefetcher.answer(file, 0, 1)
    assert sorted(calls) == list(range(REQUESTS_AT_ONCE))
