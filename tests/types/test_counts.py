import numpy as np
import pytest

from mm_datamodule.types.counts import Counts, Mask


@pytest.mark.parametrize("seed", range(20))
def test_counts_do_what_an_array_of_integers_does(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 70))
    values, among = rng.integers(0, rng.choice([1, 2, 300]), size), rng.random(size) < 0.6
    among[0] = True
    counts, mask, more = Counts.of(values), Mask.of(among), rng.integers(0, size, 3 * size)
    copy = counts.copy()
    counts.add(more)
    assert copy.array().tolist() == values.tolist()
    values += np.bincount(more, minlength=size)
    assert counts[np.arange(size)].tolist() == counts.array().tolist() == values.tolist()
    least = values[among].min()
    assert (counts.least(mask), counts.most(mask)) == (least, values[among].max())
    assert counts.lowered(int(least), mask).array().tolist() == (values - least * among).tolist()
    assert counts.cleared(mask).array().tolist() == (values * ~among).tolist()
    assert ((~mask).count(), counts.nonzero().count()) == ((~among).sum(), np.count_nonzero(values))


def test_a_mask_is_made_block_by_block():
    assert np.array_equal(Mask.where(150_001, lambda places: places % 3 == 0).array(), np.arange(150_001) % 3 == 0)
