"""Real samples that are kept as fillers, by a loader that has no processor to make blank ones with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.batching.lockstep import rank_count, steps_in_lockstep
from mm_datamodule.encoding.fields import MASKS
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.sample import Sample

_KINDS = (*MEDIA_KINDS, None)  # None stands for a sample without media


class FillerSamples:
    """Keeps the shortest sample seen with each kind of media, so that all ranks can call the same towers."""

    def __init__(self, rules: BatchRules, group: "dist.ProcessGroup | None") -> None:
        self._rules, self._group = rules, group
        self._shortest: dict[MediaKind | None, Sample] = {}
        self._on_all_ranks: set[MediaKind | None] = set()

    def offer(self, sample: Sample) -> None:
        if rank_count(self._group) == 1:
            return
        for kind in _kinds_in([sample]):
            length = min((item.end for item in sample.media if item.kind == kind), default=len(sample))
            if kind not in self._shortest or length < len(self._shortest[kind]):
                self._shortest[kind] = _with_masks_off(sample.cut(length))

    def in_lockstep(self, packs: Iterable[list[Sample]]) -> Iterator[tuple[list[Sample], list[Sample]]]:
        """Yield each pack, or an empty one until all ranks have run out, with the fillers to add to it."""

        def has_kinds(step: list[list[Sample]]) -> list[float]:
            return [any(kind in _kinds_in(pack) for pack in step) for kind in _KINDS]

        for step, holders in steps_in_lockstep(packs, 1, has_kinds, self._group):
            pack = step[0] if step else []
            kinds = [kind for kind, ranks in zip(_KINDS, holders, strict=True) if ranks]
            for kind in kinds:
                self._share(kind)
            yield pack, fillers_for(pack, list(filter(None, kinds)), self._shortest.get, self._rules)

    def _share(self, kind: MediaKind | None) -> None:
        """Give all ranks the shortest sample that any has of this kind, once. All must call this together."""
        if kind in self._on_all_ranks or rank_count(self._group) == 1:
            return
        own = self._shortest.get(kind)
        lengths: list[int | None] = [None] * rank_count(self._group)
        dist.all_gather_object(lengths, None if own is None else len(own), self._group)
        _, holder = min((length, rank) for rank, length in enumerate(lengths) if length is not None)
        sent = [own]
        dist.broadcast_object_list(sent, group=self._group, group_src=holder)
        assert sent[0] is not None
        self._shortest[kind] = sent[0]
        self._on_all_ranks.add(kind)


def _kinds_in(samples: Sequence[Sample]) -> set[MediaKind | None]:
    kinds: set[MediaKind | None] = {item.kind for sample in samples for item in sample.media}
    return kinds if all(sample.media for sample in samples) else kinds | {None}


def _with_masks_off(sample: Sample) -> Sample:
    """A user's own loss may go by a mask, and not by the labels."""
    masks = {name: torch.zeros_like(values) for name, values in sample.tokens.items() if name in MASKS}
    return replace(sample, tokens=sample.tokens | masks)
