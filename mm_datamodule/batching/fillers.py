"""Fillers: samples without loss, added so that every rank's micro-batch calls the same media towers.

Under DDP a rank that skips a tower leaves its parameters without gradients, and under FSDP the other ranks would wait
for it for ever. A rank that has no sample at all needs a filler too.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.sample import IGNORED, Sample

# Gives a small sample that has media of a kind, if it can, and for None any small sample. It may be a blank item or a
# row of the data.
FillerSource: TypeAlias = Callable[[MediaKind | None], Sample | None]


def fillers_for(
    samples: Sequence[Sample],
    kinds: Collection[MediaKind],
    source: FillerSource,
    rules: BatchRules,
    *,
    labelled: bool = True,
) -> list[Sample]:
    """Return what to add to `samples`, so that there is at least one and the towers for all of `kinds` are called."""
    fillers: list[Sample] = []
    for kind in (*(kind for kind in MEDIA_KINDS if kind in kinds), None):
        so_far = [*samples, *fillers]
        called = {rules.tower_call(item.kind) for sample in so_far for item in sample.media}
        is_needed = rules.tower_call(kind) not in called if kind else not so_far
        if is_needed and (filler := source(kind)) is not None:
            fillers.append(filler)
    if not labelled:
        return [filler.as_prompt() for filler in fillers]
    return [replace(one, tokens=one.tokens | {"labels": torch.full((len(one),), IGNORED)}) for one in fillers]
