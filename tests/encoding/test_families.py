"""Which models may be packed, how a family is added, and what else an encoder knows of its model."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf

from mm_datamodule import Family, register_family
from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.encoding import families
from mm_datamodule.encoding.encoder import EncodeOptions, Encoder, load_encoder
from mm_datamodule.encoding.families import family_for, media_towers
from mm_datamodule.encoding.families.unlisted import Unlisted
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.conversation import EncodedRow
from tests import tiny
from tests.encoding.oracle import OPTIONS, chat, encoder_of, image, stock_fields, unlike_conversations, video

PROJECTORS = ("merger", "audio_tower.proj", "visual.downsample")
TEXT_MODELS = {
    "packable": ["gemma2", "gpt2", "gpt_neox", "opt", "phi3", "qwen3"],
    "leaking": ["bloom", "mamba", "mpt", "olmo_hybrid", "roberta"],
}


@pytest.fixture
def llava_next(tmp_path, monkeypatch):
    """A model of no known family, and its folder. What a test registers is forgotten after it."""
    monkeypatch.setattr(families, "_FAMILIES", list(families._FAMILIES))
    llava, like = tiny.build("llava")
    grids = [[32, 64], [64, 32], [64, 64]]
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=grids)
    settings = ("patch_size", "num_additional_image_tokens", "vision_feature_select_strategy", "chat_template")
    processor = hf.LlavaNextProcessor(images, like.tokenizer, **{name: getattr(like, name) for name in settings})
    parts = {name: getattr(llava.config, name) for name in ("text_config", "vision_config", "image_token_index")}
    model = hf.LlavaNextForConditionalGeneration(hf.LlavaNextConfig(image_grid_pinpoints=grids, **parts)).eval()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    return model, str(tmp_path)


def check_against_each_alone(model, encoder, collator, rows):
    samples = [encoder.encode(row, OPTIONS) for row in rows]
    assert encoder.measure(rows, OPTIONS) == [sample.layout() for sample in samples]
    batch = encoder.rules.finish(
        collator(encoder.rules)(samples + fillers_for(samples[:1], ["image"], encoder.blank, encoder.rules))
    )
    with torch.no_grad():
        logits = model(**batch).logits
        together = logits[batch["attention_mask"].bool()] if "attention_mask" in batch else logits[0]
        alone = torch.cat([model(**stock_fields(encoder.processor, row)).logits[0] for row in rows])
    torch.testing.assert_close(together[: len(alone)], alone, atol=2e-4, rtol=2e-4)


def test_an_unknown_multimodal_model_is_refused_for_packing_and_works_padded(llava_next):
    model, folder = llava_next
    encoder = load_encoder(folder)
    with pytest.raises(ConfigError, match=r'no family is known for llava_next.*register_family.*batching="bucket"'):
        encoder.check_packable()
    check_against_each_alone(model, encoder, PaddingCollator, unlike_conversations("llava"))
    assert media_towers(model) == {"image": [model.model.vision_tower]}


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen2_audio"])
def test_the_path_for_unknown_models_is_right_for_known_ones(family):
    model, processor = tiny.build(family)
    encoder = Encoder(Unlisted(processor, model.config), "assistant")
    check_against_each_alone(model, encoder, PaddingCollator, unlike_conversations(family))


def test_a_registered_family_is_packed_and_runs_the_processor_once_for_each_layout(llava_next, monkeypatch):
    @register_family
    class LlavaNext(Family):
        model_types = ("llava_next",)

        def image_layout(self, width, height):
            return width / height, max(width, height) > 32

    model, folder = llava_next
    encoder = load_encoder(folder)
    encoder.check_packable()
    check_against_each_alone(model, encoder, PackingCollator, unlike_conversations("llava"))
    monkeypatch.delattr(type(encoder.processor), "replace_image_token")
    [layout] = encoder.measure([chat([image(140, 90), "Describe the picture"], "a red cat.")], OPTIONS)
    assert layout == encoder.measure(unlike_conversations("llava")[1:2], OPTIONS)[0]


def test_register_family_says_what_is_wrong_with_its_argument():
    with pytest.raises(ConfigError, match="subclass of Family"):
        register_family("llava_next")
    with pytest.raises(ConfigError, match=r"model_types must be a tuple .* not 'llava_next'"):
        register_family(type("Mine", (Family,), {"model_types": "llava_next"}))


@pytest.mark.parametrize(("model_type", "verdict"), [(name, key) for key in TEXT_MODELS for name in TEXT_MODELS[key]])
def test_a_text_model_is_refused_exactly_if_its_packs_leak(model_type, verdict):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"layer_types": ["linear_attention", "full_attention"]} if model_type == "olmo_hybrid" else {}
    config = hf.AutoConfig.for_model(
        model_type, vocab_size=700, pad_token_id=0, initializer_range=0.2, **sizes, **layers
    )
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    ids, positions = torch.randint(5, 600, (1, 12)), torch.tensor([[*range(5), *range(7)]])
    with torch.no_grad():
        packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 5:]
        leaks = not torch.allclose(packed, model(input_ids=ids[:, 5:]).logits, atol=1e-4)
        divides = model(input_ids=ids, labels=ids, num_items_in_batch=1e6).loss < 0.01
    assert leaks == (verdict == "leaking")
    encoder = Encoder(family_for(encoder_of("llama").processor, config), "assistant")
    assert encoder.honours_num_items == divides
    if leaks:
        with pytest.raises(ConfigError, match='batching="bucket"'):
            encoder.check_packable()
    else:
        encoder.check_packable()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_towers_hold_all_that_encodes_media_but_the_projectors(family):
    model = tiny.build(family)[0]
    towers = media_towers(model)
    assert towers.keys() == set(tiny.KINDS[family])
    inside = {id(parameter) for modules in towers.values() for module in modules for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        in_tower = any(part in name for part in ("vision_tower.", "vision_model.", "visual.", "audio_tower."))
        assert (id(parameter) in inside) == (in_tower and not any(part in name for part in PROJECTORS)), name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_saved_model_and_a_bare_processor_get_the_same_family(family, tiny_model):
    saved, bare = load_encoder(tiny_model(family)), load_encoder(None, processor=encoder_of(family).processor)
    assert type(saved.rules) is type(bare.rules) is type(encoder_of(family).rules)
    rows = unlike_conversations(family)
    assert saved.measure(rows, OPTIONS) == bare.measure(rows, OPTIONS) == encoder_of(family).measure(rows, OPTIONS)


def test_a_ready_processor_finds_the_config_beside_it(tiny_model):
    assert load_encoder(None, processor=hf.AutoProcessor.from_pretrained(tiny_model("qwen3_5"))).rules.carries_state
    with pytest.raises(ConfigError, match="Set model_name_or_path too"):
        load_encoder(None, processor=encoder_of("qwen2_5_vl").processor).encode(chat([video(9, 9)], "a"), OPTIONS)


def test_the_key_follows_what_changes_tokens_and_not_the_folder(tiny_model, tmp_path):
    folder = tiny_model("qwen2_vl")
    moved = load_encoder(str(shutil.copytree(folder, tmp_path / "moved")))
    moved.encode(unlike_conversations("qwen2_vl")[-3], OPTIONS)
    moved.tokenizer("a", truncation=True, max_length=1, padding="max_length")
    assert moved.key == load_encoder(folder).key
    grown = load_encoder(folder)
    grown.tokenizer.add_tokens(["zebra"])
    changes = [{"train_on": "all"}, {"chat_template": "{{ 1 }}"}, {"processor_kwargs": {"max_pixels": 9999}}]
    keys = {moved.key, grown.key, load_encoder(None).key, *(load_encoder(folder, **each).key for each in changes)}
    assert len(keys) == 6


def test_without_a_model_only_encoded_rows_are_served():
    encoder = load_encoder(None)
    row = EncodedRow({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]})
    assert encoder.measure([row], EncodeOptions())[0].label_spans == ((2, 3),)
    [filler] = fillers_for([], ["image"], encoder.blank, encoder.rules)
    assert (len(filler), filler.label_tokens, filler.media) == (2, 0, ())
    assert fillers_for([filler], ["image"], encoder.blank, encoder.rules) == []
    with pytest.raises(ConfigError, match="model_name_or_path or processor must be set"):
        encoder.measure([chat("a", "b")], EncodeOptions())


def test_an_encoded_row_whose_grid_disagrees_with_its_tokens_is_bad():
    encoder = encoder_of("qwen2_vl")
    fields = stock_fields(encoder.processor, chat([image(60, 60)], "a"))
    kept = (torch.arange(fields["input_ids"].shape[1]) != fields["mm_token_type_ids"].argmax()).long()
    with pytest.raises(BadSampleError, match="a grid needs 4 media tokens"):
        encoder.encode(EncodedRow(fields | {"attention_mask": kept[None]}), OPTIONS)


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"model_name_or_path=.* cannot be loaded"):
        load_encoder(str(tmp_path))


def test_the_cost_model_follows_the_models_own_weights():
    model = tiny.build("qwen2_vl")[0]
    decoder = sum(p.numel() for n, p in model.named_parameters() if "language_model.layers" in n or "lm_head" in n)
    tower = sum(parameter.numel() for parameter in model.model.visual.blocks.parameters())
    cost = encoder_of("qwen2_vl").cost
    assert cost.attention == pytest.approx(2 * tiny.HIDDEN / decoder, rel=0.02)
    assert cost.media == pytest.approx(4 * tower / decoder, rel=0.1)
    assert encoder_of("llama").cost.media == 0


@pytest.mark.slow
def test_starting_imports_no_modelling_code(tiny_model):
    code = f"""
import sys
from mm_datamodule.encoding.encoder import load_encoder
encoder = load_encoder({tiny_model("qwen2_5_vl")!r})
encoder.key, encoder.cost, encoder.honours_num_items, encoder.check_packable()
encoder.blank("image"), encoder.blank("video")
print([name for name in sys.modules if ".modeling_qwen" in name])
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200, check=True)
    assert output.stdout.strip() == "[]"
