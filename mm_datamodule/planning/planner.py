"""The planner: any step of any epoch, in time and memory that do not grow with the data.

`mixture.py` makes samplers of a mixture's groups, and `epochs.py` draws a window of groups from them at a time, which
`windows.py` puts into micro-batches. Here those are cut into steps, filled in with their samples, and balanced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from mm_datamodule.planning.arrays import Floats, Ints, Purpose, Ragged, random_bits, running_totals, sorted_order
from mm_datamodule.planning.balance import balanced_order, split_to_whole_steps
from mm_datamodule.planning.epochs import Epochs
from mm_datamodule.planning.groups import Groups
from mm_datamodule.planning.mixture import GroupedMixture, Share, components_of, epoch_rates, takes_whole_passes
from mm_datamodule.planning.order import mixed
from mm_datamodule.planning.rates import Rates
from mm_datamodule.planning.settings import PlanSettings, check_integer
from mm_datamodule.planning.steps import Steps, planned
from mm_datamodule.planning.windows import Draws

PLANNER_VERSION = 3  # raise it with any change that gives another plan for the same input
_DRAWS_AT_A_TIME = 8192  # each may be a read from a slow disk, and the first batch waits for them all


class Planner:
    """Plans one mixture from a step on. Every rank builds the same plan, with no communication.

    If `first_step` is above 0, only the rest of `first_epoch` is planned. For a mixture that takes whole passes, that
    is the passes that are behind, and then `whole_passes` more of each part. For any other, it is the fraction
    `epoch_left` of an epoch, at the mixture's own rates.
    """

    def __init__(
        self,
        groups: GroupedMixture,
        shares: Sequence[Share],
        settings: PlanSettings,
        *,
        first_epoch: int = 0,
        first_step: int = 0,
        whole_passes: Sequence[int] = (),
        epoch_left: Fraction = Fraction(1),
    ) -> None:
        self._settings, self._first_epoch, self._first_step = settings, first_epoch, first_step
        self._trunks, self._datasets = groups.trunks, np.array([one.dataset for one in components_of(shares)])
        rates = groups.rates(epoch_rates(shares, settings))
        if first_step and takes_whole_passes(shares, settings):
            samplers = groups.samplers()
            passes = (count for part, count in zip(groups.parts, whole_passes, strict=True) for _ in part.pools)
            left = [sum(one.draws) + count * len(one.passes[-1]) for one, count in zip(samplers, passes, strict=True)]
            self._first = Epochs(samplers, Rates(left, [[1]] * len(left)), settings, first_epoch, sum(left))
            level = [replace(one, passes=one.passes[-1:], draws=()) for one in samplers]
            self._later = Epochs(level, rates, settings, first_epoch + 1)
        else:
            first_size = round(epoch_left * rates.epoch_size) if first_step else None
            samplers = groups.samplers(keep_shares=True)
            self._first = self._later = Epochs(samplers, rates, settings, first_epoch, first_size)

    def steps_in(self, epoch: int) -> int:
        return self._steps_before(epoch) + self._epochs(epoch).steps(epoch)

    def is_settled(self, epoch: int) -> bool:
        """Whether all epochs from this one on have the same number of steps."""
        return self._epochs(epoch).is_settled(epoch)

    def steps(self, epoch: int, start: int, stop: int | None = None) -> Iterator[Steps]:
        """Yield an epoch's steps from `start` to `stop` or its end, some at a time."""
        check_integer("The epoch", epoch, self._first_epoch)
        stop = self.steps_in(epoch) if stop is None else min(stop, self.steps_in(epoch))
        start, stop, epochs = start - self._steps_before(epoch), stop - self._steps_before(epoch), self._epochs(epoch)
        while start < stop:
            window = self._balance_window(epoch)
            end = min(start + max(_DRAWS_AT_A_TIME * epochs.steps(epoch) // epochs.size_of(epoch), 1), stop)
            first = start - start % window
            steps = self._balanced(epoch, first, end + -end % window)
            yield steps[start - first : stop - first]
            start = first + len(steps)

    def _epochs(self, epoch: int) -> Epochs:
        return self._first if epoch == self._first_epoch else self._later

    def _steps_before(self, epoch: int) -> int:
        return self._first_step if epoch == self._first_epoch else 0

    def _balance_window(self, epoch: int) -> int:
        """It spans at most about one window of draws, which keeps memory flat."""
        settings, epochs = self._settings, self._epochs(epoch)
        if settings.in_order or settings.micro_batches_per_step == 1:
            return 1
        return min(int(settings.balance_window), -(-epochs.steps(epoch) // epochs.windows_in(epoch)))

    def _balanced(self, epoch: int, first: int, stop: int) -> Steps:
        """Return whole balance windows of steps."""
        settings, per_step = self._settings, int(self._settings.micro_batches_per_step)
        stop = min(stop, self._epochs(epoch).steps(epoch))
        draws, offsets = self._micro_batches(epoch, first * per_step, stop * per_step)
        steps = self._filled(self._read(epoch, draws), offsets)
        if (window := self._balance_window(epoch)) == 1:
            return steps
        # A last step with too few draws keeps its place, since it may have had to cut its groups apart.
        count = len(steps) - int(offsets[-1] == offsets[-2])
        bits = random_bits(settings.random_seed, Purpose.BALANCE, epoch if settings.shuffle else 0)
        keys = mixed(np.arange(first, first + count, dtype=np.uint64) + bits.random_raw(1))
        order = np.arange(len(steps.costs))
        order[: count * per_step] = balanced_order(steps.costs[: count * per_step], per_step, window, keys)
        return steps.reordered(order)

    def _micro_batches(self, epoch: int, first: int, stop: int) -> tuple[Draws, Ints]:
        """Return the draws of these micro-batches, and where each begins among them."""
        epochs, draws, sizes = self._epochs(epoch), [], []
        for number in range(epochs.window_of(epoch, first), epochs.window_of(epoch, stop - 1) + 1):
            window = epochs.window(epoch, number)
            offsets = window.batches.offsets[max(first - window.first, 0) : stop - window.first + 1]
            draws.append(window.draws[window.batches.items[offsets[0] : offsets[-1]]])
            sizes.append(np.diff(offsets))
        return np.concatenate(draws), running_totals(np.concatenate(sizes))

    def _read(self, epoch: int, draws: Draws) -> Groups:
        """Return the group of each draw. Only those of the steps that are asked for are ever read."""
        keys, owners = np.unique(draws["sampler"].astype(np.int64) << 32 | draws["pass"], return_inverse=True)
        by_pass, parts = Ragged.grouping(owners), []
        for key, own in zip(keys.tolist(), np.split(by_pass.items, by_pass.offsets[1:-1]), strict=True):
            sampler = self._epochs(epoch).samplers[key >> 32]
            parts.append(sampler.passes[key & 0xFFFFFFFF].groups.take(draws["place"][own]))
            parts[-1].samples["component"] = np.array(sampler.components)[parts[-1].samples["component"]]
        return Groups.join(parts).take(sorted_order(by_pass.items))

    def _filled(self, groups: Groups, offsets: Ints) -> Steps:
        """Return the steps whose micro-batches begin at these groups."""
        if self._trunks is not None:
            groups = self._trunks.share_among(groups, offsets)
        samples = planned(groups.samples, self._datasets[groups.samples["component"]])
        starts = groups.offsets[offsets]
        if offsets[-1] == offsets[-2]:
            starts = self._spread_last_step(Groups.of(samples), starts)
            for name in ("shared", "shared_media"):
                samples[name][starts[starts < len(samples)]] = 0
        return Steps.of(samples, starts, self._settings)

    def _spread_last_step(self, smallest: Groups, starts: Ints) -> Ints:
        """Cut groups apart, since the epoch's last step has too few of them for all its micro-batches."""
        per_step, lengths = int(self._settings.micro_batches_per_step), smallest.samples["length"]
        first, *edges = np.searchsorted(smallest.offsets, starts[-per_step - 1 :])

        def cost_of(numbers: Ints) -> Floats:
            return smallest.reduce(np.add, lengths)[numbers].astype(np.float64)

        last = Ragged(np.arange(first, len(smallest)), np.unique([first, *edges]) - first)
        cuts = first + split_to_whole_steps(last, per_step, cost_of).offsets
        return np.concatenate([starts[: -per_step - 1], smallest.offsets[cuts]])
