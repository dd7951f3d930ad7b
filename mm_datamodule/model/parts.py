"""The parts of a model that `freeze` and `learning_rates` name."""

from typing import Any

from torch import nn

from mm_datamodule.encoding.families import media_towers
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MediaKind

_TOWERS: dict[str, tuple[MediaKind, ...]] = {"vision": ("image", "video"), "audio": ("audio",)}


def parameters_of(model: Any, part: str, setting: str) -> set[nn.Parameter]:
    """Return a part's parameters, with any adapters in it. `setting` is the argument that has named the part."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft's wrapper
    if part in _TOWERS:
        found = _in_towers(model, _TOWERS[part])
    elif part == "language":
        found = _in_language_model(model)
    elif part == "projector":  # all that lies between the towers and the language model
        found = set(model.parameters()) - _in_language_model(model) - _in_towers(model, ("image", "video", "audio"))
    else:
        named = [module for path, module in model.named_modules() if f".{path}".endswith(f".{part}")]
        if named and setting == "freeze":  # a layer that is named itself keeps training its adapter
            return _in(*(getattr(module, "base_layer", module) for module in named))
        found = _in(*named)
    if not found:
        raise ConfigError(
            f"{setting} names {part!r}, which {type(model).__name__} does not have. "
            'Name "vision", "audio", "projector", "language" or a module, such as "lm_head".'
        )
    return found


def _in_towers(model: Any, kinds: tuple[MediaKind, ...]) -> set[nn.Parameter]:
    towers = media_towers(model)
    return _in(*(tower for kind in kinds for tower in towers.get(kind, [])))


def _in_language_model(model: Any) -> set[nn.Parameter]:
    if model.config.get_text_config() is model.config:
        return _in(model)
    return _in(model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())


def _in(*modules: nn.Module) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}
