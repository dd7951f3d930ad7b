"""The report's figures, against the rows themselves and against what the loader really yields."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mm_datamodule import MultimodalDataModule, inspect_data
from tests.rows import numbered_rows, write_chats, write_numbered, write_rows

HOSTILE = "<script>alert(1)</script>[bold red]\x1b[2J"


def labels_of(row):
    return sum(label != -100 for label in row["labels"][1:])


@pytest.fixture
def module(tmp_path):
    a, b = write_numbered(tmp_path / "a.jsonl", range(60)), write_numbered(tmp_path / "b.jsonl", range(100, 140))
    registry = {"datasets": {"a": {"path": a}, "b": {"path": b}}}
    return lambda **more: MultimodalDataModule(
        **dict(mixture="a+b*3", registry=registry, max_length=32, num_workers=0) | more
    )


def test_each_dataset_is_counted_as_its_rows_are(module):
    a, b = inspect_data(module()).datasets
    for figures, rows, repeats in ((a, numbered_rows(range(60)), 1), (b, numbered_rows(range(100, 140)), 3)):
        assert (figures.rows, figures.repeats, figures.samples) == (len(rows), repeats, repeats * len(rows))
        assert figures.tokens == repeats * sum(len(row["input_ids"]) for row in rows)
        assert figures.label_tokens == repeats * sum(map(labels_of, rows))
    assert (a.share, b.share) == pytest.approx((1 / 3, 2 / 3))


def test_weights_give_the_shares_and_the_repeats(module):
    a, b = inspect_data(module(mixture={"a": 0.25, "b": 0.75}, samples_per_epoch=120)).datasets
    assert (a.share, a.repeats, b.share, b.repeats) == (0.25, 0.5, 0.75, 2.25)


@pytest.mark.parametrize("batching", ["pack", "pad", "bucket"])
def test_steps_efficiency_and_the_heaviest_are_those_of_the_loader(module, batching):
    data = module(batching=batching, micro_batch_size=3, global_batch_size=6, pad_to_multiple_of=4)
    epoch = inspect_data(data).epoch
    seen = [(batch, data.batch_info(number)) for number, batch in enumerate(data.train_dataloader())]
    slots = sum(96 if batching == "pack" else batch["input_ids"].numel() for batch, _ in seen)
    assert epoch.steps == len(seen) / 2
    assert epoch.efficiency == pytest.approx(sum(info.tokens for _, info in seen) / slots)
    assert epoch.heaviest.tokens == seen[2 * epoch.heaviest.step + epoch.heaviest.pack][1].tokens
    if batching == "pack":
        costs = [info.cost for _, info in seen]
        assert epoch.heaviest.cost == pytest.approx(max(costs) * len(costs) / sum(costs))


def test_padding_and_imbalance_on_lengths_that_can_be_worked_out_by_hand(tmp_path):
    def report(lengths, world_size, **settings):
        path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * length} for length in lengths])
        return inspect_data(MultimodalDataModule(mixture=path, **settings), world_size=world_size).epoch

    packed = report([10, 30], 1, max_length=50)
    assert (packed.efficiency, packed.padded_batch_size, packed.padded_efficiency) == (40 / 50, 2, 40 / 60)
    assert report([10, 30], 2, max_length=50).rank_imbalance == pytest.approx(30 / 20 - 1, abs=0.01)
    uneven = report([30, 50] * 16, 2, max_length=50)
    widest = uneven.wider_windows[-1]
    assert uneven.rank_imbalance > 0.05
    assert widest.rank_imbalance == pytest.approx(0)
    assert widest.time_saved == pytest.approx(1 - 1 / (1 + uneven.rank_imbalance))


def test_rows_that_are_cut_or_bad_are_counted_with_their_causes(tmp_path):
    fine, long = {"input_ids": [5] * 4}, {"input_ids": [5] * 20}
    late = [{"input_ids": [5] * (n + 1), "labels": [-100] * n + [5]} for n in (10, 11, 12)]
    path = write_rows(tmp_path / "rows.jsonl", [fine, long, long, *late, {"nothing": 1}])
    report = inspect_data(MultimodalDataModule(mixture=path, max_length=8, overlong="truncate"))
    [rows] = report.datasets
    assert (rows.rows, rows.samples, rows.cut, rows.bad) == (7, 3, 2, 4)
    assert [(cause.rows, cause.row) for cause in rows.causes] == [(3, 4), (1, 7)]
    assert "max_bad_fraction" in report.problems[0]
    listing = Path(report.notes[0].split(" in ", 1)[1])
    assert [json.loads(line)["row"] for line in listing.read_text().splitlines()] == [4, 5, 6, 7]
    dropping = inspect_data(MultimodalDataModule(mixture=path, max_length=8, overlong="drop", max_bad_fraction=0.5))
    assert (dropping.datasets[0].dropped, dropping.problems) == (5, ())


@pytest.mark.parametrize(
    ("settings", "flags", "named"),
    [
        (dict(overlong="raise", max_length=23), {}, "overlong"),
        (dict(global_batch_size=4), dict(world_size=3), "global_batch_size"),
        (dict(global_batch_size=4), dict(accumulate_grad_batches=3), "Set only one"),
        (dict(global_batch_size=4), dict(limit_train_batches=6), "limit_train_batches"),
        (dict(val_mixture="b#1"), {}, "val data has no usable row"),
    ],
)
def test_what_would_stop_fit_is_reported_beside_the_figures(module, settings, flags, named):
    report = inspect_data(module(**settings), **flags)
    assert named in report.problems[0]
    assert report.datasets[0].rows == 60
    assert "fit would stop" in repr(report)
    assert "fit would stop" in report.as_html()


def test_a_dataset_with_no_usable_row_is_still_reported(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"nothing": 1}] * 3)
    report = inspect_data(MultimodalDataModule(mixture=path, max_length=8))
    assert (report.datasets[0].bad, report.datasets[0].samples, report.epoch) == (3, 0, None)
    assert "3 rows bad" in repr(report)


def test_a_stream_gives_its_rows_and_says_what_is_unknown(module, tmp_path):
    report = inspect_data(module(batching="stream"))
    assert [(dataset.rows, dataset.tokens) for dataset in report.datasets] == [(60, None), (40, None)]
    assert report.epoch is None
    assert "not known before the run" in report.as_html()
    assert not (tmp_path / "cache" / "index").exists()


class Page(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_the_page_and_in_the_tables(tmp_path):
    rows = [*numbered_rows(range(5)), {"messages": [{"role": HOSTILE, "content": "a"}]}]
    name = '"><img src=x>[red]\x1b[2J.jsonl'
    registry = {"datasets": {"own": {"path": write_rows(tmp_path / '"><img src=x>\x1b' / "<u>.jsonl", rows)}}}
    data = MultimodalDataModule(mixture="own", registry=registry, max_length=32)
    report = inspect_data(data)
    named = replace(report, datasets=(replace(report.datasets[0], name=name),))
    for html in (named.as_html(), named._repr_html_()):
        page = Page(html)
        assert not {"script", "img", "u", "link"} & {tag for tag, _ in page.tags}
        assert "<script>alert(1)</script>" in page.text
        assert "\x1b" not in html
    assert "[bold red]" in repr(named)
    assert '"><img src=x>[red]\\x1b[2J.jsonl' in repr(named)


def test_the_page_draws_the_first_pack_as_the_loader_makes_it(tmp_path, tiny_model):
    path = write_chats(tmp_path / "rows.jsonl", 12, image_every=2)
    data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=path, max_length=400, num_workers=0)
    page = inspect_data(data).as_html()
    batch = next(iter(data.train_dataloader()))
    drawn = dict.fromkeys(("d0", "label", "image"), 0.0)
    for _, attributes in Page(page.split('<div class="pack">')[1]).tags:
        share = float(re.search(r"width:([\d.]+)%", attributes["style"])[1]) / 100
        if attributes["class"] == "d0":
            tokens = share * 400
        drawn[attributes["class"]] += tokens if attributes["class"] == "d0" else share * tokens
    image_tokens = int((batch["mm_token_type_ids"] == 1).sum()) + 2 * len(batch["image_grid_thw"])
    real = {"d0": batch["input_ids"].numel(), "label": int((batch["labels"] != -100).sum()), "image": image_tokens}
    assert drawn == pytest.approx(real, abs=0.1)
    assert sum(map(int, re.findall(r"tokens: (\d+) samples", page))) == 12
