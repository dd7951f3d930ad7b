"""A file in the cache, which proves that it is whole, and which any number of machines may write at once.

The content of `rows.npz` lies in `rows.<fingerprint>.npz`, and the small file `rows.npz.seal` holds that fingerprint.
The content is put in place first and the seal last, each in one atomic step. So writers never mix their bytes, and a
file that a reader has open is not replaced under it. A reader takes the fingerprint again, and ignores what differs.
"""

import errno
import filecmp
import hashlib
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from mm_datamodule.errors import DataError
from mm_datamodule.types.text import for_message

log = logging.getLogger(__name__)

_BLOCKS, _BLOCK_BYTES = 16, 16 * 2**10
_FINGERPRINT = re.compile("[0-9a-f]{16}")
_ABANDONED_SECONDS = 24 * 3600
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_reported: set[Path] = set()  # so that a damaged file gets one line, however often it is looked for


class UnwritableCacheError(DataError):
    """The cache is full or read-only."""


@dataclass(frozen=True)
class CacheFile:
    path: Path
    purpose: str  # what messages call it, such as "the index of 'charts'"

    def find(self) -> Path | None:
        """Return the path of the content, or None if it is missing or damaged."""
        with suppress(OSError):  # what cannot be read is as good as missing
            sealed = self._seal.read_bytes().decode("latin-1")
            if _FINGERPRINT.fullmatch(sealed) and _fingerprint(self._content(sealed)) == sealed:
                return self._content(sealed)
            self.report_damage()
        return None

    def find_or_write(self, write: Callable[[BinaryIO], object]) -> Path:
        """Return the path of the content. If there is none, `write` is given an open file to put it in."""
        if found := self.find():
            return found
        with _taking_turns(self.path.parent / "unfinished" / f"{self.path.name}.lock"):
            return self.find() or self.write(write)

    def write(self, write: Callable[[BinaryIO], object]) -> Path:
        """Write the content, in place of any earlier one, and return its path."""
        try:
            with self._unfinished(write) as written:
                fingerprint = _fingerprint(written)
                _put_in_place(written, self._content(fingerprint))
            with self._unfinished(lambda file: file.write(fingerprint.encode())) as written:
                written.replace(self._seal)
        except OSError as error:
            if error.errno in _READ_ONLY:
                raise UnwritableCacheError(
                    f"The cache is read-only, and lacks {self.purpose} ({error}). Run `mm-datamodule index` with the "
                    "same settings where the cache can be written, or set another cache_dir."
                ) from error
            if error.errno in (*_FULL, errno.ENOTDIR):
                raise UnwritableCacheError(
                    f"Cannot write {self.purpose} to {self.path.parent}: {error.strerror}. Free some space, or set "
                    "another cache_dir. What is already finished is kept."
                ) from error
            raise
        _reported.discard(self.path)
        return self._content(fingerprint)

    def remove(self) -> None:
        """Remove the file, if the cache allows it."""
        with suppress(OSError):
            sealed = self._seal.read_bytes().decode("latin-1")
            self._seal.unlink()
            if _FINGERPRINT.fullmatch(sealed):
                self._content(sealed).unlink()

    def report_damage(self) -> None:
        if self.path not in _reported:
            _reported.add(self.path)
            log.warning(for_message(f"The cache's file for {self.purpose} is damaged, and is rebuilt ({self.path})."))

    @property
    def _seal(self) -> Path:
        return self.path.with_name(f"{self.path.name}.seal")

    def _content(self, fingerprint: str) -> Path:
        return self.path.with_name(f"{self.path.stem}.{fingerprint}{self.path.suffix}")

    @contextmanager
    def _unfinished(self, write: Callable[[BinaryIO], object]) -> Iterator[Path]:
        """Write under a name that no other writer has, and remove that name afterwards."""
        folder = self.path.parent / "unfinished"
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        path = folder / f"{uuid.uuid4().hex}.partial"
        try:
            with path.open("wb") as file:
                write(file)
                file.flush()
                # The fingerprint covers all of a small file, so a reader would notice what a crash did to it.
                if os.fstat(file.fileno()).st_size > _BLOCKS * _BLOCK_BYTES:
                    os.fsync(file.fileno())
            yield path
        finally:
            with suppress(OSError):
                path.unlink()


def _fingerprint(path: Path) -> str:
    """Hash the size and 256 KiB: all of a small file, and of a large one both ends and blocks spread between them."""
    with path.open("rb", buffering=_BLOCK_BYTES) as file:
        size = file.seek(0, os.SEEK_END)
        hasher = hashlib.sha256(b"%d " % size)
        last = max(size - _BLOCK_BYTES, 0)
        blocks = min(_BLOCKS, size // _BLOCK_BYTES + 1)
        for block in range(blocks):
            file.seek(last * block // max(blocks - 1, 1))
            hasher.update(file.read(_BLOCK_BYTES))
    return hasher.hexdigest()[:16]


def _put_in_place(written: Path, content: Path) -> None:
    """Keep an equal file that is already there: on NFS, replacing it would break the machines that are reading it."""
    try:
        os.link(written, content)  # unlike a rename, this fails if the name is taken
    except OSError:  # it is taken, or the file system has no links
        with suppress(FileNotFoundError):
            if filecmp.cmp(written, content, shallow=False):
                return
        written.replace(content)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed jobs have left. Only its age tells such a file from one that another machine is writing."""
    for path in folder.iterdir():
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def _taking_turns(lock: Path) -> Iterator[None]:
    """Save work by waiting for another writer of the same file. Where locks do not work, both write it."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                lock.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(lock.open("wb")), fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
