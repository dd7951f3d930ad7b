"""This process's place among the data-parallel ranks, and the check that all ranks opened the same data."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from mm_datamodule.errors import ConfigError, DataError, UserError
from mm_datamodule.index.workers import own_cores
from mm_datamodule.model.peers import Peers

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Ranks:
    rank: int = 0  # tensor-parallel and context-parallel peers share one
    count: int = 1
    peers: int = 1  # the processes that split each of this rank's micro-batches
    on_this_node: int = 1  # processes, whatever their parallelism
    sharing_cores: int = 1  # those of them that may run on this process's cores
    syncs_gradients: bool = False  # if so, every training micro-batch must use the same parameters
    shards_weights: bool = False  # if so, the same holds in evaluation
    device: torch.device | None = None  # where batches are delivered
    is_given: bool = False  # by `data_parallel` or `context_parallel`

    @classmethod
    def of_process_group(cls) -> Self:
        """Return the ranks of a plain loop. It may wrap its model in anything, so the strictest case is assumed."""
        if not is_distributed():
            return cls()
        return cls(rank=dist.get_rank(), count=dist.get_world_size(), syncs_gradients=True, shards_weights=True)

    def placed(self, data_parallel: tuple[int, int] | None) -> Self:
        """Apply the user's `data_parallel`, and learn which processes share this node. All must call this together.

        A scheduler may bind each process to cores of its own, or leave them all the same ones.
        """
        host, cores = socket.gethostname(), own_cores()
        processes = gather((host, cores, data_parallel))
        nearby = [theirs for their_host, theirs, _ in processes if their_host == host]
        ranks = replace(self, on_this_node=len(nearby), sharing_cores=sum(bool(cores & theirs) for theirs in nearby))
        _check_places([place for *_, place in processes])
        if data_parallel is None:
            return ranks
        rank, size = data_parallel
        several = size > 1 or self.syncs_gradients
        return replace(ranks, rank=rank, count=size, syncs_gradients=several, shards_weights=several, is_given=True)

    def with_peers(self, context_parallel: int) -> Self:
        """Make one rank of each run of so many processes. All must call this together."""
        if context_parallel == 1:
            return self
        processes = dist.get_world_size() if is_distributed() else 1
        if self.is_given or self.count != processes:
            raise ConfigError(
                "context_parallel cannot be combined with data_parallel or with tensor parallelism. Leave "
                "data_parallel out, and give ModelParallelStrategy tensor_parallel_size=1."
            )
        if processes % context_parallel:
            raise ConfigError(
                f"context_parallel={context_parallel} does not divide this run's number of processes, which is "
                f"{processes}. Change it, or the number of devices."
            )
        Peers.of(context_parallel)  # makes their process group, now that all are here
        rank, count = self.rank // context_parallel, self.count // context_parallel
        return replace(self, rank=rank, count=count, peers=context_parallel, is_given=True)

    def without_peers(self) -> Self:
        """Undo `with_peers`."""
        return self if self.peers == 1 else replace(self, rank=dist.get_rank(), count=dist.get_world_size(), peers=1)


def parse_data_parallel(written: Any) -> tuple[int, int] | None:
    match written:
        case None:
            return None
        case [int(rank), int(size)] if 0 <= rank < size:
            return rank, size
    raise ConfigError(f"data_parallel must be (rank, size), with the rank from 0 to size - 1, not {written!r}.")


def _check_places(places: list[tuple[int, int] | None]) -> None:
    """A process group that is smaller than the size is one part of a larger job, which cannot be checked from here."""
    if len(sizes := {place and place[1] for place in places}) == 1:
        size, holders = sizes.pop(), Counter(places)
        if size is None or size > len(places) or (len(holders) == size and len(set(holders.values())) == 1):
            return
    raise ConfigError(
        f"The processes have data_parallel={list(dict.fromkeys(places))}, so some rows would be repeated and others "
        "lost. Give them all the same size, and give each rank to the same number of them."
    )


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def on_all_ranks(attempt: Callable[[], T], facts: Callable[[T], Mapping[str, object]] = lambda _: {}) -> T:
    """Call `attempt` on every rank, and raise on all of them if one fails or if the `facts` of their results differ."""
    try:
        result = attempt()
    except UserError as error:
        gather(str(error))
        raise
    outcomes = gather(facts(result))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise DataError(f"Rank {rank} stopped: {outcome}")
    for rank, theirs in enumerate(outcomes):
        if differing := sorted({name for name, _ in theirs.items() ^ outcomes[0].items()}):
            raise DataError(
                f"Ranks 0 and {rank} differ in {' and '.join(differing)}, so some rows would be repeated and others "
                "lost. Give every rank the same files, media and settings, with no seed or shard of its own."
            )
    return result


def gather(value: object) -> list[Any]:
    """Return every process's value, in their order. All must call this together."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
