import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pytest

from mm_datamodule.errors import DataError
from tests.sources.rows import answers, numbered, zip_bytes

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": lambda content: zip_bytes([("inner", content), ("__MACOSX/._inner", b"")]),
}
CONTENTS = {
    "a.json": json.dumps({"data": numbered(0, 2)}).encode(),
    "a.csv": b"question,answer\nQ,0\nQ,1\n",
    "a.txt": b"0\n1\n",
}


@pytest.mark.parametrize("compression", COMPRESS)
def test_a_compressed_file_gives_its_rows_and_a_cut_one_is_refused(tmp_path, opened, compression):
    for name, content in CONTENTS.items():
        path = tmp_path / f"{name}.{compression}"
        path.write_bytes(COMPRESS[compression](content))
        assert answers(opened(path)) == ["0", "1"]
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(DataError, match="is not a whole"):
        opened(path)


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_that_were_joined_are_read_to_the_end(tmp_path, opened, compression):
    (path := tmp_path / f"a.txt.{compression}").write_bytes(b"".join(map(COMPRESS[compression], [b"0\n", b"1\n"])))
    assert answers(opened(path)) == ["0", "1"]


def test_each_line_of_text_is_a_plain_row_with_its_line_number(tmp_path, opened):
    (tmp_path / "a.txt").write_bytes("\ufeffOne, two.\r\n\r\n  naïve\u2028{x} \r\nLast".encode())
    source = opened(tmp_path / "a.txt")
    assert answers(source) == ["One, two.", "  naïve\u2028{x}", "Last"]
    assert [(source.read(row).plain, source.locate(row)[1]) for row in range(3)] == [(True, 1), (True, 3), (True, 4)]


@pytest.mark.parametrize("content", ["image,caption\na.jpg,A cat\n", '{"text": "a"}\n'])
def test_a_table_or_json_that_is_named_txt_is_refused_unless_it_is_called_text(tmp_path, opened, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(DataError, match="If it is a table or JSON"):
        opened(tmp_path / "a.txt")
    assert answers(opened(tmp_path / "a.txt", columns={"text": "text"})) == content.splitlines()


def test_a_zip_of_several_files_is_not_called_damaged(tmp_path, opened):
    (tmp_path / "rows.jsonl.zip").write_bytes(zip_bytes([("rows.jsonl", b"{}"), ("a.jpg", b"")]))
    with pytest.raises(DataError, match=r"rows\.jsonl\.zip holds 2 files, .* Unpack it"):
        opened(tmp_path / "rows.jsonl.zip")
