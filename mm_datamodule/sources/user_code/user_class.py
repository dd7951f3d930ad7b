"""Building a user's dataset from `class_path` and `init_args`."""

import inspect
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.storage.digests import digest

_ROWS_COMPARED = 32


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
    try:
        key = digest(repr((class_path, _code_digests(factory, cache_dir), _described(init_args, cache_dir))))
    except _Uncacheable:
        key = None
    return factory(**arguments), key


def rows_digest(rows: Container, spec: DatasetSpec) -> str:
    """Return a digest of the number of rows, and of some rows from all over the dataset.

    A class may read a folder or a database, so its rows can change while its code and arguments stay the same.
    """
    used = range(len(rows))[spec.skip :][: spec.limit]
    outlines = []
    for row in sorted({*used[:: 1 + len(used) // _ROWS_COMPARED], *used[-1:]}):
        try:
            outlines.append(_outline(rows.read(row)))
        except BadSampleError:
            outlines.append(None)
    return digest(repr((len(rows), outlines)))


def _outline(value: Any) -> Any:
    """Keep a row's text and whole numbers, and of its media and arrays the sizes, which augmentation leaves alone."""
    if isinstance(value, Mapping):
        return [(str(key), _outline(value[key])) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= {int, str}  # as token ids are, of which a row may have thousands
        return list(value) if is_plain else [_outline(entry) for entry in value]
    if isinstance(value, str | int):
        return value
    size = getattr(value, "shape", getattr(value, "size", None))
    return tuple(size) if isinstance(size, tuple) else type(value).__name__


class _Uncacheable(Exception):
    """An edit to the class or to an argument could not be noticed, so the dataset's index must not be cached."""


def _code_digests(factory: Any, cache_dir: Path) -> list[str]:
    """Return digests of the source files of the class and of its bases."""
    files = [getattr(inspect.getmodule(owner), "__file__", None) for owner in getattr(factory, "__mro__", [factory])]
    if not (files[0] and os.path.isfile(files[0])):  # typed into a notebook
        raise _Uncacheable
    return [DataFile.identify(file, cache_dir).digest for file in files if file and os.path.isfile(file)]


def _described(value: Any, cache_dir: Path) -> Any:
    if isinstance(value, Mapping):
        return sorted((repr(key), _described(entry, cache_dir)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return [_described(entry, cache_dir) for entry in value]
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        return str(value), DataFile.identify(os.path.abspath(path), cache_dir).digest if os.path.isfile(path) else None
    if value is None or isinstance(value, int | float):
        return value
    raise _Uncacheable
