"""The reference log-probabilities in a checkpoint of release 0.2.0, which were stored by row number.

That release kept a table for each dataset, under a key that can no longer be computed, and did not record what the rows
held. So the values are computed again if the run's first weights are at hand, and these tables serve if they are gone.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch


def migrate_reference(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a saved reference in today's form. Older values come as "by_row", for `values_by_row`."""
    if "tables" not in state:
        return state
    nothing = {"keys": torch.zeros(0, dtype=torch.int64), "log_probs": torch.zeros(0), "complete": {}}
    return {"weights": state["weights"], "by_row": list(state["tables"].values()), **nothing}


def values_by_row(
    tables: Iterable[Mapping[str, torch.Tensor]], datasets: Iterable[str], answers: list[tuple[str, int, int]]
) -> list[float] | None:
    """Return the value of each of a split's answers, given as (dataset, row, part), or None if that is not certain.

    A table is known by its row numbers. Datasets with the same numbers have their tables in the mixture's order.
    """
    rows: dict[str, set[int]] = defaultdict(set)
    for dataset, row, _ in answers:
        rows[dataset].add(row)
    owners, candidates = defaultdict(list), defaultdict(list)
    for dataset in filter(rows.__contains__, datasets):
        owners[tuple(sorted(rows[dataset]))].append(dataset)
    for table in tables:
        candidates[tuple(table["rows"].tolist())].append(table["log_probs"].tolist())
    values = {}
    for numbers, names in owners.items():
        if len(candidates[numbers]) != len(names):
            return None
        for name, log_probs in zip(names, candidates[numbers], strict=True):
            values[name] = dict(zip(numbers, log_probs, strict=True))
    return [values[dataset][row][part] for dataset, row, part in answers]
