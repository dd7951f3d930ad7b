"""An adapter's way: small checkpoints, a resume, its folder as a model, and `mm-datamodule export`."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.cli.main import main
from mm_datamodule.errors import ConfigError
from mm_datamodule.trainer.checkpoints import read_checkpoint
from tests import tiny
from tests.lightning_parts import FsdpOnCpu, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import pair, write_chats, write_rows

LORA = {"lora": {"r": 2}, "learning_rate": 0.05}
TOKENS = torch.arange(20, 40)[None]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end_header_id|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(tmp_path / "rows.jsonl", 6)


def data_of(name, **settings):
    usual = dict(mixture="rows.jsonl", max_length=100, batching="pad", num_workers=0)
    return MultimodalDataModule(str(name), global_batch_size=2, **usual | settings)


def fit(name, out, checkpoint=None, data=(), strategy="auto", **options):
    torch.manual_seed(0)
    module = FineTuner(name, export_dir=out, **options)
    saver = ModelCheckpoint(f"{out}/saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    flags = dict(devices=rank_count(), strategy=strategy, callbacks=[saver], enable_checkpointing=True)
    trainer = quiet_trainer(max_steps=2, **flags)
    trainer.fit(module, data_of(name, **dict(data)), ckpt_path=checkpoint, weights_only=True)
    return module


def logits(model):
    return model(input_ids=TOKENS).logits.detach()


@pytest.mark.parametrize("options", [LORA, {"freeze": ["layers.0"]}])
def test_a_checkpoint_holds_only_what_trains_and_resumes_on_that_base_alone(tiny_model, options):
    base = shutil.copytree(tiny_model("llama"), "base")
    whole, checkpoint = fit(base, "whole", **options), "whole/saved/step=1.ckpt"
    trained = {name for name, parameter in whole.named_parameters() if parameter.requires_grad}
    assert torch.load(checkpoint)["state_dict"].keys() == trained
    assert torch.equal(weights(fit(base, "resumed", checkpoint, **options)), weights(whole))
    assert torch.equal(weights(FineTuner.load_from_checkpoint("whole/saved/step=2.ckpt", freeze=None)), weights(whole))
    FineTuner.load_from_checkpoint(checkpoint, model_kwargs={"dtype": "bfloat16"})

    other = AutoModelForCausalLM.from_pretrained(base)
    other.model.layers[0].mlp.up_proj.weight.data[3, 3] += 0.1
    other.save_pretrained(base)
    with pytest.raises(ConfigError, match=r"layers.0.mlp.up_proj.* differs"):
        fit(base, "refused", checkpoint, **options)


@pytest.mark.parametrize("way", ["checkpoint", "edit"])
def test_frozen_weights_that_are_not_the_bases_stay_in_the_checkpoint(tiny_model, way):
    fit(base := tiny_model("llama"), "first", learning_rate=1e-6)  # too little to show in bfloat16
    module = FineTuner.load_from_checkpoint("first/saved/step=2.ckpt", freeze=["norm"], export_dir=None)
    if way == "edit":
        module = FineTuner(base, freeze=["norm"])
        module.model.model.norm.weight.data += 1
    (trainer := quiet_trainer(max_steps=1)).fit(module, data_of(base))
    trainer.save_checkpoint("second.ckpt")
    assert not torch.equal(module.model.model.norm.weight, tiny.build("llama")[0].model.norm.weight)
    assert torch.equal(weights(FineTuner.load_from_checkpoint("second.ckpt")), weights(module))


def test_qlora_resumes_from_a_checkpoint_with_or_without_the_quantised_weights(tiny_model):
    pytest.importorskip("bitsandbytes")
    quantised = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}, "device_map": "cpu"}
    base, options = tiny_model("llama"), LORA | {"model_kwargs": quantised}
    whole = fit(base, "whole", **options)
    checkpoint = torch.load("whole/saved/step=1.ckpt")
    checkpoint["state_dict"] = whole.state_dict() | checkpoint["state_dict"]
    checkpoint["mm_datamodule_tuner"]["frozen"] = {}
    assert any(name.endswith("absmax") for name in checkpoint["state_dict"])
    torch.save(checkpoint, "with_all.ckpt")
    for path in ("whole/saved/step=1.ckpt", "with_all.ckpt"):
        assert torch.equal(weights(fit(base, "resumed", path, **options)), weights(whole))
    assert main(["export", "whole/saved/step=2.ckpt", "merged", "--merge"]) == 0
    adapted = PeftModel.from_pretrained(tiny.build("llama")[0], "whole")
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained("merged")), logits(adapted), atol=1e-4, rtol=0
    )


def test_default_lora_trains_the_routed_experts_and_an_older_checkpoint_says_how_to_do_without(tiny_model):
    module = fit(base := tiny_model("qwen3_5_moe"), "out", **LORA)
    assert main(["export", "out", "merged", "--merge"]) == 0
    merged, start = AutoModelForImageTextToText.from_pretrained("merged"), tiny.build("qwen3_5_moe")[0]
    experts = {name: one for name, one in merged.named_parameters() if ".experts." in name}
    assert experts
    assert not any(torch.equal(one, start.get_parameter(name)) for name, one in experts.items())
    torch.testing.assert_close(logits(merged), logits(module.model), atol=1e-3, rtol=0)

    without = {"r": 2, "target_parameters": []}
    older = fit(base, "older", lora=without)
    checkpoint = torch.load("older/saved/step=1.ckpt")
    checkpoint["mm_datamodule_trained"] = checkpoint.pop("mm_datamodule_tuner")["trained"]
    checkpoint |= {"state_dict": older.state_dict(), "hyper_parameters": {"model_name_or_path": base, "lora": {"r": 2}}}
    torch.save(checkpoint, "older.ckpt")
    with pytest.raises(ConfigError, match=r"add target_parameters: \[\] to lora"):
        fit(base, "refused", "older.ckpt", lora={"r": 2})
    assert fit(base, "resumed", "older.ckpt", lora=without).global_step == 2
    with pytest.warns(UserWarning, match="No processor was saved"):
        assert main(["export", "older.ckpt", "exported"]) == 0


def test_an_adapters_folder_is_a_model_to_validate_to_train_further_and_to_start_dpo_from(tiny_model, monkeypatch):
    trained = fit(shutil.copytree(tiny_model("llama"), "base"), "adapter", **LORA)
    held_out = {"val_mixture": write_chats(Path("val.jsonl").absolute(), 2, seed=1)}
    [expected] = quiet_trainer().validate(trained, data_of("base", **held_out), verbose=False)
    rows = write_rows(Path("pairs.jsonl").absolute(), [pair("what", "a " * n + "cat", "no") for n in range(4)])
    assert quiet_trainer().validate(FineTuner("adapter"), data_of("adapter", **held_out), verbose=False) == [expected]
    further = fit("adapter", "further", **LORA)
    assert not torch.equal(logits(further.model), logits(trained.model))
    with pytest.raises(ConfigError, match="lora has r=4, but the adapter in adapter has 2"):
        FineTuner("adapter", lora={"r": 4})

    monkeypatch.chdir("further")  # the base is found from any folder
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(".")), logits(further.model))
    module, trainer = PreferenceTuner(".", learning_rate=0.05), quiet_trainer(max_steps=1, log_every_n_steps=1)
    assert torch.equal(weights(module), weights(further))
    trainer.fit(module, data_of(".", mixture=rows, objective="preference"))
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Answers end with token")
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        (LORA, "out/saved/step=2.ckpt --merge"),
        (LORA, "out --merge"),
        (LORA, "out/saved/step=2.ckpt"),
        ({}, "out/saved/step=2.ckpt"),
    ],
)
def test_export_gives_the_trained_model_in_the_bases_type_with_its_template(tiny_model, options, arguments):
    base = shutil.copytree(tiny_model("llama"), "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    start = logits(FineTuner(base).model)
    trained = logits(fit(base, "out", data={"chat_template": TEMPLATE}, **{"learning_rate": 0.05} | options).model)
    source, *merge = arguments.split()
    assert main(["export", source, "exported", *merge]) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    assert (logits(model.float()) - trained).norm() < 0.05 * (trained - start).norm()
    assert TEMPLATE in tokenizer.chat_template
    is_whole = bool(merge or not options)
    assert Path("exported/adapter_config.json").exists() != is_whole
    if is_whole:
        assert AutoModelForCausalLM.from_pretrained("exported").dtype == torch.bfloat16
        assert tokenizer.convert_tokens_to_ids("<|end_header_id|>") in model.generation_config.eos_token_id


@pytest.mark.parametrize(
    ("options", "arguments"),
    [({"lora": {"r": 2}, "learning_rate": 1e-4}, "out --merge"), ({"learning_rate": 1e-5}, "out/saved/step=2.ckpt")],
)
def test_export_keeps_an_update_that_the_bases_type_would_round_away(tiny_model, capsys, options, arguments):
    base = shutil.copytree(tiny_model("llama"), "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    start, trained = logits(FineTuner(base).model), logits(fit(base, "out", **options).model)
    source, *merge = arguments.split()
    assert main(["export", source, "exported", *merge]) == 0
    assert "It is in float32" in capsys.readouterr().out
    assert (logits(AutoModelForCausalLM.from_pretrained("exported")) - trained).norm() < 0.05 * (trained - start).norm()


def _sharded_runs(base):
    kinds = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}
    kinds["one_file"] = lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    for name, kind in kinds.items():
        fit(base, name, strategy=kind(), **LORA)
        fit(base, f"{name}_resumed", f"{name}/saved/step=1.ckpt", strategy=kind(), **LORA)
        with pytest.raises(ConfigError, match="differs"):
            fit("other", "refused", f"{name}/saved/step=1.ckpt", strategy=kind(), **LORA)


@pytest.mark.slow
def test_sharded_checkpoints_leave_out_the_base_too_and_resume_and_export(tiny_model):
    other = AutoModelForCausalLM.from_pretrained(shutil.copytree(base := tiny_model("llama"), "other"))
    other.lm_head.weight.data += 0.1
    other.save_pretrained("other")
    on_ranks(_sharded_runs, base)
    for name in ("fsdp", "fsdp2", "one_file"):
        assert all(
            "lora_" in key for key in read_checkpoint(f"{name}/saved/step=2.ckpt", weights_only=True)["state_dict"]
        )
        assert main(["export", f"{name}/saved/step=2.ckpt", f"{name}_exported"]) == 0
        whole, *others = (weights(FineTuner(name + ending)) for ending in ("", "_resumed", "_exported"))
        assert all(torch.equal(one, whole) for one in others)
