"""Which weights reach `export_dir`, and what becomes of a model that was there."""

import shutil
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from mm_datamodule import FineTuner, MultimodalDataModule
from mm_datamodule.errors import ConfigError
from tests.lightning_parts import quiet_trainer, weights
from tests.rows import write_chats


@pytest.fixture
def fit(tmp_path, tiny_model):
    rows, held_out = write_chats(tmp_path / "rows.jsonl", 6), write_chats(tmp_path / "val.jsonl", 1, seed=1)

    def run(module, checkpoint=None, **flags):
        settings = dict(mixture=rows, val_mixture=held_out, max_length=64, batching="pad", num_workers=0)
        trainer = quiet_trainer(**{"max_steps": 1, "enable_checkpointing": "callbacks" in flags} | flags)
        trainer.fit(module, MultimodalDataModule(tiny_model("llama"), **settings), ckpt_path=checkpoint)
        return module

    return run


def loaded(folder):
    return weights(AutoModelForCausalLM.from_pretrained(folder))


def test_a_folder_loads_as_the_latest_run_and_keeps_the_earlier_models_and_its_other_files(fit, tmp_path, tiny_model):
    (out := tmp_path / "out").mkdir()
    (out / "notes.json").write_text("{}")
    runs = [{"lora": {"r": 2}}, {"learning_rate": 0.1}, {"learning_rate": 0.2}]
    adapter, first, second = (fit(FineTuner(tiny_model("llama"), export_dir=out, **options)) for options in runs)
    assert torch.equal(loaded(out), weights(second))
    assert torch.equal(loaded(out / "previous-2"), weights(first))
    assert torch.equal(loaded(out / "previous-1"), weights(adapter))
    assert AutoTokenizer.from_pretrained(out / "previous-1").chat_template
    assert (out / "notes.json").exists()


def test_an_export_that_fails_leaves_the_folder_as_it_was(fit, tmp_path, tiny_model):
    out = shutil.copytree(tiny_model("qwen2"), tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full")), pytest.raises(OSError):
        fit(FineTuner(tiny_model("llama"), export_dir=out))
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_a_run_may_not_export_over_what_it_starts_from(fit, tmp_path, tiny_model):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    fit(FineTuner(base, lora={"r": 2}, export_dir=tmp_path / "adapter"))
    for name, folder in (("base", "base"), ("adapter", "adapter"), ("adapter", "adapter/../base")):
        with pytest.raises(ConfigError, match="holds the model that this one starts from"):
            fit(FineTuner(tmp_path / name, export_dir=tmp_path / folder))


class BestAtStepTwo(FineTuner):
    def on_validation_epoch_end(self):
        self.log("val_loss", abs(self.global_step - 2.0))


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("options", [{"freeze": ["embed_tokens"]}, {"lora": {"r": 2}}])
def test_the_best_step_is_exported_and_named_also_by_a_run_that_resumed_in_another_folder(
    fit, tmp_path, tiny_model, options
):
    def run(name, steps, checkpoint=None):
        module = BestAtStepTwo(tiny_model("llama"), learning_rate=0.1, export_dir=tmp_path / name, **options)
        note = LambdaCallback(on_train_batch_end=lambda *_: after.update({module.global_step: weights(module)}))
        saver = ModelCheckpoint(
            tmp_path / name / "saved", monitor="val_loss", save_top_k=2, save_on_train_epoch_end=False
        )
        with mock.patch("mm_datamodule.trainer.export.rank_zero_info") as said:
            fit(module, checkpoint, max_steps=steps, val_check_interval=1, callbacks=[note, saver, latest(name)])
        assert "the model of step 2, which has the best val_loss" in said.call_args.args[0]
        assert torch.equal(loaded(tmp_path / name), after[2])
        assert not torch.equal(weights(module), after[2])

    def latest(name):
        return ModelCheckpoint(tmp_path / name / "latest", "{step}", monitor="step", mode="max", every_n_train_steps=1)

    after = {}
    run("first", 4)
    run("second", 6, tmp_path / "first/latest/step=4.ckpt")
