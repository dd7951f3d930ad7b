"""A job that is started again with `--ckpt_path last` gets a new logger version, and must find its checkpoint."""

import csv
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from mm_datamodule import FineTuner
from tests.rows import write_numbered


@pytest.mark.parametrize("folder", ["", "--trainer.callbacks.dirpath 'saved[1]'"])
def test_last_is_the_newer_of_a_requeues_checkpoint_and_the_regular_one(command, tiny_model, monkeypatch, folder):
    def first_step(more):
        steps = []
        monkeypatch.setattr(FineTuner, "on_before_backward", lambda module, _: steps.append(module.global_step))
        assert command(f"{line} {more}").status == 0
        time.sleep(0.05)  # so that the next file is newer, on a file system with a coarse clock too
        return steps[0]

    line = (
        f"fit -c run.yaml --ckpt_path last --model.model_name_or_path {tiny_model('llama')} --trainer.accelerator cpu "
        "--trainer.logger CSVLogger --trainer.logger.save_dir . --trainer.enable_progress_bar false "
        f"--trainer.callbacks+ ModelCheckpoint --trainer.callbacks.save_last true {folder}"
    )
    assert first_step("--trainer.max_steps 1") == 0
    shutil.copy(next(Path().rglob("last.ckpt")), "first")
    assert first_step("--trainer.max_steps 2") == 1
    shutil.copy("first", "hpc_ckpt_1.ckpt")  # now the newest file, and told apart by its step
    assert first_step("--trainer.max_steps 3") == 1
    assert first_step("--trainer.max_steps 4") == 3


def test_the_same_command_goes_on_after_a_sigterm_and_another_experiment_does_not(command, tiny_model, monkeypatch):
    def steps_of(version):
        lines = csv.DictReader(Path(f"lightning_logs/version_{version}/metrics.csv").read_text().splitlines())
        return sorted({int(line["step"]) for line in lines})

    line = (
        f"fit -c run.yaml --ckpt_path last --model.model_name_or_path {tiny_model('llama')} --trainer.max_steps 3 "
        "--trainer.accelerator cpu --trainer.log_every_n_steps 1 --trainer.enable_progress_bar false "
        "--trainer.logger CSVLogger --trainer.logger.save_dir . --model.model_kwargs '{token: secret}'"
    )
    with monkeypatch.context() as patch, pytest.raises(SIGTERMException):
        patch.setattr(FineTuner, "on_before_backward", lambda *_: signal.raise_signal(signal.SIGTERM))
        command(line)
    status, _, err = command(f"{line} --model.learning_rate 0.5")
    assert status == 1
    assert re.search(r"differs in model.learning_rate. To use it, give --ckpt_path .*last-1.ckpt", err)
    assert command(f"{line.replace('--ckpt_path last', '')} --model.learning_rate 0.5").status == 0
    with pytest.warns(UserWarning, match="step=3.ckpt was saved under other settings"):
        assert command(line).status == 0
    assert [steps_of(version) for version in (1, 2)] == [[0, 1, 2], [1, 2]]


@pytest.fixture
def steps(monkeypatch):
    taken = []
    monkeypatch.setattr(FineTuner, "on_before_backward", lambda module, _: taken.append(module.global_step))
    return taken


def test_last_takes_a_checkpoint_of_any_name_under_another_cache_for_every_command(command, tiny_model, steps):
    line = (
        f"-c run.yaml --ckpt_path last --model.model_name_or_path {tiny_model('llama')} --trainer.accelerator cpu "
        "--data.val_mixture val.jsonl --model.learning_rate 0.1 --trainer.val_check_interval 2"
    )
    write_numbered(Path("val.jsonl"), range(70, 73))
    assert "finds no checkpoint" in command(f"validate {line}").err
    assert command(f"fit {line} --trainer.max_steps 2").status == 0
    assert [path.name for path in Path().rglob("*.ckpt")] == ["epoch=0-step=2.ckpt"]
    trained = command(f"fit {line} --trainer.max_steps 4 --data.cache_dir elsewhere").out
    assert steps == [0, 1, 2, 3]
    [loss] = re.findall(r"val_loss +│ +([\d.]+)", command(f"validate {line}").out)
    assert f"Step 4: validation loss {float(loss):.4f}" in trained


def test_a_crash_costs_only_the_steps_since_the_regular_checkpoint(command, tiny_model, monkeypatch, steps):
    def crash(module, *_):
        if module.global_step == 25:
            raise MemoryError

    line = (
        f"fit -c run.yaml --ckpt_path last --model.model_name_or_path {tiny_model('llama')} --trainer.accelerator cpu "
        "--data.batching pad --trainer.max_steps 26"
    )
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("mm_datamodule.trainer.checkpoints.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(FineTuner, "on_train_batch_start", crash)
        command(line)
    [saved] = Path().rglob("*.ckpt")
    saved.with_name("last-30.ckpt").mkdir()  # a sharded one that was never finished
    torch.save({"state_dict": {}}, saved.with_name("weights.ckpt"))
    assert command(line).status == 0
    assert steps == [*range(25), *range(20, 26)]
