"""What the conformance test does not show of Gemma 4, Mistral 3, InternVL, GLM-4V and Audio Flamingo 3."""

from dataclasses import replace

import pytest
import torch

from mm_datamodule import PackingCollator, PaddingCollator, use_packed_attention
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.encoding.families import family_for
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.budgets import ImageBudget
from mm_datamodule.types.conversation import ItemSettings, MediaItem
from tests import tiny
from tests.encoding.oracle import (
    OPTIONS,
    RATE,
    chat,
    data_of,
    encoder_of,
    first_batch,
    image,
    labelled_ids,
    sound,
    stock_fields,
    video,
)
from tests.encoding.test_conformance import close
from tests.media_files import write_image
from tests.tiny import multimodal, qwen

EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "head_dim": 16}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
VARIANTS = {
    "gemma4": lambda: multimodal.gemma4(False, use_bidirectional_attention=None, num_kv_shared_layers=2, **SHARED_KEYS),
    "glm4v_moe": lambda: qwen.glm4v("Glm4vMoe", **EXPERTS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_pack_of_another_size_of_the_model_equals_its_samples_alone(name):
    model, processor = tiny.from_parts(*VARIANTS[name]())
    encoder = Encoder(family_for(processor, model.config), "assistant")
    encoder.check_packable()
    rows = [chat(["see", image(50, 30)], "a cat"), chat("hello", "you"), chat([video(64, 64, frames=2)], "a dog")]
    collator, samples = PackingCollator(encoder.rules), [encoder.encode(row, OPTIONS) for row in rows]
    with torch.no_grad():
        alone = [model(**stock_fields(processor, row)).logits[0] for row in rows]
        for prepare in (lambda _: None, use_packed_attention):
            prepare(model)
            logits = model(**encoder.rules.finish(collator(samples))).logits[0]
            for start, own in zip(collator.segments(samples)[0], alone, strict=True):
                close(logits[start : start + len(own)], own)
    with pytest.raises(BadSampleError, match="takes text and image and video"):
        encoder.encode(chat([sound(0.2)], "a"), OPTIONS)


def test_gemma4_hears_a_long_sound_as_its_windows_of_30_seconds():
    encoder, whole = encoder_of("gemma4"), sound(31.3)
    parts = [whole.source["array"][: 30 * RATE], whole.source["array"][30 * RATE :]]
    windows = [MediaItem("audio", {"array": part, "sampling_rate": RATE}) for part in parts]
    fields = encoder.rules.to_fields(encoder.encode(chat([whole], "a"), OPTIONS))
    expected = stock_fields(encoder.processor, chat(windows, "a"))
    assert fields["input_ids"].equal(expected["input_ids"][0])
    assert (fields["input_ids"] == encoder.processor.audio_token_id).sum() == 750 + 33
    for name in ("input_features", "input_features_mask"):
        assert fields[name].equal(expected[name])


def test_flamingo_hears_all_of_a_sound_that_its_processor_would_cut():
    encoder, row = encoder_of("audioflamingo3"), chat([sound(4.5)], "a")
    fields, expected = encoder.rules.to_fields(encoder.encode(row, OPTIONS)), stock_fields(encoder.processor, row)
    assert fields["input_ids"].equal(expected["input_ids"][0])
    assert fields["input_features"].equal(expected["input_features"])
    seconds = encoder.processor.max_audio_len + 10
    [(start, end, _)] = encoder.measure([chat([sound(seconds)], "a")], OPTIONS)[0].media_spans
    assert end - start == 25 * seconds


@pytest.mark.parametrize(
    ("family", "max_pixels", "tokens"),
    [("gemma4", 1024, 16), ("mistral3", 1024, 4), ("internvl", 1024, 4), ("glm4v", 3136, 4)],
)
def test_images_under_different_budgets_share_a_batch(family, max_pixels, tokens):
    encoder, model, row = encoder_of(family), tiny.build(family)[0], chat([image(200, 200)], "a")
    samples = [encoder.encode(row, replace(OPTIONS, image=ImageBudget(max_pixels=most))) for most in (max_pixels, None)]
    assert (samples[0].tokens["input_ids"] == encoder.processor.image_token_id).sum() == tokens
    assert len(samples[0]) < len(samples[1])
    with torch.no_grad():
        together, alone = (
            model(**encoder.rules.finish(PaddingCollator(encoder.rules)(some))).logits
            for some in (samples, samples[:1])
        )
    close(together[0, : len(samples[0])], alone[0])


@pytest.mark.parametrize("family", ["gemma4", "mistral3", "internvl", "glm4v"])
def test_an_images_own_size_is_counted_as_it_is_encoded(family):
    encoder, item = encoder_of(family), image(50, 40)
    asked = [{"max_pixels": 10}, {"resized_width": 90, "resized_height": 30}, {"min_pixels": 6000}]
    rows = [chat([replace(item, settings=ItemSettings(**settings))], "a") for settings in asked]
    samples = [encoder.encode(row, OPTIONS) for row in rows]
    assert encoder.measure(rows, OPTIONS) == [sample.layout() for sample in samples]
    assert len(samples[0]) < len(samples[1]) < len(samples[2])
    assert tiny.build(family)[0](**encoder.rules.finish(PackingCollator(encoder.rules)(samples))).loss.isfinite()


def test_mistral3_takes_a_batch_whose_only_image_is_smaller_than_a_token():
    encoder = encoder_of("mistral3")
    batch = PackingCollator(encoder.rules)([encoder.encode(chat([image(3, 3)], "a"), OPTIONS)])
    assert tiny.build("mistral3")[0](**encoder.rules.finish(batch)).loss.isfinite()


def test_glm_generates_from_prompts_of_both_kinds_as_it_does_alone():
    encoder, model = encoder_of("glm4v"), tiny.build("glm4v")[0]
    rows = [chat([video(96, 64), "what"]), chat([image(40, 60), "what"])]
    samples = [encoder.encode(row, replace(OPTIONS, prompt_only=True)) for row in rows]
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    batch = encoder.rules.finish(PaddingCollator(encoder.rules, padding_side="left")(samples))
    alone = [model.generate(**stock_fields(encoder.processor, row, prompt=True), **options).logits[0] for row in rows]
    close(model.generate(**batch, **options).logits[0], torch.cat(alone))


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("gemma4", "kite[100, 250, 500, 750]<turn|>"),
        ("internvl", "<ref>kite</ref><box>[[250, 100, 750, 500]]</box><|im_end|>"),
        ("glm4v", "kite[[250,100,750,500]]<|user|>"),
        ("qwen2_5_omni", "kite[28, 14, 84, 70]<|im_end|>"),  # whose vocabulary has no tokens for boxes
    ],
)
def test_boxes_are_written_in_the_familys_convention(tmp_path, family, written):
    write_image(tmp_path / "a.png", 112, 140)
    messages = [{"role": "user", "content": "<image>Find it"}, {"role": "assistant", "content": "<ref-object><bbox>"}]
    row = {"messages": messages, "images": ["a.png"], "objects": {"ref": ["kite"], "bbox": [[28, 14, 84, 70]]}}
    processor = encoder_of(family).processor
    assert processor.tokenizer.decode(labelled_ids(first_batch(data_of(tmp_path, processor, [row])))) == written
