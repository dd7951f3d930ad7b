"""The reference model's log-probabilities, computed once so that no second model is held while training.

The reference is the model that the run began with, known by a digest of its weights. An answer is known by a digest of
its tokens and decoded media, so a value never serves other content, wherever the row has moved.

Before a split is used, the ranks share one pass that loads its pairs, and runs the model on those that neither the
checkpoint nor the cache has. A pair that the pass did not see as it is now gets its values just before its step. If the
weights have moved by then, the first ones are borrowed.
"""

import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from numpy.typing import NDArray
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.batching.lockstep import sum_over_ranks
from mm_datamodule.errors import ConfigError
from mm_datamodule.migrations.reference import migrate_reference, values_by_row
from mm_datamodule.run.each_row import each_row_once
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.run import Run
from mm_datamodule.run.settings import Split
from mm_datamodule.storage.cache_file import CacheFile
from mm_datamodule.storage.digests import digest
from mm_datamodule.trainer.extra_pass import batches_of, log_probs_of, share_results
from mm_datamodule.trainer.reference_table import LogProbTable, add_to_cache, read_table
from mm_datamodule.types.text import counted

log = logging.getLogger(__name__)
Borrow: TypeAlias = Callable[[], AbstractContextManager[None]]  # puts the first weights into the model for a block
_Entries: TypeAlias = tuple[NDArray[np.int64], NDArray[np.float32]]  # keys and values
_TITLE = "Finding the reference's log-probabilities"
_SAVE_EVERY_SECONDS = 60
_MOST_WARNINGS = 10
_NORMALISATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


class LostReferenceError(ConfigError):
    """The weights that the run began with are needed, and are gone."""


class Reference:
    def __init__(self) -> None:
        self.weights: str | None = None  # their digest
        self.is_loaded = True  # whether the module still has those weights
        self._table = LogProbTable()
        # The datasets that have had their pass, by "split/dataset", with a digest of each. That only saves time.
        self._complete: dict[str, str] = {}
        self._by_row: list[Any] = []  # migrated values, which have no keys
        self._salt = self._warnings = 0

    def begin_with(self, weights: str) -> None:
        if weights != self.weights:
            self.weights, self._table, self._complete = weights, LogProbTable(), {}

    def state_dict(self) -> dict[str, Any]:
        keys, log_probs = torch.from_numpy(self._table.keys), torch.from_numpy(self._table.values)
        return {"weights": self.weights, "keys": keys, "log_probs": log_probs, "complete": dict(self._complete)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrate_reference(state)
        self.weights, self.is_loaded = state["weights"], False
        self._table = LogProbTable(state["keys"].cpu().numpy(), state["log_probs"].cpu().numpy())
        self._complete, self._by_row = dict(state["complete"]), state.get("by_row", [])

    def prepare(self, module: LightningModule, run: Run, name: Split, borrow: Borrow) -> None:
        """Have the values of all of a split's pairs ready. All ranks must call this together."""
        split = run.planned(name, "A reference")
        if name == "train" and (augmented := [one.name for one in split.datasets if one.source.spec.augment]):
            raise ConfigError(
                f"Dataset {augmented[0]!r} has an augment, and the reference is computed once, so it would see other "
                'images than the model does. Take augment out, or use a loss with no reference: "simpo" or "orpo".'
            )
        self._salt = _normalisation_digest(split.configured.encoder.processor)
        digests = {
            one.name: digest(repr((split.digests[one.name], one.encoder.key, one.options))) for one in split.datasets
        }
        own = [dataset for dataset in digests if self._complete.get(f"{name}/{dataset}") != digests[dataset]]
        if not (lacking := set().union(*gather(own))):
            return
        rows = each_row_once(split, lacking)
        try:
            self._run_pass(module, run, rows, borrow)
        except LostReferenceError:
            if not self._take_values_by_row(module, run, rows):
                raise
        self._complete |= {f"{name}/{dataset}": digests[dataset] for dataset in lacking}

    def prepare_batch(
        self, module: LightningModule, name: Split, batch: Any, info: BatchInfo, borrow: Borrow, *, sharded: bool
    ) -> bool:
        """Compute any values that a batch lacks, and return whether there were any. Sharded ranks do so together."""
        keys = self._keys(info.samples)
        lacking = [sample for sample, found in zip(info.samples, self._table.has(keys), strict=True) if not found]
        if not (sum_over_ranks([len(lacking)])[0] if sharded else lacking):
            return False
        for sample in lacking:
            self._complete.pop(f"{name}/{sample.dataset}", None)  # so that a resume finds any others in one pass
        if lacking and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            log.warning(
                "%s, row %d has changed since the reference was computed, or could not be loaded then. Its reference "
                "is computed now. If that slows many steps, stop the run and resume it.",
                lacking[0].file,
                lacking[0].row,
            )
        with nullcontext() if self.is_loaded else borrow():
            self._table = self._table.adding(keys, log_probs_of(module, batch, info))
        return True

    def of(self, info: BatchInfo) -> Tensor:
        """Return the values of a batch's pairs, `[pairs, 2]`, on the CPU."""
        keys = self._keys(info.samples)
        if not self._table.has(keys).all():
            raise ConfigError("A pair has no reference. Call super() in each on_*_start hook that you override.")
        return torch.from_numpy(self._table.at(keys)).view(-1, 2)

    def _keys(self, samples: Sequence[SampleInfo]) -> NDArray[np.int64]:
        return np.array([sample.digest ^ self._salt for sample in samples], np.uint64).view(np.int64)

    def _run_pass(self, module: Any, run: Run, split: PlannedSplit, borrow: Borrow) -> None:
        """Find the values of all rows. What has been done is kept, in the cache too, however the pass ends."""
        trainer, file = module.trainer, self._cache_file(module, split)
        # Only one rank asks the cache, since nodes may have caches of their own.
        cached = gather(read_table(file) if trainer.is_global_zero else None)[0]
        known = self._table.adding(cached.keys, cached.values)
        saved_at = time.monotonic()

        def keep(entries: Sequence[_Entries]) -> None:
            nonlocal saved_at
            keys, values = zip(*entries, strict=True)
            self._table = self._table.adding(np.concatenate(keys), np.concatenate(values))
            if trainer.is_global_zero and time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                add_to_cache(file, self._table)
                saved_at = time.monotonic()

        rank_zero_info(f"{_TITLE}, in {counted(split.steps, 'micro-batch')} a rank.")
        try:
            share_results(trainer, self._entries(module, run, split, known, borrow), keep)
        finally:
            if trainer.is_global_zero:
                add_to_cache(file, self._table)

    def _entries(
        self, module: Any, run: Run, split: PlannedSplit, known: LogProbTable, borrow: Borrow
    ) -> Generator[_Entries, None, None]:
        """Yield each micro-batch's values. If any rank must run the model, all do, as FSDP needs."""
        has_weights = self.is_loaded
        with ExitStack() as stack:
            for batch, info in stack.enter_context(batches_of(module.trainer, run, split, _TITLE)):
                keys = self._keys(info.samples)
                if not sum_over_ranks([not known.has(keys).all()])[0]:
                    yield keys, known.at(keys)
                    continue
                if not has_weights:
                    stack.enter_context(borrow())
                    has_weights = True
                yield keys, log_probs_of(module, batch, info)

    def _take_values_by_row(self, module: LightningModule, run: Run, split: PlannedSplit) -> bool:
        """Give migrated values their keys, and return whether they fit. Only a resume that refuses changes may."""
        if not self._by_row or split.settings.on_changed_data != "raise":
            return False
        with batches_of(module.trainer, run, split, _TITLE) as batches:
            own = [sample for _, info in batches for sample in info.samples]
        samples = [sample for theirs in gather(own) for sample in theirs]
        answers = [(sample.dataset, sample.index, sample.part) for sample in samples]
        if (values := values_by_row(self._by_row, [one.name for one in split.datasets], answers)) is None:
            return False
        self._table = self._table.adding(self._keys(samples), np.array(values, np.float32))
        return True

    def _cache_file(self, module: Any, split: PlannedSplit) -> CacheFile:
        model = self.weights, module.model.config.to_json_string(), module.trainer.precision, split.settings.dtype
        path = split.settings.cache_dir / "reference" / f"{digest(repr(model), length=24)}.arrays"
        return CacheFile(path, "the reference's log-probabilities")


def _normalisation_digest(processor: Any) -> int:
    """A sample's digest is of its pixels before they are normalised, so these settings count beside it."""
    parts = [getattr(processor, name, None) for name in ("image_processor", "video_processor")]
    settings = [np.asarray(getattr(part, name, None)).tolist() for part in parts for name in _NORMALISATION]
    return int(digest(repr(settings)), 16)
