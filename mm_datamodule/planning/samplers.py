"""A sampler gives groups without end: first any that have come less often than the others, then all, again and again.

Its `passes` list the groups of each pass, and the last one is repeated. If the samples a, b and c have come 0, 1 and 2
times, they are [a], [a, b] and [a, b, c]. A *position* counts from 0 along all passes, and a *place* is a group's
number in its own.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from mm_datamodule.planning.arrays import Ints
from mm_datamodule.planning.groups import SortedGroups
from mm_datamodule.planning.order import PassOrder


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampler:
    passes: tuple[SortedGroups, ...]
    # How many of the mixture's draws each pass but the last takes. That is its number of groups, unless they hold
    # fewer samples than whole groups do: then a draw gives more than one, so that the mixture's shares hold.
    draws: tuple[int, ...] = ()
    components: tuple[int, ...]  # the mixture's number for each that its samples name
    pool: int = 0  # only the groups of one pool go into the same packs
    reserved: int = 0  # the tokens that each of those packs keeps for the pool's trunks

    @cached_property
    def first_draws(self) -> list[int]:
        return [0, *accumulate(self.draws)]

    @cached_property
    def first_positions(self) -> list[int]:
        return [0, *accumulate(map(len, self.passes[:-1]))]

    def pass_at(self, drawn: int) -> int:
        return bisect_right(self.first_draws, drawn) - 1

    def is_one_a_draw(self, number: int) -> bool:
        """Whether each draw gives exactly one group, in this pass."""
        return number == len(self.draws) or self.draws[number] == len(self.passes[number])

    def position(self, drawn: int) -> int:
        """Return how many groups so many draws have given."""
        number = self.pass_at(drawn)
        within = drawn - self.first_draws[number]
        if not self.is_one_a_draw(number):
            within = within * len(self.passes[number]) // self.draws[number]
        return self.first_positions[number] + within


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplerOrder:
    """The order of a sampler's groups. `take`, `key` and `reshuffles` are those of each pass's `PassOrder`."""

    sampler: Sampler
    take: int | None
    key: int
    reshuffles: bool

    def of_pass(self, number: int) -> PassOrder:
        size = len(self.sampler.passes[number])
        return PassOrder(size=size, take=self.take, key=self.key, reshuffles=self.reshuffles)

    def at(self, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For ascending positions, yield each entry of `passes` that they meet, their places in it, and their turns.

        A turn counts passes as they come, so it goes on rising while the last entry is repeated.
        """
        starts = self.sampler.first_positions
        for number, own in enumerate(np.split(positions, np.searchsorted(positions, starts[1:]))):
            if len(own):
                order, within = self.of_pass(number), own - starts[number]
                yield number, order.places(within), number + within // order.size
