import gzip
import json
import re
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.sources.containers import json_scan
from mm_datamodule.types.budgets import Limits
from tests.sources.rows import answers, chat, numbered, write_jsonl

ANSWERS = ['naïve "猫", [x]', "back\\", "a\u2028b\x85c\n{"]
ROWS = [chat(answer=answer, id=identity) for answer, identity in zip(ANSWERS, [1, "b", float("nan")], strict=True)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
INDENTED = json.dumps(ROWS, indent=2, ensure_ascii=False)
BOM = "\ufeff"


@pytest.mark.parametrize("name", ["a.jsonl", "données [v2].JSON", "a.jsonl.gz"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        BOM + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\t\r\n".join(LINES) + "\n\n ",
        "".join(f"{BOM}{line}\n" for line in LINES),
        "\n".join(json.dumps(row["messages"]) for row in ROWS),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        json.dumps(ROWS),
        BOM + "\r\n" + INDENTED.replace("\n", "\r\n") + "\r\n",
        "[\n" + "".join(f"{line},\n" for line in LINES) + "]",
    ],
    ids=["lines", "windows", "blanks", "joined", "lists", "jq", "array", "windows-array", "last-comma"],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, opened, name, content):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert answers(opened(tmp_path / name)) == ANSWERS


def test_a_broken_line_costs_only_itself_and_is_found_by_line_number(tmp_path, opened):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"messages": [\n\n%b\n{"text": "caf\xe9"}\n{"text": "cut' % LINES[0].encode())
    source = opened(path)
    assert [source.locate(row) for row in range(len(source))] == [(str(path), line) for line in (1, 3, 4, 5)]
    assert source.read(1).messages[1].parts == (ANSWERS[0],)
    for row, cause in [(0, "not valid JSON"), (2, "not UTF-8"), (3, "not valid JSON")]:
        with pytest.raises(BadSampleError, match=cause):
            source.read(row)


def test_a_broken_element_costs_only_itself(tmp_path, opened):
    (tmp_path / "a.json").write_text(f'[{{"text": oops}}, null, {LINES[1]}]')
    results = [result for _, result in opened(tmp_path / "a.json").stream(0, 1)]
    assert [type(result).__name__ for result in results] == ["BadSampleError", "BadSampleError", "Conversation"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (INDENTED[:-30].encode(), "cut short, or row 3"),
        ((INDENTED + INDENTED).encode(), "goes on after its array ends, at row 3"),
        (b'[\n{"text": "a"},\n{"text": "5" tall"},\n{"text": "b"}]', "line 3: a string is not closed"),
        ("\n".join(LINES).encode("utf-16"), "UTF-16 text. Save it as UTF-8"),
        ("\r".join(LINES).encode(), "bare CR"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        (b"", "has no rows"),
        (b" [ ] ", "has no rows"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(tmp_path, opened, content, cause):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(DataError, match=re.escape(cause)):
        opened(tmp_path / "a.json")


def test_an_empty_file_among_others_is_warned_of(tmp_path, opened):
    with pytest.warns(UserWarning, match="b.jsonl"):
        source = opened(
            [write_jsonl(tmp_path / f"{n}.jsonl", numbered(0, k)) for n, k in zip("abc", (1, 0, 2), strict=True)]
        )
    assert answers(source) == ["0", "0", "1"]


def test_nan_inside_a_string_stays_text(parsed):
    assert parsed(chat(answer='say "NaN" or Infinity', score=float("inf"))).messages[1].parts == (
        'say "NaN" or Infinity',
    )


TRICKY = st.text('"\\[]{},\n aé', max_size=6)
VALUES = st.recursive(TRICKY | st.none(), lambda v: st.lists(v, max_size=3) | st.dictionaries(TRICKY, v), max_leaves=5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_the_scan_finds_the_rows_that_json_finds_at_any_chunk_size(tmp_path, monkeypatch, rows, chunk, indent):
    monkeypatch.setattr(json_scan, "CHUNK_BYTES", chunk)
    content = json.dumps(rows, indent=indent, ensure_ascii=False).encode()
    (tmp_path / "a.json").write_bytes(content)
    with (tmp_path / "a.json").open("rb") as stream:
        spans = list(json_scan.scan_values(stream, "a.json", in_array=True))
    assert [json.loads(content[start:end]) for start, end, _ in spans] == rows


@pytest.mark.parametrize("layout", ["%b\n%b\n", "[%b,%b]"])
def test_a_huge_row_is_refused_in_bounded_memory(tmp_path, opened, layout):
    size = 64 * 2**20
    (tmp_path / "a.json").write_bytes(layout.encode() % (b'{"text": "%b"}' % (b"x" * size), LINES[1].encode()))
    tracemalloc.start()
    try:
        source = opened(tmp_path / "a.json", limits=Limits(max_row_bytes=1000))
        with pytest.raises(BadSampleError, match="max_row_bytes=1,000"):
            source.read(0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size * 0.6
    assert source.read(1).messages[1].parts == (ANSWERS[1],)


@pytest.mark.parametrize(("depth", "refused"), [(64, False), (65, True), (200_000, True)])
def test_nesting_is_limited(tmp_path, opened, depth, refused):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"[" * 99}", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')
    ((_, result),) = opened(tmp_path / "a.jsonl").stream(0, 1)
    assert (isinstance(result, BadSampleError) and "max_nesting=64" in str(result)) == refused
