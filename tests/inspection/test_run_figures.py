"""The report's figures for a whole run, against the rows that a real Trainer or loader gives."""

import json
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from benchmarks import synthetic_index
from mm_datamodule import MultimodalDataModule, inspect_data
from mm_datamodule.index.measure import OpenDataset
from tests.lightning_parts import Batches, Toy, quiet_trainer
from tests.rows import numbered_rows, write_numbered, write_rows
from tests.run.support import like_large_data

IDS = {"a": range(60), "b": range(100, 130), "c": range(200, 211)}
SCHEDULE = [{"step": 7, "mixture": {"b": 0.5, "c": 0.5}}, {"step": 45, "mixture": "a#50+c*2"}]


@pytest.fixture
def module(tmp_path):
    registry = {"datasets": {name: write_numbered(tmp_path / f"{name}.jsonl", ids) for name, ids in IDS.items()}}
    settings = dict(mixture="a+b", registry=registry, max_length=32, global_batch_size=2, num_workers=0)
    return lambda **more: MultimodalDataModule(**settings | more)


def fit(data, **flags):
    """Return each step's epoch and its samples' datasets and rows."""

    class Epochs(Batches):
        def on_train_batch_end(self, trainer, *_):
            epochs.append(trainer.current_epoch)

    epochs, batches = [], Batches()
    quiet_trainer(callbacks=[batches, Epochs()], **{"max_epochs": -1} | flags).fit(Toy(), datamodule=data)
    packs = [[(one.dataset, one.row) for one in info.samples] for _, info in batches.seen]
    return [(epochs[at], packs[at] + packs[at + 1]) for at in range(0, len(packs), 2)]


def counts(steps, name):
    rows = numbered_rows(IDS[name][row - 1] for _, own in steps for dataset, row in own if dataset == name)
    labels = sum(label != -100 for row in rows for label in row["labels"][1:])
    return len(rows), sum(len(row["input_ids"]) for row in rows), labels


@pytest.mark.parametrize(
    ("settings", "flags", "large"),
    [
        (dict(mixture_schedule=SCHEDULE), dict(max_steps=70), False),
        (dict(mixture_schedule=SCHEDULE, balance_window=3, weight_by="tokens"), dict(max_epochs=5), True),
        (dict(mixture_schedule=SCHEDULE, batching="bucket"), dict(max_steps=52, limit_train_batches=20), True),
        (dict(shuffle=False, samples_per_epoch=50), dict(max_steps=31, max_epochs=9), False),
    ],
)
def test_steps_shares_and_passes_are_those_of_a_real_run(module, monkeypatch, settings, flags, large):
    if large:
        like_large_data(monkeypatch)
    steps, report = fit(module(**settings), **flags), inspect_data(module(**settings), **flags)
    run, amount = report.run, int(settings.get("weight_by") == "tokens")
    assert (run.steps, run.epochs, run.estimated, run.warnings) == (len(steps), steps[-1][0] + 1, (), ())
    for whole, first in zip(run.datasets, report.datasets, strict=True):
        assert (whole.samples, whole.tokens, whole.label_tokens) == counts(steps, whole.name)
        assert whole.passes == whole.samples / len(IDS[whole.name])
        first_epoch = [step for step in steps if step[0] == 0]
        assert (first.samples, first.tokens, first.label_tokens) == counts(first_epoch, first.name)
    assert [step for one in run.stages for step in range(one.first_step, one.first_step + one.steps)] == [
        *range(len(steps))
    ]
    for stage in run.stages:
        own = steps[stage.first_step : stage.first_step + stage.steps]
        amounts = {name: counts(own, name)[amount] for name in stage.shares}
        assert (stage.first_epoch, stage.last_epoch) == (own[0][0], own[-1][0])
        assert stage.shares == {name: count / sum(amounts.values()) for name, count in amounts.items()}


def test_trees_are_counted_by_their_samples(tmp_path):
    def rows(first):
        answers = enumerate([n + 200] * (2 + n % 5) for n in range(40))
        return [{"input_ids": [first + n // 4] * 70 + answer, "labels": [-100] * 70 + answer} for n, answer in answers]

    a, b = (write_rows(tmp_path / f"{name}.jsonl", rows(first)) for name, first in (("a", 1), ("b", 50)))
    schedule = [{"step": 3, "mixture": {a: 1, b: 3}}]
    data = MultimodalDataModule(
        mixture=a, mixture_schedule=schedule, max_length=200, share_prefixes=True, num_workers=0
    )
    report, loader = inspect_data(data, max_steps=25), data.train_dataloader()
    batches = (data.batch_info(number) for _ in range(25) for number, _ in enumerate(loader))
    seen = Counter(one.dataset for info in islice(batches, 25) for one in info.samples)
    assert report.epoch.sharing.shared_tokens_fraction > 0.3
    assert {one.name: one.samples for one in report.run.datasets} == seen


@pytest.mark.parametrize(("step", "mixture", "words"), [(16, "a#10", "at once"), (4, "b", "early"), (4, "a*2", "len")])
def test_it_says_where_a_change_alters_an_epochs_length(module, step, mixture, words):
    data = module(mixture_schedule=[{"step": step, "mixture": mixture}], shuffle=False)  # so that `a` comes first
    [note, *_] = inspect_data(data, max_epochs=2).run.notes
    before, after = len(module(shuffle=False).train_dataloader()) // 2, len(data.train_dataloader()) // 2
    assert f"step {step} " in note and words in note and (after == step) == (words == "at once")
    assert f"from {before} to {after} steps" in note if after > before else f"after {after} of its {before} " in note


def test_the_rest_of_an_epoch_has_the_shares_of_its_new_weights(module):
    run = inspect_data(module(mixture_schedule=[{"step": 8, "mixture": {"a": 0.5, "c": 0.5}}]), max_epochs=2).run
    assert [stage.shares["a"] for stage in run.stages[1:]] == pytest.approx([0.5, 0.5], abs=0.02)
    assert run.title().endswith("steps in 2 epochs, ended by max_epochs")


@pytest.mark.parametrize(("flags", "late"), [(dict(max_steps=45), "45"), (dict(max_steps=0), "7, 45")])
def test_an_entry_that_the_run_never_reaches_is_warned_of(module, flags, late):
    report = inspect_data(module(mixture_schedule=SCHEDULE), **flags)
    [warning] = report.run.warnings
    assert f"step {late}, which the run never reaches: max_steps" in warning
    assert "never reaches" in " ".join(repr(report).split()) and warning in report.as_html()
    assert not inspect_data(module(mixture_schedule=SCHEDULE), max_steps=46).run.warnings


def test_a_limit_that_only_a_later_epoch_breaks_is_among_the_problems(module):
    report = inspect_data(module(mixture="c", mixture_schedule=[{"step": 30, "mixture": "a"}]), limit_train_batches=15)
    assert "ends an epoch inside a step" in report.problems[0] and report.datasets[0].rows == 11


def test_a_later_dataset_is_drawn_from_its_step_on(module):
    report = inspect_data(module(mixture_schedule=[{"step": 60, "mixture": "c"}]), max_steps=80)
    lines = [line.split() for line in repr(report).splitlines() if line.startswith("c ")]
    assert lines[0] == ["c", "11", *"-" * 6] and " ".join(lines[1]) == "c joins the mixture at step 60."
    assert lines[2][-1] == "·" * 15 + "█" * 5
    widths = re.findall(r'flex:(\d+) 0 0" title="[^"]*: ([^"]*)"', report.as_html())
    assert sum(int(steps) for steps, shares in widths if shares == "c 100.0%") == 20
    assert json.loads(json.dumps(report.as_dict()))["datasets"][2]["first_step"] == 60


def test_without_an_end_a_schedule_is_followed_through_its_last_mixtures_first_epoch(module):
    run = inspect_data(module(mixture_schedule=SCHEDULE), max_steps=-1).run
    assert (run.ended_by, run.stages[-1].samples) == (None, {"a": 30, "b": 0, "c": 22})
    assert inspect_data(module()).run is None


def test_the_heaviest_micro_batch_of_a_later_mixture_is_found(tmp_path):
    short = write_rows(tmp_path / "short.jsonl", [{"input_ids": [5] * 4}] * 10)
    long = write_rows(tmp_path / "long.jsonl", [{"input_ids": [5] * n} for n in (9, 30, 12, 8)])
    schedule = [{"step": 25, "mixture": long}]
    data = MultimodalDataModule(mixture=short, mixture_schedule=schedule, max_length=32, batching="pad", num_workers=0)
    report, loader = inspect_data(data), data.train_dataloader()
    lengths = [batch["input_ids"].numel() for _ in range(4) for batch in loader]
    assert (report.epoch.heaviest.tokens, report.run.heaviest.tokens, lengths[report.run.heaviest.step]) == (4, 30, 30)


def test_a_long_epoch_has_exact_totals_and_no_second_index_unasked(monkeypatch):
    rows, repeats = 120_000, 10**6
    data = MultimodalDataModule(registry={"a": synthetic_index.dataset(rows)}, mixture=f"a*{repeats}", max_length=10**5)
    synthetic_index.write_index(data)
    monkeypatch.setattr(OpenDataset, "measure", lambda *_: pytest.fail("it was indexed again"))
    report = inspect_data(data, max_epochs=3)
    tokens = int(synthetic_index.SyntheticRows(rows).lengths(np.arange(rows)).sum())
    assert (report.epoch.samples, report.epoch.tokens) == (rows * repeats, tokens * repeats)
    assert (report.run.datasets[0].passes, report.run.datasets[0].tokens) == (3 * repeats, 3 * tokens * repeats)
    assert (report.run.estimated, report.epoch.sharing) == ((), None)
    assert "only its first" in report.notes[0] and "--sharing-estimate" in report.notes[1]


@pytest.mark.parametrize(("limit", "flags"), [("_MOST_READ", {}), ("_MOST_EPOCHS_READ", {"limit_train_batches": 20})])
def test_what_is_estimated_is_close_and_says_so(module, monkeypatch, limit, flags):
    exact = inspect_data(module(), max_steps=95, **flags).run
    monkeypatch.setattr(f"mm_datamodule.inspection.totals.{limit}", 4)
    rough = inspect_data(module(), max_steps=95, **flags).run
    assert "tokens" in rough.estimated and not exact.estimated and rough.notes
    for one, other in zip(exact.datasets, rough.datasets, strict=True):
        assert other.tokens == pytest.approx(one.tokens, rel=0.2)
        assert other.samples == pytest.approx(one.samples, rel=0.2)
