"""An index in a file: written a part at a time, and opened memory-mapped."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

from mm_datamodule.index.numbers import IndexDigests, IndexHasher, RowIndex, end_to_end, fields_of
from mm_datamodule.storage.array_file import ArrayFile, ArrayWriter
from mm_datamodule.types.notices import Notice, NoticeCounts
from mm_datamodule.types.text import printable


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredIndex(RowIndex):
    """`block` checks what it reads for damage. Whoever reads the arrays themselves can call `file.check_all()`."""

    file: ArrayFile

    @classmethod
    def open(cls, file: ArrayFile) -> Self:
        notes = file.notes
        return cls(
            **fields_of(file.arrays),
            has_video=notes["has_video"],
            highest_id=tuple(notes["highest_id"]),
            divisible_length=notes["divisible_length"],
            notices=NoticeCounts((Notice(*notice), rows, first) for notice, rows, first in notes["notices"]),
            file=file,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredIndex.open, (self.file,)

    @property
    def digests(self) -> IndexDigests:
        return IndexDigests(*self.file.notes["digests"])

    def _check(self, name: str, start: int, stop: int) -> None:
        self.file.checked(name, start, stop)


class Outline:
    """What must be known of an index's parts before they are written as one."""

    def __init__(self, parts: Iterable[RowIndex]) -> None:
        self._counts: Counter[str] = Counter()
        self.has_video, self._highest_id, self.divisible_length = False, (0, 0), 0
        for part in parts:
            self._counts.update({name: len(array) for name, array in part.arrays.items()})
            self.has_video |= part.has_video
            self._highest_id = max(self._highest_id, part.highest_id)
            self.divisible_length = max(self.divisible_length, part.divisible_length)
        self.samples = self._counts["samples"]

    def write(self, file: BinaryIO, parts: Iterable[RowIndex]) -> None:
        """Write the same parts, with only one of them in memory at a time."""
        empty = RowIndex.from_rows([], has_video=False).arrays
        shapes = {name: (array.dtype, (self._counts[name], *array.shape[1:])) for name, array in empty.items()}
        writer, numbers = ArrayWriter(file, shapes), IndexHasher()
        notices = NoticeCounts()

        def noted() -> Iterator[RowIndex]:
            nonlocal notices
            for part in parts:
                notices = NoticeCounts.join([notices, part.notices])
                yield part

        for arrays in end_to_end(noted()):
            numbers.add(arrays)
            for name, array in arrays.items():
                writer.append(name, array)
        writer.finish(
            {
                "has_video": self.has_video,
                "highest_id": list(self._highest_id),
                "divisible_length": self.divisible_length,
                # A notice may quote a row's lone surrogate, which JSON cannot hold.
                "notices": [(list(map(printable, notice)), rows, first) for notice, rows, first in notices],
                "digests": list(numbers.result()),
            }
        )
