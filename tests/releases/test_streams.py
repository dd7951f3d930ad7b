"""Streams that a release saved in the middle of an epoch. The oracle is the rows that the release went on with."""

import json
from collections import Counter
from itertools import chain, islice

import pytest

from mm_datamodule.errors import DataError
from tests.releases.streams import RUNS, data_in, recorded
from tests.rows import ids_in


def loader_of(folder, release, name, state=None, **changes):
    loader = data_in(folder, **RUNS[release][name][0] | changes).train_dataloader()
    loader.load_state_dict(json.loads(json.dumps(state or recorded(release, name)["state"])))
    return loader


@pytest.mark.parametrize(
    ("release", "name"), [("0.1.0", "weighted"), ("0.1.0", "workers"), ("0.1.0", "iterable"), ("0.2.0", "workers")]
)
def test_the_epoch_goes_on_with_the_rows_that_it_had_left_through_further_resumes(tmp_path, release, name):
    rows, state = [], None
    for batches in (0, 6, 70, None):  # the third resume finds progress that the ranks have shared
        loader = loader_of(tmp_path, release, name, state)
        rows += ids_in(list(islice(loader, batches)))
        if (state := loader.state_dict())["epoch"]:
            break
    assert Counter(rows) == Counter(chain(*recorded(release, name)["rows"]))
    if name != "weighted":  # whose rows that are held out are the checkpoint's
        (new := data_in(tmp_path, **RUNS[release][name][0]).train_dataloader()).set_epoch(1)
        assert ids_in(list(loader)) == ids_in(list(new))


def test_ranks_go_on_with_the_rows_that_they_had_left_between_them(tmp_path):
    rows = [ids_in(list(loader_of(tmp_path, "0.2.0", "ranks", data_parallel=(rank, 2)))) for rank in range(2)]
    assert Counter(chain(*rows)) == Counter(chain(*recorded("0.2.0", "ranks")["rows"]))


def test_an_iterable_beside_files_keeps_the_steps_of_the_last_release(tmp_path):
    loader = loader_of(tmp_path, "0.2.0", "file_and_iterable")
    assert list(map(ids_in, loader)) == recorded("0.2.0", "file_and_iterable")["rows"]


def test_an_iterable_beside_files_in_the_first_order_is_refused_with_the_ways_on(tmp_path):
    with pytest.raises(DataError, match=r'finish this epoch.*"restart"'):
        loader_of(tmp_path, "0.1.0", "file_and_iterable")
    with pytest.warns(UserWarning, match="starts afresh"):
        assert len(ids_in(list(loader_of(tmp_path, "0.1.0", "file_and_iterable", on_changed_data="restart")))) == 270
    at_the_end = recorded("0.1.0", "file_and_iterable")["state"] | {"epoch": 1, "step": 0}
    assert len(ids_in(list(loader_of(tmp_path, "0.1.0", "file_and_iterable", at_the_end)))) == 270


def test_a_stream_that_trained_on_validation_rows_goes_on_without_them_and_loses_no_other(tmp_path):
    validated = set(ids_in(list(data_in(tmp_path, **RUNS["0.2.0"]["overlap"][0]).val_dataloader())))
    old = recorded("0.2.0", "overlap")["rows"]
    assert validated & set(chain(*old))
    expected = [[row for row in batch if row not in validated] for batch in old]
    assert list(map(ids_in, loader_of(tmp_path, "0.2.0", "overlap"))) == expected


def test_another_mixture_is_refused(tmp_path):
    with pytest.raises(DataError, match="The mixture or its datasets' rows differ"):
        loader_of(tmp_path, "0.1.0", "workers", mixture="a+b#60*3")
