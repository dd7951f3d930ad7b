"""Building a user's dataset from `class_path` and `init_args`."""

import inspect
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.user_code.code_digest import code_digest, is_plain


def build_dataset(
    class_path: str, init_args: Mapping[str, Any], offered: Mapping[str, Any], cache_dir: Path
) -> tuple[Any, str | None]:
    """Return the dataset and a digest of its code and arguments. It gets those of `offered` that it asks for."""
    try:
        factory = pkgutil.resolve_name(class_path)
        signature = inspect.signature(factory)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"cannot import class_path {class_path!r} ({error}). Write it as module.Class, with the module installed "
            "or on PYTHONPATH."
        ) from error
    arguments = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
    arguments |= init_args
    try:
        signature.bind(**arguments)
    except TypeError as error:
        needs_model = any(name in signature.parameters and name not in arguments for name in offered)
        remedy = "Check `init_args`" + (", and name a model for its tokenizer or processor." if needs_model else ".")
        raise ConfigError(f"{class_path}{signature}: {error}. {remedy}") from error
    # Nothing tells whether an object among the arguments has changed, so then the index is not cached.
    key = code_digest(factory, cache_dir, init_args) if is_plain(init_args) else None
    return factory(**arguments), key
