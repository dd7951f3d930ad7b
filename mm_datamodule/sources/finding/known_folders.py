"""Remembering which data files a local folder has, so that the media files among them are not listed at every start.

A folder's times change whenever an entry is added, removed or renamed. So the choice holds while the folders that were
listed, and the files that were looked into, keep their times.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mm_datamodule.sources.containers.data_file import has_settled, note_in_cache, stamp_of
from mm_datamodule.storage.cache_file import UnwritableCacheError

_VERSION = 2  # raise it when another choice would be made in the same folder
_ENTRIES_WORTH_A_NOTE = 1000


@dataclass
class Search:
    """What one search of a folder has found."""

    files: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    entries: int = 0  # how many were listed
    depends_on: list[str] = field(default_factory=list)  # the folders and files whose change could change the result


def search_once(folder: str, split: str | None, cache_dir: Path, search: Callable[[], Search]) -> Search:
    note = note_in_cache(cache_dir, f"the list of the data files in {folder}", repr((_VERSION, folder, split)))
    with suppress(OSError):  # something has been removed
        if found := note.find():
            files, warnings, stamps = json.loads(found.read_bytes())  # orjson refuses names that are not UTF-8
            if all(list(stamp_of(path)) == stamp for path, stamp in stamps.items()):
                return Search(files, warnings)
    began, result = time.time(), search()
    paths = {folder, *result.depends_on, *result.files}
    if result.entries >= _ENTRIES_WORTH_A_NOTE + 2 * len(paths):
        with suppress(OSError, UnwritableCacheError):  # without the note, the folder is only listed again
            stamps = {path: stamp_of(path) for path in sorted(paths)}
            if all(has_settled(stamp, began) for stamp in stamps.values()):
                note.write(lambda output: output.write(json.dumps([result.files, result.warnings, stamps]).encode()))
    return result
