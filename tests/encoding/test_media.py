"""Media under their budgets."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers

from mm_datamodule.batching.collators import PackingCollator
from mm_datamodule.encoding.encoder import EncodeOptions, load_encoder
from mm_datamodule.encoding.media import items as media
from mm_datamodule.errors import BadSampleError, ConfigError, DataError, MissingMediaError
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.conversation import MediaItem
from tests import rows, tiny
from tests.encoding.oracle import chat, data_of, encoder_of, first_batch, image, sound, stock_fields, video
from tests.media_files import frame_number, write_audio, write_image, write_video

WITH_IMAGES = [family for family in tiny.FAMILIES if "image" in tiny.KINDS[family]]
WITH_VIDEO = [family for family in tiny.FAMILIES if "video" in tiny.KINDS[family] and family not in tiny.HYBRIDS]
WITH_AUDIO = ["qwen2_audio", "qwen2_5_omni"]


def encode(encoder, item, **options):
    """The sample of a question about `item`, which must be as measured."""
    row, options = chat([item, "what"], "this"), EncodeOptions(**options)
    sample = encoder.encode(row, options)
    assert encoder.measure([row], options) == [sample.layout()]
    return sample


def run(family, *samples):
    rules = encoder_of(family).rules
    with torch.no_grad():
        assert tiny.build(family)[0](**rules.finish(PackingCollator(rules)(samples))).loss.isfinite()


def check_against_stock(processor, item, **call_options):
    encoder = load_encoder(None, processor=processor)
    fields = encoder.rules.to_fields(encode(encoder, item))
    expected = stock_fields(processor, chat([item, "what"], "this"), **call_options)
    assert fields["input_ids"].equal(expected["input_ids"][0])
    torch.testing.assert_close(fields["pixel_values"], expected["pixel_values"])


def changed(family, **settings):
    processor = copy.copy(encoder_of(family).processor)
    processor.image_processor = type(processor.image_processor).from_dict(
        processor.image_processor.to_dict() | settings
    )
    return processor


@pytest.mark.parametrize("family", [family for family in WITH_IMAGES if family not in tiny.HYBRIDS])
def test_dots_and_slivers_reach_the_model(family):
    encoder = encoder_of(family)
    sizes = [(1, 1), (3000, 10), (10, 3000), (3000, 1), (3, 3)]
    videos = [video(*size, frames=1) for size in sizes] if "video" in tiny.KINDS[family] else []
    budget = VideoBudget(max_frames=2)
    run(family, *(encode(encoder, item, video=budget) for item in [*(image(*size) for size in sizes), *videos]))


def test_measuring_decodes_nothing_and_counts_an_image_upright(tmp_path, monkeypatch):
    item = MediaItem("image", write_image(tmp_path / "turned.jpg", 200, 60, orientation=6))
    sample = encode(encoder_of("qwen2_vl"), item)
    assert sample.media[0].tensors["image_grid_thw"].tolist() == [[1, 14, 4]]
    monkeypatch.delattr(media, "load_image")
    rows = [chat([item, "what"], "this"), chat([MediaItem("image", str(tmp_path / "gone.jpg"))], "this")]
    layout, error = encoder_of("qwen2_vl").measure(rows, EncodeOptions())
    assert layout == sample.layout()
    assert isinstance(error, MissingMediaError)


@pytest.mark.parametrize(
    ("family", "max_pixels", "tiles"),
    [("qwen2_vl", 9 * 28**2, 36), ("qwen2_vl", 100 * 28**2, 400), ("idefics3", 2000, 1), ("llava_onevision", 4096, 5)],
)
def test_max_pixels_sets_how_much_of_an_image_is_seen(family, max_pixels, tiles):
    budgeted = encode(encoder_of(family), image(400, 400), image=ImageBudget(max_pixels=max_pixels))
    pixels = encoder_of(family).rules.to_fields(budgeted)["pixel_values"]
    assert pixels.shape[0 if family == "qwen2_vl" else 1] == tiles
    assert len(budgeted) != len(encode(encoder_of(family), image(400, 400)))
    run(family, budgeted)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_omni_moe"])
def test_qwens_published_limit_for_an_image_becomes_1280_tokens(family):
    processor = changed(family, size={"shortest_edge": 3136, "longest_edge": 12845056})
    [layout] = load_encoder(None, processor=processor).measure([chat([image(1800, 1200)], "a")], EncodeOptions())
    [(start, end, _)] = layout.media_spans
    assert 1200 < end - start <= 1282


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "mistral3", "internvl"])
def test_a_samples_images_are_scaled_down_together_to_fit_max_tokens(family):
    encoder, row = encoder_of(family), chat([image(400, 400), image(400, 300), image(300, 400), "what"], "this")
    whole = encoder.encode(row, EncodeOptions())
    assert (
        encoder.encode(row, EncodeOptions(image=ImageBudget(max_tokens=whole.media_tokens))).layout() == whole.layout()
    )
    options = EncodeOptions(image=ImageBudget(max_tokens=whole.media_tokens * 2 // 3))
    sample = encoder.encode(row, options)
    assert encoder.measure([row], options) == [sample.layout()]
    assert len(sample.media) == 3
    assert sample.media_tokens <= whole.media_tokens * 2 // 3
    run(family, sample)
    with pytest.raises(BadSampleError, match=r"image\.max_tokens is 2\."):
        encoder.encode(row, EncodeOptions(image=ImageBudget(max_tokens=2)))


def test_eighty_pages_are_a_bad_row_until_the_budget_that_it_names_is_set(tmp_path, caplog):
    write_image(tmp_path / "page.png", 168, 224)
    row, processor = rows.chat("Which page?", "two") | {"images": ["page.png"] * 80}, encoder_of("qwen2_vl").processor
    with pytest.raises(DataError, match=r"image\.max_tokens"):
        data_of(tmp_path, processor, [row], 1024, {"on_bad_sample": "skip"}).setup("fit")
    batch = first_batch(data_of(tmp_path, processor, [row, row], 1024, image={"max_tokens": 960}))
    assert batch["image_grid_thw"].tolist() == [[1, 6, 4]] * 80  # 3×2 tokens, as 4×3 would be too many
    assert "shrank 160 images, keeping 12% of the pixels on average" in caplog.text


@pytest.mark.parametrize(("tiles_wide", "said"), [(1, []), (2, ["25"])])
def test_pixels_that_the_processor_would_only_invent_do_not_count_as_lost(tmp_path, caplog, tiles_wide, said):
    processor = copy.deepcopy(encoder_of("idefics3").processor)
    tile = processor.image_processor.max_image_size["longest_edge"]
    processor.image_processor.size = type(processor.image_processor.size)(longest_edge=4 * tile)
    write_image(tmp_path / "photo.png", tiles_wide * tile, tiles_wide * tile)
    row = rows.chat("What?", "a") | {"image": "photo.png"}
    data_of(tmp_path, processor, [row], image={"max_pixels": tile**2}).setup("fit")
    assert set(re.findall(r"keeping (\S+)% of the pixels", caplog.text)) == set(said)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_a_long_videos_frames_get_smaller_before_fewer_are_taken(family, tmp_path):
    item = MediaItem("video", write_video(tmp_path / "long.mp4", 40, 2, 256, 256))

    def grid(**budget):
        sample = encode(encoder_of(family), item, video=VideoBudget(max_pixels=256**2, **budget))
        assert sample.media_tokens <= budget.get("max_tokens", 10_000)
        return sample.media[0].tensors["video_grid_thw"][0].tolist()

    groups, side, _ = grid()
    smaller = grid(max_tokens=700, min_pixels=96**2)
    assert smaller[0] == groups == 20
    assert 8 <= smaller[1] < side
    fewer = grid(max_tokens=100, min_pixels=96**2)
    assert 1 < fewer[0] < groups
    assert fewer[1] == 6


def test_setup_says_how_many_videos_the_default_budget_shrank_and_thinned(tmp_path, caplog):
    write_video(tmp_path / "long.mp4", 40, 2, 448, 448)
    processor = copy.copy(encoder_of("qwen2_vl").processor)
    processor.video_processor = type(processor.video_processor)(size={"shortest_edge": 3136, "longest_edge": 602112})
    batch = first_batch(data_of(tmp_path, processor, [rows.chat("What?", "a") | {"video": "long.mp4"}] * 3, 1300))
    assert batch["video_grid_thw"].tolist() == [[10, 16, 16]]
    assert "shrank the frames of 3 videos, keeping 25% of the pixels" in caplog.text
    assert "thinned 3 videos, keeping 50% of the frames" in caplog.text


def test_processor_kwargs_set_the_default_budget(tiny_model):
    encoder = load_encoder(tiny_model("qwen2_vl"), processor_kwargs={"max_pixels": 9 * 28**2})
    assert encode(encoder, image(400, 400)).media_tokens == 9 + 2


@pytest.mark.parametrize(
    "settings", [{"do_image_splitting": False}, {"do_resize": False}, {"size": {"longest_edge": 150}}], ids=str
)
def test_idefics3_follows_its_processors_settings(settings):
    for size in [(20, 30), (97, 33), (33, 97), (150, 61), (101, 100), (40, 139)]:
        check_against_stock(changed("idefics3", **settings), image(*size), **settings)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_pillows_image_processors_give_their_own_pixels(family, tiny_model):
    processor = copy.copy(encoder_of(family).processor)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(tiny_model(family), backend="pil")
    assert "Pil" in type(processor.image_processor).__name__
    check_against_stock(processor, image(97, 61))


def test_gemma3_pans_and_scans_when_its_image_processor_says_so():
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    for size in [(100, 30), (30, 70), (40, 40)]:
        check_against_stock(changed("gemma3", **settings), image(*size), **settings)


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_pixels_are_a_byte_each_until_finished_in_the_dtype_asked_for(family):
    rules = encoder_of(family).rules
    compact = rules.join_media([encode(encoder_of(family), image(64, 64))])
    full = rules.finish(compact)["pixel_values"]
    assert full.nbytes == compact["pixel_values"].nbytes * (8 if family.startswith(("qwen", "glm")) else 4)
    assert rules.finish(compact, torch.bfloat16)["pixel_values"].equal(full.bfloat16())
    assert rules.finish(rules.finish(compact))["pixel_values"].equal(full)
    assert rules.finish({"pixel_values": compact["pixel_values"].to("meta")})["pixel_values"].is_meta


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Twenty seconds, in frames that spell their number."""
    return write_video(tmp_path_factory.mktemp("clips") / "clip.mp4", frames=200, fps=10, width=128, height=96)


def test_frames_are_taken_evenly_between_start_and_end_with_their_times(clip, monkeypatch):
    encoder = encoder_of("smolvlm")
    monkeypatch.setattr(media, "_DECODED_BYTES", 3 * 128 * 96 * 3)  # three frames at a time
    sample = encode(encoder, MediaItem("video", clip, start=4, end=12), video=VideoBudget(fps=0.5))
    assert [frame_number(frame.numpy()) for frame in sample.media[0].tensors["pixel_values"][0]] == [40, 60, 80, 100]
    text = encoder.tokenizer.decode(sample.tokens["input_ids"])
    assert "four frames from a 0:00:08" in text
    assert [piece[:5] for piece in text.split("Frame from ")[1:]] == ["00:00", "00:02", "00:04", "00:06"]


def test_a_variable_frame_rate_gives_the_frames_own_times_where_the_plan_allows(tmp_path):
    encoder = encoder_of("qwen3_vl")

    def written_times(times):
        path = write_video(tmp_path / f"{times[-1]}.mkv", frames=len(times), times=times)
        sample = encode(encoder, MediaItem("video", path, end=times[-1]), video=VideoBudget(fps=10, max_frames=4))
        text = encoder.tokenizer.decode(sample.tokens["input_ids"])
        return [float(piece.rpartition("<")[2]) for piece in text.split(" seconds>")[:-1]]

    assert written_times([0, 1.0, 3.0, 3.4, 7.0, 8.0]) == [0.5, 3.4]  # for 0 and 2, and for 4 and 6
    assert written_times([0, 1.0, 3.0, 3.4, 19.0, 20.0]) == [2.5, 12.5]  # 12.5 is a token longer than 3.4


@pytest.mark.parametrize("family", WITH_VIDEO)
def test_frames_are_thinned_to_the_most_that_fit_max_tokens(family, clip):
    encoder, item = encoder_of(family), MediaItem("video", clip)
    thinned = encode(encoder, item, video=VideoBudget(max_tokens=150, max_frames=40, max_pixels=64 * 64))
    options = [EncodeOptions(video=VideoBudget(max_frames=count, max_pixels=64 * 64)) for count in range(1, 41)]
    layouts = [encoder.measure([chat([item, "what"], "this")], each)[0] for each in options]
    assert len(thinned) == max(
        layout.length for layout in layouts if layout.media_spans[0][1] - layout.media_spans[0][0] <= 150
    )
    run(family, thinned)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_qwens_frames_shrink_when_even_two_are_too_many_tokens(family):
    assert encode(encoder_of(family), video(640, 480), video=VideoBudget(max_tokens=40)).media_tokens <= 40


def test_llava_onevision_gives_all_videos_the_same_frames_and_refuses_budgets_that_differ(clip):
    encoder, budget = encoder_of("llava_onevision"), VideoBudget(max_frames=5)
    samples = [encode(encoder, item, video=budget) for item in (MediaItem("video", clip), video(9, 9, frames=1))]
    run("llava_onevision", *samples)
    encoder.check_mixable([EncodeOptions(video=budget), EncodeOptions(video=VideoBudget(max_tokens=21))])
    with pytest.raises(ConfigError, match=r"give \[5, 32\].*same max_frames"):
        encoder.check_mixable([EncodeOptions(video=budget), EncodeOptions()])


@pytest.mark.parametrize("family", WITH_AUDIO)
def test_a_sound_longer_than_the_window_is_split_and_not_cut(family):
    encoder, long = encoder_of(family), sound(31.5)
    halves = [MediaItem("audio", long.source | {"array": part}) for part in np.split(long.source["array"], [480_000])]
    sample, expected = encode(encoder, long), stock_fields(encoder.processor, chat(halves, "this"))
    assert (sample.tokens["input_ids"] == encoder.processor.audio_token_id).sum() == 787
    assert (expected["input_ids"] == encoder.processor.audio_token_id).sum() == 787
    assert sample.media[0].tensors["feature_attention_mask"].equal(expected["feature_attention_mask"])
    torch.testing.assert_close(
        sample.media[0].tensors["input_features"][..., :150], expected["input_features"][..., :150]
    )
    run(family, sample)


@pytest.mark.parametrize("family", WITH_AUDIO)
def test_a_click_and_compressed_sounds_are_as_long_as_planned(family, tmp_path):
    encoder = encoder_of(family)
    files = [write_audio(tmp_path / f"tone.{suffix}", 0.77, 48000, 2) for suffix in ("mp3", "ogg", "flac")]
    samples = [encode(encoder, MediaItem("audio", file)) for file in files]
    assert all(19 <= sample.media_tokens - 2 <= 21 for sample in samples)
    run(family, encode(encoder, sound(0.01)))
    run(family, *samples)


def test_a_kind_that_the_model_does_not_take_is_named():
    with pytest.raises(BadSampleError, match="has video input, but this model's processor takes text and image"):
        encode(encoder_of("gemma3"), video(9, 9))
