"""The planner's one kind of item. A group is one or more samples that stay in one micro-batch.

A plain sample is a group, and so are a preference pair and the questions on one image. In a pack, each of a group's
samples takes its first `shared` tokens from the sample before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.planning.arrays import Ints, Ragged, ranges, running_totals, sorted_order
from mm_datamodule.planning.settings import PlanSettings

SAMPLE = np.dtype(
    [
        ("row", "<i4"),
        ("part", "<i4"),  # which of its row's samples it is
        ("number", "<i4"),  # among all its dataset's samples, by which progress counts it
        ("component", "<i4"),  # in a plan, of the mixture. In the cache, of those that were grouped together
        ("length", "<i4"),  # after any cut
        ("label_tokens", "<i4"),
        ("media_tokens", "<i4"),
        ("shared", "<i4"),
        ("shared_media", "<i4"),
        ("trunk", "<u2"),  # the prefix that its group has in common with much of the data, or 0
        ("media_kinds", "u1"),  # a bit for each kind
        ("attached", "?"),  # it is never parted from the sample before it, as a pair's rejected side
    ]
)
Samples = NDArray[np.void]
_BLOCK = 1 << 16  # groups


def _as_bytes(samples: Samples) -> NDArray[np.void]:
    """As plain bytes, records move several times as fast."""
    return samples.view(np.dtype((np.void, samples.itemsize)))


@dataclass(frozen=True, eq=False)
class Groups:
    samples: Samples
    offsets: Ints  # group g is samples[offsets[g] : offsets[g + 1]]

    @classmethod
    def of(cls, samples: Samples) -> Self:
        """Return the smallest groups: each sample, with those that are attached to it."""
        return cls(samples, np.append(np.flatnonzero(~samples["attached"]), len(samples)))

    @classmethod
    def join(cls, parts: Sequence["Groups"]) -> "Groups":
        samples = np.concatenate([_as_bytes(part.samples) for part in parts]).view(parts[0].samples.dtype)
        return Groups(samples, running_totals(np.concatenate([part.sizes for part in parts])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    def reduce(self, operation: np.ufunc, values: Ints) -> Ints:
        """Return each group's sum or maximum of `values`, which has an entry for each sample."""
        return Ragged(values, self.offsets).reduce(operation, values)

    @property
    def media_tokens(self) -> Ints:
        """Those that each group computes if it has a micro-batch to itself."""
        samples = self.samples
        own = self.reduce(np.add, samples["media_tokens"] - samples["shared_media"])
        return own + samples["shared_media"][self.offsets[:-1]]  # type: ignore[no-any-return]

    def take(self, numbers: Ints) -> "Groups":
        """Read only these groups, so that the others may stay on the disk."""
        starts = self.offsets[numbers]
        sizes = self.offsets[numbers + 1] - starts
        return Groups(_as_bytes(self.samples)[ranges(starts, sizes)].view(self.samples.dtype), running_totals(sizes))

    def blocks(self) -> Iterator["Groups"]:
        for start in range(0, len(self), _BLOCK):
            offsets = self.offsets[start : start + _BLOCK + 1]
            yield Groups(self.samples[offsets[0] : offsets[-1]], offsets - offsets[0])

    def where(self, kept: NDArray[np.bool_]) -> "Groups":
        """Keep some of the samples, and the groups that still have any. No group grows by that."""
        places = np.flatnonzero(kept)
        samples = _as_bytes(self.samples)[places].view(self.samples.dtype)
        if len(places) and len(self.samples) > len(self):
            # Two samples have in common the least that any neighbours between them have.
            group_starts = np.repeat(self.offsets[:-1], self.sizes)[places]
            runs = np.column_stack([np.maximum(group_starts, np.append(0, places[:-1] + 1)), places + 1]).ravel()
            for name in ("shared", "shared_media"):
                samples[name] = np.minimum.reduceat(np.append(self.samples[name], 0), runs)[::2]
        return Groups(samples, np.unique(running_totals(kept.view(np.int8))[self.offsets]))


@dataclass(frozen=True, kw_only=True)
class MediaLimit:
    """Keeps `max_media_tokens` by having a group take as large a share of a micro-batch's slots as of its media.

    With 8,000 slots and 4,000 media tokens, an image of 1,000 takes 2,000 slots. A packing by lengths alone then keeps
    both limits, and so does a template, whatever is drawn into it.
    """

    media_tokens: int
    slots: int

    def slots_for(self, media_tokens: Ints) -> Ints:
        """Media past the limit take all slots, and so are alone."""
        return np.minimum(-(-media_tokens.astype(np.int64) * self.slots // self.media_tokens), self.slots)


@dataclass(frozen=True, kw_only=True)
class Sorting:
    """How long a group is to the planner. It holds only the settings that decide that."""

    by_length: bool = True  # otherwise groups keep the files' order
    separator: int | None = None  # set if groups are packed. A padded group is as wide as its longest sample
    media_limit: MediaLimit | None = None

    @classmethod
    def of(cls, settings: PlanSettings) -> Self:
        separator = int(settings.separator) if settings.batching == "pack" else None
        limit = None
        if settings.max_media_tokens is not None and settings.batching != "pad":
            limit = MediaLimit(media_tokens=settings.max_media_tokens, slots=settings.longest_pack + (separator or 0))
        return cls(by_length=not settings.in_order, separator=separator, media_limit=limit)

    def lengths(self, groups: Groups) -> Ints:
        """Return each group's slots, or the room that its media take if that is more."""
        if self.media_limit is None:
            return self.slots(groups)
        return np.maximum(self.slots(groups), self.media_limit.slots_for(groups.media_tokens) - (self.separator or 0))

    def slots(self, groups: Groups) -> Ints:
        """In a pack, samples of 700 and 650 tokens with 600 in common take 750 slots."""
        samples = groups.samples
        if not self.by_length:
            return np.ones(len(groups), np.int64)
        if self.separator is None:
            return groups.reduce(np.maximum, samples["length"])
        is_separated = ~samples["attached"] | (samples["shared"] == 0)
        slots = samples["length"] - samples["shared"] + self.separator * is_separated
        return groups.reduce(np.add, slots) - self.separator


@dataclass(frozen=True, kw_only=True, eq=False)
class SortedGroups:
    """Groups from the shortest to the longest. They may be memory-mapped, since planning needs only their histogram."""

    groups: Groups
    lengths: Ints  # the distinct ones, ascending
    ends: Ints  # for each of `lengths`, how many groups are no longer
    sample_count: int  # as a mixture counts them: a pair is one

    @classmethod
    def of(cls, groups: Groups, sorting: Sorting) -> "SortedGroups":
        return CountingSort(groups.blocks, sorting).in_memory()

    def __len__(self) -> int:
        return len(self.groups)

    def lengths_at(self, places: Ints) -> Ints:
        return self.lengths[np.searchsorted(self.ends, places, "right")]

    @property
    def total_length(self) -> int:
        return int(np.diff(self.ends, prepend=0) @ self.lengths.astype(np.int64))


class CountingSort:
    """Sorts any number of groups in flat memory. It reads them twice: here to count them, and later to place them."""

    def __init__(
        self, blocks: Callable[[], Iterable[Groups]], sorting: Sorting, first: Iterable[Groups] | None = None
    ) -> None:
        """`first` stands in for the first pass over `blocks`, if the caller has more to do in that."""
        self._blocks, self._sorting, self.sample_count = blocks, sorting, 0
        counts = np.zeros((2, 0), np.int64)  # of groups and of samples, by the groups' length
        for groups in filter(len, blocks() if first is None else first):
            lengths = sorting.lengths(groups)
            width = max(counts.shape[1], int(lengths.max()) + 1)
            more = np.array([np.bincount(lengths, weights, width) for weights in (None, groups.sizes)], np.int64)
            more[:, : counts.shape[1]] += counts
            counts = more
            self.sample_count += len(groups.samples) - int(groups.samples["attached"].sum())
        self.lengths: Ints = np.flatnonzero(counts[0])
        self._group_starts, self._sample_starts = (running_totals(own[self.lengths]) for own in counts)
        self.ends: Ints = self._group_starts[1:]
        self.shape = int(self._sample_starts[-1]), int(self._group_starts[-1]) + 1  # of the samples and the offsets

    def sort_into(self, target: Groups) -> None:
        free_group, free_sample = self._group_starts[:-1].copy(), self._sample_starts[:-1].copy()
        for groups in filter(len, self._blocks()):
            bins = np.searchsorted(self.lengths, self._sorting.lengths(groups))
            ordered, counts = groups.take(sorted_order(bins)), np.bincount(bins, minlength=len(self.lengths))
            sample_counts = np.diff(ordered.offsets[running_totals(counts)])
            places = ranges(free_sample, sample_counts)
            _as_bytes(target.samples)[places] = _as_bytes(ordered.samples)
            target.offsets[ranges(free_group, counts)] = places[ordered.offsets[:-1]]
            free_group += counts
            free_sample += sample_counts
        target.offsets[-1] = len(target.samples)

    def in_memory(self) -> SortedGroups:
        groups = Groups(np.zeros(self.shape[0], SAMPLE), np.zeros(self.shape[1], np.int32))
        self.sort_into(groups)
        return SortedGroups(groups=groups, lengths=self.lengths, ends=self.ends, sample_count=self.sample_count)
