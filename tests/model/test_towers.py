import pytest
import torch

from mm_datamodule import use_packed_attention
from mm_datamodule.model import towers
from tests import tiny
from tests.batching.samples import assert_close
from tests.model.trees import as_on_cuda, batch_of, record_varlen_calls


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen2_5_omni"])
def test_a_tower_makes_one_call_a_layer(family, monkeypatch):
    calls, model = record_varlen_calls(monkeypatch, stand_in=True), tiny.build(family)[0]
    use_packed_attention(model)
    with torch.no_grad():
        model(**batch_of(family)[0])
    assert calls.count((-1, -1)) == 2 * 2 + (family == "qwen2_5_omni")  # two layers for images and for videos


def test_without_that_kernel_all_windows_share_a_call_and_large_images_are_not_padded(monkeypatch):
    stock, model = (tiny.build("qwen2_5_vl")[0] for _ in range(2))
    use_packed_attention(model)
    shapes, sdpa = [], towers.scaled_dot_product_attention

    def recorded(query, *arguments, **options):
        shapes.append((query.shape[0], query.shape[2]))
        return sdpa(query, *arguments, **options)

    monkeypatch.setattr(towers, "scaled_dot_product_attention", recorded)
    grid = torch.tensor([[1, 18, 10], [2, 8, 12], [1, 2, 2], [1, 10, 18]])
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(0))
    actual, expected = (own.model.visual(pixels, grid_thw=grid).pooler_output for own in (model, stock))
    assert_close(actual, expected)
    assert shapes == [(17, 64), (2, 180), (2, 96), (1, 4)]  # the first layer has windows, the second whole frames


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"])
def test_a_tower_reads_nothing_back_from_its_device(family, monkeypatch):
    as_on_cuda(monkeypatch)
    model, batch = tiny.build(family)[0].to("meta"), batch_of(family)[0]  # a meta tensor has no values to read
    use_packed_attention(model)
    features = model.model.get_image_features(batch["pixel_values"].to("meta"), batch["image_grid_thw"]).pooler_output
    assert sum(map(len, features)) == (batch["input_ids"] == model.config.image_token_id).sum()


def test_the_tower_of_qwen3_vl_moe_is_prepared_too():
    tower = tiny.qwen.QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    parts = tiny.qwen.qwen_vl("Qwen3VLMoe", "Qwen3VL", tower, head_dim=16, **tiny.qwen.EXPERTS)
    stock, model, batch = tiny.from_parts(*parts)[0], tiny.from_parts(*parts)[0], batch_of("qwen3_vl", tree=False)[0]
    use_packed_attention(model)
    assert model.config.vision_config._attn_implementation == towers.WINDOWED
    assert_close(model(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize(("family", "field"), [("qwen2_vl", "image_grid_thw"), ("llava_onevision", "image_sizes")])
@pytest.mark.parametrize("tree", [False, True])
def test_the_sizes_of_media_are_taken_from_the_host(family, field, tree):
    model, batch = tiny.build(family)[0], batch_of(family, tree=tree)[0]
    use_packed_attention(model)
    with torch.no_grad():
        assert model(**batch | {field: batch[field].to("meta")}).loss == model(**batch).loss
