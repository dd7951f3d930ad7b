"""Noticing a training step whose loss passes over weights, pairs or rewards, as `model(**batch).loss` would."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch.optim.optimizer import register_optimizer_step_post_hook

from mm_datamodule.errors import ConfigError

Objective: TypeAlias = Literal["sft", "preference", "rated"]
_OWN_LOSS = "the loss from mm_datamodule.sample_log_probs(model, batch, data.batch_info(batch_idx))"
NOT_SUPERVISED = {
    "preference": 'The data has objective="preference", and a loss on both answers alike trains on the rejected ones. '
    f"Use PreferenceTuner, or build {_OWN_LOSS}.",
    "rated": 'The data has objective="rated", and a loss on all answers alike trains on the bad ones. '
    f"Build {_OWN_LOSS} and each sample's reward.",
}


@dataclass
class LossUse:
    """The loader notes what its batches have needed, and the loss functions note what they have done."""

    has_weights: bool = False
    has_pairs: bool = False
    has_rewards: bool = False
    applies_weights: bool = False
    tells_samples_apart: bool = False

    def check(self) -> None:
        has_groups = self.has_pairs or self.has_rewards
        if has_groups and not self.tells_samples_apart:
            raise ConfigError(NOT_SUPERVISED["rated" if self.has_rewards else "preference"])
        if has_groups and self.has_weights and not self.applies_weights:
            noun, method = ("answers", "sample_weights") if self.has_rewards else ("pairs", "pair_weights")
            raise ConfigError(
                f"The {noun} have a loss_weight, and this step did not apply it. Multiply the {noun}' losses by "
                f"data.batch_info(batch_idx).{method}()."
            )
        if self.has_weights and not self.applies_weights:
            raise ConfigError(
                "The data has a loss_weight or a loss_mean, which model(**batch).loss cannot apply. Take the loss from "
                "mm_datamodule.batch_loss(model, batch, data.batch_info(batch_idx)), or give the DataModule to a "
                "Trainer with FineTuner."
            )

    @contextmanager
    def checked_at_steps(self) -> Iterator[None]:
        """Check after any optimizer's step. A loop that only looks at the batches is left alone."""

        def check(*_: object) -> None:
            try:
                self.check()
            except ConfigError:
                hook.remove()  # the traceback may keep the loader's pass alive
                raise

        with register_optimizer_step_post_hook(check) as hook:
            yield
