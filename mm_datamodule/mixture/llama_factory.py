"""LLaMA-Factory's dataset_info.json."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.options import parse_dataset
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.values import as_boolean, as_choice, as_count, as_mapping, as_text

# Where an entry gives several origins, the first of these counts.
_ORIGINS = ("hf_hub_url", "script_url", "cloud_file_name", "file_name", "ms_hub_url", "om_hub_url")
_SHARED_COLUMNS = {name: name for name in ("system", "tools", "images", "videos", "audios", "chosen", "rejected")}
_SHARED_COLUMNS["kto_tag"] = "rewards"
_COLUMNS = {
    "alpaca": {"prompt": "source", "query": "input", "response": "target", "history": "history", **_SHARED_COLUMNS},
    "sharegpt": {"messages": "messages", **_SHARED_COLUMNS},
    "openai": {"messages": "messages", **_SHARED_COLUMNS},
}
_MESSAGE_KEYS = {"role_tag": "role", "content_tag": "content"}
_ROLES = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}


def recognises(entry: Mapping[str, Any]) -> bool:
    return any(key in entry for key in _ORIGINS)


def parse_entry(name: str, entry: Mapping[str, Any], folder: Path) -> DatasetSpec:
    """Translate an entry. Our own options may stand beside LLaMA-Factory's."""
    rest = {key: value for key, value in entry.items() if value is not None and key != "file_sha1"}
    ranking = as_boolean("ranking", rest.pop("ranking", False))
    options = {"media_dir": folder} | _origin(rest)
    options["columns"] = _columns(rest.pop("formatting", "alpaca"), rest.pop("columns", {}), ranking)
    tags = as_mapping("tags", rest.pop("tags", {}), _MESSAGE_KEYS | _ROLES)
    options["message_keys"] = {ours: tags[tag] for tag, ours in _MESSAGE_KEYS.items() if tags.get(tag)}
    options["roles"] = {as_text(tag, tags[tag]): ours for tag, ours in _ROLES.items() if tags.get(tag)}
    draw = as_count("num_samples", rest.pop("num_samples")) if "num_samples" in rest else None
    return replace(parse_dataset(name, options | rest, folder), draw=draw, ranking=ranking)


def _origin(rest: dict[str, Any]) -> dict[str, Any]:
    """Take the keys that say where the rows are out of `rest`."""
    given = {key: rest.pop(key) for key in _ORIGINS if key in rest}
    split, subset, folder = rest.pop("split", "train"), rest.pop("subset", None), rest.pop("folder", None)
    origin = next(iter(given), "an empty file_name")
    if origin in ("file_name", "cloud_file_name"):
        return {"path": given[origin], "split": None if split == "train" else split}
    if origin != "hf_hub_url":
        raise ConfigError(f"{origin} is not supported. Download the data, and give its file_name.")
    if folder is not None:
        raise ConfigError(f"folder ({folder!r}) is not supported. Download that folder, and give it as file_name.")
    return {"hub": given[origin], "hub_config": subset, "split": split}


def _columns(formatting: Any, written: Any, ranking: bool) -> dict[str, Any]:
    formatting = as_choice("formatting", formatting, _COLUMNS)
    known = [*_COLUMNS["alpaca"], "messages"]
    columns = {key: value for key, value in as_mapping("columns", written, known).items() if value}
    ours = {name: columns[key] for key, name in _COLUMNS[formatting].items() if key in columns}
    # A prompt with no answer is LLaMA-Factory's form for pre-training text.
    if "source" in ours and "target" not in ours and "chosen" not in ours and not ranking:
        ours["text"] = ours.pop("source")
    return ours
