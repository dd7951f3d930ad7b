"""Saving a run's model so that stock transformers serves it as it was trained."""

import os
import warnings
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.export_folder import write_model, zipped_processor
from mm_datamodule.model.frozen import plain_name
from mm_datamodule.model.sharding import whole_weights
from mm_datamodule.run.ranks import on_all_ranks
from mm_datamodule.run.serving import ProcessorExport
from mm_datamodule.storage.files import is_url
from mm_datamodule.trainer.checkpoints import read_checkpoint
from mm_datamodule.trainer.resume import ResumeCallback

_COUNTERS = (None, "step", "global_step", "epoch")  # to monitor these keeps the latest checkpoints, and not the best


def serving_processor(trainer: Trainer) -> Tensor | None:
    """Return, on the first rank, the zipped processor with training's template and budgets."""
    plain = getattr(trainer.datamodule, "processor", None)  # type: ignore[attr-defined]
    if plain is None or not trainer.is_global_zero:
        return None
    processor_export = _processor_export(trainer)
    return zipped_processor(processor_export.save if processor_export else plain.save_pretrained)


def stop_where_answers_end(model: Any, trainer: Trainer) -> None:
    """Have `generate` stop at the token with which training ends the answers. All ranks must call this."""
    processor_export = _processor_export(trainer)
    end = trainer.strategy.broadcast(processor_export.end_token_id() if processor_export else None)
    given = model.generation_config.eos_token_id
    stops = [given] if isinstance(given, int) else list(given or ())
    if end is None or end in stops:
        return
    model.generation_config.eos_token_id = [*stops, end]
    if processor_export and hasattr(model, "peft_config"):
        warnings.warn(
            f"Answers end with token {end}, at which the base model does not stop generating, and transformers loads "
            "an adapter with its base model's settings. To serve it, use `mm-datamodule export --merge`, or pass "
            "generation_config=GenerationConfig.from_pretrained(export_dir) to generate.",
            stacklevel=1,
        )


def keep_best_checkpoints(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Have a resumed run remember its best checkpoints. Lightning forgets them if it now saves to another folder."""
    for saver in _rankers(trainer):
        state = checkpoint.get("callbacks", {}).get(saver.state_key)
        if state and trainer.strategy.broadcast(os.path.exists(state["best_model_path"])):
            state["dirpath"] = saver.dirpath


def export(model: Any, trainer: Trainer, folder: str, processor: Tensor | None) -> None:
    """Save the best weights, if a ModelCheckpoint ranks them, or else the last. All ranks must call this."""
    if isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        last = whole_weights(trainer.strategy.model or trainer.lightning_module)
    else:
        last = trainer.lightning_module.state_dict()
    on_all_ranks(lambda: _write(model, trainer, folder, processor, last) if trainer.is_global_zero else None)


def _write(model: Any, trainer: Trainer, folder: str, processor: Tensor | None, state: dict[str, Tensor]) -> None:
    which = f"the model of step {trainer.global_step:,}"
    if saver := next((one for one in _rankers(trainer) if one.best_model_path), None):
        if not (is_url(saver.best_model_path) or os.path.exists(saver.best_model_path)):
            raise ConfigError(
                f"The best checkpoint, {saver.best_model_path}, is gone, so nothing was exported. Choose another one "
                f"for `mm-datamodule export CHECKPOINT {folder}`."
            )
        best = read_checkpoint(saver.best_model_path, weights_only=False)  # this run wrote it
        state = state | best["state_dict"]
        which = f"the model of step {best['global_step']:,}, which has the best {saver.monitor},"
    weights = {plain_name(name).removeprefix("model."): one for name, one in state.items() if name.startswith("model.")}
    trained = {plain_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    if broken := next((name for name in weights if name in trained and not weights[name].isfinite().all()), None):
        raise ConfigError(
            f"The run has diverged: {broken} is not finite, so nothing was saved to {folder}. Go on from an earlier "
            "checkpoint with a lower learning rate."
        )
    earlier = write_model(folder, model, processor, weights)
    rank_zero_info(f"Saved {which} to {folder}.{earlier}")


def _rankers(trainer: Trainer) -> list[ModelCheckpoint]:
    savers = trainer.checkpoint_callbacks
    return [saver for saver in savers if isinstance(saver, ModelCheckpoint) and saver.monitor not in _COUNTERS]


def _processor_export(trainer: Trainer) -> ProcessorExport | None:
    resume = ResumeCallback.of(trainer)
    if resume is None or not trainer.is_global_zero or resume.run.configured.encoder.processor is None:
        return None
    return resume.run.processor_export
