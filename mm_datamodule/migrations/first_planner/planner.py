"""Planning a whole epoch as one table: draw the samples, batch them, make whole steps, and order those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_datamodule.migrations.first_planner.draws import Draws, Group, SampleSizes, check_groups
from mm_datamodule.planning.arrays import (
    Floats,
    Ints,
    Purpose,
    Ragged,
    RandomBits,
    permutation,
    random_bits,
    round_up,
    sorted_order,
)
from mm_datamodule.planning.balance import split_to_whole_steps
from mm_datamodule.planning.bucketing import Bucketer
from mm_datamodule.planning.packing import Packer, checked_lengths
from mm_datamodule.planning.settings import PlanSettings, longest_sample
from mm_datamodule.planning.steps import micro_batch_costs
from mm_datamodule.storage.digests import digest


@dataclass(frozen=True, kw_only=True, eq=False)
class EpochPlan:
    sample_ids: Ints  # of all micro-batches, end to end
    offsets: Ints  # micro-batch m is sample_ids[offsets[m] : offsets[m + 1]]
    costs: Floats
    micro_batches_per_step: int

    def digest(self) -> str:
        shape = f"{self.micro_batches_per_step} {len(self.offsets)}"
        return digest(shape, np.asarray(self.offsets, "<i8"), np.asarray(self.sample_ids, "<i4"))


class FirstPlanner:
    """Plans any epoch from its number alone."""

    def __init__(self, sizes: SampleSizes, groups: Sequence[Group], settings: PlanSettings) -> None:
        check_groups(groups, len(sizes.lengths))
        self._sizes = sizes = replace(sizes, lengths=checked_lengths(sizes.lengths, longest_sample(settings)))
        self._settings = settings
        self._draws = Draws(sizes, groups, settings)
        self._batcher = self._make_batcher()
        self.steps: int = -(-len(self._batcher) // int(settings.micro_batches_per_step))  # in every epoch

    def _make_batcher(self) -> "Packer | Bucketer | _Padder":
        settings, lengths = self._settings, self._draws.lengths
        if settings.batching == "pad":
            return _Padder(len(lengths), int(settings.micro_batch_size), settings.shuffle)
        if settings.batching == "bucket":
            return Bucketer(round_up(lengths, settings.pad_to_multiple_of), settings.budget)
        separator = int(settings.separator)
        lengths = lengths + separator if separator else lengths
        return Packer(lengths, settings.longest_pack + separator, random_bits(settings.random_seed, Purpose.SLOTS))

    def epoch(self, number: int) -> EpochPlan:
        settings, sizes = self._settings, self._sizes
        per_step = int(settings.micro_batches_per_step)
        bits = random_bits(settings.random_seed, Purpose.EPOCH, number if settings.shuffle else 0)
        batches = self._batcher.fill(bits)
        batches = Ragged(self._draws.drawn(batches.items, int(number)), batches.offsets)
        if settings.in_order:
            batches.items.sort()
        batches = split_to_whole_steps(batches, per_step, None if settings.batching == "pad" else self._sample_costs)
        costs = micro_batch_costs(batches, sizes.lengths[batches.items], sizes.media_tokens[batches.items], settings)
        if not settings.in_order:
            order = _arrange_steps(costs, per_step, settings.balance_window, bits)
            batches, costs = batches.take(order), costs[order]
        return EpochPlan(
            sample_ids=batches.items, offsets=batches.offsets, costs=costs, micro_batches_per_step=per_step
        )

    def times_before(self, epoch: int) -> Ints:
        """Return how often the epochs before this one have had each sample."""
        return self._draws.times_before(epoch)

    def _sample_costs(self, sample_ids: Ints) -> Floats:
        return self._settings.cost.cost(self._sizes.lengths[sample_ids], self._sizes.media_tokens[sample_ids])


@dataclass(frozen=True)
class _Padder:
    samples: int
    size: int
    shuffle: bool

    def __len__(self) -> int:
        return -(-self.samples // self.size)

    def fill(self, bits: RandomBits) -> Ragged:
        order = permutation(self.samples, bits) if self.shuffle else np.arange(self.samples, dtype=np.int32)
        return Ragged(order, np.append(np.arange(0, self.samples, self.size), self.samples))


def _arrange_steps(costs: Floats, per_step: int, window: int, bits: RandomBits) -> Ints:
    order = permutation(len(costs), bits)
    if window == 1 or per_step == 1:
        return order
    steps = len(costs) // per_step
    window = min(window, steps)
    span = window * per_step
    whole = len(order) - len(order) % span
    for windows in (order[:whole].reshape(-1, span), order[whole:].reshape(1, -1)):
        windows[:] = np.take_along_axis(windows, np.argsort(costs[windows], axis=1, kind="stable"), axis=1)
    return order.reshape(steps, per_step)[sorted_order(np.arange(steps) // window, bits)].ravel()
