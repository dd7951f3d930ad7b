from dataclasses import replace

import pytest
import torch
import transformers as hf

from mm_datamodule import MultimodalDataModule, PaddingCollator, batch_loss, sample_log_probs, use_packed_attention
from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.errors import ConfigError
from tests import tiny
from tests.encoding.oracle import encoder_of, gradients, summed_loss
from tests.lightning_parts import Plain, quiet_trainer, weights
from tests.model.trees import alone, batch_of, samples_of
from tests.rows import chat, write_chats, write_rows


def laid_out(family, layout):
    samples, rules = samples_of(family), encoder_of(family).rules
    if layout == "padded":
        batch = rules.finish(PaddingCollator(rules)(samples))
        starts = [row * batch["labels"].shape[1] for row in range(len(samples))]
    else:
        batch, places = batch_of(family, tree=layout == "tree")
        starts = [slots.start for slots, _ in places]
    infos = [
        SampleInfo(dataset="d", index=row, file="f", row=row, tokens=len(one), label_tokens=one.label_tokens)
        for row, one in enumerate(samples)
    ]
    return batch, BatchInfo(samples=tuple(infos), starts=tuple(starts), slots=0, cost=0.0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_samples_log_probability_is_the_one_it_has_alone(family):
    model, counts = tiny.build(family)[0], []
    use_packed_attention(model)
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: counts.append(out.shape[:-1].numel()))
    logits, _, expected_gradients = alone(family)
    expected = [-summed_loss(own, one.tokens["labels"]) for own, one in zip(logits, samples_of(family), strict=True)]
    for layout in ("padded", "tree"):
        batch, info = laid_out(family, layout)
        found = sample_log_probs(model, batch, info)
        torch.testing.assert_close(found, torch.stack(expected), rtol=1e-4, atol=0)
        assert counts.pop() == info.label_tokens
    error = gradients(model, -found.sum() / info.label_tokens) - expected_gradients
    assert error.norm() < 1e-4 * expected_gradients.norm()


@pytest.mark.parametrize(("family", "layout"), [("llama", "tree"), ("llama", "padded"), ("qwen2_audio", "pack")])
def test_each_label_gets_its_own_weight(family, layout):
    model, (batch, info) = tiny.build(family)[0], laid_out(family, layout)
    if layout == "tree":
        use_packed_attention(model)
    samples, expected = [], 0
    for one, sample, logits in zip(info.samples, samples_of(family), alone(family)[0], strict=True):
        labels = sample.tokens["labels"][1:]
        losses = torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="none")[labels != -100]
        runs = ((1, float(one.row)), (one.label_tokens - 1, 0.25)) if one.row % 3 else None
        samples.append(replace(one, label_weights=runs))
        expected += losses[0] * one.row + losses[1:].sum() / 4 if runs else losses.sum()
    found = batch_loss(model, batch | {"num_items_in_batch": 3.0}, replace(info, samples=tuple(samples), divisor=7.0))
    torch.testing.assert_close(found, expected / 7)


@pytest.mark.parametrize(
    "settings",
    [
        {"label_logits_only": True, "pad_to_multiple_of": 8, "global_batch_size": 4},
        {"batching": "bucket", "label_logits_only": True},
        {"batching": "stream"},
        {"data_parallel": (7, 8)},  # with fillers, alone too
        {"data_parallel": (7, 8), "batching": "pad"},
    ],
    ids=str,
)
def test_without_weights_the_loss_is_the_stock_models(settings, tmp_path, tiny_model):
    rows, model = write_chats(tmp_path / "rows.jsonl", 7, image_every=3), tiny.build("gemma3")[0]
    data = MultimodalDataModule(
        tiny_model("gemma3"), mixture=rows, max_length=128, micro_batch_size=2, num_workers=0, **settings
    )
    for number, batch in enumerate(data.train_dataloader()):
        info, stock = data.batch_info(number), model(**batch).loss
        torch.testing.assert_close(batch_loss(model, batch, info), stock)
        log_probs = sample_log_probs(model, batch, info)
        assert log_probs.shape == (len(info.samples),)
        torch.testing.assert_close(-log_probs.sum() / batch.get("num_items_in_batch", info.label_tokens), stock)
        assert gradients(model, log_probs.sum()).any() == bool(info.samples)
        assert model.lm_head.weight.grad is not None


def test_the_routers_loss_of_a_mixture_of_experts_is_kept():
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    vocabulary = tiny.build("llama")[0].config.vocab_size
    config = hf.MixtralConfig(vocab_size=vocabulary, output_router_logits=True, router_aux_loss_coef=0.5, **sizes)
    model, (batch, info) = hf.MixtralForCausalLM(config), laid_out("llama", "pack")
    torch.testing.assert_close(batch_loss(model, batch, info), model(**batch).loss)


def test_labels_that_a_step_masks_do_no_harm_and_added_ones_are_an_error():
    model, (batch, info) = tiny.build("llama")[0], laid_out("llama", "pack")
    fewer = batch | {"labels": batch["labels"].masked_fill(batch["seq_idx"] == 1, -100)}
    torch.testing.assert_close(batch_loss(model, fewer, info), model(**fewer).loss)
    with pytest.raises(RuntimeError, match="label in the dataset"):
        batch_loss(model, batch | {"labels": batch["input_ids"]}, info)


def test_another_batchs_info_is_refused():
    batch, info = laid_out("llama", "pack")
    with pytest.raises(RuntimeError, match="own info"):
        sample_log_probs(tiny.build("llama")[0], batch, replace(info, samples=info.samples[1:]))


@pytest.fixture
def data_of(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("what is this " * n, "a cat " * n) for n in range(1, 9)])
    return lambda **more: MultimodalDataModule(tiny_model("llama"), mixture=rows, max_length=128, num_workers=0, **more)


def test_a_collator_that_reorders_the_samples_has_a_loss_but_no_log_probabilities(data_of):
    model, pad = tiny.build("llama")[0], PaddingCollator()
    data = data_of(batching="pad", micro_batch_size=3, collator=lambda rows: pad(rows[::-1]))
    batch = next(iter(data.train_dataloader()))
    torch.testing.assert_close(batch_loss(model, batch, data.batch_info(0)), model(**batch).loss)
    with pytest.raises(ConfigError, match="collator"):
        sample_log_probs(model, batch, data.batch_info(0))
    data = data_of(batching="pad", micro_batch_size=3, collator=lambda rows: pad(rows))
    batch = next(iter(data.train_dataloader()))
    rows = zip(model(**batch).logits, batch["labels"], strict=True)
    expected = torch.stack([-summed_loss(*row) for row in rows])
    torch.testing.assert_close(sample_log_probs(model, batch, data.batch_info(0)), expected)


def test_grouped_micro_batches_are_taken_one_at_a_time(data_of):
    model, data = tiny.build("llama")[0], data_of(global_batch_size=2, group_micro_batches=True)
    batches, info = next(iter(data.train_dataloader())), data.batch_info(0)
    for batch, own in zip(batches, info.micro_batches, strict=True):
        torch.testing.assert_close(batch_loss(model, batch, own), model(**batch).loss)
    with pytest.raises(ConfigError, match="micro_batches"):
        batch_loss(model, batches[0], info)


def test_a_trainer_whose_step_passes_over_weights_stops_before_it_changes_the_model(data_of):
    module = Plain("llama")
    before = weights(module)
    with pytest.raises(ConfigError, match="batch_loss"):
        quiet_trainer(max_steps=2).fit(module, data_of(loss_mean="sample"))
    assert torch.equal(weights(module), before)


def test_a_plain_loop_that_passes_over_weights_stops_at_its_first_step(data_of):
    model, data = tiny.build("llama")[0], data_of(loss_mean="sample")
    optimizer = torch.optim.SGD(model.parameters())
    assert len(list(data.train_dataloader())) > 1  # looking is allowed
    optimizer.step()
    batches = iter(data.train_dataloader())
    model(**next(batches)).loss.backward()
    with pytest.raises(ConfigError, match="batch_loss"):
        optimizer.step()
    for number, batch in enumerate(data.train_dataloader()):
        batch_loss(model, batch, data.batch_info(number)).backward()
        optimizer.step()
