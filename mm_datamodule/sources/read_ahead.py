"""Reading a batch of rows with all their remote bytes fetched at once: the rows themselves, and then their media.

Rows are parsed, transformed and decoded in the caller's thread. A dataset with nothing remote is not touched here.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Self, TypeAlias

from mm_datamodule.errors import BadSampleError, UserError
from mm_datamodule.media.access import request_for
from mm_datamodule.sources.containers.data_file import extension_of
from mm_datamodule.sources.source import Source
from mm_datamodule.storage.prefetch import Prefetcher
from mm_datamodule.types.conversation import Conversation, MediaItem, MediaKind, ParsedRow

Row: TypeAlias = tuple[Source, int]

_WHOLE_BYTES = 16 * 2**20  # the rest of a larger file is fetched when it is read
_IMAGE_HEADER_BYTES = 96 * 2**10  # a camera's JPEG has up to 64 KiB of EXIF before its size
_CLIP_HEADER_BYTES = 256 * 2**10
_HEADER_IS_NOT_ENOUGH = (".png", ".webp", ".avif", ".tif", ".tiff")  # the size or the orientation may lie at the end


class RowsAhead:
    """Making one starts the requests, so the next batch's can be under way while this one is worked on.

    Media of the kinds in `whole` will be decoded or hashed. The others are fetched only as far as their headers.
    """

    def __init__(self, rows: Iterable[Row], *, whole: Collection[MediaKind]) -> None:
        self._whole = whole
        self._prefetcher = Prefetcher()
        self._parsed: dict[Row, ParsedRow | Exception | None] = {}
        self._on_their_way: list[Row] = []
        for row in dict.fromkeys(row for row in rows if row[0].may_be_remote):
            if self._request_row(*row):
                self._on_their_way.append(row)
            else:
                self._parse(row)

    def add_parsed(self, parsed: ParsedRow | None) -> None:
        """Fetch the media of a row that has been read."""
        if isinstance(parsed, Conversation):
            for item in parsed.all_media:
                for source in item.source if isinstance(item.source, tuple) else [item.source]:
                    with suppress(UserError):  # it comes again if the item is opened
                        if isinstance(source, str) and (request := request_for(source, self._bytes_of(item, source))):
                            self._prefetcher.add(request)

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        """Within the block, `read` and the opening of media take what was fetched. Afterwards it is dropped."""
        with closing(self), self._prefetcher.answering():
            for row in self._on_their_way:
                if not self._parse(row):
                    break
            yield self

    def read(self, source: Source, number: int) -> ParsedRow | None:
        """Return or raise what `source.read(number)` does."""
        if (source, number) not in self._parsed:
            return source.read(number)
        if isinstance(parsed := self._parsed[source, number], Exception):
            raise parsed
        return parsed

    def close(self) -> None:
        self._prefetcher.close()

    def _request_row(self, source: Source, number: int) -> bool:
        """Return whether the row has to wait for a server."""
        try:
            requests = source.requests_for(number)
        except UserError:  # it comes again when the row is read
            return True
        for request in requests:
            self._prefetcher.add(request)
        return bool(requests)

    def _parse(self, row: Row) -> bool:
        """Return whether the reader will get past this row."""
        try:
            parsed = self._parsed[row] = row[0].read(row[1])
        except Exception as error:  # it is raised when the row's turn comes
            self._parsed[row] = error
            return isinstance(error, BadSampleError)
        self.add_parsed(parsed)
        return True

    def _bytes_of(self, item: MediaItem, location: str) -> int:
        """Return how much of one of the item's files is likely to be read."""
        if item.kind == "image" or isinstance(item.source, tuple):
            is_whole = "image" in self._whole or extension_of(location) in _HEADER_IS_NOT_ENOUGH
            return _WHOLE_BYTES if is_whole else _IMAGE_HEADER_BYTES
        is_whole = item.kind in self._whole and item.start is None and item.end is None
        return _WHOLE_BYTES if is_whole else _CLIP_HEADER_BYTES
