"""From a registry entry in our own keys to a `DatasetSpec`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.filters import Filter, parse_filters
from mm_datamodule.mixture.paths import as_pattern
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.mixture.values import (
    as_boolean,
    as_choice,
    as_count,
    as_loss_weight,
    as_mapping,
    as_number,
    as_text,
    infer_types,
)
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import ImageBudget, Limits, VideoBudget

ORIGINS = ("path", "hub", "dataset", "class_path")
_ROLES = ("system", "user", "assistant", "tool", "function_call")


def parse_dataset(name: str, entry: Mapping[str, Any], folder: Path) -> DatasetSpec:
    """Validate an entry. Its relative paths start at `folder`, and an option that is null is unset."""
    readers = _readers(folder)
    written = as_mapping("the entry", entry, readers)
    options = {key: readers[key](key, value) for key, value in written.items() if value is not None}
    origins = [key for key in ORIGINS if key in options]
    if len(origins) != 1:
        raise ConfigError(
            f"to say where its rows are, it needs exactly one of {', '.join(ORIGINS)}, but has "
            f"{' and '.join(origins) or 'none'}."
        )
    for key, needed in (("hub_config", "hub"), ("rows_key", "path"), ("init_args", "class_path")):
        if key in options and needed not in options:
            raise ConfigError(f"{key} has no effect without {needed}. Remove it.")
    for key, plural in (("prefix", "prefixes"), ("system_prompt", "system_prompts")):
        if isinstance(options.get(key), tuple):
            options[plural] = options.pop(key)
    spec = DatasetSpec(name=name, **options)
    if spec.min_length and spec.max_length and spec.min_length > spec.max_length:
        raise ConfigError(f"min_length ({spec.min_length}) is above max_length ({spec.max_length}), so no row is left.")
    return spec


def is_dataset(value: Any) -> bool:
    """Whether this is an object that gives rows, and not a path or an entry."""
    if isinstance(value, str | bytes | type):
        return False
    if isinstance(value, Mapping):
        return hasattr(value, "column_names")  # Hugging Face's DatasetDict
    if isinstance(value, list | tuple):
        return any(isinstance(row, Mapping) for row in value)
    return hasattr(value, "__getitem__") or hasattr(value, "__iter__")


def _readers(folder: Path) -> dict[str, Callable[[str, Any], Any]]:
    return {
        "path": partial(_paths, folder=folder),
        "hub": _word,
        "hub_config": _word,
        "dataset": _dataset,
        "class_path": _class_path,
        "init_args": lambda key, value: infer_types(as_mapping(key, value)),
        "media_dir": partial(_path, folder=folder),
        "version": _word,
        "rows_key": _word,
        "split": _word,
        "skip": partial(as_count, least=0),
        "limit": as_count,
        "subset": partial(as_choice, choices=("random", "head")),
        "columns": _renaming,
        "roles": _roles,
        "message_keys": partial(_renaming, known=("role", "content")),
        "ignore": _names,
        "keep": _names,
        "group_by": _word,
        "exclude": partial(_files, folder=folder),
        "prefix": _texts,
        "suffix": as_text,
        "system_prompt": _texts,
        "transform": UserFunction,
        "augment": UserFunction,
        "filters": _filters,
        "min_length": partial(as_count, least=0),
        "max_length": as_count,
        "loss_weight": _weight,
        "special_tokens": partial(as_choice, choices=("auto", "all", "none")),
        "end_token": partial(as_choice, choices=("auto", "none")),
        "boxes": _box_format,
        "allow_urls": as_boolean,
        "is_video": as_boolean,
        "image": partial(_budget, kind=ImageBudget),
        "video": partial(_budget, kind=VideoBudget),
        "limits": partial(_budget, kind=Limits),
    }


def _word(key: str, value: Any) -> str:
    text = as_text(key, value)
    if not text.strip() or "\0" in text:
        raise ConfigError(f"{key} cannot be {text!r}. Give it a name that is not blank and has no NUL character.")
    return text


def _weight(key: str, value: Any) -> float:
    if (weight := as_loss_weight(value)) is None:
        raise ConfigError(f"{key} must be a number of at least 0, not {value!r:.200}.")
    return weight


def _texts(key: str, value: Any) -> str | tuple[str, ...]:
    """Read a text, or a list of texts to choose from, in which null stands for none."""
    if not isinstance(value, list | tuple):
        return as_text(key, value)
    if not (texts := tuple("" if text is None else as_text(f"each {key}", text) for text in value)):
        raise ConfigError(f"{key} is an empty list. Give some texts to choose from, or remove it.")
    return texts if len(texts) > 1 else texts[0]


def _path(key: str, value: Any, folder: Path) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return as_pattern(_word(key, "." if key == "media_dir" and text == "" else text), folder)


def _files(key: str, value: Any, folder: Path) -> tuple[str, ...]:
    paths = _paths(key, value, folder)
    return (paths,) if isinstance(paths, str) else paths


def _paths(key: str, value: Any, folder: Path) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(_path(key, one, folder) for one in value)
    return _path(key, value, folder)


def _dataset(key: str, value: Any) -> Any:
    if not is_dataset(value):
        raise ConfigError(
            f"{key} must be a Dataset object, not {value!r:.200}. "
            "Use `path` for files, `hub` for a Hugging Face name, or `class_path` for a class."
        )
    return value


def _class_path(key: str, value: Any) -> str:
    text = as_text(key, value)
    if "." not in text or not all(part.isidentifier() for part in text.split(".")):
        raise ConfigError(f"{key} must be a module and a class, as in my_package.data.Charts, not {text!r}.")
    return text


def _renaming(key: str, value: Any, known: tuple[str, ...] | None = None) -> dict[str, str]:
    return {ours: _word(f"{key}.{ours}", theirs) for ours, theirs in as_mapping(key, value, known).items()}


def _names(key: str, value: Any) -> tuple[str, ...]:
    """Read a list of names, or one alone. A table's unnamed column has the empty name."""
    return tuple(as_text(key, name) for name in (value if isinstance(value, list | tuple | set) else [value]))


def _roles(key: str, value: Any) -> dict[str, str]:
    return {theirs: as_choice(f"{key}.{theirs}", ours, _ROLES) for theirs, ours in as_mapping(key, value).items()}


def _filters(key: str, value: Any) -> tuple[Filter, ...]:
    # `lang: no` is Norwegian.
    return parse_filters(infer_types(as_mapping(key, value), {"true": True, "false": False}))


def _box_format(key: str, value: Any) -> BoxFormat:
    readers: dict[str, Callable[[str, Any], Any]] = dict.fromkeys(("name", "box", "point"), as_text)
    readers |= {
        "scale": lambda _, scale: as_number(scale),
        "drawn_on": partial(as_choice, choices=("stored", "upright")),
    }
    given = as_mapping(key, value, readers)
    return BoxFormat(**{name: readers[name](f"{key}.{name}", own) for name, own in given.items() if own is not None})


def _budget(key: str, value: Any, kind: type[ImageBudget | VideoBudget | Limits]) -> Any:
    if isinstance(value, kind):
        return value
    by_type: dict[Any, Any] = {int: as_count, int | None: as_count, bool | None: as_boolean}
    readers = {field.name: by_type.get(field.type) for field in fields(kind)}
    numbers = {
        name: read(f"{key}.{name}", number) if (read := readers[name]) else as_number(number)
        for name, number in as_mapping(key, value, readers).items()
        if number is not None
    }
    return kind(**numbers)
