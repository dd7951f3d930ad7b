"""The report's estimate of the memory that one GPU needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import torch

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.memory import MemoryModel, Placement, Strategy
from mm_datamodule.model.pretrained import without_weights
from mm_datamodule.run.split import OpenSplit


@dataclass(frozen=True, kw_only=True)
class MemoryFigures:
    """In bytes, for the heaviest micro-batch."""

    peak: int
    state: int  # weights, gradients and the optimizer's moments
    precision: str
    strategy: str

    @classmethod
    def of(cls, model: MemoryModel, activations: int) -> "MemoryFigures":
        state, place = int(model.state), model.placement
        return cls(peak=state + activations, state=state, precision=place.precision, strategy=place.strategy)

    def remarks(self) -> list[str]:
        strategy = "one device" if self.strategy == "single" else self.strategy.upper()
        return [
            f"estimated, for {strategy} and {self.precision}",
            f"{in_units(self.state)} of it weights and optimizer",
        ]


def in_units(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


def memory_model(
    split: OpenSplit, tuner: Mapping[str, Any], precision: str, strategy: str | None, problems: list[str]
) -> MemoryModel | None:
    """Return None if the model cannot be built from its config alone. What would stop `fit` joins `problems`."""
    peers = split.settings.context_parallel
    processes, config = split.ranks.count * peers, split.configured.encoder.config
    chosen: Any = strategy or ("ddp" if processes > 1 else "single")
    if chosen not in get_args(Strategy):
        raise ConfigError(f'strategy must be "single", "ddp" or "fsdp", not {strategy!r}.')
    if config is None:
        return None
    options = tuner.get("model_kwargs") or {}
    dtype = options.get("dtype", options.get("torch_dtype", torch.float32))
    dtype = getattr(config, "dtype", None) if dtype == "auto" else dtype
    try:
        model = without_weights(
            config, dtype, tuner.get("freeze") or (), tuner.get("lora"), bool(tuner.get("gradient_checkpointing"))
        )
        return MemoryModel(
            model, Placement(precision=precision, strategy=chosen, processes=processes, context_parallel=peers)
        )
    except ConfigError as error:  # such as a part to freeze that the model lacks
        problems.append(str(error))
        return None
    except (AttributeError, ImportError, KeyError, ValueError):  # a model that is built in another way
        return None
