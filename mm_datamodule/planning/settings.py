"""Everything that a plan depends on."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from mm_datamodule.errors import ConfigError
from mm_datamodule.planning.arrays import Floats
from mm_datamodule.types.checks import is_number

Batching = Literal["pack", "pad", "bucket"]
WeightBy = Literal["samples", "tokens", "label_tokens"]

MOST = 2**31 - 1  # row numbers and token counts are 32-bit
MOST_IN_AN_EPOCH = 10**12


def check_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _is_finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Compute, in units of one token's pass through the linear layers."""

    attention: float = 1 / 12288  # per pair of tokens in a sample
    media: float = 0.5  # per media token, for its tower

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (_is_finite(value) and value >= 0):
                raise ConfigError(f"The cost of {name} must be a number of at least 0, not {value!r}.")

    def cost(self, lengths: ArrayLike, media_tokens: ArrayLike) -> Floats:
        """The cost of each sample."""
        tokens = np.asarray(lengths, np.float64)
        return self.of_totals(tokens, tokens * tokens, media_tokens)

    def of_totals(self, tokens: ArrayLike, token_pairs: ArrayLike, media_tokens: ArrayLike) -> Floats:
        """The cost of sets of samples from their integer sums, which unlike float sums are the same on every CPU."""
        costs = np.asarray(token_pairs, np.float64) * self.attention
        costs += np.asarray(tokens)
        costs += np.asarray(media_tokens, np.float64) * self.media
        return costs


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    """The batch settings. The number of ranks is not among them, so it cannot change what a step holds."""

    batching: Batching = "pack"  # how samples make a micro-batch
    max_length: int  # the longest sample
    micro_batch_size: int = 1  # a micro-batch's budget is this many times max_length
    micro_batches_per_step: int = 1  # accumulation × data-parallel ranks
    max_media_tokens: int | None = None  # in a pack or a bucket, unless one sample alone has more
    separator: int = 0  # tokens between neighbours in a pack
    pad_to_multiple_of: int = 1  # of a pack's length, or of a padded micro-batch's width
    shuffle: bool = True  # False gives one order, whatever the seed and the epoch
    seed: int = 0  # of every random choice
    balance_window: int = 1  # steps within which micro-batches of like cost are put side by side
    weight_by: WeightBy = "samples"  # what the groups' weights share out
    temperature: float = 1.0  # shares go as weight ** (1 / temperature)
    samples_per_epoch: int | None = None  # None: as many as there are
    cost: CostModel = CostModel()  # what balance evens out

    def __post_init__(self) -> None:
        for name, choices in (("batching", get_args(Batching)), ("weight_by", get_args(WeightBy))):
            if getattr(self, name) not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in (
            "max_length",
            "micro_batch_size",
            "micro_batches_per_step",
            "pad_to_multiple_of",
            "balance_window",
        ):
            check_integer(name, getattr(self, name), 1)
        for name in ("separator", "seed"):
            check_integer(name, getattr(self, name), 0)
        if self.max_media_tokens is not None:
            check_integer("max_media_tokens", self.max_media_tokens, 1)
        if self.samples_per_epoch is not None:
            check_integer("samples_per_epoch", self.samples_per_epoch, 1)
            if self.samples_per_epoch > MOST_IN_AN_EPOCH:
                raise ConfigError(
                    f"An epoch can have at most {MOST_IN_AN_EPOCH:,} samples, and samples_per_epoch is "
                    f"{self.samples_per_epoch:,}. Lower it, and train more epochs."
                )
        if not isinstance(self.shuffle, bool):
            raise ConfigError(f"shuffle must be true or false, not {self.shuffle!r}.")
        if not (_is_finite(self.temperature) and self.temperature > 0):
            raise ConfigError(f"temperature must be a positive number, not {self.temperature!r}.")
        if self.budget + self.separator > MOST:
            raise ConfigError(f"micro_batch_size × max_length must be under {MOST:,} tokens, not {self.budget:,}.")
        if longest_sample(self) == 0:
            raise ConfigError(
                f"pad_to_multiple_of={self.pad_to_multiple_of} pads every sample past max_length={self.max_length}. "
                "Lower the first or raise the second."
            )

    @property
    def random_seed(self) -> int:
        return int(self.seed) if self.shuffle else 0

    @property
    def in_order(self) -> bool:
        """Whether the samples come in the files' order."""
        return self.batching == "pad" and not self.shuffle

    @property
    def budget(self) -> int:
        """A micro-batch's token slots, with separators and padding among them."""
        return int(self.micro_batch_size) * int(self.max_length)

    @property
    def longest_pack(self) -> int:
        """The most tokens, separators included, that are still within the budget once padded."""
        return self.budget - self.budget % int(self.pad_to_multiple_of)


def longest_sample(settings: PlanSettings) -> int:
    """The length that samples must be cut to, so that one still fits after `pad_to_multiple_of`."""
    if settings.batching == "pack":
        return min(settings.max_length, settings.longest_pack)
    return settings.max_length - settings.max_length % settings.pad_to_multiple_of
