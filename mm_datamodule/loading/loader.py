"""The loader that a training loop iterates, whether the steps are planned or streamed."""

import time
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any, Protocol, TypeAlias

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.cached_media import with_cached_media
from mm_datamodule.batching.device import to_device
from mm_datamodule.batching.loss_use import LossUse
from mm_datamodule.errors import ConfigError
from mm_datamodule.loading.batch_log import BatchLog
from mm_datamodule.loading.feature_cache import FeaturePass
from mm_datamodule.loading.micro_batch import MicroBatch
from mm_datamodule.loading.planned_steps import PlannedSteps
from mm_datamodule.loading.streamed_steps import StreamedSteps
from mm_datamodule.migrations.data_state import migrate_state
from mm_datamodule.planning import PLANNER_VERSION
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.run import Run
from mm_datamodule.run.settings import Split
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.state import STATE_KEY, make_state, restore
from mm_datamodule.run.streamed_split import StreamedSplit

Batch: TypeAlias = dict[str, Any] | list[dict[str, Any]]


class StepSource(Protocol):
    def micro_batches(self, epoch: int, first_step: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of an epoch, from one of its steps to its end."""

    def close(self) -> None:
        """End any workers that outlive a pass."""


class Loader:
    """Takes micro-batches from a source of steps, finishes their media on the device, and notes what each one held.

    It is not a DataLoader, so Lightning neither shards it a second time nor rebuilds it. In evaluation every pass is
    the same, and the run's position is left alone.
    """

    def __init__(self, run: Run, split: OpenSplit, source: StepSource, log: BatchLog) -> None:
        self._split, self.run, self._source, self._log = split, run, source, log
        self._follows_the_run = split is run.splits.get(split.name)
        self._position = run.position if split.name == "train" else None
        self._passing: list[int] | None = None  # holds the epoch of the pass that is under way
        self.accumulation = split.accumulation  # the micro-batches that this rank runs in a step
        self._features: FeaturePass | None = None  # of the latest pass
        self._lookup = split.features  # that the source was made with
        self.consumed_samples = 0  # in the batches that it has yielded
        self._evaluated = self._resumes_at = 0  # in evaluation: the batches of the current pass, and of a saved one

    @property
    def split(self) -> OpenSplit:
        """A resume gives the run new splits, while a training loop keeps the loaders that it has."""
        if self._follows_the_run and (current := self.run.splits[self._split.name]) is not self._split:
            self._source.close()
            self._split = self._log.split = current
            self._source, self._lookup = _source_of(current, self._log), current.features
        return self._split

    @property
    def steps(self) -> int | None:
        """Those of the pass that is under way, or else of the next one, if that is known."""
        position, trainers_epoch = self._position, self.split.launch.trainers_epoch
        if position is None:
            return self.split.steps_in(0)
        if trainers_epoch:
            return self.split.steps_in(max(position.epoch, trainers_epoch()))
        return self.split.steps_in(position.next_epoch if self._passing is None else self._passing[0])

    def set_epoch(self, epoch: int) -> None:
        """Without a Trainer, make the next pass this epoch."""
        if epoch < 0:
            raise ConfigError(f"The epoch must be at least 0, not {epoch}.")
        if self._position is not None:
            self._position.next_epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        return self.batches(0)

    def batches(self, skipped: int) -> Iterator[Batch]:
        """Yield a pass from where the run stands, or else from after its first `skipped` batches."""
        # As a generator, this reads the position at the first next(). Lightning calls iter() before it restores it.
        split, position, trainers_epoch = self.split, self._position, self.split.launch.trainers_epoch
        if position:
            epoch, first_step = position.start_pass(trainers_epoch() if trainers_epoch else None)
        else:
            epoch, first_step, self._evaluated, self._resumes_at = 0, self._resumes_at, self._resumes_at, 0
        first_step = skipped // split.batches_per_step if skipped else first_step
        self._passing = own = [epoch]
        try:
            yield from self._pass(epoch, first_step, skipped)
        finally:
            if self._passing is own:  # a pass that was left may be collected only during the next one
                self._passing = None

    def _pass(self, epoch: int, first_step: int, skipped: int) -> Iterator[Batch]:
        split, last_step = self.split, self.split.steps_in(epoch)
        counted = None if split.launch.trainers_epoch else self._position  # under a Trainer, ResumeCallback counts
        features = self._begin_features(split)
        micro_batches = self._source.micro_batches(epoch, first_step)
        for batch_idx in count(first_step * split.batches_per_step):
            asked_at = time.perf_counter()
            if not (parts := list(islice(micro_batches, self.accumulation if split.grouped else 1))):
                break
            finished = [self._finish(part.arguments, features) for part in parts]
            info = self._info(parts, time.perf_counter() - asked_at)
            self._log.add(batch_idx, info)
            self.consumed_samples += len(info.samples)
            steps, within = divmod(batch_idx + 1, split.batches_per_step)
            self._evaluated = steps
            if counted and not within:
                counted.complete_step(epoch, steps - 1, last=steps == last_step)
            if batch_idx >= skipped:
                is_checked = counted and (info.objective != "sft" or info.has_weights)
                with info.use.checked_at_steps() if is_checked else nullcontext():
                    yield finished if split.grouped else finished[0]
        self._evaluated = 0
        if counted and counted.epoch == epoch:  # a stream's last step is not known until now
            counted.complete_epoch(epoch)

    def _begin_features(self, split: OpenSplit) -> FeaturePass | None:
        """Ask what the cache of features can do for the model as it is now, and start other workers if that is new."""
        if self._features:
            self._features.finish()
        self._features = self.run.feature_cache(self.run, split) if self.run.feature_cache else None
        if (lookup := self._features.lookup if self._features else None) != self._lookup:
            assert isinstance(split, PlannedSplit | StreamedSplit)
            self._source.close()
            split.features = self._lookup = lookup
            self._source = _source_of(split, self._log)
        return self._features

    def close(self) -> None:
        self._source.close()
        if self._features:
            self._features.finish()

    def state_dict(self) -> dict[str, Any]:
        """Return where the loader stands, as plain values that are the same on every rank."""
        if self._position is None:
            return {"batches": self._evaluated, "ranks": self.split.ranks.count, "planner": PLANNER_VERSION}
        return {} if self.split.launch.trainers_epoch else make_state(self.run)  # a Trainer saves the DataModule's

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from a saved state: in training, after its last completed step."""
        if not state or self.split.launch.trainers_epoch:
            return
        if (STATE_KEY in state) != (self._position is not None):
            raise ConfigError(f"This state was not saved by a {self.split.name} loader.")
        if self._position is not None:
            restore(self.run, migrate_state(state, self.run))
            self._passing = None
        elif state["batches"] and state["ranks"] != self.split.ranks.count:
            raise ConfigError(f"An evaluation that began on {state['ranks']} ranks must go on with as many.")
        elif state["batches"] and state.get("planner") != PLANNER_VERSION:
            raise ConfigError("This evaluation began in another order of the rows, so it must begin again.")
        else:
            self._evaluated = self._resumes_at = state["batches"]

    def _info(self, parts: list[MicroBatch], wait_seconds: float) -> BatchInfo:
        split = self.split
        use = self.run.loss_use if split.name == "train" else LossUse()
        shared: dict[str, Any] = dict(wait_seconds=wait_seconds, use=use, context_parallel=split.ranks.peers)
        infos = [part.info for part in parts]
        info = BatchInfo.join(infos, **shared) if split.grouped else replace(infos[0], **shared)
        use.has_weights |= info.weighted
        use.has_pairs |= info.has_pairs
        use.has_rewards |= info.rated
        return info

    def _finish(self, arguments: dict[str, Any], features: FeaturePass | None) -> dict[str, Any]:
        split = self.split
        if (device := split.ranks.device) is not None and device.type != "cpu":
            arguments = to_device(arguments, device)
        finished = split.configured.encoder.rules.finish(arguments, split.settings.dtype)
        return with_cached_media(finished, features.compute) if features else finished


class SizedLoader(Loader):
    """A loader whose steps are known ahead. A stream's has no `__len__` at all, since libraries test for that."""

    def __len__(self) -> int:
        return (self.steps or 0) * self.split.batches_per_step


def _source_of(split: PlannedSplit | StreamedSplit, log: BatchLog) -> StepSource:
    return PlannedSteps(split) if isinstance(split, PlannedSplit) else StreamedSteps(split, log)


class LoaderFactory:
    """Makes a run's loaders, and keeps each split's log, since Lightning may ask for a new loader in every epoch."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._logs: dict[Split, BatchLog] = {}
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def loader(self, name: Split) -> Loader:
        split = self.run.split(name)
        if name not in self._logs:
            self._logs[name] = BatchLog(split)
        log = self._logs[name]
        loader = (Loader if split.steps is None else SizedLoader)(self.run, split, _source_of(split, log), log)
        self._loaders.add(loader)
        return loader

    def batch_info(self, batch_idx: int, name: Split | None = None) -> BatchInfo:
        """Return a batch's info, from the named split or else from the one that yielded a batch last."""
        logs = [log for log in self._logs.values() if name in (None, log.split.name)]
        infos = max(logs, key=lambda log: log.updated_at).infos if logs else {}
        if batch_idx not in infos:
            raise LookupError(f"Batch {batch_idx} is not among those that the running loader has lately yielded.")
        return infos[batch_idx]

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()
