"""Loads a pretrained model's processor and config, or its weights."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from mm_datamodule.encoding.architecture import auto_class
from mm_datamodule.encoding.families import family_of_processor
from mm_datamodule.encoding.support import check_loadable
from mm_datamodule.errors import ConfigError

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_MISTRAL_TYPES = ("ministral", "mistral", "mistral3", "pixtral", "voxtral")
_CANNOT_BE_ON_THE_HUB = re.compile(r"^[./~]|/.*/")


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the `from_pretrained` options that say where the model is, which its config needs too."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def without_token(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `from_pretrained` options that are safe to write down."""
    return {name: value for name, value in options.items() if not (name == "token" and isinstance(value, str))}


def adapter_base(name: str) -> tuple[str, dict[str, Any]] | None:
    """If `name` is a folder with only a LoRA adapter, return its base model and the Hub options that find it."""
    file = Path(name, "adapter_config.json")
    if not file.is_file() or Path(name, "config.json").exists():
        return None
    adapter = orjson.loads(file.read_bytes())
    return adapter["base_model_name_or_path"], {"revision": adapter["revision"]} if adapter.get("revision") else {}


def load_processor_and_config(
    name: str | None, processor: Any, processor_kwargs: Mapping[str, Any], chat_template: str | None
) -> tuple[Any, Any]:
    """Return the processor and the config, either of which may be None."""
    for_the_config = hub_options(processor_kwargs) if name else {}
    if processor_kwargs.keys() - for_the_config.keys() and (processor is not None or name is None):
        raise ConfigError(
            "processor_kwargs would have no effect: they are for loading model_name_or_path's processor, and none is "
            "loaded here. Remove them, or apply them to the processor that you pass."
        )
    if name is None and processor is None:
        return None, None
    if name is None:
        config = _config_beside(processor)
    else:
        from transformers import AutoConfig

        base, for_the_base = adapter_base(name) or (name, {})
        try:
            config = AutoConfig.from_pretrained(base, **for_the_base | for_the_config)
            if processor is None and (base == name or Path(name, "tokenizer_config.json").is_file()):
                processor = _load_processor(name, config, processor_kwargs)
            elif processor is None:
                processor = _load_processor(base, config, {**for_the_base, **processor_kwargs})
        except ConfigError:
            raise
        except (ImportError, OSError, ValueError) as error:
            raise _cannot_load(name, error) from error
    if type(tokenizer := getattr(processor, "tokenizer", processor)).__name__ == "MistralCommonBackend":
        raise ConfigError(
            "The tokenizer is mistral-common's, which has neither a chat template nor the offsets that labels need. "
            "Pass a processor whose tokenizer is a TokenizersBackend as processor=."
        )
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise ConfigError(f"processor must be a tokenizer or hold one, but it is a {type(processor).__name__}.")
    if chat_template is not None:
        processor = copy.copy(processor)  # the caller's stays as it is
        processor.chat_template = _template_source(chat_template)
    return processor, config


def load_model(name: str, **options: Any) -> Any:
    """Load the weights of a model that writes text, whatever its family."""
    import transformers

    # Left to itself, transformers may download kernels when the model's mode changes, in the middle of a run.
    options.setdefault("use_kernels", options.get("kernel_config") is not None)
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub_options(options))
        model = model_class(config).from_pretrained(name, **options)
    except (OSError, TypeError, ValueError) as error:
        raise _cannot_load(name, error) from error
    if model.can_generate() and model.generation_config.eos_token_id is None:
        _give_an_end(model.generation_config, name, hub_options(options))
    return model


def _load_processor(name: str, config: Any, options: Mapping[str, Any]) -> Any:
    from transformers import AutoProcessor

    check_loadable(config)
    # Mistral's published tokenizers split words otherwise than the models were trained on. transformers only warns.
    fixes = {"fix_mistral_regex": True} if config.model_type in _MISTRAL_TYPES else {}
    return AutoProcessor.from_pretrained(name, **{**fixes, **options})


def _cannot_load(name: str, error: Exception) -> ConfigError:
    if not Path(name).exists() and _CANNOT_BE_ON_THE_HUB.search(str(name)):  # the Hub would explain its own names
        return ConfigError(f"model_name_or_path={name!r} cannot be loaded: {Path(name).absolute()} does not exist.")
    return ConfigError(f"model_name_or_path={name!r} cannot be loaded: {error}")


def model_class(config: Any) -> Any:
    import transformers

    writer = getattr(config, "thinker_config", config)  # of a model that also speaks, the part that writes
    if (name := type(writer).__name__).endswith("ThinkerConfig"):
        return getattr(transformers, name.removesuffix("Config") + "ForConditionalGeneration")
    return auto_class(config)


def _give_an_end(generation: Any, name: str, options: Mapping[str, Any]) -> None:
    """Make `generate` stop at the tokenizer's EOS. Qwen2.5-Omni is published with no end token in its settings."""
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError):  # the weights may come without a tokenizer
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        generation.eos_token_id = tokenizer.eos_token_id
        if generation.pad_token_id is None:
            generation.pad_token_id = tokenizer.pad_token_id


def _config_beside(processor: Any) -> Any:
    """Load the config of the model that a processor came from, if there is one and it matches the processor."""
    from transformers import AutoConfig

    name = getattr(getattr(processor, "tokenizer", processor), "name_or_path", "")
    try:
        config = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False) if name else None
    except (OSError, ValueError):
        return None
    family = family_of_processor(processor)
    return config if config is None or family is None or config.model_type in family.model_types else None


def _template_source(chat_template: str) -> str:
    if "{{" in chat_template or "{%" in chat_template:
        return chat_template
    try:
        return Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"chat_template={chat_template!r} is neither Jinja nor a readable file: {error}") from error
