"""The steps that a report looks into: the whole first epoch or, if that is very long, its beginning."""

from dataclasses import dataclass

from mm_datamodule.inspection.totals import PlanSpan, Totals, spans_until, totals_of
from mm_datamodule.planning import Steps
from mm_datamodule.run.planned_split import PlannedSplit

_LONGEST_WHOLE_EPOCH = 1 << 21  # in samples
_SAMPLES_OF_A_LONGER_ONE = 1 << 17  # fewer, since each may be a read from a cold disk


@dataclass(frozen=True)
class FirstEpoch:
    steps: Steps  # all, or the first ones
    totals: Totals  # of all steps
    is_whole: bool

    @classmethod
    def of(cls, split: PlannedSplit) -> "FirstEpoch":
        spans = list(spans_until(split, split.trained_steps))
        totals = sum((totals_of(split, span) for span in spans), Totals.zero(split))
        samples = _to_look_into(sum(totals["samples"]), split.index.largest_group)
        steps = split.plans.first_steps(0, samples, split.trained_steps)
        return cls(steps, totals, len(steps) == split.trained_steps)

    @property
    def notes(self) -> list[str]:
        if self.is_whole:
            return []
        note = f"The epoch is long, so only its first {len(self.steps):,} steps were looked into, for the efficiency, "
        note += "the balance, the heaviest micro-batch and the pictures."
        if self.totals.is_estimated:
            note += " Each dataset's counts are estimated from the mixture's rates."
        return [note]


def beginning_of(split: PlannedSplit, span: PlanSpan, samples: int) -> Steps:
    """Return a span's steps in its first epoch, or as many of them as have about so many samples."""
    epoch, start = span.plan.locate(span.start)
    stop = min(start + span.stop - span.start, split.plans.trained_in(epoch))
    return split.plans.first_steps(epoch, samples, stop, start=start)


def _to_look_into(samples: int, largest_group: int) -> int:
    """`samples` counts each group as one."""
    return max(largest_group, 2) * samples + 1 if samples <= _LONGEST_WHOLE_EPOCH else _SAMPLES_OF_A_LONGER_ONE
