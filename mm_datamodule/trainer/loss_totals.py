"""Adding up a loss's figures by dataset on the device, to be logged now and then."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mm_datamodule.batching.device import on_device
from mm_datamodule.run.ranks import is_distributed


class LossTotals:
    """Running sums for each dataset, such as of "labels" and "loss". The first column is the count to divide by."""

    def __init__(self, *columns: str) -> None:
        self._columns = columns
        self._sums: dict[str | None, Tensor] = {}

    def add(self, datasets: Sequence[str | None], **figures: Tensor) -> None:
        """Add a micro-batch. Each figure has a value for each sample, and `datasets` has its dataset, or None."""
        table = torch.stack([figures[name].detach().float() for name in self._columns], 1)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(datasets))}
        owners = torch.tensor([numbers[name] for name in datasets], dtype=torch.long, device="cpu")
        sums = table.new_zeros(len(numbers), len(self._columns)).index_add(0, on_device(owners, table.device), table)
        for name, row in zip(numbers, sums, strict=True):
            self._sums[name] = self._sums[name] + row if name in self._sums else row

    def total(self, datasets: Sequence[str], device: torch.device) -> dict[str, dict[str, float]]:
        """Return the sums over all ranks, from one collective.

        Each key is the suffix of a metric's name: "" for all the data, and "/<dataset>" for each dataset that some rank
        has met. All ranks must call this together, with the same `datasets`.
        """
        zeros = torch.zeros(len(self._columns), dtype=torch.float32, device=device)
        table = torch.stack([sum(self._sums.values(), zeros), *(self._sums.get(name, zeros) for name in datasets)])
        if is_distributed():
            dist.all_reduce(table)
        rows = zip(["", *(f"/{name}" for name in datasets)], table.tolist(), strict=True)
        return {suffix: dict(zip(self._columns, row, strict=True)) for suffix, row in rows if row[0]}

    def reset(self) -> None:
        self._sums = {}
