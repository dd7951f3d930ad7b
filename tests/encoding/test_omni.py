"""A video with its own sound, and what else is particular to Qwen's Omni models. The oracles are the stock ones."""

from dataclasses import replace

import pytest
import torch

from mm_datamodule import Family, PackingCollator, PaddingCollator, use_packed_attention
from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.encoding.encoder import EncodeOptions, Encoder
from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.inspection.verification import verify_packing
from mm_datamodule.media.audio import load_audio
from mm_datamodule.media.video import load_video
from mm_datamodule.types.budgets import Limits, VideoBudget
from mm_datamodule.types.conversation import EncodedRow, MediaItem
from tests import rows, tiny
from tests.encoding.oracle import OPTIONS, RATE, chat, data_of, encoder_of, first_batch, image, sound, video
from tests.encoding.test_conformance import close
from tests.media_files import write_video

both = pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
# The seconds of picture and of sound, and how many frames are taken.
CLIPS = {"even": (5, 5.0, 10), "uneven": (5, 4.3, 6), "sparse": (9, 9.0, 4), "short_sound": (7, 1.2, 8)}


def hearing(frames=4, **options):
    return EncodeOptions(video=VideoBudget(fps=100, max_frames=frames, sound=True), **options)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return {
        name: MediaItem("video", write_video(folder / f"{name}.mp4", 2 * seconds, 2, 128, 96, sound_seconds=heard))
        for name, (seconds, heard, _) in (CLIPS | {"silent": (2, 0, 4)}).items()
    }


def stock(family, item, seconds, frames, *, prompt=False):
    """The processor's fields for a clip with its sound, followed by an image."""
    processor, picture = encoder_of(family).processor, image(64, 40).source
    content = [{"type": "text", "text": "see"}, {"type": "video"}, {"type": "image"}]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "a cat"}][: 2 - prompt]
    pixels = load_video(item, Limits(), [seconds * frame / frames for frame in range(frames)]).pixels
    return processor(
        text=[processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)],
        images=[[picture]],
        videos=[[pixels]],
        audio=[load_audio(replace(item, kind="audio"), Limits(), RATE)],
        fps=frames / seconds,
        do_sample_frames=False,
        use_audio_in_video=True,
        audio_from_video_indices=[0],
        return_tensors="pt",
    )


def row_of(item):
    return chat(["see", item, image(64, 40)], "a cat")


@both
@pytest.mark.parametrize("name", [*CLIPS, "part"])
def test_a_video_with_sound_has_the_stock_tokens_features_positions_and_logits(family, name, clips):
    seconds, _, frames = CLIPS.get(name, (3, 3, 6))
    item = clips.get(name) or replace(clips["sparse"], start=2.0, end=5.0)
    encoder, model, expected = encoder_of(family), tiny.build(family)[0], stock(family, item, seconds, frames)
    sample = encoder.encode(row_of(item), hearing(frames))
    assert encoder.measure([row_of(item)], hearing(frames)) == [sample.layout()]
    fields, heard = encoder.rules.to_fields(sample), expected["feature_attention_mask"].sum(1)
    assert fields["input_ids"].tolist() == expected["input_ids"][0].tolist()
    assert torch.equal(fields["pixel_values_videos"], expected["pixel_values_videos"])
    assert fields["feature_attention_mask"].sum(1) == heard
    close(fields["input_features"][..., :heard], expected["input_features"][..., :heard])
    arguments = [expected[key] for key in ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask")]
    positions = model.get_rope_index(*arguments, True, heard, expected["video_second_per_grid"])[0][:, 0]
    close(fields["position_ids"].float(), positions.float())
    came_encoded = encoder.encode(EncodedRow(dict(expected)), OPTIONS)
    close(came_encoded.tokens["position_ids"].float(), positions.float())

    with torch.no_grad():
        logits = model(**expected, use_audio_in_video=True).logits[0]
        use_packed_attention(model)
        other = encoder.encode(chat([sound(1.5), video(64, 64, fps=3.0)], "yes"), OPTIONS)
        for collator in (PackingCollator, PaddingCollator):
            batch = encoder.rules.finish(collator(encoder.rules)([other, sample]))
            assert not batch["position_ids"].is_floating_point()  # bf16-true would round it
            output = model(**batch).logits
            close(output[0, len(other) :] if len(output) == 1 else output[1, : len(sample)], logits)


@both
def test_a_prompt_with_sound_generates_as_the_stock_one_and_does_not_mix_with_silent_ones(family, clips):
    encoder, model = encoder_of(family), tiny.build(family)[0]
    heard, silent = (encoder.encode(row_of(clips[name]), hearing(6, prompt_only=True)) for name in ("uneven", "silent"))
    collate = PaddingCollator(encoder.rules, padding_side="left")
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**stock(family, clips["uneven"], 5, 6, prompt=True), use_audio_in_video=True, **options)
    close(model.generate(**encoder.rules.finish(collate([heard])), **options).logits, expected.logits)
    with pytest.raises(DataError, match="micro_batch_size=1"):
        collate([heard, silent])


@both
def test_the_sound_is_heard_only_if_asked_for_and_there_and_goes_with_its_video(family, clips):
    encoder = encoder_of(family)
    for item, options in ((clips["even"], OPTIONS), (clips["silent"], hearing()), (video(64, 64), hearing())):
        assert [one.kind for one in encoder.encode(chat([item], "a"), options).media] == ["video"]
    row = chat("hello", "yes", [clips["even"]], "a")
    sample = encoder.encode(row, hearing())
    assert fillers_for([sample], ["audio"], encoder.blank, encoder.rules) == []
    assert encoder.encode(row, hearing(), sample.media[0].end - 1).media == ()
    assert [one.kind for one in encoder.encode(row, hearing(), sample.media[0].end).media] == ["video", "audio"]


@pytest.mark.parametrize("share", [False, True])
def test_the_option_reaches_the_index_the_batches_and_shared_prefixes(share, clips, tmp_path):
    processor = encoder_of("qwen3_omni_moe").processor
    asked = [("even", "what"), ("even", "how"), ("silent", "which")]
    chats = [rows.chat(f"<video>{question}", "that") | {"videos": [clips[name].source]} for name, question in asked]
    settings = {"share_prefixes": share, "cache_dir": tmp_path / "cache"}
    for option, sounds in (({}, 0), ({"sound": "true"}, 2 - share)):
        data = data_of(tmp_path, processor, chats, 2000, settings, video={"max_frames": 2, **option})
        batch = first_batch(data)
        assert len(batch.get("input_features", ())) == sounds
        assert len(batch["video_grid_thw"]) == 3 - share
    use_packed_attention(model := tiny.build("qwen3_omni_moe")[0])
    assert verify_packing(data, model).passed


def test_sound_that_cannot_be_heard_is_refused(clips, tmp_path):
    with pytest.raises(ConfigError, match=r"video\.sound is set, but only"):
        encoder_of("qwen2_5_vl").measure([chat([clips["even"]], "a")], hearing())
    with pytest.raises(ConfigError, match="sound must be true or false"):
        VideoBudget(sound=1)
    long = MediaItem("video", write_video(tmp_path / "long.mp4", 4, 1, sound_seconds=31))
    with pytest.raises(BadSampleError, match="hears at most 30 s"):
        encoder_of("qwen2_5_omni").encode(chat([long], "a"), hearing())
    _, heard = encoder_of("qwen3_omni_moe").encode(chat([long], "a"), hearing()).media
    assert heard.tensors["input_features"].shape[-1] > 3000


def error_of_the_last_sample(encoder, model, items):
    samples = [encoder.encode(chat([item], "a"), OPTIONS) for item in items]
    lone = encoder.rules.finish(PaddingCollator(encoder.rules)(samples[1:]))
    with torch.no_grad():
        packed = model(**encoder.rules.finish(PackingCollator(encoder.rules)(samples))).logits[0]
        alone = model(**{name: value for name, value in lone.items() if name != "position_ids"}).logits[0]
    return float((packed[-len(alone) :] - alone).abs().max())


def test_qwen3_omnis_short_sound_changes_with_its_pack_under_a_bare_family_but_not_under_its_own():
    (model, processor), items = tiny.build("qwen3_omni_moe"), [sound(1.7), sound(0.34)]
    assert error_of_the_last_sample(Encoder(Family(processor, model.config), "assistant"), model, items) > 1e-3
    assert error_of_the_last_sample(encoder_of("qwen3_omni_moe"), model, items) < 1e-4


def test_a_bare_family_cannot_pack_the_images_of_an_mrope_model_but_its_own_can():
    (model, processor), items = tiny.build("qwen3_omni_moe"), [image(64, 64), image(96, 64)]
    with pytest.raises(ConfigError, match="uses M-RoPE"):
        error_of_the_last_sample(Encoder(Family(processor, model.config), "assistant"), model, items)
    assert error_of_the_last_sample(encoder_of("qwen3_omni_moe"), model, items) < 1e-4


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("picture_start", "sound_start", "clip", "heard"),
    [
        (0, 1, {}, (1, 3)),
        (0, 1, {"start": 0.5, "end": 2}, (0.5, 1.5)),
        (0, 1, {"start": 2}, (0, 1)),
        (1, 0, {}, (0, 1)),
    ],
)
def test_a_sound_and_its_picture_keep_the_files_one_clock(tmp_path, suffix, picture_start, sound_start, clip, heard):
    times = [picture_start + frame / 2 for frame in range(6)]
    path = write_video(tmp_path / f"a.{suffix}", times=times, sound_seconds=2, sound_start=sound_start)
    encoder, row = encoder_of("qwen2_5_omni"), chat([MediaItem("video", path, **clip)], "a")
    sample = encoder.encode(row, hearing())
    assert encoder.measure([row], hearing()) == [sample.layout()]
    loudness = sample.media[1].tensors["input_features"][0].amax(0)  # a hundred values a second
    loud = (loudness > loudness.max() - 0.2).nonzero()
    assert (loud.min() / 100, loud.max() / 100) == pytest.approx(heard, abs=0.08)
