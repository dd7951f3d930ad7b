"""The rows of one pass over a mixture with no index, shared out so that no two shards get the same one."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.row_ids import NO_ID
from mm_datamodule.index.selection import Part, SelectedShare, Selection
from mm_datamodule.planning import PlanSettings
from mm_datamodule.run.stream_draws import Draws
from mm_datamodule.sources.read_ahead import RowsAhead
from mm_datamodule.sources.source import result_or_error
from mm_datamodule.types.conversation import ParsedRow
from mm_datamodule.types.layout import Layout

_REMOTE_ROWS_AT_ONCE = 64


class StreamedRow(NamedTuple):
    dataset: OpenDataset
    number: int
    content: ParsedRow | BadSampleError | None
    layouts: list[Layout] | BadSampleError  # of its samples
    id: int


def id_of(dataset: OpenDataset, number: int, content: ParsedRow | BadSampleError | None) -> int:
    """A row with unreadable media has none. It is reported as it is measured or loaded."""
    if content is not None and not isinstance(content, BadSampleError):
        with suppress(BadSampleError):
            return dataset.identify(number, content).id
    return NO_ID


def iterable_seed(seed: int = 0, epoch: int = 0, repeat: int = 0) -> int:
    """The defaults are those of evaluation."""
    return random.Random(f"{seed} {epoch} {repeat}").getrandbits(32)


def _measured(dataset: OpenDataset, number: int, content: ParsedRow | BadSampleError | None) -> StreamedRow:
    if content is None or isinstance(content, BadSampleError):
        return StreamedRow(dataset, number, content, [] if content is None else content, NO_ID)
    [layouts] = dataset.layouts_by_number({number: content})
    return StreamedRow(dataset, number, content, layouts, id_of(dataset, number, content))


class RowStream:
    """Gives each shard, which is one worker of one rank, its own rows of an epoch.

    If all datasets have row numbers, any place of the epoch can be read at once. With an iterable dataset the sizes are
    unknown, so each row's dataset is drawn by weight. A weighted pass then ends when one dataset runs out, since going
    on would either bend the weights or repeat rows.
    """

    def __init__(self, selection: Selection, settings: PlanSettings) -> None:
        self._datasets, self._shares, self._settings = selection.datasets, selection.shares, settings
        self.can_seek = not any(dataset.source.iterable for dataset in self._datasets)
        self._weighted = self._shares[0].weight is not None
        if self.can_seek:
            self._draws = Draws(self._shares, settings)
            return
        if not self._weighted and settings.temperature != 1:
            raise ConfigError("temperature needs weights, since an iterable dataset has no size to start from.")
        each_once = replace(settings, samples_per_epoch=None, temperature=1.0)
        self._draws_of_part = {
            part: Draws([SelectedShare(name=self._datasets[part.dataset].name, weight=None, parts=(part,))], each_once)
            for share in self._shares
            for part in share.parts
            if part.rows is not None
        }

    def rows(self, epoch: int, shard: int, shards: int, places: Iterator[int]) -> Iterator[StreamedRow]:
        """Yield the rows at these rising places of the shard. Unless it `can_seek`, they must be all its places."""
        if self.can_seek:
            return self._read(self._draws.rows(epoch, shard, shards, places))
        settings = self._settings
        epoch = epoch if settings.shuffle else 0
        rng = random.Random(f"{settings.seed} {epoch} {shard}")
        streams = [
            _interleave([self._part(part, epoch, shard, shards) for part in share.parts], None, rng)
            for share in self._shares
        ]
        heaviest = max(share.weight or 1 for share in self._shares)  # so that no power overflows
        weights = [((share.weight or 1) / heaviest) ** (1 / settings.temperature) for share in self._shares]
        rows = _interleave(streams, weights if self._weighted else None, rng)
        if settings.samples_per_epoch is None:
            return rows
        return islice(rows, len(range(shard, settings.samples_per_epoch, shards)))

    def _part(self, part: Part, epoch: int, shard: int, shards: int) -> Iterator[StreamedRow]:
        dataset = self._datasets[part.dataset]
        if part.rows is not None:
            yield from self._read(self._draws_of_part[part].rows(epoch, shard, shards, count()))
            return
        for repeat in range(part.repeats):
            empty, seed = True, iterable_seed(self._settings.seed, epoch, repeat)
            for number, content in dataset.source.stream(shard, shards, seed):
                empty = False
                yield _measured(dataset, number, content)
            if empty:  # its other repeats would be too
                return

    def _read(self, drawn: Iterator[tuple[int, int]]) -> Iterator[StreamedRow]:
        """Rows that may be remote are fetched many at a time, with the headers of their media."""
        at_once = _REMOTE_ROWS_AT_ONCE if any(dataset.source.may_be_remote for dataset in self._datasets) else 1
        while some := [(self._datasets[number], row) for number, row in islice(drawn, at_once)]:
            with RowsAhead(((dataset.source, row) for dataset, row in some), whole=()).in_use() as ahead:
                rows = [_measured(one, row, result_or_error(partial(ahead.read, one.source), row)) for one, row in some]
            yield from rows


def _interleave(
    streams: list[Iterator[StreamedRow]], weights: Sequence[float] | None, rng: random.Random
) -> Iterator[StreamedRow]:
    """With weights, until one stream ends; without, evenly until all have."""
    while streams:
        [stream] = rng.choices(streams, weights)
        if (row := next(stream, None)) is not None:
            yield row
        elif weights:
            return
        else:
            streams.remove(stream)
