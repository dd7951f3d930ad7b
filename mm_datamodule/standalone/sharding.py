"""Gives each rank its own part of a wrapped loader, unless the user has sharded it already.

A loader's type does not tell which it is, since a plain DataLoader may hold a dataset that is one rank's shard. So the
ranks compare what their loaders begin with. If that is the same on all of them, each takes every n-th item.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from mm_datamodule.batching.lockstep import rank_count
from mm_datamodule.batching.sample_digest import sample_digest
from mm_datamodule.types.sample import Sample

_ITEMS_COMPARED = 16
_TORCH_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def own_items(
    loader: Iterable[Any], samples_in: Callable[[Any], Iterable[Sample]], group: "dist.ProcessGroup | None"
) -> Iterable[Any]:
    """Return this rank's items of one pass over `loader`. All ranks of `group` must call this together."""
    ranks, sampler = rank_count(group), _sampler_of(loader)
    if ranks == 1:
        return loader
    every_nth = slice(dist.get_rank(group), None, ranks)
    # Ranks may shuffle with unlike seeds, so they compare and shard the order that the first rank's seed gives.
    seed = _gather(int(torch.randint(2**62, (), generator=getattr(sampler, "generator", None), device="cpu")), group)[0]
    can_skip = _can_choose_keys(loader, sampler)
    items = iter(_with_keys(loader, seed, slice(_ITEMS_COMPARED)) if can_skip else loader)
    first = list(islice(items, _ITEMS_COMPARED))
    digests = _gather(_digests([sample for item in first for sample in samples_in(item)]), group)
    # Tensor-parallel peers get the same items from their DistributedSampler, as they should.
    is_sharded = isinstance(sampler, DistributedSampler) or any(theirs != digests[0] for theirs in digests)
    if can_skip:
        return loader if is_sharded else _with_keys(loader, seed, every_nth)
    whole = chain(_emptying(first), items)
    return whole if is_sharded else islice(whole, every_nth.start, None, ranks)


def _sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def _can_choose_keys(loader: Any, sampler: Any) -> bool:
    """Tell whether it is made of torch's own parts. Any other may keep a state, which a second pass would disturb."""
    return (
        type(loader) is DataLoader
        and type(loader.batch_sampler) in (BatchSampler, type(None))
        and type(sampler) in _TORCH_SAMPLERS
    )


def _with_keys(loader: Any, seed: int, chosen: slice) -> Iterable[Any]:
    """Return a copy of a DataLoader that shuffles with `seed`, and loads only the `chosen` ones of its items."""
    keys = copy.copy(_sampler_of(loader))
    keys.generator = torch.Generator().manual_seed(seed)
    if (batches := loader.batch_sampler) is not None:
        keys = BatchSampler(keys, batches.batch_size, batches.drop_last)
    copied: Iterable[Any] = copy.copy(loader)
    # A DataLoader refuses to have these set in the usual way.
    vars(copied)["sampler" if batches is None else "batch_sampler"] = _Slice(keys, chosen)
    vars(copied)["persistent_workers"] = False
    return copied


@dataclass
class _Slice:
    keys: Iterable[Any]
    chosen: slice

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self.keys, self.chosen.start, self.chosen.stop, self.chosen.step)


def _digests(samples: list[Sample]) -> list[int]:
    """Media may be augmented at random, so they count only if the tokens do not tell the samples apart."""
    of_tokens = [sample_digest(replace(sample, media=())) for sample in samples]
    return of_tokens if len(set(of_tokens)) == len(samples) > 1 else list(map(sample_digest, samples))


def _emptying(items: list[Any]) -> Iterator[Any]:
    """Let go of each item as it is yielded, or it would stay in memory for the whole pass."""
    while items:
        yield items.pop(0)


def _gather(value: object, group: "dist.ProcessGroup | None") -> list[Any]:
    values: list[Any] = [None] * rank_count(group)
    dist.all_gather_object(values, value, group)
    return values
