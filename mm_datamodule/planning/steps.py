"""What the planner gives: some consecutive steps, with the numbers of each of their samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mm_datamodule.errors import ConfigError
from mm_datamodule.planning.arrays import Floats, Ints, Ragged, round_up, running_totals
from mm_datamodule.planning.balance import deal_evenly
from mm_datamodule.planning.groups import SAMPLE, Samples
from mm_datamodule.planning.settings import PlanSettings
from mm_datamodule.storage.digests import digest

__all__ = ["PLANNED", "SampleKey", "Samples", "Steps", "keys_of", "micro_batch_costs", "planned"]

PLANNED = np.dtype([*SAMPLE.descr, ("dataset", "<i4")])


class SampleKey(NamedTuple):
    """Where a worker finds a sample, and what the plan counts on it being."""

    dataset: int
    row: int
    length: int
    label_tokens: int
    part: int = 0  # which of its row's samples it is
    shared: int = 0  # the tokens that it takes from the sample before it in its pack
    id: int = 0  # its row's, where that has been looked up


_KEY_FIELDS = SampleKey._fields[:-1]


def planned(samples: Samples, datasets: Ints | int) -> Samples:
    """Add to each sample the number of its dataset."""
    records = np.empty(len(samples), [("sample", np.void, SAMPLE.itemsize), ("dataset", "<i4")])
    records["sample"], records["dataset"] = samples.view(records.dtype["sample"]), datasets
    return records.view(PLANNED)


def keys_of(samples: Samples) -> list[SampleKey]:
    return list(map(SampleKey, *(samples[name].tolist() for name in _KEY_FIELDS)))


def micro_batch_costs(
    batches: Ragged, lengths: Ints, media_tokens: Ints, settings: PlanSettings, shared: Ints | int = 0
) -> Floats:
    """Return each micro-batch's modelled cost, from arrays that have an entry for each of its items."""
    lengths = lengths.astype(np.int64)
    if settings.batching == "pack":
        tokens = batches.reduce(np.add, lengths - shared)
        token_pairs = batches.reduce(np.add, np.square(lengths, out=lengths) - np.square(shared, dtype=np.int64))
    else:
        widths = round_up(batches.reduce(np.maximum, lengths), settings.pad_to_multiple_of)
        tokens = widths * batches.sizes
        token_pairs = widths * tokens
    return settings.cost.of_totals(tokens, token_pairs, batches.reduce(np.add, media_tokens))


@dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    """Step s of them is the micro-batches s × S to (s + 1) × S, with S `micro_batches_per_step`."""

    samples: Samples  # of PLANNED: those of all micro-batches, end to end
    offsets: Ints  # micro-batch m is samples[offsets[m] : offsets[m + 1]], and empty only if samples are too few
    costs: Floats  # modelled, of each micro-batch; with the padding where samples are padded to one width
    micro_batches_per_step: int  # over all ranks
    in_order: bool = False  # the files' order, which dealing must keep

    @classmethod
    def of(cls, samples: Samples, offsets: Ints, settings: PlanSettings) -> Self:
        batches, media_tokens = Ragged(samples["row"], offsets), samples["media_tokens"] - samples["shared_media"]
        return cls(
            samples=samples,
            offsets=offsets,
            costs=micro_batch_costs(batches, samples["length"], media_tokens, settings, samples["shared"]),
            micro_batches_per_step=int(settings.micro_batches_per_step),
            in_order=settings.in_order,
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return replace(
            parts[0],
            samples=np.concatenate([part.samples for part in parts]),
            offsets=running_totals(np.concatenate([np.diff(part.offsets) for part in parts])),
            costs=np.concatenate([part.costs for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.costs) // self.micro_batches_per_step

    def __getitem__(self, steps: slice) -> Self:
        first, stop = (step * self.micro_batches_per_step for step in steps.indices(len(self))[:2])
        offsets = self.offsets[first : stop + 1]
        samples = self.samples[offsets[0] : offsets[-1]]
        return replace(self, samples=samples, offsets=offsets - offsets[0], costs=self.costs[first:stop])

    def reordered(self, micro_batches: Ints) -> Self:
        taken = Ragged(np.arange(len(self.samples)), self.offsets).take(micro_batches)
        return replace(self, samples=self.samples[taken.items], offsets=taken.offsets, costs=self.costs[micro_batches])

    def samples_of(self, first: int, count: int = 1) -> Samples:
        """Return the samples of `count` micro-batches, from number `first` on."""
        return self.samples[self.offsets[first] : self.offsets[first + count]]

    def deal(self, rank: int, ranks: int) -> Ints:
        """Return the numbers of this rank's micro-batches, in the order to run them: the same count from every step."""
        if not 0 <= rank < ranks:
            raise ValueError(f"There is no rank {rank} among {ranks}.")
        if self.micro_batches_per_step % ranks:
            raise ConfigError(
                f"A step of {self.micro_batches_per_step} micro-batches cannot be shared evenly by {ranks} ranks. "
                f"Make global_batch_size a multiple of micro_batch_size × {ranks}."
            )
        if self.in_order or ranks in (1, self.micro_batches_per_step):
            return np.arange(rank, len(self.costs), ranks)
        return deal_evenly(self.costs.reshape(-1, self.micro_batches_per_step), rank, ranks)

    def digest(self) -> str:
        """Return a digest that changes if any sample moves, to tell whether a restart got the same plan."""
        columns = (self.samples[name] for name in _KEY_FIELDS)
        return digest(np.asarray(self.offsets, "<i8"), *columns)
