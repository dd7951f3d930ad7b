"""Every use of what Lightning does not make public. pyproject.toml bounds its version; the resume tests cover this."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, TypeAlias

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.tuner.lr_finder import _LRCallback

from mm_datamodule.encoding.pretrained import without_token
from mm_datamodule.loading.loader import Loader
from mm_datamodule.run.run import Position
from mm_datamodule.types.text import redacted_settings

SignalHandler: TypeAlias = Callable[[int, Any], None]
Undo: TypeAlias = Callable[[], object]


def realign_fit_loop(trainer: Trainer, checkpoint: dict[str, Any], position: Position) -> None:
    """Rewrite a loaded checkpoint's counters to say "just after the last completed step".

    Left alone, Lightning skips an epoch after some save points, resumes inside an accumulation window whose gradients
    are gone, and counts batches of another number of ranks.
    """
    loop = checkpoint["loops"]["fit_loop"]
    mid_epoch = position.step > 0
    epochs = _counter(position.epoch)
    if mid_epoch:
        epochs |= {"ready": position.epoch + 1, "started": position.epoch + 1}
    loop["epoch_progress"] = {"total": dict(epochs), "current": dict(epochs)}

    batches = {
        "total": _counter(position.total_steps * trainer.accumulate_grad_batches),
        "current": _counter(position.step * trainer.accumulate_grad_batches),
    }
    logged_steps = position.total_steps
    if mid_epoch or trainer.max_steps != -1:
        # Lightning treats this as a restart. It gets that right only for a checkpoint from on_train_batch_end, where
        # the last batch is not yet counted as completed, so the counters are made to look like that.
        logged_steps -= 1
        for counter in batches.values():
            counter["completed"] -= 1
    loop["epoch_loop.batch_progress"] = batches | {"is_last_batch": False}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = logged_steps
    # An interrupted validation would be finished on too few batches.
    fresh = {"total": _counter(0), "current": _counter(0), "is_last_batch": False}
    loop["epoch_loop.val_loop.batch_progress"] = fresh


def realign_running_fit_loop(trainer: Trainer, position: Position) -> None:
    """Do the same for a Trainer that is to fit again. It would skip the rest of an epoch that it had stopped in."""
    loop = trainer.fit_loop.state_dict()
    realign_fit_loop(trainer, {"loops": {"fit_loop": loop}}, position)
    trainer.fit_loop.load_state_dict(loop)


def _counter(value: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), value)


def forget_train_loader(trainer: Trainer) -> None:
    """Have the Trainer ask for its loader again: under FSDP it may have done so before loading the checkpoint."""
    trainer.fit_loop._combined_loader = None


def renew_train_loader(trainer: Any) -> Undo:
    """Have the next epoch ask for a loader and its length. This one's workers end now, but hooks can still see it."""
    loaders, usual = trainer.fit_loop._combined_loader, trainer.reload_dataloaders_every_n_epochs
    iter(loaders)  # drops a pass that limit_train_batches has cut short, which holds its workers
    for loader in loaders.flattened:
        if isinstance(loader, Loader):
            loader.close()
    trainer.reload_dataloaders_every_n_epochs = 1
    return lambda: setattr(trainer, "reload_dataloaders_every_n_epochs", usual)


def correct_step_estimate(trainer: Trainer, steps_by_the_end_of: Callable[[int], int | None]) -> Undo:
    """Make `estimated_stepping_batches` exact. Lightning's is the present epoch's length times `max_epochs`."""
    usual: Any = type(trainer)

    def estimate(self: Trainer) -> int | float:
        theirs: int | float = usual.estimated_stepping_batches.fget(self)  # it also sets num_training_batches
        if (epochs := self.max_epochs or -1) < 0 or (total := steps_by_the_end_of(epochs)) is None:
            return theirs
        return total if self.max_steps < 0 else min(total, self.max_steps)

    # A property can be replaced only in a class.
    trainer.__class__ = type(usual.__name__, (usual,), {"estimated_stepping_batches": property(estimate)})
    return lambda: setattr(trainer, "__class__", usual)


def allow_unused_parameters(trainer: Trainer) -> None:
    """Let DDP cope with parameters that no batch uses, unless the user has decided that."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def avoid_inference_mode(trainer: Trainer) -> None:
    """On several ranks, evaluate under no_grad, as Lightning does only on gloo.

    Whatever is made in inference mode, such as FSDP2's buffers or a metric's state, cannot be written to by the
    collectives of a later fit.
    """
    if isinstance(trainer.strategy, ParallelStrategy):
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False


def when_weights_begin_to_move(trainer: Trainer, notify: Callable[[], None]) -> Undo:
    """Call `notify` after a step's last hook before the optimizer's update."""
    plugin = trainer.precision_plugin
    run_hooks = plugin._after_closure

    def run_hooks_and_notify(*arguments: Any) -> None:
        run_hooks(*arguments)
        notify()

    return _replace(plugin, "_after_closure", run_hooks_and_notify)


def take_over_signals(trainer: Trainer, on_sigterm: SignalHandler, on_requeue: SignalHandler) -> Undo:
    """Have the Trainer install these two handlers in place of its own. A user's handlers stay as they are.

    Its own start a collective or save a checkpoint at whatever instant the signal comes. The broadcast with which it
    asks the first rank for news before each micro-batch then has nothing to tell, and is left out.
    """
    with ExitStack() as undo:
        undo.callback(_replace(trainer._signal_connector, "_sigterm_notifier_fn", on_sigterm))
        undo.callback(_replace(trainer._signal_connector, "_slurm_sigusr_handler_fn", on_requeue))
        undo.callback(_replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None))
        return undo.pop_all().close


def is_spawned(trainer: Trainer) -> bool:
    """Whether this rank was started by multiprocessing, as under ddp_spawn and ddp_notebook."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def is_finding_learning_rate(trainer: Trainer) -> bool:
    """Whether this is `lr_find`'s trial, which runs the module's training hooks and then puts the weights back."""
    return any(isinstance(callback, _LRCallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def stop_after_this_batch(trainer: Trainer) -> None:
    """Have the Trainer raise SIGTERMException once all hooks of the batch have run."""
    trainer._signal_connector.received_sigterm = True


def save_and_requeue(trainer: Trainer, signal_number: int) -> None:
    """Save the checkpoint that Lightning looks for under SLURM, and put the job back in the queue."""
    connector = trainer._signal_connector
    type(connector)._slurm_sigusr_handler_fn(connector, signal_number, None)  # type: ignore[arg-type]


def forget_logged(trainer: Trainer, names: Iterable[str]) -> None:
    """Keep Lightning from logging a metric's last value again at the steps that give it none."""
    if (results := trainer._results) is not None:
        unwanted = set(names)
        for key in [key for key, metric in results.items() if metric.meta.name in unwanted]:
            del results[key]


def keep_hyperparameters_plain(module: LightningModule) -> None:
    """Take out secrets and functions, and make paths text, so that a checkpoint loads with `weights_only`.

    Checkpoints hold the current hyperparameters, and loggers get a copy of the initial ones.
    """
    copies: list[Any] = [module.hparams, module._hparams_initial]
    for saved in copies:
        saved.update({name: str(value) for name, value in saved.items() if isinstance(value, PurePath)})
        saved.update({name: None for name in ("optimizer", "lr_scheduler") if callable(saved.get(name))})
        if isinstance(metrics := saved.get("metrics"), list | tuple):
            saved["metrics"] = [metric for metric in metrics if not callable(metric)]
        if options := saved.get("model_kwargs"):
            saved["model_kwargs"] = without_token(options)
        saved.update(redacted_settings(dict(saved)))


def _replace(owner: object, method: str, replacement: Callable[..., None]) -> Undo:
    getattr(owner, method)  # fails if Lightning has renamed it
    setattr(owner, method, replacement)
    return lambda: vars(owner).pop(method, None)
