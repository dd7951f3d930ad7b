"""The bundled modules' learning rate: a linear warm-up and a cosine decay, which follow a change in the run's length.

Say that a run of 1,000 steps is resumed at step 500, at half its peak rate, and now has 2,000 steps. The cosine of such
a run stands at 0.85 there, so the rate would jump. Instead, the second half of the first cosine is stretched over the
1,500 steps that are left. The checkpoint holds the stretched curve, so the next resume is exact.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mm_datamodule.trainer.resume import ResumeCallback

_TOO_LOW = 0.1  # of the rate that a run would have if it had always had its new length


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The rate at each step, as a share of the peak: a straight rise, and then the rest of a cosine down to 0."""

    total_steps: int
    warmup_steps: int  # what the settings ask of a whole run of this length
    start_step: int
    start_share: float
    top_step: int  # where the rise ends
    top_share: float

    @classmethod
    def whole(cls, total_steps: int, warmup_fraction: float) -> Self:
        """Return the curve of a run that has had this length from its start."""
        warmup = math.ceil(warmup_fraction * total_steps)
        return cls(
            total_steps=total_steps, warmup_steps=warmup, start_step=-1, start_share=0.0, top_step=warmup, top_share=1.0
        )

    def share(self, step: int) -> float:
        if step < self.top_step:
            risen = (step - self.start_step) / (self.top_step - self.start_step)
            return self.start_share + (self.top_share - self.start_share) * risen
        first_angle = math.acos(2 * self.top_share - 1)
        decayed = min(1.0, (step - self.top_step) / max(1, self.total_steps - self.top_step))
        return 0.5 + 0.5 * math.cos(first_angle + (math.pi - first_angle) * decayed)

    def joined_at(self, step: int, share: float, rising_to: float) -> Self:
        """Return a curve of this length that has `share` at `step`. What is left of a rise has this warm-up's slope."""
        top_step = step + math.ceil(round((rising_to - share) * (self.warmup_steps + 1), 6))
        if top_step >= self.total_steps:  # there would be no step left to come down in
            top_step, rising_to = step, share
        return replace(self, start_step=step, start_share=share, top_step=top_step, top_share=rising_to)

    def warming_up_again_at(self, step: int) -> Self:
        """Return a curve that rises from 0 to meet this one, over the same share of the steps that are left."""
        top_step = step + (self.total_steps - step) * self.warmup_steps // self.total_steps
        return replace(self, start_step=step - 1, start_share=0.0, top_step=top_step, top_share=self.share(top_step))


class WarmupCosine(LambdaLR):
    """Steps along a `Curve`, and draws the rest of it anew whenever the run's length or its warm-up has changed."""

    def __init__(self, optimizer: Optimizer, total_steps: Callable[[], int], warmup_fraction: float) -> None:
        self._whole_curve: Callable[[], Curve] = lambda: Curve.whole(total_steps(), warmup_fraction)
        self._curve = self._whole_curve()
        super().__init__(optimizer, lambda step: self._share(step))  # a method's attributes would be saved

    def set_peaks(self, peaks: list[float]) -> None:
        """Give each parameter group its peak, and its rate for the coming step."""
        self.base_lrs, share = list(peaks), self._share(self.last_epoch)
        for group, peak in zip(self.optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * share

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in super().state_dict().items() if name not in ("_whole_curve", "_curve")}
        return state | {"curve": asdict(self._curve)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "curve"})
        self._curve = Curve(**state_dict["curve"])
        self._share(self.last_epoch)

    def _share(self, step: int) -> float:
        old, whole = self._curve, self._whole_curve()
        if (old.total_steps, old.warmup_steps) != (whole.total_steps, whole.warmup_steps) and step < whole.total_steps:
            share = old.share(step) if step < old.total_steps else 0.0
            self._go_on(whole, step, share, rising_to=old.top_share if step < old.top_step else share)
        return self._curve.share(step)

    def _go_on(self, whole: Curve, step: int, share: float, rising_to: float) -> None:
        if step == 0:
            self._curve = whole
            return
        self._curve = whole.joined_at(step, share, rising_to) if share else whole.warming_up_again_at(step)
        outlook = f"goes on from {share:.1%} of its peak" if share else "had come down to 0, so it warms up again"
        news = f"After step {step:,} the learning rate {outlook}, and reaches 0 after step {whole.total_steps:,}."
        if self._curve.top_share >= _TOO_LOW * whole.share(step):
            rank_zero_info(news)
        else:
            rank_zero_warn(
                f"{news} So low a rate will teach the model little. Raise learning_rate, or start a new run from the "
                "model's weights."
            )


def total_steps(trainer: Trainer) -> int:
    """Return the run's length. Do not keep it, since loading a checkpoint may change it."""
    resume, epochs = ResumeCallback.of(trainer), trainer.max_epochs or -1
    if resume is None or epochs < 0 or (total := resume.run.steps_by_the_end_of(epochs)) is None:
        return int(trainer.estimated_stepping_batches)
    return int(total if trainer.max_steps < 0 else min(total, trainer.max_steps))
