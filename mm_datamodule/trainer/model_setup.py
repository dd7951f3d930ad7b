"""Fitting the Trainer to the model and its data, and checking that the two suit each other."""

import copy
from dataclasses import replace

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from mm_datamodule.batching.device import to_device
from mm_datamodule.loading.assembler import Assembler
from mm_datamodule.model.attention import warn_if_dense
from mm_datamodule.model.reach import multimodal_model_in, parameters_reached, trained_models_in
from mm_datamodule.model.vocabulary import embedding_rows
from mm_datamodule.run.model_limits import check_lengths, check_token_ids
from mm_datamodule.run.run import Run
from mm_datamodule.trainer.checkpoints import prepare_sharded_loading, start_optimizer_state
from mm_datamodule.trainer.lightning_internals import allow_unused_parameters


class ModelSetupCallback(Callback):
    """Prepares the strategy and the gradients, and checks the model and its loss. The DataModule adds it."""

    def __init__(self, run: Run) -> None:
        self._run, self._train, self._loss_use = run, run.split("train"), run.loss_use
        self._reached: set[Tensor] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        encoder = self._train.configured.encoder
        if encoder.leaves_parameters_unused(self._train.media_kinds):
            allow_unused_parameters(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for model in trained_models_in(pl_module)[:1]:  # only now, since configure_model may build or resize it
            for split in self._run.splits.values():
                check_token_ids(split, model.config, embedding_rows(model))
                check_lengths(split, model.config)
        if isinstance(trainer.strategy, ModelParallelStrategy):
            prepare_sharded_loading(trainer)
            for optimizer in trainer.optimizers:
                start_optimizer_state(optimizer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._train.configured.batching in ("pack", "stream"):
            warn_if_dense(pl_module, self._train.settings.budget)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._loss_use.check()
        self._fill_idle_gradients(trainer, optimizer)

    def _fill_idle_gradients(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """On one device, give zero gradients to the parameters that fillers would give them to on several ranks.

        An optimizer passes over a parameter with no gradient, but moves one with a zero gradient by its momentum and
        its weight decay.
        """
        if self._train.ranks.syncs_gradients or not self._train.media_kinds:
            return
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        idle = [parameter for parameter in parameters if parameter.grad is None and parameter.requires_grad]
        if idle and self._reached is None:
            self._reached = self._reached_by_fillers(trainer)
        for parameter in idle:
            # Where fillers cannot be tried, those that have had a gradient before are the best guess.
            is_reached = parameter in self._reached if self._reached else bool(optimizer.state.get(parameter))
            if is_reached:
                parameter.grad = torch.zeros_like(parameter)

    def _reached_by_fillers(self, trainer: Trainer) -> set[Tensor]:
        """Return the parameters that a micro-batch of fillers reaches, or none if only the user's code can run it."""
        split = copy.copy(self._train)
        if split.settings.collator is not None or (model := multimodal_model_in(trainer.lightning_module)) is None:
            return set()
        split.ranks, split.features = replace(split.ranks, syncs_gradients=True), None
        fillers = to_device(Assembler(split).assemble([]).arguments, trainer.strategy.root_device)
        batch = trainer.precision_plugin.convert_input(split.configured.encoder.rules.finish(fillers, None))
        with trainer.precision_plugin.forward_context():
            return parameters_reached(model, batch)
