"""The DataModule's settings, checked once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import torch

from mm_datamodule.batching.divisors import LossMean
from mm_datamodule.batching.loss_use import Objective
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.bad_rows import BadRowPolicy
from mm_datamodule.mixture.values import as_number
from mm_datamodule.planning.settings import WeightBy
from mm_datamodule.standalone.groups import calculate_num_micro_batches
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.overlong import Overlong

Batching: TypeAlias = Literal["pack", "pad", "bucket", "stream"]
Split: TypeAlias = Literal["train", "val", "test", "predict"]
Mixture: TypeAlias = str | Path | list[str] | dict[str, float]
Collator: TypeAlias = Callable[[list[Any]], Any]
Budget = TypeVar("Budget", ImageBudget, VideoBudget)

_LEAST_VALUES = {
    "max_length": 2,
    "micro_batch_size": 1,
    "max_media_tokens": 1,
    "global_batch_size": 1,
    "samples_per_epoch": 1,
    "balance_window": 1,
    "pad_to_multiple_of": 1,
    "context_parallel": 1,
    "num_workers": 0,
    "seed": 0,
}
_MAY_BE_UNSET = {"max_media_tokens", "global_batch_size", "samples_per_epoch", "num_workers"}
_THAT_ORDER_THE_DATA = (
    "max_length",
    "batching",
    "micro_batch_size",
    "seed",
    "shuffle",
    "balance_window",
    "pad_to_multiple_of",
    "weight_by",
    "temperature",
    "samples_per_epoch",
    "overlong",
    "val_fraction",
    "share_prefixes",
    "objective",
    "mixture_schedule",
    "allow_overlap",
    "max_media_tokens",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`MultimodalDataModule` says what each of these means."""

    mixtures: dict[Split, Mixture]
    schedule: tuple[tuple[int, Mixture], ...]  # later training mixtures, each with its first step
    val_fraction: float
    allow_overlap: bool
    image: ImageBudget
    video: VideoBudget
    max_length: int
    batching: Batching
    micro_batch_size: int
    max_media_tokens: int | None
    global_batch_size: int | None
    group_micro_batches: bool
    weight_by: WeightBy
    temperature: float
    samples_per_epoch: int | None
    shuffle: bool
    balance_window: int
    overlong: Overlong
    on_bad_sample: Literal["skip", "raise"]
    max_bad_fraction: float
    on_changed_data: Literal["raise", "restart", "continue"]
    collator: Collator | None
    num_workers: int | None
    seed: int
    cache_dir: Path
    pad_to_multiple_of: int
    dtype: torch.dtype | None
    label_logits_only: bool
    share_prefixes: bool
    objective: Objective
    loss_mean: LossMean
    context_parallel: int

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Settings).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                choices = ", ".join(map(repr, get_args(hint)))
                raise ConfigError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, least in _LEAST_VALUES.items():
            value = getattr(self, name)
            if not (value is None and name in _MAY_BE_UNSET) and (type(value) is not int or value < least):
                raise ConfigError(f"{name} must be an integer of at least {least}, not {value!r}.")
        if not 0 <= self.val_fraction < 1:
            raise ConfigError(f"val_fraction must be at least 0 and below 1, not {self.val_fraction!r}.")
        if not 0 <= self.max_bad_fraction <= 1:
            raise ConfigError(f"max_bad_fraction must be between 0 and 1, not {self.max_bad_fraction!r}.")
        if self.val_fraction and "val" in self.mixtures:
            raise ConfigError("Both val_fraction and val_mixture are set. Keep one of them.")
        if self.collator is not None and self.batching not in ("pad", "bucket"):
            raise ConfigError(f'Your own collator needs batching="pad" or "bucket", not {self.batching!r}.')
        if self.share_prefixes and self.batching != "pack":
            raise ConfigError(f'share_prefixes needs batching="pack", not {self.batching!r}. Change one of the two.')
        if self.max_media_tokens is not None and self.batching not in ("pack", "bucket"):
            raise ConfigError(f'max_media_tokens needs batching="pack" or "bucket", not {self.batching!r}.')
        if self.context_parallel > 1 and self.batching not in ("pack", "stream"):
            raise ConfigError(f'context_parallel splits packs, so it needs batching="pack", not {self.batching!r}.')
        if self.batching == "stream" and self.weight_by != "samples":
            raise ConfigError(f'weight_by={self.weight_by!r} needs the index, which batching="stream" does without.')
        if self.batching == "stream" and self.balance_window != 1:
            raise ConfigError('balance_window needs the index, which batching="stream" does without.')
        if self.batching == "stream" and (self.schedule or self.on_changed_data == "continue"):
            setting = "mixture_schedule" if self.schedule else 'on_changed_data="continue"'
            raise ConfigError(f'{setting} needs the index, which batching="stream" does without. Use "pack".')
        if self.objective != "sft" and self.batching == "stream":
            raise ConfigError(
                f'objective="{self.objective}" needs the index, which batching="stream" does without. Use "pack".'
            )
        if self.objective != "sft" and self.loss_mean != "token":
            raise ConfigError(
                f'loss_mean={self.loss_mean!r} is for objective="sft". Other losses are a mean over pairs or answers.'
            )

    @property
    def budget(self) -> int:
        """A micro-batch's token slots."""
        return self.micro_batch_size * self.max_length

    @property
    def bad_row_policy(self) -> BadRowPolicy:
        return BadRowPolicy(on_bad_sample=self.on_bad_sample, max_bad_fraction=self.max_bad_fraction)

    @property
    def mixture_schedule(self) -> str:
        steps = ", ".join(str(step) for step, _ in self.schedule)
        return f"at step{'s' * (len(self.schedule) > 1)} {steps}" if steps else "unset"

    @property
    def ordering(self) -> dict[str, Any]:
        """The settings that decide which samples make up each step."""
        return {name: getattr(self, name) for name in _THAT_ORDER_THE_DATA}

    def has(self, split: Split) -> bool:
        return split in self.mixtures or (split == "val" and self.val_fraction > 0)

    def accumulation(self, ranks: int, trainers_own: int = 1) -> int:
        """The micro-batches that each rank runs in a step."""
        if self.global_batch_size is None:
            return trainers_own
        accumulation = calculate_num_micro_batches(self.global_batch_size, self.micro_batch_size, ranks)
        if trainers_own not in (1, accumulation):
            raise ConfigError(
                f"global_batch_size={self.global_batch_size} is {accumulation} micro-batches on each of {ranks} ranks, "
                f"but the Trainer has accumulate_grad_batches={trainers_own}. Set only one of the two."
            )
        return accumulation


def parse_schedule(mixture: Mixture | None, written: object) -> tuple[Mixture | None, tuple[tuple[int, Mixture], ...]]:
    """Return the first mixture, which an entry for step 0 may give, and the later ones with their steps."""
    if written is None:
        return mixture, ()
    if not isinstance(written, list | tuple) or any(
        not isinstance(entry, Mapping) or set(entry) != {"step", "mixture"} or entry["mixture"] is None
        for entry in written
    ):
        raise ConfigError(
            f"mixture_schedule takes a list such as [{{step: 900, mixture: best}}], not {written!r:.200}."
        )
    schedule: list[tuple[int, Mixture]] = []
    for entry in written:
        step = as_number(entry["step"])
        if not is_number(step) or not 0 <= step < 2**62 or step % 1:
            raise ConfigError(f"A step in mixture_schedule counts optimizer steps from 0, so it cannot be {step!r}.")
        if schedule and step <= schedule[-1][0]:
            raise ConfigError(f"The steps in mixture_schedule must rise, but {step} follows {schedule[-1][0]}.")
        schedule.append((int(step), entry["mixture"]))
    if schedule and schedule[0][0] == 0:
        if mixture not in (None, schedule[0][1]):
            raise ConfigError("mixture_schedule has an entry for step 0, so `mixture` would never be used. Keep one.")
        return schedule[0][1], tuple(schedule[1:])
    if schedule and mixture is None:
        raise ConfigError(f"mixture_schedule begins at step {schedule[0][0]}. Set `mixture` for the steps before that.")
    return mixture, tuple(schedule)


def parse_budget(setting: str, kind: type[Budget], written: Mapping[str, Any] | None) -> Budget:
    known = [field.name for field in fields(kind)]
    if not isinstance(written, Mapping | None) or set(written or {}) - set(known):
        raise ConfigError(f"{setting} takes a mapping with the keys {', '.join(known)}, not {written!r}.")
    return kind(**written or {})


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    parsed = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if parsed is None or (isinstance(parsed, torch.dtype) and parsed.is_floating_point):
        return parsed
    raise ConfigError(f'dtype must be a floating-point type such as "bfloat16", not {dtype!r}.')
