"""A split whose steps are planned ahead from its index."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.index.bad_rows import log_summary, write_report
from mm_datamodule.index.build import build_index
from mm_datamodule.index.fitting import Fate
from mm_datamodule.index.row_lists import SavedRows, as_rows, without
from mm_datamodule.index.table import SampleTable
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.planning import PLANNER_VERSION, PlanSettings
from mm_datamodule.planning.epochs import LEAST_WINDOW
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.course import Course
from mm_datamodule.run.first_course import FirstCourse
from mm_datamodule.run.identity import Recognised
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.ranks import is_first_process
from mm_datamodule.run.settings import Split
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.stages import StagedCourse
from mm_datamodule.run.standing import Origin, SavedCourse
from mm_datamodule.run.trial import try_mixed_batch
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.notices import WEIGHTED
from mm_datamodule.types.text import counted

PADDED_INSTEAD = (
    'This model cannot take a pair as a tree, so both sides are padded, as with batching="bucket", in twice the slots.'
)


class PlannedSplit(OpenSplit):
    """`table` has the numbers of every usable sample, and `course` says which step each goes into.

    `left_out` has, by dataset, the rows that a resumed run began without and must go on leaving out.
    """

    planner, _origin = PLANNER_VERSION, Origin()

    def __init__(self, configured: ConfiguredData, name: Split, launch: Launch, left_out: SavedRows) -> None:
        super().__init__(configured, name, launch)
        if launch.trainers_epoch is None:  # a Trainer has already done this, in prepare_data
            for dataset in self.datasets:
                build_index(dataset, self.settings.cache_dir)
        self.left_out = {name: as_rows(rows) for name, rows in left_out.items()}
        self.table = self._open_table()

    def _open_table(self) -> SampleTable:
        configured, name = self.configured, self.name
        rules, shares = configured.length_rules(name), self.settings.share_prefixes and name != "predict"
        cache_dir, settings = self.settings.cache_dir, configured.plan_settings(name)
        return SampleTable(self.selection, cache_dir, rules, settings, self.left_out, share_prefixes=shares)

    def leave_out(self, rows: SavedRows) -> None:
        """Replace `left_out`. The split stays the same object, since a plain loop already has its loader."""
        before, self.left_out = self._mended(), {name: as_rows(own) for name, own in rows.items()}
        if self._mended() != before:
            self.table = self._open_table()
            for name in ("course", "media_kinds"):
                vars(self).pop(name, None)
            self.check()

    def _mended(self) -> list[list[int]]:
        return [
            without(self.left_out.get(one.dataset.name, as_rows([])), one.index.unreadable).tolist()
            for one in self.table.indexed
        ]

    def checks(self, report: Path | None) -> Iterator[Callable[[], object]]:
        policy, censuses = self.settings.bad_row_policy, self.table.censuses
        if self.table.shares_prefixes:
            yield partial(check_shareable, self.configured.encoder)
        yield self.table.refuse_overlong
        for census in censuses:
            yield partial(policy.enforce, census.bad_rows, len(census.bad_rows), census.rows, report)
        yield lambda: self.trained_steps
        yield partial(self.configured.encoder.check_mixable, [one.options for one in self.table.datasets_with("video")])
        if self.settings.collator is None:
            batched = self.settings.micro_batch_size > 1 or (self.settings.batching != "pad" and self.name != "predict")
            yield partial(try_mixed_batch, self.table, self.configured.encoder, batched=batched)

    def check(self) -> Self:
        """Also list the bad rows: in the report before a check can name it, and in the log if the run goes on."""
        reporting = is_first_process() and self.table.has_bad_rows
        if reporting and not self.report.exists():
            write_report(self.report, self.table.bad_rows())
        super().check()
        if reporting:
            log_summary([census.bad_rows for census in self.table.censuses], self.report)
        return self

    @property
    def report(self) -> Path:
        """It begins with the rows that the index knows to be bad. They decide its name, so are written only once."""
        if not self.table.has_bad_rows:
            return self.load_failures
        return self._listing(self.load_failures.name, self.table.bad_rows_digest)

    @property
    def plan_settings(self) -> PlanSettings:
        return replace(self.configured.plan_settings(self.name), micro_batches_per_step=self.micro_batches_per_step)

    @cached_property
    def course(self) -> Course:
        table, limit = self.table, self.launch.limit_train_batches
        if self.planner == 1:
            return FirstCourse(table, self.selection, self.plan_settings, self._origin, self._limit)
        for step, shares in self.selection.mixtures:
            if not any(map(table.parts_of, shares)):
                causes = "its bad rows, its '#'" if table.has_bad_rows else "its '#'"
                is_own = self.name in self.settings.mixtures
                remedy = f"Check {causes} and its filters." if is_own else "Raise val_fraction."
                raise DataError(
                    f"The {self.name} data has no usable row{f' from step {step} on' * (step > 0)}. {remedy}"
                )
        if self._epochs_may_differ and isinstance(limit, float) and 0 < limit < 1:
            cause = "mixture_schedule" if self.selection.schedule else "a change of the data"
            raise ConfigError(
                f"limit_train_batches={limit} is a share of an epoch, whose length {cause} alters, so an epoch could "
                "end inside a step. Give it as a count."
            )
        if self._epochs_may_differ:  # a count that is too high for the first epoch must fit the later ones too
            self.launch.step_limit(self.batches_per_step, None)
        return StagedCourse(table, self.selection, self.plan_settings, self._origin, self._limit)

    @property
    def _epochs_may_differ(self) -> bool:
        return bool(self.selection.schedule or self._origin.standings)

    @property
    def has_one_length(self) -> bool:
        """Whether all epochs of the run, those before a resume too, are known to have the same number of steps."""
        return not self.selection.schedule and self._origin == Origin()

    def plan_from(self, origin: Origin, planner: int = PLANNER_VERSION) -> None:
        if (planner, origin) != (self.planner, self._origin):
            self.planner, self._origin = planner, origin
            vars(self).pop("course", None)

    def go_on_from(self, state: Mapping[str, Any]) -> None:
        if "course" in state:
            saved = SavedCourse.read(state["course"])
            standings = Recognised(self.table, saved.standings).kept(saved.origin.standings)
            origin = replace(saved.origin, standings=standings)
        else:  # release 0.1.0 did not say whether its data had been restarted, so earlier epochs are not known
            origin = Origin(epoch=state["epoch"], total_steps=state["total_steps"] - state["step"])
        self.plan_from(origin, 1 if state["planner"] == 1 else PLANNER_VERSION)

    def start_afresh(self) -> None:
        self.plan_from(Origin())

    def saved(self, epoch: int, step: int) -> dict[str, Any]:
        course = self.course
        standings, trained_on = course.standings(epoch, step), course.datasets_at(epoch, step)
        return {"course": SavedCourse(origin=course.origin, standings=standings, trained_on=trained_on).write()}

    def plan_digest(self, epoch: int, step: int) -> str:
        """Only an epoch that is under way has one. Between epochs, a plan in another order would repeat nothing."""
        return self.course.digest(epoch, step) if step else ""

    def _limit(self, steps: int) -> int | None:
        return self.launch.step_limit(self.batches_per_step, steps) if self.name == "train" else None

    @property
    def steps(self) -> int:
        return self.course.steps_in(self._origin.epoch)

    @property
    def step_limit(self) -> int | None:
        """Where epochs differ, a count that leaves all of the first one may still cut a later one."""
        if self._epochs_may_differ:
            return self.launch.step_limit(self.batches_per_step, None)
        return super().step_limit

    @property
    def trained_steps(self) -> int:
        """The steps of the first epoch that `limit_train_batches` leaves."""
        return self.course.trained_in(self._origin.epoch)

    @cached_property
    def media_kinds(self) -> tuple[MediaKind, ...]:
        return tuple(kind for kind in MEDIA_KINDS if self.table.shortest(kind))

    @property
    def has_weights(self) -> bool:
        return super().has_weights or any(WEIGHTED in census.notices for census in self.table.censuses)

    @property
    def digests(self) -> dict[str, str]:
        return self._digested.digests

    @property
    def mixture_digest(self) -> str:
        return self._digested.mixture_digest

    @property
    def _digested(self) -> SampleTable | FirstCourse:
        """Release 0.1.0 took its digests in another way."""
        return self.course if self.planner == 1 and isinstance(self.course, FirstCourse) else self.table

    def row_counts(self, dataset: str) -> tuple[int, int]:
        census = self.table.censuses[list(self.table.digests).index(dataset)]
        return census.rows, len(census.bad_rows)

    def summary(self) -> str:
        # Going through a large epoch would hold up the first batch, so its first steps stand for it.
        count = self.course.samples_in(0)
        first = self.course.first_steps(0, 4 * LEAST_WINDOW if count <= LEAST_WINDOW else 1)
        tokens, shared = (int(first.samples[name].sum(dtype="i8")) for name in ("length", "shared"))
        noun, sides = ("pair", 2) if self.table.has_pairs else ("sample", 1)
        count = len(first.samples) // sides if len(first) == self.steps else count
        cut, dropped, lost = (
            sum(census.fates[fate] for census in self.table.censuses)
            for fate in (Fate.CUT, Fate.DROPPED, Fate.UNLABELLED)
        )
        is_padded_instead, schedule = self.configured.batching != self.settings.batching, self.selection.schedule
        return (
            f"{'In the first epoch' if schedule else 'Per epoch'}: {counted(count, noun)}, "
            f"{counted(self.steps, 'step')}. Per step: {count / self.steps:,.1f} {noun}s and "
            f"{tokens / len(first):,.0f} tokens, in {counted(self.micro_batches_per_step, 'micro-batch')}."
            + (f" The mixture changes {self.settings.mixture_schedule}." if schedule else "")
            + (f" {_shared_part(shared, tokens)}" if shared or self.table.shares_prefixes else "")
            + (f" {PADDED_INSTEAD}" if is_padded_instead else "")
            + (" The loss is weighted." if self.has_weights else "")
            + (f" Rows past max_length: {cut:,} cut, {dropped + lost:,} dropped." if cut + dropped + lost else "")
        )


def _shared_part(shared: int, tokens: int) -> str:
    if not shared:
        return "No samples begin alike for long enough to share."
    return f"{shared / tokens:.1%} of the tokens are shared, and are not computed."
