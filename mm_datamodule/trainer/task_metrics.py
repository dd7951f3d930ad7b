"""Metrics of generated answers, on the rows that a validation or a test has covered."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.run.prompts import Prompts, Row, open_as_prompts, prompts_of
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.settings import Split
from mm_datamodule.trainer.answer_scores import SCORES, Score, best_score
from mm_datamodule.trainer.extra_pass import batches_of, evaluate, share_results
from mm_datamodule.trainer.generation import Answer
from mm_datamodule.trainer.running_data import loaders_of, open_splits
from mm_datamodule.types.text import counted

log = logging.getLogger(__name__)
T = TypeVar("T")
Generate = Callable[[Any], list[list[Answer]]]


class _Answered(NamedTuple):
    dataset: str
    prediction: str
    accepted: tuple[str, ...]


class TaskMetrics:
    def __init__(self, given: Sequence[str | Metric | type[Metric]]) -> None:
        self._metrics: dict[str, Metric | None] = {}  # by name, with None for our own
        for one in [given] if isinstance(given, str) else given:
            name, metric = _named(one)
            if name in self._metrics:
                raise ConfigError(f"`metrics` has {name} twice. Make one of them a subclass with another name.")
            self._metrics[name] = metric
        self._datasets: dict[Split, list[OpenDataset]] = {}
        self._prompts: dict[Split, tuple[set[Row], Prompts]] = {}  # those of the last pass, which the next one repeats

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": {}, "_prompts": {}}  # a spawned rank opens its own

    def set_up(self, module: LightningModule) -> None:
        splits = open_splits(module)
        self._datasets = {name: open_as_prompts(split) for name, split in splits.items() if name in ("val", "test")}
        self._prompts = {}

    def compute(
        self, module: LightningModule, split: Split, infos: Iterable[BatchInfo], generate: Generate
    ) -> dict[str, float]:
        """Return the figures of the rows in `infos` and in those of the other ranks, which must call this too."""
        if (loaders := loaders_of(module)) is None or split not in self._datasets:
            raise ConfigError(f"`metrics` needs {split} data from a MultimodalDataModule, and FineTuner's own setup.")
        trainer, run = module.trainer, loaders.run
        rows = set().union(*gather({(sample.dataset, sample.index) for info in infos for sample in info.samples}))
        if split not in self._prompts or self._prompts[split][0] != rows:
            place = trainer.global_rank, trainer.world_size
            self._prompts[split] = rows, prompts_of(run.splits[split], self._datasets[split], rows, *place)
        prompts, references = self._prompts[split][1]
        if prompts is None:
            if trainer.sanity_checking:  # its few rows may all be plain text
                return {}
            raise ConfigError(f"`metrics` needs rows that end with an answer in text, and the {split} data has none.")

        def generated() -> Generator[dict[Row, Answer], None, None]:
            with batches_of(trainer, run, prompts, "Generating answers") as batches:
                for batch, info in batches:
                    found = zip(info.samples, evaluate(module, generate, batch), strict=False)  # fillers come last
                    yield {(sample.dataset, sample.index): own[0] for sample, own in found}

        shared: list[dict[Row, Answer]] = []
        share_results(trainer, generated(), shared.extend)
        answers = {row: answer for batch in shared for row, answer in batch.items()}
        if trainer.is_global_zero and not trainer.sanity_checking:
            _warn_of_losses(split, answers, len(references))
        answered = [
            _Answered(row[0], _final(answers[row].text) if row in answers else "", tuple(map(_final, accepted)))
            for row, accepted in references.items()
        ]
        return {f"{split}_{name}": value for name, value in self._figures(trainer, answered).items()}

    def _figures(self, trainer: Trainer, rows: Sequence[_Answered]) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, metric in self._metrics.items():
            if metric is None:
                scores = _by_suffix(_scored(trainer, name, rows))
                results = {suffix: _mean(own) for suffix, own in scores.items()}
            else:
                answered = _by_suffix((row.dataset, row) for row in rows)
                results = {suffix: _computed(metric, own) for suffix, own in answered.items()}
            for suffix, parts in results.items():
                figures |= {f"{name}{part}{suffix}": value for part, value in parts.items()}
        return figures


def _scored(trainer: Trainer, name: str, rows: Sequence[_Answered]) -> list[tuple[str, Score]]:
    """Return each row's dataset and score. Edit distances are slow, so the ranks share the work."""
    own = rows[trainer.global_rank :: trainer.world_size]
    found = gather([(row.dataset, best_score(name, row.prediction, row.accepted)) for row in own])
    return [one for theirs in found for one in theirs]


def _by_suffix(values: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Sort the datasets' values by the suffix of a metric's name: "" has all of them, and "/<dataset>" its own."""
    lists: dict[str, list[T]] = {"": []}
    for dataset, value in values:
        lists[""].append(value)
        lists.setdefault(f"/{dataset}", []).append(value)
    return lists


def _named(given: str | Metric | type[Metric]) -> tuple[str, Metric | None]:
    if isinstance(given, str) and given in SCORES:
        return given, None
    metric = given() if isinstance(given, type) and issubclass(given, Metric) else given
    if not isinstance(metric, Metric):
        raise ConfigError(f"`metrics` has {given!r:.80}. Give one of {', '.join(SCORES)}, or a torchmetrics class.")
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(metric).__name__).lower(), metric


def _final(text: str) -> str:
    """Reasoning is not scored."""
    return text.rpartition("</think>")[2].strip()


def _mean(scores: Sequence[Score]) -> dict[str, float]:
    total = sum(score.weight for score in scores)
    return {"": sum(score.value * score.weight for score in scores) / total} if total else {}


def _computed(given: Metric, rows: Sequence[_Answered]) -> dict[str, float]:
    """Return a class's results, by what each adds to its name. Every rank has all the rows, so none syncs."""
    metric = copy.deepcopy(given)
    metric.distributed_available_fn = lambda: False
    _, target, *_ = inspect.signature(metric.update).parameters.values()
    takes_several = re.search(r"(sequence|list)\[[\w.]*(sequence|list)\[str", str(target.annotation).lower())
    targets = [list(row.accepted) if takes_several else _closest(row.prediction, row.accepted) for row in rows]
    metric.update([row.prediction for row in rows], targets)
    result = metric.compute()
    parts = {f"_{key}": value for key, value in result.items()} if isinstance(result, Mapping) else {"": result}
    return {part: float(value.float().mean() if hasattr(value, "float") else value) for part, value in parts.items()}


def _closest(prediction: str, accepted: Sequence[str]) -> str:
    if len(accepted) == 1:
        return accepted[0]
    return max(accepted, key=lambda answer: SequenceMatcher(None, prediction, answer).ratio())


def _warn_of_losses(split: Split, answers: Mapping[Row, Answer], rows: int) -> None:
    if cut_off := sum(answer.is_cut_off for answer in answers.values()):
        log.warning(
            "generate_kwargs' max_new_tokens cut off %d of the %s answers to the %s data.", cut_off, rows, split
        )
    if failed := rows - len(answers):
        log.warning(
            "The %s metrics count an empty answer for %s, whose prompt is past max_length or failed to load.",
            split,
            counted(failed, "row"),
        )
