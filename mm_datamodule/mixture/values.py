"""Readers for an option's value, whether it comes from Python or as typed in a file."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.document import Unquoted
from mm_datamodule.types.checks import is_number

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?((0|[1-9](_?\d)*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known word, or lists them."""
    words = {word.lower(): word for word in sorted(known)}
    if nearest := difflib.get_close_matches(wrong.lower(), words, n=1):
        return f" Did you mean {words[nearest[0]]!r}?"
    listed = ", ".join(list(words.values())[:30]) + (", ..." if len(words) > 30 else "")
    return f" Choose from: {listed}." if words else ""


def as_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be text, not {value!r:.200}.")
    return str(value)


def as_choice(key: str, value: Any, choices: Collection[str]) -> str:
    text = as_text(key, value).strip().lower()
    if text not in choices:
        raise ConfigError(f"{key} cannot be {value!r}.{suggest(text, choices)}")
    return text


def as_number(value: Any) -> Any:
    """The number that this text spells. Any other value comes back as it is."""
    if not isinstance(value, str) or not _NUMBER.fullmatch(value.strip()):
        return value
    return float(value) if set(value) & set(".eE") else int(value)


def as_loss_weight(value: Any) -> float | None:
    """Read a number from 0 up to the largest that float32 holds, also from text. Any other value gives None."""
    number = as_number(value)
    return float(number) if is_number(number) and 0 <= number < 3e38 else None


def as_count(key: str, value: Any, least: int = 1) -> int:
    # In much of the world, 10.000 is ten thousand.
    grouped = isinstance(value, str) and re.fullmatch(r"\d+[.,]\d{3}", value)
    number = as_number(value)
    if grouped or not is_number(number) or number % 1 or number < least:
        raise ConfigError(f"{key} must be a whole number of at least {least}, in plain digits, not {value!r:.200}.")
    return int(number)


def as_boolean(key: str, value: Any) -> bool:
    truth = BOOLEANS.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(truth, bool):
        raise ConfigError(f"{key} must be true or false, not {value!r:.200}.")
    return truth


def as_mapping(key: str, value: Any, known: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a mapping of `key: value` pairs, not {value!r:.200}.")
    mapping = {str(name): inner for name, inner in value.items()}
    if known is not None:
        known = set(known)
        for name in mapping:
            if name not in known:
                raise ConfigError(f"{key} has the unknown key {name!r}.{suggest(name, known)}")
    return mapping


def infer_types(value: Any, booleans: Mapping[str, bool] = BOOLEANS) -> Any:
    """Read numbers and booleans in a value whose types no option fixes."""
    if isinstance(value, Unquoted):
        return booleans.get(value.lower(), as_number(str(value)))
    if type(value) is dict:
        return {key: infer_types(inner, booleans) for key, inner in value.items()}
    if type(value) is list:
        return [infer_types(inner, booleans) for inner in value]
    return value
