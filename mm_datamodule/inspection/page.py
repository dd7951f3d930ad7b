"""The report's HTML page: its template, and the numbers behind the pictures that it draws."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mm_datamodule.index.split_index import SplitIndex
from mm_datamodule.inspection.display import one_line
from mm_datamodule.planning import PlanSettings, Steps
from mm_datamodule.planning.arrays import round_up
from mm_datamodule.planning.steps import SampleKey, keys_of
from mm_datamodule.types.conversation import MEDIA_KINDS
from mm_datamodule.types.text import printable

_BINS = 36
_MOST_PACKS = 12
_MOST_SAMPLES = 2000  # no further pack is drawn once this many samples are


def render_page(**variables: object) -> str:
    """Fill in the template. Every value is escaped, and its control characters are spelt out."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"one_line": one_line, "thousands": "{:,}".format, "percent": "{:.{}%}".format}
    return environment.get_template("report.html.jinja").render(variables)


class LengthBin(NamedTuple):
    shortest: int
    longest: int
    samples: int
    by_dataset: list[int]


class DrawnSample(NamedTuple):
    dataset: int
    title: str
    left: float  # this and `width` are shares of the budget
    width: float
    spans: list[tuple[str, float, float]]  # a kind of media or "label", with left and width as shares of the sample


class Pictures:
    """Works out the pictures that need the plan. It reads rows, so it waits until a page asks."""

    def __init__(self, index: SplitIndex, plan: Steps, settings: PlanSettings) -> None:
        self._index, self._plan, self._settings = index, plan, settings

    def __deepcopy__(self, memo: object) -> "Pictures":
        return self  # `asdict` copies every field of a report, and the index may be very large

    def length_histogram(self) -> list[LengthBin]:
        """Count samples by length. The scale is logarithmic, since a few are usually far longer than the rest."""
        lengths, datasets = self._plan.samples["length"], self._plan.samples["dataset"]
        edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(np.int64))
        counts = np.zeros((len(edges) - 1, len(self._index.datasets)), np.int64)
        np.add.at(counts, (np.searchsorted(edges, lengths, "right") - 1, datasets), 1)
        return [LengthBin(edges[n], edges[n + 1] - 1, sum(own), own) for n, own in enumerate(counts.tolist())]

    def first_packs(self) -> Iterator[list[DrawnSample]]:
        plan, settings = self._plan, self._settings
        for number in range(min(_MOST_PACKS, len(plan.costs))):
            if plan.offsets[number] > _MOST_SAMPLES:
                break
            keys = keys_of(plan.samples_of(number))
            lengths = np.array([key.length - key.shared for key in keys], np.int64)
            if settings.batching == "pack":
                slots = lengths + settings.separator
            else:
                slots = round_up(np.full_like(lengths, lengths.max(initial=0)), settings.pad_to_multiple_of)
            yield list(map(self._drawn, keys, slots.cumsum() - slots))

    def _drawn(self, key: SampleKey, start: int) -> DrawnSample:
        """Draw the tokens that the sample computes itself."""
        dataset, length, budget = self._index.datasets[key.dataset], key.length - key.shared, self._settings.budget
        file, row = dataset.source.locate(key.row)
        measured = dataset.measure([key.row])
        spans = [(MEDIA_KINDS[kind], a, b) for part, a, b, kind in measured.media_spans.tolist() if part == key.part]
        spans += [("label", a, b) for part, a, b in measured.label_spans.tolist() if part == key.part]
        spans = [(kind, a - key.shared, b - key.shared) for kind, a, b in spans if a >= key.shared]
        shared = f", after {key.shared:,} shared" if key.shared else ""
        return DrawnSample(
            dataset=key.dataset,
            title=f"{dataset.name}: {PurePath(file).name}, row {row}; {length:,} tokens{shared}",
            left=start / budget,
            width=length / budget,
            spans=[
                (kind, first / length, (min(end, length) - first) / length)
                for kind, first, end in spans
                if first < length
            ],
        )
