"""A split that is streamed: it has no index, so its steps are known only as they are made."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

from mm_datamodule.encoding.families import Family
from mm_datamodule.errors import DataError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.selection import Part, SelectedShare
from mm_datamodule.mixture import RowSet
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.row_list import counts_from_text
from mm_datamodule.run.split import OpenSplit, saved_progress
from mm_datamodule.run.stream_progress import EpochStart, StreamProgress
from mm_datamodule.run.stream_rows import RowStream
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaKind

_PROGRESS_KEPT = 4  # a Trainer reads ahead, so the newest may be of a step that is not yet complete
_ROWS_COMPARED = 16
_SAMPLE_TEXT = "The tokenizers' merges differ in 12345 ways:\n\n    naïve_café(x) 你好!"


class StreamedSplit(OpenSplit):
    steps = None
    _shared: tuple[StreamProgress, ...] = ()  # the latest that the ranks have told each other
    _saved_start: EpochStart | None = None

    def checks(self, report: Path | None) -> Iterator[Callable[[], object]]:
        yield lambda: (self.rows, self.step_limit, self.left_out)
        yield partial(self.configured.encoder.check_mixable, [dataset.options for dataset in self.datasets])
        yield from (dataset.check_media_dir for dataset in self.datasets if not dataset.source.iterable)
        yield lambda: self.digests

    @cached_property
    def rows(self) -> RowStream:
        return RowStream(self.selection, self.configured.plan_settings(self.name))

    def start_of(self, epoch: int) -> EpochStart:
        if self._saved_start and self._saved_start["epoch"] == epoch:
            return self._saved_start
        return EpochStart(epoch=epoch, step=0, left_out=self.left_out.texts, rows=None)

    def rows_from(self, start: EpochStart) -> RowStream:
        if start["rows"] is None:
            return self.rows
        parts = tuple(
            Part(dataset=number, rows=RowSet.of(plane), repeats=2**bit)
            for number, texts in enumerate(start["rows"])
            for bit, plane in enumerate(counts_from_text(texts, len(self.datasets[number].source)).planes)
        )
        selection = replace(self.selection, shares=(SelectedShare(name="the epoch's rest", weight=None, parts=parts),))
        settings = replace(self.configured.plan_settings(self.name), samples_per_epoch=None, temperature=1.0)
        return RowStream(selection, settings)

    @property
    def media_kinds(self) -> tuple[MediaKind, ...]:
        rules = self.configured.encoder.rules
        return tuple(rules.modalities) if isinstance(rules, Family) else ()

    @cached_property
    def digests(self) -> dict[str, dict[str, str]]:
        return {dataset.name: {"rows": digest(repr(self._identity(dataset)))} for dataset in self.datasets}

    @cached_property
    def encoding_settings(self) -> dict[str, Any]:
        """What decides the rows' lengths, and so the packs. With no index, no token counts stand for it.

        Nothing here names a library's version or follows its formats, so an upgrade alone changes none of it.
        """
        encoder = self.configured.encoder
        if not isinstance(family := encoder.rules, Family):
            return {"the tokenizer's fingerprint": None}
        tokenizer = family.tokenizer
        vocabulary = sorted(tokenizer.get_vocab().items()), tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
        budgets = [
            {name: float(value) for name, value in vars(budget).items() if value is not None}
            for dataset in self.datasets
            for budget in (dataset.options.image, dataset.options.video)
        ]
        return {
            "the tokenizer's fingerprint": _fingerprint(vocabulary),
            "the chat template's fingerprint": _fingerprint(family.processor.chat_template or tokenizer.chat_template),
            "the media budgets' fingerprint": _fingerprint(budgets),
            "train_on": encoder.train_on,
            "media_tokens' fingerprint": _fingerprint(repr(counts)) if (counts := family.some_counts()) else None,
        }

    @property
    def ordering(self) -> dict[str, Any]:
        """A stream is sharded over all ranks' workers, and nodes with unlike cores get unlike numbers by default."""
        return super().ordering | {"ranks": self.ranks.count, "num_workers": self.workers} | self.encoding_settings

    def saved(self, epoch: int, step: int, total_steps: int) -> dict[str, Any]:
        """Return the stream's entries in the state of a run that has completed `step` steps of `epoch`.

        The progress is an earlier step's, which every rank has whether or not it has read ahead. No rank is asked.
        """
        entries = {"epoch_start": self.start_of(epoch) if step else None, "progress": self.progress_at(epoch, step - 1)}
        if not self.holds_rows_out:
            return entries
        sides = replace(self.progress, total_steps=total_steps)
        datasets = tuple(replace(one, has_counted_all=False) for one in sides.datasets)
        return entries | {"rows": sides.plain_rows(), "now": replace(sides, datasets=datasets).plain_counts()}

    def set_up_like(self, state: Mapping[str, Any]) -> Self:
        """Take over its number of workers unless the user has set one."""
        split = self.reopened(saved_progress(state) or Progress())
        if self.settings.num_workers is None:
            split.workers = state["settings"].get("num_workers", self.workers)
        return split

    def resumed(self, state: Mapping[str, Any]) -> Self:
        split = self.set_up_like(state)
        split._shared = (state["progress"],) if state["progress"] else ()
        split._saved_start = state["epoch_start"]
        return split

    def continued(self, state: Mapping[str, Any]) -> Self:
        raise NotImplementedError('The settings refuse on_changed_data="continue" for a stream.')

    def progress_at(self, epoch: int, step: int) -> StreamProgress | None:
        """Return the latest that is not past this step."""
        passed = (one for one in self._shared if one["epoch"] == epoch and one["step"] <= step)
        return max(passed, key=lambda one: one["step"], default=None)

    def add_progress(self, progress: StreamProgress) -> None:
        self._shared = (*self._shared, progress)[-_PROGRESS_KEPT:]

    def row_counts(self, dataset: str) -> tuple[int | None, int]:
        [source] = [one.source for one in self.datasets if one.name == dataset]
        return None if source.iterable else len(source), 0

    def summary(self) -> str:
        return "The data is streamed, so the steps of an epoch are not known ahead."

    def _identity(self, dataset: OpenDataset) -> object:
        """Return what must be the same on every rank. Workers take turns at an iterable's rows, so those count."""
        if not dataset.source.iterable:
            spec, count = dataset.source.spec, len(dataset.source)
            return (count, _first_layouts(dataset)) if spec.transform or spec.prefixes or spec.system_prompts else count
        if self.ranks.count == 1 and self.workers <= 1:
            return None
        if (layouts := _first_layouts(dataset)) != _first_layouts(dataset):
            raise DataError(
                f"Dataset {dataset.name!r} gives other rows each time, so shards would repeat some and lose others. "
                "Seed its generator, or shuffle with the global ones, which are seeded for it."
            )
        return layouts


def _fingerprint(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True), length=8)


def _first_layouts(dataset: OpenDataset) -> list[object]:
    """Rows are compared by their tokens, since the paths in them may differ from node to node."""
    rows = [row for _, row in islice(dataset.source.stream(0, 1), _ROWS_COMPARED)]
    layouts = dataset.encoder.measure(
        [row for row in rows if isinstance(row, Conversation | EncodedRow)], dataset.options
    )
    return [None if isinstance(layout, Exception) else layout for layout in layouts]
