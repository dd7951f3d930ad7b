"""Records streams of a release: PYTHONPATH=<its checkout>:. python -P tests/releases/streams.py VERSION

Each record has a state from the middle of an epoch, and the rows of each batch that the epoch still had.
"""

import json
import sys
import tempfile
from contextlib import chdir
from itertools import islice
from pathlib import Path

import torch
import transformers

from mm_datamodule import MultimodalDataModule
from tests.rows import ids_in, numbered_rows, write_numbered

HERE = Path(__file__).resolve().parent
# The DataModule's arguments, and the batches after which the state is saved.
# Under 0.2.0, "workers" and "ranks" go on from the state that 0.1.0 saved.
RUNS = {
    "0.1.0": {
        "weighted": ({"mixture": {"a#80": 3, "b*2": 1}, "samples_per_epoch": 330, "val_fraction": 0.1, "seed": 4}, 40),
        "workers": ({"mixture": "a+b#50*3", "num_workers": 2}, 22),
        "iterable": ({"mixture": "own*2"}, 6),
        "file_and_iterable": ({"mixture": "a#70+own*2"}, 6),
    },
    "0.2.0": {
        "workers": ({"mixture": "a+b#50*3", "num_workers": 2}, 50),
        "ranks": ({"mixture": "a+b#50*3", "global_batch_size": 4}, 30),
        "overlap": ({"mixture": "a+b", "val_mixture": "a#20"}, 44),
        "file_and_iterable": ({"mixture": "a#70+own*2", "seed": 1}, 6),
    },
}


class Rows:
    def __iter__(self):
        return iter(numbered_rows(range(900, 930)))


def data_in(folder, **changes):
    datasets = {
        "a": write_numbered(folder / "a.jsonl", range(300)),
        "b": write_numbered(folder / "b.jsonl", range(300, 400)),
        "own": {"dataset": Rows()},
    }
    usual = dict(max_length=32, num_workers=0, batching="stream", global_batch_size=2, cache_dir=folder / "cache")
    return MultimodalDataModule(registry={"datasets": datasets}, **usual | changes)


def recorded(release, name):
    return json.loads((HERE / f"{release}-streams" / f"{name}.json").read_text())


class RowRecorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.rows = []

    def forward(self, **batch):
        self.rows.append(ids_in(batch))
        return {"loss": self.weight.sum()}


def rows_under_transformers_trainer(folder, batching, checkpoint=None):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return data_in(folder, mixture="a+b", batching=batching).train_dataloader()

    quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True)
    arguments = transformers.TrainingArguments(
        folder, max_steps=24, save_steps=20, gradient_accumulation_steps=2, **quiet
    )
    Trainer(model := RowRecorder(), arguments).train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return model.rows


def _record(release, name, settings, done):
    rows = []
    for place in [{"data_parallel": (rank, 2)} for rank in range(2)] if name == "ranks" else [{}]:
        data = data_in(Path(), **settings | place)
        loader = data.train_dataloader()
        if release == "0.2.0" and name in ("workers", "ranks"):
            first = recorded("0.1.0", "workers")["state"]
            data.load_state_dict(first | {"settings": data.state_dict()["settings"]})
        list(islice(batches := iter(loader), done))
        state = data.state_dict()
        rows += map(ids_in, batches)
    return {"state": state, "rows": rows}


def _record_trainer(batching):
    rows = rows_under_transformers_trainer(Path(), batching)
    saved = json.loads(Path("checkpoint-20/trainer_state.json").read_text())
    return {"state": saved["stateful_callbacks"]["mm_datamodule"], "rows": rows[40:]}


if __name__ == "__main__":
    (target := HERE / f"{sys.argv[1]}-streams").mkdir()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        records = {name: _record(sys.argv[1], name, *run) for name, run in RUNS[sys.argv[1]].items()}
        if sys.argv[1] != "0.1.0":
            records |= {f"transformers_{batching}": _record_trainer(batching) for batching in ("pack", "stream")}
    for name, record in records.items():
        (target / f"{name}.json").write_text(json.dumps(record) + "\n")
