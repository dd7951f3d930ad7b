import json

import pytest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture import Registry, resolve_mixture
from mm_datamodule.sources import open_source
from tests.sources.rows import answers, chat, listed, numbered, turns, write_jsonl

DOCUMENT = {"version": 2, "source": "web", "tags": ["a"], "skipped": [], "data": numbered(0, 3)}
LINES = ",\n".join(map(json.dumps, numbered(0, 3)))


@pytest.fixture
def saved(tmp_path, opened):
    def source(content, **options):
        (tmp_path / "a.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return opened(tmp_path / "a.json", **options)

    return source


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(DOCUMENT),
        "\ufeff" + json.dumps(DOCUMENT, indent=2).replace("\n", "\r\n"),
        f'{{"data": [\n{LINES}\n]}}',
        f'{{"n": NaN, "data": [{LINES}]}}',
        json.dumps(DOCUMENT | {"notes": "x" * 2**20}),
    ],
    ids=["one line", "indented", "a row a line", "rows from the first line", "large"],
)
def test_the_one_list_of_objects_holds_the_rows(tmp_path, saved, content):
    source = saved(content)
    assert answers(source) == ["0", "1", "2"]
    assert source.locate(2) == (str(tmp_path / "a.json"), 3)


@pytest.mark.parametrize("padding", [0, 2**20])
def test_a_file_that_is_one_row_stays_one_row(saved, padding):
    assert answers(saved(chat(answer="A", notes=[{"text": "x" * padding}]))) == ["A"]
    assert answers(saved({"dialog": chat()["messages"]}, columns={"messages": "dialog"})) == ["A"]


def test_among_several_lists_an_option_names_the_rows(tmp_path, saved):
    document = {"train": numbered(0, 2), "test": numbered(2, 3)}
    with pytest.raises(ConfigError, match=r"\['train', 'test'\].*`rows_key: train`"):
        saved(document)
    with pytest.raises(ConfigError, match=r"no list under 'dev'.*\['train', 'test'\]"):
        saved(document, rows_key="dev")
    registry = Registry.load({"datasets": {key: {"path": tmp_path / "a.json", "rows_key": key} for key in document}})
    test, train = (open_source(share.terms[0].dataset, tmp_path) for share in resolve_mixture("train+test", registry))
    assert (answers(train), answers(test)) == (["0", "1"], ["2"])
    assert train.key != test.key


def test_a_folder_of_rows_neither_gains_nor_loses_those_inside_an_object(tmp_path, opened):
    for name in ("a.json", "b.json"):
        write_jsonl(tmp_path / "data" / name, [DOCUMENT])
    assert answers(opened(tmp_path / "data")) == ["0", "1", "2"] * 2
    lines = write_jsonl(tmp_path / "data/c.jsonl", numbered(3, 5))
    with pytest.raises(ConfigError, match=r"a\.json is one object with a list inside"):
        opened(tmp_path / "data")
    assert answers(opened([tmp_path / "data/a.json", lines])) == ["0", "1", "2", "3", "4"]


def test_coco_gives_a_caption_row_for_each_annotation(saved):
    source = saved(
        {
            "info": {"year": 2017},
            "licenses": [{"id": 1}],
            "images": [{"id": 9, "file_name": "nine.jpg"}, {"id": 0, "file_name": "zero.jpg"}, {"id": 3}],
            "annotations": [
                {"id": n, "image_id": image, "caption": f"Caption {n}"} for n, image in enumerate([0, 9, "0", 5])
            ],
        },
        prefix="Describe.",
    )
    assert [turns(source.read(row)) for row in range(3)] == [
        [["user", ("image", name), "Describe."], ["assistant", f"Caption {n}"]]
        for n, name in enumerate(["zero.jpg", "nine.jpg", "zero.jpg"])
    ]
    with pytest.raises(BadSampleError, match="no entry of `images` has the id 5"):
        source.read(3)


def test_keys_beside_the_rows_are_applied_or_listed(saved):
    rows = [chat(), chat(system_prompt="Own")]
    document = {"system": "All", "tools": [{"name": "f"}], "image": "a.jpg", "hint": "x", "version": 1, "data": rows}
    for source in (saved(document), saved(document)):  # the second comes from the cache
        first, second = source.read(0), source.read(1)
        assert turns(first) == [["system", "All"], ["user", ("image", "a.jpg"), "Q"], ["assistant", "A"]]
        assert (turns(second)[0], len(second.tools)) == (["system", "Own"], 1)
        assert (listed(first, "unread"), listed(first, "harmless")) == ({"hint"}, {"version"})
    row = saved(document, ignore=("file.system", "file.hint", "image", "version")).read(0)
    assert (turns(row), row.notices) == ([["user", "Q"], ["assistant", "A"]], ())
    with pytest.raises(BadSampleError, match="'poster' holds an image"):
        saved({"poster": "a.jpg", "data": rows}).read(0)


@pytest.mark.parametrize(
    "content",
    [  # what pandas writes for one table
        {"question": {"0": "A?", "1": "B?"}, "answer": {"0": "a", "1": "b"}},
        {"0": {"question": "A?", "answer": "a"}, "1": {"question": "B?", "answer": "b"}},
        {"columns": ["question", "answer"], "index": [0, 1], "data": [["A?", "a"], ["B?", "b"]]},
        {"question": ["A?", "B?"], "answer": ["a", "b"]},
    ],
    ids=["columns", "index", "split", "lists"],
)
def test_a_table_in_one_object_is_told_how_to_be_saved(saved, content):
    with pytest.raises(BadSampleError, match='orient="records"'):
        saved(content).read(0)


def test_a_bad_row_among_others_is_not_taken_for_a_table(saved):
    with pytest.raises(BadSampleError, match="the question is a list of 2"):
        saved([{"question": ["A?", "B?"], "answer": ["a", "b"]}, chat()]).read(0)
