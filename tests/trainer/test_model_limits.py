"""Token ids past a model's embedding table, and samples past its context."""

import math
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import AutoPeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner, inspect_data
from mm_datamodule.cli.main import main
from mm_datamodule.errors import ConfigError, DataError
from tests import tiny
from tests.lightning_parts import Plain, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import chat, pair, write_rows


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_added_tokens(model, count=2):
    """The model's processor, with so many tokens past the embedding table. The last one is <newest>."""
    processor = AutoProcessor.from_pretrained(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    spare = AutoConfig.from_pretrained(model).get_text_config().vocab_size - len(tokenizer)
    tokenizer.add_tokens([*(f"<new{number}>" for number in range(spare + count - 1)), "<newest>"])
    return processor


def data_of(model, tmp_path, rows=None, **settings):
    rows = rows or [chat("what <newest>", f"<newest> {word}") for word in ("cat", "dog", "tree", "house")]
    mixture = write_rows(tmp_path / "rows.jsonl", rows)
    return MultimodalDataModule(model, mixture=mixture, **{"max_length": 64, "num_workers": 0} | settings)


def fit(module, data, checkpoint=None, **flags):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1, enable_version_counter=False)
    trainer = quiet_trainer(max_steps=2, callbacks=[saver], enable_checkpointing=True, log_every_n_steps=1, **flags)
    trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
    return module


def tables(model):
    return [table.weight.detach() for table in (model.get_input_embeddings(), model.get_output_embeddings())]


def saved_copy(model, name, **config):
    AutoModelForCausalLM.from_pretrained(model, **config).save_pretrained(shutil.copytree(model, name))
    return name


WHOLE_TABLES = {"r": 2, "modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize(
    ("lora", "tied", "batching"),
    [(None, False, "stream"), ({"r": 2}, False, "pad"), ({"r": 2}, True, "pack"), (WHOLE_TABLES, False, "pad")],
)
def test_added_tokens_get_rows_that_train_resume_and_are_exported(tmp_path, tiny_model, lora, tied, batching):
    def run(out, checkpoint=None):
        torch.manual_seed(0)
        data = data_of(base, tmp_path, processor=with_added_tokens(base), batching=batching)
        return fit(FineTuner(base, lora=lora, learning_rate=0.01, export_dir=out), data, checkpoint)

    start = tiny.build("llama")[0]
    start.config.tie_word_embeddings = tied
    start.tie_weights()
    start.save_pretrained(base := shutil.copytree(tiny_model("llama"), "base"))
    module = run("out")
    assert torch.equal(weights(run("resumed", "saved/step=1.ckpt")), weights(module))
    assert main(["export", "saved/step=2.ckpt", "merged", "--merge"]) == 0
    merged, tokens = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    for old, new in zip(tables(start), tables(merged), strict=True):
        assert len(new) == len(tokens) == len(old) + 2
        assert 0 < (new[-1] - old.mean(0)).abs().max() < 0.03  # two steps from the mean
        assert torch.equal(new[:-2], old) == (lora == {"r": 2})
    inputs = tokens("the <newest> cat", return_tensors="pt")["input_ids"]
    exported = (AutoPeftModel if lora else AutoModelForCausalLM).from_pretrained("out")
    for model in (merged, exported, FineTuner("out").model):
        torch.testing.assert_close(model(inputs).logits, module.model(inputs).logits, atol=1e-4, rtol=0)


def test_an_adapter_grows_again_and_is_still_dpos_reference(tmp_path, tiny_model):
    base = tiny_model("qwen2_vl")
    data = data_of(base, tmp_path, processor=with_added_tokens(base))
    first = fit(FineTuner(base, lora={"r": 2}, learning_rate=0.01, export_dir="first"), data)
    (processor := AutoProcessor.from_pretrained("first")).tokenizer.add_tokens(["<later>"])
    pairs = [pair("what <newest>", "<later> cat", "no")]
    data = data_of("first", tmp_path, pairs, processor=processor, objective="preference", max_length=128)
    second = fit(PreferenceTuner("first", learning_rate=0), data)
    assert second.trainer.callback_metrics["train_loss"].item() == pytest.approx(math.log(2), abs=1e-4)
    assert torch.equal(weights(second._load_model()), weights(second.model))
    inputs = torch.tensor([[5, len(processor.tokenizer) - 2, 7]])
    torch.testing.assert_close(second.model(inputs).logits[..., :-1], first.model(inputs).logits)


def _sharded(base, tmp_path):
    data = MultimodalDataModule(
        base, mixture="rows.jsonl", max_length=64, num_workers=0, processor=with_added_tokens(base)
    )
    module = FineTuner(base, lora={"r": 2}, learning_rate=0.01, export_dir="out")
    fit(module, data, devices=rank_count(), strategy=ModelParallelStrategy(2, 1))


@pytest.mark.slow
def test_new_rows_train_under_fsdp(tmp_path, tiny_model):
    data_of(base := tiny_model("llama"), tmp_path)
    on_ranks(_sharded, base, tmp_path)
    for old, new in zip(tables(tiny.build("llama")[0]), tables(FineTuner("out").model), strict=True):
        assert 0 < (new[-1] - old.mean(0)).abs().max() < 0.03


def test_the_table_stays_as_it_is_if_no_row_has_an_added_token(tmp_path, tiny_model):
    base = tiny_model("llama")
    module = fit(FineTuner(base), data_of(base, tmp_path, [chat("what", "cat")], processor=with_added_tokens(base)))
    assert weights(module).shape == weights(tiny.build("llama")[0]).shape


def test_ids_that_a_model_cannot_take_or_learn_stop_the_run_at_setup(tmp_path, tiny_model):
    base = tiny_model("llama")
    data = data_of(base, tmp_path, processor=(tokenizer := with_added_tokens(base)))
    with pytest.raises(ConfigError, match="cannot be learnt under freeze"):
        fit(FineTuner(base, freeze=["embed_tokens"]), data)
    with pytest.raises(DataError, match=rf"row 4 has the token id .*resize_token_embeddings\({len(tokenizer)}\)"):
        fit(Plain("llama"), data)
    (resized := Plain("llama")).model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert fit(resized, data).global_step == 2
    assert not inspect_data(data).problems

    data = data_of(base, tmp_path, [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 99_999, 7]}])
    with pytest.raises(DataError, match=r"row 2 has the token id 99999.* no such token either") as error:
        fit(FineTuner(base), data)
    assert inspect_data(data).problems == (str(error.value),)


def test_a_sample_past_the_models_context_stops_the_run_unless_the_context_is_raised(tmp_path, tiny_model):
    base = saved_copy(tiny_model("llama"), "base", max_position_embeddings=32)
    rows = [{"input_ids": [5] * length} for length in (32, 40, 8)]
    with pytest.raises(DataError, match="row 2 has 40 tokens, and the model's context is 32") as error:
        fit(FineTuner(base), data_of(base, tmp_path, rows))
    assert inspect_data(data_of(base, tmp_path, rows)).problems == (str(error.value),)
    (own := Plain("llama")).model.config.max_position_embeddings = 32
    with pytest.raises(DataError, match="A streamed sample may have 64 tokens"):
        fit(own, data_of(base, tmp_path, rows, batching="stream"))
    fit(FineTuner(base), data_of(base, tmp_path, rows[:1]))
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    for raised in ({"max_position_embeddings": 40}, scaled):
        assert fit(FineTuner(base, model_kwargs=raised), data_of(base, tmp_path, rows)).global_step == 2
    vision = tiny_model("qwen2_vl")
    with pytest.raises(DataError, match="context is 36"):
        fit(
            FineTuner(vision, model_kwargs={"text_config": {"max_position_embeddings": 36}}),
            data_of(vision, tmp_path, rows),
        )


def test_a_stream_names_the_row_whose_id_is_past_the_table(tmp_path, tiny_model):
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 99_999, 7]}]
    with pytest.raises(DataError, match="row 2 has the token id 99999"):
        fit(FineTuner(tiny_model("llama")), data_of(tiny_model("llama"), tmp_path, rows, batching="stream"))
