"""What training, validation, test and prediction data have in common once they are open."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mm_datamodule.index.cache import report_path
from mm_datamodule.index.workers import usable_cores
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.settings import Split
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MediaKind

_MOST_DEFAULT_WORKERS = 8


class OpenSplit(ABC):
    """One split of one run. Training and `inspect` both ask this object, so they cannot disagree."""

    planner: int  # the version of its order

    def __init__(self, configured: ConfiguredData, name: Split, launch: Launch) -> None:
        self.configured, self.name, self.launch = configured, name, launch
        self.settings, self.ranks = configured.settings, launch.ranks
        self.selection = configured.selection(name)
        self.datasets = self.selection.datasets
        self.seed = self.settings.seed if name == "train" else 0
        default_workers = min(max(usable_cores() // self.ranks.sharing_cores, 1), _MOST_DEFAULT_WORKERS)
        self.workers = default_workers if self.settings.num_workers is None else self.settings.num_workers

    @abstractmethod
    def checks(self, report: Path | None) -> Iterator[Callable[[], object]]:
        """Yield calls that raise if the split cannot be used. Training stops at the first, and `inspect` lists all."""

    def check(self) -> Self:
        for check in self.checks(self.report):
            check()
        return self

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """The steps of the first epoch, if they are known ahead."""

    @property
    @abstractmethod
    def media_kinds(self) -> tuple[MediaKind, ...]:
        """The kinds of media that its samples may hold."""

    @property
    @abstractmethod
    def digests(self) -> dict[str, str]:
        """A digest of each dataset's rows, by the dataset's name."""

    @property
    @abstractmethod
    def mixture_digest(self) -> str:
        """A digest of how often, in what order and with what weight the datasets' rows are taken."""

    @abstractmethod
    def row_counts(self, dataset: str) -> tuple[int | None, int]:
        """Return how many rows a dataset has, if that is known, and how many of them are already known to be bad."""

    @abstractmethod
    def summary(self) -> str:
        """Return the line that is printed as training starts."""

    @abstractmethod
    def saved(self, epoch: int, step: int) -> dict[str, Any]:
        """Return its own entries in the state of a run that has completed `step` steps of `epoch`."""

    @abstractmethod
    def go_on_from(self, state: Mapping[str, Any]) -> None:
        """Take over a saved run's order. The digests depend on it, so this comes before they are compared."""

    @abstractmethod
    def start_afresh(self) -> None:
        """Undo `go_on_from`."""

    def plan_digest(self, epoch: int, step: int) -> str:
        """Return a digest of the plan at a step, if there is a plan."""
        return ""

    @property
    def has_weights(self) -> bool:
        """Whether the loss is known to be other than the plain token mean. A stream's rows may yet bring weights."""
        return self.settings.loss_mean != "token" or any(one.source.spec.loss_weight != 1 for one in self.datasets)

    @cached_property
    def accumulation(self) -> int:
        """The micro-batches that each rank runs in a step."""
        if self.name != "train":
            return 1
        return self.settings.accumulation(self.ranks.count, self.launch.accumulate_grad_batches)

    @property
    def micro_batches_per_step(self) -> int:
        return self.accumulation * self.ranks.count

    @property
    def grouped(self) -> bool:
        """Whether the loader yields each step's micro-batches together, as one list."""
        return self.name == "train" and self.settings.group_micro_batches

    @property
    def batches_per_step(self) -> int:
        """How many batches the loader yields in a step."""
        return 1 if self.grouped else self.accumulation

    @property
    def step_limit(self) -> int | None:
        """The steps that `limit_train_batches` leaves of an epoch, or None if it leaves all."""
        return self.launch.step_limit(self.batches_per_step, self.steps) if self.name == "train" else None

    @property
    def load_failures(self) -> Path:
        """The file that lists the rows that failed as they were loaded, in any run on these datasets."""
        identity = [*((dataset.name, dataset.source.key) for dataset in self.datasets), self.settings.max_length]
        return self._listing(repr(identity))

    @property
    def report(self) -> Path:
        """The file that lists all the split's bad rows."""
        return self.load_failures

    def _listing(self, *identity: str) -> Path:
        return report_path(self.settings.cache_dir, f"{self.name}-{digest(*identity, length=12)}.jsonl")
