"""`fit`, `validate`, `test` and `predict`: LightningCLI over FineTuner or a subclass, and the DataModule."""

import logging
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback

from mm_datamodule.cli.config_files import names_model_class
from mm_datamodule.cli.last_checkpoint import last_checkpoint
from mm_datamodule.cli.prediction_file import PredictionFile
from mm_datamodule.cli.section_parser import SectionParser
from mm_datamodule.datamodule import MultimodalDataModule
from mm_datamodule.encoding.pretrained import without_token
from mm_datamodule.errors import ConfigError, UserError
from mm_datamodule.storage.files import is_url
from mm_datamodule.trainer.checkpoints import RegularCheckpoint
from mm_datamodule.trainer.efficiency import PackingEfficiencyCallback
from mm_datamodule.trainer.finetuner import FineTuner
from mm_datamodule.trainer.preference_tuner import PreferenceTuner  # noqa: F401  (so that its bare name is known)
from mm_datamodule.trainer.progress import StepBar, StepLog
from mm_datamodule.types.text import redacted_settings

# Warnings that would come with every run, and ask nothing of the user.
_NOISE = (
    "LightningCLI's args parameter",
    "No seed found",
    "You defined a `validation_step` but have no `val_dataloader`",
    "Starting from v1.9.0, `tensorboardX` has been removed",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    "The dirpath has changed",  # each resume has a new version_N, and FineTuner keeps the best checkpoints across it
)
_CHATTER = ("💡 Tip", "Loading `train_dataloader` to estimate")  # the same among Lightning's log lines
# In place of a hundred lines that list every option above each error.
_USAGE = "[--config FILE] [--model.NAME VALUE] [--data.NAME VALUE] [--trainer.NAME VALUE] [--ckpt_path FILE]"


class _ConfigFile(SaveConfigCallback):
    """Saves the run's settings beside its logs, without any secret."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.config = _without_secrets(self.config)
        super().setup(trainer, pl_module, stage)


def _without_secrets(config: Any) -> Any:
    config = config.clone()
    for key in ("model.model_kwargs", "model.init_args.model_kwargs", "data.processor_kwargs"):
        if config.get(key):
            config[key] = without_token(config[key])
    for key, value in list(config.items()):
        name = key.rpartition(".")[2]
        config[key] = redacted_settings({name: value})[name]
    return config


def _check_checkpoint(written: str) -> None:
    path = Path(written).expanduser()
    if not path.exists():
        if written.endswith(".ckpt") and not is_url(written):  # it may also be a word, such as "last"
            raise ConfigError(f"ckpt_path {written} does not exist.")
    elif not zipfile.is_zipfile(path / "meta.pt" if path.is_dir() else path):  # a sharded one is a folder
        raise ConfigError(
            f"ckpt_path {written} is not a whole Lightning checkpoint. Give saved weights as model.model_name_or_path."
        )


class Cli(LightningCLI):
    def _parse_ckpt_path(self) -> None:
        """Do nothing. LightningCLI would replace the model's settings, even those typed, with the checkpoint's."""

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        _check_checkpoint(str(config.ckpt_path))
        if config.data.model_name_or_path is None:
            config.data.model_name_or_path = config.model.get("init_args", config.model).get("model_name_or_path")
        flags = config.trainer
        has_end = flags.max_epochs is not None or flags.max_steps != -1 or flags.max_time or flags.min_steps
        if self.subcommand == "fit" and not has_end:  # Lightning would train for 1,000 epochs
            flags.max_epochs = flags.min_epochs or 1

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps what a class_path's constructor raises
            if isinstance(error.__cause__, UserError):
                raise error.__cause__ from None
            raise

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init[str(self.subcommand)].trainer.callbacks
        has_own_bar = any(isinstance(one, ProgressBar) for one in (given if isinstance(given, list) else [given]))
        try:
            trainer = super().instantiate_trainer(**kwargs)
        except (ValueError, MisconfigurationException) as error:  # how Lightning refuses a flag
            raise ConfigError(f"trainer: {error}") from error
        if trainer.progress_bar_callback and not has_own_bar:
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            place = callbacks.index(trainer.progress_bar_callback)
            callbacks[place : place + 1] = [StepBar()] if sys.stdout.isatty() else []
        return trainer

    def before_fit(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, PackingEfficiencyCallback) for callback in callbacks):
            callbacks.insert(0, PackingEfficiencyCallback())
        callbacks.append(StepLog())
        if self.trainer.checkpoint_callbacks:
            callbacks.append(RegularCheckpoint())

    def after_instantiate_classes(self) -> None:
        command = str(self.subcommand)
        if str(self.config_init[command].ckpt_path) == "last":
            config = self.config.clone()
            config[command] = _without_secrets(config[command])
            as_saved = yaml.safe_load(self.parser.dump(config, skip_none=False))[command]
            self.config_init[command].ckpt_path = last_checkpoint(self.trainer, as_saved, resumes=command == "fit")

    def before_predict(self) -> None:
        self.trainer.callbacks.append(PredictionFile())  # type: ignore[attr-defined]


def run(arguments: Sequence[str]) -> None:
    # A resumed run may log to the same folder, and so overwrites the saved config.
    run_cli(
        arguments, Cli, MultimodalDataModule, save_config_callback=_ConfigFile, save_config_kwargs={"overwrite": True}
    )


@contextmanager
def _without_noise() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_CHATTER)

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.removeFilter(is_news)


def run_cli(arguments: Sequence[str], kind: type[Cli], data: type[MultimodalDataModule], **options: Any) -> Cli:
    command = arguments[0]
    required = "--output FILE " if command == "score" else ""
    usage = f"mm-datamodule {command} {required}{_USAGE}"
    with _without_noise():
        return kind(
            FineTuner,
            data,
            args=list(arguments),
            subclass_mode_model=names_model_class(arguments),
            auto_configure_optimizers=False,
            trainer_defaults={"log_every_n_steps": 10},
            parser_class=SectionParser,
            parser_kwargs={"prog": "mm-datamodule", command: {"usage": usage}},
            **options,
        )
