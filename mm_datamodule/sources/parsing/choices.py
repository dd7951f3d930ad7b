"""Multiple choice: a row's options as lettered lines, and the option that a number in its answer stands for."""

import re
from collections.abc import Mapping
from itertools import product
from string import ascii_uppercase
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.fields.meanings import BY_TEXT, FROM_0, FROM_1
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import as_text, describe, first_key, first_of, is_missing, structure_in
from mm_datamodule.types.budgets import Limits

_LETTERS = ["".join(letters) for length in (1, 2) for letters in product(ascii_uppercase, repeat=length)]
_LABEL_KEYS, _TEXT_KEYS = ("label", "key"), ("text", "value", "content")
_LABEL = re.compile(r"[A-Za-z]?|[A-Z]{2}|\d{1,3}")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,9})(?:\.0)?", re.ASCII)
_FIRST_NUMBER = {FROM_0: 0, FROM_1: 1}


def read_choices(row: TrackedRow, limits: Limits) -> dict[str, str]:
    """Return the options by their labels, or nothing if the row has none that we can read.

    Options that are one text, such as "a) 38, b) 27", come back under an empty label.
    """
    columns: tuple[str, ...]
    if column := row.column("choices"):
        columns, value = (column,), row[column]
        if isinstance(value, str):
            value = structure_in(value, limits) or {"": value}
    else:
        columns = row.meanings.get("option", ())
        value = [row.get(name) for name in columns]
    labelled = _by_label(value)
    if not labelled or any(isinstance(text, Mapping | list) for text in labelled.values()):
        if column in row.named:
            raise BadSampleError(f"its choices are {describe(value)}. Give a list of texts, or texts by their letters.")
        return {}
    row.read.update(columns)
    choices = {label: _as_option(text) for label, text in labelled.items() if not is_missing(text)}
    bare = {label: re.sub(rf"\A\(?{label} ?[.):]\s*", "", text, flags=re.IGNORECASE) for label, text in choices.items()}
    are_lettered = all(bare[label] not in ("", text) for label, text in choices.items())
    return bare if are_lettered else choices


def _by_label(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple) and not any(isinstance(entry, Mapping) for entry in value):
        return dict(zip(_LETTERS, value, strict=False))
    if isinstance(value, Mapping) and isinstance(texts := first_of(value, _TEXT_KEYS), list):  # as in ARC
        labels = first_of(value, _LABEL_KEYS) or _LETTERS
    elif isinstance(value, Mapping):
        labels, texts = list(value), list(value.values())
    elif isinstance(value, list | tuple) and all(isinstance(entry, Mapping) for entry in value):
        labels = [first_of(entry, _LABEL_KEYS) or letter for entry, letter in zip(value, _LETTERS, strict=False)]
        texts = [entry.get(first_key(entry, _TEXT_KEYS), entry) for entry in value]
    else:
        return {}
    if not isinstance(labels, list) or not all(_LABEL.fullmatch(str(label)) for label in labels):
        return {}
    return dict(zip(map(str, labels), texts, strict=False))


def _as_option(value: Any) -> str:
    return str(value) if isinstance(value, bool) else as_text(value, "a choice").strip()


def as_lines(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{label}. {text}" if label else text for label, text in choices.items())


def are_written_in(question: str, choices: Mapping[str, str]) -> bool:
    """Return whether the question has every option after its label. To mention the options is not enough."""
    return all(text in question for text in choices.values()) and all(
        not label or re.search(rf"\b(?i:{label}) ?[.):]\s*{re.escape(text)}", question)
        for label, text in choices.items()
    )


def as_whole_number(answer: str) -> int | None:
    found = _WHOLE_NUMBER.fullmatch(answer.strip())
    return int(found[1]) if found else None


def readings(answer: str, choices: Mapping[str, str]) -> dict[str, str]:
    """Return what to train on under each way of counting that fits this answer.

    With the choices 2, 4 and 8, the answer 2 gives {from 0: "C", from 1: "B", by text: "2"}.
    """
    found = {BY_TEXT: answer} if answer.strip() in choices.values() else {}
    if (number := as_whole_number(answer)) is not None:
        # An empty option keeps its place in the count.
        labels = _LETTERS if choices.keys() <= set(ascii_uppercase) else list(choices)
        for counting, first in _FIRST_NUMBER.items():
            if 0 <= number - first < len(labels) and labels[number - first] in choices:
                found[counting] = labels[number - first]
    return found
