"""One use of the DataModule, by a Trainer or by a plain loop: its open splits and its position."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mm_datamodule.batching.loss_use import LossUse
from mm_datamodule.errors import ConfigError
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.ranks import is_first_process, on_all_ranks
from mm_datamodule.run.serving import ProcessorExport
from mm_datamodule.run.settings import Split
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.streamed_split import StreamedSplit


@dataclass(kw_only=True)
class Position:
    """Where training stands. It counts whole steps, so it means the same on any number of ranks."""

    epoch: int = 0
    step: int = 0  # completed steps of that epoch
    total_steps: int = 0  # completed steps of the run
    # Without a Trainer, each pass over the loader is the next epoch, unless it resumes or `set_epoch` says otherwise.
    next_epoch: int = 0
    resuming: bool = False

    def start_pass(self, trainers_epoch: int | None) -> tuple[int, int]:
        """Return the epoch and the step at which a pass over the loader starts."""
        if trainers_epoch is not None:  # just after a checkpoint is loaded, the Trainer's own count still lags
            return (self.epoch, self.step) if self.epoch >= trainers_epoch else (trainers_epoch, 0)
        if not (self.resuming and self.next_epoch == self.epoch):
            self.epoch, self.step = self.next_epoch, 0
        self.next_epoch, self.resuming = self.epoch + 1, False
        return self.epoch, self.step

    def complete_step(self, epoch: int, step: int, *, last: bool) -> None:
        self.epoch, self.step = (epoch + 1, 0) if last else (epoch, step + 1)
        self.total_steps += 1

    def complete_epoch(self, epoch: int) -> None:
        self.epoch, self.step = epoch + 1, 0

    def resume_at(self, epoch: int, step: int, total_steps: int) -> None:
        self.epoch, self.step, self.total_steps = epoch, step, total_steps
        self.next_epoch, self.resuming = epoch, True


@dataclass(eq=False)
class Run:
    configured: ConfiguredData
    launch: Launch
    position: Position = field(default_factory=Position)
    loss_use: LossUse = field(default_factory=LossUse)  # of the training batches
    announce: Callable[[str], None] = print  # gets the summary of the training data
    splits: dict[Split, PlannedSplit | StreamedSplit] = field(default_factory=dict)  # those that are ready to be loaded
    earlier: Progress | None = None  # that of a checkpoint, which says what is held out
    feature_cache: Callable[["Run", OpenSplit], Any] | None = None  # gives a pass its FeaturePass, or None
    was_changed = False  # whether a resume has changed or restarted the data

    def open(self, name: Split) -> PlannedSplit | StreamedSplit:
        """Open a split afresh, in this process alone and without checking it."""
        kind = StreamedSplit if self.configured.streams(name) else PlannedSplit
        is_held_out = name == "val" and self.configured.settings.val_fraction > 0
        return kind(self.configured, name, self.launch, self.earlier if is_held_out else None)

    def prepare(self, name: Split) -> None:
        """Do ahead, into the cache, what would take long at setup. The ranks then find it there."""
        self.open(name).prepare()

    def resume_at(self, epoch: int, step: int, total_steps: int) -> None:
        """If a change of the data has left nothing of the epoch, go on with the next."""
        if step and step >= (self.split("train").trained_in(epoch) or math.inf):
            epoch, step = epoch + 1, 0
        self.position.resume_at(epoch, step, total_steps)

    def go_on_with(self, train: PlannedSplit | StreamedSplit) -> None:
        """Replace the training data, and with it the rows that are held out."""
        self.splits["train"] = train
        if train.holds_rows_out:
            self.hold_out_as_in(train.progress)

    def hold_out_as_in(self, progress: Progress) -> None:
        self.earlier = progress
        if (val := self.splits.get("val")) is not None and val.holds_rows_out:
            self.splits["val"] = val.reopened(progress)

    def split(self, name: Split) -> PlannedSplit | StreamedSplit:
        """Return a split that is ready to be loaded. The first call opens it, and all ranks must make that together."""
        if name not in self.splits:
            self.splits[name] = split = on_all_ranks(lambda: self.open(name).check(), _to_agree_on)
            if is_first_process():
                split.say_notices(self.announce)
            if name == "train":
                self.announce(split.summary())
        return self.splits[name]

    def planned(self, name: Split, needed_by: str) -> PlannedSplit:
        """Return the same for a use that a stream cannot serve."""
        if not isinstance(split := self.split(name), PlannedSplit):
            raise ConfigError(f'{needed_by} needs the index, which batching="stream" does without. Use "pack".')
        return split

    @cached_property
    def processor_export(self) -> ProcessorExport:
        """One process may ask for it alone. It reads the data once, and warns then if it cannot match training."""
        export = ProcessorExport(self.splits.get("train") or self.open("train"))
        export.warn_of_differences()
        return export

    def steps_by_the_end_of(self, epochs: int) -> int | None:
        """Return the total steps, if known. Lightning's estimate is wrong if earlier epochs had another length."""
        position = self.position
        to_come = self.split("train").steps_between(position.epoch, epochs)
        return None if to_come is None else position.total_steps - position.step + to_come


def _to_agree_on(split: OpenSplit) -> dict[str, object]:
    facts = split.ordering | {"global_batch_size": split.accumulation, "the mixture": split.mixture_digest}
    facts |= {f"the {what} of {name!r}": own[what] for name, own in split.digests.items() for what in own}
    return facts | {"the rows that they use": split.rows_digest}
