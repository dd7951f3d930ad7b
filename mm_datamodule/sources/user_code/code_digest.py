"""Digests of a user's code, and of some of the rows that it gives, which show much of what the code does not.

Neither follows the code into other modules. For an edit there, the user changes the dataset's `version`.
"""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mm_datamodule.errors import BadSampleError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.text import unsigned

_ROWS_COMPARED = 32
_MOST_PATHS = 1000  # a longer list is taken for data, and not for the names of files to hash
_MOST_NESTING = 16
_CONSTANTS = (str, bytes, int, float, type(None), os.PathLike)


def code_digest(code: Any, cache_dir: Path | None = None, arguments: Any = None) -> str | None:
    """Return a digest of a function's or a class's source text, and of the plain values that are bound to it.

    With a `cache_dir`, a string that names a file stands for its content too. Return None if there is no source text.
    """
    try:
        return digest(ascii([_of_code(code, cache_dir, 0), _of_value(arguments, cache_dir, 0)]))
    except _NoSource:
        return None


def is_plain(value: Any) -> bool:
    """Return whether a value holds no object whose state `code_digest` would miss."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    return all(map(is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _CONSTANTS)


def probed_rows(rows: Container, spec: DatasetSpec) -> list[int]:
    """Return the numbers of some rows from all over the dataset."""
    used = range(len(rows))[spec.skip :][: spec.limit]
    return sorted({*used[:: 1 + len(used) // _ROWS_COMPARED], *used[-1:]})


def rows_digest(rows: Container, spec: DatasetSpec) -> str:
    """Return a digest of the number of rows, and of the probed ones."""
    outlines = []
    for row in probed_rows(rows, spec):
        try:
            outlines.append(_outline(rows.read(row)))
        except BadSampleError:
            outlines.append(None)
    return digest(unsigned(repr((len(rows), outlines))))


def _outline(value: Any) -> Any:
    """Keep a row's text and whole numbers, and of its media and arrays the sizes, which augmentation leaves alone."""
    if isinstance(value, Mapping):
        return [(str(key), _outline(value[key])) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= {int, str}  # as token ids are, of which a row may have thousands
        return list(value) if is_flat else [_outline(entry) for entry in value]
    if isinstance(value, str | int):
        return value
    size = getattr(value, "shape", getattr(value, "size", None))
    return tuple(size) if isinstance(size, tuple) else type(value).__name__


class _NoSource(Exception):
    """The code was typed into a prompt that keeps no text."""


def _of_code(code: Any, cache_dir: Path | None, depth: int) -> Any:
    of_value = partial(_of_value, cache_dir=cache_dir, depth=depth + 1)
    if isinstance(code, partial):
        return _of_code(code.func, cache_dir, depth), of_value(code.args), of_value(code.keywords)
    if inspect.ismethod(code):
        return _of_code(code.__func__, cache_dir, depth), of_value(getattr(code.__self__, "__dict__", None))
    if inspect.isclass(code):
        files = [_module_digest(base) for base in code.__mro__]
        if files[0] is None:
            raise _NoSource
        return code.__qualname__, files
    if hasattr(code, "__wrapped__") and not inspect.isfunction(code):  # as under functools.cache
        return _of_code(code.__wrapped__, cache_dir, depth)
    if not inspect.isfunction(code):  # an object with __call__, whose class may have no file in a notebook
        call = type(code).__call__
        source = _of_code(call, cache_dir, depth) if inspect.isfunction(call) else type(code).__qualname__
        return source, _module_digest(type(code)), of_value(getattr(code, "__dict__", None))
    try:
        text, bound = inspect.getsource(code.__code__), inspect.getclosurevars(code)
    except (OSError, ValueError):
        raise _NoSource from None
    # Other globals are left to the file's text, since a list or a dict may fill as the code runs.
    named = {name: value for name, value in bound.globals.items() if isinstance(value, _CONSTANTS)}
    values = of_value([named, bound.nonlocals, code.__defaults__, code.__kwdefaults__])
    return text, _module_digest(code), values


def _of_value(value: Any, cache_dir: Path | None, depth: int) -> Any:
    if isinstance(value, str | os.PathLike):
        if cache_dir and os.path.isfile(path := os.path.expanduser(value)):
            return str(value), DataFile.identify(os.path.abspath(path), cache_dir).digest
        return unsigned(str(value))
    if isinstance(value, _CONSTANTS):
        return value
    if depth < _MOST_NESTING and (inspect.isfunction(value) or isinstance(value, partial)):
        with suppress(_NoSource):  # as a library's compiled or generated function has none
            return _of_code(value, cache_dir, depth)
    if depth < _MOST_NESTING and isinstance(value, Mapping | list | tuple | set | frozenset):
        cache_dir = cache_dir if len(value) <= _MOST_PATHS else None
        entries = value.items() if isinstance(value, Mapping) else value
        described = [_of_value(entry, cache_dir, depth + 1) for entry in entries]
        return described if isinstance(value, list | tuple) else sorted(map(ascii, described))
    return type(value).__qualname__, str(getattr(value, "name_or_path", ""))  # a tokenizer or a model has that name


def _module_digest(code: Any) -> str | None:
    file = getattr(inspect.getmodule(code), "__file__", None)
    return digest(np.fromfile(file, np.uint8)) if file and os.path.isfile(file) else None
