"""A stream leaves out the rows that `exclude` lists, and those that evaluation has."""

from itertools import count, islice

import pytest

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import ConfigError, DataError
from tests.rows import ids_in, numbered_rows, write_numbered


class Rows:
    def __init__(self, ids=None):
        self.ids = ids

    def __iter__(self):
        return (numbered_rows([n])[0] for n in self.ids or count())


def stream(datasets, mixture="a", **settings):
    usual = dict(max_length=32, num_workers=0, batching="stream")
    return MultimodalDataModule(mixture=mixture, registry={"datasets": datasets}, **usual | settings)


@pytest.fixture
def listing(tmp_path):
    """Write an `exclude` file, with the ids that an index gives these rows."""

    def write(rows):
        data = stream({"a": write_numbered(tmp_path / "listed.jsonl", rows)}, batching="pack")
        infos = [data.batch_info(number) for number, _ in enumerate(data.train_dataloader())]
        (tmp_path / "exclude.txt").write_text("".join(f"{one.id}\n" for info in infos for one in info.samples))
        return str(tmp_path / "exclude.txt")

    return write


@pytest.mark.parametrize(("kind", "workers"), [("file", 2), ("iterable", 0)])
def test_listed_rows_and_those_of_evaluation_are_left_out_and_counted(tmp_path, listing, caplog, kind, workers):
    def dataset(name, rows):
        return {"dataset": Rows(rows)} if kind == "iterable" else {"path": write_numbered(tmp_path / name, rows)}

    datasets = {
        "a": dataset("a.jsonl", range(100)) | {"exclude": listing(range(10, 17))},
        "val": dataset("val.jsonl", range(90, 120)) | {"exclude": str(tmp_path / "exclude.txt")},
        "test": dataset("test.jsonl", range(3)),
    }
    settings = dict(val_mixture="val", test_mixture="test", num_workers=workers)
    assert sorted(ids_in(list(stream(datasets, **settings).train_dataloader()))) == [*range(3, 10), *range(17, 90)]
    assert "`exclude` leaves out 7 rows. Left out, since the validation or test data has them too: 13" in caplog.text
    assert caplog.text.count("it is left out, as are any others") == 2
    assert len(ids_in(list(stream(datasets, allow_overlap=True, **settings).train_dataloader()))) == 93
    assert len(ids_in(list(stream(datasets, val_mixture="a").val_dataloader()))) == 93


def test_exclude_may_change_at_each_resume_and_no_other_row_is_lost_or_repeated(tmp_path, listing):
    path, trained, state = write_numbered(tmp_path / "a.jsonl", range(400)), [], {}
    to_come = set(range(400)) - set(range(0, 400, 7))
    for listed, batches in ((range(0, 400, 7), 41), (range(0, 400, 5), 50), (range(0, 400, 5), None)):
        loader = stream({"a": {"path": path, "exclude": listing(listed)}}).train_dataloader()
        loader.load_state_dict(state)
        rows = ids_in(list(islice(loader, batches)))
        assert not set(rows) & set(listed)
        trained, state = trained + rows, loader.state_dict()
        to_come -= set(listed) - set(trained)
    assert sorted(trained) == sorted(to_come)
    assert sorted(ids_in(list(loader))) == [row for row in range(400) if row % 5]


def test_an_iterable_for_validation_that_has_no_end_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr("mm_datamodule.run.left_out._MOST_ITERATED", 50)
    datasets = {"a": {"dataset": Rows(range(30))}, "val": {"dataset": Rows()}}
    with pytest.raises(ConfigError, match="Set its `limit`"):
        stream(datasets, val_mixture="val").train_dataloader()
    datasets["val"]["limit"] = 20
    assert sorted(ids_in(list(stream(datasets, val_mixture="val").train_dataloader()))) == list(range(20, 30))


@pytest.mark.parametrize("mixture", ["a*2", "a*1000000000"])
def test_a_stream_whose_rows_are_all_left_out_stops(tmp_path, monkeypatch, mixture):
    monkeypatch.setattr("mm_datamodule.loading.streamed_steps._MOST_LEFT_OUT_AT_FIRST", 50)
    with pytest.raises(DataError, match="allow_overlap=True"):
        list(stream({"a": write_numbered(tmp_path / "a.jsonl", range(9))}, mixture, val_mixture="a").train_dataloader())
