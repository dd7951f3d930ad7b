"""Stores what users of this version may have saved: python -m tests.releases.record tests/releases/VERSION

Run it once, as the version is released. It refuses a folder that exists, since a release's record never changes.
"""

import csv
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import torch
import yaml

from mm_datamodule import MultimodalDataModule
from mm_datamodule.cli.main import main
from mm_datamodule.run import row_list
from tests import tiny
from tests.lightning_parts import Toy, quiet_trainer
from tests.releases.surface import describe
from tests.rows import pair_rows, write_numbered, write_questions, write_rows

_COMMON = {"max_length": 32, "global_batch_size": 4}
_HELD_OUT = _COMMON | {"val_fraction": 0.1, "on_changed_data": "continue"}
_CONTINUED = [
    _HELD_OUT | {"mixture": "first+second"},
    _HELD_OUT | {"mixture": {"first": 1, "third": 2}, "max_length": 40},
    _HELD_OUT | {"mixture": "first*2+third#50", "global_batch_size": 3},
]
# For each checkpoint, the DataModule's arguments for each two steps that led to it.
RUNS = {
    "continued": _CONTINUED,
    "continued_large": _CONTINUED,  # saved as very large datasets are, by their files
    "stream": [_COMMON | {"mixture": "first+second", "batching": "stream", "val_fraction": 0.1}],
}
TUNERS = {
    "tree": ("FineTuner", {"mixture": "../questions/rows.jsonl", "share_prefixes": True, "max_length": 300}),
    "preference": ("PreferenceTuner", {"mixture": "../pairs/rows.jsonl", "objective": "preference", "max_length": 160}),
}


def record_steps(name, stages_of_the_run):
    checkpoint, module = f"{name}.ckpt", None
    for number, settings in enumerate([*stages_of_the_run, stages_of_the_run[-1]]):
        is_last = number == len(stages_of_the_run)
        data = MultimodalDataModule(registry="datasets.yaml", num_workers=0, **settings)
        trainer = quiet_trainer(max_epochs=2, max_steps=-1 if is_last else 2 * number + 2)
        trainer.fit(module := Toy(), datamodule=data, ckpt_path=checkpoint if number else None, weights_only=True)
        if not is_last:
            trainer.save_checkpoint(checkpoint, weights_only=False)
    lines = (f'  "{step}": {json.dumps(rows)}' for step, rows in module.steps.items())
    Path(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_losses(tuner, data):
    saver = {"dirpath": "logs", "filename": "{step}", "every_n_train_steps": 3, "save_top_k": -1}
    config = {
        "seed_everything": 0,
        "model": {
            "class_path": f"mm_datamodule.{tuner}",
            "init_args": {
                "model_name_or_path": "../model",
                "learning_rate": 0.005,
                "warmup_fraction": 0.2,
                "lora": {"r": 2},
            },
        },
        "data": data | {"val_fraction": 0.1, "num_workers": 0},
        "trainer": {
            "accelerator": "cpu",
            "max_epochs": 2,
            "log_every_n_steps": 1,
            "enable_progress_bar": False,
            "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs", "name": "", "version": "run"}},
            "callbacks": [{"class_path": "ModelCheckpoint", "init_args": saver}],
        },
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config", "config.yaml"]) == 0
    with open("logs/run/metrics.csv") as file:
        logged = [row for row in csv.DictReader(file) if row["train_loss"] and int(row["step"]) >= 3]
    Path("losses.json").write_text(json.dumps({row["step"]: float(row["train_loss"]) for row in logged}, indent=1))
    shutil.move("logs/run/config.yaml", "config.yaml")
    checkpoint = torch.load("logs/step=3.ckpt", weights_only=True)
    checkpoint["callbacks"] = {  # the saver's own state is a list of this machine's paths
        name: state for name, state in checkpoint["callbacks"].items() if not name.startswith("ModelCheckpoint")
    }
    torch.save(checkpoint, "step3.ckpt")
    shutil.rmtree("logs")


def record():
    Path("surface.json").write_text(json.dumps(describe(), indent=1) + "\n")
    ids = {"first": range(40), "second": range(40, 70), "third": range(70, 95)}
    registry = {name: {"path": write_numbered(Path(f"{name}.jsonl"), own)} for name, own in ids.items()}
    Path("datasets.yaml").write_text(yaml.safe_dump({"datasets": registry}))
    Path("settings.yaml").write_text(yaml.safe_dump({name: settings[-1] for name, settings in RUNS.items()}))
    for name, settings in RUNS.items():
        with mock.patch.object(row_list, "MOST_LISTED_ROWS", 0 if name.endswith("large") else 10**7):
            record_steps(name, settings)
    tiny.save("qwen2_vl", Path("model"))
    for folder in ("questions", "pairs", *TUNERS):
        Path(folder).mkdir()
    write_questions(Path("questions/rows.jsonl"), prompt_words=8)
    write_rows(Path("pairs/rows.jsonl"), pair_rows(Path("pairs"), 12))
    for name, (tuner, data) in TUNERS.items():
        with chdir(name):
            record_losses(tuner, data)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    with chdir(folder), tempfile.TemporaryDirectory() as cache:
        os.environ["MM_DATAMODULE_CACHE"] = cache
        record()
