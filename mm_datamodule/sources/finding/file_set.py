"""Opening the files that a dataset's `path` reaches, each in its container."""

import glob
import os
import random
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers import container_for
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.captions import CaptionedMedia, is_caption, media_kind
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.json_object import ListedRows
from mm_datamodule.sources.containers.media_folder import MediaFolderRows, is_metadata_file
from mm_datamodule.sources.containers.text_rows import PLAIN_TEXT_REMEDY
from mm_datamodule.sources.containers.webdataset import TarShard
from mm_datamodule.storage.background import REQUESTS_AT_ONCE, map_at_once
from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import is_url, split_query
from mm_datamodule.types.text import for_message

_FILES_AT_ONCE = 8  # being hashed, or fetched and unpacked


def open_files(spec: DatasetSpec, locations: list[str], cache_dir: Path) -> tuple[list[tuple[Container, str]], str]:
    """Return each container with its media folder, and a digest of all. Files past `limit` are left unread."""
    if any(map(media_kind, locations)):
        captioned = CaptionedMedia(locations, spec, cache_dir)
        return [(captioned, spec.media_dir or captioned.folder)], captioned.digest
    _check_no_media_beside(locations[0], spec)
    parts, digests, rows = [], [], 0
    named = {spec.path} if isinstance(spec.path, str) else set(spec.path or ())
    unnamed_lists = []
    for file, container in _opened(spec, locations, cache_dir):
        if isinstance(container, ListedRows) and file.location not in named:
            unnamed_lists.append(file.name)
        if is_metadata_file(file.name):
            container = MediaFolderRows(container, spec)
        parts.append((container, spec.media_dir or os.path.dirname(split_query(file.location)[0])))
        digests.append(file.digest + type(container).__name__)  # the same bytes may be read as text or as a table
        rows += len(container)
        if spec.limit is not None and rows >= spec.skip + spec.limit:
            break
    if unnamed_lists and not spec.rows_key and not all(isinstance(one, ListedRows) for one, _ in parts if len(one)):
        raise ConfigError(
            f"{unnamed_lists[0]} is one object with a list inside, unlike the other files, so it may be rows or only "
            "labels. Name it in `path` to read it, or narrow `path` to leave it out."
        )
    if not rows:
        raise DataError(f"Dataset {spec.name!r} has no rows: {spec.path} is empty, or has only a header.")
    if empty := [container.name for container, _ in parts if not len(container)]:
        message = f"Dataset {spec.name!r} has {len(empty)} empty file(s), such as {empty[0]}."
        warnings.warn(for_message(message), stacklevel=1)
    return parts, digest(*digests)


def _opened(spec: DatasetSpec, locations: list[str], cache_dir: Path) -> Iterator[tuple[DataFile, Container]]:
    """Yield the files in order. Without a `limit` all are needed, so several are worked on at once."""
    openers = {location: container_for(location, spec) for location in locations}
    identify = partial(_identify, cache_dir=cache_dir)

    def open_file(file: DataFile) -> tuple[DataFile, Container]:
        return file, openers[file.location](file, spec)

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


def _check_no_media_beside(location: str, spec: DatasetSpec) -> None:
    if "text" in spec.columns or not is_caption(location):
        return
    if any(map(media_kind, glob.glob(glob.escape(os.path.splitext(location)[0]) + ".*"))):
        raise ConfigError(
            f"{location} would be read without the media beside it. For captions, set `path` to the folder. "
            + PLAIN_TEXT_REMEDY
        )
