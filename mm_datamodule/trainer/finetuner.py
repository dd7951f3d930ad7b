"""The bundled LightningModule."""

import inspect
import logging
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.encoding.pretrained import hub_options
from mm_datamodule.errors import ConfigError
from mm_datamodule.migrations.optimizer import TUNER_KEY, migrate_tuner
from mm_datamodule.model.compiling import compile_layers
from mm_datamodule.model.export_folder import check_folder
from mm_datamodule.model.frozen import FrozenWeights
from mm_datamodule.model.loss import has_own_loss
from mm_datamodule.model.pretrained import freeze_parts, load_for_training
from mm_datamodule.model.sample_loss import supervised_loss
from mm_datamodule.model.vocabulary import embedding_rows, grow_embeddings
from mm_datamodule.run.model_limits import check_lengths, check_token_ids, rows_for_added_tokens
from mm_datamodule.run.settings import Split
from mm_datamodule.trainer.checkpoints import prepare_sharded_loading
from mm_datamodule.trainer.coverage import covered_rows, failure_line, prediction_line, rows_left_out_ahead
from mm_datamodule.trainer.export import export, keep_best_checkpoints, serving_processor, stop_where_answers_end
from mm_datamodule.trainer.feature_cache import Keep, cache_features_of, check_keep
from mm_datamodule.trainer.generation import Answer, generate_answers
from mm_datamodule.trainer.launch import check_strategy, ends_a_step
from mm_datamodule.trainer.lightning_internals import (
    forget_logged,
    is_finding_learning_rate,
    keep_hyperparameters_plain,
)
from mm_datamodule.trainer.loss_totals import LossTotals
from mm_datamodule.trainer.non_finite import Losses, NonFiniteGuard, rows_to_blame
from mm_datamodule.trainer.optimization import Optimization
from mm_datamodule.trainer.parameter_groups import decays_by_name, trainable_parameters
from mm_datamodule.trainer.running_data import dataset_names, has_gained_labels, info_of, open_splits
from mm_datamodule.trainer.schedule import WarmupCosine, total_steps
from mm_datamodule.trainer.strategies import check_precision, clip_by_norm, shard
from mm_datamodule.trainer.task_metrics import TaskMetrics

log = logging.getLogger(__name__)


class FineTuner(LightningModule):
    """Fine-tunes a transformers model with AdamW, a linear warm-up and a cosine decay, under packed attention.

    Args:
        model_name_or_path: The pretrained model, or the folder of a LoRA adapter to go on with.
        learning_rate: The peak learning rate.
        learning_rates: Other peak rates for parts of the model, such as {"vision": 2e-6}. Parts are named as in freeze.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        warmup_fraction: The share of all steps over which the learning rate rises.
        freeze: The parts that are not trained: "vision", "audio", "projector", "language", or modules by name.
        lora: Arguments of peft's LoraConfig. By default it adapts the language model's linear layers and experts.
        gradient_checkpointing: Recompute activations, to save memory.
        feature_cache: "auto" keeps a frozen tower's output on disk for media that will come again. True keeps all of
            it, false none, and a number bounds it in GB.
        compile: Compile the language model's layers.
        model_kwargs: Passed to from_pretrained. Weights load as float32 unless it has a dtype. The options that say
            where the model is, such as revision, also serve the DataModule. A token is not saved.
        generate_kwargs: Passed to generate, in predict and for metrics.
        metrics: Scores of the answers generated in validation and test: exact_match, anls, wer, cer, rouge_l, iou, or
            torchmetrics classes.
        export_dir: Where the model, or with lora the adapter, is saved with its processor when training ends.
        optimizer: Makes an optimizer in place of AdamW. It is given the parameter groups.
        lr_scheduler: Makes a scheduler in place of the warm-up and cosine. It is stepped after each optimizer step.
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
        feature_cache: Keep = "auto",
        compile: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        metrics: list[Metric | str] | None = None,
        export_dir: str | None = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,  # type: ignore[type-arg]
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= warmup_fraction <= 1:
            raise ConfigError(f"warmup_fraction must be between 0 and 1, not {warmup_fraction!r}.")
        model_name_or_path, export_dir = str(model_name_or_path), export_dir and str(export_dir)
        self._feature_cache = check_keep(feature_cache)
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
        self._task_metrics = TaskMetrics(metrics) if metrics else None
        self.hub_options = hub_options(model_kwargs or {})
        self._model_arguments = model_name_or_path, model_kwargs or {}, freeze or [], lora, gradient_checkpointing
        self._grown_to = 0  # the rows of the embedding table, if it has been grown
        self.model = self._load_model()
        if compile:
            compile_layers(self.model)
        self._frozen = FrozenWeights(self)
        self._optimization = Optimization(optimizer, lr_scheduler, self._default_rates())
        self._optimization.note_parameters(self, self.model, self._settings)
        self._totals = {split: LossTotals("labels", "loss") for split in ("train", "val", "test")}
        self._losses: dict[str, list[Losses]] = {split: [] for split in self._totals}  # of the step, or of the pass
        self._guard = NonFiniteGuard()
        self._max_norm = 1.0  # of the gradient, unless the Trainer has a gradient_clip_val
        self._processor: Tensor | None = None  # zipped, for checkpoints and the export
        self._sharded = self._exported = False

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
            if folder := self._settings["export_dir"]:  # now, and not after days of training
                check_folder(folder, self._settings["model_name_or_path"])
        prepare_sharded_loading(self.trainer)
        if not self._sharded:
            self._frozen.look_again(self)
        self._fit_to_data(stage)
        cache_features_of(self, self.model, self._feature_cache)
        if self._task_metrics:
            self._task_metrics.set_up(self)

    def configure_model(self) -> None:
        self._optimization.decays = decays_by_name(self) | self._optimization.decays  # a subclass may have added some
        if not self._sharded and self._trainer is not None:
            self._sharded = shard(self.model, self.trainer)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self._optimization.configure(self, self._settings)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradient, and have the optimizer leave out a step whose gradient is not finite."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and optimizer.defaults.get("fused"):  # Lightning leaves this to such an optimizer's own step
            scaler.unscale_(optimizer)
        by_value = gradient_clip_algorithm == "value" and gradient_clip_val
        max_norm = self._max_norm if gradient_clip_val is None else gradient_clip_val
        norm = clip_by_norm(self.trainer, optimizer, 0.0 if by_value else max_norm)
        if by_value:
            torch.nn.utils.clip_grad_value_(self.parameters(), max_norm)
        if not is_finding_learning_rate(self.trainer):  # which is meant to diverge
            self._guard.guard(optimizer, norm, self.global_step, self._losses["train"], is_scaled=scaler is not None)
        if self._is_logging_step:
            self.log_dict({"grad_norm": norm, "learning_rate": optimizer.param_groups[0]["lr"]}, batch_size=1)

    def on_fit_start(self) -> None:
        self._exported, self._processor = False, None
        is_saved = self._settings["export_dir"] or self.trainer.checkpoint_callbacks
        if is_saved or self._task_metrics:
            stop_where_answers_end(self.model, self.trainer)
        if is_saved:  # now, so that any fault shows at once
            self._processor = serving_processor(self.trainer)

    def on_train_start(self) -> None:
        self._guard = NonFiniteGuard()
        self._totals["train"].reset()
        schedule = next((config.scheduler for config in self.trainer.lr_scheduler_configs), None)
        if self._has_bundled_optimizer and isinstance(schedule, WarmupCosine):
            # The settings hold, and not the rates that a checkpoint has restored.
            schedule.set_peaks(self._optimization.apply_settings(schedule.optimizer, self._settings))

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._losses["train"] = []
        loss = self._loss("train", batch, batch_idx)
        if ends_a_step(self.trainer, batch_idx) and self._is_logging_step:
            self._log_totals("train")
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._loss("val", batch, batch_idx)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._loss("test", batch, batch_idx)

    def on_train_epoch_end(self) -> None:
        self._update_monitored_loss()

    def on_validation_epoch_end(self) -> None:
        self._log_task_metrics("val")
        self._log_totals("val")
        if self.trainer.state.fn == "fit":
            self._update_monitored_loss()

    def on_test_epoch_end(self) -> None:
        if split := open_splits(self).get("test"):
            infos = [losses.info for losses in self._losses["test"] if losses.info]
            self.log_dict(covered_rows(split, infos), sync_dist=True, reduce_fx="max", batch_size=1)
        self._log_task_metrics("test")
        self._log_totals("test")

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> list[dict[str, Any]]:
        """Return a line for each answer, and one with the cause for each row that has failed."""
        info = self.trainer.datamodule.batch_info(batch_idx)  # type: ignore[attr-defined]
        answered = zip(info.samples, self._generate(batch), strict=False)  # fillers come after them
        lines = [prediction_line(sample, answer) for sample, answers in answered for answer in answers]
        is_first = batch_idx == 0 and self.trainer.is_global_zero
        failed = [*(rows_left_out_ahead(open_splits(self).get("predict")) if is_first else ()), *info.skipped]
        return [*lines, *map(failure_line, failed)]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resumes = self._trainer is not None and self.trainer.state.fn == "fit"
        loads_our_optimizer = resumes and self._has_bundled_optimizer
        groups = list(self._optimization.grouped_names(self).values()) if loads_our_optimizer else None
        migrate_tuner(checkpoint, trainable_parameters(self), groups, lambda: total_steps(self.trainer))
        saved = checkpoint.get(TUNER_KEY, {})  # a subclass may have replaced on_save_checkpoint
        self._grow(saved.get("grown_to", 0))
        if loads_our_optimizer:
            self._optimization.check_fits(saved)
        if resumes:
            self._max_norm = saved.get("max_norm", self._max_norm)
            keep_best_checkpoints(self.trainer, checkpoint)
        self._frozen.prepare_to_load(self, saved.get("frozen", {}), checkpoint.get("state_dict", {}))
        if saved.get("stop_tokens") is not None:
            self.model.generation_config.eos_token_id = saved["stop_tokens"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._processor is None:
            self._processor = serving_processor(self.trainer)
        checkpoint[TUNER_KEY] = self._optimization.layout | {
            "max_norm": self._max_norm,
            "frozen": self._frozen.leave_out(self, checkpoint["state_dict"]),
            "grown_to": self._grown_to,
            "stop_tokens": self.model.generation_config.eos_token_id,
            "processor": self._processor,
        }

    def on_train_end(self) -> None:
        if is_finding_learning_rate(self.trainer):
            return
        self._guard.finish(self.global_step)
        if self._settings["export_dir"]:
            export(self.model, self.trainer, self._settings["export_dir"], self._processor)
        self._exported = True

    def on_fit_end(self) -> None:
        if not self._exported and self.global_step:  # pre-empted in its last step, and resumed with nothing to train
            FineTuner.on_train_end(self)

    def teardown(self, stage: str) -> None:
        for losses in self._losses.values():
            losses.clear()

    def _load_model(self) -> Any:
        model = load_for_training(*self._model_arguments)
        return grow_embeddings(model, self._grown_to) if self._grown_to else model

    def _fit_to_data(self, stage: str) -> None:
        """Grow the embedding table for the data's added tokens, and refuse data that the model cannot take."""
        splits = open_splits(self).values()
        self._grow(rows_for_added_tokens(splits, self.model.config, embedding_rows(self.model)))
        for split in splits:
            check_token_ids(split, self.model.config, embedding_rows(self.model))
            check_lengths(split, self.model.config)
        table = self.model.get_input_embeddings()
        if self._grown_to and stage == "fit" and not any(one.requires_grad for one in table.parameters()):
            raise ConfigError(
                f"The embeddings of the data's added tokens cannot be learnt under freeze={self._settings['freeze']}. "
                "Unfreeze the embeddings, or use lora, which trains only the new rows."
            )

    def _grow(self, rows: int) -> None:
        """Give the embedding table at least so many rows."""
        if rows <= self._grown_to or rows <= (before := embedding_rows(self.model)):
            return
        if self._sharded:
            raise ConfigError(
                f"The embedding table needs {rows:,} rows, and cannot grow once it is sharded. Export the checkpoint "
                "with `mm-datamodule export`, and give that folder as model_name_or_path."
            )
        self.model, self._grown_to = grow_embeddings(self.model, rows), rows
        freeze_parts(self.model, self._settings["freeze"] or ())
        self._frozen.look_again(self, has_grown=True)
        self._optimization.note_parameters(self, self.model, self._settings)
        rank_zero_info(f"The embedding table has grown from {before:,} to {rows:,} rows, for the added tokens.")

    @classmethod
    def _default_rates(cls) -> list[float]:
        """Return the values that `learning_rate` may have without the user's choosing."""
        tuners = (inspect.signature(kind).parameters for kind in cls.__mro__ if issubclass(kind, FineTuner))
        return [arguments["learning_rate"].default for arguments in tuners if "learning_rate" in arguments]

    @property
    def _is_logging_step(self) -> bool:
        interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return bool(interval) and (self.global_step + 1) % interval == 0

    def _loss(self, split: Split, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """Return the loss to train on, and note the figures to log."""
        info = info_of(self, split, batch_idx)
        own_loss = has_own_loss(self.model) or (info is not None and has_gained_labels(self, batch, info))
        loss, sums, labels = supervised_loss(self.model, batch, info, own_loss)
        datasets: list[str | None] = [sample.dataset for sample in info.samples] if info else []
        if len(datasets) != len(sums):  # the samples cannot be told apart
            datasets = datasets[:1] if len(set(datasets)) == 1 else [None]
        self._totals[split].add(datasets, labels=labels, loss=sums)
        self._watch(split, sums, info)
        return loss

    def _watch(self, split: Split, by_sample: Tensor, info: BatchInfo | None) -> None:
        self._losses[split].append(Losses(by_sample.detach(), info))

    def _figures(self, split: Split, suffix: str, sums: dict[str, float]) -> dict[str, float]:
        """Return the metrics of all the data, or of the dataset that `suffix` names."""
        return {f"{split}_loss{suffix}": sums["loss"] / sums["labels"]}

    def _generate(self, batch: dict[str, Any], **defaults: Any) -> list[list[Answer]]:
        processor = self.trainer.datamodule.processor  # type: ignore[attr-defined]
        options = defaults | (self._settings["generate_kwargs"] or {})
        return generate_answers(self.model, processor, batch, options, sharded=self._sharded)

    def _log_task_metrics(self, split: Split) -> None:
        if self._task_metrics:
            infos = [losses.info for losses in self._losses[split] if losses.info]
            generate = partial(self._generate, do_sample=False)  # many models sample by default
            self.log_dict(self._task_metrics.compute(self, split, infos, generate), sync_dist=True, batch_size=1)

    def _log_totals(self, split: Split) -> None:
        datasets = dataset_names(self, split)
        totals = self._totals[split].total(datasets, self.trainer.strategy.root_device)
        self._totals[split].reset()
        forget_logged(self.trainer, [f"{split}_loss/{name}" for name in datasets])
        for suffix, sums in totals.items():
            for name, value in self._figures(split, suffix, sums).items():
                shown = name in ("train_loss", "val_loss")
                self.log(name, value, prog_bar=shown, sync_dist=split != "train", batch_size=1)
        if split != "train":
            losses, self._losses[split] = self._losses[split], []
            if totals and not math.isfinite(totals[""]["loss"]):
                _, rows = rows_to_blame(losses)
                if self.trainer.is_global_zero:
                    log.warning("The loss on the %s data is not finite. %s", split, rows)

    def _update_monitored_loss(self) -> None:
        """Give callbacks that monitor train_loss its mean since the last log, since an epoch may have no log at all."""
        for suffix, sums in self._totals["train"].total([], self.trainer.strategy.root_device).items():
            self.log_dict(self._figures("train", suffix, sums), logger=False, sync_dist=True, batch_size=1)
