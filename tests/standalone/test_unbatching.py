import pytest
import torch
from torch.utils.data import default_collate

from mm_datamodule import PackingCollator, PackingDataLoader
from mm_datamodule.errors import DataError
from mm_datamodule.standalone.unbatching import take_apart
from tests import tiny
from tests.batching.samples import assert_close, logits_alone, processed, prompts_and_pictures


def padded_by_processor(family, processor, side):
    prompts, pictures = prompts_and_pictures(family)
    return processor(text=prompts, images=pictures, padding=True, padding_side=side, return_tensors="pt")


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava", "gemma3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_processors_batch_comes_apart_into_what_it_gives_each_sample(family, side):
    model, processor = tiny.build(family)
    batch = padded_by_processor(family, processor, side)
    samples, shared = take_apart(batch, {"image": model.config.image_token_id}, (), ())
    assert not shared
    for actual, expected in zip(samples, processed(family, processor), strict=True):
        del expected["attention_mask"]
        assert {name: v.flatten().tolist() for name, v in expected.items()} == {
            name: actual[name].flatten().tolist() for name in expected
        }
        assert ("pixel_values" in actual) == ("pixel_values" in expected)


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_onevision"])
def test_a_pack_made_from_a_padded_batch_equals_each_sample_alone(family, tiny_model):
    model, processor = tiny.build(family)
    [pack] = PackingDataLoader([padded_by_processor(family, processor, "left")], 4096, model=tiny_model(family))
    assert_close(model(**pack).logits[0], torch.cat(logits_alone(model, processed(family, processor))))


def test_as_many_items_as_samples_does_not_mean_one_each():
    batch = {
        "input_ids": torch.tensor([[5, 5, 5, 8], [9, 9, 9, 8]]),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4]]),
    }
    batch |= {"pixel_values": torch.ones(12, 1), "pixel_values_videos": torch.arange(8.0)[:, None]}
    batch |= {"video_grid_thw": torch.tensor([[1, 2, 2]] * 2), "second_per_grid_ts": [0.5, 2.0]}
    with pytest.raises(DataError, match="media_token_ids"):
        take_apart(batch, {}, (), ())
    (first, second), _ = take_apart(batch, {"image": 9, "video": 8}, (), ())
    assert "pixel_values" not in first
    assert second["image_grid_thw"].tolist() == [[1, 2, 2], [1, 2, 4]]
    assert (second["pixel_values_videos"].tolist(), second["second_per_grid_ts"].tolist()) == (
        [[4], [5], [6], [7]],
        [2],
    )


def test_sounds_go_to_the_samples_that_hold_their_placeholders():
    batch = {"input_ids": [[7, 1, 7, 7], [1], [7, 7, 7]], "input_features": torch.arange(3.0).view(3, 1, 1)}
    samples, _ = take_apart(batch, {"audio": 7}, (), ())
    assert [s["input_features"].flatten().tolist() if "input_features" in s else [] for s in samples] == [
        [0, 1],
        [],
        [2],
    ]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("rows_first", [False, True])
def test_stacked_samples_keep_their_own_patches_and_mrope_positions(size, rows_first):
    samples = [
        {
            "input_ids": torch.tensor([n, 9, 1]),
            "position_ids": torch.tensor([[0, 1, 4 + n], [0, 2, 4 + n], [0, 3, 4 + n]]),
            "pixel_values": torch.full((4, 2), float(n)),
            "image_grid_thw": torch.tensor([1, 2, 2]),
        }
        for n in range(size)
    ]
    batch = default_collate(samples)
    if rows_first:
        batch["position_ids"] = batch["position_ids"].transpose(0, 1)
    [pack] = PackingDataLoader([batch], 100)
    expected = PackingCollator()(samples)
    assert pack.pop("pack_layout") == expected.pop("pack_layout")
    torch.testing.assert_close(pack, expected)
