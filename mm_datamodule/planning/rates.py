"""How much of an epoch each dataset gets, and how much of that has come at any moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from fractions import Fraction

from mm_datamodule.errors import ConfigError
from mm_datamodule.planning.settings import PlanSettings

# Decimal arithmetic is specified to the last digit, while the C library's pow() differs between platforms.
_ARITHMETIC = Context(prec=40, rounding="ROUND_HALF_EVEN", Emin=MIN_EMIN, Emax=MAX_EMAX)


@dataclass(frozen=True, kw_only=True)
class ShareSize:
    """What one share of a mixture has, with its repeats counted in."""

    name: str  # as the mixture spells it
    weight: float | None  # None in every size means that each weighs as much as its `total`
    samples: int
    total: int  # of what `weight_by` names


def apportion(sizes: Sequence[ShareSize], settings: PlanSettings) -> list[int]:
    """Return how many samples each share gives to an epoch."""
    for size in sizes:
        if not size.samples:
            raise ConfigError(
                f"{size.name!r} has no samples. Check its file, its filters and any # subset, "
                "or take it out of the mixture."
            )
    if sizes[0].weight is None and settings.temperature == 1 and settings.samples_per_epoch is None:
        return [size.samples for size in sizes]
    for size in sizes:
        if not size.total:
            raise ConfigError(
                f"{size.name!r} has no {settings.weight_by}, so it can have no share of them. "
                "Change weight_by, or take it out of the mixture."
            )
    epoch_size = int(settings.samples_per_epoch or sum(size.samples for size in sizes))
    with localcontext(_ARITHMETIC):
        weights = [Decimal(size.total if size.weight is None else size.weight) for size in sizes]
        heaviest, power = max(weights), 1 / Decimal(float(settings.temperature))
        rates = [
            (weight / heaviest) ** power * size.samples / size.total
            for weight, size in zip(weights, sizes, strict=True)
        ]
        scale = epoch_size / sum(rates, Decimal(0))
        quotas = [rate * scale for rate in rates]
        counts = [int(quota) for quota in quotas]
        by_remainder = sorted(range(len(sizes)), key=lambda number: counts[number] - quotas[number])
    for number in by_remainder[: epoch_size - sum(counts)]:
        counts[number] += 1
    for size, count, quota in zip(sizes, counts, quotas, strict=True):
        if count == 0:
            raise ConfigError(
                f"{size.name!r} would never be trained on: its share comes to {float(quota):.2g} of an epoch's "
                f"{epoch_size:,} samples. Raise its weight, temperature or samples_per_epoch, "
                "or take it out of the mixture."
            )
    return counts


def divide(total: int, weights: Sequence[int], *, at_most: bool = False) -> list[int]:
    """Share out a running total in proportion to the weights, so that no part ever falls as the total grows.

    The parts add up to the total, and are exact whenever it is a multiple of the weights' sum. With `at_most`, return
    instead the most by which each part can grow while the total grows by `total`.
    """
    if len(weights) < 2 or not (whole := sum(weights)):
        return [total] * len(weights) if any(weights) else [0] * len(weights)
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    part, remainder = divmod(total * sum(first), whole)
    rounded = part + (at_most and remainder > 0)
    return divide(rounded, first, at_most=at_most) + divide(total - part, second, at_most=at_most)


@dataclass(frozen=True)
class Rates:
    """Interleaves the parts of a mixture evenly, epoch after epoch."""

    amounts: Sequence[int]  # of each share, in an epoch
    weights: Sequence[Sequence[int]]  # of each share's parts, such as the datasets of "charts+docs"

    @property
    def epoch_size(self) -> int:
        return sum(self.amounts)

    def taken(self, total: int, *, at_most: bool = False) -> list[int]:
        """Return how many of the first `total` draws go to each part. `at_most` is as in `divide`."""
        shares = zip(divide(total, self.amounts, at_most=at_most), self.weights, strict=True)
        return [count for amount, own in shares for count in divide(amount, own, at_most=at_most)]

    def per_epoch(self) -> list[Fraction]:
        """Return each part's draws in an epoch, on average."""
        shares = zip(self.amounts, self.weights, strict=True)
        return [Fraction(amount * one, sum(own)) for amount, own in shares for one in own]

    def steady(self) -> list[bool]:
        """Return for each part whether all epochs give it the same count."""
        shares = zip(self.amounts, self.weights, strict=True)
        return [all(amount * one % sum(own) == 0 for one in own) for amount, own in shares for _ in own]

    def taken_in_turn(self, start: int, stop: int, done: int) -> list[int]:
        """Return the same after `done` of the draws from `start` to `stop`, if those take one part after another."""
        counts = self.taken(start)
        for part, end in enumerate(self.taken(stop)):
            more = min(end - counts[part], done)
            counts[part], done = counts[part] + more, done - more
        return counts
