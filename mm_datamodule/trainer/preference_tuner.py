"""The bundled LightningModule for preference pairs."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.batching.device import on_device
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.preference import DEFAULT_SIMPO_GAMMA, LossName, PreferenceLoss, disable_dropout
from mm_datamodule.model.sample_loss import sample_log_probs
from mm_datamodule.model.weights import borrowed_weights, weights_digest
from mm_datamodule.run.ranks import gather, on_all_ranks
from mm_datamodule.run.settings import Split
from mm_datamodule.trainer.finetuner import FineTuner
from mm_datamodule.trainer.loss_totals import LossTotals
from mm_datamodule.trainer.reference import LostReferenceError, Reference
from mm_datamodule.trainer.running_data import info_of, loaders_of

REFERENCE_KEY = "mm_datamodule_reference"  # in a checkpoint
_NO_PAIRS = 'PreferenceTuner needs a MultimodalDataModule with objective="preference" as the Trainer\'s datamodule.'


class PreferenceTuner(FineTuner):
    """Trains a transformers model on preference pairs. It takes FineTuner's arguments too, and turns dropout off.

    Args:
        model_name_or_path: The model to start from, which is also the reference of "dpo" and "ipo".
        loss: Which loss a pair has.
        beta: The scale of the rewards. For "orpo", the weight of the odds ratio. By default 0.1, and 2 for "simpo".
        sft_weight: Adds this many times the token mean of the chosen answers' supervised loss.
        simpo_gamma: The reward margin that "simpo" aims for. The other losses have none.
        learning_rate: The peak learning rate. Preference losses need a far lower one than supervised training.
    """

    def __init__(
        self,
        model_name_or_path: str,
        *,
        loss: LossName = "dpo",
        beta: float | None = None,
        sft_weight: float = 0.0,
        simpo_gamma: float = DEFAULT_SIMPO_GAMMA,
        learning_rate: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        if beta is None:  # SimPO's rewards are means over an answer's tokens, and so far smaller than DPO's sums
            beta = 2.0 if loss == "simpo" else 0.1
        pair_loss = PreferenceLoss(name=loss, beta=beta, sft_weight=sft_weight, simpo_gamma=simpo_gamma)
        super().__init__(model_name_or_path, learning_rate=learning_rate, **kwargs)
        self._pair_loss = pair_loss
        self._reference = Reference() if pair_loss.needs_reference else None
        columns = "pairs", "loss", "chosen_labels", "chosen_loss", "reward_chosen", "reward_margin", "reward_accuracy"
        self._totals = {split: LossTotals(*columns) for split in self._totals}
        self._initial_weights: dict[str, Tensor] | None = None  # in host memory, while batch after batch needs them
        disable_dropout(self.model)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        disable_dropout(self.model)  # an adapter that has grown for added tokens is a new one
        if stage == "predict":
            return
        if (loaders := loaders_of(self)) is None or loaders.run.configured.settings.objective != "preference":
            raise ConfigError(_NO_PAIRS)
        if self._reference and self._reference.is_loaded and not self._sharded:  # before any checkpoint is loaded
            self._reference.begin_with(gather(weights_digest(self.model) if self.trainer.is_global_zero else None)[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._reference and self._reference.weights:
            checkpoint[REFERENCE_KEY] = self._reference.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._reference is None:
            return
        if REFERENCE_KEY in checkpoint:
            self._reference.load_state_dict(checkpoint[REFERENCE_KEY])
        elif self._trainer is not None:
            if self.trainer.state.fn == "fit":
                raise ConfigError(
                    "This checkpoint's run had no reference model, so it cannot go on with this loss. To start a new "
                    "run from its weights, export them and give them as model_name_or_path, or use "
                    "PreferenceTuner.load_from_checkpoint."
                )
            self._reference.is_loaded = False

    def on_train_start(self) -> None:
        super().on_train_start()
        self._prepare_reference("train")
        if self.trainer.enable_validation:  # now, while the weights are still the reference's
            self._prepare_reference("val")
        if self._reference:
            self._reference.is_loaded = False

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._prepare_reference("val")

    def on_test_start(self) -> None:
        super().on_test_start()
        self._prepare_reference("test")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        self._prepare_batch("train", batch, batch_idx)
        return super().on_train_batch_start(batch, batch_idx)

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        super().on_validation_batch_start(batch, batch_idx, dataloader_idx)
        self._prepare_batch("val", batch, batch_idx)

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        super().on_test_batch_start(batch, batch_idx, dataloader_idx)
        self._prepare_batch("test", batch, batch_idx)

    def _loss(self, split: Split, batch: dict[str, Any], batch_idx: int) -> Tensor:
        info = info_of(self, split, batch_idx)
        if info is None or info.divisor is None or info.chosen_divisor is None:
            raise ConfigError(_NO_PAIRS)
        log_probs = sample_log_probs(self.model, batch, info).view(-1, 2)
        counts = torch.tensor([sample.label_tokens for sample in info.samples], dtype=torch.long, device="cpu")
        labels = on_device(counts.view(-1, 2), log_probs.device)
        reference = on_device(self._reference.of(info), log_probs.device) if self._reference else None
        pairs = self._pair_loss(log_probs, labels, reference)
        weights = on_device(info.pair_weights(), log_probs.device)
        loss = (weights * pairs.losses).sum() / info.divisor
        if supervised_weight := self._pair_loss.supervised_weight:
            loss = loss - supervised_weight * (weights * log_probs[:, 0]).sum() / info.chosen_divisor

        margins = pairs.rewards[:, 0] - pairs.rewards[:, 1]
        figures = {
            "pairs": torch.ones_like(margins),
            "loss": pairs.losses,
            "chosen_labels": labels[:, 0],
            "chosen_loss": -log_probs[:, 0],
            "reward_chosen": pairs.rewards[:, 0],
            "reward_margin": margins,
            "reward_accuracy": margins > 0,
        }
        datasets = [sample.dataset for sample in info.samples[::2]]
        self._totals[split].add(datasets, **figures)
        self._watch(split, log_probs.flatten(), info)
        return loss

    def _figures(self, split: Split, suffix: str, sums: dict[str, float]) -> dict[str, float]:
        loss = sums["loss"] / sums["pairs"]
        if supervised_weight := self._pair_loss.supervised_weight:
            loss += supervised_weight * sums["chosen_loss"] / sums["chosen_labels"]
        rewards = [name for name in sums if name.startswith("reward") and not suffix]
        return {f"{split}_loss{suffix}": loss} | {f"{split}_{name}": sums[name] / sums["pairs"] for name in rewards}

    def _prepare_reference(self, split: Split) -> None:
        if self._reference is None or (loaders := loaders_of(self)) is None:
            return
        if self._reference.weights is None:
            raise ConfigError("PreferenceTuner.setup has not run. Call super().setup(stage) in your own setup.")
        self._reference.prepare(self, loaders.run, split, self._with_initial_weights)
        self._initial_weights = None

    def _prepare_batch(self, split: Split, batch: Any, batch_idx: int) -> None:
        """This comes before the step, since FSDP's weights cannot be exchanged inside one."""
        if self._reference is None or (info := info_of(self, split, batch_idx)) is None:
            return
        borrow = self._with_initial_weights
        if not self._reference.prepare_batch(self, split, batch, info, borrow, sharded=self._sharded):
            self._initial_weights = None

    def _with_initial_weights(self) -> AbstractContextManager[None]:
        """Load the weights that the run began with again, and put them into the model for the time of a block."""

        def load() -> dict[str, Tensor]:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):  # new adapters draw random numbers
                initial = self._load_model()
            if self._reference is None or weights_digest(initial) != self._reference.weights:
                raise LostReferenceError(
                    "This data needs log-probabilities from the model that the run began with, and "
                    f"{self._settings['model_name_or_path']} does not have those weights. Give that model as "
                    "model_name_or_path, with the same model_kwargs and lora, or use the data that the run had."
                )
            return {f"model.{name}": tensor for name, tensor in initial.state_dict().items()}

        if self._initial_weights is None:  # unless the model is sharded, one rank may need them alone
            self._initial_weights = on_all_ranks(load) if self._sharded else load()
        holder = self.trainer.strategy.model if self._sharded else None
        return borrowed_weights(holder or self, self._initial_weights, sharded=self._sharded)
