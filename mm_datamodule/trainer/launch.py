"""Reading the ranks and the accumulation from the Trainer, and refusing the flags that would train wrongly."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy

from mm_datamodule.errors import ConfigError
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.ranks import Ranks
from mm_datamodule.run.settings import Settings


def launch_of(trainer: Trainer | None, data_parallel: tuple[int, int] | None, context_parallel: int) -> Launch:
    if trainer is None:
        return Launch(ranks=Ranks.of_process_group().placed(data_parallel).with_peers(context_parallel))
    ranks = _ranks_of(trainer).placed(data_parallel)
    # `generate` is not split, so it may run on any number of ranks. `score` is, if it can be.
    goes_unsplit = trainer.state.fn == "predict" and ranks.count % context_parallel
    return Launch(
        ranks=ranks if goes_unsplit else ranks.with_peers(context_parallel),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        limit_train_batches=1.0 if trainer.fast_dev_run else trainer.limit_train_batches,  # type: ignore[attr-defined]
        trainers_epoch=lambda: trainer.current_epoch,
    )


def _ranks_of(trainer: Trainer) -> Ranks:
    place = trainer.distributed_sampler_kwargs  # unlike global_rank, this is right under tensor parallelism
    if place is None:
        return Ranks(device=trainer.strategy.root_device)
    return Ranks(
        rank=place["rank"],
        count=place["num_replicas"],
        syncs_gradients=True,
        shards_weights=type(trainer.strategy) is not DDPStrategy,
        device=trainer.strategy.root_device,
    )


def ends_a_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether this micro-batch is the last of its optimizer step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def check_strategy(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        raise ConfigError(
            "DeepSpeedStrategy is not supported: it divides the loss by the accumulation a second time, and under "
            "ZeRO-3 an export would hold empty weights. To shard the model, use ModelParallelStrategy or fsdp."
        )
    if isinstance(trainer.strategy, XLAStrategy | SingleDeviceXLAStrategy):
        raise ConfigError(
            f"{type(trainer.strategy).__name__} is not supported: batches differ in shape, so XLA would compile the "
            "model anew for nearly every one. Use GPUs."
        )


def settle_accumulation(trainer: Trainer, settings: Settings, data_parallel: tuple[int, int] | None) -> None:
    """Set the Trainer's accumulation to what `global_batch_size` asks for, and have it validate by steps."""
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise ConfigError(
            "overfit_batches is not supported, since Lightning cannot turn this loader's shuffling off. To repeat the "
            "same few batches, set shuffle=False on the DataModule and limit_train_batches on the Trainer."
        )
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ConfigError(
            "GradientAccumulationScheduler would change a step's size after it is planned. "
            "Use global_batch_size or accumulate_grad_batches."
        )
    ranks = data_parallel[1] if data_parallel else _ranks_of(trainer).with_peers(settings.context_parallel).count
    accumulation = settings.accumulation(ranks, trainer.accumulate_grad_batches)
    automatic = trainer.lightning_module.automatic_optimization
    if settings.group_micro_batches:
        if automatic:
            raise ConfigError("group_micro_batches needs automatic_optimization = False in the LightningModule.")
        return
    if accumulation > 1 and not automatic:
        raise ConfigError(
            f"global_batch_size={settings.global_batch_size} needs {accumulation} micro-batches a step, which "
            "Lightning does not accumulate under manual optimization. Set group_micro_batches=True."
        )
    trainer.accumulate_grad_batches = accumulation
    if settings.global_batch_size is not None:
        _validate_by_steps(trainer)


class _MicroBatches(int):
    """A `val_check_interval` that remembers the steps that it was given as, for the Trainer's next fit."""

    steps: int


def _validate_by_steps(trainer: Any) -> None:
    """Lightning counts a rank's micro-batches, of which a step has another number on each number of ranks."""
    if isinstance(given := trainer.val_check_interval, int):
        steps = given.steps if isinstance(given, _MicroBatches) else given
        trainer.val_check_interval = _MicroBatches(steps * trainer.accumulate_grad_batches)
        trainer.val_check_interval.steps = steps
