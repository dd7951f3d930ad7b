"""The format of the cache's files: named numpy arrays and JSON notes, which open memory-mapped at once at any size.

The file holds the arrays, a checksum for each 64 KiB of them, a JSON footer, and the footer's length and checksum.

    def write(file):
        writer = ArrayWriter(file, {"lengths": (np.int32, 1000), "spans": (np.int32, (5000, 2))})
        writer.append("lengths", some_lengths)
        writer.mapped("spans")[places] = some_spans
        writer.finish({"any": "notes"})

    stored = ArrayFile(cache_file.find_or_write(write))
    stored.checked("lengths", 10, 20), stored.notes
"""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import DataError

_BLOCK = 2**16
_ALIGNMENT = 64
_TAIL = struct.Struct("<2Q")


class DamagedFileError(DataError):
    """A file of the cache does not hold what was written."""


class ArrayWriter:
    """Fills an empty file. Each array is either appended to until it is full, or mapped.

    The last array's length may be -1. It then ends wherever the appending does.
    """

    def __init__(self, file: BinaryIO, shapes: Mapping[str, tuple[DTypeLike, int | tuple[int, ...]]]) -> None:
        self._file = file
        self._layout: dict[str, tuple[np.dtype[Any], tuple[int, ...], int]] = {}
        self._missing: dict[str, int] = {}  # bytes
        self._size = 0
        for name, (kind, lengths) in shapes.items():
            dtype, shape = np.dtype(kind), tuple(map(int, np.atleast_1d(lengths)))
            self._layout[name] = dtype, shape, self._size
            self._missing[name] = size = dtype.itemsize * max(math.prod(shape), 0)
            self._size += size + -size % _ALIGNMENT
        self._growing = next((name for name in list(shapes)[-1:] if self._layout[name][1][:1] == (-1,)), None)
        self._places = {name: start for name, (_, _, start) in self._layout.items()}
        self._maps: dict[str, np.memmap[Any, Any]] = {}

    def append(self, name: str, entries: NDArray[Any]) -> None:
        dtype, shape, _ = self._layout[name]
        if name == self._growing:
            self._missing[name] = entries.nbytes
        if (entries.dtype, entries.shape[1:]) != (dtype, shape[1:]) or entries.nbytes > self._missing[name]:
            raise ValueError(f"{entries.dtype}{entries.shape} does not fit what is left of {name}, {dtype}{shape}")
        self._write(name, np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data)

    def mapped(self, name: str) -> NDArray[Any]:
        """Return the array, which begins as zeros, to be written in any order."""
        dtype, shape, start = self._layout[name]
        if not math.prod(shape):
            return np.zeros(shape, dtype)
        if name not in self._maps:
            # A full disk raises an error here. Met through the map, it would kill the process.
            while self._missing[name]:
                self._write(name, memoryview(bytes(min(self._missing[name], 16 * _BLOCK))))
            self._file.flush()
            self._maps[name] = np.memmap(self._file.name, dtype, "r+", start, shape)
        return self._maps[name].view(np.ndarray)

    def finish(self, notes: Any = None) -> None:
        if short := [name for name, missing in self._missing.items() if missing]:
            raise ValueError(f"these arrays are not full: {short}")
        if self._growing is not None:
            dtype, shape, start = self._layout[self._growing]
            size = self._places[self._growing] - start
            self._layout[self._growing] = dtype, (size // (dtype.itemsize * math.prod(shape[1:])), *shape[1:]), start
            self._size += size + -size % _ALIGNMENT
        for mapped in self._maps.values():
            mapped.flush()
        self._file.truncate(self._size)
        self._file.seek(self._size)
        with open(self._file.name, "rb") as written:
            for start in range(0, self._size, _BLOCK):
                checksum = xxh3_64_intdigest(written.read(min(_BLOCK, self._size - start)))
                self._file.write(checksum.to_bytes(8, "little"))
        layout = {name: (dtype_to_descr(dtype), shape, start) for name, (dtype, shape, start) in self._layout.items()}
        footer = orjson.dumps({"arrays": layout, "size": self._size, "notes": notes})
        self._file.write(footer + _TAIL.pack(len(footer), xxh3_64_intdigest(footer)))

    def _write(self, name: str, content: memoryview) -> None:
        self._file.seek(self._places[name])
        self._file.write(content)
        self._places[name] += len(content)
        self._missing[name] -= len(content)


def write_arrays(file: BinaryIO, arrays: Mapping[str, NDArray[Any]], notes: Any = None) -> None:
    writer = ArrayWriter(file, {name: (array.dtype, array.shape) for name, array in arrays.items()})
    for name, array in arrays.items():
        writer.append(name, array)
    writer.finish(notes)


class ArrayFile:
    """An open file. All the processes of a machine share its pages, and a pickle of it holds only the path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bytes = map_file(path)
        length, checksum = _TAIL.unpack(self._bytes[-_TAIL.size :].tobytes().rjust(_TAIL.size))
        footer = self._bytes[: -_TAIL.size][max(len(self._bytes) - _TAIL.size - length, 0) :]
        if len(footer) != length or xxh3_64_intdigest(footer.data) != checksum:
            raise self._damage()
        described = orjson.loads(footer.data)
        self.notes: Any = described["notes"]
        self.size: int = described["size"]  # of the arrays, in bytes
        blocks = -(-self.size // _BLOCK)
        if self.size + 8 * blocks + length + _TAIL.size != len(self._bytes):
            raise self._damage()
        self._checksums = self._bytes[self.size : self.size + 8 * blocks].view("<u8")
        self._sound = np.zeros(blocks, np.bool_)
        self._starts = {name: start for name, (_, _, start) in described["arrays"].items()}
        self.arrays: dict[str, NDArray[Any]] = {  # read-only, and not checked
            name: np.ndarray(shape, descr_to_dtype(descr), self._bytes, start)
            for name, (descr, shape, start) in described["arrays"].items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayFile, (self.path,)

    def checked(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return `arrays[name][start:stop]`, or raise DamagedFileError. Each 64 KiB is hashed once in a process."""
        entries = self.arrays[name][start:stop]
        if entries.size:
            first = self._starts[name] + int(start) * entries.strides[0]
            self._check(first, first + entries.nbytes)
        return entries

    def check_all(self) -> None:
        self._check(0, self.size)

    def _check(self, start: int, end: int) -> None:
        for block in range(start // _BLOCK, -(-end // _BLOCK)):
            if not self._sound[block]:
                content = self._bytes[block * _BLOCK : min((block + 1) * _BLOCK, self.size)]
                if xxh3_64_intdigest(content.data) != int(self._checksums[block]):
                    raise self._damage()
                self._sound[block] = True

    def _damage(self) -> DamagedFileError:
        return DamagedFileError(f"The cache's file {self.path} is damaged. Delete it and resume, and it is rebuilt.")


def map_file(path: Path | str) -> NDArray[np.uint8]:
    """Map a file. Unlike the standard library's map, this holds no descriptor, so thousands may be open at once."""
    import pyarrow as pa

    with pa.memory_map(os.fsencode(path)) as file:
        content = np.frombuffer(file.read_buffer(), np.uint8)
    content.flags.writeable = False
    return content
