import json
import logging
from dataclasses import replace

import pytest

from mm_datamodule import MultimodalDataModule, inspect_data
from mm_datamodule.sources.parsing.rows import RowParser
from mm_datamodule.types.notices import Notice
from tests.rows import numbered_rows, write_rows


@pytest.fixture
def noticing(tmp_path, monkeypatch):
    """300 rows, which is two chunks of the index. From the third on, every hundredth has notices."""
    parse = RowParser.parse
    notices = Notice("it is <odd>."), Notice("mood", "unread", "column"), Notice("id", "harmless", "column")

    def noticed(self, row):
        return replace(parse(self, row), notices=notices * 2 if row["input_ids"][0] % 100 == 2 else ())

    monkeypatch.setattr(RowParser, "parse", noticed)
    return write_rows(tmp_path / "rows.jsonl", numbered_rows(range(300)))


def test_notices_are_counted_and_said_once_also_from_the_cache(noticing, caplog):
    for _ in range(2):
        caplog.clear()
        data = MultimodalDataModule(mixture=noticing, max_length=32, val_fraction=0.1, num_workers=0)
        with caplog.at_level(logging.INFO, "lightning.pytorch"):
            data.setup("fit")
            data.setup("validate")
        [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
        assert f"3 rows, such as {noticing}, row 3: it is <odd>." in warning
        assert "the column 'mood' is not read" in warning and "`ignore: [mood]`" in warning
        assert "bookkeeping" not in warning


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_says_each_notice_once_as_it_meets_it(noticing, caplog, workers):
    data = MultimodalDataModule(mixture=noticing, max_length=256, batching="stream", num_workers=workers)
    data.setup("fit")
    assert not caplog.text.count("<odd>")
    for _ in range(2):
        list(data.train_dataloader())
    assert (caplog.text.count("it is <odd>."), caplog.text.count("'mood'")) == (1, 1)


def test_inspect_shows_notices_in_every_form(noticing):
    report = inspect_data(MultimodalDataModule(mixture=noticing, max_length=32))
    assert "row 3: it is <odd>." in repr(report) and "bookkeeping: id." in repr(report)
    assert "row 3: it is &lt;odd&gt;." in report.as_html()
    listed = json.loads(json.dumps(report.as_dict()))["datasets"][0]["notices"]
    assert [(one["text"], one["rows"], one["row"]) for one in listed if one["kind"] == "unread"] == [("mood", 3, 3)]
