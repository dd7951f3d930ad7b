"""`transform` and `augment` through the loader. `paint` fills an image with a colour that it draws."""

import itertools
import multiprocessing
import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import ColorJitter

from mm_datamodule import MultimodalDataModule, use_packed_attention
from mm_datamodule.errors import ConfigError, DataError
from tests import tiny
from tests.media_files import write_image, write_video
from tests.row_functions import ask, paint
from tests.rows import chat, write_questions, write_rows


@pytest.fixture
def data_of(tiny_model, tmp_path):
    write_image(tmp_path / "a.png", 40, 30)
    rows = [{"number": number, "word": "dog", "image": "a.png"} for number in range(20)]
    path = write_rows(tmp_path / "rows.jsonl", rows)

    def build(options=None, family="llava", **settings):
        entry = {"path": path, "transform": ask, "augment": paint} | (options or {})
        usual = {"registry": {"rows": entry}, "mixture": "rows", "max_length": 128, "num_workers": 0}
        return MultimodalDataModule(tiny_model(family), **usual | settings)

    return build


def seen(data, loader):
    """Return each row's length and the sum of its pixels."""
    found = {}
    for number, batch in enumerate(loader):
        for sample, pixels in zip(data.batch_info(number).samples, batch.get("pixel_values", ()), strict=False):
            found[sample.index] = sample.tokens, float(pixels.double().sum())
    return found


def test_images_differ_by_row_epoch_and_seed_but_not_by_ranks_workers_or_batching(data_of):
    data = data_of()
    loader = data.train_dataloader()
    first, second = seen(data, loader), seen(data, loader)
    assert sorted(first) == [number for number in range(20) if number % 5 != 4]
    assert len({pixels for epoch in (first, second) for _, pixels in epoch.values()}) == 32
    assert all(first[row][0] == second[row][0] for row in first)
    for settings in ({"batching": "bucket", "micro_batch_size": 2}, {"batching": "stream"}):
        other = data_of(**settings, num_workers=2)
        loader = other.train_dataloader()
        assert [seen(other, loader), seen(other, loader)] == [first, second]
    ranks = [data_of(data_parallel=(rank, 2)) for rank in range(2)]
    assert seen(ranks[0], ranks[0].train_dataloader()) | seen(ranks[1], ranks[1].train_dataloader()) == first
    reseeded = data_of(seed=1)
    assert not set(seen(reseeded, reseeded.train_dataloader()).values()) & set(first.values())


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_resume_sees_the_same_images_even_from_torchvisions_global_draws(data_of, batching):
    def build():
        return data_of({"augment": lambda image, rng: ColorJitter(0.5, 0.5)(image)}, batching=batching)

    loader, state = build().train_dataloader(), torch.get_rng_state()
    first = [batch["pixel_values"] for batch in loader]
    assert torch.equal(torch.get_rng_state(), state)
    batches = iter(loader)
    next(batches), next(batches)
    saved = loader.state_dict()
    rest = [batch["pixel_values"] for batch in batches]
    torch.manual_seed(123)
    resumed = build().train_dataloader()
    resumed.load_state_dict(saved)
    assert rest and torch.equal(torch.cat([batch["pixel_values"] for batch in resumed]), torch.cat(rest))
    assert len(torch.cat(first + rest).flatten(1).unique(dim=0)) == len(torch.cat(first + rest))


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_validation_is_transformed_but_not_augmented(data_of, batching):
    augmented, plain = (data_of(one, val_fraction=0.3, batching=batching) for one in ({}, {"augment": None}))
    assert seen(augmented, augmented.val_dataloader()) == seen(plain, plain.val_dataloader()) != {}


@pytest.mark.slow
def test_dotted_paths_from_yaml_reach_spawned_workers(data_of, tmp_path):
    (registry := tmp_path / "datasets.yaml").write_text(
        "rows:\n  path: rows.jsonl\n  transform: tests.row_functions.ask\n  augment: tests.row_functions.paint\n"
    )
    usual, spawned = data_of(), data_of(registry=registry, num_workers=1)
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert seen(spawned, spawned.train_dataloader()) == seen(usual, usual.train_dataloader())
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_all_frames_of_a_video_get_the_same_draws(data_of, tmp_path):
    write_video(tmp_path / "a.mp4")
    rows = write_rows(tmp_path / "clips.jsonl", [chat("<video>What?", "That.") | {"videos": ["a.mp4"]}] * 2)
    options = {"path": rows, "transform": None}
    [batch] = data_of(options, "llava_onevision", video={"max_frames": 3}, max_length=512).train_dataloader()
    one, other = batch["pixel_values_videos"]
    assert len(one) == 3 and (one == one[:1, :, :1, :1]).all()
    assert not torch.equal(one, other)


def test_a_shared_image_is_augmented_once_and_never_shared_with_another_datasets(tiny_model, tmp_path):
    rows = write_questions(tmp_path / "rows.jsonl", images=2, questions=3)
    (flipped := tmp_path / "flipped").mkdir()
    for image in tmp_path.glob("*.png"):
        ImageOps.mirror(Image.open(image)).save(flipped / image.name)

    def loader(other, **settings):
        registry = {"plain": {"path": rows}, "other": {"path": rows} | other}
        settings |= {"registry": registry, "mixture": "plain+other", "max_length": 2048, "num_workers": 0}
        return MultimodalDataModule(tiny_model("llava"), **settings).train_dataloader()

    model = tiny.build("llava")[0]
    use_packed_attention(model)
    [tree] = loader({"augment": lambda image, rng: ImageOps.mirror(image)}, share_prefixes=True)
    [pack] = loader({"media_dir": str(flipped)})
    assert (len(tree["pixel_values"]), len(pack["pixel_values"])) == (4, 12)
    torch.testing.assert_close(model(**tree).loss, model(**pack).loss)
    painted = loader({"augment": paint}, share_prefixes=True)
    [first], [second] = painted, painted
    assert len(first["pixel_values"]) == 4
    assert len(torch.cat([first["pixel_values"], second["pixel_values"]]).unique(dim=0)) == 6


def halve(image, rng):
    return image.reduce(2)


def to_array(image, rng):
    return np.asarray(image)


def noisy(image, rng):
    return Image.frombytes("RGB", image.size, os.urandom(3 * image.width * image.height))


@pytest.mark.parametrize(
    ("augment", "message"),
    [(halve, "turned an image of 40×30 into one of 20×15"), (to_array, "must return a PIL"), (noisy, "is not repeat")],
)
def test_a_faulty_augment_stops_the_run_and_is_named_with_the_row(data_of, augment, message):
    with pytest.raises(ConfigError, match=rf"rows.jsonl, row \d+: The augment .*{augment.__name__} {message}"):
        list(data_of({"augment": augment}, max_bad_fraction=1).train_dataloader())


def test_a_transform_that_changes_after_indexing_stops_the_run_and_is_named(data_of, monkeypatch):
    def moody(row, rng):
        return {"question": "?", "answer": os.getenv("ANSWER", "dog")}

    loader = data_of({"transform": moody}, max_bad_fraction=1).train_dataloader()
    monkeypatch.setenv("ANSWER", "a big red dog")
    with pytest.raises(DataError, match="moody is not repeatable"):
        list(loader)


def test_a_stream_does_not_resume_under_another_transform(data_of):
    loader = data_of(batching="stream").train_dataloader()
    list(itertools.islice(loader, 2))
    changed = data_of({"transform": lambda row, rng: {"text": "a"}}, batching="stream").train_dataloader()
    with pytest.raises(DataError, match="Dataset 'rows' has other rows"):
        changed.load_state_dict(loader.state_dict())
