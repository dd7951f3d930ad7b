"""Makes ranks whose streams differ in length end on the same step, without dropping any data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def steps_in_lockstep(
    items: Iterable[T],
    step_size: int,
    count: Callable[[list[T]], Sequence[float]],
    group: "dist.ProcessGroup | None" = None,
) -> Iterator[tuple[list[T], list[float]]]:
    """Yield this rank's items of each step, with the sums over all ranks of the numbers that `count` gives for them.

    A rank that has run out gets short or empty steps until every rank has. There is one all-reduce for each step, so
    all ranks of `group` must iterate, in their main process.
    """
    stream = iter(items)
    while True:
        step = list(islice(stream, step_size))
        all_items, *totals = sum_over_ranks([len(step), *count(step)], group)
        if not all_items:
            return
        yield step, totals


def sum_over_ranks(values: Sequence[float], group: "dist.ProcessGroup | None" = None) -> list[float]:
    if rank_count(group) == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=flag_device(dist.get_backend_config(group)))
    dist.all_reduce(totals, group=group)
    return totals.tolist()


def rank_count(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def flag_device(backend_config: str) -> str:
    """Pick a device from a backend config such as "cpu:gloo,cuda:nccl". The CPU is best, since it stalls no GPU."""
    devices = [pair.partition(":")[0] for pair in backend_config.split(",")]
    return "cpu" if "cpu" in devices else devices[0]
