"""With a warm index, a start touches few media files."""

import builtins
import os
from collections import Counter

import pytest

from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.index import build
from mm_datamodule.sources.containers import data_file
from tests.media_files import write_image
from tests.rows import chat, write_rows

ROWS = 120


@pytest.fixture
def touched(tmp_path, monkeypatch):
    """Counts the calls that open or stat each PNG file, and those that list the folder `data`."""
    counts = Counter()

    def spy(module, name):
        real = getattr(module, name)

        def counting(path=".", *arguments, **options):
            if str(path).endswith(".png") or (name in ("scandir", "listdir") and "/data" in str(path)):
                counts[str(path)] += 1
            return real(path, *arguments, **options)

        monkeypatch.setattr(module, name, counting)

    for name in ("stat", "lstat", "open", "scandir", "listdir"):
        spy(os, name)
    spy(builtins, "open")
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(build, "_UNREADABLE_ROWS_TRIED", 8)
    monkeypatch.setattr(build, "usable_cores", lambda: 1)
    return counts


@pytest.fixture
def module(tmp_path, tiny_model):
    """Gives a new DataModule for a folder of rows and images. The image of each odd row is missing."""
    write_rows(tmp_path / "data/rows.jsonl", [chat("what", "that", [f"{row}.png"]) for row in range(ROWS)])
    write_image(tmp_path / "image.png", 60, 60)
    put_back(tmp_path, range(0, ROWS, 2))
    settings = dict(max_length=64, num_workers=0, max_bad_fraction=0.9)
    return lambda: MultimodalDataModule(tiny_model("qwen2_vl"), mixture=str(tmp_path / "data/rows.jsonl"), **settings)


def put_back(folder, rows):
    for row in rows:
        os.link(folder / "image.png", folder / f"data/{row}.png")


def test_a_warm_start_lists_no_media_and_touches_a_bounded_number(tmp_path, module, touched):
    module().prepare_data()
    assert len(touched) >= ROWS
    touched.clear()
    (warm := module()).prepare_data()
    next(iter(warm.train_dataloader()))
    assert all(name.endswith(".png") for name in touched)
    assert len(touched) <= 20


def test_one_mended_file_among_those_tried_brings_back_all_and_a_thorough_build_finds_any(
    tmp_path, module, touched, monkeypatch
):
    monkeypatch.setattr(build, "_ROWS_COPIED_AT_ONCE", 50)
    [dataset] = imagined_run(module()).configured.selection("train").datasets

    def rebuilt(**options):
        build.build_index(dataset, tmp_path / "cache", **options)
        return build.load_index(dataset, tmp_path / "cache")

    missing = list(range(1, ROWS, 2))
    assert rebuilt().unreadable.tolist() == missing
    put_back(tmp_path, [119])
    assert rebuilt().unreadable.tolist() == missing
    assert rebuilt(thorough=True).unreadable.tolist() == missing[:-1]
    put_back(tmp_path, [1, 117])
    mended, fresh = rebuilt(), dataset.measure(range(ROWS))
    assert mended.unreadable.tolist() == missing[1:-2]
    assert (mended.digest, dict(mended.causes)) == (fresh.digest, dict(fresh.causes))
