import csv
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

from mm_datamodule import FineTuner, MultimodalDataModule
from tests import tiny
from tests.lightning_parts import Batches, quiet_trainer
from tests.processes import on_ranks, rank_count
from tests.rows import numbered_rows, write_rows

SETS = {"many": range(9), "few": range(9, 10)}  # so that one rank lacks a dataset, and so do most steps


def data_of(folder, tmp_path, **settings):
    registry = {name: {"path": str(tmp_path / f"{name}.jsonl")} for name in SETS}
    settings = {"mixture": "many+few", "val_mixture": "many+few", "max_length": 30, "num_workers": 0} | settings
    return MultimodalDataModule(folder, registry={"datasets": registry}, **settings)


@pytest.fixture
def alone(tmp_path):
    """Each row's summed loss and label count, from the stock model."""
    model, found = tiny.build("llama")[0], {}
    for name, ids in SETS.items():
        write_rows(tmp_path / f"{name}.jsonl", rows := numbered_rows(ids))
        for index, row in enumerate(rows):
            labels = sum(label != -100 for label in row["labels"])
            found[name, index] = model(**{key: torch.tensor([row[key]]) for key in row}).loss.item() * labels, labels
    return found


def means(prefix, rows, alone):
    sums = defaultdict(lambda: torch.zeros(2))
    for row in rows:
        for name in (prefix, f"{prefix}/{row[0]}"):
            sums[name] += torch.tensor(alone[row])
    return {name: float(total / labels) for name, (total, labels) in sums.items()}


def _train(folder, tmp_path, batching):
    batches, reduces = Batches(), mock.Mock(wraps=dist.all_reduce)
    logger = CSVLogger(tmp_path, batching, 0)
    flags = dict(devices=rank_count(), strategy="ddp" if rank_count() > 1 else "auto", num_sanity_val_steps=1)
    trainer = quiet_trainer(max_epochs=1, logger=logger, log_every_n_steps=2, callbacks=[batches], **flags)
    with mock.patch("mm_datamodule.trainer.loss_totals.dist", mock.Mock(all_reduce=reduces)):
        trainer.fit(FineTuner(folder, learning_rate=0), data_of(folder, tmp_path, batching=batching))
    return [[(one.dataset, one.index) for one in info.samples] for _, info in batches.seen], reduces.call_count


@pytest.mark.parametrize(("batching", "ranks"), [("pad", 1), pytest.param("pack", 2, marks=pytest.mark.slow)])
def test_each_dataset_logs_its_token_mean_over_all_ranks_when_it_has_one(batching, ranks, alone, tmp_path, tiny_model):
    arguments = tiny_model("llama"), tmp_path, batching
    results = on_ranks(_train, *arguments) if ranks > 1 else [_train(*arguments)]
    logged = defaultdict(dict)
    for line in csv.DictReader(Path(tmp_path, batching, "version_0", "metrics.csv").read_text().splitlines()):
        logged[int(line["step"])] |= {name: float(value) for name, value in line.items() if value and "loss" in name}
    steps = len(results[0][0])
    expected = defaultdict(dict, {steps - 1: means("val_loss", alone, alone)})
    for step in range(1, steps, 2):
        rows = [row for seen, _ in results for row in seen[step - 1] + seen[step]]
        expected[step] |= means("train_loss", rows, alone)
    assert logged == {step: pytest.approx(figures, rel=1e-5) for step, figures in expected.items()}
    assert results[0][1] == (ranks > 1) * (
        steps // 2 + 5
    )  # one for each log and for the epoch, and two for each validation


@pytest.mark.parametrize("flags", [{"limit_val_batches": 0}, {"val_check_interval": 3}])
def test_train_loss_can_be_monitored_in_an_epoch_that_is_too_short_to_log_it(flags, alone, tmp_path, tiny_model):
    class Watcher(EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            seen.append(current.item())
            return False, None

    folder, seen, batches = tiny_model("llama"), [], Batches()
    trainer = quiet_trainer(max_epochs=1, callbacks=[Watcher("train_loss"), batches], **flags)
    trainer.fit(FineTuner(folder, learning_rate=0), data_of(folder, tmp_path, batching="pad"))
    rows = [(info.samples[0].dataset, info.samples[0].index) for _, info in batches.seen]
    checked_after = [3, 6, 9] if "val_check_interval" in flags else [10]
    assert seen == pytest.approx([means("loss", rows[:count], alone)["loss"] for count in checked_after], rel=1e-5)
