"""CSV and TSV files with a header, as spreadsheets and pandas save them.

The file is scanned as Latin-1, in which each byte is one character, so that lengths are offsets. Each row is decoded
as UTF-8 only when it is read.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TextIO

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.csv_cells import Columns
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.spans import Span, SpanRows
from mm_datamodule.sources.containers.text_rows import decode, open_text
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.text import counted

_DELIMITERS = ",\t;|"
_HEAD_LINES = 30  # the header is looked for among these
csv.field_size_limit(2**31 - 1)  # the default refuses a cell of 128 KiB; limits.max_row_bytes applies instead


@dataclass(frozen=True, kw_only=True)
class _Header:
    """The header row, and how the file's cells are written."""

    number: int  # from 1
    cells: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter, as in a file typed by hand
    quoted: bool = True  # False if quotes are ordinary characters

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.padded, quoting=quoting, strict=True)


class CsvRows(SpanRows):
    """Rows are numbered as a spreadsheet shows them: the header counts, and a cell's line breaks do not."""

    def __init__(self, file: DataFile, spec: DatasetSpec) -> None:
        local, self._columns = file.local(), Columns(spec)
        self._header = header = _find_header(local, self._columns)
        self._names = [self._columns.name(cell) for cell in header.cells]
        if repeated := [name for name, count in Counter(self._names).items() if name and count > 1]:
            raise DataError(f"{file.name} has two columns named {repeated[0]!r}. Rename or remove one.")
        if header.delimiter == "\t":
            is_raw = local.remember(f"raw-{digest(repr(header))}", lambda: _is_raw(local, header))
            self._header = replace(header, quoted=not is_raw)
        super().__init__(local, spec.limits, f"csv-{digest(repr(header))}", lambda: _scan(local, self._header))

    def read(self, row: int) -> Any:
        # Line breaks within a cell become LF, as the file's own do.
        (cells,) = self._header.parse(io.StringIO(decode(self.stored(row), "the row"), newline=None))
        width = len(self._names)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise BadSampleError(
                f"the row has {counted(len(cells), 'cell')}, but the header has {width}. Put quotes around a cell that "
                f"holds {self._header.delimiter!r} or a line break, and keep the delimiters of empty cells."
            )
        return self._columns.row(self._names, cells[:width])


def _find_header(file: DataFile, columns: Columns) -> _Header:
    """Return the first row that names a column which we read, with the delimiter that shows it.

    Rows above it are a title. If there is no such row, the first that is not empty is the header.
    """
    with _open(file) as stream:
        lines = [line.encode("latin-1") for line in islice(stream, _HEAD_LINES)]
    head = [line.decode(errors="replace") for line in lines]
    candidates = []
    for delimiter in _DELIMITERS:
        widest = 0
        for number, cells in enumerate(csv.reader(head, delimiter=delimiter), 1):
            filled = [cell for cell in cells if cell.strip(_DELIMITERS + " ")]
            known = sum(columns.is_known(cell.strip(' "')) for cell in filled)
            # A cell that merely says "image", below a header that we do not know, is no header.
            is_header = known > 1 or (known == 1 and len(filled) > widest)
            if is_header or (filled and not widest):
                padded = len(filled) > 1 and all(cell.startswith(" ") for cell in filled[1:])
                names = [cell.strip(' "') for cell in cells[: cells.index(filled[-1]) + filled.count(filled[-1])]]
                header = _Header(number=number, cells=names, delimiter=delimiter, padded=padded)
                candidates.append(((not is_header, number, -len(filled)), header))
            widest = max(widest, len(filled))
    if not candidates:
        return _Header(number=0, cells=[], delimiter=",", padded=False)
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _is_raw(file: DataFile, header: _Header) -> bool:
    """Return whether a TSV file was written with no quoting, as Common Voice's are.

    In such a file each line is a whole row, and some cell starts with a quote that does not enclose it.
    """
    misquoted = None
    with _open(file) as stream:
        for number, line in islice(enumerate(stream, 1), header.number, None):
            if line.strip() and line.count("\t") != len(header.cells) - 1:
                return False
            if not misquoted and not _parses([line], header):
                misquoted = number
    with _open(file) as stream:
        if misquoted and _parses(islice(stream, header.number, None), header):
            raise DataError(
                f"{file.name}, line {misquoted}: a quote either starts a cell of several lines or is part of the text. "
                "Save the file as CSV or JSON Lines, which leave no doubt."
            )
    return bool(misquoted)


def _parses(lines: Iterable[str], header: _Header) -> bool:
    try:
        return all(len(cells) == len(header.cells) or not "".join(cells).strip() for cells in header.parse(lines))
    except csv.Error:
        return False


def _scan(file: DataFile, header: _Header) -> Iterator[Span]:
    with _open(file) as stream:
        start = end = stream.tell()

        def lines() -> Iterator[str]:
            nonlocal end
            for line in stream:
                end += len(line)
                yield line

        number, names = 0, None
        try:
            for number, cells in enumerate(header.parse(lines()), 1):
                if number == header.number:
                    names = cells
                # Files that were joined end to end repeat the header, and perhaps the byte-order mark.
                is_header = cells == names or (cells and [cells[0].removeprefix("ï»¿"), *cells[1:]] == names)
                if number > header.number and not is_header and any(map(str.strip, cells)):
                    yield start, end, number
                start = end
        except csv.Error as error:
            raise DataError(
                f"{file.name}, row {number + 1}: a quoted cell is not closed, or goes on after its quote ({error}), so "
                'the rows after it cannot be told apart. Inside a quoted cell, write a quote as "".'
            ) from error


def _open(file: DataFile) -> TextIO:
    return io.TextIOWrapper(open_text(file), "latin-1", newline="")
