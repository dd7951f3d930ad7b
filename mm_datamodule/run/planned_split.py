"""A split whose steps are planned ahead from its index."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from mm_datamodule.errors import ConfigError, DataError, UserError
from mm_datamodule.index.bad_rows import BadRow, log_summary, write_report
from mm_datamodule.index.derived import DerivedCache, is_stored
from mm_datamodule.index.filtered import RowFilter
from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.noticed import noticed_in
from mm_datamodule.index.piece_reader import PieceReader
from mm_datamodule.index.split_index import SplitIndex
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.planning import PlanSettings
from mm_datamodule.planning.groups import Sorting
from mm_datamodule.planning.steps import SampleKey, keys_of
from mm_datamodule.run.lost_labels import enforce_loss, report_loss
from mm_datamodule.run.plan import Plan
from mm_datamodule.run.plans import Plans
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.ranks import is_first_process
from mm_datamodule.run.row_list import RowList
from mm_datamodule.run.split import OpenSplit, saved_progress
from mm_datamodule.run.summary import outlook_of, summary_of
from mm_datamodule.run.trial import try_mixed_batch
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.notices import WEIGHTED

_BAD_ROWS_TRIED = 8  # for an example of one that is too long
PADDED_INSTEAD = (
    'This model cannot take a row\'s answers as a tree, so they are padded, as with batching="bucket". That multiplies '
    "a micro-batch's slots by the number of answers."
)


class PlannedSplit(OpenSplit):
    """`index` has the numbers of every usable sample, and `plans` say which step each goes into."""

    needs_index = True

    @cached_property
    def index(self) -> SplitIndex:
        rules, sorting = self.configured.length_rules(self.name), Sorting.of(self.configured.plan_settings(self.name))
        filters = [
            RowFilter(rules=rules.for_dataset(dataset), sorting=sorting, left_out=self.left_out.by_status(number))
            for number, dataset in enumerate(self.datasets)
        ]
        return SplitIndex(self.selection, self.indexed, filters, self._first_progress.chosen_rows)

    @cached_property
    def plans(self) -> Plans:
        self._check_plannable()
        make_plan = partial(
            Plan, limit=self._limit, share_prefixes=self.shares_prefixes, cache_dir=self.settings.cache_dir
        )
        return Plans(
            self.selection.mixtures,
            self._first_progress,
            lambda shares, progress: make_plan(self.index, shares, self.plan_settings, progress),
            DerivedCache(self.datasets, self.settings.cache_dir),
        )

    @cached_property
    def _first_progress(self) -> Progress:
        """Evaluation takes from the training's progress only which rows are held out."""
        if self.name == "train":
            return self.progress
        return Progress(datasets=tuple(replace(one, components={}) for one in self.progress.datasets))

    @property
    def shares_prefixes(self) -> bool:
        return self.settings.share_prefixes and self.name != "predict"

    def prepare(self) -> None:
        super().prepare()
        if is_stored(self.datasets) and all(dataset.source.key for dataset in self.datasets):
            with suppress(UserError):  # opening the split raises it, and says so to all ranks
                self.steps_in(0)

    def checks(self, report: Path | None) -> Iterator[Callable[[], object]]:
        policy = self.settings.bad_row_policy
        if self.shares_prefixes:
            yield partial(check_shareable, self.configured.encoder)
        yield self.index.refuse_overlong
        for dataset, statistics in zip(self.datasets, self.index.statistics, strict=True):
            tried = statistics.bad_rows[:_BAD_ROWS_TRIED] if statistics.loss.rows else ()
            example = next((str(row) for row in tried if row.too_long), "")
            yield partial(enforce_loss, self, dataset.name, statistics.loss, example=example)
        for statistics in self.index.statistics:
            yield partial(policy.enforce, statistics.bad_rows, len(statistics.bad_rows), statistics.rows, report)
        yield lambda: self.trained_steps
        yield partial(
            self.configured.encoder.check_mixable, [self.datasets[n].options for n in self.index.datasets_with("video")]
        )
        if self.settings.collator is None:
            batched = self.settings.micro_batch_size > 1 or self.settings.batching != "pad"
            yield partial(try_mixed_batch, self.index, self.configured.encoder, batched=batched)

    def check(self) -> Self:
        """Also list the bad rows: in the report before a check can name it, and in the log if the run goes on."""
        reporting = is_first_process() and self.index.has_bad_rows
        if reporting and not self.report.exists():
            write_report(self.report, self.index.bad_rows())
        super().check()
        if reporting:
            log_summary([one.bad_rows for one in self.index.statistics], self.report)
        for dataset, statistics in zip(self.datasets, self.index.statistics, strict=True):
            report_loss(self, dataset.name, statistics.loss)
        return self

    def say_notices(self, quietly: Callable[[str], None]) -> None:
        for dataset, statistics in zip(self.datasets, self.index.statistics, strict=True):
            self.configured.notice_log.say(dataset.name, noticed_in(dataset, statistics.notices), quietly)

    def rows_without_sample(self) -> list[BadRow]:
        return list(self.index.rows_without_sample())

    def piece_reader(self) -> PieceReader:
        return self.index.piece_reader()

    def shortest(self, kind: MediaKind | None) -> SampleKey | None:
        return self.index.shortest(kind)

    def longest(self) -> SampleKey:
        return max(keys_of(self.index.notable), key=lambda key: key.length)

    @property
    def report(self) -> Path:
        """It begins with the rows that the index knows to be bad. They decide its name, so are written only once."""
        if not self.index.has_bad_rows:
            return self.load_failures
        return self._listing(self.load_failures.name, self.index.bad_rows_digest)

    @property
    def plan_settings(self) -> PlanSettings:
        return replace(self.configured.plan_settings(self.name), micro_batches_per_step=self.micro_batches_per_step)

    def _check_plannable(self) -> None:
        for step, shares in self.selection.mixtures:
            if not self.index.components(shares, self._first_progress.chosen_rows):
                since = f" from step {step} on" if step else ""
                raise DataError(f"The {self.name} data has no usable row{since}. {self._why_no_row()}")
        limit = self.launch.limit_train_batches
        if self._epochs_may_differ and isinstance(limit, float) and 0 < limit < 1:
            cause = "mixture_schedule" if self.selection.schedule else "a change of the data"
            raise ConfigError(
                f"limit_train_batches={limit} is a share of an epoch, whose length {cause} alters, so an epoch could "
                "end inside a step. Give it as a count."
            )
        if self._epochs_may_differ:  # a count that is too high for the first epoch must fit the later ones too
            self.launch.step_limit(self.batches_per_step, None)

    def _why_no_row(self) -> str:
        if any(one.statuses[RowStatus.IN_EVALUATION] for one in self.index.statistics):
            return "Its rows are in the validation or test data too. To train on them anyway, set allow_overlap=True."
        if self.name in self.settings.mixtures:
            return f"Check {'its bad rows, ' * self.index.has_bad_rows}its '#' and its filters."
        if self._earlier.total_steps:
            return "All rows may have been trained on, so val_fraction can hold none out. Set val_mixture instead."
        return (
            "val_fraction holds out together all rows that have an image, a prompt or a `group_by` value in common, "
            "and no dataset has two such sets. Set val_mixture instead."
        )

    @property
    def _epochs_may_differ(self) -> bool:
        return bool(self.selection.schedule) or not self._first_progress.is_empty

    @property
    def has_one_length(self) -> bool:
        return not self._epochs_may_differ and not self._first_progress.total_steps and not self._first_progress.epoch

    def saved(self, epoch: int, step: int, total_steps: int) -> dict[str, Any]:
        now = replace(self.plans.progress_at(epoch, step), total_steps=total_steps)
        return {
            "rows": now.plain_rows(),
            "began": self.plans.at(epoch, step).progress.plain_counts(),
            "now": now.plain_counts(),
            "plan": self.plans.digest(epoch, step),
            "whole_epoch": None if self._epochs_may_differ else self.steps,
        }

    def resumed(self, state: Mapping[str, Any]) -> Self:
        """If the saved plan cannot be made again, a new one from the progress now still repeats and loses no row."""
        began, now = saved_progress(state, "began"), saved_progress(state)
        assert began is not None and now is not None
        if not self.mended_since(state):
            split = self.reopened(began)
            if split.plans.digest(state["epoch"], state["step"]) == state["plan"]:
                split.plans.remember(split.plans.first.progress.with_counts(state["now"]))
                return split
        return self.continued(state)

    def continued(self, state: Mapping[str, Any]) -> Self:
        now = saved_progress(state)
        if now is None or state["settings"]["batching"] == "stream":
            raise DataError(
                'This checkpoint is of a run with batching="stream", which does not record which rows were trained. '
                'Undo the change, or set on_changed_data="restart".'
            )
        split = self.reopened(now)
        split.is_replanned = True
        return split

    def mended_since(self, state: Mapping[str, Any]) -> set[str]:
        saved = {one["name"]: RowList.read(one["rows"]) for one in state["rows"]["datasets"][: len(state["datasets"])]}
        return {one.name for one in self.indexed if one.name in saved and saved[one.name].is_mended_in(one)}

    def step_limit_like(self, state: Mapping[str, Any]) -> int | None:
        if state["whole_epoch"] is None and isinstance(self.launch.limit_train_batches, float):
            return self.step_limit
        return self.launch.step_limit(self.batches_per_step, state["whole_epoch"])

    def steps_in(self, epoch: int) -> int:
        return self.plans.steps_in(epoch)

    def trained_in(self, epoch: int) -> int:
        return self.plans.trained_in(epoch)

    def steps_between(self, first: int, stop: int) -> int:
        return self.plans.total_before(max(first, stop)) - self.plans.total_before(first)

    def order_digest(self, epoch: int, step: int) -> str:
        return self.plans.digest(epoch, step)

    @property
    def rows_digest(self) -> str:
        return self.plans.first.key

    def _limit(self, steps: int) -> int | None:
        return self.launch.step_limit(self.batches_per_step, steps) if self.name == "train" else None

    @property
    def steps(self) -> int:
        return self.steps_in(self._first_progress.epoch)

    @property
    def step_limit(self) -> int | None:
        """Where epochs differ, a count that leaves all of the first one may still cut a later one."""
        if self._epochs_may_differ:
            return self.launch.step_limit(self.batches_per_step, None)
        return super().step_limit

    @property
    def trained_steps(self) -> int:
        """The steps of the first epoch that `limit_train_batches` leaves."""
        return self.trained_in(self._first_progress.epoch)

    @cached_property
    def media_kinds(self) -> tuple[MediaKind, ...]:
        return tuple(kind for kind in MEDIA_KINDS if self.index.shortest(kind))

    @property
    def budget(self) -> int:
        """A padded group counts as one sample, and takes a row of the batch for each of its answers."""
        return super().budget * (1 if self.configured.batching == "pack" else self.index.largest_group)

    @property
    def has_weights(self) -> bool:
        return super().has_weights or any(WEIGHTED in one.notices for one in self.index.statistics)

    @property
    def digests(self) -> dict[str, dict[str, str]]:
        return {
            dataset.name: {
                "rows": dataset.index.digests.ids,
                "token counts": dataset.index.digests.tokens,
                "limits on its rows' length": repr(row_filter.rules.bounds),
                "rows in `exclude`": digest(row_filter.left_out[RowStatus.EXCLUDED]),
            }
            for dataset, row_filter in zip(self.indexed, self.index.filters, strict=True)
        }

    def row_counts(self, dataset: str) -> tuple[int, int]:
        statistics = self.index.statistics[[one.name for one in self.datasets].index(dataset)]
        return statistics.rows, len(statistics.bad_rows)

    def summary(self) -> str:
        is_padded_instead = self.configured.batching != self.settings.batching
        remarks = [PADDED_INSTEAD] * is_padded_instead + ["The loss is weighted."] * self.has_weights
        return summary_of(self.index, self.plans, self.settings, remarks)

    def outlook(self) -> list[str]:
        return outlook_of(self.index, self.plans)
