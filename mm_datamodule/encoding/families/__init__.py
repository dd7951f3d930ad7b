"""What differs from one model family to the next. A new family is one file, and one line here."""

from typing import Any, TypeVar

from torch import nn

from mm_datamodule.encoding.families.audioflamingo3 import AudioFlamingo3
from mm_datamodule.encoding.families.base import Family
from mm_datamodule.encoding.families.gemma3 import Gemma3
from mm_datamodule.encoding.families.gemma4 import Gemma4
from mm_datamodule.encoding.families.glm4v import Glm4v
from mm_datamodule.encoding.families.idefics2 import Idefics2
from mm_datamodule.encoding.families.idefics3 import Idefics3
from mm_datamodule.encoding.families.internvl import InternVL
from mm_datamodule.encoding.families.lfm2_vl import Lfm2VL
from mm_datamodule.encoding.families.llava import Llava
from mm_datamodule.encoding.families.llava_onevision import LlavaOnevision
from mm_datamodule.encoding.families.mistral3 import Mistral3
from mm_datamodule.encoding.families.qwen2_5_omni import Qwen25Omni
from mm_datamodule.encoding.families.qwen2_5_vl import Qwen25VL
from mm_datamodule.encoding.families.qwen2_audio import Qwen2Audio
from mm_datamodule.encoding.families.qwen2_vl import Qwen2VL
from mm_datamodule.encoding.families.qwen3_omni import Qwen3Omni
from mm_datamodule.encoding.families.qwen3_vl import Qwen3VL
from mm_datamodule.encoding.families.smolvlm import SmolVLM
from mm_datamodule.encoding.families.unlisted import Unlisted
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MediaKind

__all__ = ["Family", "family_for", "family_of_processor", "media_towers", "register_family"]

_FamilyClass = TypeVar("_FamilyClass", bound=type[Family])
_FAMILIES: list[type[Family]] = [
    AudioFlamingo3,
    Gemma3,
    Gemma4,
    Glm4v,
    Idefics2,
    Idefics3,
    InternVL,
    Lfm2VL,
    Llava,
    LlavaOnevision,
    Mistral3,
    Qwen2Audio,
    Qwen2VL,
    Qwen25Omni,
    Qwen25VL,
    Qwen3Omni,
    Qwen3VL,
    SmolVLM,
]


def register_family(family: _FamilyClass) -> _FamilyClass:
    """Use `family` for the models of its `model_types`, in place of any earlier one. Works as a class decorator."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ConfigError(f"register_family takes a subclass of Family, not {family!r}.")
    if isinstance(family.model_types, str) or not family.model_types:
        raise ConfigError(
            f"{family.__name__}.model_types must be a tuple of the config's model_type values, such as "
            f'("llava_next",), not {family.model_types!r}.'
        )
    _FAMILIES.insert(0, family)
    return family


def family_for(processor: Any, config: Any) -> Family:
    family = family_of_processor(processor) if config is None else _family_of_config(config)
    return (family or Unlisted)(processor, config)


def family_of_processor(processor: Any) -> type[Family] | None:
    names = {kind.__name__ for kind in type(processor).__mro__}
    return next((family for family in _FAMILIES if family.processor_type in names), None)


def media_towers(model: nn.Module) -> dict[MediaKind, list[nn.Module]]:
    """Find the modules that encode each kind of media, without the projectors that lead on to the language model."""
    family = _family_of_config(getattr(model, "config", None)) or Unlisted
    towers: dict[MediaKind, list[nn.Module]] = {}
    for kind, names in family.towers.items():
        tower = next((module for path, module in model.named_modules() if path.rpartition(".")[2] in names), None)
        if tower is not None:
            parts = [child for name, child in tower.named_children() if name not in family.projectors]
            towers[kind] = parts if len(parts) < len(list(tower.children())) else [tower]
    return towers


def _family_of_config(config: Any) -> type[Family] | None:
    return next((family for family in _FAMILIES if getattr(config, "model_type", None) in family.model_types), None)
