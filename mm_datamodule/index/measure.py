"""Measuring rows from their text and their media's headers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.encoding.encoder import EncodeOptions, Encoder
from mm_datamodule.errors import AmbiguousRowError, BadSampleError, DataError, MediaError, MissingMediaError
from mm_datamodule.index.numbers import MeasuredRow, RowIndex
from mm_datamodule.index.prefix_hashes import SampleHashes, hash_group, hash_row, turn_tokens
from mm_datamodule.index.row_ids import RowIdentifier, RowIdentity, has_decoded_media
from mm_datamodule.mixture.spec import where_option_goes
from mm_datamodule.sources import Source
from mm_datamodule.sources.read_ahead import RowsAhead
from mm_datamodule.sources.source import result_or_error
from mm_datamodule.types.conversation import Conversation, MediaKind, ParsedRow
from mm_datamodule.types.layout import Layout
from mm_datamodule.types.notices import Notice, NoticeCounts

_BATCH_ROWS = 64  # enough for batched tokenising, and few enough for rows with embedded media
_SPOT_CHECK_ROWS = 32
_MISSING_FILES_THAT_SUGGEST_A_WRONG_FOLDER = 8


@dataclass(frozen=True)
class OpenDataset:
    """A source together with the way that its rows are encoded."""

    source: Source
    encoder: Encoder
    options: EncodeOptions

    @property
    def name(self) -> str:
        return self.source.spec.name

    @property
    def has_pairs(self) -> bool:
        """Whether each row has two samples: the chosen side of a preference pair, and the rejected one."""
        return self.source.spec.reads == "pairs"

    @property
    def has_groups(self) -> bool:
        """Whether each row's samples are never parted, as a pair's sides and a prompt's rated answers."""
        return self.source.spec.reads in ("pairs", "rated")

    def describe(self, row: int) -> str:
        file, number = self.source.locate(row)
        return f"{file}, row {number}"

    def measure(self, rows: Sequence[int]) -> RowIndex:
        notices = NoticeCounts()
        parts = []
        following = self._ahead(rows[:_BATCH_ROWS])
        for at in range(0, max(len(rows), 1), _BATCH_ROWS):
            current, following = following, self._ahead(rows[at + _BATCH_ROWS : at + 2 * _BATCH_ROWS])
            with current.in_use():
                measured, has_video = self._measure(rows[at : at + _BATCH_ROWS], current, notices)
            parts.append(RowIndex.from_rows(measured, has_video))
        return replace(RowIndex.join(parts), notices=notices)

    def layouts(self, rows: Sequence[ParsedRow]) -> list[list[Layout] | BadSampleError]:
        """Return the layouts of each row's samples. A row is bad if any of its samples is."""
        split: list[list[ParsedRow] | BadSampleError] = []
        for row in rows:
            try:
                split.append(self.encoder.parts(row, self.options))
            except BadSampleError as error:
                split.append(error)
        flat = [part for parts in split if isinstance(parts, list) for part in parts]
        measured = iter(self.encoder.measure(flat, self.options))
        return [
            parts if isinstance(parts, BadSampleError) else self._divided(row, parts, islice(measured, len(parts)))
            for row, parts in zip(rows, split, strict=True)
        ]

    def layouts_by_number(self, rows: Mapping[int, ParsedRow]) -> list[list[Layout] | BadSampleError]:
        """Return `layouts`. If a row stops the run, the error says which it is."""
        try:
            return self.layouts(list(rows.values()))
        except AmbiguousRowError as error:
            if len(rows) == 1:
                raise self.source.stop_at(min(rows), error) from None
        return [self.layouts_by_number({number: row})[0] for number, row in rows.items()]

    def _divided(
        self, row: ParsedRow, parts: list[ParsedRow], measured: Iterable[Layout | BadSampleError]
    ) -> list[Layout] | BadSampleError:
        layouts = _all_good(measured)
        if isinstance(layouts, BadSampleError):
            return layouts
        try:
            return self.encoder.divide(row, parts, layouts, self.options)
        except BadSampleError as error:
            return error

    def measured_parts(self, row: ParsedRow) -> list[tuple[ParsedRow, Layout]]:
        """Return what to encode for each of a row's samples, with its layout. This needs no index."""
        [layouts] = self.layouts([row])
        if isinstance(layouts, BadSampleError):
            raise layouts
        pieces = [layout.piece for layout in layouts if layout.piece]
        parts = self.encoder.pieces(row, pieces) if pieces else self.encoder.parts(row, self.options)
        return list(zip(parts, layouts, strict=True))

    def part(self, row: ParsedRow, number: int) -> ParsedRow:
        """Return what to encode for one of a row's samples. Of a row that is divided, give the piece itself."""
        if row.is_piece:
            return row
        if number >= len(parts := self.encoder.parts(row, self.options)):
            raise BadSampleError("it has changed since it was indexed, and now has fewer answers.")
        return parts[number]

    def reward(self, row: ParsedRow, part: int) -> float | None:
        if isinstance(row, Conversation) and row.reward is not None:
            return (row, *row.others)[part].reward
        return None

    def identify(self, number: int, row: ParsedRow, identifier: RowIdentifier | None = None) -> RowIdentity:
        """Raises MediaError. Rows that are read together may share an `identifier`."""
        is_random = has_decoded_media(row) and self._draws_media_at_random
        return (identifier or RowIdentifier(self.source.spec)).identify(row, number if is_random else None)

    @cached_property
    def _draws_media_at_random(self) -> bool:
        """Whether a user's Dataset augments its media. Their content then cannot stand for them."""

        def media_of(number: int) -> object:
            with suppress(BadSampleError):
                return (row := self.source.read(number)) and RowIdentifier(self.source.spec).identify(row).media
            return None

        return not self.source.iterable and any(media_of(row) != media_of(row) for row in self._spot_rows())

    def _spot_rows(self) -> list[int]:
        count = len(self.source)
        rows: list[int] = np.unique(np.linspace(0, count - 1, min(count, _SPOT_CHECK_ROWS), dtype=int)).tolist()
        return rows

    def check_media_dir(self) -> None:
        """Stop at once, and not after the whole index, if rows from all over the dataset lack their media."""
        rows = self._spot_rows()
        undivided = replace(self, options=replace(self.options, overlong="truncate"))  # which reads less of a long row
        with self._ahead(rows).in_use() as ahead:
            measured, *_ = undivided._measure(rows, ahead, NoticeCounts())
        missing = [(row, error) for row, error, *_ in measured if isinstance(error, MissingMediaError)]
        found = any(one.identity.media and not isinstance(one.samples, BadSampleError) for one in measured)
        if missing and not found and len(missing) >= min(len(rows), _MISSING_FILES_THAT_SUGGEST_A_WRONG_FOLDER):
            row, error = missing[0]
            raise DataError(
                f"Dataset {self.name!r}: none of the media files tried exists. {self.describe(row)}: {error}\n"
                "Set the dataset's media_dir to the folder that its rows' paths start from. "
                + where_option_goes("media_dir")
            )

    def _ahead(self, rows: Sequence[int]) -> RowsAhead:
        hashed: tuple[MediaKind, ...] = ("image", "audio") if self.options.with_content else ()
        return RowsAhead(((self.source, int(row)) for row in rows), whole=hashed)

    def _measure(self, rows: Sequence[int], ahead: RowsAhead, notices: NoticeCounts) -> tuple[list[MeasuredRow], bool]:
        """Return the rows' layouts and ids, and whether any has video."""
        parsed: dict[int, ParsedRow] = {}
        measured: list[MeasuredRow] = []
        for row in map(int, rows):
            content = result_or_error(partial(ahead.read, self.source), row)
            if content is None or isinstance(content, BadSampleError):
                measured.append(MeasuredRow(row, () if content is None else content))
            else:
                parsed[row] = content
        identifier = RowIdentifier(self.source.spec)
        for (row, content), layouts in zip(parsed.items(), self.layouts_by_number(parsed), strict=True):
            identity = RowIdentity()
            if not isinstance(layouts, MediaError):
                try:
                    identity = self.identify(row, content, identifier)
                except BadSampleError as error:
                    layouts = layouts if isinstance(layouts, BadSampleError) else error
            measured.append(MeasuredRow(row, layouts, self._prefix_hashes(layouts), identity))
            if found := notices_of(content, layouts):
                notices.add(row, found)
        conversations = [content for content in parsed.values() if isinstance(content, Conversation)]
        has_video = any(item.kind == "video" for content in conversations for item in content.all_media)
        return measured, has_video

    def _prefix_hashes(self, layouts: list[Layout] | BadSampleError) -> Sequence[SampleHashes]:
        if isinstance(layouts, BadSampleError) or not self.options.with_content:
            return ()
        hash_all = hash_group if self.has_groups else hash_row
        return hash_all([(layout, layout.content) for layout in layouts if layout.content], self._is_turn_token)

    @cached_property
    def _is_turn_token(self) -> NDArray[np.bool_]:
        return turn_tokens(self.encoder.tokenizer)


def _all_good(measured: Iterable[Layout | BadSampleError]) -> list[Layout] | BadSampleError:
    layouts = []
    for layout in list(measured):
        if isinstance(layout, BadSampleError):
            return layout
        layouts.append(layout)
    return layouts


def notices_of(row: ParsedRow | None, layouts: Sequence[Layout] | BadSampleError) -> tuple[Notice, ...]:
    """Return the parser's notices and the encoder's. A bad row has its cause, and needs none."""
    if row is None or isinstance(layouts, BadSampleError):
        return ()
    notices = (*row.notices, *(notice for layout in layouts for notice in layout.notices))
    return notices if len(layouts) == 1 else tuple(dict.fromkeys(notices))
