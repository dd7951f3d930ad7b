"""Plain text with a row a line, and what all text files share: their encoding and their lines."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, BinaryIO

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.data_file import CHUNK_BYTES, DataFile
from mm_datamodule.sources.containers.spans import Span, SpanRows

HEAD_BYTES = 2**20
PLAIN_TEXT_REMEDY = "To read it as plain text, set `columns: {text: text}` on the dataset."
_HEADER_OR_JSON = re.compile(rb'\w+([,;\t|]\w+)+|\[?\{".*')


class TextRows(SpanRows):
    def __init__(self, file: DataFile, spec: DatasetSpec) -> None:
        local = file.local()
        super().__init__(local, spec.limits, "lines", lambda: _scan(local))
        with open_text(local) as stream:
            first = stream.readline(200).strip()
        if _HEADER_OR_JSON.fullmatch(first) and "text" not in spec.columns:
            raise DataError(
                f"{file.name} starts with {first.decode(errors='replace')!r}. If it is a table or JSON, give it the "
                f"extension .csv, .tsv or .jsonl. {PLAIN_TEXT_REMEDY}"
            )

    def read(self, row: int) -> Any:
        return {"text": decode(self.stored(row), "the line").rstrip()}


def _scan(file: DataFile) -> Iterator[Span]:
    with open_text(file) as stream:
        start, head = stream.tell(), stream.read(HEAD_BYTES).strip()
        if b"\r" in head and b"\n" not in head:
            raise DataError(f"{file.name} ends its lines with a bare CR. Save it with LF or CRLF line ends.")
        stream.seek(start)
        yield from scan_lines(stream)


def open_text(file: DataFile) -> BinaryIO:
    """Open a local text file after its byte-order mark. A file that is plainly something else is refused."""
    with open(file.location, "rb") as stream:
        head = stream.read(64)
    if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
        raise DataError(f"{file.name} is {encoding.upper()} text. Save it as UTF-8.")
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith((b"PK\3\4", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        raise DataError(f"{file.name} is a workbook or is compressed. Save it as text, or give it its true extension.")
    stream = open(file.location, "rb")  # noqa: SIM115
    stream.seek(len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0)
    return stream


def decode(content: bytes, what: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadSampleError(f"{what} is not UTF-8 text. Save the file as UTF-8.") from None


def scan_lines(stream: BinaryIO) -> Iterator[Span]:
    """Yield where each line lies that is not blank, with its number."""
    start = end = stream.tell()
    number, blank = 1, True
    while piece := stream.readline(CHUNK_BYTES):  # a line of any length takes bounded memory
        end += len(piece)
        blank = blank and piece.isspace()
        if piece.endswith(b"\n"):
            if not blank:
                yield start, end, number
            start, number, blank = end, number + 1, True
    if not blank:
        yield start, end, number
