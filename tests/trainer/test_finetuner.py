import math
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, LlamaForCausalLM

from mm_datamodule import FineTuner, MultimodalDataModule
from mm_datamodule.encoding.pretrained import load_model
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.compiling import compile_layers
from tests import tiny
from tests.lightning_parts import FsdpOnCpu, Plain, quiet_trainer, weights
from tests.media_files import write_audio
from tests.processes import on_ranks, rank_count
from tests.rows import chat, write_chats, write_rows


def data_of(model, rows, **settings):
    return MultimodalDataModule(model, mixture=rows, **{"max_length": 120, "num_workers": 0} | settings)


def token_mean(model, folder, rows):
    """From the logits of each sample alone."""
    total = count = 0
    for batch in data_of(folder, rows, batching="pad").train_dataloader():
        labels = batch.pop("labels")[0, 1:]
        del batch["num_items_in_batch"]
        total += torch.nn.functional.cross_entropy(model(**batch).logits[0, :-1], labels, reduction="sum")
        count += (labels != -100).sum()
    return total / count


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_loads_as_the_model_that_was_saved(tiny_model, family):
    loaded, built = load_model(tiny_model(family)), tiny.build(family)[0]
    assert type(loaded) is type(built)
    assert torch.equal(weights(loaded), weights(built))


def test_validation_gives_the_sets_token_mean_before_and_after_training_and_the_export_loads(tmp_path, tiny_model):
    folder, rows = tiny_model("idefics3"), write_chats(tmp_path / "rows.jsonl", 9, image_every=3)
    module = FineTuner(folder, learning_rate=1e-2, freeze=["vision"], export_dir=tmp_path / "out")
    data, trainer = data_of(folder, rows, val_mixture=rows, test_mixture=rows), quiet_trainer(max_epochs=2)
    [before] = trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit(module, datamodule=data)
    [after] = trainer.test(module, datamodule=data, verbose=False)

    start, exported = tiny.build("idefics3")[0], AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert before["val_loss"] == pytest.approx(token_mean(start, folder, rows).item(), rel=1e-5)
    assert after["test_loss"] == pytest.approx(token_mean(exported, str(tmp_path / "out"), rows).item(), rel=1e-5)
    assert after["test_loss"] < before["val_loss"]
    assert torch.equal(weights(exported.model.vision_model), weights(start.model.vision_model))
    assert not torch.equal(weights(exported.model.connector), weights(start.model.connector))
    assert type(AutoProcessor.from_pretrained(tmp_path / "out")) is type(data.processor)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.equal(
        weights(FineTuner.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)), weights(module)
    )


def test_the_learning_rate_warms_up_and_decays_over_exactly_the_runs_steps(tmp_path, tiny_model):
    folder, rates = tiny_model("llama"), []
    note = LambdaCallback(
        on_before_optimizer_step=lambda _, __, optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    data = data_of(folder, write_chats(tmp_path / "rows.jsonl", 10), batching="pad", global_batch_size=2)
    module = FineTuner(folder, learning_rate=3e-3, warmup_fraction=0.2)
    quiet_trainer(max_epochs=2, callbacks=[note]).fit(module, datamodule=data)
    assert rates == pytest.approx([1e-3, 2e-3] + [3e-3 * math.cos(math.pi * step / 16) ** 2 for step in range(8)])


def test_weight_decay_is_on_matrices_whatever_their_names(tmp_path, tiny_model):
    folder = tiny_model("qwen2_vl")
    module, trainer = FineTuner(folder, weight_decay=0.1), quiet_trainer(max_steps=1)
    trainer.fit(module, datamodule=data_of(folder, write_chats(tmp_path / "rows.jsonl", 2)))
    decay = {one: group["weight_decay"] for group in trainer.optimizers[0].param_groups for one in group["params"]}
    assert decay[module.model.model.visual.merger.ln_q.weight] == 0
    assert all(decay[parameter] == (0.1 if parameter.ndim > 1 else 0) for parameter in module.parameters())


def test_the_first_releases_optimizer_gives_each_parameter_its_own_moments(tmp_path, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath / "tests" / "releases" / "0.1.0" / "finetuner")
    module, trainer = FineTuner("model"), quiet_trainer(max_steps=3)
    data = data_of("model", "chats.jsonl", max_length=160, val_fraction=0.1, global_batch_size=2)
    trainer.fit(module, datamodule=data, ckpt_path="step3.ckpt", weights_only=True)
    saved = torch.load("step3.ckpt")["optimizer_states"][0]["state"]
    by_name = sorted(module.named_parameters(), key=lambda named: not ("bias" in named[0] or "norm" in named[0]))
    assert all(group["fused"] for group in trainer.optimizers[0].param_groups)
    assert any("ln_q" in name for name, _ in by_name)
    for key, (name, parameter) in enumerate(by_name):
        torch.testing.assert_close(trainer.optimizers[0].state[parameter], saved[key], rtol=0, atol=0, msg=name)


@pytest.mark.parametrize(("options", "asked"), [({}, False), ({"use_kernels": True}, True)])
def test_kernels_are_downloaded_only_if_the_user_asks(tiny_model, options, asked):
    with mock.patch.object(LlamaForCausalLM, "from_pretrained", return_value=tiny.build("llama")[0]) as load:
        FineTuner(tiny_model("llama"), model_kwargs=options)
    assert load.call_args.kwargs["use_kernels"] is asked


def test_the_models_hub_options_reach_the_datamodule(tmp_path, tiny_model):
    shutil.copytree(tiny_model("llama"), tmp_path / "repository" / "chat")
    folder, rows = str(tmp_path / "repository"), write_chats(tmp_path / "rows.jsonl", 2)
    for data in (data_of(folder, rows), data_of(folder, rows, processor=tiny.build("llama")[1])):
        trainer = quiet_trainer(max_steps=1)
        trainer.fit(FineTuner(folder, model_kwargs={"subfolder": "chat"}), datamodule=data)
        assert trainer.global_step == 1


def test_a_model_that_ignores_num_items_gets_the_token_mean(tmp_path, tiny_model):
    write_audio(tmp_path / "a.wav", 0.3)
    answers = ["a", "a much longer answer than the other one"]
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<audio>what", one) | {"audios": ["a.wav"]} for one in answers])
    folder, gradients = tiny_model("qwen2_audio"), []
    data = data_of(folder, rows, batching="pad", global_batch_size=2)
    note = LambdaCallback(
        on_before_optimizer_step=lambda _, own, __: gradients.append(own.model.lm_head.weight.grad.clone())
    )
    quiet_trainer(max_steps=1, callbacks=[note]).fit(FineTuner(folder), datamodule=data)
    reference = tiny.build("qwen2_audio")[0]
    token_mean(reference, folder, rows).backward()
    torch.testing.assert_close(gradients[0], reference.lm_head.weight.grad)


def test_lora_with_checkpointing_trains_and_exports_the_adapter_alone(tmp_path, tiny_model):
    folder, rows = tiny_model("qwen2_5_vl"), write_chats(tmp_path / "rows.jsonl", 6, image_every=2)
    module = FineTuner(
        folder, lora={"r": 2}, gradient_checkpointing=True, learning_rate=1e-2, export_dir=tmp_path / "out"
    )
    quiet_trainer(max_epochs=2).fit(module, datamodule=data_of(folder, rows))
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    assert trained
    assert all("lora_" in name and "language_model" in name for name in trained)
    adapted = PeftModel.from_pretrained(tiny.build("qwen2_5_vl")[0], tmp_path / "out")
    assert token_mean(adapted, folder, rows).item() == pytest.approx(
        token_mean(module.model, folder, rows).item(), rel=1e-5
    )
    assert token_mean(adapted, folder, rows) < token_mean(tiny.build("qwen2_5_vl")[0], folder, rows)


def test_long_packs_under_stock_attention_get_one_warning(tmp_path, tiny_model, recwarn):
    data = data_of(folder := tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 3), max_length=2048)
    for module in (Plain("llama"), FineTuner(folder)):
        quiet_trainer(max_epochs=2).fit(module, datamodule=data)
    assert sum("use_packed_attention" in str(warning.message) for warning in recwarn) == 1


def test_mistakes_are_named(tmp_path, tiny_model):
    folder = tiny_model("llama")
    with pytest.raises(ConfigError, match="freeze names 'vision'"):
        FineTuner(folder, freeze=["vision"])
    with pytest.raises(ConfigError, match="rank"):
        FineTuner(folder, lora={"rank": 2})
    stream = data_of(folder, write_chats(tmp_path / "rows.jsonl", 3), batching="stream")
    with pytest.raises(ConfigError, match="max_steps"):
        quiet_trainer(max_epochs=1).fit(FineTuner(folder), datamodule=stream)


def _fine_tune(folder, rows, out, name, checkpoint=None):
    strategy = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(name, lambda: name)()
    saver = ModelCheckpoint(out / "saved", "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = quiet_trainer(
        max_epochs=2,
        devices=rank_count(),
        strategy=strategy,
        callbacks=[saver],
        enable_checkpointing=True,
        num_sanity_val_steps=1,
    )
    module = FineTuner(
        folder, learning_rate=1e-3, weight_decay=0.1, export_dir=out, generate_kwargs={"max_new_tokens": 2}
    )
    data = data_of(folder, rows, val_mixture=rows, predict_mixture=rows, max_length=80, global_batch_size=2)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    loss = float(trainer.callback_metrics["val_loss"])
    if checkpoint or name == "fsdp":  # the older FSDP cannot wrap a model a second time on a CPU
        return loss, None
    return loss, [
        (one["row"], one["prediction"]) for batch in trainer.predict(module, datamodule=data) for one in batch
    ]


def _fine_tune_and_resume(folder, rows, out, name):
    whole = _fine_tune(folder, rows, out / "whole", name)
    _fine_tune(folder, rows, out / "resumed", name, out / "whole" / "saved" / "step=2.ckpt")
    return whole


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_two_ranks_train_validate_resume_export_and_predict_as_one(tmp_path, tiny_model, strategy):
    folder, rows = tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 9, image_every=8)
    loss, answers = _fine_tune(folder, rows, tmp_path / "alone", "auto")
    (first_loss, first), (second_loss, second) = on_ranks(_fine_tune_and_resume, folder, rows, tmp_path, strategy)
    alone, whole, resumed = (weights(load_model(str(tmp_path / run))) for run in ("alone", "whole", "resumed"))
    assert first_loss == second_loss == pytest.approx(loss, rel=1e-4)
    assert (whole - alone).norm() < 1e-2 * (alone - weights(load_model(folder))).norm()  # Adam magnifies rounding
    assert torch.equal(resumed, whole)
    assert strategy == "fsdp" or sorted(first + second) == sorted(answers)


@pytest.mark.parametrize("replaced", ["loss_function", "forward"])
def test_a_model_with_a_loss_of_its_own_trains_on_that_loss(tmp_path, tiny_model, replaced):
    class WithPenalty(LlamaForCausalLM):
        def forward(self, **arguments):
            output = super().forward(**arguments)
            output.loss = output.loss + 100
            return output

    def with_penalty(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:]) + 100

    folder, rows = tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 4)
    module = FineTuner(folder, learning_rate=0)
    expected = token_mean(module.model, folder, rows).item() + 100
    if replaced == "forward":
        module.model.__class__ = WithPenalty
    else:
        module.model.loss_function = with_penalty
    (trainer := quiet_trainer(max_epochs=1, log_every_n_steps=1000)).fit(module, datamodule=data_of(folder, rows))
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected, abs=1e-3)


def test_labels_that_a_subclass_adds_are_trained_on(tmp_path, tiny_model):
    class AllTokens(FineTuner):
        def training_step(self, batch, batch_idx):
            labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
            return super().training_step(batch | {"labels": labels}, batch_idx)

    folder, rows = tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 4)
    means = []
    for module, train_on in (
        (AllTokens(folder, learning_rate=0), "assistant"),
        (FineTuner(folder, learning_rate=0), "all"),
    ):
        trainer = quiet_trainer(max_epochs=1, log_every_n_steps=1000)
        trainer.fit(module, datamodule=data_of(folder, rows, train_on=train_on))
        means.append(trainer.callback_metrics["train_loss"].item())
    assert means[0] == pytest.approx(means[1], abs=1e-4)


def test_compiled_layers_train_to_the_same_weights(tmp_path, tiny_model, monkeypatch):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("mm_datamodule.trainer.finetuner.compile_layers", partial(compile_layers, backend=backend))
    folder, rows, graphs = tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 2), []
    plain, compiled = (FineTuner(folder, compile=compile) for compile in (False, True))
    for module in (plain, compiled):
        quiet_trainer(max_steps=1).fit(module, datamodule=data_of(folder, rows))
        assert bool(graphs) == (module is compiled)
    torch.testing.assert_close(weights(compiled), weights(plain))
