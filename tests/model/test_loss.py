import pytest
import torch
import transformers as hf

from mm_datamodule import FineTuner, MultimodalDataModule, PackingCollator, PaddingCollator, use_packed_attention
from mm_datamodule.batching.label_logits import LabelLogits
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.sample_loss import supervised_loss
from tests import tiny
from tests.encoding.oracle import encoder_of, gradients, summed_loss
from tests.lightning_parts import Batches, quiet_trainer
from tests.model.trees import alone, batch_of, samples_of
from tests.rows import chat, write_rows

UNTAUGHT = ("qwen2_audio", "qwen2_5_omni")


def padded(family):
    rules = encoder_of(family).rules
    return rules.finish(PaddingCollator(rules)(samples_of(family)))


def logit_counts(model):
    counts = []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: counts.append(out.shape[:-1].numel()))
    return counts


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "tree") for family in tiny.FAMILIES if family != "smolvlm"),
        *((family, "padded") for family in tiny.FAMILIES if family != "idefics3"),
    ],
)
def test_logits_at_the_labels_give_the_same_loss_and_gradients(family, layout):
    model = tiny.build(family)[0]
    use_packed_attention(model)
    counts, labels = logit_counts(model), sum(sample.label_tokens for sample in samples_of(family))
    batch = padded(family) if layout == "padded" else batch_of(family)[0]
    loss, _, found = supervised_loss(model, batch, None)
    _, expected, expected_gradients = alone(family)
    assert (counts, found) == ([labels], labels)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    assert (gradients(model, loss) - expected_gradients).norm() < 1e-4 * expected_gradients.norm()


@pytest.mark.parametrize("family", ["llama", "gemma3", *UNTAUGHT])
def test_a_stock_model_gives_the_same_loss(family):
    model = tiny.build(family)[0]
    counts, labels = logit_counts(model), sum(sample.label_tokens for sample in samples_of(family))
    with torch.no_grad():
        loss = model(**LabelLogits(model.config)(batch_of(family, tree=False)[0])).loss
    torch.testing.assert_close(loss, alone(family)[1], rtol=1e-4, atol=0)
    assert (counts == [labels]) == (family not in UNTAUGHT)


@pytest.mark.parametrize("family", ["llama", *UNTAUGHT])
@pytest.mark.parametrize("collator", [PackingCollator, PaddingCollator])
def test_fillers_alone_give_no_loss_but_a_gradient_of_zeros(family, collator):
    model = tiny.build(family)[0]
    use_packed_attention(model)
    batch = collator(encoder_of(family).rules)([{"input_ids": [5, 6], "labels": [-100, -100]}] * 2)
    loss = supervised_loss(model, batch, None).loss
    assert loss == 0
    assert not gradients(model, loss).any()
    assert model.get_output_embeddings().weight.grad is not None


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [chat("what is this " * n, "a cat " * (n % 3 + 1)) for n in range(1, 9)])


@pytest.mark.parametrize("batching", ["pack", "stream", "bucket"])
def test_the_datamodules_batches_ask_for_the_logits_at_labels(batching, rows, tiny_model):
    model = tiny.build("llama")[0]
    options = {"mixture": rows, "max_length": 128, "micro_batch_size": 2, "batching": batching, "num_workers": 0}
    usual, sparing = (
        MultimodalDataModule(tiny_model("llama"), **options, label_logits_only=on) for on in (False, True)
    )
    for batch, other in zip(usual.train_dataloader(), sparing.train_dataloader(), strict=True):
        output = model(**other)
        assert output.logits.shape[:-1].numel() == (batch["labels"] != -100).sum()
        torch.testing.assert_close(output.loss, model(**batch).loss)


def test_the_loss_of_a_model_that_ignores_the_steps_count_is_the_steps_mean(rows, tiny_model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.build("qwen2_audio")[0], peft.LoraConfig(target_modules=["q_proj"]))
    options = {"mixture": rows, "max_length": 128, "batching": "pad", "global_batch_size": 8, "num_workers": 0}
    batches = list(MultimodalDataModule(tiny_model("qwen2_audio"), **options).train_dataloader())
    outputs = [model(**batch) for batch in batches]
    total = sum(summed_loss(own.logits[0], batch["labels"][0]) for own, batch in zip(outputs, batches, strict=True))
    labels = sum((batch["labels"] != -100).sum() for batch in batches)
    torch.testing.assert_close(sum(output.loss for output in outputs) / len(batches), total / labels)
    assert model(**batches[0], return_dict=False)[0] == outputs[0].loss
    assert model(**batches[0] | {"labels": torch.full_like(batches[0]["labels"], -100)}).loss == 0


def test_a_model_that_computes_all_logits_anyway_is_refused(rows, tmp_path):
    tiny.build("llama")[1].save_pretrained(tmp_path / "model")
    hf.BartConfig(encoder_layers=1, decoder_layers=1).save_pretrained(tmp_path / "model")
    data = MultimodalDataModule(
        str(tmp_path / "model"), mixture=rows, max_length=128, batching="pad", label_logits_only=True
    )
    with pytest.raises(ConfigError, match="label_logits_only"):
        data.train_dataloader()


@pytest.mark.parametrize("batching", ["pack", "bucket"])
def test_the_finetuner_computes_logits_only_at_labels_unasked(batching, rows, tiny_model):
    folder, batches = tiny_model("llama"), Batches()
    module = FineTuner(folder)
    counts = logit_counts(module.model)
    data = MultimodalDataModule(folder, mixture=rows, max_length=128, batching=batching, num_workers=0)
    quiet_trainer(max_epochs=1, callbacks=[batches]).fit(module, data)
    assert counts == [info.label_tokens for _, info in batches.seen]
