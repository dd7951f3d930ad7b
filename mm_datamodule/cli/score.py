"""`score`: each training row's loss. A Trainer's `predict` starts the ranks and loads the weights, as for any run."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from lightning.pytorch import Callback, LightningModule, Trainer

from mm_datamodule.cli.config_files import as_typed
from mm_datamodule.cli.trainer import Cli, run_cli
from mm_datamodule.datamodule import MultimodalDataModule
from mm_datamodule.inspection.display import one_line, row_location, short_path
from mm_datamodule.mixture.spec import where_option_goes
from mm_datamodule.run.settings import Split
from mm_datamodule.trainer.running_data import loaders_of
from mm_datamodule.trainer.scoring import score_rows
from mm_datamodule.types.text import counted

_ROWS_SHOWN = 5


class _TrainingData(MultimodalDataModule):
    """Opens the training data, and gives Lightning's own loop nothing to do."""

    def _splits(self, stage: str | None) -> list[Split]:
        return ["train"]

    def predict_dataloader(self) -> Iterator[Any]:
        yield from ()


class _Scoring(Callback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = loaders_of(pl_module)
        assert loaders is not None
        score_rows(pl_module, loaders.run, self._path)


class _ScoreCli(Cli):
    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config.score.data.global_batch_size = None  # nothing is trained, so any number of ranks will do

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"score": {"model", "datamodule"}}


class _ScoringTrainer(Trainer):
    def score(self, model: LightningModule, datamodule: Any, output: str, ckpt_path: str | None = None) -> None:
        """Give each training row's loss.

        Args:
            output: The file to write, with a JSON line for each row.
            ckpt_path: The checkpoint whose weights to use, or "last".
        """
        self.loggers = []  # this is no run, and gets no version_N
        self.callbacks.append(_Scoring(Path(output).expanduser()))  # type: ignore[attr-defined]
        self.predict(model, datamodule=datamodule, ckpt_path=ckpt_path, return_predictions=False)


def run(arguments: Sequence[str]) -> None:
    cli = run_cli(arguments, _ScoreCli, _TrainingData, trainer_class=_ScoringTrainer, save_config_callback=None)
    if cli.trainer.is_global_zero:
        _show_worst(Path(cli.config.score.output).expanduser(), _settings_among(arguments[1:]))


def _settings_among(arguments: Sequence[str]) -> list[str]:
    """Return the arguments that `show` needs to find the same data. The Trainer's may hold a logger's key."""
    words, kept = iter(arguments), []
    for word in words:
        option = [word] if "=" in word else [word, next(words, "")]
        if word.startswith(("-c", "--config", "--data", "--model", "--seed_everything")):
            kept += option
    return kept


def _show_worst(path: Path, settings: Sequence[str]) -> None:
    with path.open("rb") as file:
        worst = [orjson.loads(line) for line in islice(file, _ROWS_SHOWN)]
    if not worst:
        return
    print("The rows with the highest loss:")
    for line in worst:
        loss = "not finite" if line["loss"] is None else f"{line['loss']:.3f}"
        where = one_line(f"{line['dataset']}: {row_location(line['file'], line['row'])}")
        print(f"  {loss:>10} on {counted(line['labels'], 'label'):<12} {line['id']}  {where}")
    row = ["--dataset", worst[0]["dataset"], "--file", short_path(worst[0]["file"]), "--row", str(worst[0]["row"])]
    print(f"To see the first: mm-datamodule show {one_line(as_typed([*settings, *row]))}")
    print("To leave rows out, copy their lines to a file, and name it as their dataset's `exclude`.")
    print(where_option_goes("exclude"))
