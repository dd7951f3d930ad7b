"""Answers' log-probabilities by a key of their content, in memory and in the cache."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.storage.array_file import ArrayFile, DamagedFileError, write_arrays
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogProbTable:
    keys: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # distinct and ascending
    values: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    def has(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self.keys.searchsorted(keys, "left") < self.keys.searchsorted(keys, "right")

    def at(self, keys: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the values of keys that it has."""
        return self.values[self.keys.searchsorted(keys)]

    def adding(self, keys: NDArray[np.int64], values: NDArray[np.float32]) -> Self:
        """Return a table that has these entries too. A key that it has already keeps its value."""
        keys, first = np.unique(keys, return_index=True)
        is_new = ~self.has(keys)
        keys, values = keys[is_new], values[first][is_new]
        places = self.keys.searchsorted(keys)
        return type(self)(np.insert(self.keys, places, keys), np.insert(self.values, places, values))


def read_table(file: CacheFile) -> LogProbTable:
    with suppress(FileNotFoundError):  # another run may just have replaced it
        if path := file.find():
            try:
                stored = ArrayFile(path)
                return LogProbTable(stored.checked("keys").copy(), stored.checked("values").copy())
            except DamagedFileError:
                file.report_damage()
                file.remove()
    return LogProbTable()


def add_to_cache(file: CacheFile, table: LogProbTable) -> None:
    """Add to what the file holds by now, since other runs with the same weights share it."""
    is_finite = np.isfinite(table.values)  # the loss will name the other rows, and a mended run must not inherit them
    earlier, stored = file.find(), read_table(file)
    merged = stored.adding(table.keys[is_finite], table.values[is_finite])
    if len(merged.keys) == len(stored.keys):
        return
    try:
        written = file.write(partial(write_arrays, arrays=vars(merged)))
    except UnwritableCacheError:
        log.warning("The cache cannot take %s, so only this run's checkpoints will hold them.", file.purpose)
        return
    if earlier and earlier != written:
        earlier.unlink(missing_ok=True)
