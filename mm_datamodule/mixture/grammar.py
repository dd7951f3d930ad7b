"""Splitting `charts*2+chat#10` into its parts.

Names and paths may hold `+`, `*` and `#` themselves, so the longest text that names something is taken as a name.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.paths import absolute, as_pattern, exists, matches
from mm_datamodule.mixture.values import suggest
from mm_datamodule.storage.files import is_url

_MODIFIER = re.compile(r"([*#])\s*(-?(?:\d{1,18}(?:\.\d{1,18})?|\.\d{1,18}))\Z", re.ASCII)
_MOST_PIECES = 64  # of one name, path or URL, between its `+` signs
_LOOKS_LIKE_A_PATH = re.compile(r"^[./~]|/|\.[A-Za-z]+$")
_LOOKS_LIKE_A_HUB_NAME = re.compile(r"[\w-]+/[\w-]+(\.\d[\w-]*)*")  # a dot only in a version, as in OpenHermes-2.5


@dataclass(frozen=True, kw_only=True)
class Part:
    """What stands between two `+`."""

    name: str  # of a registry entry; or, for a bare path, its absolute location
    is_path: bool = False
    repeats: int = 1
    percents: tuple[Decimal, ...] = ()  # the `#` subsets, as they follow one another


def parse_expression(expression: str, names: Collection[str], folder: Path) -> list[Part]:
    """The parts of an expression over these registry names. Bare paths start at `folder`."""
    pieces = expression.split("+")
    parts, start = [], 0
    while left := len(pieces) - start:
        # A name has few `+` in it, and trying every length would be quadratic.
        ahead = pieces[start : start + _MOST_PIECES]
        for count in sorted({len(ahead), *range(1, min(left, 8))}, reverse=True):
            if part := _parse_part("+".join(ahead[:count]), names, folder):
                break
        else:
            if not is_url(ahead[0].strip()):
                raise ConfigError(_explain_unknown(ahead[0].strip(), expression, names, folder))
            part, count = _parse_url(ahead, names, folder)
        parts.append(part)
        start += count
    return parts


def _readings(text: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each way to read the text as a name and modifiers, longest name first."""
    stem = text.strip()
    modifiers: list[tuple[str, str]] = []
    yield stem, modifiers
    while found := _MODIFIER.search(stem):
        stem, modifiers = stem[: found.start()].rstrip(), [(found[1], found[2]), *modifiers]
        yield stem, modifiers


def _parse_part(text: str, names: Collection[str], folder: Path) -> Part | None:
    readings = list(_readings(text))
    for stem, modifiers in readings:
        if stem in names:
            return _modified(Part(name=stem), modifiers, text)
    for stem, modifiers in readings:
        # `chat*` is a slip of the hand, not a glob for whatever lies in the working directory.
        may_be_glob = stem is readings[-1][0] and _LOOKS_LIKE_A_PATH.search(stem)
        if not is_url(stem) and (matches if may_be_glob else exists)(stem, folder):
            return _modified(Part(name=as_pattern(stem, folder), is_path=True), modifiers, text)
    return None


def _parse_url(pieces: list[str], names: Collection[str], folder: Path) -> tuple[Part, int]:
    """A URL cannot be looked up cheaply, so it runs on until something else starts."""
    count = 1
    while count < len(pieces) and not (is_url(pieces[count].strip()) or _parse_part(pieces[count], names, folder)):
        count += 1
    text = "+".join(pieces[:count])
    *_, (stem, modifiers) = _readings(text)
    return _modified(Part(name=stem, is_path=True), modifiers, text), count


def _modified(part: Part, modifiers: list[tuple[str, str]], text: str) -> Part:
    for sign, digits in modifiers:
        number = Decimal(digits)
        if sign == "#":
            if not 0 < number <= 100:
                raise ConfigError(
                    f"In {text.strip()!r}, `#` takes a percentage above 0 and up to 100, not {digits}. "
                    "To take a number of rows, set `limit` on the dataset."
                )
            part = replace(part, percents=(*part.percents, number) if number < 100 else part.percents)
        elif number < 1 or number % 1:
            raise ConfigError(
                f"In {text.strip()!r}, `*` takes a whole number of at least 1, not {digits}. "
                "For one and a half times `a`, write a+a#50."
            )
        else:
            part = replace(part, repeats=part.repeats * int(number))
    return part


def _explain_unknown(text: str, expression: str, names: Collection[str], folder: Path) -> str:
    *_, (stem, _) = _readings(text)
    if not stem:
        return f"A name is missing in the mixture {expression!r}. Write it like charts*2+chat#10."
    first = re.split(r"[*#,@\s]", stem)[0]
    if first != stem and stem[len(first)] == "@" and (first in names or not _LOOKS_LIKE_A_PATH.search(stem)):
        return f"{stem!r}: VILA's name@tag slices are not supported. Use {first}#50 for half of the rows, or `filters`."
    if first != stem and first in names:
        return (
            f"{text!r} has {stem[len(first) :]!r} after the name {first!r}. "
            "Join names with `+`, repeat with `*3`, and keep 10 percent with `#10`."
        )
    message = f"No dataset or mixture is named {stem!r}"
    if text != expression.strip():
        message += f" (in {expression!r})"
    if "\0" not in stem and (_LOOKS_LIKE_A_PATH.search(stem) or not names):
        message += f", and no file matches {absolute(stem, folder)}"
    remedy = suggest(stem, names) or " Give the path of a data file, or a `registry` that has the name."
    if _LOOKS_LIKE_A_HUB_NAME.fullmatch(stem):
        remedy += f" For a dataset on the Hugging Face Hub, give it an entry in the `registry`, with `hub: {stem}`."
    return f"{message}.{remedy}"
