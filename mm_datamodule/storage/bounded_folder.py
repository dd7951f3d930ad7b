"""A folder of files that only save time. It stays within a size, and no fault in it is an error.

A run reads its data in cycles, so evicting the least recently used file would evict each just before it is needed.
Instead, only files that this run has not used are evicted, the oldest first. When none is left, nothing more is added.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mm_datamodule.storage.array_file import ArrayFile, DamagedFileError, write_arrays
from mm_datamodule.storage.files import write_atomically

_DEFAULT_SHARE = 1 / 4  # of the space that would be free without the folder
_RESERVED_SHARE = 1 / 10  # of the same; it stays free whatever the bound, and whoever else writes
_BLOCK = 4096  # what a file takes beyond its arrays, at most


def default_bound(folder: Path, used: int = 0) -> float:
    return _DEFAULT_SHARE * (_free_bytes(folder) + used)


def read_and_touch(path: Path) -> tuple[dict[str, NDArray[Any]], Any] | None:
    """Return a file's arrays and notes, or None if it is missing or damaged."""
    try:
        file = ArrayFile(path)
        name, notes = file.notes
        if name != list(path.parts[-2:]):
            raise DamagedFileError(f"{path} was written under another name.")
        arrays = {name: file.checked(name).copy() for name in file.arrays}
    except OSError:
        return None
    except DamagedFileError:
        with suppress(OSError):
            path.unlink()
        return None
    with suppress(OSError):  # a read-only cache serves too
        os.utime(path)
    return arrays, notes


class BoundedFolder:
    """Adds files to the folders in `root`. Each of the `writers` takes an equal share of the room."""

    def __init__(self, root: Path, bound: float | None, writers: int, run_began: float) -> None:
        self._root, self._bound, self._writers, self._run_began = root, bound, writers, run_began
        self._room: float | None = None
        self._reserved = 0.0
        self.is_full = False
        self._evictable: list[tuple[float, int, str]] = []  # time, size and path, with the oldest last

    def add(self, path: Path, arrays: Mapping[str, NDArray[Any]], notes: Any) -> None:
        size = sum(array.nbytes + array.nbytes // _BLOCK for array in arrays.values()) + _BLOCK
        with suppress(OSError):  # the disk is full, or the cache is read-only or has just been deleted
            if not path.exists() and self._make_room(size):
                with write_atomically(path) as file:
                    write_arrays(file, arrays, [path.parts[-2:], notes])

    def _make_room(self, size: int) -> bool:
        if self._room is None:
            self._room = self._measure()
        while self._room < size and self._evictable:
            _, freed, path = self._evictable.pop()
            with suppress(FileNotFoundError):  # another writer has evicted it
                if os.stat(path).st_mtime < self._run_began:
                    os.unlink(path)
                    self._room += freed
        self.is_full = self._room < size or _free_bytes(self._root) - size < self._reserved
        if not self.is_full:
            self._room -= size
        return not self.is_full

    def _measure(self) -> float:
        """List the files, and return this writer's room."""
        files = []
        for path in self._root.glob("*/*.arrays*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, str(path)))
        self._evictable = sorted((file for file in files if file[0] < self._run_began), reverse=True)
        used = sum(size for _, size, _ in files)
        self._reserved = _RESERVED_SHARE * (_free_bytes(self._root) + used)
        bound = default_bound(self._root, used) if self._bound is None else self._bound
        return (bound - used) / self._writers


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free
