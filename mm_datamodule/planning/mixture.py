"""A mixture as the planner sees it: its components' sizes, their groups, and the samplers and rates that these give."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from mm_datamodule.errors import ConfigError
from mm_datamodule.planning.groups import SortedGroups
from mm_datamodule.planning.rates import Rates, ShareSize, apportion
from mm_datamodule.planning.samplers import Sampler
from mm_datamodule.planning.settings import MOST_IN_AN_EPOCH, PlanSettings
from mm_datamodule.planning.tree import Trunks


@dataclass(frozen=True, kw_only=True)
class Component:
    """Distinct rows of one dataset. The mixture "a*2+a#50" has two."""

    dataset: int
    samples: int  # a pair counts as one
    total: int  # of what `weight_by` names
    repeats: int = 1


@dataclass(frozen=True, kw_only=True)
class Share:
    """The components under one weight."""

    name: str
    weight: float | None
    components: tuple[Component, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupedComponents:
    """The groups of one component or, where samples share prefixes, of all that are drawn at one rate."""

    components: tuple[int, ...]
    pools: dict[int, SortedGroups]
    # For each pass that must come first, the part of each pool that is in it. See `samplers.py`.
    behind: tuple[dict[int, SortedGroups], ...] = ()

    @property
    def sample_count(self) -> int:
        return sum(groups.sample_count for groups in self.pools.values())


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupedMixture:
    parts: tuple[GroupedComponents, ...]
    reserved: Sequence[int] = (0,)  # by pool, the tokens that its packs keep for trunks
    trunks: Trunks | None = None  # set if samples share prefixes

    def samplers(self, *, keep_shares: bool = False) -> list[Sampler]:
        """With `keep_shares`, the passes that are behind give as many samples a draw as whole passes do."""
        samplers = []
        for part in self.parts:
            counts = [sum(groups.sample_count for groups in pools.values()) for pools in part.behind]
            for pool, whole in part.pools.items():
                behind = [pools[pool] for pools in part.behind]
                draws = [len(groups) for groups in behind]
                if keep_shares:
                    draws = [max(round(Fraction(count * len(whole), part.sample_count)), 1) for count in counts]
                sampler = Sampler(
                    passes=(*behind, whole),
                    draws=tuple(draws),
                    components=part.components,
                    pool=pool,
                    reserved=int(self.reserved[pool]),
                )
                samplers.append(sampler)
        return samplers

    def rates(self, of_samples: Rates) -> Rates:
        """Turn the components' rates into the samplers'. An epoch takes the same fraction of groups as of samples."""
        if self.trunks is None:
            return of_samples
        counts, amounts, weights = of_samples.per_epoch(), [], []
        for part in self.parts:
            weights.append([len(groups) for groups in part.pools.values()])
            fraction = sum(counts[number] for number in part.components) / Fraction(part.sample_count)
            amounts.append(max(round(fraction * sum(weights[-1])), 1))
        return Rates(amounts, weights)


def components_of(shares: Sequence[Share]) -> list[Component]:
    return [component for share in shares for component in share.components]


def takes_whole_passes(shares: Sequence[Share], settings: PlanSettings) -> bool:
    """Whether an epoch has each sample as often as the mixture repeats it. Otherwise passes run on across epochs."""
    return shares[0].weight is None and settings.temperature == 1 and settings.samples_per_epoch is None


def epoch_rates(shares: Sequence[Share], settings: PlanSettings) -> Rates:
    """Return the rates of a whole epoch, in samples, with a part for each component."""
    weights = [[one.samples * one.repeats for one in share.components] for share in shares]
    sizes = [
        ShareSize(
            name=share.name,
            weight=share.weight,
            samples=sum(own),
            total=sum(one.total * one.repeats for one in share.components),
        )
        for share, own in zip(shares, weights, strict=True)
    ]
    rates = Rates(apportion(sizes, settings), weights)
    if rates.epoch_size > MOST_IN_AN_EPOCH:
        most, name = max(zip(rates.amounts, (share.name for share in shares), strict=True))
        raise ConfigError(
            f"An epoch can have at most {MOST_IN_AN_EPOCH:,} samples, and the mixture comes to {rates.epoch_size:,}, "
            f"with {most:,} from {name!r}. Lower its `*` or num_samples, or set samples_per_epoch."
        )
    return rates
