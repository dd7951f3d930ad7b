import json
from pathlib import Path

import pytest

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import ConfigError, DataError
from tests.rows import numbered_rows, write_numbered, write_rows
from tests.run.support import DATASETS, Planning, Training, assert_in_turn, times

pytestmark = pytest.mark.usefixtures("scale")


def test_a_dataset_is_dropped_and_another_added_with_no_row_repeated_or_lost(settings):
    run = Training(settings, mixture="a+b")
    before = run.steps(17)
    state = run.state
    Path(settings["registry"]["datasets"].pop("b")).unlink()
    run = Training(settings, state, mixture="a+c", on_changed_data="continue")
    after = run.rest_of_epoch()
    assert (set(times(before + after, "a")), set(times(after, "b")), set(times(after, "c"))) == ({1}, {0}, {1})
    had = sum(times(before, "a"))
    assert run.said == [
        "The data has changed, and goes on from step 17:\n"
        "  Dataset 'c' is new.\n"
        "  Dataset 'b' is no longer in the mixture.\n"
        f"  'a': {had} of its 120 samples are done in this pass.\n"
        "  'c': 0 of its 45 samples are done in this pass.\n"
        f"  Epoch 0 now has {17 + len(after)} steps, of which 17 are done."
    ]
    following = run.rest_of_epoch()
    assert set(times(following, "a") + times(following, "c")) == {1}


def test_new_weights_hold_from_their_step_for_the_part_of_the_epoch_that_is_left(settings, scale):
    run = Planning(settings, mixture="a+b+c")
    before = run.steps(45)
    left = 235 - sum(map(len, before))
    run = run.changed(mixture={"a": 60, "b": 25, "c": 15}, samples_per_epoch=4 * 235)
    rest = run.rest_of_epoch()
    assert [sum(times(rest, name)) for name in "abc"] == pytest.approx(
        [4 * left * share for share in (0.6, 0.25, 0.15)], abs=1
    )
    assert max(times(before + rest, "a")) - min(times(before + rest, "a")) == 1
    later = [step for _ in range(3) for step in run.rest_of_epoch()]
    assert [sum(times(later, name)) for name in "abc"] == [3 * 564, 3 * 235, 3 * 141]
    if scale == "small":
        assert_in_turn(before + rest, "a")


def test_an_epoch_that_has_had_all_that_is_asked_ends_at_once(settings):
    run = Planning(settings, mixture="a*2")
    run.steps(50)
    run = run.changed(mixture="a")
    assert (run.state["epoch"], run.state["step"], run.state["total_steps"]) == (1, 0, 50)
    assert set(times(run.rest_of_epoch(), "a")) == {1}


def test_a_longer_max_length_brings_in_the_rows_that_were_dropped_and_a_shorter_one_loses_no_others(settings):
    short = [one["input_ids"][0] - 100 for one in numbered_rows(DATASETS["a"]) if len(one["input_ids"]) <= 16]
    run = Planning(settings, mixture="a", max_length=16, overlong="drop")
    before = run.steps(8)
    assert set(times(before + run.changed(max_length=40).rest_of_epoch(), "a")) == {1}
    run = Planning(settings, mixture="a", overlong="drop")
    before = run.steps(12)
    assert set(times(before + run.changed(max_length=16).rest_of_epoch(), short)) == {1}


def test_a_subset_that_grows_takes_the_unseen_rows_first(settings):
    run = Planning(settings, mixture="a#25")
    before = run.rest_of_epoch() + run.rest_of_epoch()
    seen = {row for ids in before for row in ids}
    after = run.changed(mixture="a", samples_per_epoch=90).rest_of_epoch()
    assert {row for ids in after for row in ids} == set(DATASETS["a"]) - seen


def test_a_dataset_that_comes_back_goes_on_where_it_stood(settings):
    run = Planning(settings, mixture="a+b")
    steps = run.steps(9)
    steps += (run := run.changed(mixture="a")).steps(5)
    steps += run.changed(mixture="a+b").rest_of_epoch()
    assert set(times(steps, "a") + times(steps, "b")) == {1}


def test_other_rows_with_the_same_token_counts_are_not_taken_for_the_old_ones(settings, tmp_path):
    def chunks(name, first):
        return write_rows(tmp_path / name, [{"input_ids": [100 + first + row, 1, 2, 3]} for row in range(20)])

    run = Training(settings, mixture=[chunks("x.jsonl", 0), chunks("y.jsonl", 20)])
    before = run.steps(1)
    # The second has x's rows under a name that sorts them into y's place.
    for first, asked in ((40, range(20, 60)), (0, range(40))):
        mixture = [chunks("y.jsonl", 20), chunks("z.jsonl", first)]
        with pytest.raises(DataError, match=r"'z\.jsonl' is new"):
            Training(run.settings, run.state, mixture=mixture)
        assert set(times(before + run.changed(mixture=mixture).rest_of_epoch(), asked)) == {1}


def test_a_file_that_is_renamed_by_a_namesake_is_known_by_its_rows(settings, tmp_path):
    old = write_numbered(tmp_path / "old" / "train.jsonl", DATASETS["a"])
    new = write_numbered(tmp_path / "new" / "train.jsonl", DATASETS["b"])
    run = Training(settings, mixture=old)
    before = run.steps(7)
    steps = before + run.changed(mixture=[old, new]).rest_of_epoch()
    assert set(times(steps, "a") + times(steps, "b")) == {1}


def test_an_unchanged_run_resumes_exactly_and_says_nothing(settings):
    run = Planning(settings, mixture={"a": 1, "b": 2})
    run.steps(11)
    resumed = run.changed()
    assert (resumed.said, resumed.steps(60)) == ([], run.steps(60))


def test_ranks_share_the_same_steps_after_a_change(settings):
    run = Training(settings, mixture="a+b", global_batch_size=4)
    run.steps(5)
    (run := run.changed(mixture="a+c")).steps(2)
    ranks = [Training(run.settings, run.state, data_parallel=(rank, 2)).steps(30) for rank in range(2)]
    assert [sorted(one + other) for one, other in zip(*ranks, strict=True)] == list(map(sorted, run.steps(30)))


def test_a_schedule_gives_the_steps_that_the_same_changes_at_resumes_would(settings):
    changes = [(9, "a+c"), (20, {"a": 1, "d": 1}), (40, "b")]
    schedule = [{"step": step, "mixture": mixture} for step, mixture in changes]
    run, steps = Planning(settings, mixture="a+b"), []
    for step, mixture in changes:
        steps += run.steps(step - len(steps))
        run = run.changed(mixture=mixture)
    steps += run.steps(20)
    scheduled = Planning(settings, mixture="a+b", mixture_schedule=schedule)
    for start in range(0, len(steps), 20):
        assert scheduled.steps(20) == steps[start : start + 20]
        scheduled = Planning(scheduled.settings, scheduled.state)


def test_a_changed_schedule_is_refused_unless_the_run_may_continue(settings):
    run = Planning(settings, mixture="a", mixture_schedule=[{"step": 5, "mixture": "a+b"}])
    steps = run.steps(8)
    longer = [{"step": 5, "mixture": "a+b"}, {"step": 12, "mixture": "a+b+c"}]
    with pytest.raises(DataError, match=r"(?s)was 'at step 5' and is 'at steps 5, 12'.*on_changed_data=\"continue\""):
        Planning(run.settings, run.state, mixture_schedule=longer)
    steps += run.changed(mixture_schedule=longer).rest_of_epoch()
    assert set(times(steps, "a") + times(steps, "b") + times(steps, "c")) == {1}
    assert not any(times(steps[:5], "b") + times(steps[:12], "c"))


@pytest.mark.parametrize("scale", ["small"], indirect=True)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixture_schedule": {"step": 1, "mixture": "a"}}, "takes a list"),
        ({"mixture_schedule": [{"step": 1, "mixture": "a", "lr": 2}]}, "takes a list"),
        ({"mixture_schedule": [{"step": 0.9, "mixture": "a"}]}, "cannot be 0.9"),
        ({"mixture_schedule": [{"step": 5, "mixture": "a"}, {"step": 5, "mixture": "b"}]}, "5 follows 5"),
        ({"mixture_schedule": [{"step": 0, "mixture": "b"}]}, "would never be used"),
        ({"mixture_schedule": [{"step": 5, "mixture": "b"}], "mixture": None}, "steps before that"),
        ({"mixture_schedule": [{"step": 5, "mixture": "bb"}]}, "'bb'"),
        ({"mixture_schedule": [{"step": 5, "mixture": "b"}], "batching": "stream"}, "needs the index"),
        ({"on_changed_data": "continue", "batching": "stream"}, "needs the index"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused_before_training(settings, options, message):
    with pytest.raises(ConfigError, match=message):
        MultimodalDataModule(**settings | {"mixture": "a"} | options).train_dataloader()


@pytest.mark.parametrize("scale", ["small"], indirect=True)
def test_a_billion_samples_have_an_exact_length_and_a_small_state(settings):
    run = Training(settings, mixture="a*10000000", batching="pad", micro_batch_size=4, global_batch_size=8)
    assert len(run.loader) == 1_200_000_000 // 8
    run.loader.set_epoch(3)
    run.steps(2)
    assert len(json.dumps(run.state)) < 4000
