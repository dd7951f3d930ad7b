"""The loader for loops other than Lightning's Trainer: plain PyTorch, Fabric, accelerate and transformers' Trainer.

These libraries take only a DataLoader, and shard one themselves unless it shows that it is sharded already. To resume,
accelerate builds a new DataLoader from the dataset and the batch sampler, and drops the sampler's first keys. So the
sampler here yields batch numbers, and the pass starts at the first number that is asked for, with no replay.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from mm_datamodule.errors import ConfigError
from mm_datamodule.loading.loader import Batch, Loader
from mm_datamodule.loading.transformers_trainer import calling_trainer, check_loss, follow_resume, recording_progress
from mm_datamodule.run.ranks import Ranks


@dataclass
class _Pass:
    loader: Loader
    batches: Iterator[Batch] | None = None

    def batch(self, number: int) -> Batch:
        """Return the next batch. Its StopIteration ends the DataLoader's pass."""
        if self.batches is None:
            self.batches = _start(self.loader, number)
        return next(self.batches)


@dataclass
class _Keys:
    loader: Any

    def __iter__(self) -> Iterator[list[tuple[_Pass, int]]]:
        current = _Pass(self.loader)
        return ([(current, number)] for number in count())

    def __len__(self) -> int:
        return len(self.loader)


@dataclass
class _Batches(Dataset[Batch]):
    loader: Any

    def __getitem__(self, key: tuple[_Pass, int]) -> Batch:
        return key[0].batch(key[1])

    def __len__(self) -> int:
        return len(self.loader)


class PlainLoader(DataLoader[Batch]):
    """Presents a `Loader` as a DataLoader. Lightning may build it anew from its dataset, with options it ignores."""

    _is_accelerate_prepared = True

    def __init__(self, dataset: _Batches, **_options: Any) -> None:
        loader = self._loader = dataset.loader
        super().__init__(dataset, batch_sampler=_Keys(loader), collate_fn=itemgetter(0), generator=torch.Generator())
        vars(self)["sampler"] = DistributedSampler(range(0), num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]
        # Fabric's wrapper takes over a loader's attributes, but not the methods of its class.
        vars(self)["steps"], self.accumulation, self.set_epoch = loader.steps, loader.accumulation, loader.set_epoch
        self.state_dict, self.load_state_dict, self.close = loader.state_dict, loader.load_state_dict, loader.close

    @property
    def steps(self) -> int | None:
        steps: int | None = self._loader.steps
        return steps

    @property
    def consumed_samples(self) -> int:
        return int(self._loader.consumed_samples)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        yield from _start(self._loader, 0)


class _NoLengthError(AttributeError, TypeError):
    """Libraries test for a length with `hasattr`, or by catching the TypeError of `len`."""


class _PlainStream(PlainLoader):
    @property
    def __len__(self) -> Any:
        raise _NoLengthError("A stream's length is not known ahead.")


def as_data_loader(loader: Loader) -> PlainLoader:
    return (_PlainStream if loader.steps is None else PlainLoader)(_Batches(loader))


def _start(loader: Loader, skipped: int) -> Iterator[Batch]:
    split = loader.split
    if split.name == "train":
        if not split.ranks.is_given and split.ranks.count < Ranks.of_process_group().count:
            raise ConfigError(
                "This data was opened before the process group began, so every rank would train on all of it. Make "
                "the DataModule after fabric.launch() or TrainingArguments(), or set data_parallel."
            )
        if (trainer := calling_trainer()) is not None:
            check_loss(trainer, split)
            follow_resume(trainer, loader, skipped)
            if loader.steps is None:
                return recording_progress(trainer, loader, loader.batches(skipped))
    return loader.batches(skipped)
