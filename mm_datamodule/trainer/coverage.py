"""Accounting for every row in `test` and `predict`, also for those that give no sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.trainer.generation import Answer


def rows_left_out_ahead(split: OpenSplit | None) -> list[BadRow]:
    """Return the rows that are in no batch, since the index already shows that they cannot be used."""
    return split.rows_without_sample() if split else []


def prediction_line(sample: SampleInfo, answer: Answer) -> dict[str, Any]:
    return _line(sample) | {
        "id": sample.id,
        "prediction": answer.text,
        "reference": next(iter(sample.references), None),
        "accepted": list(sample.references),
        "columns": dict(sample.columns),
        "cut_off": answer.is_cut_off,
    }


def failure_line(row: BadRow) -> dict[str, Any]:
    return _line(row) | {"error": row.cause}


def _line(row: SampleInfo | BadRow) -> dict[str, Any]:
    """Return every key that a line has, so that the file reads as one table."""
    return {
        "id": None,
        "dataset": row.dataset,
        "file": row.file,
        "row": row.row,
        "prediction": None,
        "reference": None,
        "accepted": [],
        "columns": {},
        "cut_off": False,
        "error": None,
    }


def covered_rows(split: OpenSplit, infos: Iterable[BatchInfo]) -> dict[str, float]:
    """Return the metrics that say how many rows a pass has covered, and skipped. All ranks must call this."""
    own = [(_places(info.samples), _places(info.skipped)) for info in infos]
    batches = [batch for theirs in gather(own) for batch in theirs]
    covered = {place for places, _ in batches for place in places}
    skipped = {place for _, places in batches for place in places}.union(_places(rows_left_out_ahead(split))) - covered
    by_dataset = Counter(dataset for dataset, *_ in covered)
    figures = {"rows": len(covered), "skipped_rows": len(skipped)}
    figures |= {f"rows/{dataset.name}": by_dataset[dataset.name] for dataset in split.datasets}
    return {f"{split.name}_{name}": float(count) for name, count in figures.items()}


def _places(rows: Sequence[SampleInfo | BadRow]) -> list[tuple[str, str, int]]:
    return [(row.dataset, row.file, row.row) for row in rows]
