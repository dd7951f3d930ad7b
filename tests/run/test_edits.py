"""Data that is edited in mid-run. Each row is known here by a number in its tokens, and never by its id."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from mm_datamodule.errors import ConfigError, DataError
from tests.rows import FIRST_ID, numbered_rows, write_numbered, write_rows
from tests.run.support import DATASETS, Planning, Training, times

EDITS = {
    "appended": lambda ids: [*ids, *range(900, 930)],
    "cleaned": lambda ids: ids[1::2],
    "sorted": lambda ids: ids[::-1],
    "all_at_once": lambda ids: [*range(900, 930), *ids[:20:-1]],
}


@pytest.mark.parametrize("mixture", ["a+b", {"a": 120, "b": 70}], ids=["passes", "weights"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_no_row_is_repeated_or_lost_by_an_edit_and_without_continue_it_stops_the_resume(
    settings, tmp_path, scale, edit, mixture
):
    before = (run := Planning(settings, mixture=mixture)).steps(20)
    state, ids = run.state, edit(list(DATASETS["a"]))
    write_numbered(tmp_path / "a.jsonl", ids)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(DataError, match="Dataset 'a' has other rows"):
        Planning(run.settings, state)
    run = Planning(run.settings, state, on_changed_data="continue")
    steps = before + run.rest_of_epoch()
    if isinstance(mixture, dict):
        while not min(times(steps, ids)):
            steps += run.rest_of_epoch()
    assert set(times(steps, ids)) <= ({1, 2} if isinstance(mixture, dict) else {1})


def test_a_reordering_with_equal_lengths_is_an_edit(tmp_path):
    rows = [{"input_ids": [FIRST_ID + row, 1, 2, 3]} for row in range(20)]
    run = Training(dict(mixture=write_rows(tmp_path / "a.jsonl", rows), max_length=8, num_workers=0))
    before, state = run.steps(4), run.state
    write_rows(tmp_path / "a.jsonl", rows[::-1])
    with pytest.raises(DataError, match="other rows"):
        Training(run.settings, state)
    after = Training(run.settings, state, on_changed_data="continue").rest_of_epoch()
    assert set(times(before + after, range(20))) == {1}


def test_rows_keep_their_progress_in_other_files_and_datasets_and_while_they_are_away(settings, tmp_path):
    steps = (run := Planning(settings, mixture="a")).steps(15)
    files = [write_numbered(tmp_path / "shards" / f"{n}.jsonl", DATASETS["a"][n::3]) for n in range(3)]
    steps += (run := run.changed(mixture=files[:2])).steps(3)
    steps += run.changed(mixture=str(tmp_path / "shards")).rest_of_epoch()
    assert set(times(steps, "a")) == {1}


def test_removing_duplicates_repeats_no_row(settings, tmp_path):
    write_numbered(tmp_path / "a.jsonl", [*range(60)] * 2)
    before, state = (run := Planning(settings, mixture="a")).steps(12), run.state
    write_numbered(tmp_path / "a.jsonl", range(60))
    after = Planning(run.settings, state, on_changed_data="continue").rest_of_epoch()
    assert times(after, range(60)) == [not count for count in times(before, range(60))]


def test_a_subset_keeps_its_rows_when_they_move(settings, tmp_path):
    whole = Planning(settings, mixture="a#50").rest_of_epoch()
    before, state = (run := Planning(settings, mixture="a#50")).steps(5), run.state
    write_numbered(tmp_path / "a.jsonl", DATASETS["a"][::-1])
    after = Planning(run.settings, state, on_changed_data="continue").rest_of_epoch()
    assert times(before + after, "a") == times(whole, "a")


def test_a_very_large_dataset_follows_whole_files_and_refuses_other_edits(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("mm_datamodule.run.row_list.MOST_LISTED_ROWS", 10)
    files = {name: range(40 * n, 40 * n + 40) for n, name in enumerate("bcd")}
    for name, ids in files.items():
        write_numbered(tmp_path / "large" / f"{name}.jsonl", ids)
    before, state = (run := Planning(settings, mixture=str(tmp_path / "large"))).steps(12), run.state
    assert "ids" not in state["rows"]["datasets"][0]["rows"]
    (tmp_path / "large" / "c.jsonl").unlink()
    write_numbered(tmp_path / "large" / "a.jsonl", range(500, 520))
    write_numbered(tmp_path / "large" / "b.jsonl", [*files["b"], 600, 601])
    after = Planning(run.settings, state, on_changed_data="continue").rest_of_epoch()
    assert set(times(before + after, [*files["b"], *files["d"], *range(500, 520), 600, 601])) == {1}

    write_numbered(tmp_path / "large" / "d.jsonl", files["d"][1:])
    with pytest.raises(DataError, match="only files that are added, removed or appended to"):
        Planning(run.settings, state, on_changed_data="continue")
    assert set(times(Planning(run.settings, state, on_changed_data="restart").rest_of_epoch(), files["d"][1:])) == {1}
    assert Planning(run.settings, state, on_changed_data="restart", val_fraction=0.1).rest_of_epoch()


def test_a_new_dataset_may_have_rows_of_a_very_large_one_that_has_lost_a_file(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("mm_datamodule.run.row_list.MOST_LISTED_ROWS", 10)
    write_numbered(tmp_path / "large" / "kept.jsonl", range(40))
    write_numbered(tmp_path / "large" / "removed.jsonl", range(40, 80))
    before, state = (run := Planning(settings, mixture=str(tmp_path / "large"))).steps(5), run.state
    (tmp_path / "large" / "removed.jsonl").unlink()
    mixture = [str(tmp_path / "large"), write_numbered(tmp_path / "best.jsonl", range(20))]
    after = Planning(settings, state, mixture=mixture, on_changed_data="continue").rest_of_epoch()
    assert times(before + after, range(40)) == [2] * 20 + [1] * 20


def test_exclude_drops_the_listed_rows_in_mid_run(settings, tmp_path):
    ahead = Training(settings, mixture="a")
    ids = {}
    for number in range(len(ahead.loader)):
        ahead.steps(1)
        ids |= {sample.index: sample.id for sample in ahead.data.batch_info(number).samples}
    before = (run := Training(settings, mixture="a")).steps(10)
    unwanted = [row for row, count in enumerate(times(before, "a")) if not count][:4]
    lines = [
        "\ufeff# by hand",
        ids[unwanted[0]].upper(),
        "",
        *(json.dumps({"id": ids[row], "loss": 9}) for row in unwanted[1:]),
    ]
    (tmp_path / "bad.txt").write_text(lines[0] + "\r" + "\r\n".join(lines[1:]))
    registry = {"a": {"path": str(tmp_path / "a.jsonl"), "exclude": str(tmp_path / "bad.txt")}}
    with pytest.raises(DataError, match="`exclude`"):
        Training(run.settings, run.state, registry=registry)
    after = run.changed(registry=registry).rest_of_epoch()
    assert times(before + after, "a") == [row not in unwanted for row in DATASETS["a"]]
    (tmp_path / "bad.txt").write_text("\n17\n")
    with pytest.raises(ConfigError, match="line 2: '17' is not a row's id"):
        Training(run.settings, registry=registry)


def test_the_state_takes_under_ten_bytes_a_row(tmp_path):
    rows = [{"input_ids": [row % 1000, row // 1000, 1]} for row in range(12_000)]
    run = Training(dict(mixture=write_rows(tmp_path / "a.jsonl", rows), max_length=4096, num_workers=0))
    run.steps(4)
    assert len(json.dumps(run.state)) < 10 * len(rows)


def question(row):
    """Five rows in a row begin alike, and most of all rows have one of two prompts before that."""
    rng, [own] = random.Random(row // 5), numbered_rows([row], longest=8)
    prefix = [1 + row // 5 % 3] * 20 * (row // 5 % 3 < 2) + [rng.randrange(1, FIRST_ID) for _ in range(20)]
    return {"input_ids": prefix + own["input_ids"], "labels": [-100] * len(prefix) + own["labels"]}


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_edits_changes_and_resumes_keeps_turns_and_shares(tmp_path, scale, seed, tiny_model):
    rng, shares_prefixes = random.Random(seed), seed % 2 == 1
    rows = {"a": list(range(150)), "b": list(range(300, 400)), "c": list(range(500, 560))}
    unused = iter(range(600, 1000))
    settings = dict(model_name_or_path=tiny_model("llama"), num_workers=0, share_prefixes=shares_prefixes)
    settings["registry"] = {name: {"path": str(tmp_path / f"{name}.jsonl")} for name in rows}
    state, in_pass = None, {name: Counter() for name in rows}  # how often each row has come, less whole passes
    for _ in range(5):
        for name, ids in rows.items():
            match rng.randrange(5):
                case 0:
                    ids[:] = [row for row in ids if rng.random() < 0.9]
                case 1:
                    rng.shuffle(ids)
                case 2:
                    ids += [next(unused) for _ in range(10)]
            write_rows(Path(settings["registry"][name]["path"]), map(question, ids))
        names, weighted = sorted(rng.sample(sorted(rows), rng.randint(2, 3))), rng.random() < 0.6
        weights = {name: rng.randint(1, 3) for name in names}
        settings |= dict(
            mixture=weights if weighted else names,
            batching="pack" if shares_prefixes else rng.choice(["pack", "bucket", "pad"]),
            max_length=rng.choice([64, 128]),
            global_batch_size=rng.randint(1, 3),
            seed=rng.randrange(100),
        )
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        run = Planning(settings, state, on_changed_data="continue")
        middle = run.state
        rest = run.rest_of_epoch()
        if not weighted:
            for name in names:
                had = [in_pass[name][row] * (middle["step"] > 0) for row in rows[name]]
                assert times(rest, rows[name]) == [max(1 - count, 0) for count in had] or not middle["step"] or min(had)
                assert max(times(rest, rows[name])) <= 1
        else:
            steps = rest if sum(map(len, rest)) > 150 else rest + run.rest_of_epoch()
            drawn = {name: sum(times(steps, rows[name])) for name in names}
            for name in names:
                assert drawn[name] / sum(drawn.values()) == pytest.approx(
                    weights[name] / sum(weights.values()), abs=0.07 if shares_prefixes else 0.01
                )
                counts = [
                    in_pass[name][row] + count for row, count in zip(rows[name], times(steps, rows[name]), strict=True)
                ]
                assert max(counts) - min(counts) <= max(1 + shares_prefixes, max(in_pass[name].values(), default=0))

        resumed = Planning(settings, middle)
        trained = resumed.steps(rng.randint(1, max(len(rest) - 1, 1)))
        assert (trained, resumed.said) == (rest[: len(trained)], [])
        state = resumed.state
        for name in names:
            if not weighted and not middle["step"]:
                in_pass[name].clear()
            in_pass[name].update(row for ids in trained for row in ids if row in rows[name])
            passes = min(in_pass[name][row] for row in rows[name]) if weighted or not state["step"] else 0
            in_pass[name] = Counter({row: max(in_pass[name][row] - passes, 0) for row in rows[name]})
