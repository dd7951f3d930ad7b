"""Opening the files that a dataset's `path` reaches, each in its container."""

import glob
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from mm_datamodule.errors import DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers import container_for
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.captions import CaptionedMedia, is_caption, media_kind
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.json_object import has_rows_inside
from mm_datamodule.sources.containers.json_rows import JsonRows
from mm_datamodule.sources.containers.media_folder import MediaFolderRows, is_metadata_file
from mm_datamodule.sources.containers.webdataset import TarShard
from mm_datamodule.storage.background import REQUESTS_AT_ONCE, map_at_once
from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import is_url, split_query

_FILES_AT_ONCE = 8  # being hashed, or fetched and unpacked


def open_files(spec: DatasetSpec, locations: list[str], cache_dir: Path) -> tuple[list[tuple[Container, str]], str]:
    """Return each container with its media folder, and a digest of all. Files past `limit` are left unread."""
    if any(map(media_kind, locations)):
        captioned = CaptionedMedia(locations, spec, cache_dir)
        return [(captioned, spec.media_dir or captioned.folder)], captioned.digest
    _warn_of_media_beside(locations[0])
    parts, digests, rows = [], [], 0
    for file, container in _opened(spec, locations, cache_dir):
        if is_metadata_file(file.name):
            container = MediaFolderRows(container, spec)
        parts.append((container, spec.media_dir or os.path.dirname(split_query(file.location)[0])))
        digests.append(file.digest + type(container).__name__)  # the same bytes may be read as text or as a table
        rows += len(container)
        if spec.limit is not None and rows >= spec.skip + spec.limit:
            break
    if not rows:
        raise DataError(f"Dataset {spec.name!r} has no rows: {spec.path} is empty, or has only a header.")
    if empty := [container.name for container, _ in parts if not len(container)]:
        warnings.warn(f"Dataset {spec.name!r} has {len(empty)} empty file(s), such as {empty[0]}.", stacklevel=1)
    return parts, digest(*digests)


def _opened(spec: DatasetSpec, locations: list[str], cache_dir: Path) -> Iterator[tuple[DataFile, Container]]:
    """Yield the files in order. Without a `limit` all are needed, so several are worked on at once."""
    openers = {location: container_for(location, spec) for location in locations}
    identify = partial(_identify, cache_dir=cache_dir)
    all_have_rows_inside = cache(lambda: all(has_rows_inside(identify(each), spec) for each in locations))
    one_asks = threading.Lock()
    named = {spec.path} if isinstance(spec.path, str) else set(spec.path or ())

    def open_file(file: DataFile) -> tuple[DataFile, Container]:
        opener: Callable[[DataFile, DatasetSpec], Container] = openers[file.location]
        # Beside files of rows, an object that a folder or a glob happens to reach is a list of labels or the like.
        if not spec.rows_key and file.location not in named and has_rows_inside(file, spec):
            with one_asks:
                if not all_have_rows_inside():
                    unread = f"The list inside {file.name} is not read. To read it, name the file in `path`."
                    warnings.warn(unread, stacklevel=1)
                    opener = JsonRows
        return file, opener(file, spec)

    if spec.limit is not None or len(locations) == 1:
        return map(open_file, map(identify, locations))
    shuffled = random.Random().sample(locations, len(locations))  # jobs that share a cache then share the work
    if any(map(is_url, locations)):
        at_once = REQUESTS_AT_ONCE if set(openers.values()) == {TarShard} else _FILES_AT_ONCE
        opened = map_at_once(lambda location: open_file(identify(location)), shuffled, at_once)
    else:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            opened = map(open_file, list(pool.map(identify, shuffled)))
    return map(dict(zip(shuffled, opened, strict=True)).__getitem__, locations)


def _identify(location: str, cache_dir: Path) -> DataFile:
    try:
        return DataFile.identify(location, cache_dir)
    except OSError as error:
        raise DataError(f"Cannot read {location}: {error.strerror or error}.") from error


def _warn_of_media_beside(location: str) -> None:
    if is_caption(location) and any(map(media_kind, glob.glob(glob.escape(os.path.splitext(location)[0]) + ".*"))):
        warnings.warn(
            f"{location} is read as plain text, without the media beside it. For captions, set `path` to the folder.",
            stacklevel=1,
        )
