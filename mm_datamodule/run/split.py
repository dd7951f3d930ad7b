"""What training, validation, test and prediction data have in common once they are open."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mm_datamodule.encoding.media.cached_features import FeatureLookup
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.build import build_index
from mm_datamodule.index.cache import report_path
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.hold_out import hold_out
from mm_datamodule.index.piece_reader import PieceReader
from mm_datamodule.index.selection import Part, Selection
from mm_datamodule.index.workers import usable_cores
from mm_datamodule.planning.steps import SampleKey
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.edits import follow_edits
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.left_out import LeftOut, compared_with
from mm_datamodule.run.progress import Progress
from mm_datamodule.run.settings import Split
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.text import unsigned
from mm_datamodule.types.token_table import TokenTable

_MOST_DEFAULT_WORKERS = 8


def saved_progress(state: Mapping[str, Any], counts: str = "now") -> Progress | None:
    """Return a state's progress "now", or what its plan "began" from. A stream has one only to hold rows out."""
    return Progress.read(state["rows"], state[counts]) if "rows" in state else None


def _subset(part: Part) -> tuple[int, ...]:
    return () if part.rows is None else (part.rows.head, part.rows.count)


class OpenSplit(ABC):
    """One split of one run. Training and `inspect` both ask this object, so they cannot disagree."""

    needs_index = False  # other than to hold rows out
    is_replanned = False  # whether it goes on from a checkpoint with another plan than the checkpoint's
    features: FeatureLookup | None = None  # for the workers that are started next
    token_table: TokenTable | None = None  # likewise, once the model is known

    def __init__(
        self,
        configured: ConfiguredData,
        name: Split,
        launch: Launch,
        earlier: Progress | None = None,
        *,
        written: Selection | None = None,
        indexed: Sequence[IndexedDataset] | None = None,
    ) -> None:
        """`earlier` is the training's progress so far. `written` and `indexed` spare opening the datasets again."""
        self.configured, self.name, self.launch = configured, name, launch
        self.settings = configured.settings
        self.ranks = launch.ranks.without_peers() if name == "predict" else launch.ranks  # `generate` is not split
        self._written, self._indexed = written or configured.selection(name), indexed
        self._earlier, self.datasets = earlier or Progress(), self._written.datasets
        self.holds_rows_out = self.settings.val_fraction > 0 and name in ("train", "val")
        self.seed = self.settings.seed if name == "train" else 0
        default_workers = min(max(usable_cores() // self.ranks.sharing_cores, 1), _MOST_DEFAULT_WORKERS)
        self.workers = default_workers if self.settings.num_workers is None else self.settings.num_workers

    def reopened(self, progress: Progress) -> Self:
        """Return the same data, as it goes on from this progress."""
        return type(self)(
            self.configured, self.name, self.launch, progress, written=self._written, indexed=self._indexed
        )

    def prepare(self) -> None:
        """Do ahead, into the cache, what would take long at setup. The ranks then find it there."""
        datasets = list(self.datasets if self.needs_index or self.holds_rows_out else ())
        for evaluation in compared_with(self.settings, self.name):
            datasets += self.configured.selection(evaluation).datasets
        for dataset in datasets:
            build_index(dataset, self.settings.cache_dir)

    @property
    def indexed(self) -> Sequence[IndexedDataset]:
        """A stream needs an index only to hold rows out."""
        if self._indexed is None:
            if self.launch.trainers_epoch is None:  # a Trainer has already done this, in prepare_data
                for dataset in self.datasets:
                    build_index(dataset, self.settings.cache_dir)
            self._indexed = [IndexedDataset(dataset, self.settings.cache_dir) for dataset in self.datasets]
        return self._indexed

    @cached_property
    def progress(self) -> Progress:
        """The training's progress as this split begins, for the rows as they are now, with each on its side."""
        progress, fraction = follow_edits(self._earlier, self.indexed), self.settings.val_fraction * self.holds_rows_out
        own, others = progress.datasets[: len(self.datasets)], progress.datasets[len(self.datasets) :]
        held_out = [Mask.empty(dataset.size) for dataset in self.indexed]
        if fraction:
            settled = [dataset.sides(same_fraction=fraction == progress.val_fraction) for dataset in own]
            held_out = hold_out(self.indexed, fraction, settled, self.settings.cache_dir)
        own = tuple(replace(one, held_out=rows, is_new=None) for one, rows in zip(own, held_out, strict=True))
        return replace(progress, val_fraction=fraction, datasets=own + others)

    @cached_property
    def selection(self) -> Selection:
        if not self.holds_rows_out:
            return self._written
        held_out = [dataset.held_out for dataset in self.progress.datasets]
        return self._written.within(
            held_out if self.name == "val" else [~rows for rows in held_out[: len(self.datasets)]]
        )

    @cached_property
    def left_out(self) -> LeftOut:
        return LeftOut.of(self.configured, self.name, self.datasets)

    @abstractmethod
    def checks(self, report: Path | None) -> Iterator[Callable[[], object]]:
        """Yield calls that raise if the split cannot be used. Training stops at the first, and `inspect` lists all."""

    def check(self) -> Self:
        self.check_context_parallel()
        for check in self.checks(self.report):
            check()
        return self

    def check_context_parallel(self) -> None:
        if self.settings.context_parallel == 1 or self.name == "predict":
            return
        from mm_datamodule.model.context_parallel import check_splittable  # imports modelling code, which takes seconds

        if self.configured.batching != self.settings.batching:  # its groups of answers would be padded
            raise ConfigError(
                "context_parallel needs packs, and this model cannot take its groups of answers as trees."
            )
        check_splittable(self.configured.encoder, self.settings.max_length)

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
    def digests(self) -> dict[str, dict[str, str]]:
        """For each dataset, by name: digests of its rows and the like, under the words that a message has for them."""

    @property
    def mixture_digest(self) -> str:
        """A digest of how often, in what order and with what weight the datasets' rows are taken."""
        taken = [
            (step, share.weight, [(part.dataset, part.repeats, *_subset(part)) for part in share.parts])
            for step, shares in self._written.mixtures
            for share in shares
        ]
        return digest(repr(taken))

    @property
    def rows_digest(self) -> str:
        """A digest of which of the mixture's rows are used."""
        return digest(*self.left_out.texts)

    @abstractmethod
    def row_counts(self, dataset: str) -> tuple[int | None, int]:
        """Return how many rows a dataset has, if that is known, and how many of them are already known to be bad."""

    @abstractmethod
    def summary(self) -> str:
        """Return the line that is printed as training starts."""

    @abstractmethod
    def saved(self, epoch: int, step: int, total_steps: int) -> dict[str, Any]:
        """Return its own entries in the state of a run that has completed `step` steps of `epoch`."""

    @abstractmethod
    def resumed(self, state: Mapping[str, Any]) -> Self:
        """Return the split with which a saved run goes on, if its data is the same."""

    @abstractmethod
    def continued(self, state: Mapping[str, Any]) -> Self:
        """Return the split with which a saved run goes on, if its data has changed."""

    def say_notices(self, quietly: Callable[[str], None]) -> None:  # noqa: B027
        """Report the notices that are known ahead. A stream reports them as it meets them."""

    def rows_without_sample(self) -> list[BadRow]:
        """Return the rows that are known ahead to be in no batch."""
        return []

    def shortest(self, kind: MediaKind | None) -> SampleKey | None:
        """Return the shortest sample that has media of this kind, or the shortest of all, if that is known."""
        return None

    def longest(self) -> SampleKey | None:
        return None

    def piece_reader(self) -> PieceReader:
        return PieceReader(self.datasets)

    def outlook(self) -> list[str]:
        """Return some sentences on what a replanned run goes on with."""
        return []

    def set_up_like(self, state: Mapping[str, Any]) -> Self:
        """Return the split with any of a saved run's settings that the user has left to us."""
        return self

    def mended_since(self, state: Mapping[str, Any]) -> set[str]:
        """Return the datasets that differ from a saved run's only in that some media have become readable."""
        return set()

    def step_limit_like(self, state: Mapping[str, Any]) -> int | None:
        """Return the `step_limit` that a saved run would have under this launch."""
        return self.step_limit

    def steps_in(self, epoch: int) -> int | None:
        """Return how many steps an epoch has, if that is known ahead."""
        return None

    def trained_in(self, epoch: int) -> int | None:
        """Return those of them that `limit_train_batches` leaves."""
        return self.step_limit

    def steps_between(self, first: int, stop: int) -> int | None:
        """Return those of a range of epochs."""
        return None if self.step_limit is None else (stop - first) * self.step_limit

    @property
    def has_one_length(self) -> bool:
        """Whether all epochs of the run, those before a resume too, are known to have the same number of steps."""
        return False

    def order_digest(self, epoch: int, step: int) -> str:
        """Return a digest of a step's samples, if they are known ahead."""
        return ""

    @property
    def ordering(self) -> dict[str, Any]:
        """The settings that decide which samples make up each step, under the names that a user knows."""
        return self.settings.ordering

    @property
    def budget(self) -> int:
        """A micro-batch's token slots."""
        return self.settings.budget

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
        return report_path(self.settings.cache_dir, f"{self.name}-{digest(*map(unsigned, identity), length=12)}.jsonl")
