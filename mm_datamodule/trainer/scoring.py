"""Finding each training row's loss under a model."""

from collections.abc import Generator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from mm_datamodule.batching.batch_info import SampleInfo
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.weights import weights_digest
from mm_datamodule.run.each_row import rows_once
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.ranks import gather, on_all_ranks
from mm_datamodule.run.run import Run
from mm_datamodule.storage.digests import digest
from mm_datamodule.trainer.extra_pass import batches_of, log_probs_of, share_results
from mm_datamodule.trainer.score_file import ScoreFile
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.text import counted


def score_rows(module: Any, run: Run, path: Path) -> None:
    """Write a line for each row that training may draw. All ranks must call this together, and the first one writes."""
    train, trainer = run.planned("train", "score"), module.trainer
    key = _key_of(module, train)
    file = on_all_ranks(lambda: _open(path, key, train) if trainer.is_global_zero else None)
    left = gather(_rows_left(train, file) if file else None)[0]
    count = sum(rows.count() for rows in left.values())
    rank_zero_info(f"{counted(count, 'row')} to score.")

    def losses() -> Generator[list[tuple[SampleInfo, float]], None, None]:
        with batches_of(trainer, run, rows_once(train, left), "Scoring") as batches:
            for batch, info in batches:
                scored = list(zip(info.samples, (-log_probs_of(module, batch, info)).tolist(), strict=True))
                yield [] if trainer.global_rank % info.context_parallel else scored  # peers have the same

    def keep(batches: list[list[tuple[SampleInfo, float]]]) -> None:
        if file:
            file.add(chain.from_iterable(batches))

    if count:
        share_results(trainer, losses(), keep)
    if file:
        failed = sum(rows.count() for rows in _rows_left(train, file).values())
        remark = f" {counted(failed, 'row')} failed to load, as {train.load_failures} lists." if failed else ""
        rank_zero_info(f"Wrote the loss of {counted(file.finish(), 'row')} to {path}, the highest first.{remark}")


def _key_of(module: Any, train: PlannedSplit) -> str:
    """Return a digest of all that decides a line, so that no pass goes on from another model's or other data's."""
    weights = sorted(set(gather(weights_digest(module.model))))
    model = weights, module.model.config.to_json_string(), module.trainer.precision, train.settings.dtype
    rows = [one.key for one in train.index.filtered]
    reading = [(one.name, one.encoder.key, one.options, one.source.spec.keep) for one in train.datasets]
    return digest(repr((model, rows, reading, [one.source.file_names for one in train.datasets])))


def _open(path: Path, key: str, train: PlannedSplit) -> ScoreFile:
    files = [name for one in train.datasets for name in (*one.source.file_names, *one.source.spec.exclude)]
    if path.is_dir() or path.resolve() in (Path(name).resolve() for name in files):
        raise ConfigError(f"--output {path} is a folder, or a file that a dataset reads. Give another file.")
    try:
        return ScoreFile(path, key, [dataset.name for dataset in train.datasets])
    except OSError as error:
        raise ConfigError(f"--output {path} cannot be written: {error.strerror}. Give another file.") from error


def _rows_left(train: PlannedSplit, file: ScoreFile) -> Mapping[str, Mask]:
    """Return, by dataset, the rows of which some sample has not been scored."""
    left = {}
    for dataset, filtered in zip(train.indexed, train.index.filtered, strict=True):
        wanted = np.bincount(filtered.groups.groups.samples["row"], minlength=dataset.size)
        left[dataset.name] = Mask.of(wanted > np.bincount(file.rows_scored(dataset.name), minlength=dataset.size))
    return left
