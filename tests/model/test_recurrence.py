"""Packs under models whose convolutions and linear attention carry state. The oracle is each sample alone."""

import copy
import sys
from collections import Counter

import pytest
import torch
import transformers as hf

from mm_datamodule import PackingCollator, use_packed_attention
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.encoding.families import family_for
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.types.sample import Sample
from tests.encoding.oracle import OPTIONS, chat, encoder_of, gradients, image, summed_loss
from tests.model.test_trees import BRANCHES, BUSHY, assert_text_tree_equals_alone, text_tree
from tests.tiny.hybrids import TEXT_MODELS, text_model

LENGTHS = (5, 1, 70, 2, 64, 3)  # around the convolutions' widths, and the 64 tokens that linear attention takes at once
SAMPLES = [Sample({"input_ids": ids, "labels": ids}) for ids in torch.arange(5, 5 + sum(LENGTHS)).split(LENGTHS)]
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


def encoder_for(model):
    return Encoder(family_for(encoder_of("llama").processor, model.config), "assistant")


def alone(model):
    logits = [model(input_ids=one.tokens["input_ids"][None], use_cache=False).logits[0] for one in SAMPLES]
    loss = sum(summed_loss(own, one.tokens["labels"]) for own, one in zip(logits, SAMPLES, strict=True))
    loss = loss / (sum(LENGTHS) - len(LENGTHS))
    return torch.cat(logits).detach(), loss.detach(), gradients(model, loss)


def assert_equal(model, batch, expected):
    output = model(**batch)
    for actual, wanted in zip((output.logits[0], output.loss, gradients(model, output.loss)), expected, strict=True):
        assert (actual - wanted).norm() < 1e-4 * wanted.norm()


def prepared(name):
    """A prepared model, its pack, and what the stock model makes of the samples alone."""
    model = text_model(name)
    expected = alone(model)
    use_packed_attention(model)
    return model, PackingCollator(encoder_for(model).rules)(SAMPLES), expected


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_pack_equals_its_samples_alone_where_positions_alone_would_leak(name):
    model, batch, expected = prepared(name)
    encoder_for(model).check_packable()
    assert_equal(model, batch, expected)
    bare = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
    assert_equal(model, bare, expected)
    assert_equal(copy.deepcopy(model), PackingCollator()(SAMPLES), expected)
    assert not torch.allclose(text_model(name)(**bare, use_cache=False).logits[0], expected[0], atol=1e-2)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_model_that_was_not_prepared_raises(name):
    model = text_model(name)
    with pytest.raises(ConfigError, match=r"carry one sample.*use_packed_attention"):
        model(**PackingCollator(encoder_for(model).rules)(SAMPLES))
    with pytest.raises(ValueError, match="keep packed sequences apart"):  # from transformers, which has no kernels here
        model(**PackingCollator()(SAMPLES))


@pytest.mark.parametrize(("name", "reentrant"), [("qwen3_5_text", False), ("qwen3_5_text", True), ("lfm2", False)])
def test_recomputed_layers_under_lora_reset_at_their_own_packs_samples(name, reentrant):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(text_model(name), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    _, _, expected = alone(model.train())
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    model.enable_input_require_grads()
    use_packed_attention(model)
    collate = PackingCollator(encoder_for(model).rules, pad_to_multiple_of=16)
    both = model(**collate(SAMPLES)).loss + model(**collate(SAMPLES[::-1])).loss
    assert (gradients(model, both / 2) - expected).norm() < 1e-4 * expected.norm()


def test_rows_of_packs_reset_too():
    model, batch, (logits, *_) = prepared("qwen3_5_text")
    with torch.no_grad():
        rows = model(**{name: batch[name].repeat(2, 1) for name in ("input_ids", "position_ids")}).logits
        torch.testing.assert_close(rows, logits.expand(2, -1, -1), atol=1e-4, rtol=1e-4)


def install_kernels(monkeypatch, model, names, *, heed=True):
    """Replace functions with stand-ins that take the kernels' arguments. Returns a count of calls on a whole pack."""
    calls = Counter()

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None, **_):
        calls[CONVOLUTION] += x.shape[2] == sum(LENGTHS)
        if seq_idx is None or not heed:
            seq_idx = torch.zeros(1, x.shape[2], dtype=torch.int32)
        else:
            assert (seq_idx.dtype, seq_idx.shape, x.stride(1)) == (torch.int32, (1, x.shape[2]), 1)
        output = 0 if bias is None else bias[:, None]
        for back in range(weight.shape[1]):
            same = (seq_idx.roll(back, 1) == seq_idx) & (torch.arange(x.shape[2]) >= back)
            output = output + x.roll(back, 2) * same * weight[:, -1 - back, None]
        return torch.nn.functional.silu(output) if activation else output

    def chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=None, initial_state=None, **_):
        calls[DELTA_RULE] += q.shape[1] == sum(LENGTHS)
        starts = cu_seqlens.tolist() if cu_seqlens is not None and heed else [0, q.shape[1]]
        assert (len(q), starts[0], starts[-1]) == (1, 0, q.shape[1])
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        outputs, states = [], []
        for at in range(q.shape[1]):
            if at in starts:
                state = torch.zeros(v.shape[2], k.shape[3], v.shape[3])
                state = state if initial_state is None else initial_state[starts.index(at)]
            key, state = k[0, at, ..., None], state * g[0, at, :, None, None].exp()
            state = state + key * (beta[0, at, :, None] * (v[0, at] - (state * key).sum(1)))[:, None]
            outputs.append((state * q[0, at, ..., None]).sum(1) * k.shape[3] ** -0.5)
            states += [state] * (at + 1 in starts)
        return torch.stack(outputs)[None], torch.stack(states)

    for name in names:
        kernel = causal_conv1d_fn if name == CONVOLUTION else chunk_gated_delta_rule
        monkeypatch.setattr(sys.modules[type(model).__module__], name, kernel)
    return calls


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("qwen3_5_text", [CONVOLUTION, DELTA_RULE]), ("qwen3_5_text", [DELTA_RULE]), ("lfm2", [CONVOLUTION])],
)
def test_each_installed_kernel_gets_the_whole_pack_in_one_call(name, kernels, monkeypatch):
    model, batch, expected = prepared(name)
    calls = install_kernels(monkeypatch, model, kernels)
    assert_equal(model, batch, expected)
    assert calls == dict.fromkeys(kernels, 1)


def test_a_kernel_that_ignores_the_segments_gets_them_one_by_one_even_if_swapped_in_later(monkeypatch):
    model, batch, expected = prepared("qwen3_5_text")
    assert_equal(model, batch, expected)
    calls = install_kernels(monkeypatch, model, [CONVOLUTION, DELTA_RULE], heed=False)
    assert_equal(model, batch, expected)
    assert calls == {CONVOLUTION: 0, DELTA_RULE: 0}


def test_a_layer_that_was_replaced_whole_is_refused():
    model, batch, _ = prepared("qwen3_5_text")
    layer = model.model.layers[0].linear_attn
    layer.forward = lambda hidden_states, **_: type(layer).forward(layer, hidden_states)
    with pytest.raises(ConfigError, match="use_kernels=False"):
        model(**batch)


def test_flash_attention_does_not_get_past_the_resets():
    model = text_model("lfm2")
    expected = alone(model)
    model.config._attn_implementation = "flash_attention_2"
    use_packed_attention(model)
    assert_equal(model, PackingCollator()(SAMPLES), expected)


@pytest.mark.parametrize("branches", [BRANCHES, BUSHY, [(0, 70), (1, 2), (2, 1), (3, 70), (68, 1)]], ids=len)
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_each_branch_starts_from_its_trunks_state(name, branches):
    use_packed_attention(model := text_model(name))
    check_shareable(encoder_for(model))
    assert_text_tree_equals_alone(text_model(name), model, text_tree(*branches))


def test_installed_kernels_take_a_tree_level_by_level(monkeypatch):
    use_packed_attention(model := text_model("qwen3_5_text"))
    install_kernels(monkeypatch, model, [CONVOLUTION, DELTA_RULE])
    monkeypatch.setattr("mm_datamodule.model.recurrence._one_by_one", None)
    assert_text_tree_equals_alone(text_model("qwen3_5_text"), model, text_tree(*BRANCHES))


def test_a_kernel_is_first_tried_at_the_packs_length(monkeypatch):
    model, batch, _ = prepared("qwen3_5_text")
    install_kernels(monkeypatch, model, [DELTA_RULE])
    module, lengths = sys.modules[type(model).__module__], []
    kernel = getattr(module, DELTA_RULE)
    monkeypatch.setattr(
        module, DELTA_RULE, lambda q, *rest, **more: lengths.append(q.shape[1]) or kernel(q, *rest, **more)
    )
    with torch.no_grad():
        model(**batch)
    assert min(lengths) == sum(LENGTHS)


def test_another_hybrid_stays_refused():
    encoder = Encoder(family_for(encoder_of("llama").processor, hf.OlmoHybridConfig()), "assistant")
    with pytest.raises(ConfigError, match=r'linear_attention layers carry state.*batching="bucket"'):
        encoder.check_packable()


def test_lfm2_vl_counts_images_of_any_shape_and_stretches_those_that_its_processor_fails_on():
    encoder, sides = encoder_of("lfm2_vl"), (1, 23, 40, 57, 72, 130, 1000)
    rows = [chat([image(width, height)], "a") for width in sides for height in sides]
    for row, layout in zip(rows, encoder.measure(rows, OPTIONS), strict=True):
        [item], ids = (sample := encoder.encode(row, OPTIONS)).media, sample.tokens["input_ids"]
        assert layout == sample.layout()
        assert item.tensors["pixel_attention_mask"].sum() == 4 * (ids == encoder.processor.image_token_id).sum()
        assert item.tensors["pixel_values"].shape[1] == encoder.processor.image_processor.max_num_patches
