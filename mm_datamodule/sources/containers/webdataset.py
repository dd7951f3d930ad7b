"""WebDataset shards: a tar file whose members group into rows by their name before the first dot."""

import io
import posixpath
import re
import tarfile
from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.base import Container, check_row_size
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.spans import Span, SpanTable
from mm_datamodule.sources.fields.values import parse_json
from mm_datamodule.sources.fields.vocabulary import KIND_OF_EXTENSION, MEDIA_COLUMNS, WEBDATASET_KEY
from mm_datamodule.storage.files import is_url, request_to_read
from mm_datamodule.storage.prefetch import Request
from mm_datamodule.types.budgets import Limits

_TEXT_EXTENSIONS = ("txt", "text", "cls", "caption", "transcript")
_row_number = itemgetter(2)


class TarShard(Container):
    """A row is one span, or several if its members lie apart, as they do after `tar cf` of a folder."""

    def __init__(self, file: DataFile, spec: DatasetSpec) -> None:
        self.name = file.name
        self._limits = spec.limits
        stored = file.local() if file.compressed else file  # a remote shard is read where it lies
        self._spans = SpanTable(stored, "tar-rows", lambda: _scan(stored))
        self._count = self._spans[len(self._spans) - 1][2] if len(self._spans) else 0

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> Any:
        content = b"".join(self._spans.read(start, end) for start, end in self._ranges(row))
        members = {}
        try:
            with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
                for member in tar:
                    if not member.isreg():
                        raise BadSampleError(
                            f"{member.name} is a link. Make the shard with `tar -h --hard-dereference`."
                        )
                    members[member.name] = content[member.offset_data : member.offset_data + member.size]
        except tarfile.TarError as error:
            raise DataError(f"{self.name} was changed while it was in use. Put it back, or start a new run.") from error
        return _row_of(members, self._limits)

    def requests_for(self, row: int) -> list[Request]:
        if not is_url((file := self._spans.file).location):
            return []
        return [request_to_read(file.location, start, end, file.mark) for start, end in self._ranges(row)]

    def _ranges(self, row: int) -> list[tuple[int, int]]:
        first, end = (bisect_left(self._spans, number, key=_row_number) for number in (row + 1, row + 2))
        ranges = [self._spans[index][:2] for index in range(first, end)]
        check_row_size(sum(end - start for start, end in ranges), self._limits)
        return ranges


def _split_name(name: str) -> tuple[str, str]:
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix


def _scan(file: DataFile) -> Iterator[Span]:
    rows: list[list[list[int]]] = []
    latest: dict[str, tuple[list[list[int]], set[str]]] = {}
    try:
        with file.open() as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                key, suffix = _split_name(member.name)
                if member.isdir() or not suffix or posixpath.basename(member.name).startswith("."):
                    continue
                if key not in latest or suffix in latest[key][1]:  # a name that comes again starts another row
                    latest[key] = ([], set())
                    rows.append(latest[key][0])
                spans, suffixes = latest[key]
                suffixes.add(suffix)
                end = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
                if spans and spans[-1][1] == member.offset:
                    spans[-1][1] = end
                else:
                    spans.append([member.offset, end])
            # tarfile takes a missing or damaged header for the end of the archive.
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header and no end mark at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise DataError(f"{file.name} is cut short, damaged or not a tar file ({error}). Fetch it again.") from error
    for number, spans in enumerate(rows, 1):
        for start, end in spans:
            yield start, end, number


def _row_of(members: dict[str, bytes], limits: Limits) -> dict[str, Any]:
    """Each member is a column named by its suffix; so are the JSON member's keys, and the media by their kind."""
    row: dict[str, Any] = {}
    media: dict[str, dict[str, Any]] = {}
    by_name: dict[str, Any] = {}
    for name in sorted(members, key=_natural_order):
        row[WEBDATASET_KEY], suffix = _split_name(name)
        extension = suffix.rpartition(".")[2].lower()
        value: Any = members[name]
        if extension == "json":
            value = parse_json(value, limits, name)
        elif extension in _TEXT_EXTENSIONS:
            try:
                value = io.TextIOWrapper(io.BytesIO(value), "utf-8-sig").read().rstrip()
            except UnicodeDecodeError:
                raise BadSampleError(f"{name} is not UTF-8 text.") from None
        elif extension in KIND_OF_EXTENSION:
            value = {"bytes": value, "path": name}
            media.setdefault(KIND_OF_EXTENSION[extension], {})[name] = value
            by_name |= dict.fromkeys((name, posixpath.basename(name), suffix), value)
        row[suffix.lower()] = value
    described = row.get("json")
    row = (described if isinstance(described, dict) else {"messages": described} if described else {}) | row
    if "txt" in row:
        row["text"] = row["txt"]
    for kind, columns in MEDIA_COLUMNS.items():
        if kind in media:
            # The JSON may list the members, which gives their order. Any other name is where the media once lay.
            listed = [_with_members(row.pop(column), by_name) for column in columns if row.get(column)]
            found = list(media[kind].values())
            row[kind] = listed[0] if listed and listed[0] is not None else found[0] if len(found) == 1 else found
    if "image" in media and "video" not in media:
        for column in MEDIA_COLUMNS["video"]:
            if row.get(column) and (frames := _with_members(row[column], by_name)) is not None:
                row[column] = frames
                row.pop("image", None)
    return row


def _with_members(names: Any, by_name: dict[str, Any]) -> Any:
    """`names` with each replaced by that member, or None if any is not a member's."""
    if isinstance(names, list):
        found = [_with_members(name, by_name) for name in names]
        return None if None in found else found
    return by_name.get(names) if isinstance(names, str) else None


def _natural_order(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
