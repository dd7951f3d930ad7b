"""Reading a row's values, whatever types they were saved with."""

import ast
import re
import reprlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.fields.vocabulary import TAG
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.class_label import class_name
from mm_datamodule.types.text import yaml_list

# Python's json module and pandas write these for a missing value, though JSON has no such words.
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)
_WEIGHT_KEY = re.compile(rb'"(?:loss_weight|loss_scale|sample_weight|example_weight|weight)"\s*:\s*\Z')
# numpy prints no commas, and Python would join ['a' 'b'] into one string. This finds the gaps outside strings.
_VALUE_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}\d])(\s+(?=['"{\[\d-]))?""", re.DOTALL)
_MARKS = ("role", "from", "type")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_missing(value: Any) -> bool:
    """Return whether a value is null, NaN, blank or empty, which is how tables and JSON say that there is none."""
    if isinstance(value, str):
        return not value or value.isspace()
    if value is None:
        return True
    if isinstance(value, (list, dict, tuple, bytes)):
        return not value
    return isinstance(value, float) and value != value


def is_nan(value: Any) -> bool:
    """Tell NaN from the other missing values, since as a weight it is a fault. It may be spelt as text."""
    return value == "NaN" if isinstance(value, str) else isinstance(value, float) and value != value


def first_of(mapping: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Return the first value under `keys` that is not missing, or None."""
    for key in keys:
        if key in mapping and not is_missing(value := mapping[key]):
            return value
    return None


def first_key(mapping: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """Return the first of `keys` whose value is not missing."""
    for key in keys:
        if key in mapping and not is_missing(mapping[key]):
            return key
    return None


def as_flag(value: Any) -> bool | None:
    """Read true, false, 1 or 0, also from text. Any other value gives None."""
    return _FLAGS.get(str(value).strip().lower())


def describe(value: Any) -> str:
    return "null" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"


def as_text(value: Any, what: str) -> str:
    """Return the value as text. A number is accepted, since counts and years are often saved so."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if is_number(value):
        return str(class_name(value))
    raise BadSampleError(f"{what} is {describe(value)}, not text.")


def texts_in(value: Any, *, numbers: bool = False) -> list[str]:
    """Return the texts that are not blank within a value, at any depth. Keys, roles and types do not count."""
    if isinstance(value, str):
        return [] if is_missing(value) else [value]
    if not numbers and type(value[0] if type(value) is list and value else value) in (int, float):
        return []  # spares a walk over embeddings and token ids
    if isinstance(value, list | tuple | Mapping):
        entries = [value[key] for key in value if key not in _MARKS] if isinstance(value, Mapping) else value
        return [text for entry in entries for text in texts_in(entry, numbers=numbers)]
    return [str(value)] if numbers and is_number(value) and not is_missing(value) else []


def is_within(text: str, others: Sequence[str]) -> bool:
    """Return whether one of the others holds this text, however either is spaced and wherever it has media tags."""
    return (
        text in others or any(text in other for other in others) or any(_bare(text) in _bare(other) for other in others)
    )


def _bare(text: str) -> str:
    return "".join(TAG.sub("", text).split())


def in_yaml(text: str) -> str:
    """Write a name so that it can be pasted into a registry."""
    return yaml_list([text])[1:-1]


def structure_in(text: str, limits: Limits) -> Any:
    """Parse a list or an object that is written as JSON, or as Python or numpy print it. Other text gives None."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    with suppress(BadSampleError):
        return parse_json(text.encode(errors="surrogatepass"), limits)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(_VALUE_AND_GAP.sub(lambda found: found[1] + ("," if found[2] else ""), text))
        return value if isinstance(value, list | dict) else None
    return None


def from_json_text(value: Any, limits: Limits, what: str) -> Any:
    """Parse the value if it is text, since tables often hold lists and objects as JSON."""
    return parse_json(value.encode(errors="surrogatepass"), limits, what) if isinstance(value, str) else value


def as_records(value: Any, limits: Limits, what: str) -> list[Mapping[str, Any]]:
    """Return the value as a list of objects. Hugging Face's Sequence type stores one as an object of lists."""
    value = from_json_text(value, limits, what)
    if not isinstance(value, (list, tuple)):
        if not isinstance(value, Mapping):
            raise BadSampleError(f"{what} is {describe(value)}, not a list.")
        columns = value.values()
        if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
            return [dict(zip(value, entries, strict=True)) for entries in zip(*columns, strict=True)]
        return [value]
    records = []
    for entry in value:
        if type(entry) is not dict:
            if isinstance(entry, str) and entry.lstrip().startswith("{"):
                entry = from_json_text(entry, limits, what)
            if not isinstance(entry, Mapping):
                raise BadSampleError(f"{what} holds {describe(entry)}, but each entry must be an object.")
        records.append(entry)
    return records


def parse_json(text: bytes, limits: Limits, what: str = "the row") -> Any:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            value = orjson.loads(_STRING_OR_NAN.sub(_as_valid_json, text.removeprefix(BOM_UTF8)))
        except orjson.JSONDecodeError as error:
            if "depth" in error.msg:
                raise _too_deep(what, limits) from None
            if "UTF-8" in error.msg:
                raise BadSampleError(f"{what} is not UTF-8 text. Save the file as UTF-8.") from None
            near = error.doc[max(0, error.pos - 20) : error.pos + 20]
            raise BadSampleError(f"{what} is not valid JSON: {error.msg}, near {near!r}.") from None
    if text.count(b"{") + text.count(b"[") > limits.max_nesting:
        _check_nesting(value, limits, what)
    return value


def _as_valid_json(found: re.Match[bytes]) -> bytes:
    """Turn NaN and Infinity into null. As a weight they become text instead, which is then refused."""
    if found[1]:
        return found[1]
    is_weight = _WEIGHT_KEY.search(found.string, max(found.start() - 40, 0), found.start())
    return b'"%s"' % found[0] if is_weight else b"null"


def _check_nesting(value: Any, limits: Limits, what: str) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(int(limits.max_nesting)):
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return
    raise _too_deep(what, limits)


def _too_deep(what: str, limits: Limits) -> BadSampleError:
    return BadSampleError(f"{what} is nested more deeply than limits.max_nesting={limits.max_nesting} allows.")
