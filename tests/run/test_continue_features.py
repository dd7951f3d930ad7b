"""on_changed_data="continue" together with the other settings, and on chats with media."""

import copy
import shutil
from collections import Counter

import pytest

from mm_datamodule.errors import DataError
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError
from tests.media_files import write_image, write_video
from tests.rows import chat, numbered_rows, pair_rows, write_chats, write_questions, write_rows
from tests.run.support import DATASETS, Chatting, Planning, Training, times

pytestmark = pytest.mark.usefixtures("scale")


def seen(steps):
    return Counter(sample for step in steps for sample in step)


def each(count, *names, times=1):
    return Counter({(name, row): times for name in names for row in range(count)})


@pytest.fixture
def chats(tiny_model):
    return dict(model_name_or_path=tiny_model("qwen2_vl"), max_length=128, num_workers=0, batching="pad")


@pytest.mark.parametrize(
    "mixture",
    ["b+b#50", {"b": 1, "b+d": 1}, "more"],
    ids=["subset_beside", "two_weights", "num_samples"],
)
def test_a_dataset_in_several_parts_gets_the_counts_of_an_uninterrupted_epoch(tmp_path, settings, mixture):
    if mixture == "more":
        (info := tmp_path / "dataset_info.json").write_text('{"b": {"file_name": "b.jsonl", "num_samples": 170}}')
        settings["registry"] = info
    settings |= {"mixture": "b" if mixture == "more" else mixture, "val_fraction": 0.1}
    whole, run = Planning(settings).rest_of_epoch(), Planning(settings)
    steps = run.steps(4)
    steps += (run := run.changed(max_length=48)).steps(1)
    steps += run.changed(seed=1).rest_of_epoch()
    assert sorted(times(steps, "b")) == sorted(times(whole, "b")) or isinstance(mixture, dict)
    assert sum(times(steps, "b")) == pytest.approx(sum(times(whole, "b")), abs=2)


def test_a_subset_hands_its_history_to_the_whole_dataset(settings):
    run = Planning(settings, mixture="b")
    steps = run.steps(6)
    steps += (run := run.changed(mixture="b#50")).steps(1)
    run = run.changed(mixture="b+b#50")
    had = {row for ids in steps for row in ids}
    subset = {row for ids in Planning(settings, mixture="b#50").rest_of_epoch() for row in ids}
    assert {row for ids in run.rest_of_epoch() for row in ids} & had <= subset


@pytest.mark.parametrize("sharing", [(True, True, True), (False, True, False)])
def test_prefixes_are_shared_before_or_after_a_change(tmp_path, chats, sharing):
    files = [write_questions(tmp_path / f"{n}.jsonl", images=3, questions=4, prompt_words=8, seed=n) for n in (0, 1)]
    run = Chatting(chats, mixture=files[0], batching="pack", share_prefixes=sharing[0])
    steps = run.steps(1)
    steps += (run := run.changed(mixture=files, share_prefixes=sharing[1])).steps(2)
    run = run.changed(max_length=140, share_prefixes=sharing[2])
    resumed, rest = run.changed(), run.rest_of_epoch()
    assert (seen(steps + rest), resumed.rest_of_epoch()) == (each(12, "0.jsonl", "1.jsonl"), rest)


def test_pairs_stay_whole_from_packs_to_padding(tmp_path, chats):
    files = [write_rows(tmp_path / f"{n}.jsonl", pair_rows(tmp_path, 6, seed=n)) for n in (0, 1)]
    run = Chatting(chats, mixture=files[0], objective="preference", batching="pack")
    steps = run.steps(1)
    run.close()
    steps += (run := run.changed(mixture=files, batching="bucket")).rest_of_epoch()
    run.close()
    assert seen(steps) == each(6, "0.jsonl", "1.jsonl", times=2)
    assert "'1.jsonl': 0 of its 6 pairs are done in this pass" in run.said[0]


def test_each_answer_comes_once_and_a_row_that_came_whole_does_not_come_again(tmp_path, tiny_model):
    rows = [{"messages": chat("the " * n, "a")["messages"] + chat("red", "cat")["messages"]} for n in range(1, 7)]
    settings = dict(model_name_or_path=tiny_model("llama"), max_length=99, batching="pad", num_workers=0)
    run = Chatting(settings, mixture=write_rows(tmp_path / "a.jsonl", rows), train_on="each_answer")
    assert seen(run.steps(5) + run.changed(seed=1).rest_of_epoch()) == each(6, "a.jsonl", times=2)
    before = (run := Chatting(run.settings, train_on="assistant")).steps(2)
    assert seen(before * 2 + run.changed(train_on="each_answer").rest_of_epoch()) == each(6, "a.jsonl", times=2)


def test_new_media_budgets_repeat_no_row_even_if_the_cache_is_gone(tmp_path, chats):
    write_video(tmp_path / "v.mp4", 40)
    write_image(tmp_path / "i.png", 200, 200)
    rows = [chat("a " * n, "cat", ["i.png"]) for n in range(3)]
    rows += [chat("<video>" + "a " * n, "cat") | {"videos": ["v.mp4"]} for n in range(3)]
    run = Chatting(chats, mixture=write_rows(tmp_path / "a.jsonl", rows), image={"max_pixels": 6400})
    steps = run.steps(2)
    steps += (run := run.changed(max_length=60, image={"max_pixels": 3200})).steps(1)
    shutil.rmtree(tmp_path / "cache")
    resumed = run.changed()
    assert (seen(steps + resumed.rest_of_epoch()), resumed.said) == (each(6, "a.jsonl"), [])


def test_a_new_tokenizer_loses_no_progress(tmp_path, tiny_model):
    settings = dict(model_name_or_path=tiny_model("llama"), max_length=99, batching="pad", num_workers=0)
    run = Chatting(settings, mixture=write_chats(tmp_path / "a.jsonl", 8))
    before, tokenizer = run.steps(3), copy.deepcopy(run.data.processor)
    tokenizer.add_tokens(["the a", "red", " cat", "dog sits"])
    assert seen(before + run.changed(processor=tokenizer).rest_of_epoch()) == each(8, "a.jsonl")


def test_images_that_go_missing_or_are_mended_lose_no_progress(tmp_path, chats):
    path = write_chats(tmp_path / "a.jsonl", 8, image_every=1)
    hidden = (tmp_path / "0-4-0.png").rename(tmp_path / "hidden")
    run = Chatting(chats, mixture=path, max_bad_fraction=0.5)
    steps, state = run.steps(3), run.state
    hidden.rename(tmp_path / "0-4-0.png")
    mended = Chatting(run.settings, state)  # this is no edit, and needs no "continue"
    assert seen(steps + mended.rest_of_epoch()) == each(8, "a.jsonl")

    [(_, trained)] = steps[0]
    hidden = (tmp_path / f"0-{trained}-0.png").rename(tmp_path / "hidden")
    shutil.rmtree(tmp_path / "cache")
    steps += (run := Chatting(run.settings, state, on_changed_data="continue")).steps(1)
    state = run.state
    hidden.rename(tmp_path / f"0-{trained}-0.png")
    assert seen(steps + Chatting(run.settings, state).rest_of_epoch()) == each(8, "a.jsonl")


def test_the_same_text_on_other_images_is_another_dataset(tmp_path, chats):
    def dataset(folder, prefix=""):
        for number in range(4):
            write_image(tmp_path / folder / f"{prefix}{number}.png", seed=10 * len(folder) + number)
        return write_rows(tmp_path / folder / "t.jsonl", [chat("a", "cat", [f"{prefix}{n}.png"]) for n in range(4)])

    sharp, blurred = dataset("sharp"), dataset("blurred")
    before = (run := Chatting(chats, mixture=sharp)).steps(2)
    after = seen(run.changed(mixture=[blurred, sharp]).rest_of_epoch())
    assert after + Counter(("sharp/t.jsonl", row) for _, row in seen(before)) == each(
        4, "blurred/t.jsonl", "sharp/t.jsonl"
    )
    replaced = run.changed(mixture="blurred", registry={"blurred": {"path": blurred}})
    assert seen(replaced.rest_of_epoch()) == each(4, "blurred")
    dataset("sharp", prefix="other")
    assert Chatting(run.settings, run.state).said == []  # the same images, under other names


def test_a_dataset_that_is_renamed_after_a_change_resumes_exactly_and_an_edited_one_is_refused(settings):
    rows = numbered_rows(DATASETS["c"])
    run = Training(settings, registry={"c": {"dataset": rows}}, mixture={"c": 1}, samples_per_epoch=20)
    steps = run.steps(2) + (run := run.changed(seed=1)).rest_of_epoch()
    state, options = run.state, {"on_changed_data": "raise"}
    renamed = Training(run.settings, state, registry={"z": {"dataset": rows}}, mixture={"z": 1}, **options)
    assert renamed.rest_of_epoch() == (following := run.rest_of_epoch())
    assert max(times(steps + following, "c")) == 1
    rows[3]["input_ids"][1] = rows[3]["input_ids"][1] % 99 + 1
    with pytest.raises(DataError, match="Dataset 'c' has other rows"):
        Training(run.settings, state, **options)


def test_a_change_needs_no_writable_cache(settings, monkeypatch):
    def refuse(*_):
        raise UnwritableCacheError("The cache is read-only.")

    steps = (run := Planning(settings, mixture="c+d")).steps(3)
    monkeypatch.setattr(CacheFile, "write", refuse)
    assert set(times(steps + run.changed(max_length=40).rest_of_epoch(), "c")) == {1}
