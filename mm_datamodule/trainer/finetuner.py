"""The bundled LightningModule."""

import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.encoding.pretrained import hub_options
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.loss import has_own_loss
from mm_datamodule.model.pretrained import load_for_training
from mm_datamodule.model.sample_loss import supervised_loss
from mm_datamodule.run.settings import Split
from mm_datamodule.storage.digests import digest
from mm_datamodule.trainer.export import check_export, export
from mm_datamodule.trainer.launch import check_strategy
from mm_datamodule.trainer.lightning_internals import forget_logged, keep_hyperparameters_plain
from mm_datamodule.trainer.loss_totals import LossTotals, TokenMean
from mm_datamodule.trainer.non_finite import NonFiniteWatch
from mm_datamodule.trainer.parameter_groups import decays_by_name, parts_by_name, regrouped, trainable_parameters
from mm_datamodule.trainer.running_data import dataset_names, has_gained_labels, info_of
from mm_datamodule.trainer.schedule import WarmupCosine, total_steps
from mm_datamodule.trainer.strategies import check_precision, shard

# In a checkpoint: the keys of `learning_rates`, and a digest of the names of the parameters that train.
_PARTS_KEY, _TRAINED_KEY = "mm_datamodule_parts", "mm_datamodule_trained"


class FineTuner(LightningModule):
    """Fine-tunes a transformers model with AdamW, a linear warm-up and a cosine decay, under packed attention.

    Args:
        model_name_or_path: The pretrained model.
        learning_rate: The peak learning rate.
        learning_rates: Other peak rates for parts of the model, such as {"vision": 2e-6}. Parts are named as in freeze.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        warmup_fraction: The share of all steps over which the learning rate rises.
        freeze: The parts that are not trained: "vision", "audio", "projector", "language", or modules by name.
        lora: Arguments of peft's LoraConfig. By default it adapts the language model's linear layers.
        gradient_checkpointing: Recompute activations, to save memory.
        model_kwargs: Passed to from_pretrained. Weights load as float32 unless it has a dtype. The options that say
            where the model is, such as revision, also serve the DataModule. A token is not saved.
        generate_kwargs: Passed to generate, in predict.
        export_dir: Where the model, or with lora the adapter, is saved with its processor when training ends.
    """

    def __init__(
        self,
        model_name_or_path: str,
        *,
        learning_rate: float = 2e-5,
        learning_rates: dict[str, float] | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.03,
        freeze: list[str] | None = None,
        lora: dict[str, Any] | None = None,
        gradient_checkpointing: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        export_dir: str | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= warmup_fraction <= 1:
            raise ConfigError(f"warmup_fraction must be between 0 and 1, not {warmup_fraction!r}.")
        model_name_or_path, export_dir = str(model_name_or_path), export_dir and str(export_dir)
        self.save_hyperparameters()
        keep_hyperparameters_plain(self)
        # Under LightningCLI, `hparams` lacks the arguments that a subclass sets by itself.
        self._arguments = dict(
            model_name_or_path=model_name_or_path,
            learning_rate=learning_rate,
            learning_rates=learning_rates,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            freeze=freeze,
            generate_kwargs=generate_kwargs,
            export_dir=export_dir,
        )
        self.hub_options = hub_options(model_kwargs or {})
        self._model_arguments = model_name_or_path, model_kwargs or {}, freeze or [], lora, gradient_checkpointing
        self.model = self._load_model()
        self.train_loss, self.val_loss, self.test_loss = TokenMean(), TokenMean(), TokenMean()
        self._totals = {split: LossTotals("labels", "loss") for split in ("train", "val", "test")}
        self._non_finite = NonFiniteWatch()
        self._sharded = self._exported = False
        self._decays = decays_by_name(self)
        self._parts = parts_by_name(self, self.model, learning_rates or {})
        self._trained = digest(" ".join(sorted(trainable_parameters(self))))  # now, before FSDP renames them

    @property
    def _settings(self) -> Mapping[str, Any]:
        return ChainMap(self.hparams, self._arguments)

    @property
    def _has_bundled_optimizer(self) -> bool:
        return type(self).configure_optimizers is FineTuner.configure_optimizers

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_strategy(self.trainer)
            check_precision(self.trainer)

    def configure_model(self) -> None:
        self._decays = decays_by_name(self) | self._decays  # a subclass may have added parameters
        if not self._sharded and self._trainer is not None:
            self._sharded = shard(self.model, self.trainer)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if not 0 < self.trainer.estimated_stepping_batches < math.inf:
            raise ConfigError("The learning-rate schedule needs the number of steps. Set the Trainer's max_steps.")
        parameters, decays = trainable_parameters(self), decays_by_name(self) | self._decays
        if not parameters:
            raise ConfigError(f"freeze={self._settings['freeze']} leaves nothing to train.")
        if self._settings["weight_decay"] and any(name.endswith("_flat_param") for name in parameters):
            raise ConfigError("weight_decay needs FSDP's use_orig_params=True, to tell matrices from biases and norms.")
        if self._parts and any(name.endswith("_flat_param") for name in parameters):
            raise ConfigError("learning_rates needs FSDP's use_orig_params=True, to tell the model's parts apart.")
        groups: dict[tuple[str, bool], list[Tensor]] = {}
        for name, parameter in parameters.items():
            groups.setdefault((self._parts.get(name, ""), decays[name]), []).append(parameter)
        self._groups = sorted(groups)  # each one's part, if it has a rate of its own, and whether it decays
        # Set on the groups, since Lightning will not clip the gradients of an optimizer that is fused as a whole.
        fused = all(parameter.device.type in ("cuda", "cpu") for parameter in parameters.values()) or None
        optimizer = torch.optim.AdamW(
            [{"params": groups[group], "fused": fused} for group in self._groups],
            lr=self._settings["learning_rate"],
        )
        optimizer.register_load_state_dict_pre_hook(self._with_own_groups)
        schedule = WarmupCosine(optimizer, lambda: total_steps(self.trainer), self._settings["warmup_fraction"])
        self._apply_settings(schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, FSDPStrategy) and gradient_clip_val and gradient_clip_algorithm != "value":
            wrapped: Any = strategy.model
            wrapped.clip_grad_norm_(gradient_clip_val)  # each rank has only its shard of the norm
        else:
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_fit_start(self) -> None:
        self._exported = False
        if folder := self._settings["export_dir"]:
            try:  # now, and not after days of training
                Path(folder).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"export_dir {folder} cannot be made a folder: {error.strerror}.") from error
            check_export(self.model, self.trainer)

    def on_train_start(self) -> None:
        if self._has_bundled_optimizer:
            self._apply_settings(self.trainer.lr_scheduler_configs[0].scheduler)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self._loss("train", batch, batch_idx)
        trainer = self.trainer
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        ends_a_step = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if ends_a_step and interval and (self.global_step + 1) % interval == 0:
            self._log_totals("train")
            self.train_loss.reset()
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._loss("val", batch, batch_idx)
        self.log("val_loss", self.val_loss, prog_bar=True, batch_size=1)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._loss("test", batch, batch_idx)
        self.log("test_loss", self.test_loss, batch_size=1)

    def on_validation_epoch_end(self) -> None:
        self._log_totals("val")

    def on_test_epoch_end(self) -> None:
        self._log_totals("test")

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> list[dict[str, Any]]:
        """Return each sample's answer, with its dataset, file and row."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        options = {"max_new_tokens": 128, "synced_gpus": self._sharded, "use_cache": True}
        generated = self.model.generate(**batch, **options | (self._settings["generate_kwargs"] or {}))
        answers = data.processor.batch_decode(generated[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        each = len(answers) // len(batch["input_ids"])  # num_return_sequences
        return [
            {"dataset": sample.dataset, "file": sample.file, "row": sample.row, "prediction": answer}
            for place, sample in enumerate(data.batch_info(batch_idx).samples)  # fillers come after them
            for answer in answers[place * each : (place + 1) * each]
        ]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        # The optimizer pairs saved states with parameters by position, so it may not notice by itself.
        if self._has_bundled_optimizer and checkpoint.get(_TRAINED_KEY, self._trained) != self._trained:
            raise ConfigError(
                "This checkpoint's run trained other parameters, so the optimizer's state would not fit. Resume with "
                "the same model, freeze and lora, or start a new run from the weights."
            )
        before, now = checkpoint.get(_PARTS_KEY), sorted(self._settings["learning_rates"] or ())
        if before is None:  # a subclass may have replaced on_save_checkpoint
            before = sorted(checkpoint.get("hyper_parameters", {}).get("learning_rates") or ())
        if before != now:
            raise ConfigError(
                f"learning_rates named {before} when this checkpoint was saved, and names {now}, so the optimizer's "
                "state would not fit. Name the same parts, at any rates, or start a new run from the weights."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_TRAINED_KEY] = self._trained
        if self._parts:
            checkpoint[_PARTS_KEY] = sorted(self._settings["learning_rates"])

    def teardown(self, stage: str) -> None:
        self._non_finite.finish()

    def on_train_end(self) -> None:
        if self._settings["export_dir"]:
            export(self.model, self.trainer, self._settings["export_dir"])
        self._exported = True

    def on_fit_end(self) -> None:
        if not self._exported and self.global_step:  # pre-empted in its last step, and resumed with nothing to train
            FineTuner.on_train_end(self)

    def _with_own_groups(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Adapt a saved optimizer state to this optimizer, just before it is loaded."""
        by_position = self.trainer.strategy.lightning_restore_optimizer
        saved = regrouped(saved, optimizer, trainable_parameters(self), by_position)
        fused = optimizer.param_groups[0]["fused"]  # it decides on which device the step counts are put
        return saved | {"param_groups": [group | {"fused": fused} for group in saved["param_groups"]]}

    def _apply_settings(self, schedule: Any) -> None:
        """Set this module's peak rates and weight decay, in place of those that a checkpoint has restored."""
        settings = self._settings
        peaks = {"": settings["learning_rate"], **(settings["learning_rates"] or {})}
        schedule.set_peaks([peaks[part] for part, _ in self._groups])
        for group, (_, decayed) in zip(schedule.optimizer.param_groups, self._groups, strict=True):
            group["weight_decay"] = settings["weight_decay"] * decayed

    def _load_model(self) -> Any:
        return load_for_training(*self._model_arguments)

    def _loss(self, split: Split, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """Return the loss to train on, and note the figures to log."""
        info = info_of(self, split, batch_idx)
        own_loss = has_own_loss(self.model) or (info is not None and has_gained_labels(self, batch, info))
        loss, sums, labels = supervised_loss(self.model, batch, info, own_loss)
        datasets: list[str | None] = [sample.dataset for sample in info.samples] if info else []
        if len(datasets) != len(sums):  # the samples cannot be told apart
            datasets = datasets[:1] if len(set(datasets)) == 1 else [None]
        self._totals[split].add(datasets, labels=labels, loss=sums)
        getattr(self, f"{split}_loss").update(sums.sum() / labels.sum().clamp(min=1), labels.sum())
        self._watch(split, loss, sums, info)
        return loss

    def _watch(self, split: Split, loss: Tensor, by_sample: Tensor, info: BatchInfo | None) -> None:
        # Steps count from 0 here, as in the logger and in `show --step`.
        when = f"in step {self.global_step}" if split == "train" else f"on the {split} data"
        self._non_finite.add(loss, by_sample, info, when)

    def _figures(self, split: Split, suffix: str, sums: dict[str, float]) -> dict[str, float]:
        """Return the metrics of all the data, or of the dataset that `suffix` names."""
        # The evaluation steps log val_loss and test_loss themselves, in case a subclass replaces the epoch's hook.
        is_logged = split != "train" and not suffix
        return {} if is_logged else {f"{split}_loss{suffix}": sums["loss"] / sums["labels"]}

    def _log_totals(self, split: Split) -> None:
        datasets = dataset_names(self, split)
        totals = self._totals[split].take(datasets, self.trainer.strategy.root_device)
        forget_logged(self.trainer, [f"{split}_loss/{name}" for name in datasets])
        for suffix, sums in totals.items():
            for name, value in self._figures(split, suffix, sums).items():
                shown = name in ("train_loss", "val_loss")
                self.log(name, value, prog_bar=shown, sync_dist=split != "train", batch_size=1)
