"""Validation has nothing that training sees. Rows are told apart here by their line, image and text."""

import shutil

import pytest

from mm_datamodule import MultimodalDataModule, inspect_data
from mm_datamodule.errors import DataError
from tests.media_files import write_image
from tests.rows import WORDS, chat, ids_in, write_numbered, write_rows
from tests.run.support import Chatting, Planning, Training


def words(number):
    return " ".join(WORDS[int(digit)] for digit in str(number))


@pytest.fixture
def split_of(tiny_model):
    def rows_by_side(mixture, val_fraction=0.2, **settings):
        data = MultimodalDataModule(
            tiny_model("qwen2_vl"),
            mixture=mixture,
            max_length=4096,
            num_workers=0,
            val_fraction=val_fraction,
            **settings,
        )
        return [
            {(one.dataset, one.index) for n, _ in enumerate(loader()) for one in data.batch_info(n).samples}
            for loader in (data.train_dataloader, data.val_dataloader)
        ]

    return rows_by_side


def images(folder, count):
    for number in range(count):
        write_image(folder / f"v{number}" / "0.png", 28, 28, seed=number)
    return [f"v{number}/0.png" for number in range(count)]


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_an_images_questions_are_on_one_side_in_all_datasets_and_a_logo_ties_nothing(tmp_path, split_of, batching):
    *photos, logo = images(tmp_path, 31)
    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy", "cache"))
    a = write_rows(tmp_path / "a.jsonl", [chat(words(n), "cat", [logo, photos[n // 2]]) for n in range(60)])
    b = write_rows(tmp_path / "copy" / "b.jsonl", [chat("red", "dog", [photo]) for photo in photos])
    train, val = (
        {row // 2 if name == "a.jsonl" else row for name, row in side} for side in split_of([a, b], batching=batching)
    )
    assert not train & val and len(train | val) == 30 and 2 <= len(val) <= 12


def test_rows_with_several_images_tie_all_of_them_together(tmp_path, split_of):
    photos = images(tmp_path, 36)
    pairs = [(first + offset, first + offset + 1) for first in range(0, 36, 3) for offset in (0, 1)]
    path = write_rows(tmp_path / "a.jsonl", [chat("a", "cat", [photos[n] for n in pair]) for pair in pairs])
    train, val = ({n for _, row in side for n in pairs[row]} for side in split_of(path))
    assert train and val and not train & val


def test_text_rows_are_tied_by_their_question_or_by_group_by(tmp_path, split_of):
    rows = [chat(words(n // 2), words(n)) | {"patient": n // 10} for n in range(200)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    for options, size in (({"ignore": ["patient"]}, 2), ({"group_by": "patient"}, 10)):
        train, val = (
            {row // size for _, row in side} for side in split_of("a", registry={"a": {"path": path, **options}})
        )
        assert val and not train & val


def test_a_question_that_all_rows_ask_ties_nothing_and_one_image_in_all_is_refused_if_the_rows_are_few(
    tmp_path, split_of
):
    _, val = split_of(write_rows(tmp_path / "a.jsonl", [chat("the cat", words(n)) for n in range(200)]))
    assert 25 <= len(val) <= 55
    with pytest.raises(DataError, match="Set val_mixture"):
        split_of(write_rows(tmp_path / "b.jsonl", [chat(words(n), "cat", images(tmp_path, 1)) for n in range(4)]))


def test_equal_rows_are_on_one_side_whatever_else_ties_them(tmp_path, split_of):
    poems = [chat("the cat", words(n)) for n in range(60)]
    a = write_rows(tmp_path / "a.jsonl", poems)
    b = write_rows(tmp_path / "b.jsonl", [row | {"writer": n} for n, row in enumerate(poems)])
    registry = {"a": {"path": a}, "b": {"path": b, "group_by": "writer"}}
    train, val = ({row for _, row in side} for side in split_of("a+b", registry=registry))
    assert val and not train & val


def test_a_new_row_with_a_trained_image_and_a_held_out_one_takes_that_out_of_validation(tmp_path, tiny_model):
    photos = images(tmp_path, 30)
    rows = [chat("a", "cat", [photo]) for photo in photos]
    settings = dict(model_name_or_path=tiny_model("qwen2_vl"), max_length=64, num_workers=0, val_fraction=0.3)
    run = Chatting(settings, mixture=write_rows(tmp_path / "a.jsonl", rows))

    def validated(data):
        return [one.index for n, _ in enumerate(data.val_dataloader()) for one in data.batch_info(n).samples]

    [[(_, trained), *_]], state = run.steps(1), run.state
    tied, *others = validated(run.data)
    write_rows(tmp_path / "a.jsonl", [*rows, chat("the", "dog", [photos[trained], photos[tied]])])
    run = Chatting(run.settings, state, on_changed_data="continue")
    assert {tied, 30} <= {row for step in run.rest_of_epoch() for _, row in step}
    assert sorted(validated(run.data)) == sorted(others)


def held_out(run):
    return {row for batch in run.data.val_dataloader() for row in ids_in(batch)}


def test_rows_keep_their_side_as_the_data_grows_and_moves(tmp_path):
    def held_out_of(ids):
        path = write_numbered(tmp_path / "a.jsonl", ids)
        return held_out(Training(dict(mixture=path, max_length=4096, num_workers=0, val_fraction=0.1)))

    few, many = held_out_of(range(400)), held_out_of(range(999, -1, -1))
    assert few == {row for row in many if row < 400} and 70 <= len(many) <= 130


@pytest.mark.parametrize("policy", ["continue", "restart"])
def test_a_row_that_was_trained_never_enters_validation(tmp_path, policy):
    settings = dict(mixture=write_numbered(tmp_path / "a.jsonl", range(200)), max_length=32, num_workers=0)
    run = Training(settings, val_fraction=0.1)
    trained, first, state = {row for ids in run.steps(30) for row in ids}, held_out(run), run.state
    write_numbered(tmp_path / "a.jsonl", range(299, -1, -1))
    grown = Training(run.settings, state, on_changed_data=policy, val_fraction=0.5)
    later = {row for ids in grown.rest_of_epoch() for row in ids}
    assert first < held_out(grown) and not held_out(grown) & (trained | later)
    assert held_out(grown) | trained | later == set(range(300))


def test_a_restart_holds_out_only_untrained_rows_and_remembers_that_it_has_trained_some(tmp_path):
    settings = dict(mixture=write_numbered(tmp_path / "a.jsonl", range(200)), max_length=32, num_workers=0)
    run = Training(settings)
    trained = {row for ids in run.steps(20) for row in ids}
    validated = held_out(Training(settings, run.state, on_changed_data="restart", val_fraction=0.3))
    assert len(validated) > 30 and not validated & trained
    with pytest.raises(DataError, match="may have been trained"):
        held_out(Training(settings, run.state, on_changed_data="restart", seed=1).changed(val_fraction=0.3))


def test_a_training_row_that_validation_or_test_has_is_left_out_and_counted(tmp_path):
    files = {
        name: write_numbered(tmp_path / f"{name}.jsonl", ids)
        for name, ids in dict(a=[*range(50), 49], v=range(5), t=[7, 90]).items()
    }
    settings = dict(mixture=files["a"], val_mixture=files["v"], test_mixture=files["t"], max_length=32, num_workers=0)

    def trained(**changes):
        return {row for ids in Planning(settings, **changes).rest_of_epoch() for row in ids}

    assert trained() == set(range(50)) - {0, 1, 2, 3, 4, 7}
    assert trained(allow_overlap=True) == trained(val_mixture=files["a"], test_mixture=None) == set(range(50))
    [figures] = inspect_data(MultimodalDataModule(**settings)).datasets
    assert (figures.in_evaluation, figures.duplicates) == (6, 1)
    with pytest.raises(DataError, match="allow_overlap"):
        trained(mixture=files["v"] + "*2")


def test_inspect_counts_the_images_that_training_shares_with_validation(tmp_path, tiny_model):
    photos = images(tmp_path, 6)
    train = write_rows(tmp_path / "a.jsonl", [chat("a", "cat", [photo]) for photo in photos[:4]])
    val = write_rows(tmp_path / "v.jsonl", [chat("the", "dog", [photo]) for photo in photos[2:]])
    data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=train, val_mixture=val, max_length=128)
    assert any(
        "has 2 of the validation data's 4 media items" in note
        for note in inspect_data(data, estimate_sharing=False).notes
    )


def test_inspect_says_that_rows_have_images_in_common_without_a_second_index(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("mm_datamodule.inspection.sharing._MOST_ROWS_UNASKED", 5)
    path = write_rows(tmp_path / "a.jsonl", [chat("a", "cat", [photo]) for photo in images(tmp_path, 2) * 3])
    report = inspect_data(MultimodalDataModule(tiny_model("qwen2_vl"), mixture=path, max_length=128))
    assert report.epoch.sharing is None and "6 media items, of which 2 differ" in report.notes[0]
