"""Reading one piece of a long row, without paying for the whole row each time."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import RowIndex
from mm_datamodule.planning.steps import SampleKey
from mm_datamodule.sources import Source
from mm_datamodule.types.conversation import ParsedRow
from mm_datamodule.types.layout import Piece

_MANY_PIECES = 32  # with fewer, parsing the row takes less time than encoding one piece
_MOST_BYTES = 2**31  # that one process keeps


class PieceReader:
    """The index says where each piece lies. A row of many pieces is read once, and they go to a temporary file."""

    def __init__(self, datasets: Sequence[OpenDataset], indexes: Sequence[RowIndex] = ()) -> None:
        self._datasets = datasets
        self._indexes = {number: index for number, index in enumerate(indexes) if len(index.pieces)}
        self._files: dict[int, _PieceFile] = {}  # by process, since a forked one must not write to its parent's

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}}

    def holds(self, key: SampleKey) -> bool:
        """Whether the sample can be read without its row."""
        file = self._files.get(os.getpid())
        return file is not None and (key.dataset, key.row, key.part) in file.places

    def read(
        self, key: SampleKey, read_row: Callable[[Source, int], ParsedRow | None] = Source.read
    ) -> ParsedRow | None:
        """Return the key's piece, or its row if that has no pieces."""
        if self.holds(key):
            return self._files[os.getpid()].read((key.dataset, key.row, key.part))
        dataset, index = self._datasets[key.dataset], self._indexes.get(key.dataset)
        row = read_row(dataset.source, key.row)
        if row is None or index is None or not len(table := index.pieces_of(key.row)):
            return row
        if len(table) >= _MANY_PIECES:
            pieces = dataset.encoder.pieces(row, (Piece(*places) for places in table.tolist()))
            with suppress(OSError):  # with no room for the file, the row is read again for each piece
                self._own_file().write(key, pieces)
        if self.holds(key):
            return self.read(key)
        return next(dataset.encoder.pieces(row, [Piece(*table[key.part].tolist())]))

    def _own_file(self) -> "_PieceFile":
        if os.getpid() not in self._files:
            self._files[os.getpid()] = _PieceFile()
        return self._files[os.getpid()]


class _PieceFile:
    """It has no name, so nothing else can write to it, and it goes when its process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        self.places: dict[tuple[int, int, int], tuple[int, int]] = {}  # by dataset, row and part: size and offset

    def __del__(self) -> None:
        with suppress(AttributeError):  # the file could not be made
            self._file.close()

    def write(self, key: SampleKey, pieces: Iterable[ParsedRow]) -> None:
        for part, piece in enumerate(pieces if self._size < _MOST_BYTES else ()):
            data = pickle.dumps(piece)
            if self._size + len(data) > _MOST_BYTES or os.pwrite(self._file.fileno(), data, self._size) < len(data):
                self._size = _MOST_BYTES
                return
            self.places[key.dataset, key.row, part] = len(data), self._size
            self._size += len(data)

    def read(self, key: tuple[int, int, int]) -> ParsedRow:
        piece: ParsedRow = pickle.loads(os.pread(self._file.fileno(), *self.places[key]))
        return piece
