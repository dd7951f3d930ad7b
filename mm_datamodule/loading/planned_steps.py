"""Steps that follow the plan. The training process sends out each micro-batch's keys, and a worker loads them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat, tee
from typing import Any, NamedTuple

import torch.utils.data

from mm_datamodule.batching.divisors import with_divisors
from mm_datamodule.errors import UserError
from mm_datamodule.loading.assembler import Assembler
from mm_datamodule.loading.micro_batch import MicroBatch
from mm_datamodule.loading.samples import WantedSample
from mm_datamodule.loading.workers import in_workers, raise_sent_errors, warn_if_shared_memory_is_small
from mm_datamodule.planning.arrays import Ints
from mm_datamodule.planning.steps import SampleKey, keys_of
from mm_datamodule.run.planned_split import PlannedSplit


class _Request(NamedTuple):
    """What a worker is asked to load: one micro-batch."""

    keys: Sequence[SampleKey]
    epoch: int | None = None  # seeds `augment`
    upcoming: Sequence[SampleKey] = ()  # the keys of the same worker's next request


@dataclass
class _Reader(torch.utils.data.Dataset[MicroBatch | UserError]):
    """Runs in a worker. A request says everything, so a worker holds no plan and no position."""

    assembler: Assembler

    def __getitem__(self, request: _Request) -> MicroBatch | UserError:
        try:
            wanted = [WantedSample(key) for key in request.keys]
            return self.assembler.assemble(wanted, epoch=request.epoch, upcoming=request.upcoming)
        except UserError as error:
            return error


class _RequestSampler:
    """A sampler whose content is set anew for each pass. It is read in the training process."""

    current: Iterable[_Request] = ()

    def __init__(self, look_ahead: int) -> None:
        """With n workers, a `look_ahead` of n tells each worker its next request. With 0, none is told."""
        self._look_ahead = look_ahead

    def __iter__(self) -> Iterator[_Request]:
        if not self._look_ahead:
            return iter(self.current)
        requests, later = tee(self.current)
        upcoming = chain((request.keys for request in islice(later, self._look_ahead, None)), repeat(()))
        return (request._replace(upcoming=keys) for request, keys in zip(requests, upcoming, strict=False))


class PlannedSteps:
    """Loads this rank's part of the plan, with workers that are kept from one epoch to the next."""

    def __init__(self, split: PlannedSplit) -> None:
        self._split = split
        self._reader = _Reader(Assembler(split))
        self._idle_workers: tuple[_RequestSampler, Iterable[Any]] | None = None
        warn_if_shared_memory_is_small(split.workers * split.ranks.on_this_node, self._micro_batch_bytes)

    def micro_batches(self, epoch: int, first_step: int) -> Iterator[MicroBatch]:
        split = self._split
        # A pass takes the workers for itself, or two passes at once would take each other's batches.
        sampler, results = workers = self._idle_workers or self._start_workers()
        self._idle_workers = None
        to_send, to_receive = tee(self._own_micro_batches(epoch, first_step))
        sampler.current = (_Request(own, epoch) for own, _ in to_send)
        count = (split.plans.steps_in(epoch) - first_step) * split.accumulation
        received = zip(raise_sent_errors(results), to_receive, strict=False)
        for number, (micro_batch, (_, labels)) in enumerate(received, 1):
            if "labels" in micro_batch.arguments:
                micro_batch = self._with_divisors(micro_batch, labels)
            if number == count:  # Lightning asks for nothing after the last one, so the workers are freed now
                self._idle_workers = workers
                yield micro_batch
                return
            yield micro_batch

    def _own_micro_batches(self, epoch: int, first_step: int) -> Iterator[tuple[list[SampleKey], Ints]]:
        """Yield the keys of each of this rank's micro-batches, and the label counts of its whole step's samples."""
        split, per_step = self._split, self._split.micro_batches_per_step
        for steps in split.plans.steps(epoch, first_step):
            for number in steps.deal(split.ranks.rank, split.ranks.count).tolist():
                of_step = steps.samples_of(number - number % per_step, per_step)
                yield split.index.keys_of(steps.samples_of(number)), of_step["label_tokens"]

    def close(self) -> None:
        self._idle_workers = None

    def _with_divisors(self, micro_batch: MicroBatch, labels: Ints) -> MicroBatch:
        """Add what the micro-batch's summed loss is divided by.

        DDP will divide the gradients by the ranks, and Lightning the loss by the batches of a step. So in training, the
        divisor is the label count of the whole step, divided by those two.
        """
        split = self._split
        if split.name != "train":
            micro_batch.arguments["num_items_in_batch"] = float(max(micro_batch.info.label_tokens, 1))
            return micro_batch
        later = split.ranks.count * split.batches_per_step
        micro_batch.arguments["num_items_in_batch"] = int(labels.sum()) / later
        if micro_batch.info.divisor is None:
            return micro_batch
        mean, objective = split.settings.loss_mean, micro_batch.info.objective
        return micro_batch._replace(info=with_divisors(micro_batch.info, labels.tolist(), later, mean, objective))

    def _start_workers(self) -> tuple[_RequestSampler, Iterable[Any]]:
        split = self._split
        is_remote = any(dataset.source.may_be_remote for dataset in split.datasets)
        sampler = _RequestSampler(max(split.workers, 1) if is_remote else 0)
        seed = split.seed * split.ranks.count + split.ranks.rank
        return sampler, in_workers(self._reader, split, seed, sampler=sampler, persistent_workers=split.workers > 0)

    def _micro_batch_bytes(self) -> int:
        """Estimate the largest micro-batch, as if it were full of the sample with the most media."""
        samples = self._split.index.notable
        key = keys_of(samples)[samples["media_tokens"].argmax()]
        micro_batch = self._reader[_Request([key])]
        if isinstance(micro_batch, UserError):
            return 0
        size = sum(value.nbytes for value in micro_batch.arguments.values() if isinstance(value, torch.Tensor))
        return size * self._split.budget // key.length
