"""A digest of a user's function that changes with whatever can be seen to decide its results.

That is its bytecode, defaults and closure, the arguments bound to it, and the globals that it names. The functions,
classes and objects among those are followed in turn, and a string that names a file stands for the file's content too.
An installed library counts by its version. The code is read from memory, so a notebook's functions have a digest, and
editing a comment or another part of the file changes nothing.
"""

import copyreg
import dis
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec, resolve_name
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128

_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages(), site.USER_SITE)
    if folder
)
_MOST_PATHS_TRIED = 1000  # so that a large lookup table does not cost a system call for each entry
_MOST_BYTES, _BYTES_A_VALUE = 2**28, 64  # a function may reach a whole model, which would take minutes to read
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_CLASS_BOOKKEEPING |= {"__annotations__", "__dataclass_fields__", "__orig_bases__"}


def code_digest(function: Any, file_digest: Callable[[str], str] | None = None) -> str | None:
    """Return None if the function reaches something whose state cannot be read, or is too large to."""
    owner = getattr(getattr(function, "func", function), "__module__", None) or ""
    walk = _Walk(owner.partition(".")[0], file_digest)
    try:
        walk.add(function)
    except (_Opaque, RecursionError):
        return None
    return walk.hasher.hexdigest()


class _Opaque(Exception):
    """The state is too large, or an object refuses to be pickled, which is the only general way to ask for it."""


class _Walk:
    def __init__(self, own_package: str, file_digest: Callable[[str], str] | None) -> None:
        self.hasher = xxh3_128()
        self._own_package, self._file_digest = own_package, file_digest
        self._seen: dict[object, tuple[int, Any]] = {}  # each value is kept alive, so that no other takes its id
        self._paths_tried = self._bytes = 0

    def add(self, value: Any, names: Collection[str] = ()) -> None:
        """`names` are those in the code that has reached the value. Of a module, only they count."""
        kind = type(value)
        self._count(_BYTES_A_VALUE)
        self._note(kind.__qualname__)
        if value is None or value is ... or kind in (bool, int, float, complex):
            self._note(repr(value))
        elif kind is bytes:
            self._note(str(len(value)))
            self.hasher.update(value)
        elif kind is str or isinstance(value, os.PathLike):
            self._add_text(str(value))
        elif kind is tuple:
            self._add_all(value)
        elif kind in (set, frozenset):  # their order differs from one process to the next
            self._add_all(sorted(value, key=repr))
        elif (key := (id(value), *(sorted(names) if isinstance(value, ModuleType) else ()))) in self._seen:
            self._note(str(self._seen[key][0]))
        else:
            self._seen[key] = len(self._seen), value
            self._add_object(value, names)

    def _add_object(self, value: Any, names: Collection[str]) -> None:
        if type(value) in (list, dict):
            self._add_all(list(value.items() if isinstance(value, dict) else value))
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._add_named(vars(value), names)
        elif isinstance(value, CodeType):
            self._add_all((value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable))
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._note(value.__qualname__)
            if self._is_own(value.__module__):
                self._add_all(value.__bases__)
                self._add_named(dict(vars(value)), vars(value).keys() - _CLASS_BOOKKEEPING)
        elif isinstance(value, MethodType):
            self._add_all((value.__func__, value.__self__))
        elif isinstance(value, property | cached_property):
            self.add(value.fget if isinstance(value, property) else value.func)
        elif callable(value) and not isinstance(value, BuiltinFunctionType) and hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__)  # as under functools.cache, whose content changes nothing
        elif isinstance(value, classmethod):
            self.add(value.__func__)
        elif hasattr(value, "untyped_storage"):  # a tensor's pickle holds its address
            self._count(8 * value.numel())
            self._add_all((str(value.dtype), value.detach().cpu().double().numpy()))
        else:
            self._add_state(value)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        names = {name for each in _with_inner(code) for name in each.co_names}
        if self._is_own(function.__globals__.get("__name__")):
            self._add_all((code, function.__defaults__, function.__kwdefaults__))
            self._add_named(function.__globals__, names)
            for module in self._own_imports(code, function.__globals__.get("__package__")):
                self.add(module, names)
        else:
            self._note(function.__qualname__)
        for cell in function.__closure__ or ():  # also a library's, since a decorator keeps the user's function there
            try:
                content = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            self.add(content, names)

    def _own_imports(self, code: CodeType, package: str | None) -> Iterator[ModuleType]:
        """Import the user's modules that a function imports as it runs, since it may not have come to that yet."""
        for each in _with_inner(code):
            steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname != "IMPORT_NAME":
                    continue
                with suppress(ImportError, ValueError):  # the function will meet that itself, if it comes here
                    name = resolve_name("." * level.argval + step.argval, package)
                    if self._is_own_package(name.partition(".")[0]):
                        yield __import__(name, fromlist=members.argval or ())

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            raise _Opaque

    def _add_state(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._count(value.nbytes)
        try:
            reducer = copyreg.dispatch_table.get(type(value))  # as for a compiled pattern
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise _Opaque from error
        if isinstance(reduced, str):  # pickled by its name
            self._is_own(getattr(value, "__module__", None))
            self._note(reduced)
        else:
            self._add_all([*reduced[:3], *(list(entries or ()) for entries in reduced[3:5])])

    def _add_named(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        for name in sorted(name for name in names if name in namespace):
            self._note(name)
            self.add(namespace[name], names)

    def _add_all(self, values: Collection[Any]) -> None:
        self._note(str(len(values)))
        for value in values:
            self.add(value)

    def _add_text(self, text: str) -> None:
        self._note(text)
        if self._file_digest and ("." in text or os.sep in text) and self._paths_tried < _MOST_PATHS_TRIED:
            self._paths_tried += 1
            if len(text) < 4096 and "\0" not in text and os.path.isfile(path := os.path.expanduser(text)):
                self._note(self._file_digest(os.path.abspath(path)))

    def _is_own(self, module: str | None) -> bool:
        """Whether a module's code must be followed. If it is a library's, its name and version are added instead."""
        if module not in sys.modules or self._is_own_package(module.partition(".")[0]):
            return True
        package = sys.modules.get(module.partition(".")[0])
        self._note(f"{module} {getattr(package, '__version__', '')}")
        return False

    def _is_own_package(self, package: str) -> bool:
        if package in sys.stdlib_module_names or package == "mm_datamodule":
            return False
        spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
        places = [*(spec.submodule_search_locations or ()), spec.origin or ""] if spec else [""]
        return package in (self._own_package, "__main__") or not places[0].startswith(_LIBRARY_FOLDERS)

    def _note(self, text: str) -> None:
        self.hasher.update(text.encode(errors="surrogatepass") + b"\0")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
