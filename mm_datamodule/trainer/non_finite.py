"""Leaving out the steps whose gradient is NaN or infinite, and naming their rows, without waiting for the device."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.errors import ConfigError
from mm_datamodule.run.ranks import gather, is_first_process
from mm_datamodule.types.text import first_few

log = logging.getLogger(__name__)
_MOST_IN_A_ROW, _MOST_IN_A_HUNDRED = 5, 20
_LAG = 2  # steps after which a step's result has long reached the host


class Losses(NamedTuple):
    """A micro-batch's loss for each sample. They stay on the device unless something has gone wrong."""

    by_sample: Tensor
    info: BatchInfo | None


class _Step(NamedTuple):
    number: int
    is_skipped: Tensor  # on its way to the host
    arrived: Any  # a CUDA event that follows that copy, or None
    losses: Sequence[Losses]
    is_scaled: bool


class NonFiniteGuard:
    """Skips such steps, and stops a run that has too many. All ranks have the same norm, so they act together."""

    def __init__(self) -> None:
        self._pending: deque[_Step] = deque()
        self._skipped: deque[bool] = deque(maxlen=100)  # of the latest steps

    def guard(self, optimizer: Optimizer, norm: Tensor, step: int, losses: Sequence[Losses], is_scaled: bool) -> None:
        """Call this just before the update. With `is_scaled`, float16's gradient scaler does the skipping."""
        is_skipped = ~norm.isfinite()
        if not is_scaled:
            _skip_if(optimizer, is_skipped)
        on_host = is_skipped.to("cpu", non_blocking=norm.is_cuda)
        arrived = torch.cuda.current_stream(norm.device).record_event() if norm.is_cuda else None
        self._pending.append(_Step(step, on_host, arrived, losses, is_scaled))
        if len(self._pending) > _LAG:
            self._check(self._pending.popleft())

    def finish(self, total_steps: int) -> None:
        """Check the last steps, at the end of a run of so many steps."""
        while self._pending:
            self._check(self._pending.popleft())
        if 0 < total_steps == sum(self._skipped):
            raise ConfigError("The run has diverged: no step had a finite gradient, so the model has learnt nothing.")

    def _check(self, step: _Step) -> None:
        if step.arrived is not None:
            step.arrived.synchronize()
        self._skipped.append(bool(step.is_skipped))
        if not self._skipped[-1]:
            return
        is_loss_finite, rows = rows_to_blame(step.losses)
        is_routine = step.is_scaled and is_loss_finite  # the scaler finds its scale by overflowing
        message = f"Step {step.number} was left out, since its gradient is not finite. {rows}"
        in_a_row = list(self._skipped)[-_MOST_IN_A_ROW:].count(True)
        if (in_a_row == _MOST_IN_A_ROW and not is_routine) or sum(self._skipped) > _MOST_IN_A_HUNDRED:
            raise ConfigError(
                f"The run has diverged: {sum(self._skipped)} of the last {len(self._skipped)} steps were left out. "
                f"{message} If the rows are sound, go on from an earlier checkpoint with a lower learning rate."
            )
        if is_first_process() and not is_routine:
            log.warning("%s", message)


def rows_to_blame(losses: Sequence[Losses]) -> tuple[bool, str]:
    """Return whether all losses are finite, and a sentence on the rows to look at. All ranks must call this."""
    own: list[tuple[str, bool]] = []
    for by_sample, info in losses:
        finite, samples = by_sample.isfinite().tolist(), info.samples if info else ()
        if len(finite) != len(samples):  # the samples cannot be told apart
            finite = [all(finite)] * len(samples)
        own += [(f"{sample.file}, row {sample.row}", fine) for sample, fine in zip(samples, finite, strict=True)]
    rows = [row for theirs in gather(own) for row in theirs]
    if not rows:
        return True, ""
    culprits = [place for place, fine in rows if not fine]
    heading = "These rows have a loss that is not finite" if culprits else "It holds these rows"
    listed = first_few(culprits or [place for place, _ in rows])
    return not culprits, f"{heading}: {listed}. Look at them with `mm-datamodule show`."


def _skip_if(optimizer: Optimizer, condition: Tensor) -> None:
    if isinstance(optimizer, torch.optim.Adam) and all(group.get("fused") for group in optimizer.param_groups):
        # The fused kernel reads this on the device. It is how GradScaler has it skip a step.
        vars(optimizer)["found_inf"] = condition.float()
    elif condition:  # any other has to wait for the device, and passes over parameters with no gradient
        optimizer.zero_grad(set_to_none=True)
