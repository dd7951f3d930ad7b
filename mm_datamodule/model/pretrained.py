"""Loading a transformers model for training, with parts of it frozen or with LoRA adapters."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mm_datamodule.encoding.pretrained import adapter_base, load_model, model_class
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.attention import use_packed_attention
from mm_datamodule.model.mapped import cast_on_first_use, cast_to_float32, put_off_cast, without_casts
from mm_datamodule.model.parts import parameters_of
from mm_datamodule.model.rotary import keep_rotary_frequencies
from mm_datamodule.model.vocabulary import grow_embeddings, rows_in_adapter


def load_for_training(
    name: str, model_kwargs: Mapping[str, Any], freeze: Sequence[str], lora: Mapping[str, Any] | None, recompute: bool
) -> Any:
    """Load a model, or the base of an adapter's folder with that adapter ready to train further."""
    adapter = adapter_base(name)
    if (adapter or lora is not None) and find_spec("peft") is None:  # now, and not after the weights are downloaded
        raise ConfigError('LoRA needs peft: pip install "mm-datamodule[lora]"')
    base, where = adapter or (name, {})
    # AdamW's small updates are lost in the half precision that most models are stored in.
    options = {"dtype": torch.float32, **where, **model_kwargs}
    is_cast_later = model_kwargs.keys().isdisjoint(("dtype", "torch_dtype", "device_map", "quantization_config"))
    # Weights that the files lack must be the same on every rank and resume.
    with torch.random.fork_rng(devices=[]), without_casts() if is_cast_later else nullcontext():
        torch.default_generator.manual_seed(0)
        model = load_model(base, **options)
    if is_cast_later:
        put_off_cast(model)
    use_packed_attention(model)
    keep_rotary_frequencies(model)
    if recompute:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if adapter:
        model = _with_saved_adapter(model, name, lora or {})
    elif lora is not None:
        model = _with_new_adapter(model, lora)
        # The exported adapter must find this very base, from any working folder.
        config = model.peft_config["default"]
        config.revision = options.get("revision")
        if Path(name).is_dir():
            config.base_model_name_or_path = str(Path(name).absolute())
    use_packed_attention(model)  # peft's wrapper is now what gets each batch first
    freeze_parts(model, freeze)
    cast_on_first_use(model)
    return model.train()


def without_weights(
    config: Any, dtype: Any, freeze: Sequence[str], lora: Mapping[str, Any] | None, recompute: bool
) -> Any:
    """Build on the meta device what `load_for_training` would load."""
    kind, config = model_class(config), copy.deepcopy(getattr(config, "thinker_config", config))
    # A config whose class is not transformers' own was loaded with the user's consent to run its repository's code.
    trusted = not type(config).__module__.startswith("transformers.")
    build = partial(kind.from_config, trust_remote_code=trusted) if hasattr(kind, "from_config") else kind._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype)
        model.gradient_checkpointing = recompute
        if lora is not None:
            model = _with_new_adapter(model, {**lora, "init_lora_weights": True})  # other ways read the weights
    freeze_parts(model, freeze)
    return model


def freeze_parts(model: Any, parts: Sequence[str]) -> None:
    for part in parts:
        for parameter in parameters_of(model, part, "freeze"):
            parameter.requires_grad_(False)


def routed_experts(model: Any) -> list[str]:
    """Return the names of the parameters in which a mixture of experts keeps a matrix for each expert."""
    in_decoder = set(model.get_decoder().modules())
    return [
        name
        for path, module in model.named_modules()
        if module in in_decoder and "Expert" in type(module).__name__
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.ndim == 3
    ]


def _cast_if_copied(model: Any, config: Any) -> None:
    """Only a plain adapter starts from nothing in its base's weights."""
    copies = any(getattr(config, name, None) for name in ("use_dora", "modules_to_save", "trainable_token_indices"))
    if copies or getattr(config, "init_lora_weights", None) not in (True, False, "gaussian"):
        cast_to_float32(model)


def _with_new_adapter(model: Any, options: Mapping[str, Any]) -> Any:
    import peft

    in_decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module in in_decoder]
    targets = {"target_modules": linear}
    if options.keys().isdisjoint({"target_modules", "target_parameters"}) and (experts := routed_experts(model)):
        targets["target_parameters"] = experts
    try:
        config = peft.LoraConfig(**targets | dict(options))
        _cast_if_copied(model, config)
        return peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        remedy = " To leave the routed experts out, add target_parameters: []." * ("target_parameters" in targets)
        raise ConfigError(f"lora={dict(options)!r}: {error}{remedy}") from error


def _with_saved_adapter(model: Any, folder: str, lora: Mapping[str, Any]) -> Any:
    import peft
    from transformers import GenerationConfig

    config = peft.PeftConfig.from_pretrained(folder)
    try:
        asked = dataclasses.replace(config, **lora)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"lora={dict(lora)!r}: {error}") from error
    if differing := [name for name in lora if getattr(asked, name) != getattr(config, name)]:
        raise ConfigError(
            f"lora has {differing[0]}={lora[differing[0]]!r}, but the adapter in {folder} has "
            f"{getattr(config, differing[0])!r:.80}. To go on training that adapter, take lora out. For a new one on "
            f"top of it, start from `mm-datamodule export {folder} FOLDER --merge`."
        )
    _cast_if_copied(model, config)
    grow_embeddings(model, rows_in_adapter(model, config, peft.load_peft_weights(folder, device="cpu")))
    if Path(folder, "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder, config=config, is_trainable=True, torch_device="cpu")
