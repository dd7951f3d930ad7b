"""The order in which release 0.1.0 streamed numbered rows. It is frozen, and serves only the runs that began with it.

The first planner draws the rows, as if all samples had one length. Each worker lists the whole epoch to do so.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from mm_datamodule.index.selection import SelectedShare, Selection
from mm_datamodule.migrations.first_planner import FirstPlanner, Group, SampleSizes
from mm_datamodule.planning import PlanSettings
from mm_datamodule.storage.digests import digest


class FirstDraws:
    def __init__(self, shares: Sequence[SelectedShare], settings: PlanSettings) -> None:
        self._shares = shares
        self._settings = replace(settings, batching="pad", micro_batch_size=1, separator=0, pad_to_multiple_of=1)

    def rows(self, epoch: int, shard: int, shards: int, places: Iterator[int]) -> Iterator[tuple[int, int]]:
        datasets, rows = self._draw(epoch if self._settings.shuffle else 0, slice(shard, None, shards))
        for place in takewhile(lambda place: place < len(rows), places):
            yield int(datasets[place]), int(rows[place])

    def _draw(self, epoch: int, mine: slice) -> tuple[np.ndarray, np.ndarray]:
        groups, numbers, rows, count = [], [], [], 0
        for share in self._shares:
            start = count
            for part in share.parts:
                rows.append(np.tile(part.numbered.array(), part.repeats))
                numbers.append(np.full(len(rows[-1]), part.dataset, np.int32))
                count += len(rows[-1])
            if count > start or share.weight is not None:
                groups.append(Group(name=share.name, start=start, stop=count, weight=share.weight))
        if not count:
            return numbers[0], rows[0]
        ones = np.ones(count, np.int32)
        sizes = SampleSizes(lengths=ones, label_tokens=ones, media_tokens=np.zeros_like(ones))
        drawn = FirstPlanner(sizes, groups, self._settings).epoch(epoch).sample_ids[mine]
        return np.concatenate(numbers)[drawn], np.concatenate(rows)[drawn]


def first_mixture_digest(selection: Selection) -> str:
    taken = [
        (share.weight, part.dataset, part.repeats, part.rows is None or int(part.rows.array().sum()))
        for share in selection.shares
        for part in share.parts
    ]
    return digest(repr(taken))
