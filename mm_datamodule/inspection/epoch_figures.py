"""The report's figures for an epoch: how full its micro-batches are, and how evenly the ranks are loaded."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mm_datamodule.inspection.first_epoch import FirstEpoch
from mm_datamodule.inspection.memory import in_units
from mm_datamodule.inspection.sharing import SharingFigures, is_sharing, measure_sharing
from mm_datamodule.model.memory import MemoryModel, Sizes
from mm_datamodule.planning import PlanSettings, Steps
from mm_datamodule.planning.arrays import Ints, round_up
from mm_datamodule.planning.balance import balanced_order
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.text import counted

_WIDER_WINDOWS = (8, 32)
_MOST_DEALT = 20_000_000  # micro-batches × ranks; past this, the first steps stand for the epoch's imbalance


@dataclass(frozen=True, kw_only=True)
class WiderWindow:
    """What a larger `balance_window` would gain."""

    balance_window: int
    rank_imbalance: float
    time_saved: float  # as a share of a step's modelled time


class Finding(NamedTuple):
    """One headline of the report."""

    name: str
    figure: str
    remarks: list[str]


@dataclass(frozen=True, kw_only=True)
class HeaviestMicroBatch:
    """The one that takes the most memory or, if the model's config does not tell that, the most compute."""

    step: int
    pack: int  # its place in the step
    samples: int
    tokens: int
    label_tokens: int
    media_tokens: int
    cost: float  # modelled, with the first epoch's mean as 1
    memory: int | None  # the estimated bytes of its activations, on one device

    @property
    def weight(self) -> float:
        return self.memory or self.cost

    def finding(self, name: str) -> Finding:
        remarks = [
            "the average modelled compute" if self.memory is None else "of activations, estimated",
            f"{counted(self.samples, 'sample')}, {self.tokens:,} tokens",
            f"{self.label_tokens:,} labels, {self.media_tokens:,} tokens of media",
            f"show --step {self.step} --pack {self.pack}",
        ]
        return Finding(name, f"{self.cost:.2f}×" if self.memory is None else in_units(self.memory), remarks)


@dataclass(frozen=True, kw_only=True)
class EpochFigures:
    """The figures of the first epoch."""

    steps: int
    planned_steps: int  # before limit_train_batches
    micro_batches_per_step: int  # over all ranks
    samples: int
    tokens: int
    label_tokens: int
    efficiency: float  # as data/packing_efficiency counts it
    padded_efficiency: float  # of the same samples in random padded batches
    padded_batch_size: int  # the size of those batches: the mean number of samples in a micro-batch
    rank_imbalance: float  # how much longer the busiest rank works than the mean one
    wider_windows: tuple[WiderWindow, ...]
    heaviest: HeaviestMicroBatch
    sharing: SharingFigures | None  # None if it was not asked for, or this model or collator cannot share
    pairs: int | None = None  # for preference data, where each is two of `samples`

    def findings(self, batching: str, world_size: int, has_schedule: bool) -> list[Finding]:
        steps = self.steps
        count, noun = (self.samples, "samples") if self.pairs is None else (self.pairs, "pairs")
        step = [
            f"{counted(self.micro_batches_per_step, 'micro-batch')} a step, with",
            f"{count / steps:,.1f} {noun}, {self.tokens / steps:,.0f} tokens",
            f"and {self.label_tokens / steps:,.0f} labels",
        ]
        if steps < self.planned_steps:
            step.append(f"(of {self.planned_steps:,}, by limit_train_batches)")
        fill = ["of the token slots hold data"]
        if batching != "pad":
            fill.append(f"padded batches of {self.padded_batch_size:,} would fill {self.padded_efficiency:.1%}")
        balance = ["more modelled work on the busiest rank"]
        for wider in self.wider_windows:
            saving = f"{wider.time_saved:.1%} less time" if wider.time_saved >= 0.0005 else "no gain"
            balance.append(f"balance_window {wider.balance_window}: {saving}")
        name = "Steps in the first epoch" if has_schedule else "Steps an epoch"
        found = [Finding(name, f"{steps:,}", step), Finding("Efficiency", f"{self.efficiency:.1%}", fill)]
        if sharing := self.sharing:
            found.append(Finding("Shared prefixes", f"{sharing.shared_tokens_fraction:.1%}", sharing.remarks()))
        if world_size > 1:
            found.append(Finding("Rank imbalance", f"{self.rank_imbalance:.1%}", balance))
        return [*found, self.heaviest.finding("Heaviest micro-batch")]


def measure_epoch(
    split: PlannedSplit, epoch: FirstEpoch, estimate_sharing: bool, memory: MemoryModel | None
) -> EpochFigures:
    plan, settings = epoch.steps, split.plan_settings
    lengths, drawn = plan.samples["length"], sum(epoch.totals["samples"])
    tokens, multiple = int(lengths.sum(dtype=np.int64)), settings.pad_to_multiple_of
    packed = settings.batching == "pack"
    slots = len(plan.costs) * settings.budget if packed else _padded_slots(lengths, plan.offsets, multiple)
    batch_size = max(round(len(lengths) / len(plan.costs)), 1)
    batch_edges = np.append(np.arange(0, len(lengths), batch_size), len(lengths))
    imbalance = _imbalance(plan, split.ranks.count)
    return EpochFigures(
        steps=split.trained_steps,
        planned_steps=split.steps,
        micro_batches_per_step=split.micro_batches_per_step,
        samples=drawn * (2 if split.index.has_pairs else 1),
        tokens=sum(epoch.totals["tokens"]),
        label_tokens=sum(epoch.totals["label_tokens"]),
        efficiency=(tokens - int(plan.samples["shared"].sum(dtype=np.int64))) / slots,
        padded_efficiency=tokens / _padded_slots(np.random.default_rng(0).permutation(lengths), batch_edges, multiple),
        padded_batch_size=batch_size,
        rank_imbalance=imbalance,
        wider_windows=_wider_windows(split, plan, imbalance),
        heaviest=heaviest_of(plan, settings, memory, float(plan.costs.mean())),
        sharing=measure_sharing(split, epoch) if estimate_sharing or is_sharing(split) else None,
        pairs=drawn if split.index.has_pairs else None,
    )


def _padded_slots(lengths: Ints, edges: Ints, multiple: int) -> int:
    edges = np.unique(edges)  # an empty micro-batch has no slots
    return int((round_up(np.maximum.reduceat(lengths, edges[:-1]), multiple) * np.diff(edges).astype(np.int64)).sum())


def _imbalance(plan: Steps, ranks: int) -> float:
    per_step = plan.micro_batches_per_step
    plan = plan[: max(_MOST_DEALT // (ranks * per_step), 1)]
    loads = np.stack(
        [plan.costs[plan.deal(rank, ranks)].reshape(-1, per_step // ranks).sum(1) for rank in range(ranks)]
    )
    return float(loads.max(0).sum() / loads.mean(0).sum() - 1)


def _wider_windows(split: PlannedSplit, plan: Steps, imbalance: float) -> tuple[WiderWindow, ...]:
    """Order the micro-batches again with larger values of `balance_window`, to see what each would save."""
    window, wider = split.plan_settings.balance_window, []
    for candidate in [size for size in _WIDER_WINDOWS if size > window] or [4 * window]:
        if split.ranks.count == 1 or window >= split.steps:  # no wider one could change anything
            break
        window = candidate
        order = balanced_order(plan.costs, plan.micro_batches_per_step, window, np.zeros(len(plan), np.uint64))
        less = imbalance if plan.in_order else _imbalance(replace(plan, costs=plan.costs[order]), split.ranks.count)
        wider.append(
            WiderWindow(balance_window=window, rank_imbalance=less, time_saved=1 - (1 + less) / (1 + imbalance))
        )
    return tuple(wider)


def heaviest_of(
    plan: Steps, settings: PlanSettings, memory: MemoryModel | None, mean_cost: float, first_step: int = 0
) -> HeaviestMicroBatch:
    weights = memory.activations(Sizes.of(plan, settings)) if memory else plan.costs
    number = int(weights.argmax())
    samples = plan.samples_of(number)
    return HeaviestMicroBatch(
        step=first_step + number // plan.micro_batches_per_step,
        pack=number % plan.micro_batches_per_step,
        samples=len(samples),
        tokens=int(samples["length"].sum()),
        label_tokens=int(samples["label_tokens"].sum()),
        media_tokens=int(samples["media_tokens"].sum()),
        cost=float(plan.costs[number] / mean_cost),
        memory=int(weights[number]) if memory else None,
    )
