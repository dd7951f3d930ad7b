"""`inspect_data`: a report of what a run will do with the data, worked out from the index alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from mm_datamodule.datamodule import MultimodalDataModule, imagined_run
from mm_datamodule.errors import UserError
from mm_datamodule.index.bad_rows import write_report
from mm_datamodule.inspection.dataset_figures import (
    COLUMNS,
    MOST_BAD_ROWS,
    DatasetFigures,
    count_rows,
    measure_datasets,
)
from mm_datamodule.inspection.display import Displayed, unwrapped
from mm_datamodule.inspection.epoch_figures import EpochFigures, Finding, measure_epoch
from mm_datamodule.inspection.features import feature_cache_notes
from mm_datamodule.inspection.first_epoch import FirstEpoch
from mm_datamodule.inspection.memory import MemoryFigures, in_units, memory_model
from mm_datamodule.inspection.overlap import repeated_media_notes, shared_media_notes
from mm_datamodule.inspection.page import Pictures, render_page
from mm_datamodule.inspection.run_figures import RUN_COLUMNS, Flag, RunFigures, measure_run
from mm_datamodule.inspection.sharing import is_quick_to_estimate, is_sharing
from mm_datamodule.inspection.tables import datasets_section, findings_table, run_section
from mm_datamodule.inspection.totals import totals_of_all_rows
from mm_datamodule.planning.settings import check_integer
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.model_limits import check_lengths, check_token_ids, rows_for_added_tokens
from mm_datamodule.run.planned_split import PADDED_INSTEAD, PlannedSplit
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.text import counted, printable

_STREAMED = (
    'With batching="stream" there is no index and no plan, so tokens, bad rows, steps, efficiency and balance are '
    'not known before the run. To measure the same data, inspect it with batching="pack".'
)
_COUNTED_AS_ONE = {
    "preference": ["In the tables, a pair counts as one sample, with the tokens and labels of both its sides."],
    "rated": ["A rated row counts as one sample, with the tokens and labels of all its answers."],
}
_NOT_ESTIMATED = (
    "What share_prefixes would save is not estimated, since that would index all these rows again. To have it, give "
    "--sharing-estimate, or inspect a smaller file of the same kind."
)
_UNPLANNED = "No epoch could be planned, so the samples and tokens are those of all usable rows, without weights."


@dataclass(frozen=True, kw_only=True, repr=False)
class DataReport(Displayed):
    """Printing a report shows tables. `as_dict` gives its figures, and `as_html` a page with pictures."""

    batching: str
    max_length: int
    micro_batch_size: int
    world_size: int  # data-parallel ranks
    share_by: str  # what the datasets' shares count
    datasets: tuple[DatasetFigures, ...]
    validation: tuple[DatasetFigures, ...]
    epoch: EpochFigures | None  # None if there is no plan
    problems: tuple[str, ...]  # each of them would stop fit
    notes: tuple[str, ...]
    run: RunFigures | None = None  # None without a plan, and if the run has neither a known end nor a schedule
    has_schedule: bool = False
    memory: MemoryFigures | None = None  # None without a plan, or without a config to build the model from
    _pictures: Pictures | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda pairs: {name: value for name, value in pairs if name != "_pictures"})

    def as_html(self) -> str:
        return render_page(
            report=self,
            settings_line=self._settings_line(),
            findings=self._findings(),
            sections=self._sections(),
            columns=COLUMNS,
            run_columns=RUN_COLUMNS,
            pictures=self._pictures,
        )

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [Text(self._settings_line(), "dim")]
        for title, datasets in self._sections().items():
            parts += ["", Text(title, "bold"), *datasets_section(datasets)]
        if self.run:
            parts += ["", Text(self.run.title(), "bold"), *run_section(self.run)]
        if findings := self._findings():
            parts += ["", findings_table(findings)]
        for note in self.notes:
            parts += ["", unwrapped(note) if "/" in note else Text(printable(note))]
        if self.problems:
            parts += ["", Text("fit would stop:", "bold red"), *map(unwrapped, self.problems)]
        return Group(*parts)

    def _settings_line(self) -> str:
        return (
            f"batching {self.batching}, max_length {self.max_length}, micro_batch_size {self.micro_batch_size}, "
            f"on {counted(self.world_size, 'rank')}"
        )

    def _findings(self) -> list[Finding]:
        first = self.epoch.findings(self.batching, self.world_size, self.has_schedule) if self.epoch else []
        memory = [Finding("Memory of a GPU", in_units(self.memory.peak), self.memory.remarks())] if self.memory else []
        return first + (self.run.findings() if self.run else []) + memory

    def _sections(self) -> dict[str, Sequence[DatasetFigures]]:
        shares = "" if self.datasets[0].share is None else f", with shares of {self.share_by.replace('_', ' ')}"
        when = "in the first epoch" if self.has_schedule else "per epoch"
        said = {(one.name, one.notices) for one in self.datasets}  # held-out rows have their whole dataset's notices
        validation = tuple(
            replace(one, notices=()) if (one.name, one.notices) in said else one for one in self.validation
        )
        sections = {f"Training, {when}{shares}": self.datasets, "Validation": validation}
        return {title: datasets for title, datasets in sections.items() if datasets}


def inspect_data(
    data: MultimodalDataModule,
    *,
    world_size: int = 1,
    accumulate_grad_batches: int = 1,
    limit_train_batches: int | float | None = None,
    max_steps: int | None = None,
    max_epochs: int | None = None,
    estimate_sharing: bool | None = None,
    tuner: Mapping[str, Any] | None = None,
    precision: str = "32-true",
    strategy: str | None = None,
) -> DataReport:
    """Report what `fit` would do with this data on `world_size` data-parallel ranks, with these Trainer flags.

    As long as the rows can be measured, errors that would stop `fit` are listed in `problems` instead of raised.
    `estimate_sharing` says what `share_prefixes` would save if it is off. That takes a second index, so by default it
    is done only for small data. Memory is estimated for a FineTuner with the arguments in `tuner`, under `precision`
    and a `strategy` that is "single", "ddp" or "fsdp".
    """
    flags: dict[Flag, int | None] = {"max_steps": max_steps, "max_epochs": max_epochs}
    ends = {flag: count for flag, count in flags.items() if count is not None and count != -1}
    for flag, count in ends.items():
        check_integer(flag, count, 0)
    run = imagined_run(data, Launch.imagined(world_size, accumulate_grad_batches, limit_train_batches))
    settings = run.configured.settings
    splits = [run.open("train"), *([run.open("val")] if settings.has("val") else [])]
    epoch, whole_run, pictures, needed = None, None, None, None
    problems = [problem for split in splits for problem in _problems(split)]
    planned = [split for split in splits if isinstance(split, PlannedSplit)]  # all of them, or none
    train = planned[0] if planned else None
    if train is None:
        datasets, notes = count_rows(splits[0].selection), [_STREAMED]
    elif (first := _first_epoch(train, problems)) is None:
        datasets, notes = _all_rows(train), [_UNPLANNED]
    else:
        estimate = is_quick_to_estimate(train) if estimate_sharing is None else estimate_sharing
        memory = memory_model(train, tuner or {}, precision, strategy, problems)
        datasets, epoch = measure_datasets(train, first.totals), measure_epoch(train, first, estimate, memory)
        whole_run = measure_run(train, first, ends, memory)
        pictures = Pictures(train.index, first.steps, train.plan_settings)
        heaviest = whole_run.heaviest if whole_run and whole_run.heaviest else epoch.heaviest
        needed = MemoryFigures.of(memory, heaviest.memory or 0) if memory else None
        notes = first.notes
        if estimate_sharing is None and not estimate and not is_sharing(train):
            notes += [*repeated_media_notes(train), _NOT_ESTIMATED]
        notes += feature_cache_notes(train, whole_run)
    validation: tuple[DatasetFigures, ...] = ()
    if settings.has("val"):
        validation = _all_rows(planned[1]) if planned else count_rows(splits[1].selection)
    if "val" in settings.mixtures and planned:
        notes += shared_media_notes(*planned)
    notes += [PADDED_INSTEAD] * (run.configured.batching != settings.batching)
    notes += _COUNTED_AS_ONE.get(settings.objective, [])
    return DataReport(
        batching=run.configured.batching,
        max_length=settings.max_length,
        micro_batch_size=settings.micro_batch_size,
        world_size=world_size,
        share_by=settings.weight_by,
        datasets=datasets,
        validation=validation,
        epoch=epoch,
        problems=tuple(dict.fromkeys(problems)),
        notes=(*(note for split in planned for note in _list_bad_rows(split)), *notes),
        run=whole_run,
        has_schedule=bool(settings.schedule),
        memory=needed,
        _pictures=pictures,
    )


def _problems(split: OpenSplit) -> Iterator[str]:
    """Run the checks that `fit` runs before its first step, but go on after one that fails."""
    checks = [split.check_context_parallel, *split.checks(report=None)]
    config: Any = split.configured.encoder.config  # of the model as it is stored
    if config is not None:
        rows = rows_for_added_tokens([split], config, config.get_text_config().vocab_size)
        checks += [partial(check_token_ids, split, config, rows), partial(check_lengths, split, config)]
    for check in checks:
        try:
            check()
        except UserError as error:
            yield str(error)


def _first_epoch(train: PlannedSplit, problems: list[str]) -> FirstEpoch | None:
    try:
        return FirstEpoch.of(train)
    except UserError as error:
        problems.append(str(error))
        return None


def _all_rows(split: PlannedSplit) -> tuple[DatasetFigures, ...]:
    return measure_datasets(split, totals_of_all_rows(split))


def _list_bad_rows(split: PlannedSplit) -> Iterator[str]:
    """Write the bad rows to a file, and yield a note of it. A run's own list also has those that failed to load."""
    if split.index.has_bad_rows:
        listing, by_dataset = (
            split.report.with_suffix(".indexed.jsonl"),
            [one.bad_rows for one in split.index.statistics],
        )
        try:
            write_report(listing, chain.from_iterable(islice(rows, MOST_BAD_ROWS) for rows in by_dataset))
        except OSError as error:
            yield f"The bad rows cannot be listed in {listing}: {error.strerror}."
        else:
            which = (
                "all listed"
                if max(map(len, by_dataset)) <= MOST_BAD_ROWS
                else f"listed, up to {MOST_BAD_ROWS:,} a dataset,"
            )
            yield f"The {split.name} data's bad rows are {which} in {listing}"
