import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

from mm_datamodule import MultimodalDataModule
from tests.media_files import write_image
from tests.rows import chat, write_rows


@pytest.fixture
def ids_of(tiny_model):
    def ids(entry, family="qwen2_vl", **settings):
        entry = entry if isinstance(entry, dict) else {"path": str(entry)}
        data = MultimodalDataModule(
            tiny_model(family), mixture="a", registry={"a": entry}, max_length=4096, num_workers=0, **settings
        )
        samples = [one for n, _ in enumerate(data.train_dataloader()) for one in data.batch_info(n).samples]
        return list(dict(sorted((one.index, one.id) for one in samples)).values())

    return ids


def test_an_id_is_the_same_in_any_container_place_dialect_and_model(tmp_path, ids_of):
    write_image(tmp_path / "a.png", seed=1)
    [first] = ids_of(write_rows(tmp_path / "a.jsonl", [chat("red", "cat", ["a.png"])]))
    embedded = {
        "image": [None, (tmp_path / "a.png").read_bytes()],
        "question": ["a", "red"],
        "answer": ["b", "cat"],
        "id": [7, 8],
    }
    pq.write_table(pa.table(embedded), tmp_path / "b.parquet")
    assert ids_of(tmp_path / "b.parquet", "llava", train_on="each_answer")[1] == first
    assert ids_of(tmp_path / "a.jsonl", batching="stream") == [first]


def test_ids_are_pinned_since_checkpoints_and_exclude_files_hold_them(tmp_path, ids_of):
    (tmp_path / "a.ppm").write_bytes(b"P6 2 2 255\n" + bytes(range(12)))
    rows = [chat("red", "cat"), chat("red", "cat", ["a.ppm"]), {"text": "the cat"}, {"input_ids": [5, 6, 7]}]
    assert ids_of(write_rows(tmp_path / "a.jsonl", rows)) == [
        "031dc8232eacfff1",
        "007791e62946d5ae",
        "5c2cac97a3760ad8",
        "738c31367a865444",
    ]


def test_other_content_under_one_name_is_another_row_even_behind_a_blank_margin(tmp_path, ids_of):
    for number in range(3):
        page = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(page).point((100, 100 + number % 2), "black")
        (tmp_path / f"v{number}").mkdir()
        page.save(tmp_path / f"v{number}" / "0.bmp")
    first, second, third = ids_of(
        write_rows(tmp_path / "a.jsonl", [chat("a", "cat", [f"v{n}/0.bmp"]) for n in range(3)])
    )
    assert first == third != second


class Pictures:
    def __init__(self, augments):
        self._augments, self._reads = augments, 0

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self._reads += self._augments
        return {"image": Image.new("RGB", (28, 28), (row, self._reads % 256, 0)), "question": "a", "answer": "cat"}


@pytest.mark.parametrize("augments", [False, True])
def test_a_datasets_decoded_images_tell_its_rows_apart_even_if_it_draws_them_at_random(ids_of, augments):
    dataset = Pictures(augments)
    ids = ids_of({"dataset": dataset})
    assert len(set(ids)) == 4 and ids == ids_of({"dataset": dataset})


def test_kept_columns_reach_the_samples_info(tmp_path, tiny_model):
    (tmp_path / "a.jsonl").write_text(json.dumps(chat("a", "cat") | {"topic": "pets"}))
    registry = {"a": {"path": str(tmp_path / "a.jsonl"), "keep": ["topic"]}}
    data = MultimodalDataModule(tiny_model("llama"), mixture="a", registry=registry, max_length=64, num_workers=0)
    next(iter(data.train_dataloader()))
    assert data.batch_info(0).samples[0].columns == {"topic": "pets"}
