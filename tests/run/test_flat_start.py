"""With a warm cache, neither the memory nor the work of a start grows with the rows."""

import logging
import re
import tracemalloc
from pathlib import Path

import pytest

from benchmarks import synthetic_index
from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.index import filtered
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.mixture import RowSet
from mm_datamodule.run.state import make_state

WINDOW = 1024


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for name in ("LEAST_WINDOW", "MOST_WINDOW"):
        monkeypatch.setattr(f"mm_datamodule.planning.epochs.{name}", WINDOW)
    monkeypatch.setattr("mm_datamodule.run.row_list.MOST_LISTED_ROWS", 0)


def settings_for(rows, mixture="a#90", bad_every=100):
    settings = {"registry": {"a": synthetic_index.dataset(rows, bad_every=bad_every)}, "mixture": mixture}
    settings |= {
        "max_length": 4096,
        "batching": "bucket",
        "num_workers": 0,
        "val_fraction": 0.01,
        "max_bad_fraction": 0.02,
    }
    synthetic_index.write_index(MultimodalDataModule(**settings))
    return settings


def late_state(settings):
    run = imagined_run(MultimodalDataModule(**settings))
    step = min(run.split("train").steps * 9 // 10, 300)
    run.position.resume_at(0, step, step)
    return make_state(run)


def resume(settings, state):
    loader = MultimodalDataModule(**settings).train_dataloader()
    loader.load_state_dict(state)
    next(iter(loader))
    assert loader.state_dict()["step"] == state["step"] + 1
    return loader


def peak_of_a_resume(settings):
    state = late_state(settings)
    tracemalloc.start()
    try:
        resume(settings, state)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_resume_takes_no_more_memory_on_more_rows_or_in_a_longer_epoch():
    resume(settings := settings_for(20_000), late_state(settings))  # for the late imports
    few = peak_of_a_resume(settings)
    assert peak_of_a_resume(settings_for(420_000)) - few < 800_000  # two bytes for each row more
    assert peak_of_a_resume(settings_for(20_000, "a*50000")) - few < 200_000


def test_a_resume_goes_through_neither_the_rows_nor_the_bad_ones(monkeypatch):
    state = late_state(settings := settings_for(20_000))
    monkeypatch.setattr(filtered, "fit_rows", lambda *_: pytest.fail("the index was read"))
    monkeypatch.setattr(RowSet, "holds", lambda *_: pytest.fail("a subset was chosen"))
    explained, explain = [], BadRow.at
    monkeypatch.setattr(BadRow, "at", lambda *arguments: explained.append(arguments) or explain(*arguments))
    resume(settings, state)
    assert 0 < len(explained) < 10


def test_the_report_that_a_start_names_has_the_bad_rows_of_its_own_mixture(caplog):
    def listed(mixture):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            MultimodalDataModule(**settings_for(20_000, mixture) | {"val_fraction": 0}).train_dataloader()
        return Path(re.search(r"listed in (.*)", caplog.text)[1])

    whole = listed("a")
    assert len(whole.read_text().splitlines()) == 200
    assert 70 < len(listed("a#50").read_text().splitlines()) < 130
    whole.unlink()
    assert len(listed("a").read_text().splitlines()) == 200


def test_an_epoch_of_a_billion_samples_has_a_last_step_where_its_length_says():
    run = imagined_run(MultimodalDataModule(**settings_for(1000, "a*1000000", bad_every=0) | {"val_fraction": 0}))
    plans = run.split("train").plans
    assert plans.first.rates.epoch_size == 10**9
    assert sum(map(len, plans.steps(0, plans.steps_in(0) - 3))) == 3
