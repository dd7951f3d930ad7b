import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.migrations.old_data import held_out as held_out_by_number
from mm_datamodule.mixture import Registry, RowSet, resolve_mixture


def held_out(size, fraction):
    return held_out_by_number(size, fraction).array()


def select(marks, size, val_fraction=0, path="/data/a.jsonl", **options):
    (share,) = resolve_mixture(f"a{marks}", Registry.load({"a": {"path": path, **options}}))
    return share.terms[0].select(RowSet.of(~held_out_by_number(size, val_fraction))).array()


def splitmix64(number):
    z = number * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_the_choices_are_pinned_since_users_runs_depend_on_them():
    assert splitmix64(1) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    rows = range(40_000)
    assert select("#1", len(rows)).tolist() == sorted(sorted(rows, key=lambda row: splitmix64(row + 1))[:400])
    expected = sorted(sorted(rows, key=lambda row: splitmix64(row + 2**40))[:400])
    assert np.flatnonzero(held_out(len(rows), 0.01)).tolist() == expected


@given(st.integers(0, 90), st.sampled_from([0, 0.3]), st.integers(1, 100), st.integers(1, 100))
def test_a_subset_rounds_down_keeps_the_order_and_lies_within_any_larger_one(size, fraction, one, other):
    rows, low, high = np.flatnonzero(~held_out(size, fraction)).tolist(), min(one, other), max(one, other)
    small, large = select(f"#{low}", size, fraction).tolist(), select(f"#{high}", size, fraction, "/moved/b.jsonl")
    assert small == sorted(sorted(rows, key=lambda row: splitmix64(row + 1))[: len(rows) * low // 100])
    assert set(small) <= set(large.tolist()) <= set(rows)


def test_head_takes_the_first_rows_that_are_not_held_out():
    rows = np.flatnonzero(~held_out(200_000, 0.2))
    assert select("#50", 200_000, 0.2, subset="head").tolist() == rows[:80_000].tolist()


def test_more_rows_than_there_are_repeat_evenly():
    assert sorted(np.bincount(RowSet(size=10, count=10).taking(23).array())) == [2] * 7 + [3] * 3


def test_choices_spread_over_a_sorted_file_and_are_unrelated():
    subset, validation = select("#10", 100_000), held_out(100_000, 0.1)
    for counts in (np.bincount(subset // 10_000), np.bincount(subset % 10), validation.reshape(10, -1).sum(1)):
        assert np.abs(counts - 1000).max() < 120
    assert abs(validation[subset].sum() - 1000) < 120
