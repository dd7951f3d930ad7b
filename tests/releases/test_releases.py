"""What users stored with a release must go on working. Each folder is one release's, and never changes."""

import csv
import json
import shutil
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback

from mm_datamodule import MultimodalDataModule
from mm_datamodule.cli.main import main
from mm_datamodule.errors import DataError
from tests.lightning_parts import Toy, quiet_trainer
from tests.rows import ids_in

# A folder with a suffix, such as 0.1.0-llava, has a test of its own.
CHECKPOINTS = sorted(path for path in Path(__file__).parent.glob("*/*.ckpt") if "-" not in path.parent.name)
TUNED = sorted(path.parent for path in Path(__file__).parent.glob("*/*/step3.ckpt"))


def data_for(checkpoint, **changes):
    settings = yaml.safe_load(checkpoint.with_name("settings.yaml").read_text())[checkpoint.stem]
    return MultimodalDataModule(registry=checkpoint.with_name("datasets.yaml"), num_workers=0, **settings | changes)


def resumed(checkpoint, **changes):
    """Return the steps that a checkpoint goes on with to the end of its second epoch, and those that its run took."""
    module, data = Toy(), data_for(checkpoint, **changes)
    quiet_trainer(max_epochs=2).fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    expected = json.loads(checkpoint.with_suffix(".json").read_text())
    assert min(module.steps) == min(map(int, expected))
    return list(module.steps.values()), list(expected.values())


def rows_of(steps):
    return Counter(chain(*steps))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_checkpoint_goes_on_with_the_rows_that_its_run_had_left(checkpoint):
    steps, expected = resumed(checkpoint)
    if (checkpoint.parent.name, checkpoint.stem) == ("0.1.0", "bucket"):
        # Weights take a part of a pass, and the order decides which. No row may come before its turn.
        rows, old = rows_of(steps), rows_of(expected)
        assert rows.total() == pytest.approx(old.total(), abs=1)
        assert all(abs(rows[row] - old[row]) <= 1 for row in range(70))
    elif checkpoint.stem == "scheduled":  # the order decides which rows come before the last mixture does
        assert rows_of(steps[3:]) == rows_of(expected[3:]) and max(rows_of(steps[:3]).values()) == 1
    else:
        assert rows_of(steps) == rows_of(expected)


@pytest.mark.parametrize("name", ["pack", "bucket", "stream"])
def test_an_unchanged_run_of_the_last_release_keeps_its_steps(name):
    steps, expected = resumed(Path(__file__).parent / "0.2.0" / f"{name}.ckpt")
    assert steps == expected


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 6), ("0.2.0", 7)])
def test_a_released_checkpoint_is_validated_on_the_rows_that_its_run_held_out(release, count):
    checkpoint = Path(__file__).parent / release / "pack.ckpt"
    trained = rows_of(json.loads(checkpoint.with_suffix(".json").read_text()).values())
    module = Validated()
    quiet_trainer().validate(module, data_for(checkpoint), ckpt_path=checkpoint, weights_only=True, verbose=False)
    assert len(module.rows) == count and not set(module.rows) & set(trained)


class Validated(Toy):
    rows = ()

    def validation_step(self, batch, batch_idx):
        self.rows += tuple(ids_in(batch))


def test_a_first_releases_checkpoint_takes_a_new_mixture_by_a_schedule_and_says_so():
    checkpoint = Path(__file__).parent / "0.1.0" / "pack.ckpt"
    with pytest.raises(DataError, match=r"mixture_schedule=\[\{step: 2, mixture(?s:.*)restart"):
        resumed(checkpoint, mixture="second#50", on_changed_data="continue")
    with pytest.warns(UserWarning, match="goes on from step 2"):
        steps, expected = resumed(
            checkpoint, mixture_schedule=[{"step": 2, "mixture": "second#50"}], on_changed_data="continue"
        )
    assert rows_of(steps) == {row: count for row, count in rows_of(expected).items() if row >= 30}
    with pytest.warns(UserWarning, match="starts afresh"):
        assert resumed(checkpoint, mixture="second#50", on_changed_data="restart")[0]


@pytest.mark.parametrize(
    ("mixture", "change"), [("first*3+second#50", "repeats"), ("first*2+second", "number of rows")]
)
def test_another_mixture_stops_the_resume_of_the_last_releases_checkpoint(mixture, change):
    with pytest.raises(DataError, match=change):
        resumed(Path(__file__).parent / "0.2.0" / "pack.ckpt", mixture=mixture)


def test_the_checkpoints_are_here():
    assert {(path.parent.name, path.stem) for path in CHECKPOINTS} >= {
        *(("0.1.0", name) for name in ("pack", "bucket", "stream")),
        *(("0.2.0", name) for name in ("pack", "bucket", "stream", "scheduled", "continued", "continued_large")),
        *(("0.3.0", name) for name in ("stream", "continued", "continued_large")),
    }
    assert {path.name for path in TUNED} >= {"finetuner", "tree", "preference"}


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
@pytest.mark.parametrize("name", ["continued", "continued_large"])
def test_a_released_checkpoint_tells_which_rows_were_trained(release, name):
    """Under another batch size, the epoch has the rows that it had left, which only the saved progress can tell."""
    with pytest.warns(UserWarning, match="micro-batches per step was 3 and is 2"):
        steps, expected = resumed(Path(__file__).parent / release / f"{name}.ckpt", global_batch_size=2)
    assert rows_of(steps) == rows_of(expected)


@pytest.mark.parametrize("folder", TUNED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_finetuner_goes_on_from_its_saved_config_with_its_weights_and_moments(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder.parent, tmp_path / "run") / folder.name)
    saved, found = torch.load("step3.ckpt", weights_only=True), {}

    def note(module):
        found["weights"] = {name: value.clone() for name, value in module.state_dict().items()}
        found["moments"] = moments_of(module.trainer.optimizers[0].state_dict())
        found["rate"] = module.trainer.optimizers[0].param_groups[0]["lr"]

    def moments_of(optimizer):
        return sorted((float(one["exp_avg"].sum()), float(one["step"])) for one in optimizer["state"].values())

    first_batch = Callback.on_train_batch_start
    monkeypatch.setattr(
        Callback,
        "on_train_batch_start",
        lambda self, trainer, module, *rest: first_batch(self, trainer, module, *rest) if found else note(module),
    )
    assert main(["fit", "--config", "config.yaml", "--ckpt_path", "step3.ckpt", "--weights_only", "true"]) == 0
    assert all(torch.equal(value, found["weights"][name]) for name, value in saved["state_dict"].items())
    assert found["moments"] == moments_of(saved["optimizer_states"][0])
    assert found["rate"] == pytest.approx(saved["optimizer_states"][0]["param_groups"][0]["lr"])
    with open("logs/run/metrics.csv") as file:
        logged = list(csv.DictReader(file))
    losses = {row["step"]: float(row["train_loss"]) for row in logged if row["train_loss"]}
    # A step's loss follows its rows too, which the first release put in another order.
    tolerance = 0.15 if folder.parent.name == "0.1.0" else 2e-3
    assert losses == pytest.approx(json.loads((folder / "losses.json").read_text()), abs=tolerance)
    assert any(row["val_loss"] for row in logged)
