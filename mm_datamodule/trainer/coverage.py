"""Accounting for every row in `test` and `predict`, also for those that give no sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.split import OpenSplit


def rows_left_out_ahead(split: OpenSplit | None) -> list[BadRow]:
    """Return the rows that are in no batch, since the index already shows that they cannot be used."""
    return split.rows_without_sample() if split else []


def prediction_line(row: SampleInfo | BadRow, answer: str | None = None, is_cut_off: bool = False) -> dict[str, Any]:
    place = {"dataset": row.dataset, "file": row.file, "row": row.row}
    return place | {
        "prediction": answer,
        "cut_off": is_cut_off,
        "error": row.cause if isinstance(row, BadRow) else None,
    }


def are_cut_off(answers: Tensor, generation_config: Any, options: dict[str, Any]) -> list[bool]:
    """Say of each generated answer whether the limit on its length ended it. `options` are those of `generate`."""
    stops, pad = (options.get(name, getattr(generation_config, name)) for name in ("eos_token_id", "pad_token_id"))
    ends = torch.tensor([] if stops is None else stops, dtype=torch.long, device="cpu").reshape(-1)
    answers = answers.cpu()
    has_ended = torch.isin(answers, ends).any(1) | (answers[:, -1] == (-1 if pad is None else pad))
    is_at_limit = answers.shape[1] >= (options.get("max_new_tokens") or 0)  # a stop string leaves no end token
    return [is_at_limit and not ended for ended in has_ended.tolist()]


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
