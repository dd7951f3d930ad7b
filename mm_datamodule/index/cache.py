"""Where a dataset's index is kept, under a key that covers all that affects its numbers."""

import errno
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mm_datamodule.errors import DataError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import FORMAT_VERSION, MOST, RowIndex
from mm_datamodule.index.stored import Outline, StoredIndex
from mm_datamodule.storage.array_file import ArrayFile, DamagedFileError
from mm_datamodule.storage.cache_file import CacheFile
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.layout import FOLLOWS_MAX_LENGTH
from mm_datamodule.types.overlong import Overlong

WHOLE = "index"
CHECKED_AT_ONCE = 2**24  # bytes, which take milliseconds. Damage that is found this early is mended unasked.
_DIVIDED = 2  # the place of such a file among those of one name
_SPARE_FOLDER = f"mm_datamodule-{uuid.uuid4().hex[:12]}"


def default_cache_dir() -> Path:
    if folder := os.environ.get("MM_DATAMODULE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mm_datamodule"


def report_path(cache_dir: Path, name: str) -> Path:
    """Return where a report is written: in the cache, or in a temporary folder if this user may not write there."""
    path = cache_dir / "reports" / name
    folder = next(filter(os.path.exists, path.parents))
    if os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or not os.path.exists(path)):
        return path
    return Path(tempfile.gettempdir(), _SPARE_FOLDER, name)


class IndexFolder:
    """One dataset's index files: chunks while it is being built, and then the whole.

    `max_length` and the video budget, which follows it, are part of a file's name only if the file's rows need them.
    A file in which long rows are divided has a name of its own, and one in which they ought to be is passed over.
    """

    def __init__(self, dataset: OpenDataset, cache_dir: Path) -> None:
        options = dataset.options
        overlong: Overlong = "window" if options.overlong == "window" else "auto"
        settings = replace(options, video=VideoBudget(), max_length=0, overlong=overlong)
        key = repr((FORMAT_VERSION, dataset.source.key, len(dataset.source), dataset.encoder.key, settings))
        self.path = cache_dir / "index" / digest(key, length=24)
        self._name, self._options = dataset.name, options
        # What follows the name of a file whose rows depend on nothing more, on the budgets, and on being divided
        self._suffixes = [""] + [
            f".{digest(repr((options.video, options.max_length, is_divided)), length=24)}"
            for is_divided in (False, True)[: 1 + options.divides]
        ]

    def find(self, name: str) -> Path | None:
        for number, file in enumerate(self._files(name)):
            with suppress(OSError, DamagedFileError):  # `load` deals with those
                if (path := file.find()) and self._serves(number, ArrayFile(path)):
                    return path
        return None

    def names(self) -> set[str]:
        """Return the names of the finished files, from one listing. Some may be damaged, or of another video budget."""
        return {path.name.partition(".")[0] for path in self.path.glob("*.seal")}

    def load(self, name: str, *, check: bool = False) -> StoredIndex | None:
        """Open an index. Unless `check` is set, a large one is checked for damage only as its blocks are read."""
        for number, file in enumerate(self._files(name)):
            try:
                if (path := file.find()) and self._serves(number, stored := ArrayFile(path)):
                    if check or stored.size <= CHECKED_AT_ONCE:
                        stored.check_all()
                    return StoredIndex.open(stored)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):  # another job has just removed it
                    raise
            except DamagedFileError:
                file.report_damage()
                file.remove()
        return None

    def save(self, name: str, parts: Callable[[], Iterable[RowIndex]], *, replacing: bool = False) -> None:
        """Store the parts, which follow each other in the order of rows, as one. They are gone through twice.

        A file that is replaced stays on the disk, since jobs on other machines may have it mapped.
        """
        outline = Outline(
            replace(part, has_video=True) if FOLLOWS_MAX_LENGTH in part.notices else part for part in parts()
        )
        check_size(self._name, outline.samples, "samples")
        number = _DIVIDED if self._is_divided(outline.divisible_length) else int(outline.has_video)
        *earlier, file = self._files(name)[: number + 1]
        (file.write if replacing else file.find_or_write)(lambda output: outline.write(output, parts()))
        for other in earlier if replacing else ():
            other.remove()  # it would be found first

    def remove(self, name: str) -> None:
        for file in self._files(name):
            file.remove()

    def _files(self, name: str) -> list[CacheFile]:
        return [CacheFile(self.path / f"{name}{end}.arrays", f"the index of {self._name!r}") for end in self._suffixes]

    def _is_divided(self, divisible_length: int) -> bool:
        return self._options.divides and divisible_length > self._options.max_length

    def _serves(self, number: int, stored: ArrayFile) -> bool:
        return number == _DIVIDED or not self._is_divided(stored.notes["divisible_length"])


def check_size(dataset: str, count: int, what: str) -> None:
    if count > MOST:
        raise DataError(
            f"Dataset {dataset!r} has {count:,} {what}, and one dataset can have at most {MOST:,}. Give its files as "
            "several datasets."
        )
