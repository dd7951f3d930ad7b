"""Real samples that are kept as fillers, by a loader that has no processor to make blank ones with."""

import torch.distributed as dist

from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.batching.lockstep import rank_count
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample


class SpareSamples:
    """Keeps the shortest sample seen with each kind of media, so that a filler runs every tower that the data does."""

    def __init__(self) -> None:
        self._shortest: dict[MediaKind | None, Sample] = {}

    def offer(self, sample: Sample) -> None:
        kinds: list[MediaKind | None] = [item.kind for item in sample.media]
        for kind in kinds or [None]:
            if kind not in self._shortest or len(sample) < len(self._shortest[kind]):
                self._shortest[kind] = sample

    def share(self, group: "dist.ProcessGroup | None") -> None:
        """Give ranks the kinds that they have not seen, which is all of them for a rank with no data. A collective."""
        if (ranks := rank_count(group)) == 1:
            return
        lengths: list[dict[MediaKind | None, int]] = [{} for _ in range(ranks)]
        dist.all_gather_object(lengths, {kind: len(sample) for kind, sample in self._shortest.items()}, group)
        for kind in sorted(set().union(*lengths), key=str):
            holders = sorted((seen[kind], rank) for rank, seen in enumerate(lengths) if kind in seen)
            if len(holders) < ranks:
                parcel = [self._shortest.get(kind)]
                dist.broadcast_object_list(parcel, group=group, group_src=holders[0][1])
                self._shortest[kind] = parcel[0]  # type: ignore[assignment]

    def fillers(self, rules: BatchRules) -> list[Sample]:
        """Return a whole pack without loss."""
        return fillers_for([], [kind for kind in self._shortest if kind], self._shortest.__getitem__, rules)
