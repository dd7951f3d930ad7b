"""JSON Lines and JSON arrays. The content says which it is, since either is saved under either extension."""

from collections.abc import Iterator
from typing import Any

from mm_datamodule.errors import DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.json_scan import scan_values
from mm_datamodule.sources.containers.spans import Span, SpanRows
from mm_datamodule.sources.containers.text_rows import HEAD_BYTES, open_text, scan_lines
from mm_datamodule.sources.fields.values import parse_json


class JsonRows(SpanRows):
    def __init__(self, file: DataFile, spec: DatasetSpec) -> None:
        local = file.local()
        super().__init__(local, spec.limits, "json-rows", lambda: _scan(local))

    def read(self, row: int) -> Any:
        return parse_json(self.stored(row), self._limits)

    def may_be_one_object(self) -> bool:
        """Return whether the file has one row, or a first line that ends as `{"data": [` does and so is no row."""
        if len(self) < 2:
            return len(self) == 1
        start, end, _ = self._spans[0]
        return self._spans.read(max(start, end - 64), end).rstrip().endswith((b"[", b"{", b","))


def _scan(file: DataFile) -> Iterator[Span]:
    with open_text(file) as stream:
        start, head = stream.tell(), stream.read(HEAD_BYTES).lstrip()
        stream.seek(start)
        if b"}\r{" in head and b"\n" not in head.rstrip():
            raise DataError(f"{file.name} ends its lines with a bare CR. Save it with LF or CRLF line ends.")
        if _has_a_row_per_line(head):
            yield from scan_lines(stream)
        else:
            yield from scan_values(stream, file.name, in_array=head.startswith(b"["))


def _has_a_row_per_line(head: bytes) -> bool:
    first, _, rest = (part.strip() for part in head.partition(b"\n"))
    if first.startswith(b"["):  # an array, unless each line is a list of messages
        return first.endswith(b"]") and rest.startswith(b"[")
    # The next line of an indented object starts with a key. A broken first row must not make the file look like one.
    return not (first.startswith(b"{") and rest.startswith(b'"'))
