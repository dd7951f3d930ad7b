"""Measures and clears the cache. Its folder may hold the user's files too, so ours are recognised by name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mm_datamodule.errors import DataError

_UNFINISHED = r"(\.[0-9a-f]{32}\.partial)?"
_FOLDERS = re.compile(
    r"((index|features)/[0-9a-f]{24}|reference|sources-\d+(/digests)?)(/unfinished)?|index|features|reports"
)
_FILES = re.compile(
    r"(index/[0-9a-f]{24}/(lock|(index|chunk-\d+)(\.[0-9a-f]{24})?(\.[0-9a-f]{16})?\.npz(\.seal)?)"
    r"|index/[0-9a-f]{24}/(unfinished/)?[\w.-]+\.arrays(\.seal|\.lock)?"
    r"|sources-\d+/(digests/[0-9a-f]{32}(\.[0-9a-f]{16}|\.seal)?|(unfinished/)?[0-9a-f]{32}[.-][\w.-]+)"
    r"|features/[0-9a-f]{24}/[0-9a-f]{32}\.arrays"
    r"|reference/[0-9a-f]{24}(\.[0-9a-f]{16})?\.(pt|arrays)(\.seal)?"
    r"|.*/unfinished/[0-9a-f]{32}\.partial"
    r"|reports/(train|val|test|predict)-[0-9a-f]{12}(\.indexed)?\.jsonl)" + _UNFINISHED
)


def cache_size(cache_dir: Path) -> tuple[int, int]:
    """Return the number of cached files, and their size in bytes."""
    sizes = []
    for path in _cached_paths(cache_dir, cache_dir):
        with suppress(FileNotFoundError):  # another job may be indexing
            if not path.is_dir():
                sizes.append(path.lstat().st_size)
    return len(sizes), sum(sizes)


def clear_cache(cache_dir: Path) -> None:
    for path in _cached_paths(cache_dir, cache_dir):
        if path.is_dir():
            with suppress(OSError):  # it holds something else as well, or is a link
                path.rmdir()
            continue
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{path} cannot be removed: {error.strerror}.") from error


def _cached_paths(cache_dir: Path, folder: Path) -> Iterator[Path]:
    """Yield what this package wrote under `folder`. Each folder comes after its files, so that it can be removed."""
    for path in sorted(folder.glob("*")):
        name = path.relative_to(cache_dir).as_posix()
        if not path.is_dir():
            if _FILES.fullmatch(name):
                yield path
        elif _FOLDERS.fullmatch(name):
            yield from _cached_paths(cache_dir, path)
            yield path
