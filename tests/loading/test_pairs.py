"""Preference pairs in batches, against each side on its own as a supervised row."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from mm_datamodule import (
    inspect_data,
    sample_log_probs,
    show_sample,
    show_step,
    use_packed_attention,
    verify_packing,
)
from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.media.items import MediaEncoder
from mm_datamodule.errors import ConfigError, DataError
from tests import tiny
from tests.media_files import write_audio, write_image, write_video
from tests.rows import chat, pair, pair_rows, write_rows


@pytest.fixture
def data_of(lenient_data):
    return partial(lenient_data, objective="preference")


def epoch_of(data, loader=None):
    return [(batch, data.batch_info(number)) for number, batch in enumerate(loader or data.train_dataloader())]


def pairs_in(info):
    assert [sample.preferred for sample in info.samples] == [True, False] * (len(info.samples) // 2)
    rows = [(sample.dataset, sample.index) for sample in info.samples]
    assert rows[::2] == rows[1::2]
    return rows[::2]


def labelled(shown):
    return "".join(stretch.text for stretch in shown.stretches if stretch.labelled)


def causes(data):
    return [cause.cause for cause in inspect_data(data).datasets[0].causes]


@torch.no_grad()
def log_probs(data, family):
    model = tiny.build(family)[0].eval()
    use_packed_attention(model)
    return {
        (sample.index, sample.preferred): float(value)
        for batch, info in epoch_of(data)
        for sample, value in zip(info.samples, sample_log_probs(model, batch, info), strict=True)
    }


@torch.no_grad()
def log_probs_alone(data_of, rows, family, **settings):
    """Use the stock model's own loss on one supervised row at a time."""
    sides = []
    for row in rows:
        media = {name: row[name] for name in ("images", "videos", "audios") if name in row}
        sides.append({"messages": row["prompt"] + row["chosen"]} | media)
        media |= {"images": row["rejected_images"]} if "rejected_images" in row else {}
        sides.append({"messages": row["prompt"] + row["rejected"]} | media)
    data = data_of(sides, family, objective="sft", train_on="last_answer", batching="pad", **settings)
    model, found = tiny.build(family)[0].eval(), {}
    for batch, info in epoch_of(data):
        del batch["num_items_in_batch"]
        row, side = divmod(info.samples[0].index, 2)
        found[row, side == 0] = -float(model(**batch).loss) * info.label_tokens
    return found


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_vl", {}),
        ("qwen2_vl", {"share_prefixes": True, "pad_to_multiple_of": 8}),
        ("qwen2_vl", {"batching": "bucket"}),
        ("qwen2_vl", {"batching": "pad", "micro_batch_size": 3}),
        ("llava", {}),
        ("gemma3", {"share_prefixes": True}),
        ("qwen2_5_omni", {}),
    ],
)
def test_each_side_has_the_log_probability_that_it_has_alone(tmp_path, data_of, family, settings):
    rows = pair_rows(tmp_path, 9)
    rows.append(pair("a cat", "red", "red", ["0.png"]) | {"rejected_images": ["1.png"]})
    rows.append(rows[0] | {"prompt": chat("a dog", "sits")["messages"] + rows[0]["prompt"]})
    for kind, write, name in (("video", write_video, "a.mp4"), ("audio", lambda at: write_audio(at, 0.3), "a.wav")):
        if kind in tiny.KINDS[family]:
            write(tmp_path / name)
            rows.append(pair(f"<{kind}>the tree", "big", "small house") | {f"{kind}s": [name]})
    usual = {"max_length": 512, "video": {"max_frames": 2}}
    found = log_probs(data_of(rows, family, **usual, **settings), family)
    assert len(found) == 2 * len(rows)
    assert found == pytest.approx(log_probs_alone(data_of, rows, family, **usual), rel=1e-4)


@pytest.mark.parametrize(("share_prefixes", "images"), [(False, 6), (True, 2)])
def test_a_pair_computes_its_image_once_and_with_share_prefixes_so_do_all_pairs_on_it(
    tmp_path, data_of, share_prefixes, images
):
    data = data_of(pair_rows(tmp_path, 9), max_length=2048, share_prefixes=share_prefixes)
    loader = data.train_dataloader()
    with mock.patch.object(MediaEncoder, "load", autospec=True, side_effect=MediaEncoder.load) as load:
        [(batch, info)] = epoch_of(data, loader)
    assert len(batch["image_grid_thw"]) == images and load.call_count == 2
    assert all(side.shared_tokens == side.tokens - side.label_tokens - 2 for side in info.samples[1::2])
    assert batch["input_ids"].numel() == info.tokens - info.shared_tokens
    model = tiny.build("qwen2_vl")[0]
    with pytest.raises(ConfigError, match='batching="bucket"'):
        model(**batch)
    use_packed_attention(model)
    assert verify_packing(data, model).passed


def test_a_model_that_cannot_take_trees_gets_padded_pairs_with_the_same_result(tmp_path, data_of):
    rows = pair_rows(tmp_path, 6)
    as_trees = log_probs(data_of(rows, max_length=128), "qwen2_vl")
    with mock.patch.object(Family, "packing_obstacle", return_value="it is recurrent"):
        data = data_of(rows, max_length=128)
        assert all(batch["attention_mask"].shape[0] == len(info.samples) for batch, info in epoch_of(data))
        assert log_probs(data, "qwen2_vl") == pytest.approx(as_trees, rel=1e-4) and len(as_trees) == 12
        assert "so they are padded" in " ".join(inspect_data(data).notes)


@pytest.mark.parametrize("settings", [{}, {"share_prefixes": True}, {"batching": "bucket"}])
def test_a_mixture_counts_pairs_and_every_rank_gets_whole_ones_and_the_steps_divisor(tmp_path, data_of, settings):
    paths = {
        name: write_rows(tmp_path / f"{name}.jsonl", pair_rows(tmp_path, 12, seed=len(name))) for name in ("a", "bb")
    }
    registry = {"datasets": {name: {"path": path} for name, path in paths.items()}}
    settings = settings | {"registry": registry, "global_batch_size": 4, "max_length": 160}

    def steps(ranks):
        each, found = 4 // ranks, {}
        for rank in range(ranks):
            data = data_of("a*2+bb", data_parallel=(rank, ranks), **settings)
            batches = epoch_of(data, loader := data.train_dataloader())
            assert len(batches) == len(loader)
            for number, (_, info) in enumerate(batches):
                found.setdefault(number // each, []).append(info)
        for infos in found.values():
            chosen = [sample for info in infos for sample in info.samples if sample.preferred]
            assert {info.divisor for info in infos} == {len(chosen) / 4}
            assert {info.chosen_divisor for info in infos} == {sum(sample.label_tokens for sample in chosen) / 4}
        return [sorted(row for info in infos for row in pairs_in(info)) for infos in found.values()]

    alone = steps(1)
    assert Counter(row for step in alone for row in step) == {(n, row): 3 - len(n) for n in paths for row in range(12)}
    assert steps(2) == alone
    if not settings.get("share_prefixes"):
        weighted = data_of({"a": 3, "bb": 1}, samples_per_epoch=8, **settings)
        assert Counter(name for _, info in epoch_of(weighted) for name, _ in pairs_in(info)) == {"a": 6, "bb": 2}


def test_a_micro_batch_of_fillers_is_still_preference_data(data_of):
    infos = [info for _, info in epoch_of(data_of([pair("a", "cat", "dog")], global_batch_size=2))]
    assert sorted(len(info.samples) for info in infos) == [0, 2]
    assert all(info.has_pairs and info.divisor == 0.5 for info in infos)


@pytest.mark.parametrize("column", ["images", "rejected_images"])
def test_a_pair_goes_whole_if_one_side_fails_to_load(tmp_path, data_of, column):
    rows = pair_rows(tmp_path, 6)
    write_image(broken := tmp_path / "broken.png", 60, 50, seed=9)
    rows[1] |= {"rejected_images": rows[1]["images"]} | {column: ["broken.png"]}
    whole = log_probs(data_of(rows, share_prefixes=True, max_length=1024), "qwen2_vl")
    broken.write_bytes(broken.read_bytes()[:200])
    data = data_of(rows, share_prefixes=True, max_length=1024)
    assert [row.row for _, info in epoch_of(data) for row in info.skipped] == [2]
    others = {key: value for key, value in whole.items() if key[0] != 1}
    assert log_probs(data, "qwen2_vl") == pytest.approx(others, rel=1e-4)


def test_sides_that_are_the_same_before_or_after_a_cut_make_a_bad_row(tmp_path, data_of):
    write_image(tmp_path / "a.png"), write_image(tmp_path / "copy.png")
    long = "the cat " * 60
    rows = [
        pair("a", "cat", "cat"),
        pair("a", long + "sits", long + "runs"),
        pair("a", "cat", "cat", ["a.png"]) | {"rejected_images": ["copy.png"]},
        pair("a", "red " + long, "blue " + long),
    ]
    data = data_of(rows, max_length=100, micro_batch_size=2, overlong="truncate")
    [(_, info)] = epoch_of(data)
    assert [(sample.index, sample.tokens) for sample in info.samples] == [(3, 100), (3, 100)]
    assert [cause.partition(",")[0] for cause in causes(data)] == [
        "its chosen and rejected sides are the same",
        "its chosen and rejected sides are the same after the cut to max_length=100",
    ]
    assert "This pair is left out" in str(show_sample(data, 2))


def test_a_pair_too_long_for_a_micro_batch_follows_overlong(data_of):
    rows = [pair("a", "red " * 70, "blue " * 70), pair("a", "cat", "dog")]
    longest = max(sample.tokens for _, info in epoch_of(data_of(rows, max_length=2048)) for sample in info.samples)

    def used(**settings):
        data = data_of(rows, max_length=longest, **settings)
        return sorted(row for _, info in epoch_of(data) for _, row in pairs_in(info))

    assert used() == used(overlong="drop", max_bad_fraction=0) == [1]
    assert used(micro_batch_size=2) == used(batching="pad") == [0, 1]
    for strict in ({"overlong": "raise"}, {"max_bad_fraction": 0.01}):
        with pytest.raises(DataError, match=r"row 1: its prompt and its 2 answers.*Raise micro_batch_size"):
            used(**strict)


def test_data_and_settings_that_do_not_suit_the_objective_are_refused_by_name(data_of):
    pairs, plain = [pair("a", "cat", "dog")], [chat("a", "cat")]
    for rows, objective, remedy in ((pairs, "sft", "preference"), (plain, "preference", "sft")):
        with pytest.raises(DataError, match=f'set objective="{remedy}"'):
            data_of(rows, objective=objective, max_bad_fraction=0.01).train_dataloader()
    for name, value in (("batching", "stream"), ("loss_mean", "sample"), ("train_on", "all"), ("objective", "dpo")):
        with pytest.raises(ConfigError, match=f"{name}.*{value}"):
            data_of(pairs, **{name: value}).train_dataloader()


def test_the_stock_loss_stops_a_plain_loop_at_its_first_step(data_of):
    model = tiny.build("qwen2_vl")[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.raises(ConfigError, match="rejected"):
        for batch in data_of([pair("a", "cat", "dog")], batching="pad").train_dataloader():
            model(**batch).loss.backward()
            optimizer.step()


def test_a_resume_under_another_objective_is_noticed(tmp_path, data_of):
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", "cat") | {"rejected_response": "dog"}])
    registry = {"datasets": {"rows": {"path": path, "ignore": ["rejected_response"]}}}
    state = data_of("rows", registry=registry, objective="sft").train_dataloader().state_dict()
    with pytest.raises(DataError, match="objective was 'sft' and is 'preference'"):
        data_of(path).train_dataloader().load_state_dict(state)


def test_prediction_takes_the_prompts_of_pairs_and_of_plain_rows(tmp_path, data_of):
    path = write_rows(tmp_path / "rows.jsonl", [pair("a cat", "red", "blue"), chat("a cat", "big")])
    first, second = data_of(path, predict_mixture=path, batching="pad").predict_dataloader()
    assert first["input_ids"].equal(second["input_ids"]) and "labels" not in first


def test_whole_texts_are_labelled_from_where_they_part(data_of):
    rows = [{"chosen": "the cat is red", "rejected": "the cat is blue"}, {"chosen": "a cat", "rejected": "a cat sits"}]
    data = data_of(rows)
    end = data.processor.tokenizer.eos_token
    shown = [show_sample(data, row) for row in (1, 2)]
    assert [labelled(side) for row in shown for side in (row, *row.later)] == [
        text + end for text in (" red", " blue", "", " sits")
    ]
    assert len(epoch_of(data)[0][1].samples) == 4


def test_show_puts_the_answers_side_by_side_and_inspect_counts_pairs(tmp_path, data_of):
    data = data_of([pair("under the tree", "red", "blue"), *pair_rows(tmp_path, 5, seed=1)])
    text = str(show_sample(data))
    assert text.count("under the tree") == 1
    assert any("⟦red" in line and "⟦blue" in line for line in text.splitlines())
    assert [row.preferred for row in show_step(data, 0).rows[:2]] == [True, False]
    assert ", rejected" in str(show_step(data, 0, pack=0))
    report = inspect_data(data)
    assert (report.datasets[0].samples, report.datasets[0].repeats, report.epoch.pairs) == (6, 1, 6)
    infos = [info for _, info in epoch_of(data)]
    shared = sum(info.shared_tokens for info in infos) / sum(info.tokens for info in infos)
    assert report.epoch.sharing.shared_tokens_fraction == pytest.approx(shared)
    assert "pairs" in report.as_html()
