"""Where a stream's workers stood after some step, so that a resume need not read the rows before it.

A worker's packs follow from the samples in its buffer and the rows that it has yet to read. So its progress is where it
reads next, and which earlier samples still wait. Both are given as places in the worker's own shard of the epoch.
"""

from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Self, TypedDict

import numpy as np

from mm_datamodule.storage.array_text import array_as_text, array_from_text


class StreamProgress(TypedDict):
    epoch: int
    step: int  # the completed steps of that epoch
    ranks: list[str]  # each one's `RankProgress`, as text


class EpochStart(TypedDict):
    """What an epoch's packs are made from. It stays the same until the epoch ends, through any resumes."""

    epoch: int
    step: int
    left_out: list[str]  # a `LeftOut`, as text
    rows: list[list[str]] | None  # for each dataset, how often each row comes. None leaves that to the mixture.


@dataclass(frozen=True)
class WorkerProgress:
    next_place: int = 0
    waiting: tuple[tuple[int, int], ...] = ()  # oldest first: a row's place, and which of its samples waits


@dataclass
class RankProgress:
    workers: list[WorkerProgress]
    next_worker: int = 0  # whose pack comes next

    def to_text(self) -> str:
        numbers = [self.next_worker]
        for worker in self.workers:
            places = [0, *(place for place, _ in worker.waiting), worker.next_place]
            gaps = [after - before for before, after in pairwise(places)]
            numbers += [len(worker.waiting), *gaps, *(part for _, part in worker.waiting)]
        # Nearly all are small. With all the lowest bytes first, the other bytes make long runs of zeros.
        return array_as_text(np.array(numbers, "<u8").view(np.uint8).reshape(-1, 8).T.ravel())

    @classmethod
    def from_text(cls, text: str) -> Self:
        numbers = iter(array_from_text(text).reshape(8, -1).T.flatten().view("<u8").tolist())
        next_worker, workers = next(numbers), []
        for waiting in numbers:
            *places, next_place = accumulate(islice(numbers, waiting + 1))
            workers.append(WorkerProgress(next_place, tuple(zip(places, islice(numbers, waiting), strict=True))))
        return cls(workers, next_worker)
