"""A data file's identity, and the files that are derived from it under the cache folder."""

import hashlib
import io
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeGuard, cast

from mm_datamodule.errors import DataError
from mm_datamodule.sources.containers.compression import DECOMPRESSORS, decompress
from mm_datamodule.storage.array_file import ArrayFile, write_arrays
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError
from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import RemoteFile, is_url, open_binary, shown, split_query
from mm_datamodule.storage.listing import DescribedUrl, look_up
from mm_datamodule.storage.servers import CONTENT_TAGS, Mark
from mm_datamodule.types.text import unsigned

CHUNK_BYTES = 8 * 2**20
# File times move in ticks of up to 2 seconds, so a file that is younger may change again and keep its times.
SETTLE_SECONDS = 2.5
_FOLDER = "sources-2"  # the number changes with the layout of any derived file


@dataclass(kw_only=True)
class DataFile:
    """A file as it was when the source was opened."""

    location: str  # where its bytes are read
    name: str  # what the user calls it; another location, if this is a copy. It holds no secret
    digest: str  # changes with the content
    cache_dir: Path
    stamp: tuple[int, int, int] | None = None  # size and times of a user's local file
    mark: Mark | None = None  # the version of a remote file, if its server tells versions apart
    size: int | None = None  # of a remote file, if its server tells

    @classmethod
    def identify(cls, location: str, cache_dir: Path) -> Self:
        if is_url(location):
            size, mark = (location if isinstance(location, DescribedUrl) else look_up(location)).version
            url = str(location)
            # A time of last change is too coarse to stand for the content in the cache.
            version = digest(repr((unsigned(url), size, mark.value)), length=32) if _names_content(mark) else None
            content = version or _hash_content(url)
            return cls(location=url, name=shown(url), digest=content, cache_dir=cache_dir, mark=mark, size=size)
        stamp = stamp_of(location)
        content = _local_digest(location, stamp, cache_dir)
        return cls(location=location, name=location, digest=content, cache_dir=cache_dir, stamp=stamp)

    def open(self) -> BinaryIO:
        """Open the file. If it is remote and has a mark, each read makes sure that it is still this version."""
        if self.mark and self.size is not None:
            return RemoteFile(self.location, self.size, self.mark)
        return open_binary(self.location)

    def check_unchanged(self) -> None:
        """Stop if the file was edited since it was opened: row numbers and offsets would point at other data."""
        if self.stamp is None:
            return
        try:
            stamp = stamp_of(self.location)
        except OSError as error:
            raise DataError(f"{self.name} can no longer be read ({error.strerror}). Put it back.") from error
        if stamp != self.stamp:
            self._check_content()
            self.stamp = stamp

    def _check_content(self) -> None:
        if self.identify(self.location, self.cache_dir).digest != self.digest:
            raise DataError(f"{self.name} was changed while it was in use. Put it back, or start a new run.")

    def derive(self, kind: str, write: Callable[[BinaryIO], None]) -> str:
        """Return the path of a cache file made from this one. If it is missing or damaged, `write` makes it.

        That is either an ArrayFile, or a copy of the data in a format that is read as a user's own file would be.
        """

        def write_and_check(output: BinaryIO) -> None:
            write(output)
            reads_are_checked = self.size is not None and _names_content(self.mark)
            if shown(self.location) == self.name and not reads_are_checked:
                self._check_content()  # or an edit would be filed under the old digest

        cached = CacheFile(self.cache_dir / _FOLDER / f"{self.digest}.{kind}", f"the prepared form of {self.name}")
        return str(cached.find_or_write(write_and_check))

    def remember(self, kind: str, work_out: Callable[[], Any]) -> Any:
        """Return a JSON value that follows from the file's content. It is worked out once, into the cache."""
        return ArrayFile(Path(self.derive(f"{kind}.arrays", lambda output: write_arrays(output, {}, work_out())))).notes

    @property
    def version(self) -> object:
        """A key for caches of open files, which changes when another file takes this location."""
        return self.digest, self.stamp

    @property
    def compressed(self) -> bool:
        return _last_extension(self.location) in DECOMPRESSORS

    def local(self) -> "DataFile":
        """Return a file in which seeking is cheap: this one, or a plain local copy if it is remote or compressed."""
        if not (self.compressed or is_url(self.location)):
            return self

        def copy(output: BinaryIO) -> None:
            with self.open() as stored:
                if self.compressed:
                    decompress(stored, output, _last_extension(self.location), self.name)
                else:
                    shutil.copyfileobj(stored, output, CHUNK_BYTES)

        return self.copied_to(self.derive("copy", copy))

    def pinned(self) -> "DataFile":
        """Return a file that cannot change unnoticed: this one, or a copy if its server tells no versions apart."""
        if self.mark or not is_url(self.location):
            return self

        def download(output: BinaryIO) -> None:
            with self.open() as stored:
                shutil.copyfileobj(stored, output, CHUNK_BYTES)

        return self.copied_to(self.derive("download", download))

    def copied_to(self, path: str) -> "DataFile":
        """Return a DataFile for a copy in the cache, which messages still call by the original's name."""
        return replace(self, location=path, stamp=None, mark=None, size=None)


def file_name(location: str) -> str:
    """Return the last part of a location, in lower case and without a web address's query."""
    return os.path.basename(split_query(location)[0]).lower()


def extension_of(location: str) -> str:
    """Return the extension that tells the kind of file, which for `a.jsonl.gz` is `.jsonl`."""
    stem, extension = os.path.splitext(file_name(location))
    return os.path.splitext(stem)[1] if extension in DECOMPRESSORS and extension != ".tgz" else extension


def without_compression(location: str) -> str:
    stem, extension = os.path.splitext(location)
    return stem + ".tar" * (extension.lower() == ".tgz") if extension.lower() in DECOMPRESSORS else location


def _last_extension(location: str) -> str:
    return os.path.splitext(file_name(location))[1]


def _hash_content(location: str) -> str:
    with open_binary(location) as file:
        return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()[:32]


def stamp_of(path: str) -> tuple[int, int, int]:
    """Return the size and times. The change time catches tools that put the modification time back, like `cp -p`."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _has_settled(stamp: tuple[int, int, int]) -> bool:
    """Return whether any further change to the file would give it another stamp."""
    return all(abs(nanoseconds / 1e9 - time.time()) > SETTLE_SECONDS for nanoseconds in stamp[1:])


def note_in_cache(cache_dir: Path, purpose: str, *key: str) -> CacheFile:
    """Return a small file that spares a later opening some work."""
    return CacheFile(cache_dir / _FOLDER / f"{digest(*key, length=32)}.note.arrays", purpose)


def _local_digest(path: str, stamp: tuple[int, int, int], cache_dir: Path) -> str:
    note = note_in_cache(cache_dir, f"the digest of {path}", path, repr(stamp))
    if _has_settled(stamp):
        with suppress(UnwritableCacheError):  # without the note, the file is only hashed again
            # Of the jobs that open a file at once, one hashes it and the others wait.
            return str(
                ArrayFile(note.find_or_write(lambda output: write_arrays(output, {}, _hash_content(path)))).notes
            )
    return _hash_content(path)


def _names_content(mark: Mark | None) -> TypeGuard[Mark]:
    return mark is not None and mark.tag in CONTENT_TAGS
