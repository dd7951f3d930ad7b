"""Media inside a zip or tar file, as in `media_dir: images.zip`, read where they lie.

The archive is listed once, into a table in the cache that is sorted by a hash of each member's name. So a worker finds
a member by bisection, and holds no list of names.
"""

import hashlib
import io
import os
import posixpath
import re
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from fsspec.spec import AbstractBufferedFile

from mm_datamodule.errors import ConfigError, DataError, MediaError, MissingMediaError
from mm_datamodule.media.access import ArchivedPath
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.spans import Span, SpanTable
from mm_datamodule.storage.files import is_url, remote_info, request_to_read, split_query
from mm_datamodule.storage.prefetch import Request
from mm_datamodule.types.budgets import Limits

_ARCHIVE_AND_FOLDER = re.compile(r"(.*?\.(?:zip|tgz|tar(?:\.\w+)?))(?:/(.*))?", re.IGNORECASE)
_ZIP_HEADER = struct.Struct("<8xH16xHH")  # before each member: its compression, and the sizes of two fields
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1  # flags of a zip's member
_READ_AHEAD = 64 * 2**10
_ROOM_FOR_ZIP_HEADER = 1024  # its size is not known until it is read


def open_archive(media_dir: str, limits: Limits, cache_dir: Path) -> "MediaArchive | None":
    """Return the archive that `media_dir` names or leads into, or None if it is an ordinary folder."""
    path, query = split_query(media_dir)
    found = _ARCHIVE_AND_FOLDER.fullmatch(path)
    if found and _is_file(found[1] + query):
        return MediaArchive(DataFile.identify(found[1] + query, cache_dir), found[2] or "", limits)
    if not is_url(media_dir) and not os.path.isdir(media_dir):
        raise ConfigError(
            f"media_dir {media_dir} is not a folder, a zip file or a tar file. Set it to where the rows' paths start."
        )
    return None


def _is_file(location: str) -> bool:
    try:
        return remote_info(location)["type"] == "file" if is_url(location) else os.path.isfile(location)
    except FileNotFoundError:
        return False


class MediaArchive:
    """A folder within an archive. It holds no open file, so it can be pickled and used on both sides of a fork."""

    def __init__(self, file: DataFile, folder: str, limits: Limits) -> None:
        self.digest = file.digest
        self._name, self._folder, self._limits = split_query(file.name)[0], folder, limits
        self._is_zip = self._name.lower().endswith(".zip")
        stored = file.local() if file.compressed and not self._is_zip else file
        self._spans = SpanTable(stored, "members", lambda: _scan(stored, self._is_zip))

    def path(self, relative: str) -> ArchivedPath:
        """Return the path of a member, which is only looked for once it is opened."""
        member = posixpath.normpath(posixpath.join(self._folder, relative))
        path = ArchivedPath(f"{self._name}/{member}")
        path.archive, path.member = self, member
        return path

    def open(self, member: str) -> BinaryIO:
        start, end = self._find(member)
        if self._is_zip:
            method, *field_sizes = _ZIP_HEADER.unpack(self._spans.read(start, start + _ZIP_HEADER.size))
            header_size = _ZIP_HEADER.size + sum(field_sizes)
            start, end = start + header_size, end + header_size
            if method != zipfile.ZIP_STORED:
                return self._inflate(self._spans.read(start, end), f"{self._name}/{member}")
        return _StoredMember(self._spans, start, end)

    def request_for(self, member: str, length: int) -> Request | None:
        file = self._spans.file
        if not is_url(file.location) or file.size is None:
            return None
        start, end = self._find(member)
        end = min(end, start + length) + _ROOM_FOR_ZIP_HEADER * self._is_zip
        return request_to_read(file.location, start, min(end, file.size), file.mark)

    def _find(self, member: str) -> tuple[int, int]:
        key = _hash(member)
        at = bisect_left(self._spans, key, key=itemgetter(2))
        if at == len(self._spans) or self._spans[at][2] != key:
            raise MissingMediaError(
                f"{self._name} has no member {member}. If its files lie in a folder, add that to media_dir, as in "
                f"{os.path.basename(self._name)}/images."
            )
        return self._spans[at][:2]

    def _inflate(self, content: bytes, name: str) -> BinaryIO:
        most = int(self._limits.max_row_bytes)
        try:
            inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, most + 1)
        except zlib.error as error:
            raise MediaError(f"{name} is damaged: {error}") from error
        if len(inflated) > most:
            raise MediaError(
                f"{name} unpacks to more than limits.max_row_bytes={most:,}. Raise that, or make the zip with `zip -0`."
            )
        return io.BytesIO(inflated)


class _StoredMember(AbstractBufferedFile):  # type: ignore[misc]
    """A range of the archive's bytes as a file, so that reading a video's header does not read the video."""

    def __init__(self, spans: SpanTable, start: int, end: int) -> None:
        super().__init__(None, spans.file.name, size=end - start, block_size=_READ_AHEAD)
        self._spans, self._first_byte = spans, start

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._spans.read(self._first_byte + start, self._first_byte + min(end, self.size))


def _hash(member: str) -> int:
    """Hash a name in one spelling, whether the archive was made on Windows, on macOS or with `tar cf x.tar .`."""
    name = unicodedata.normalize("NFC", posixpath.normpath(member.replace("\\", "/")).lstrip("/"))
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def _scan(file: DataFile, is_zip: bool) -> list[Span]:
    try:
        with file.open() as stream:
            members = _zip_members(stream, file.name) if is_zip else _tar_members(stream)
            spans = {_hash(name): (start, start + size) for name, start, size in members}
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        raise DataError(f"{file.name} is cut short, damaged or of another format ({error}). Fetch it again.") from error
    return [(*spans[key], key) for key in sorted(spans)]


def _zip_members(stream: BinaryIO, archive: str) -> Iterator[tuple[str, int, int]]:
    for member in zipfile.ZipFile(stream).infolist():
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{archive} is encrypted, or not compressed with deflate. Unpack it, or make it again.")
        if not member.is_dir():
            yield member.filename, member.header_offset, member.compress_size
            if not (member.filename.isascii() or member.flag_bits & _UTF8_NAME):
                # macOS writes UTF-8 names without saying so.
                yield (
                    member.filename.encode("cp437", "replace").decode(errors="replace"),
                    member.header_offset,
                    member.compress_size,
                )


def _tar_members(stream: BinaryIO) -> Iterator[tuple[str, int, int]]:
    places: dict[str, tuple[int, int]] = {}
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.isreg():
                places[member.name] = member.offset_data, member.size
            elif member.islnk() and member.linkname in places:  # tar stores a second name of a file as a link
                places[member.name] = places[member.linkname]
    return ((name, *place) for name, place in places.items())
