import pytest

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.finding.locations import find_files
from tests.sources.rows import answers, numbered, write_jsonl


@pytest.fixture
def found(tmp_path):
    def find(names, path, split=None):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        files = find_files(str(tmp_path / path), split)
        return " ".join(name.removeprefix(f"{tmp_path}/") for name in files)

    return find


@pytest.mark.parametrize(
    ("names", "path", "split", "expected"),
    [
        ("09.tar 10.tar 11.tar", "{09..10}.tar", None, "09.tar 10.tar"),
        ("a1.tar a2.tar b.tar", "{b,a{1..2}}.tar", None, "b.tar a1.tar a2.tar"),
        ("a1.tar a2.tar b1.tar", "{b,a}*.tar", None, "b1.tar a1.tar a2.tar"),
        ("b.jsonl x/y/a.jsonl", "**/*.jsonl", None, "b.jsonl x/y/a.jsonl"),
        ("b.JSONL a.json .c.json dataset_info.json README.md a.json.md5 .git/a.json", "", None, "a.json b.JSONL"),
        (
            "a.jsonl b.jsonl.zst x/c.json.gz x/1/2/3/4/5/d.jsonl x/a.jpg",
            "",
            None,
            "a.jsonl b.jsonl.zst x/1/2/3/4/5/d.jsonl x/c.json.gz",
        ),
        ("x/metadata.csv x/y/metadata.csv x/a.jpg LICENSE.txt", "", None, "x/metadata.csv x/y/metadata.csv"),
        ("x/state.json x/data.arrow x/cache-0123456789abcdef.arrow lost+found/a.csv", "", None, "x/data.arrow"),
        ("train.jsonl more/train.jsonl test.csv", "", "train", "more/train.jsonl train.jsonl"),
        ("[x]/data/0.parquet", "[x]", None, "[x]/data/0.parquet"),
        ("data/train-0.parquet data/test-0.parquet data/latest.parquet", "", "test", "data/test-0.parquet"),
        ("train/0.tar test/0.tar", "*/*.tar", "train", "train/0.tar"),
        ("train/0.tar test/0.tar", "test/*.tar", "test", "test/0.tar"),
        ("a.jsonl", "a.jsonl", "train", "a.jsonl"),
        ("train/0.tar val/0.tar", "{train,val}/*.tar", None, "train/0.tar val/0.tar"),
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
        ("0.tar 0.parquet", "", None, "several kinds"),
        *((f"a.jsonl {other}", "", None, f"several kinds.*{other}") for other in ("x/b.csv", "b.txt", "b.jsonl.lz4")),
        ("metadata.csv x/more.csv", "", None, "several kinds"),
        ("a.jsonl a.jsonl.gz", "", None, "may hold the same rows"),
        ("train-0.parquet test-0.parquet", "*.parquet", None, "reaches the splits"),
        ("train/0.tar val/0.tar", "*", None, "reaches the splits"),
        ("a.jsonl eval/a.jsonl", "", None, "Set `split`"),
        ("train.jsonl more.jsonl test.jsonl", "", "train", "more.jsonl names no split"),
        ("train.jsonl test.jsonl", "", None, "Set `split`"),
        ("a.jsonl", "a.jsonl", "test", "no data file .* has the split 'test'"),
        ("a.jpg", "", None, "holds no data file"),
    ],
)
def test_an_unclear_path_is_refused(found, names, path, split, cause):
    with pytest.raises(ConfigError, match=cause):
        found(names, path, split)


def test_links_are_followed_and_give_no_file_twice(tmp_path, found):
    found("d/v1/a.jsonl elsewhere/b.jsonl", "d")
    for link, target in {"up": ".", "v1/up": "..", "more": "../elsewhere", "gone.jpg": "nothing"}.items():
        (tmp_path / "d" / link).symlink_to(target)
    assert found("", "d") == found("", "d/**/[a-z].jsonl") == "d/more/b.jsonl d/v1/a.jsonl"
    (tmp_path / "d/latest").symlink_to("v1")
    with pytest.raises(ConfigError, match=r"latest/a\.jsonl twice, also as .*v1/a\.jsonl"):
        found("", "d")


def test_a_cache_inside_the_folder_is_not_read_as_data(tmp_path, opened):
    write_jsonl(tmp_path / "a.jsonl", numbered(0, 2))
    write_jsonl(tmp_path / "cache/reports/train-0.jsonl", [{"cause": "a bad row"}])
    assert answers(opened(tmp_path)) == answers(opened(tmp_path / "**/*.jsonl")) == ["0", "1"]
