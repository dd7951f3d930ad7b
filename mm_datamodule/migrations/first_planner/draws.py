"""Choosing the samples of an epoch.

A draw is a place for one sample in the epoch. Without weights there is one for each sample. With weights of 3 and 1 and
an epoch of 100 samples, the two groups get 75 and 25 draws, which a Rotation fills with other samples in each epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_datamodule.errors import ConfigError
from mm_datamodule.migrations.first_planner.rotation import Rotation
from mm_datamodule.planning.arrays import Ints, random_bits
from mm_datamodule.planning.rates import ShareSize, apportion
from mm_datamodule.planning.settings import PlanSettings

_ROTATION = 2  # the purpose of its random bits, which today's planner does not use


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleSizes:
    """One entry for each sample id."""

    lengths: Ints
    label_tokens: Ints
    media_tokens: Ints


@dataclass(frozen=True, kw_only=True)
class Group:
    """The samples that share one weight."""

    name: str  # as the mixture spells it
    start: int  # its first sample id
    stop: int  # one past its last
    weight: float | None = None  # relative to the other groups'; None in every group means the natural shares
    repeats: int = 1  # multiplies its natural share


class Draws:
    def __init__(self, sizes: SampleSizes, groups: Sequence[Group], settings: PlanSettings) -> None:
        self._rotations: list[tuple[int, Rotation]] = []
        self.lengths = lengths = sizes.lengths  # for each draw, the longest sample that it gives in any epoch
        if groups[0].weight is None and settings.temperature == 1 and settings.samples_per_epoch is None:
            return
        by = {"samples": None, "tokens": lengths, "label_tokens": sizes.label_tokens}[settings.weight_by]
        counts = apportion([_size(group, by) for group in groups], settings)
        for number, (group, count) in enumerate(zip(groups, counts, strict=True)):
            span, bits = slice(group.start, group.stop), random_bits(settings.random_seed, _ROTATION, number)
            rotation = Rotation(lengths[span], None if by is None else by[span], count, bits)
            self._rotations.append((int(group.start), rotation))
        self.lengths = lengths[np.concatenate([start + rotation.longest() for start, rotation in self._rotations])]

    def drawn(self, draws: Ints, epoch: int) -> Ints:
        """Return the sample that each of these draws gives in this epoch. A draw is a position in `lengths`."""
        if not self._rotations:
            return draws
        return np.concatenate([start + rotation.epoch(epoch) for start, rotation in self._rotations])[draws]

    def times_before(self, epoch: int) -> Ints:
        if not self._rotations:
            return np.full(len(self.lengths), epoch)
        return np.concatenate([rotation.times_before(epoch) for _, rotation in self._rotations])


def _size(group: Group, amounts: Ints | None) -> ShareSize:
    samples = int(group.stop - group.start)
    total = samples if amounts is None else int(amounts[group.start : group.stop].sum(dtype=np.int64))
    weight = total * group.repeats if group.weight is None else float(group.weight)
    return ShareSize(name=group.name, weight=weight, samples=samples, total=total)


def check_groups(groups: Sequence[Group], samples: int) -> None:
    if not samples:
        raise ConfigError("There are no samples to plan. Check the mixture.")
    if [0, *(group.stop for group in groups)] != [*(group.start for group in groups), samples]:
        raise ValueError(f"The groups must cover sample ids 0 to {samples} in order, but they are {groups}.")
