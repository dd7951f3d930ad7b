import json
import logging
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import DataError
from mm_datamodule.types.layout import cut_lengths
from tests.media_files import write_image
from tests.rows import chat, chat_rows, ids_in, numbered_rows, write_chats, write_rows


def data_of(mixture, model=None, **settings):
    return MultimodalDataModule(model, mixture=mixture, **{"max_length": 200, "num_workers": 0} | settings)


def rows_of(data):
    return [[one.row for one in data.batch_info(number).samples] for number, _ in enumerate(data.train_dataloader())]


@pytest.fixture
def damaged(tmp_path):
    write_image(tmp_path / "one.png")
    bad = [
        chat("what", "gone", ["gone.png"]),
        chat("<image>twice", "tags", ["one.png"]),
        {"messages": [{"role": "user", "content": "no answer"}]},
    ]
    path = write_rows(tmp_path / "rows.jsonl", chat_rows(tmp_path, 4, image_every=2) + bad)
    with open(path, "a") as file:
        file.write('\n{"messages": [\n')
    return path


def test_bad_rows_are_named_in_one_summary_and_a_full_report(damaged, tiny_model, caplog):
    with caplog.at_level(logging.WARNING):
        seen = rows_of(data_of(damaged, tiny_model("qwen2_vl"), max_bad_fraction=0.5))
    [summary] = [record.message for record in caplog.records if record.name.startswith("mm_datamodule")]
    report = [json.loads(line) for line in Path(re.search(r"listed in (.*)", summary)[1]).read_text().splitlines()]
    assert sorted(row for batch in seen for row in batch) == [1, 2, 3, 4]
    assert [(entry["dataset"], entry["file"], entry["row"]) for entry in report] == [
        ("rows.jsonl", damaged, n) for n in (5, 6, 7, 9)
    ]
    for entry, cause in zip(report, ("gone.png", "2 <image> tags", "answer", "JSON"), strict=True):
        assert cause in entry["cause"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, r"4 of 8 rows \(50.0%\).*max_bad_fraction"), ({"on_bad_sample": "raise"}, 'row 5.*on_bad_sample="skip"')],
)
def test_too_many_bad_rows_stop_the_setup(damaged, tiny_model, settings, message):
    with pytest.raises(DataError, match="(?s)" + message):
        data_of(damaged, tiny_model("qwen2_vl"), **settings).setup("fit")


def test_a_wrong_media_dir_fails_at_once_with_the_path_tried(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("what", "that", ["a.png"])] * 5000)
    registry = {"datasets": {"charts": {"path": rows, "media_dir": str(tmp_path)}}}
    with pytest.raises(DataError, match=f"(?s){tmp_path}/a.png.*media_dir"):
        data_of("charts", tiny_model("qwen2_vl"), registry=registry).prepare_data()
    assert not list((tmp_path / "cache").rglob("chunk*"))


@pytest.mark.parametrize("damage", ["truncated", "larger"])
def test_a_row_that_fails_later_leaves_every_other_batch_alone(tmp_path, tiny_model, damage):
    rows = write_chats(tmp_path / "rows.jsonl", 12, image_every=4)
    settings = dict(max_length=120, max_bad_fraction=0.1)
    before = rows_of(data_of(rows, tiny_model("qwen2_vl"), **settings))
    image = tmp_path / "0-4-0.png"
    if damage == "larger":
        write_image(image, 400, 400)
    else:
        image.write_bytes(image.read_bytes()[:300])
    assert rows_of(data_of(rows, tiny_model("qwen2_vl"), **settings)) == [
        [r for r in batch if r != 5] for batch in before
    ]
    with pytest.raises(DataError, match=r"(?s)1 of 12 rows.*row 5"):
        rows_of(data_of(rows, tiny_model("qwen2_vl"), max_length=120))


class Buggy(list):
    def __getitem__(self, number):
        return super().__getitem__(number) if number != 3 else {}["oops"]


def test_a_programming_error_is_never_skipped():
    registry = {"datasets": {"own": {"dataset": Buggy(numbered_rows(range(9)))}}}
    with pytest.raises(KeyError, match="oops"):
        data_of("own", registry=registry, max_bad_fraction=1).setup("fit")


def test_overlong_rows_are_cut_dropped_or_refused(tmp_path):
    rows = numbered_rows(range(50))
    path = write_rows(tmp_path / "rows.jsonl", rows)
    labelled = [number for number, row in enumerate(rows) if max(row["labels"][:12]) > 0]
    cut = list(
        data_of(
            path, max_length=12, overlong="truncate", max_bad_fraction=1, batching="pad", shuffle=False
        ).train_dataloader()
    )
    assert [batch["labels"][0].tolist() for batch in cut] == [rows[number]["labels"][:12] for number in labelled]
    assert [batch["num_items_in_batch"] for batch in cut] == [(batch["labels"] > 0).sum() for batch in cut]
    dropped = list(data_of(path, max_length=12, overlong="drop").train_dataloader())
    assert sorted(ids_in(dropped)) == [number for number, row in enumerate(rows) if len(row["labels"]) <= 12]
    with pytest.raises(DataError, match=rf"(?s){50 - len(labelled)} of 50 rows.*leaves no label.*Raise max_length"):
        data_of(path, max_length=12, overlong="truncate").setup("fit")
    with pytest.raises(DataError, match=r"rows.jsonl, row \d+: the sample has \d+ tokens, and max_length is 12"):
        data_of(path, max_length=12, overlong="raise").setup("fit")


def test_a_cut_takes_a_whole_image_with_its_pixels(tmp_path, tiny_model):
    write_image(tmp_path / "a.png", 112, 112)
    turns = chat("first", "one", ["a.png"])["messages"] + chat("second", "two", ["a.png"])["messages"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "images": ["a.png", "a.png"]}])
    [whole] = data_of(rows, tiny_model("qwen2_vl")).train_dataloader()
    places = whole["mm_token_type_ids"][0].nonzero()[:, 0]
    [cut] = data_of(rows, tiny_model("qwen2_vl"), max_length=int(places[-1]), overlong="truncate").train_dataloader()
    assert cut["input_ids"][0].tolist() == whole["input_ids"][0, : places[16] - 1].tolist()
    assert (len(cut["image_grid_thw"]), len(cut["pixel_values"])) == (1, 64)


def test_length_bounds_and_filters_leave_rows_out_without_counting_them_as_bad(tmp_path):
    rows = [row | {"score": number % 2} for number, row in enumerate(numbered_rows(range(40)))]
    entry = {"path": write_rows(tmp_path / "r.jsonl", rows), "min_length": 8, "max_length": 16, "filters": {"score": 1}}
    seen = ids_in(list(data_of("a", registry={"datasets": {"a": entry}}).train_dataloader()))
    assert sorted(seen) == [number for number in range(1, 40, 2) if 8 <= len(rows[number]["labels"]) <= 16]


@given(st.lists(st.lists(st.integers(0, 40), unique=True).map(sorted), min_size=1, max_size=4), st.integers(1, 45))
def test_a_cut_is_the_longest_prefix_that_splits_no_item(edges, max_length):
    spans = [(row, *span) for row, own in enumerate(edges) for span in zip(own[::2], own[1::2], strict=False)]
    kept = cut_lengths([40] * len(edges), *([span[i] for span in spans] for i in range(3)), max_length)
    for row, length in enumerate(kept):
        inside = {place for owner, start, end in spans if owner == row for place in range(start + 1, end)}
        assert length == max(set(range(min(40, max_length) + 1)) - inside)
