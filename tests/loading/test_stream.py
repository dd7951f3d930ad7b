import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from mm_datamodule import MultimodalDataModule, batch_loss
from mm_datamodule.errors import ConfigError, DataError
from tests.lightning_parts import Bigram
from tests.processes import on_ranks
from tests.rows import ids_in, numbered_rows, write_chats, write_numbered, write_rows


class SplitsItself(IterableDataset):
    def __init__(self, ids):
        self.ids = ids

    def __iter__(self):
        info = get_worker_info()
        return iter(numbered_rows(self.ids[info.id :: info.num_workers] if info else self.ids))


def stream(mixture, datasets=None, **settings):
    settings = {"max_length": 64, "num_workers": 0, "batching": "stream"} | settings
    return MultimodalDataModule(mixture=mixture, registry=datasets and {"datasets": datasets}, **settings)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_gives_every_row_once_with_no_index_and_no_len(tmp_path, workers):
    datasets = {
        "file": {"path": write_numbered(tmp_path / "a.jsonl", range(300))},
        "own": SplitsItself(range(400, 500)),
    }
    loader = stream("file+own*2", datasets, num_workers=workers).train_dataloader()
    batches, again = list(loader), list(loader)
    assert not hasattr(loader, "__len__")
    assert (
        Counter(ids_in(batches)) == Counter(ids_in(again)) == Counter([*range(300), *range(400, 500), *range(400, 500)])
    )
    assert ids_in(batches) != ids_in(again)
    assert loader.consumed_samples == 1000
    assert sum(batch["input_ids"].numel() for batch in batches) > 0.97 * 64 * len(batches)
    assert not (tmp_path / "cache" / "index").exists()


def _steps_with_gradients(rows, ranks):
    """Return, for each loss_mean, this rank's rows of each step and the gradient that DDP leaves after it."""
    if ranks > 1:
        dist.init_process_group("gloo")
    found = {}
    for loss_mean in ("token", "sample"):
        model = Bigram()
        model.forward = lambda input_ids, model=model, **_: model.head(model.embed(input_ids))
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
        data = stream(rows, global_batch_size=3 * ranks, max_length=32, loss_mean=loss_mean, num_workers=ranks - 1)
        steps, ids = found.setdefault(loss_mean, []), []
        for number, batch in enumerate(data.train_dataloader()):
            (batch_loss(wrapped, batch, data.batch_info(number)) / 3).backward()
            ids += ids_in(batch)
            if number % 3 == 2:
                steps.append((ids, model.head.weight.grad))
                ids, model.head.weight.grad = [], None
    return found


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_streamed_step_takes_the_mean_over_all_its_micro_batches_and_ranks(tmp_path, ranks):
    rows = write_numbered(tmp_path / "a.jsonl", range(31))
    found = on_ranks(_steps_with_gradients, rows, ranks) if ranks > 1 else [_steps_with_gradients(rows, ranks)]
    for loss_mean in ("token", "sample"):
        assert len(found[0][loss_mean]) > 2
        for step in zip(*(own[loss_mean] for own in found), strict=True):
            model, alone = Bigram(), numbered_rows(row for ids, _ in step for row in ids)
            means = torch.stack([model(**{name: torch.tensor([row[name]]) for name in row}) for row in alone])
            labels = torch.tensor([sum(label != -100 for label in row["labels"]) for row in alone])
            (means.mean() if loss_mean == "sample" else (means * labels).sum() / labels.sum()).backward()
            torch.testing.assert_close(step[0][1], model.head.weight.grad)


def test_weights_hold_for_files_and_for_iterables(tmp_path):
    datasets = {
        "a": {"path": write_numbered(tmp_path / "a.jsonl", range(400))},
        "b": {"path": write_numbered(tmp_path / "b.jsonl", range(500, 900))},
        "own": SplitsItself(range(500, 900)),
    }
    drawn = ids_in(list(stream({"a": 3, "b": 1}, datasets, samples_per_epoch=400).train_dataloader()))
    assert (len(set(drawn)), sum(row < 500 for row in drawn)) == (400, 300)
    drawn = ids_in(list(stream({"a": 3, "own": 1}, datasets).train_dataloader()))
    assert len(set(drawn)) == len(drawn)
    assert sum(row < 500 for row in drawn) / len(drawn) == pytest.approx(0.75, abs=0.05)


def test_streamed_samples_are_the_planned_ones_and_cut_alike(tmp_path, tiny_model):
    rows = write_chats(tmp_path / "rows.jsonl", 12, image_every=2)

    def samples(batching):
        data = MultimodalDataModule(
            tiny_model("qwen2_vl"), mixture=rows, max_length=48, batching=batching, num_workers=0, max_bad_fraction=1
        )
        found = {}
        for batch_idx, batch in enumerate(data.train_dataloader()):
            tokens = torch.stack([batch["input_ids"][0], batch["labels"][0], *batch["position_ids"][:, 0]])
            parts = tokens.split(batch["cu_seq_lens_q"].diff().tolist(), -1)
            found |= {
                one.index: part.tolist() for one, part in zip(data.batch_info(batch_idx).samples, parts, strict=True)
            }
        return found

    assert samples("stream") == samples("pack") != {}


def test_bad_rows_are_counted_and_fatal_past_the_limit(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*numbered_rows(range(8)), {"input_ids": [1, 2], "labels": [1]}])
    data = stream(rows, max_bad_fraction=0.2)
    skipped = [row for number, _ in enumerate(data.train_dataloader()) for row in data.batch_info(number).skipped]
    assert [row.row for row in skipped] == [9]
    with pytest.raises(DataError, match=r"(?s)1 of 9 rows.*rows.jsonl, row 9"):
        list(stream(rows).train_dataloader())
    with pytest.raises(DataError, match="max_length is 8"):
        list(stream(rows, max_length=8, overlong="raise").train_dataloader())


def test_an_iterable_dataset_is_refused_where_rows_must_be_counted():
    datasets = {"own": SplitsItself(range(5))}
    for mixture, settings, message in (
        ("own", {"batching": "pack"}, 'batching="stream"'),
        ("own#50", {}, "no size"),
        ("own", {"val_fraction": 0.2}, "val_mixture"),
    ):
        with pytest.raises(ConfigError, match=message):
            stream(mixture, datasets, **settings).train_dataloader()


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(numbered_rows(random.SystemRandom().sample(range(500), 50)))


def test_an_iterable_that_workers_would_see_in_unlike_orders_is_refused():
    with pytest.raises(DataError, match="other rows each time"):
        stream("own", {"own": Unseeded()}, num_workers=2).train_dataloader()
