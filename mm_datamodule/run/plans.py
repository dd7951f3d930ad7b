"""A run's plans, in order. Each entry of `mixture_schedule` begins a new one, from the progress at its step."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from mm_datamodule.errors import DataError
from mm_datamodule.index.derived import DerivedCache, Draft
from mm_datamodule.index.selection import SelectedShare
from mm_datamodule.planning import Steps
from mm_datamodule.run.plan import Plan
from mm_datamodule.run.progress import Progress
from mm_datamodule.storage.digests import digest

Shares = Sequence[SelectedShare]


class Plans:
    """They tell of the steps from `progress` on. Epochs differ in length only around a change of the data."""

    def __init__(
        self,
        mixtures: Sequence[tuple[int, Shares]],
        progress: Progress,
        make_plan: Callable[[Shares, Progress], Plan],
        cache: DerivedCache,
    ) -> None:
        current = bisect_right(mixtures, progress.total_steps, key=lambda entry: entry[0]) - 1
        self.all = [make_plan(mixtures[current][1], progress)]
        for total_steps, shares in mixtures[current + 1 :]:
            self.all.append(make_plan(shares, _progress_at(self.all[-1], total_steps, cache)))
        self.first = self.all[0]
        self._latest: tuple[Plan, Progress] | None = None  # so that each checkpoint adds only the steps since the last

    def at(self, epoch: int, step: int) -> Plan:
        return self.all[self._number_at(epoch, step)]

    def steps_in(self, epoch: int) -> int:
        """Return how many steps an epoch has, before `limit_train_batches`."""
        return self._last_in(epoch).steps_in(epoch)

    def trained_in(self, epoch: int) -> int:
        """Return the steps that `limit_train_batches` leaves of an epoch."""
        return self._last_in(epoch).trained_in(epoch)

    def steps(self, epoch: int, start: int = 0, stop: int | None = None) -> Iterator[Steps]:
        """Yield an epoch's steps from `start` to `stop` or its end, some at a time."""
        stop = self.steps_in(epoch) if stop is None else stop
        plans = [plan for plan in self.all[self._number_at(epoch, start) :] if plan.progress.epoch <= epoch]
        ends = [min(later.progress.step, stop) for later in plans[1:]]
        for plan, end in zip(plans, [*ends, stop], strict=True):
            yield from plan.steps(epoch, start, end)
            start = max(start, end)

    def first_steps(self, epoch: int, samples: int, stop: int | None = None, *, start: int = 0) -> Steps:
        """Return an epoch's steps from `start` to `stop`, or as many of them as have about so many samples."""
        parts = []
        for steps in self.steps(epoch, start, stop):
            parts.append(steps)
            samples -= len(steps.samples)
            if samples <= 0:
                break
        return Steps.join(parts)

    def total_before(self, epoch: int) -> int:
        """Return the run's steps before an epoch."""
        return self._last_in(epoch).total_before(epoch)

    def locate(self, total_steps: int) -> tuple[int, int]:
        """Turn the run's step, as a logger counts it, into an epoch and a step within that."""
        first = self.first.progress.total_steps
        if total_steps < first:
            raise DataError(
                f"The run's data was changed or restarted at step {first}, so this checkpoint tells only of steps from "
                f"{first} on. For step {total_steps}, give an earlier checkpoint and the config of that time."
            )
        number = bisect_right(self.all, total_steps, key=lambda plan: plan.progress.total_steps) - 1
        return self.all[number].locate(total_steps)

    def progress_at(self, epoch: int, step: int) -> Progress:
        """Return the progress just before a step."""
        plan = self.at(epoch, step)
        known = self._latest[1] if self._latest and self._latest[0] is plan else plan.progress
        if (known.epoch, known.step) > (epoch, step):
            known = plan.progress
        self._latest = plan, plan.advance(known, epoch, step)
        return self._latest[1]

    def remember(self, progress: Progress) -> None:
        """Take a checkpoint's word for the progress at its step, which spares going through the steps before it."""
        self._latest = self.at(progress.epoch, progress.step), progress

    def digest(self, epoch: int, step: int) -> str:
        """Return a digest of the plan at a step, to tell whether a restart got the same, whatever its numpy."""
        return digest(self.at(epoch, step).key, *(steps.digest() for steps in self.steps(epoch, step, step + 1)))

    def _last_in(self, epoch: int) -> Plan:
        return self.at(epoch, 2**62)

    def _number_at(self, epoch: int, step: int) -> int:
        number = bisect_right(self.all, (epoch, step), key=lambda plan: (plan.progress.epoch, plan.progress.step)) - 1
        if number < 0:
            first = self.first.progress
            raise DataError(
                f"The run's data was changed or restarted at step {first.step} of epoch {first.epoch}, so it cannot go "
                f"back to before that."
            )
        return number


def _progress_at(plan: Plan, total_steps: int, cache: DerivedCache) -> Progress:
    """Going through the steps of large data takes long, and every rank would do it at every start."""

    def draft() -> Draft:
        return Draft(notes=plan.advance(plan.progress, *plan.locate(total_steps)).plain_counts())

    inputs = plan.key, plan.progress.plain_counts(), total_steps
    return plan.progress.with_counts(cache.get("progress", inputs, draft).notes)
