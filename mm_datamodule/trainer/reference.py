"""The reference model's log-probabilities, computed once so that no second model is held while training.

The reference is the model that the run began with, known by a digest of its weights. A dataset's values are looked for
in memory, where a checkpoint puts them, and then in the cache. Failing that, the ranks share one pass over its pairs.
If the weights have moved by then, the first ones are loaded again for that pass, and are checked by their digest.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from rich.console import Console
from rich.progress import track
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.errors import ConfigError
from mm_datamodule.loading.batch_log import BatchLog
from mm_datamodule.loading.loader import SizedLoader
from mm_datamodule.loading.planned_steps import PlannedSteps
from mm_datamodule.model.sample_loss import sample_log_probs
from mm_datamodule.run.each_row import each_row_once
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.run import Run
from mm_datamodule.run.settings import Split
from mm_datamodule.storage.cache_file import CacheFile, UnwritableCacheError
from mm_datamodule.storage.digests import digest
from mm_datamodule.trainer.strategies import through_strategy
from mm_datamodule.types.text import counted

log = logging.getLogger(__name__)
Table: TypeAlias = dict[str, Tensor]  # "rows", in ascending order, and their "log_probs", [rows, 2]
_MOST_WARNINGS = 10


class Reference:
    def __init__(self) -> None:
        self.weights: str | None = None  # their digest
        self.is_loaded = True  # whether the module still has those weights
        self._tables: dict[str, Table] = {}  # by a key of the data
        self._keys: dict[tuple[Split, str], str] = {}  # by split and dataset, for the data that is open
        self._warnings = 0

    def begin_with(self, weights: str) -> None:
        if weights != self.weights:
            self.weights, self._tables = weights, {}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "tables": dict(self._tables)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.is_loaded = state["weights"], False
        self._tables = {
            key: {name: values.cpu() for name, values in table.items()} for key, table in state["tables"].items()
        }

    def prepare(
        self, module: LightningModule, run: Run, name: Split, reload: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Have the values of all of a split's pairs ready. All ranks must call this together."""
        split = run.split(name)
        assert isinstance(split, PlannedSplit)  # the settings refuse a stream of pairs
        if name == "train" and (augmented := [one.name for one in split.datasets if one.source.spec.augment]):
            raise ConfigError(
                f"Dataset {augmented[0]!r} has an augment, and the reference is computed once, so it would see other "
                'images than the model does. Take augment out, or use a loss with no reference: "simpo" or "orpo".'
            )
        keys = _data_keys(split)
        self._keys |= {(name, dataset): key for dataset, key in keys.items()}
        if not (lacking := {dataset: key for dataset, key in keys.items() if key not in self._tables}):
            return
        trainer = module.trainer
        # The content of a dataset with no key, such as a user's class, may differ in the next run.
        cached = lacking.keys() & {one.name for one in split.datasets if one.source.key is not None}
        files = {dataset: self._file(module, split, dataset, lacking[dataset]) for dataset in cached}
        # Only one rank asks the cache, since nodes may have caches of their own and must agree on what to compute.
        found = {dataset: _read(file) for dataset, file in files.items()} if trainer.is_global_zero else None
        tables = dict.fromkeys(lacking) | gather(found)[0]
        if missing := [dataset for dataset, table in tables.items() if table is None]:
            with nullcontext() if self.is_loaded else reload():
                tables |= _compute(module, run, each_row_once(split, missing))
            for dataset in cached.intersection(missing) if trainer.is_global_zero else ():
                _write(files[dataset], tables[dataset])
        self._tables |= {lacking[dataset]: table for dataset, table in tables.items()}

    def of(self, split: Split, info: BatchInfo) -> tuple[Tensor, Tensor]:
        """Return the values of a batch's pairs on the CPU, and whether each pair has any."""
        found = [self._of_pair(split, sample) for sample in info.samples[::2]]
        values = torch.tensor([one or [0.0, 0.0] for one in found], dtype=torch.float32, device="cpu").view(-1, 2)
        return values, torch.tensor([one is not None for one in found], dtype=torch.bool, device="cpu")

    def _of_pair(self, split: Split, sample: SampleInfo) -> list[float] | None:
        table = self._tables[self._keys[split, sample.dataset]]
        rows = table["rows"].numpy()
        if (place := int(rows.searchsorted(sample.index))) < len(rows) and rows[place] == sample.index:
            return table["log_probs"][place].tolist()
        if self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            log.warning(
                "%s, row %d has no loss, since it could not be loaded when the reference was computed. To take it into "
                "a new run, first run `mm-datamodule index --clear`.",
                sample.file,
                sample.row,
            )
        return None

    def _file(self, module: Any, split: PlannedSplit, dataset: str, data_key: str) -> CacheFile:
        model = module.model.config.to_json_string(), module.trainer.precision
        path = split.settings.cache_dir / "reference" / f"{digest(repr((self.weights, model, data_key)), length=24)}.pt"
        return CacheFile(path, f"the reference log-probabilities of {dataset!r}")


def _data_keys(split: PlannedSplit) -> dict[str, str]:
    """Cover each dataset's content, how it is encoded, and which of its rows are taken."""
    keys = {}
    for one, indexed, census in zip(split.datasets, split.table.indexed, split.table.censuses, strict=True):
        content = one.source.key or (one.name, indexed.index.content_digest)  # an object in memory has no key
        keys[one.name] = digest(repr((content, one.encoder.key, one.options, census.digest)), length=24)
    return keys


def _read(file: CacheFile) -> Table | None:
    table: Table | None = torch.load(path, weights_only=True) if (path := file.find()) else None
    return table


def _write(file: CacheFile, table: Table) -> None:
    if not table["log_probs"].isfinite().all():  # the loss will name the rows, and a mended run must not inherit them
        return
    try:
        file.write(partial(torch.save, table))
    except UnwritableCacheError:
        log.warning("The cache cannot take %s, so only this run's checkpoints will hold them.", file.purpose)


def _compute(module: Any, run: Run, split: PlannedSplit) -> dict[str, Table]:
    """Run an evaluation pass, in which every rank has as many micro-batches, with the fillers that FSDP needs."""
    trainer, batch_log = module.trainer, BatchLog(split)
    loader, precision = SizedLoader(run, split, PlannedSteps(split), batch_log), trainer.precision_plugin
    datasets: list[str] = []
    rows: list[int] = []
    values = []
    title = "Computing the reference's log-probabilities"
    rank_zero_info(f"{title}, in {counted(len(loader), 'micro-batch')} a rank.")
    shown = trainer.is_global_zero and trainer.progress_bar_callback is not None
    with _evaluating(module), torch.no_grad():
        try:
            for number, batch in enumerate(track(loader, title, console=Console(stderr=True), disable=not shown)):
                info = batch_log.infos.pop(number)
                batch = precision.convert_input(batch)
                with precision.val_step_context():
                    values.append(through_strategy(module, partial(sample_log_probs, module.model, info=info), batch))
                datasets += (sample.dataset for sample in info.samples[::2])
                rows += (sample.index for sample in info.samples[::2])
        finally:
            loader.close()
    parts = gather((datasets, rows, torch.cat(values).view(-1, 2).cpu().numpy() if values else np.zeros((0, 2))))
    return _by_dataset([one.name for one in split.datasets], parts)


def _by_dataset(names: Sequence[str], parts: Sequence[tuple[list[str], list[int], Any]]) -> dict[str, Table]:
    numbers = {name: number for number, name in enumerate(names)}
    owners = np.array([numbers[name] for datasets, _, _ in parts for name in datasets])
    rows = np.array([row for _, own, _ in parts for row in own], np.int64)
    values = np.concatenate([own for _, _, own in parts], dtype=np.float32)
    tables = {}
    for name, number in numbers.items():
        distinct, first = np.unique(rows[owners == number], return_index=True)  # tensor-parallel peers repeat rows
        tables[name] = {
            "rows": torch.from_numpy(distinct),
            "log_probs": torch.from_numpy(values[owners == number][first]),
        }
    return tables


@contextmanager
def _evaluating(module: LightningModule) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
