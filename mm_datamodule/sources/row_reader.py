"""From a stored row to a parsed one, with all that a dataset's options draw for it.

A draw follows what the row says, and not its place or its unread columns. So the index, every epoch and every rank see
one result, and a row keeps its id when the data is sorted or cleaned.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.media.access import Archive
from mm_datamodule.media.reach import check_reach
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.parsing.rows import RowParser
from mm_datamodule.sources.parsing.whole_dataset import WholeDataset
from mm_datamodule.sources.user_code.transform import RowTransform, comparable
from mm_datamodule.storage.files import split_query
from mm_datamodule.types.conversation import Conversation, EncodedRow, ParsedRow
from mm_datamodule.types.text import unsigned

_MOST_PARSERS = 4096


@dataclass(frozen=True, kw_only=True)
class MediaPlace:
    """Where the media of one data file's rows lie."""

    folder: str
    archive: Archive | None = None  # the zip or tar file that `folder` names
    reach: tuple[str, ...] | None = None  # for rows from a remote source, the only local folders that they may name


class RowReader:
    """Transforms a stored row, and parses it with the prefix and the system prompt that are drawn for it."""

    def __init__(
        self, spec: DatasetSpec, place: MediaPlace, transform: RowTransform | None, dataset: WholeDataset
    ) -> None:
        self._spec, self._place, self._transform, self._dataset = spec, place, transform, dataset
        self._parsers: dict[tuple[str, str | None], RowParser] = {}
        # A row may have no question but its prefix, so before the draw it is parsed with one that is not empty.
        self._usual = self._parser_with(max(spec.prefixes, default=spec.prefix), spec.system_prompt)

    def read(self, stored: Any, number: int) -> ParsedRow | None:
        """Return None for a row that is left out. `number` is for messages: it counts from 0, before `skip`."""
        if self._transform and (stored := self._transform(stored, number)) is None:
            return None
        spec, parsed = self._spec, self._usual.parse(stored)
        if (spec.prefixes or spec.system_prompts) and isinstance(parsed, Conversation):
            seed = _seed(parsed, self._place.folder)
            prefix = _draw(spec.prefixes, b"prefix", seed) or spec.prefix
            system_prompt = _draw(spec.system_prompts, b"system_prompt", seed) or spec.system_prompt
            parsed = self._parser_with(prefix, system_prompt).parse(stored)
        if self._place.reach is not None and isinstance(parsed, Conversation):
            check_reach(parsed, self._place.reach)
        return parsed

    def seed_of(self, transformed: Any) -> int | None:
        """Return None if the row cannot be used, or a filter leaves it out."""
        try:
            parsed = self._usual.parse(transformed)
        except (BadSampleError, AmbiguousRowError):
            return None
        return None if parsed is None else _seed(parsed, self._place.folder)

    def _parser_with(self, prefix: str, system_prompt: str | None) -> RowParser:
        if (prefix, system_prompt) not in self._parsers:
            if len(self._parsers) >= _MOST_PARSERS:
                self._parsers.clear()
            drawn, place = replace(self._spec, prefix=prefix, system_prompt=system_prompt), self._place
            self._parsers[prefix, system_prompt] = RowParser(drawn, place.folder, place.archive, self._dataset)
        return self._parsers[prefix, system_prompt]


def transform_of(spec: DatasetSpec, place: MediaPlace) -> RowTransform | None:
    """Return the dataset's transform, if it has one. A row's seed does not depend on the other rows."""
    if spec.transform is None:
        return None
    return RowTransform(spec.transform, spec, RowReader(spec, place, None, WholeDataset(spec)).seed_of)


def _seed(row: ParsedRow, media_dir: str) -> int:
    """The media count too. Otherwise all the images of one class would get one prompt, which would tell it."""
    if isinstance(row, EncodedRow):
        return xxh3_64_intdigest(ascii(np.ravel(row.fields["input_ids"]).tolist()).encode())
    texts = [message.texts() for message in row.messages]
    media = [(_as_written(item.source, media_dir), item.start, item.end) for item in row.media]
    others = tuple(_seed(other, media_dir) for other in row.others) or (None,)
    return xxh3_64_intdigest(ascii((texts, media, *others)).encode())


def _as_written(source: Any, media_dir: str) -> Any:
    """Parsing opens no file, so a file stands as its path below media_dir."""
    if isinstance(source, tuple):
        return [_as_written(frame, media_dir) for frame in source]
    if not isinstance(source, str):
        return comparable(source)
    return unsigned(source).removeprefix(unsigned(split_query(media_dir)[0]).rstrip("/") + "/")


def _draw(texts: tuple[str, ...], option: bytes, seed: int) -> str:
    """Changing this, or the seeds, would change the samples of runs that are under way."""
    return texts[xxh3_64_intdigest(option, seed) % len(texts)] if texts else ""
