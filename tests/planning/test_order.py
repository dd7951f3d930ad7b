import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.planning.order import PassOrder, shuffled
from mm_datamodule.planning.rates import Rates

KEYS = st.integers(0, 2**64 - 1)


@given(st.integers(1, 700), KEYS)
def test_a_shuffle_has_every_number_once(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 16, 30])
def test_over_many_keys_any_two_positions_get_any_two_numbers_about_as_often(size):
    keys = np.arange(200 * size * size)
    first, second = (shuffled(np.full(len(keys), position), size, keys) for position in (0, 1))
    counts = np.bincount(first * size + second, minlength=size * size).reshape(size, size)[~np.eye(size, dtype=bool)]
    assert np.abs(counts / counts.mean() - 1).max() < 0.35


@given(st.integers(1, 300), st.integers(1, 400), KEYS, st.booleans(), st.integers(0, 10**12))
def test_a_pass_has_every_place_once_and_any_window_stays_within_the_bounds(size, take, key, reshuffles, start):
    order = PassOrder(size=size, take=take, key=key, reshuffles=reshuffles)
    assert sorted(order.places(start * size + np.arange(size))) == list(range(size))
    assert (np.sort(order.places(start + np.arange(take))) <= order.bounds()).all()


@pytest.mark.parametrize("take", [1000, 999, 1001, 2000, 500, 750])
def test_a_part_of_a_window_is_drawn_from_all_lengths(take):
    """A window takes only part of its share from a line when the rest comes from the rows that are behind."""
    places = PassOrder(size=1000, take=take, key=take).places(np.arange(200))
    assert np.bincount(places // 250, minlength=4).min() > 30


def test_the_windows_of_the_manuals_example_are_those_of_a_real_order():
    line = np.array([10, 15, 20, 25, 30, 40, 45, 50, 55, 60, 70, 75])
    order = PassOrder(size=12, take=4, key=1)
    assert line[order.places(np.arange(12))].tolist() == [15, 25, 55, 60, 20, 30, 45, 70, 10, 40, 50, 75]
    assert line[order.bounds()].tolist() == [20, 40, 55, 75]


def test_the_largest_line_does_not_overflow():
    order = PassOrder(size=2**31 - 1, take=2**19, key=2**64 - 1, reshuffles=True)
    places = np.sort(order.places(10**15 + np.arange(order.take)))
    assert (np.abs(places - order.bounds()) <= 2 * 2**12).all()
    assert (places <= order.bounds()).all()


@given(
    st.lists(
        st.tuples(st.integers(1, 50), st.lists(st.integers(1, 30), min_size=1, max_size=5)), min_size=1, max_size=5
    ),
    st.integers(0, 10**4),
    st.integers(0, 60),
)
def test_the_parts_add_up_never_fall_and_grow_by_no_more_than_is_promised(shares, start, more):
    rates = Rates(*zip(*shares, strict=True))
    before, after = np.array(rates.taken(start)), np.array(rates.taken(start + more))
    assert (before.sum(), sum(rates.taken_in_turn(start, start + more, more // 2))) == (start, start + more // 2)
    assert ((before <= after) & (after - before <= rates.taken(more, at_most=True))).all()
    assert rates.taken_in_turn(start, start + more, more) == after.tolist()
