"""An item's own size, frame count, rate and times win over the dataset's budget."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mm_datamodule.encoding.encoder import EncodeOptions
from mm_datamodule.encoding.media.items import SIZE_IS_FIXED
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.conversation import ItemSettings, MediaItem
from tests.encoding.oracle import chat, data_of, encoder_of, first_batch, image, stock_fields, video
from tests.media_files import frame_number, write_image, write_video

TIGHT = EncodeOptions(ImageBudget(max_pixels=3136), VideoBudget(fps=1, max_frames=2, max_pixels=3136, max_tokens=30))


def encode(family, item, options=TIGHT, **own):
    encoder, row = encoder_of(family), chat([replace(item, settings=ItemSettings(**own)), "what?"], "a")
    sample = encoder.encode(row, options)
    assert encoder.measure([row], options) == [sample.layout()]
    return encoder.rules.to_fields(sample)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return MediaItem("video", write_video(tmp_path_factory.mktemp("clips") / "a.mp4", frames=40, fps=10))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("size", "own"),
    [((500, 400), {"min_pixels": 4096, "max_pixels": 50176}), ((40, 50), {"min_pixels": 20000, "max_pixels": 90000})],
)
def test_an_images_own_areas_give_the_stock_processors_pixels(family, size, own):
    areas = {"shortest_edge": own["min_pixels"], "longest_edge": own["max_pixels"]}
    stock = stock_fields(encoder_of(family).processor, chat([image(*size), "what?"], "a"), size=areas)
    fields = encode(family, image(*size), **own)
    assert fields["input_ids"].equal(stock["input_ids"][0])
    assert fields["pixel_values"].equal(stock["pixel_values"])


@pytest.mark.parametrize(
    ("own", "height", "width"),
    [
        ({"max_pixels": 50176}, 196, 224),
        ({"min_pixels": 50176}, 196, 224),  # the dataset's largest area gives way to it
        ({"resized_width": 280, "resized_height": 420}, 420, 280),
        ({"resized_width": 280, "resized_height": 420, "max_pixels": 3136}, 420, 280),
        ({"resized_width": 140}, 112, 140),
        ({"resized_height": 28, "resized_width": 28}, 28, 28),
    ],
)
def test_an_images_own_size_wins(own, height, width):
    assert encode("qwen2_vl", image(500, 400), **own)["image_grid_thw"].tolist() == [[1, height // 14, width // 14]]


def test_tiled_families_follow_an_images_own_size():
    def tiles(family, size, **own):
        return encode(family, image(*size), EncodeOptions(ImageBudget(max_pixels=1024)), **own)["pixel_values"].shape[1]

    assert tiles("idefics3", (64, 64)) == 1
    assert tiles("idefics3", (64, 64), max_pixels=4096) == 2 * 2 + 1
    assert tiles("idefics3", (64, 64), resized_width=96, resized_height=32) == 3 + 1
    assert tiles("idefics3", (64, 64), min_pixels=96 * 96) == 3 * 3 + 1
    assert tiles("llava_onevision", (20, 20), resized_width=96, resized_height=64) == 3 * 2 + 1
    assert tiles("llava_onevision", (20, 20), min_pixels=64 * 64) == 2 * 2 + 1


def test_a_model_of_one_size_says_that_an_own_size_has_no_effect():
    row = chat([replace(image(50, 40), settings=ItemSettings(max_pixels=100))], "a")
    assert encoder_of("gemma3").measure([row], TIGHT)[0].notices == (SIZE_IS_FIXED,)
    assert encoder_of("qwen2_vl").measure([row], TIGHT)[0].notices == ()


@pytest.mark.parametrize(
    ("span", "own", "frames"),
    [
        ({}, {"nframes": 5}, [0, 8, 16, 24, 32]),
        ({}, {"fps": 2}, [0, 5, 10, 15, 20, 25, 30, 35]),
        ({}, {"fps": 2, "max_frames": 4}, [0, 10, 20, 30]),
        ({}, {"min_frames": 4}, [0, 10, 20, 30]),
        ({}, {"timestamps": [0.3, 0.4, 3.5], "nframes": 9}, [3, 4, 35]),
        ({"start": 1, "end": 3}, {"nframes": 4}, [10, 15, 20, 25]),
        ({"start": 1, "end": 3}, {"timestamps": [1.2, 2.5]}, [12, 25]),
    ],
)
def test_a_videos_own_frames_win(clip, span, own, frames):
    tiles = encode("smolvlm", replace(clip, **span), **own)["pixel_values"][0]
    assert [frame_number(np.asarray((tile.permute(1, 2, 0) + 1) * 127.5)) for tile in tiles] == frames


@pytest.mark.parametrize(
    ("own", "grid", "seconds"),
    [
        ({"nframes": 8, "resized_width": 112, "resized_height": 56}, [4, 4, 8], 1.0),
        ({"nframes": 4, "min_pixels": 12000}, [2, 8, 10], 2.0),
        ({"nframes": 4, "total_pixels": 2 * 784}, [2, 2, 2], 2.0),
        ({"resized_width": 280, "resized_height": 280}, [1, 20, 20], 4.0),  # thinned to the dataset's max_tokens
        ({"timestamps": [1, 1.25, 1.5]}, [2, 4, 4], 0.5),
    ],
)
def test_qwen_gets_a_videos_own_size_and_spacing(clip, own, grid, seconds):
    fields = encode("qwen2_5_vl", clip, **own)
    assert (fields["video_grid_thw"].tolist(), fields["second_per_grid_ts"].tolist()) == ([grid], [seconds])


@pytest.mark.parametrize(
    ("part", "grid", "ignored"),
    [
        ({"image": "a.jpg", "max_pixels": 50176}, [1, 14, 16], [1, 2, 4]),
        ({"image": "a.jpg", "resized_width": 280, "resized_height": 140}, [1, 10, 20], [1, 2, 4]),
        ({"video": "a.mp4", "nframes": 6}, [3, 4, 4], [1, 4, 4]),
        ({"video": "a.mp4", "fps": 4}, [4, 4, 4], [1, 4, 4]),
        ({"video": "a.mp4", "timestamps": [0, 0.5, 1, 1.5]}, [2, 4, 4], [1, 4, 4]),
    ],
)
def test_a_parts_settings_reach_the_batch_unless_they_are_ignored(tmp_path, part, grid, ignored):
    write_image(tmp_path / "a.jpg", 500, 400)
    write_video(tmp_path / "a.mp4")
    kind, *keys = part
    row = {"messages": [{"role": "user", "content": [{"type": kind} | part]}, {"role": "assistant", "content": "a"}]}
    budgets = {"image": {"max_pixels": 3136}, "video": {"fps": 1, "max_frames": 2}}
    for ignore, expected in (([], grid), (keys, ignored)):
        batch = first_batch(data_of(tmp_path, encoder_of("qwen2_vl").processor, [row], ignore=ignore, **budgets))
        assert batch[f"{kind}_grid_thw"].tolist() == [expected]


def test_a_list_of_frames_is_shown_at_its_own_times():
    frames = video(64, 64, fps=None)
    fields = encode("qwen3_vl", frames, EncodeOptions(), timestamps=[1, 2, 30, 50])
    text = encoder_of("qwen3_vl").tokenizer.decode(fields["input_ids"])
    assert "<1.5 seconds>" in text
    assert "<40.0 seconds>" in text
    assert torch.equal(
        fields["pixel_values_videos"], encode("qwen3_vl", frames, EncodeOptions())["pixel_values_videos"]
    )


@pytest.mark.parametrize(
    ("family", "own", "cause"),
    [
        ("qwen2_vl", {"timestamps": [1, 60]}, "its clip runs from 0 to 4 s"),
        ("qwen2_vl", {"timestamps": [2, 1]}, "in order"),
        ("qwen2_vl", {"timestamps": "1,2"}, "list of seconds"),
        ("qwen2_vl", {"nframes": 2.5}, "nframes must be a whole number"),
        ("qwen2_vl", {"fps": float("nan")}, "fps must be a number"),
        ("qwen2_vl", {"min_pixels": 9, "max_pixels": 8}, "above the max_pixels"),
        ("qwen2_vl", {"nframes": 10**9}, "limits.max_video_frames"),
        ("qwen2_vl", {"min_frames": 10**9}, "limits.max_video_frames"),
        ("qwen2_vl", {"resized_width": 10**6}, "limits.max_image_pixels"),
        ("qwen2_vl", {"nframes": 4000, "min_pixels": 10**8}, "limits.max_video_pixels"),
        ("llava_onevision", {"nframes": 7}, "same number in every video"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(clip, family, own, cause):
    with pytest.raises(BadSampleError, match=cause):
        encode(family, clip, **own)
