"""Chooses the micro-batches that are most likely to show a leak."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from mm_datamodule.batching.buffer import PackBuffer
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.inspection.display import row_location
from mm_datamodule.inspection.first_epoch import beginning_of
from mm_datamodule.inspection.totals import end_of_first_whole_epoch, spans_until
from mm_datamodule.loading.samples import SampleLoader, WantedSample
from mm_datamodule.planning.settings import check_integer
from mm_datamodule.planning.steps import Samples, keys_of
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.conversation import ParsedRow
from mm_datamodule.types.sample import Sample

_CANDIDATES = 1000  # how many micro-batches of each stage, or rows of each streamed dataset, are considered
_CANDIDATE_SAMPLES = 100_000
_BUFFER = 16  # how many streamed samples wait to be packed


class NamedSample(NamedTuple):
    sample: Sample
    where: str  # its file and row


def choose_packs(train: OpenSplit, count: int) -> list[list[NamedSample]]:
    """Return up to `count` micro-batches, each of two samples or more."""
    check_integer("packs", count, 1)
    if train.settings.collator is not None:
        raise ConfigError("Where your own collator puts each sample is not known, so its batches cannot be verified.")
    packs = _planned(train) if isinstance(train, PlannedSplit) else _streamed(train)
    if not (chosen := list(islice((pack for pack in packs if len(pack) > 1), count))):
        raise ConfigError(
            "No micro-batch held two samples, so there was nothing to compare, and nothing is verified. "
            "Raise micro_batch_size, or lower the media budgets."
        )
    return chosen


def _planned(train: PlannedSplit) -> Iterator[list[NamedSample]]:
    """Yield first the packs that bring a new kind of media, then a new dataset, and among those the most varied."""
    spans = list(spans_until(train, end_of_first_whole_epoch(train)))
    left: list[Samples] = []
    for span in spans:  # a later mixture may have other datasets and media
        plan = beginning_of(train, span, _CANDIDATE_SAMPLES // len(spans))
        left += map(plan.samples_of, np.flatnonzero(np.diff(plan.offsets) > 1)[:_CANDIDATES].tolist())
    left.sort(key=lambda pack: (len(np.unique(pack["shared"])), len(np.unique(pack["media_tokens"]))), reverse=True)
    kinds = [int(np.bitwise_or.reduce(pack["media_kinds"])) for pack in left]
    datasets = [set(pack["dataset"].tolist()) for pack in left]
    seen_kinds, seen_datasets = 0, set[int]()
    loader = SampleLoader(train.datasets, train.index.piece_reader(), train.configured.length_rules("train").max_length)
    while left:
        best = max(
            range(len(left)), key=lambda at: ((kinds[at] & ~seen_kinds).bit_count(), not datasets[at] <= seen_datasets)
        )
        seen_kinds |= kinds.pop(best)
        seen_datasets |= datasets.pop(best)
        loaded, _ = loader.load_all([WantedSample(key) for key in keys_of(left.pop(best))])
        yield [NamedSample(one.sample, row_location(one.info.file, one.info.row)) for one in loaded]


def _streamed(train: OpenSplit) -> Iterator[list[NamedSample]]:
    """Pack the first rows of the datasets, taking one from each in turn."""

    def samples(dataset: OpenDataset) -> Iterator[NamedSample]:
        for number, row in islice(dataset.source.stream(0, 1), _CANDIDATES):
            if row is not None and not isinstance(row, BadSampleError):
                with suppress(BadSampleError):
                    for part, _ in dataset.measured_parts(row)[:_BUFFER]:
                        yield _named(train, dataset, number, part)

    settings = train.configured.plan_settings("train")
    in_turn = chain.from_iterable(zip_longest(*map(samples, train.datasets)))
    usable = (named for named in in_turn if named is not None and named.sample.label_tokens)
    return PackBuffer(settings.longest_pack, _BUFFER, settings.separator).packs(usable, lambda named: len(named.sample))


def _named(train: OpenSplit, dataset: OpenDataset, number: int, row: ParsedRow) -> NamedSample:
    sample = dataset.encoder.encode(row, dataset.options, train.configured.length_rules("train").max_length)
    return NamedSample(sample, row_location(*dataset.source.locate(number)))
