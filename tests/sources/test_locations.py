import os
import time

import pytest

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.containers import data_file
from mm_datamodule.sources.finding import known_folders
from mm_datamodule.sources.finding.locations import find_files


@pytest.fixture
def found(tmp_path):
    def find(names, path, split=None):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        files = find_files(str(tmp_path / path), split, tmp_path / ".cache")
        return " ".join(name.removeprefix(f"{tmp_path}/") for name in files)

    return find


@pytest.mark.parametrize(
    ("names", "path", "split", "expected"),
    [
        ("09.tar 10.tar 11.tar", "{09..10}.tar", None, "09.tar 10.tar"),
        ("a1.tar a2.tar b.tar", "{b,a{1..2}}.tar", None, "b.tar a1.tar a2.tar"),
        ("a1.tar a2.tar b1.tar", "{b,a}*.tar", None, "b1.tar a1.tar a2.tar"),
        ("b.jsonl x/y/a.jsonl", "**/*.jsonl", None, "b.jsonl x/y/a.jsonl"),
        ("b.JSONL a.json .c.json dataset_info.json README.md images/1.json", "", None, "a.json b.JSONL"),
        ("[x]/data/0.parquet", "[x]", None, "[x]/data/0.parquet"),
        ("data/train-0.parquet data/test-0.parquet data/latest.parquet", "", "test", "data/test-0.parquet"),
        ("train/0.tar test/0.tar", "*/*.tar", "train", "train/0.tar"),
        ("train/0.tar test/0.tar", "test/*.tar", "test", "test/0.tar"),
        ("a.jsonl", "a.jsonl", "train", "a.jsonl"),
    ],
)
def test_a_path_names_files_in_a_fixed_order(found, names, path, split, expected):
    assert found(names, path, split) == expected


@pytest.mark.parametrize(
    ("names", "path", "split", "cause"),
    [
        ("0.tar 2.tar", "{0..2}.tar", None, "1.tar does not exist"),
        ("0.tar", "{0..1.tar", None, "1.tar does not exist"),
        ("0.tar", "*.jsonl", None, "no file matches"),
        ("0.tar", "{0,*}.tar", None, "0.tar twice"),
        ("0.tar 0.parquet", "", None, "holds .parquet and .tar files"),
        ("train.jsonl test.jsonl", "", None, "Set `split`"),
        ("a.jsonl", "a.jsonl", "test", "no data file .* has the split 'test'"),
        ("a.jpg", "", None, "holds no data file"),
    ],
)
def test_an_unclear_path_is_refused(found, names, path, split, cause):
    with pytest.raises(ConfigError, match=cause):
        found(names, path, split)


def test_a_folder_of_media_is_listed_again_only_when_it_has_changed(tmp_path, found, monkeypatch):
    monkeypatch.setattr(known_folders, "_ENTRIES_WORTH_A_NOTE", 5)
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0.03)
    listings, real = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(1) or real(folder))

    def again():
        listings.clear()
        with pytest.warns(UserWarning, match="other.csv is not"):
            return found("", "d"), bool(listings)

    media = " ".join(f"d/a/{number}.jpg" for number in range(30))
    found(f"{media} d/a/metadata.csv d/b/c/other.csv", "d/a/metadata.csv")
    time.sleep(0.04)
    assert [again(), again()] == [("d/a/metadata.csv", True), ("d/a/metadata.csv", False)]
    (tmp_path / "d/b/metadata.csv").touch()
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 60)  # so the folder may change again, and keep its times
    assert [again(), again()] == [("d/a/metadata.csv d/b/metadata.csv", True)] * 2
