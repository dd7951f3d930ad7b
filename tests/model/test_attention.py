import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import transformers as hf
from transformers import masking_utils
from transformers.models.llama import modeling_llama

from mm_datamodule import PackingCollator, PaddingCollator, use_packed_attention
from mm_datamodule.errors import ConfigError
from mm_datamodule.model import attention
from mm_datamodule.model.pack_mask import PackMask
from mm_datamodule.types.sample import Sample
from tests import tiny
from tests.batching.samples import assert_close, gradients, logits_alone, processed, text
from tests.model.trees import as_on_cuda, moved

LENGTHS = (5, 19, 1, 8, 9)  # on both sides of the window, 8
SHAPE = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
CONFIGS = {
    "plain": lambda: hf.LlamaConfig(**SHAPE),
    "window": lambda: hf.MistralConfig(**SHAPE, sliding_window=8),
    "soft_cap": lambda: hf.Gemma2Config(**SHAPE, sliding_window=8, attn_logit_softcapping=0.05),
    "sinks": lambda: hf.GptOssConfig(**SHAPE, **EXPERTS, sliding_window=8),
    "chunks": lambda: hf.Llama4TextConfig(**SHAPE, **EXPERTS, intermediate_size_mlp=48, attention_chunk_size=8),
    "reads_its_mask": lambda: hf.DogeConfig(**SHAPE),
}


def pair(name):
    """The stock model under eager attention, and the same under packed attention."""
    torch.manual_seed(0)
    stock = hf.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation="eager").eval()
    packed = copy.deepcopy(stock)
    use_packed_attention(packed)
    return stock, packed


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(PackMask, "dense", property(lambda self: pytest.fail("a dense mask was built")))


def assert_pack_equals_each_alone(stock, packed, samples, batch=None):
    expected = torch.cat(logits_alone(stock, samples))
    actual = packed(**(batch or PackingCollator()(samples))).logits.flatten(0, 1)
    assert_close(actual, expected)
    assert_close(gradients(packed, actual), gradients(stock, expected))


@pytest.mark.parametrize("name", ["plain", "window", "soft_cap", "sinks", "chunks"])
def test_a_pack_equals_each_sample_alone_with_no_dense_mask(name, no_dense_mask):
    assert_pack_equals_each_alone(*pair(name), text(*LENGTHS))


def test_a_model_that_computes_with_its_mask_gets_the_real_one():
    assert_pack_equals_each_alone(*pair("reads_its_mask"), text(*LENGTHS))


def test_several_rows_of_packs_need_only_their_positions(no_dense_mask):
    samples = text(3, 12, 10, 5)
    rows = [PackingCollator()(samples[:2]), PackingCollator()(samples[2:])]
    batch = {name: torch.cat([row[name] for row in rows]) for name in ("input_ids", "position_ids")}
    assert_pack_equals_each_alone(*pair("window"), samples, batch | {"use_cache": False})


def test_a_pack_that_was_padded_by_hand_or_brings_no_layout_is_read_from_its_tensors():
    stock, packed = pair("plain")
    batch, expected = PackingCollator()(text(3, 12)), torch.cat(logits_alone(stock, text(3, 12)))
    padded = {name: torch.nn.functional.pad(batch[name], (0, 2)) for name in ("input_ids", "labels", "position_ids")}
    assert_close(packed(**batch | padded).logits[0, :15], expected)
    del batch["pack_layout"]
    assert_close(packed(**batch | {"position_ids": torch.arange(15)[None]}).logits[0], expected)


def test_gemma3_images_are_bidirectional_in_their_own_sample_only(no_dense_mask):
    (stock, processor), (packed, _) = tiny.build("gemma3", "eager"), tiny.build("gemma3")
    use_packed_attention(packed)
    samples = processed("gemma3", processor)
    with pytest.raises(ConfigError, match="Gemma 3"):  # stock attention would be wrong for this pack
        PackingCollator()(samples)
    collator = PackingCollator()
    assert_pack_equals_each_alone(stock, packed, samples, collator.join(list(map(collator.adopt, samples))))


def test_a_lone_gemma3_sample_and_its_padding_are_not_taken_for_a_leak(tiny_model):
    model, processor = tiny.build("gemma3")
    sample = processed("gemma3", processor)[1]
    [expected] = logits_alone(model, [sample])
    use_packed_attention(model)
    batch = PackingCollator(tiny_model("gemma3"), pad_to_multiple_of=128)([sample])
    assert_close(model(**batch).logits[0, : len(expected)], expected)


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_vision_towers_keep_their_own_attention(family, no_dense_mask):
    (stock, processor), (packed, _) = tiny.build(family), tiny.build(family)
    use_packed_attention(packed)
    assert packed.config.vision_config._attn_implementation == "sdpa"
    assert packed.config.text_config._attn_implementation == attention.PACKED_SDPA
    assert_pack_equals_each_alone(stock, packed, processed(family, processor))


def add_rule(monkeypatch, rule):
    monkeypatch.setattr(
        modeling_llama, "create_causal_mask", partial(masking_utils.create_causal_mask, or_mask_function=rule)
    )


def test_an_unknown_mask_rule_is_applied_within_each_segment(monkeypatch, no_dense_mask):
    add_rule(monkeypatch, lambda batch, head, query, key: key == query + 1)
    assert_pack_equals_each_alone(*pair("plain"), text(3, 4))


def test_an_unknown_mask_rule_that_depends_on_the_place_in_the_row_is_refused(monkeypatch):
    add_rule(monkeypatch, lambda batch, head, query, key: key < 2)
    with pytest.raises(ConfigError, match="ambiguous"):
        pair("plain")[1](**PackingCollator()(text(3, 4)))


def test_a_model_that_never_asks_for_its_mask_is_refused(monkeypatch):
    monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **arguments: None)
    with pytest.raises(ConfigError, match="in its own way"):
        pair("plain")[1](**PackingCollator()(text(3, 4)))


def test_a_pack_that_fails_leaves_nothing_behind_for_the_next_batch():
    stock, packed = pair("plain")
    with pytest.raises(IndexError):
        packed(**PackingCollator()(text(3, 4, vocabulary=5000)))
    [sample] = text(7)
    assert_close(packed.model(sample["input_ids"][None])[0], stock.model(sample["input_ids"][None])[0])


def test_a_pickled_model_still_takes_packs(no_dense_mask):
    stock, packed = pair("window")
    assert_pack_equals_each_alone(stock, pickle.loads(pickle.dumps(packed)), text(*LENGTHS))


@pytest.mark.parametrize("name", ["window", "soft_cap"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches_are_unchanged(name, side):
    stock, packed = pair(name)
    samples = [sample | {"labels": sample["input_ids"]} for sample in text(*LENGTHS)]
    batch = PaddingCollator(padding_side=side)(samples)
    assert_close(packed(**batch).logits[batch["attention_mask"].bool()], torch.cat(logits_alone(stock, samples)))


@pytest.mark.parametrize("name", ["window", "soft_cap"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_is_unchanged(name, cache):
    prompts = PaddingCollator(padding_side="left")(text(3, 11))
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    stock, packed = (model.generate(**prompts, **options) for model in pair(name))
    assert torch.equal(packed, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_lora_model_inside_a_module_trains_as_stock(reentrant, no_dense_mask):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(pair("window")[0], peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    packed = copy.deepcopy(stock).train()
    packed.activation_checkpointing_enable({"use_reentrant": reentrant})
    packed.enable_input_require_grads()
    use_packed_attention(torch.nn.ModuleDict({"model": packed}))
    samples = text(*LENGTHS)
    torch.cat(logits_alone(stock, samples)).sin().sum().backward()
    packed(**PackingCollator()(samples)).logits.sin().sum().backward()
    assert packed.config._attn_implementation == attention.PACKED_SDPA
    assert_close(*(torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (packed, stock)))


def test_a_compiled_model_takes_packs(no_dense_mask):
    stock, packed = pair("plain")
    samples = text(*LENGTHS)
    with torch.no_grad():
        actual = torch.compile(packed, backend="eager")(**PackingCollator()(samples)).logits[0]
        assert_close(actual, torch.cat(logits_alone(stock, samples)))


@pytest.mark.parametrize("name", ["plain", "soft_cap"])
@pytest.mark.parametrize("spoiler", [{"use_cache": True}, {"attention_mask": torch.ones(1, sum(LENGTHS))}])
def test_a_pack_that_would_leak_is_refused(name, spoiler):
    with pytest.raises(ConfigError, match="would attend to each other"):
        pair(name)[1](**PackingCollator()(text(*LENGTHS)) | spoiler)


OTHER_HYBRID = hf.OlmoHybridConfig(**SHAPE | {"pad_token_id": 0}, layer_types=["linear_attention", "full_attention"])


@pytest.mark.parametrize(
    "config",
    [
        OTHER_HYBRID,
        hf.xLSTMConfig(vocab_size=50, hidden_size=128, num_hidden_layers=1, num_heads=2, use_cache=False),
        hf.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2),
    ],
    ids=["hybrid", "recurrent", "own_attention"],
)
def test_a_model_that_cannot_keep_samples_apart_refuses_packs_and_takes_padding(config):
    model = hf.AutoModelForCausalLM.from_config(config)
    use_packed_attention(model)
    assert model(**PaddingCollator()(text(3, 5))).loss.isfinite()
    with pytest.raises(ConfigError, match='batching="bucket"'):
        model(**PackingCollator()(text(3, 5)))


def test_flash_attention_does_not_get_past_the_refusal():
    model = hf.AutoModelForCausalLM.from_config(copy.deepcopy(OTHER_HYBRID))
    model.config._attn_implementation = "flash_attention_2"
    use_packed_attention(model)
    with pytest.raises(ConfigError, match="carry state"):
        model(**PackingCollator()(text(3, 5)))


def test_a_module_with_no_transformers_model_is_refused():
    with pytest.raises(ConfigError, match="Linear holds none"):
        use_packed_attention(torch.nn.Linear(1, 1))


def test_a_saved_model_is_the_same_as_without_packed_attention(tmp_path):
    model, _ = tiny.build("llava")
    model.save_pretrained(tmp_path / "stock")
    use_packed_attention(model)
    model.save_pretrained(tmp_path / "packed")
    stock, packed = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "packed"))
    assert packed == stock


def test_only_long_packs_under_stock_attention_warn_and_only_once():
    stock, packed = pair("plain")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attention.warn_if_dense(stock, 256)
        attention.warn_if_dense(packed, 4096)
        attention.warn_if_dense(torch.nn.Linear(1, 1), 4096)
        assert not caught
        attention.warn_if_dense(stock, 4096)
        attention.warn_if_dense(stock, 4096)
    assert ["use_packed_attention" in str(warning.message) for warning in caught] == [True]


def test_a_pack_on_another_device_is_never_read_back(monkeypatch):
    as_on_cuda(monkeypatch)
    batch = moved(PackingCollator()(text(*LENGTHS)), "meta")  # a meta tensor has no values to read
    assert pair("window")[1].to("meta")(**batch).logits.shape == (1, sum(LENGTHS), 50)


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize(
    "tower",
    [
        lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**SHAPE, image_size=16)),
        lambda: hf.WhisperModel(hf.WhisperConfig(d_model=12, encoder_layers=1, decoder_layers=1)).encoder,
    ],
    ids=["vision", "audio"],
)
def test_a_module_that_holds_a_tower_before_its_language_model_takes_trees(tower, has_head):
    language = hf.AutoModelForCausalLM.from_config(CONFIGS["plain"]()).eval()
    ids = torch.arange(5, 17)
    branch = torch.cat([ids[:6], ids[:4]])
    alone = language(input_ids=branch[None]).logits[:, 6:]
    use_packed_attention(torch.nn.ModuleDict({"tower": tower(), "language": language if has_head else language.model}))
    tree = PackingCollator()([Sample({"input_ids": ids}), Sample({"input_ids": branch}, shared=6)])
    assert_close(language(**tree).logits[:, len(ids) :], alone)
