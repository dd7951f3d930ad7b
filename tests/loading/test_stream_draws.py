"""Which rows a stream over files takes. The oracles are counts, and the rows that a planned epoch has."""

import tracemalloc
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest

from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.selection import Part, SelectedShare
from mm_datamodule.migrations.old_data import held_out
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning import PlanSettings
from mm_datamodule.run.stream_draws import Draws
from mm_datamodule.storage.digests import digest
from tests.rows import ids_in, write_numbered


def share(*sets, weight=None, first=0, repeats=1):
    sets = [RowSet(size=rows, count=rows) if isinstance(rows, int) else rows for rows in sets]
    parts = tuple(Part(dataset=first + number, rows=rows, repeats=repeats) for number, rows in enumerate(sets))
    return SelectedShare(name="rows", weight=weight, parts=parts)


def draws_of(*shares, **settings):
    return Draws(shares, PlanSettings(max_length=8, **settings))


def whole(draws, epoch=0):
    return list(draws.rows(epoch, 0, 1, count()))


@pytest.mark.parametrize("val_fraction", [0, 0.1])
def test_subsets_repeats_and_held_out_rows_are_those_of_a_planned_epoch(tmp_path, val_fraction):
    path = write_numbered(tmp_path / "a.jsonl", range(2100), longest=4)
    datasets = {"a": path, "head": {"path": path, "subset": "head"}, "more": {"file_name": path, "num_samples": 2500}}
    settings = dict(registry={"datasets": datasets}, max_length=512, num_workers=0, val_fraction=val_fraction)
    mixture = "a#10*2+a#1+head#60+more"
    streamed = imagined_run(MultimodalDataModule(mixture=mixture, batching="stream", **settings))
    planned = MultimodalDataModule(mixture=mixture, **settings)
    for split in ("train", "val") if val_fraction else ("train",):
        rows = [row.number for shard in range(3) for row in streamed.split(split).rows.rows(1, shard, 3, count())]
        assert Counter(rows) == Counter(ids_in(list(getattr(planned, f"{split}_dataloader")())))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("size", [40, 100, 360])
def test_weighted_epochs_take_turns_at_the_rows(shuffle, size):
    shares = share(50, 21, weight=3, repeats=7), share(30, weight=1, first=2)
    draws, seen = draws_of(*shares, samples_per_epoch=size, shuffle=shuffle), Counter()
    for epoch in range(9):
        seen.update(rows := whole(draws, epoch))
        assert (len(rows), sum(dataset == 2 for dataset, _ in rows)) == (size, size // 4)
        for counts in (seen, Counter(rows)):
            first = [counts[dataset, row] for dataset, rows in enumerate((50, 21)) for row in range(rows)]
            assert np.ptp(first) <= 1 >= np.ptp([counts[2, row] for row in range(30)])


def test_temperature_evens_out_the_sizes():
    rows = whole(draws_of(share(900), share(100, first=1), temperature=2.0))
    assert Counter(dataset for dataset, _ in rows) == {0: 750, 1: 250}


def test_without_shuffling_rows_come_in_the_order_of_their_files():
    draws = draws_of(share(3, repeats=2), share(2, first=1), shuffle=False)
    assert whole(draws) == whole(draws, 5) == [(0, 0), (0, 1), (0, 2)] * 2 + [(1, 0), (1, 1)]


def test_any_stretch_of_a_shard_is_as_mixed_as_a_random_draw():
    draws = draws_of(share(10**6, weight=3), share(10**6, weight=1, first=1), samples_per_epoch=10**6)
    datasets, rows = np.array(list(islice(draws.rows(0, 5, 8, count()), 300 * 64))).reshape(300, 64, 2).T
    for values, mean, variance in ((datasets, 1 / 4, 3 / 16), (rows / 10**6, 1 / 2, 1 / 12)):
        assert values.mean() == pytest.approx(mean, abs=0.01)
        assert values.mean(axis=0).std() == pytest.approx((variance / 64) ** 0.5, rel=0.15)


def test_the_order_follows_the_seed_and_the_epoch_and_never_changes():
    """Checkpoints rely on it. If it changes, a migration must find the rows that were trained in this order."""
    shares = share(RowSet.of(~held_out(5000, 0.1)).taking(3000), weight=2), share(70, weight=1, first=1)
    assert digest(repr(whole(draws_of(*shares), 1))) == "974892ad45f5dcd0"
    assert whole(draws_of(*shares), 1) not in (whole(draws_of(*shares), 2), whole(draws_of(*shares, seed=1), 1))


def test_any_place_of_a_huge_epoch_is_read_in_little_memory():
    tracemalloc.start()
    draws = draws_of(share(10**9, repeats=1000), share(RowSet(size=3 * 10**6, count=2_900_000), first=1))
    rows = list(islice(draws.rows(3, 7, 1000, count(10**9 - 300)), 300))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(set(rows)), peak < 4e6) == (300, True)
    assert list(draws.rows(3, 7, 1000, iter([10**9 - 290, 10**9 - 1]))) == [rows[10], rows[-1]]


def test_an_epoch_that_cannot_be_numbered_is_refused():
    with pytest.raises(ConfigError, match="Lower its"):
        draws_of(share(10, repeats=10**19))
