"""Cutting epochs into windows, and counting each window's micro-batches without packing it.

An epoch of a million draws is eight windows of 125,000. Each takes its share from every sampler, and `PassOrder` makes
those draws fit one template. So an epoch's length is a product, and any window is made from its number alone.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mm_datamodule.planning.arrays import Floats, Ints, Purpose, Ragged, RandomBits, random_bits
from mm_datamodule.planning.balance import split_to_whole_steps
from mm_datamodule.planning.levelling import swaps
from mm_datamodule.planning.rates import Rates
from mm_datamodule.planning.samplers import Sampler, SamplerOrder
from mm_datamodule.planning.settings import PlanSettings
from mm_datamodule.planning.windows import DRAW, Draws, Pools, Template, batch_in_turn, ends_a_pass

# A larger window wastes fewer slots on the template's margins. A smaller one is made sooner.
LEAST_WINDOW, MOST_WINDOW = 1 << 17, 1 << 19
_DRAWS_A_SAMPLER, _PACKS_A_WINDOW = 8192, 2048
_PRICE_OF_TURNS = 2000  # keeping passes in turn may cost one micro-batch in this many, or else one

_Passes = tuple[int, ...]  # for each sampler, the one entry of its `passes` that some windows draw from


class Window(NamedTuple):
    draws: Draws
    batches: Ragged  # of the draws' numbers, in the order to train them
    first: int  # the number of its first micro-batch in the epoch


class _AlikeWindows(NamedTuple):
    first: int
    number: int
    micro_batches: int  # in each of them
    passes: _Passes | None  # None for a window that has no template


class Epochs:
    """The epochs of one mixture, from number `first` on. If only the rest of that is planned, it has `first_size`."""

    def __init__(
        self,
        samplers: Sequence[Sampler],
        rates: Rates,
        settings: PlanSettings,
        first: int,
        first_size: int | None = None,
    ) -> None:
        self.samplers, self._rates, self._settings = samplers, rates, settings
        self._first, self._first_size, self._pools = first, first_size, Pools(samplers, settings)
        self._templates: dict[_Passes, tuple[Template, int]] = {}
        self._swaps = lru_cache(maxsize=3)(self._find_swaps)
        self._alike_windows = lru_cache(maxsize=8)(self._find_alike_windows)
        self._in_turn = lru_cache(maxsize=2)(self._batch_in_turn)
        self.window = lru_cache(maxsize=3)(self._make_window)

    def size_of(self, epoch: int) -> int:
        """Return an epoch's draws."""
        return self._first_size if epoch == self._first and self._first_size is not None else self._rates.epoch_size

    def windows_in(self, epoch: int) -> int:
        return -(-self.size_of(epoch) // self._window_size)

    def steps(self, epoch: int) -> int:
        micro_batches = self._layout(epoch)[1][-1] if self.size_of(epoch) else 0
        return -(-micro_batches // int(self._settings.micro_batches_per_step))

    def is_settled(self, epoch: int) -> bool:
        """Whether this is a whole epoch, and no sampler is behind. All such epochs have the same number of steps."""
        if self._is_partial(epoch):
            return False
        return all(drawn >= sum(one.draws) for one, drawn in zip(self.samplers, self._drawn(epoch, 0), strict=True))

    def window_of(self, epoch: int, micro_batch: int) -> int:
        alike, firsts = self._layout(epoch)
        place = min(bisect_right(firsts, micro_batch), len(alike)) - 1
        within = (micro_batch - firsts[place]) // alike[place].micro_batches
        return min(alike[place].first + within, self.windows_in(epoch) - 1)

    def _is_partial(self, epoch: int) -> bool:
        return epoch == self._first and self._first_size is not None

    def _drawn(self, epoch: int, window: int) -> list[int]:
        """Return how many draws each sampler has had by the start of a window."""
        before = self.size_of(self._first) + (epoch - self._first - 1) * self._rates.epoch_size
        before = before if epoch > self._first else 0
        within = min(window * self._window_size, self.size_of(epoch))
        if self._settings.in_order:
            return self._rates.taken_in_turn(before, before + self.size_of(epoch), within)
        return self._rates.taken(before + within)

    def _positions(self, epoch: int, window: int) -> list[int]:
        return [one.position(drawn) for one, drawn in zip(self.samplers, self._drawn(epoch, window), strict=True)]

    @cached_property
    def _window_size(self) -> int:
        settings, size = self._settings, self._rates.epoch_size
        wholes = zip(self._rates.taken(size), (sampler.passes[-1] for sampler in self.samplers), strict=True)
        tokens = sum(count * whole.total_length // len(whole) for count, whole in wholes)
        wanted = max(_DRAWS_A_SAMPLER * len(self.samplers), _PACKS_A_WINDOW * settings.budget * size // max(tokens, 1))
        windows = -(-size // min(max(wanted, LEAST_WINDOW), MOST_WINDOW))
        multiple = int(settings.micro_batch_size) if settings.batching == "pad" and windows > 1 else 1
        return -(-size // (windows * multiple)) * multiple

    @property
    def _has_one_window(self) -> bool:
        return self._window_size >= self._rates.epoch_size

    @cached_property
    def _orders(self) -> list[SamplerOrder]:
        settings, rates = self._settings, self._rates
        keys = random_bits(settings.random_seed, Purpose.ORDER).random_raw(len(self.samplers)).tolist()
        takes, counts = (rates.taken(total, at_most=True) for total in (self._window_size, rates.epoch_size))
        after_first, steady, orders = self._drawn(self._first + 1, 0), rates.steady(), []
        for number, sampler in enumerate(self.samplers):
            # With a new order for each pass, an epoch that straddles two would have some rows twice and others never.
            size, count, into_whole = len(sampler.passes[-1]), counts[number], after_first[number] - sum(sampler.draws)
            in_step = steady[number] and count > 0 and count % size == 0 and into_whole % size == 0
            reshuffles = settings.shuffle and not self._has_one_window and in_step
            take = None if settings.in_order else takes[number]
            orders.append(SamplerOrder(sampler=sampler, take=take, key=keys[number], reshuffles=reshuffles))
        return orders

    def _layout(self, epoch: int) -> tuple[list[_AlikeWindows], list[int]]:
        """Return an epoch's windows, and the number of the first micro-batch of each entry followed by the total."""
        alike = self._settled_windows if self.is_settled(epoch) else self._alike_windows(epoch)
        return alike, [0, *accumulate(one.number * one.micro_batches for one in alike)]

    @cached_property
    def _first_settled(self) -> int:
        """Each epoch draws from every sampler at its rate, so doubling finds a settled epoch soon."""
        later = 0
        while not self.is_settled(self._first + later):
            later = 2 * later or 1
        return self._first + later

    @cached_property
    def _settled_windows(self) -> list[_AlikeWindows]:
        return self._find_alike_windows(self._first_settled)

    def _find_alike_windows(self, epoch: int) -> list[_AlikeWindows]:
        """The last window may be short, so it stands alone."""
        last = self.windows_in(epoch) - 1
        return [*(self._alike(epoch, 0, last) if last else ()), *self._alike(epoch, last, last + 1)]

    def _alike(self, epoch: int, first: int, stop: int) -> Iterator[_AlikeWindows]:
        draws = min(self._window_size, self.size_of(epoch) - first * self._window_size)
        if self._settings.batching == "pad":
            yield _AlikeWindows(first, stop - first, -(-draws // int(self._settings.micro_batch_size)), None)
        elif (passes := self._passes_drawn(epoch, first, stop)) is not None:
            yield _AlikeWindows(first, stop - first, min(self._template(passes)[1], draws), passes)
        elif stop - first == 1:
            yield _AlikeWindows(first, 1, len(self._in_turn(epoch, first)[1]), None)
        else:
            yield from self._alike(epoch, first, (first + stop) // 2)
            yield from self._alike(epoch, (first + stop) // 2, stop)

    def _passes_drawn(self, epoch: int, first: int, stop: int) -> _Passes | None:
        """Return None if no template suits these windows, as when some sampler goes on to its next entry in them."""
        if self._is_partial(epoch) and stop == self.windows_in(epoch):
            return None
        passes = []
        for sampler, low, high in zip(self.samplers, self._drawn(epoch, first), self._drawn(epoch, stop), strict=True):
            passes.append(number := sampler.pass_at(low))
            if not sampler.is_one_a_draw(number) or (high > low and sampler.pass_at(high - 1) != number):
                return None
        return tuple(passes)

    def _template(self, passes: _Passes) -> tuple[Template, int]:
        """Return the template for windows that draw from these passes, and how many micro-batches they are given."""
        if passes not in self._templates:
            slots = [
                order.sampler.passes[number].lengths_at(order.of_pass(number).bounds())
                for order, number in zip(self._orders, passes, strict=True)
            ]
            count = len(template := Template(slots, self._pools))
            if self._has_one_window and ends_a_pass(self._draws(self._first_settled, 0)):
                in_turn = len(self._in_turn(self._first_settled, 0)[1])
                count = in_turn if count < in_turn <= count + max(count // _PRICE_OF_TURNS, 1) else count
            self._templates[passes] = template, count
        return self._templates[passes]

    def _find_swaps(self, epoch: int) -> list[tuple[Ints, Ints]]:
        """For each sampler, return the positions that this epoch takes from the one before, and those that it gives.

        Epochs of several windows are level enough by chance.
        """
        field = {"tokens": "length", "label_tokens": "label_tokens"}.get(self._settings.weight_by)
        if field is None or not self._has_one_window or epoch == self._first or self._is_partial(epoch - 1):
            return [(np.zeros(0, np.int64),) * 2] * len(self.samplers)
        each = zip(self._orders, *(self._positions(epoch + more, 0) for more in (-1, 0, 1)), strict=True)
        return [swaps(order, field, epoch, *positions) for order, *positions in each]

    def _draws(self, epoch: int, window: int) -> Draws:
        starts, stops = self._positions(epoch, window), self._positions(epoch, window + 1)
        draws, done = np.zeros(sum(stops) - sum(starts), DRAW), 0
        for number, order in enumerate(self._orders):
            positions = np.arange(starts[number], stops[number], dtype=np.int64)
            (gained, given), (left, early) = self._swaps(epoch)[number], self._swaps(epoch + 1)[number]
            if len(given) or len(left):
                positions[np.append(given, left) - starts[number]] = np.append(gained, early)
                positions.sort()
            for entry, places, turns in order.at(positions):
                own, done = draws[done : done + len(places)], done + len(places)
                own["sampler"], own["pass"], own["place"], own["turn"] = number, entry, places, turns
                own["length"] = order.sampler.passes[entry].lengths_at(places)
        return draws

    def _bits(self, epoch: int, window: int) -> RandomBits:
        settings = self._settings
        return random_bits(settings.random_seed, Purpose.EPOCH, epoch if settings.shuffle else 0, window)

    def _batch_in_turn(self, epoch: int, window: int) -> tuple[Draws, Ragged]:
        draws = self._draws(epoch, window)
        return draws, batch_in_turn(draws, self._pools, self._bits(epoch, window))

    def _make_window(self, epoch: int, window: int) -> Window:
        layout, firsts = self._layout(epoch)
        place = bisect_right(layout, window, key=lambda one: one.first) - 1
        alike = layout[place]
        first, count = firsts[place] + (window - alike.first) * alike.micro_batches, alike.micro_batches
        if window == self.windows_in(epoch) - 1:
            count += -firsts[-1] % int(self._settings.micro_batches_per_step)
        draws, batches = self._batched(epoch, window, alike.passes, count)

        def cost_of(numbers: Ints) -> Floats:
            return self._settings.cost.cost(draws["length"][numbers], 0)

        whole = split_to_whole_steps(batches, count, None if self._settings.batching == "pad" else cost_of)
        return Window(draws, whole, first)

    def _batched(self, epoch: int, window: int, passes: _Passes | None, most: int) -> tuple[Draws, Ragged]:
        if passes is None:
            return self._in_turn(epoch, window)
        draws = self._draws(epoch, window)
        # Packing afresh is slower than filling a template, so it is kept for epochs that have only one window.
        if self._has_one_window and ends_a_pass(draws) and len(self._in_turn(epoch, window)[1]) <= most:
            return self._in_turn(epoch, window)
        return draws, self._template(passes)[0].fill(draws, self._bits(epoch, window))
