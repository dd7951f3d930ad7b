"""What `share_prefixes` saves in an epoch, or would save if it were on."""

from dataclasses import dataclass, replace

import numpy as np

from mm_datamodule.errors import UserError
from mm_datamodule.inspection.first_epoch import FirstEpoch
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.text import counted

_MOST_ROWS_UNASKED = 1000  # the estimate indexes them all again, and reads their media


@dataclass(frozen=True, kw_only=True)
class SharingFigures:
    enabled: bool  # otherwise these are the figures of the same run with it on, and with packs
    shared_tokens_fraction: float  # as data/shared_tokens_fraction counts it
    compute_saved: float  # as a share of the modelled cost of every sample alone
    steps: int  # of a whole epoch

    def remarks(self) -> list[str]:
        saving = f"{self.compute_saved:.1%} less compute, modelled"
        if self.enabled:
            return ["of the tokens are not computed", saving]
        if not self.shared_tokens_fraction:
            return ["share_prefixes would save nothing"]
        return ["with share_prefixes, which is off", f"{saving}, in {counted(self.steps, 'step')}"]


def is_sharing(split: PlannedSplit) -> bool:
    """Packed pairs and rated answers share their prompts, whatever `share_prefixes` says."""
    return split.settings.share_prefixes or (split.index.has_groups and split.configured.batching == "pack")


def is_quick_to_estimate(split: PlannedSplit) -> bool:
    return sum(len(dataset.source) for dataset in split.datasets) <= _MOST_ROWS_UNASKED


def measure_sharing(split: PlannedSplit, epoch: FirstEpoch) -> SharingFigures | None:
    """Return None if the run could not share. With sharing off, this builds the index that sharing needs."""
    if not (enabled := is_sharing(split)):
        settings = replace(split.settings, share_prefixes=True, batching="pack")
        try:
            check_shareable(split.configured.encoder)
            split = PlannedSplit(split.configured.with_settings(settings), split.name, split.launch)
            epoch = FirstEpoch.of(split)
        except UserError:
            return None
    plan = epoch.steps
    lengths, media_tokens = plan.samples["length"], plan.samples["media_tokens"]
    shared = int(plan.samples["shared"].sum(dtype=np.int64))
    alone = split.plan_settings.cost.cost(lengths, media_tokens).sum()
    return SharingFigures(
        enabled=enabled,
        shared_tokens_fraction=shared / int(lengths.sum(dtype=np.int64)),
        compute_saved=float(1 - plan.costs.sum() / alone) if shared else 0.0,
        steps=split.steps,
    )
