"""Checking that transformers' Trainer takes the step's token mean, and resumes with its weights on the same data.

That Trainer tells a loader nothing about itself, and would go wrong without a word. So it is looked for in the stack.
"""

import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.loading.loader import Batch, Loader
from mm_datamodule.migrations.data_state import migrate_state
from mm_datamodule.run.comparison import compare
from mm_datamodule.run.run import Run
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.state import STATE_KEY


def calling_trainer() -> Any:
    """Return the transformers Trainer that is asking for a batch, or None."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    return next((own for own in _in_its_frames("self") if isinstance(own, module.Trainer)), None)


def _in_its_frames(name: str) -> Iterator[Any]:
    """Yield the values that a variable has in the Trainer's module, from the innermost call outwards."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "transformers.trainer" and name in frame.f_locals:
            yield frame.f_locals[name]


def check_loss(trainer: Any, split: OpenSplit) -> None:
    """For some models the Trainer counts a step's labels itself. For the others it leaves the batch's own count."""
    args, accumulation = trainer.args, trainer.args.gradient_accumulation_steps
    if split.grouped:
        raise ConfigError("transformers' Trainer takes one micro-batch at a time. Turn group_micro_batches off.")
    if split.settings.schedule:
        raise ConfigError(
            "transformers' Trainer takes all epochs to have one length, which mixture_schedule changes. Use "
            "Lightning's Trainer or a loop of your own."
        )
    if args.n_gpu > 1:
        raise ConfigError("On several GPUs in one process, transformers' Trainer would split a batch. Use torchrun.")
    if trainer.compute_loss_func is not None or accumulation * split.ranks.count == split.micro_batches_per_step == 1:
        return
    if trainer.model_accepts_loss_kwargs:
        if split.ranks.count > 1 and not args.average_tokens_across_devices:
            raise ConfigError("The step's token mean needs average_tokens_across_devices=True in TrainingArguments.")
    elif accumulation != split.accumulation:
        size = accumulation * split.ranks.count * split.settings.micro_batch_size
        raise ConfigError(
            f"gradient_accumulation_steps is {accumulation}, but the loss is weighted for steps of "
            f"{split.accumulation} micro-batches a rank. Set global_batch_size={size} on the DataModule."
        )


def follow_resume(trainer: Any, loader: Loader, skipped: int) -> None:
    """Compare the model and the data with the Trainer's checkpoint, and leave a record for its next ones."""
    state, args = trainer.state, trainer.args
    if checkpoint := next(_in_its_frames("resume_from_checkpoint"), None):
        _check_weights(trainer, Path(checkpoint))
    if (saved := state.stateful_callbacks.get(STATE_KEY)) and not args.ignore_data_skip:
        found = _take_over(loader.run, migrate_state(saved, loader.run), skipped)
        if (before := saved["gradient_accumulation_steps"]) != args.gradient_accumulation_steps:
            found.append(f"gradient_accumulation_steps was {before} and is {args.gradient_accumulation_steps}.")
        if found:
            listed = "".join(f"\n  {reason}" for reason in found)
            raise DataError(
                f"The data cannot go on from this checkpoint:{listed}\nIf you did not mean that, undo it. To start "
                "this epoch's data afresh, set ignore_data_skip=True in TrainingArguments."
            )
    if skipped:
        if loader.steps is None and state.epoch >= 1:
            raise ConfigError(
                "transformers' Trainer cannot resume a stream past its first epoch, since it does not know where that "
                "ended. Use a batching with an index, or set ignore_data_skip=True in TrainingArguments."
            )
        loader.set_epoch(int(state.epoch))  # the loader that skips is a new one, which the Trainer does not tell
    record = loader.state_dict()  # its position is not used, since the Trainer keeps its own
    state.stateful_callbacks[STATE_KEY] = record | {"gradient_accumulation_steps": args.gradient_accumulation_steps}


def _check_weights(trainer: Any, checkpoint: Path) -> None:
    """The Trainer saves some families' weights under their published names, and then finds no place for them."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # these load files of their own
    loaded_from = getattr(trainer.model, "name_or_path", None)
    if is_sharded or (loaded_from and Path(loaded_from).resolve() == checkpoint.resolve()):
        return
    saved = {name for path in checkpoint.glob("model*.safetensors") for name in safe_open(path, "pt").keys()}  # noqa: SIM118
    if saved and (lost := saved - trainer.model.state_dict().keys()):
        raise ConfigError(
            f"transformers' Trainer has not loaded {len(lost):,} of the checkpoint's {len(saved):,} weights, such as "
            f"{min(lost)}, since the model has other names for them. Load the model with "
            f"from_pretrained({str(checkpoint)!r}), and then resume."
        )


def _take_over(run: Run, state: Mapping[str, Any], skipped: int) -> list[str]:
    """Go on with a saved run's plan, or return why not. The Trainer skips batches by count, so no other will do."""
    if changes := compare(state, run.split("train")):
        return changes
    train = run.split("train").resumed(state)
    if train.is_replanned or (state["changed"] and skipped):
        return ["The same data is now planned in another order."]
    run.go_on_with(train)
    return []


def recording_progress(trainer: Any, loader: Loader, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Keep a stream's latest progress in the record, where the Trainer's next checkpoint finds it."""
    for batch in batches:
        trainer.state.stateful_callbacks[STATE_KEY].update(loader.state_dict())
        yield batch
