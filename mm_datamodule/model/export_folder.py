"""Writing a model into a folder, so that the folder loads as that model alone and no earlier one is lost."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.encoding.pretrained import adapter_base
from mm_datamodule.errors import ConfigError
from mm_datamodule.storage.files import is_url

_CONFIGS = ("config.json", "adapter_config.json")  # a folder that has neither does not load
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*")
_PROCESSOR = (
    "*processor_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "chat_template.*",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)


def check_folder(folder: str, model_name: str) -> None:
    """Make the folder, and refuse one that holds the model from which the exported one was made."""
    if is_url(folder):
        raise ConfigError(f"A model can be exported only to a local folder, and not to {folder}.")
    base, _ = adapter_base(model_name) or (model_name, {})
    if Path(folder).resolve() in (Path(model_name).resolve(), Path(base).resolve()):
        raise ConfigError(
            f"{folder} holds the model that this one starts from, which its checkpoints and adapters need. Export to "
            "another folder."
        )
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"Nothing can be exported to {folder}: {error.strerror}.") from error


def zipped_processor(save: Callable[[str], object]) -> Tensor:
    """Return the files that `save` writes to a folder as the bytes of a zip archive, which a checkpoint can hold."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        save(folder)
        archive = Path(shutil.make_archive(os.path.join(other, "processor"), "zip", folder)).read_bytes()
    return torch.frombuffer(bytearray(archive), dtype=torch.uint8)


def write_model(folder: str, model: Any, processor: Tensor | None, weights: Mapping[str, Tensor] | None = None) -> str:
    """Save a model, or its adapter, with a zipped processor. Return a sentence on any model that was there before.

    The folder may also hold logs and checkpoints, or be a mount point, so it is not replaced as a whole. The files are
    written beside their places and then moved in, the config last.
    """
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
        if processor is not None:
            zipfile.ZipFile(io.BytesIO(processor.cpu().numpy().tobytes())).extractall(staging)
        # New rows of the embeddings are in the adapter, and peft would add the whole tables.
        has_tokens = any(getattr(one, "trainable_token_indices", None) for one in _adapter_configs(model))
        model.save_pretrained(staging, state_dict=weights, **{"save_embedding_layers": False} if has_tokens else {})
        if _adapter_configs(model):
            Path(staging, "generation_config.json").write_text(model.generation_config.to_json_string())
        names = sorted(os.listdir(staging), key=lambda name: name in _CONFIGS)
        earlier = _move_aside(Path(folder), names)
        for name in names:
            Path(staging, name).rename(Path(folder, name))
    return f" The model that was there is now in {earlier}." if earlier else ""


def _adapter_configs(model: Any) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def _move_aside(folder: Path, new_names: Iterable[str]) -> Path | None:
    """Move every file that would be overwritten, or be loaded with the new model, into a new subfolder."""
    files = _matching(folder, (*_CONFIGS, *_WEIGHTS, *_PROCESSOR, "generation_config.json", *new_names))
    if not files:
        return None
    aside = next(path for number in count(1) if not (path := folder / f"previous-{number}").exists())
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    return aside


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in folder.glob(pattern)))
