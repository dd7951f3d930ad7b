import pickle
from dataclasses import replace

import pytest
import torch
import transformers as hf
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data._utils.pin_memory import pin_memory

from mm_datamodule import PackingCollator, use_packed_attention
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.encoding.families import Family, family_for, media_towers
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.model.pack_mask import PackMask
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.types.sample import Sample
from tests import tiny
from tests.batching.samples import assert_close, gradients, logits_alone, text
from tests.encoding.oracle import encoder_of
from tests.model.test_attention import add_rule, pair
from tests.model.trees import as_on_cuda, assert_equals_alone, batch_of, record_varlen_calls, run_alone, samples_of


def prepared(family):
    model = tiny.build(family)[0].train()
    use_packed_attention(model)
    return model


def text_tree(*branches):
    """Samples from (shared, own) token counts."""
    samples, ids = [], torch.zeros(0, dtype=torch.long)
    for (shared, _), own in zip(branches, text(*(own for _, own in branches)), strict=True):
        ids = torch.cat([ids[:shared], own["input_ids"]])
        samples.append(Sample({"input_ids": ids}, shared=shared))
    return samples


def assert_text_tree_equals_alone(stock, packed, samples):
    alone = logits_alone(stock, [sample.tokens for sample in samples])
    expected = torch.cat([own[sample.shared :] for own, sample in zip(alone, samples, strict=True)])
    actual = packed(**PackingCollator()(samples)).logits[0]
    assert_close(actual, expected)
    assert_close(gradients(packed, actual), gradients(stock, expected))


# Three levels deep, with short and long branches on both sides of the window of 8, and then a second tree.
BRANCHES = [(0, 20), (17, 1), (12, 9), (15, 3), (2, 19), (2, 3), (0, 4), (3, 2)]


@pytest.mark.parametrize("kernel", ["cpu", "cuda"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tree_equals_its_samples_alone(family, kernel, monkeypatch):
    monkeypatch.setattr(PackMask, "dense", property(lambda self: pytest.fail("a dense mask was built")))
    calls = record_varlen_calls(monkeypatch, stand_in=True) if kernel == "cuda" else None
    check_shareable(encoder_of(family))
    assert_equals_alone(prepared(family), family, pad_to_multiple_of=16 if calls is None else 1)
    if calls is not None:  # a trunk and Gemma's images may take a second call, and towers take their own
        layers = 1 if family in tiny.HYBRIDS else 2
        assert sum(right == 0 for _, right in calls) >= layers
        assert family.startswith(("gemma", "qwen", "glm")) or len(calls) <= 2 * layers


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if tiny.KINDS[family]])
def test_shared_media_are_left_out_of_the_batch(family):
    def size(batch):
        return sum(value.numel() for name, value in batch.items() if name.startswith(("pixel_values", "input_feat")))

    tree, pack = batch_of(family)[0], batch_of(family, tree=False)[0]
    assert size(tree) < 0.75 * size(pack)
    assert tree["input_ids"].shape[1] == sum(len(sample) - sample.shared for sample in samples_of(family))


# A trunk whose branches have branches of their own, and then a second tree.
BUSHY = [(0, 100), *[(99, 1)] * 9, (60, 5), (63, 2), (63, 3), (64, 1), *[(50, 2)] * 9, (0, 4), (3, 2)]


@pytest.mark.parametrize("branches", [BRANCHES, BUSHY], ids=["few", "many"])
@pytest.mark.parametrize("name", ["plain", "window", "soft_cap", "sinks", "chunks"])
def test_trees_hold_under_windows_chunks_soft_caps_and_sinks(name, branches):
    assert_text_tree_equals_alone(*pair(name), text_tree(*branches))


@pytest.mark.parametrize("kernel", ["efficient", None])
def test_trees_hold_where_the_flash_kernel_does_not_take_the_heads(kernel, monkeypatch):
    as_on_cuda(monkeypatch, kernel)
    if kernel:
        monkeypatch.setattr("mm_datamodule.model.pack_attention._by_segment", None)
    assert_text_tree_equals_alone(*pair("plain" if kernel else "window"), text_tree(*BUSHY))


@pytest.mark.parametrize("name", ["plain", "window", "soft_cap"])
def test_a_tree_keeps_no_more_for_the_backward_pass_than_a_pack_of_its_size(name):
    def kept(samples):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.untyped_storage()), lambda _: None):
            pair(name)[1](**PackingCollator()(samples))
        return sum({storage.data_ptr(): storage.nbytes() for storage in saved}.values())

    assert kept(text_tree(*BUSHY)) <= kept(text_tree(*((0, own) for _, own in BUSHY)))


@pytest.mark.parametrize(("family", "reentrant"), [("qwen2_5_vl", False), ("gemma3", True)])
def test_a_tree_equals_its_samples_under_lora_with_gradient_checkpointing(family, reentrant):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        r=4, target_modules=".*language_model.*_proj", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tiny.build(family)[0], lora).train()
    expected = run_alone(model, family)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    use_packed_attention(model)
    assert_equals_alone(model, family, expected)
    assert media_towers(model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_that_was_not_prepared_raises_with_the_remedy(family):
    with pytest.raises(ConfigError, match="use_packed_attention"):
        tiny.build(family)[0](**batch_of(family)[0])


@pytest.mark.parametrize("name", ["window", "soft_cap"])
def test_a_prepared_model_takes_trees_under_flash_attention_and_keeps_that_for_the_rest(name, monkeypatch):
    def flash(*arguments, **options):
        raise NotImplementedError("flash attention was called")

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "flash_attention_2", flash)
    masks = hf.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "flash_attention_2", masks["flash_attention_2"])
    stock, packed = pair(name)[0], pair(name)[0]
    packed.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ConfigError, match="use_packed_attention"):
        packed(**PackingCollator()(text_tree(*BRANCHES)))
    use_packed_attention(packed)
    assert_text_tree_equals_alone(stock, packed, text_tree(*BRANCHES))
    with pytest.raises(NotImplementedError, match="flash attention was called"):
        packed(**PackingCollator()(text(3, 4)))


def test_a_tree_survives_the_way_from_a_worker_to_the_model(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self.clone())  # which needs an accelerator
    batch = batch_of("qwen2_vl")[0]
    arrived = move_data_to_device(pin_memory(pickle.loads(pickle.dumps(batch))), torch.device("cpu"))
    arrived = HalfPrecision("bf16-true").convert_input(arrived)
    assert type(arrived) is dict
    model = prepared("qwen2_vl").bfloat16()
    assert torch.equal(model(**arrived).logits, model(**batch).logits)


def test_a_tree_is_refused_with_a_cache_and_under_a_rule_of_the_models_own(monkeypatch):
    batch = PackingCollator()(text_tree(*BRANCHES))
    with pytest.raises(ConfigError, match="use_cache=False"):
        pair("plain")[1](**batch | {"use_cache": True})
    add_rule(monkeypatch, lambda batch, head, query, key: key == query + 1)
    with pytest.raises(ConfigError, match="share_prefixes off"):
        pair("plain")[1](**batch)
    with pytest.raises(ConfigError, match="share_prefixes off"):
        monkeypatch.setattr("mm_datamodule.encoding.miniature.KEEP_SAMPLES_APART", set())
        check_shareable(encoder_of("llama"))


def test_other_models_are_tried_before_they_share():
    def encoder(config):
        return Encoder(family_for(encoder_of("llama").processor, config), "assistant")

    check_shareable(encoder(hf.GPT2Config(n_layer=2)))
    with pytest.raises(ConfigError, match='batching="bucket"'):
        check_shareable(encoder(hf.BloomConfig()))


def test_a_family_that_adapts_packs_in_its_own_way_is_refused():
    class Mine(Family):
        def adapt_pack(self, batch, samples):
            return batch

    family = Mine(encoder_of("llama").processor, encoder_of("llama").config)
    for attempt in (
        lambda: check_shareable(Encoder(family, "assistant")),
        lambda: PackingCollator(family)(text_tree(*BRANCHES)),
    ):
        with pytest.raises(ConfigError, match="Mine has an adapt_pack"):
            attempt()


def other_pixels(sample):
    [item] = sample.media
    return replace(sample, media=(replace(item, tensors={"pixel_values": item.tensors["pixel_values"] + 1}),))


def first_label(sample):
    return int((sample.tokens["labels"] != -100).nonzero()[0])


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda s: replace(s, shared=len(s)), "one token of its own"),
        (lambda s: replace(s, shared=-1), "one token of its own"),
        (lambda s: replace(s, shared=s.media[0].end - 1), "inside a media item"),
        (lambda s: replace(s, shared=s.shared + 1), "input_ids differ"),
        (
            lambda s: replace(s, tokens=s.tokens | {"labels": s.tokens["labels"].roll(s.shared - first_label(s))}),
            "labels",
        ),
        (other_pixels, "pixel_values of its image differ"),
    ],
)
def test_a_sample_that_cannot_share_what_it_says_is_refused(spoil, fault):
    before, sample = samples_of("llava")[3:5]
    collator = PackingCollator(encoder_of("llava").rules)
    collator([replace(before, shared=0), sample])
    with pytest.raises(DataError, match=fault):
        collator([replace(before, shared=0), spoil(sample)])
    with pytest.raises(DataError, match="a sample before it"):
        collator([sample])


def test_shared_media_need_not_be_loaded_again():
    before, sample = samples_of("llava")[3:5]
    collator = PackingCollator(encoder_of("llava").rules)
    bare = replace(sample, media=tuple(replace(item, tensors={}) for item in sample.media))
    batches = [collator([replace(before, shared=0), s]) for s in (sample, bare, replace(sample, media=()))]
    assert all(torch.equal(batch["pixel_values"], before.media[0].tensors["pixel_values"]) for batch in batches)
