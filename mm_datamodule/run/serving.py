"""Chooses the budgets with which a run's processor is exported, and says where it cannot match the training data."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mm_datamodule.encoding.export.processor import Example, ServedProcessor
from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.split_index import SplitIndex
from mm_datamodule.planning.steps import keys_of
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.sources.source import StreamedRow, result_or_error
from mm_datamodule.types.conversation import MEDIA_KINDS, Conversation, MediaKind

_SAMPLES_OF_A_KIND = 32
_STREAMED_ROWS = 256  # of each dataset
# A kind that the data has, about how many of each dataset's samples hold it, and some of its items
_Media = tuple[MediaKind, Counter[str], list[Example]]


class ProcessorExport:
    """Where the datasets' budgets differ, those of the dataset with the most such media are exported."""

    def __init__(self, train: OpenSplit) -> None:
        encoder, settings = train.configured.encoder, train.settings
        if not isinstance(encoder.rules, Family):
            raise ConfigError("There is no processor to save. Set model_name_or_path or processor.")
        options = EncodeOptions(image=settings.image, video=train.configured.video_budget)
        if all(dataset.options.end_token == "none" for dataset in train.datasets):
            options = replace(options, end_token="none")
        self._conflicts: list[str] = []
        examples: dict[MediaKind, list[Example]] = {}
        media = _indexed_media(train.index) if isinstance(train, PlannedSplit) else _streamed_media(train)
        for kind, counts, found in media:
            examples[kind] = found
            budgets = {name: getattr(dataset.options, kind, None) for name, dataset in _named(train, counts).items()}
            chosen = counts.most_common(1)[0][0]
            if kind != "audio":
                budget: dict[str, Any] = {kind: budgets[chosen]}
                options = replace(options, **budget)
            if others := [name for name in budgets if budgets[name] != budgets[chosen]]:
                self._conflicts.append(
                    f"It holds one {kind} budget, which is that of dataset {chosen!r}, and {others[0]!r} has another. "
                    f"To have one for all, set `{kind}` on the DataModule alone."
                )
        self._served = ServedProcessor(encoder.rules, encoder.train_on, options, examples)

    def warn_of_differences(self) -> None:
        if found := [*self._conflicts, *self._served.differences()]:
            listed = "".join(f"\n  {sentence}" for sentence in found)
            warnings.warn(
                f"The exported processor will not give all the tokens that training does.{listed}", stacklevel=1
            )

    def save(self, folder: str | Path) -> None:
        self._served.processor.save_pretrained(folder)

    def end_token_id(self) -> int | None:
        return self._served.end_token_id()


def _named(train: OpenSplit, names: Counter[str]) -> dict[str, OpenDataset]:
    return {dataset.name: dataset for dataset in train.datasets if dataset.name in names}


def _indexed_media(index: SplitIndex) -> Iterator[_Media]:
    for kind in MEDIA_KINDS:
        if len(samples := index.notable_with(kind)):
            holders = index.datasets_with(kind)
            counts = Counter({index.datasets[n].name: index.statistics[n].with_media[kind] for n in holders})
            places, examples = [int(samples["media_tokens"].argmax()), *_spread(len(samples), _SAMPLES_OF_A_KIND)], []
            for key in keys_of(samples[np.unique(places)]):
                dataset = index.datasets[key.dataset]
                examples += _examples(dataset, [(key.row, result_or_error(dataset.source.read, key.row))], kind)
            yield kind, counts, examples


def _streamed_media(train: OpenSplit) -> Iterator[_Media]:
    streamed = [(one, _some_rows(one)) for one in train.datasets]
    for kind in MEDIA_KINDS:
        counts, examples = Counter[str](), []
        for dataset, rows in streamed:
            if found := _examples(dataset, rows, kind):
                counts[dataset.name] = len(found) * (1 if dataset.source.iterable else len(dataset.source) // len(rows))
                examples += found[:_SAMPLES_OF_A_KIND]
        if counts:
            yield kind, counts, examples


def _some_rows(dataset: OpenDataset) -> list[StreamedRow]:
    source = dataset.source
    if source.iterable:
        return list(islice(source.stream(0, 1), _STREAMED_ROWS))
    return [(row, result_or_error(source.read, row)) for row in _spread(len(source), _STREAMED_ROWS)]


def _spread(count: int, most: int) -> list[int]:
    places: list[int] = np.linspace(0, count - 1, min(count, most), dtype=int).tolist()
    return places


def _examples(dataset: OpenDataset, rows: list[StreamedRow], kind: MediaKind) -> list[Example]:
    """Return each row's first item of this kind."""
    media = ((number, row.media) for number, row in rows if isinstance(row, Conversation))
    firsts = ((number, next((item for item in items if item.kind == kind), None)) for number, items in media)
    return [Example(item, dataset.describe(number)) for number, item in firsts if item is not None]
