"""Putting one window's draws into micro-batches.

Most windows fill a `Template`, which is solved once and so gives them all the same number of micro-batches. A window
that is unlike the others is packed for itself, by `batch_in_turn`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mm_datamodule.planning.arrays import (
    Ints,
    Purpose,
    Ragged,
    RandomBits,
    permutation,
    random_bits,
    round_up,
    running_totals,
    sorted_order,
)
from mm_datamodule.planning.bucketing import Bucketer
from mm_datamodule.planning.packing import Packer
from mm_datamodule.planning.samplers import Sampler
from mm_datamodule.planning.settings import PlanSettings

# One group that a window takes from a sampler. `SamplerOrder.at` explains the pass, the place and the turn.
DRAW = np.dtype([("sampler", "<i4"), ("pass", "<i4"), ("place", "<i4"), ("length", "<i4"), ("turn", "<i8")])
Draws = np.ndarray
_MOST_PHASES = 64


@dataclass(frozen=True)
class Pools:
    """Says which draws may share a micro-batch, and makes the batchers for them."""

    samplers: Sequence[Sampler]
    settings: PlanSettings

    def divide(self, samplers: Ints) -> Iterator[tuple[int, Ints]]:
        """Given the sampler of each draw, yield each pool and the numbers of its draws."""
        pools = np.array([sampler.pool for sampler in self.samplers])[samplers]
        return ((pool, np.flatnonzero(pools == pool)) for pool in np.unique(pools).tolist())

    def reserved(self, pool: int) -> int:
        return next(sampler.reserved for sampler in self.samplers if sampler.pool == pool)

    def batcher(self, pool: int, lengths: Ints, bits: RandomBits) -> Packer | Bucketer:
        settings = self.settings
        if settings.batching == "bucket":
            return Bucketer(round_up(lengths, settings.pad_to_multiple_of), settings.budget)
        # Every group pays for a separator, and the pack gets back the one that its last group does not need.
        separator = int(settings.separator)
        return Packer(lengths + separator, settings.longest_pack + separator - self.reserved(pool), bits)


class Template:
    """Micro-batches of empty slots. The draws of any window fit them, the longest draw into the longest slot."""

    def __init__(self, slots: Sequence[Ints], pools: Pools) -> None:
        """`slots` has, for each sampler, the lengths that its draws of one window never exceed."""
        self._pools, lengths = pools, np.concatenate(slots).astype(np.int32)
        bits = random_bits(pools.settings.random_seed, Purpose.SLOTS)
        self._batchers = {
            pool: (pools.batcher(pool, np.sort(lengths[own]), bits), len(own))
            for pool, own in pools.divide(np.repeat(np.arange(len(slots)), list(map(len, slots))))
        }

    def __len__(self) -> int:
        return sum(len(batcher) for batcher, _ in self._batchers.values())

    def fill(self, draws: Draws, bits: RandomBits) -> Ragged:
        """Return micro-batches of the draws' numbers, in a random order. Those that would stay empty are left out."""
        parts = []
        for pool, own in self._pools.divide(draws["sampler"]):
            batcher, slots = self._batchers[pool]
            in_slot = np.concatenate([np.full(slots - len(own), -1), own[sorted_order(draws["length"][own], bits)]])
            batches = batcher.fill(bits)
            filled = Ragged(in_slot[batches.items], batches.offsets)
            parts.append(filled.where(filled.items >= 0))
        batches = Ragged.join(parts)
        return batches.take(permutation(len(batches), bits))


def ends_a_pass(draws: Draws) -> bool:
    """Whether some sampler ends a pass inside the window. The draws are in the order of samplers and positions."""
    return bool(len(_pass_ends(draws)))


def batch_in_turn(draws: Draws, pools: Pools, bits: RandomBits) -> Ragged:
    """Return micro-batches of the draws' numbers, in an order in which each sampler ends a pass before the next.

    The window is cut into phases wherever a pass ends, and each phase is packed alone. Its emptiest pack is then
    topped up from the next phase, and comes first there.
    """
    settings = pools.settings
    if not len(draws):
        return Ragged(np.zeros(0, np.int64), np.zeros(1, np.int64))
    if settings.batching == "pad":
        order = np.arange(len(draws)) if settings.in_order else sorted_order(_phases(draws, bits), bits)
        return Ragged(order, np.append(np.arange(0, len(draws), settings.micro_batch_size), len(draws)))
    phases, done = Ragged.grouping(_phases(draws, bits)), []
    unfinished: dict[int, Ints] = {}
    for members in filter(len, np.split(phases.items, phases.offsets[1:-1])):
        waiting, unfinished = unfinished, {}
        first, rest = [], []
        for pool, own in pools.divide(draws["sampler"][members]):
            batches = _top_up(waiting.pop(pool, None), members[own], draws["length"], pool, pools, bits)
            if settings.batching == "pack":
                unfinished[pool] = batches.take(np.array([len(batches) - 1])).items
                batches = batches.take(np.arange(len(batches) - 1))
            first.append(batches.take(np.arange(min(1, len(batches)))))
            rest.append(batches.take(np.arange(1, len(batches))))
        others = Ragged.join(rest)
        done += [*map(Ragged.single, waiting.values()), *first, others.take(permutation(len(others), bits))]
    return Ragged.join([*done, *map(Ragged.single, unfinished.values())])


def _top_up(begun: Ints | None, draws: Ints, lengths: Ints, pool: int, pools: Pools, bits: RandomBits) -> Ragged:
    """Batch the draws together with a pack that is begun. That pack comes first, and the emptiest other one last."""
    items, separator = Ragged(draws, np.arange(len(draws) + 1)), pools.settings.separator
    if begun is not None:
        items = Ragged.join([Ragged.single(begun), items])
    sizes = items.reduce(np.add, lengths[items.items] + separator) - separator
    batches = pools.batcher(pool, sizes.astype(np.int32), bits).fill(bits)
    loads = batches.reduce(np.add, sizes[batches.items])
    turns = np.ones(len(batches), np.int64)
    if begun is not None:
        topped_up = batches.owners()[batches.items == 0]
        turns[topped_up], loads[topped_up] = 0, loads.max() + 1
    turns[loads.argmin()] = 2
    return batches.take(sorted_order(turns, bits)).expand(items)


def _pass_ends(draws: Draws) -> Ints:
    return np.flatnonzero((np.diff(draws["turn"]) != 0) & (np.diff(draws["sampler"]) == 0)) + 1


def _phases(draws: Draws, bits: RandomBits) -> Ints:
    """Spread each sampler's draws evenly over the time from 0 to 1, pass after pass, and cut it where a pass ends."""
    if not len(ends := _pass_ends(draws)):
        return np.zeros(len(draws), np.int64)
    samplers, counts = draws["sampler"], np.bincount(draws["sampler"])
    firsts = running_totals(counts)[samplers]
    cuts = np.unique((ends - firsts[ends]) / counts[samplers[ends]])
    if len(cuts) >= _MOST_PHASES:
        cuts = cuts[np.arange(1, _MOST_PHASES) * len(cuts) // _MOST_PHASES]
    passes = np.searchsorted(np.union1d(ends, firsts), np.arange(len(draws)), "right")
    turns = np.empty(len(draws), np.int64)
    turns[sorted_order(passes, bits)] = np.arange(len(draws))
    within_turn = (2 * (bits.random_raw(len(draws)) >> np.uint64(48)) + 1) / 2**17
    phases: Ints = np.searchsorted(cuts, (turns - firsts + within_turn) / counts[samplers])
    return phases
