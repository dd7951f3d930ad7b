"""Finds the columns of tokenised rows that have a number for each token, so that they are cut and packed with them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mm_datamodule.sources.fields.meanings import meaning_of
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.conversation import EncodedRow

_KNOWN = {"labels", "attention_mask", "position_ids"}  # these need no deciding


class TokenColumns:
    """Decides once for a whole dataset, since a box of four numbers may happen to be in a row of four tokens."""

    def __init__(self) -> None:
        self._per_token: dict[str, bool] = {}

    def mark(self, row: EncodedRow, others: Iterable[Any]) -> EncodedRow:
        """Name the row's per-token columns. `others` are more rows of the dataset, read only to decide a new column."""
        lengths = {name: length for name, length in _list_lengths(row.fields).items() if name not in row.passed_on}
        tokens = lengths.pop("input_ids", None)
        if new := lengths.keys() - self._per_token.keys() - _KNOWN:
            compared = [_list_lengths(other.fields) for other in (row, *others) if isinstance(other, EncodedRow)]
            for name in new:
                matches = [each[name] == each.get("input_ids") for each in compared if name in each]
                self._per_token[name] = tokens is not None and sum(matches) > len(matches) / 2
        return replace(row, token_fields=tuple(name for name in lengths if self._per_token.get(name)))


def passed_on(stored: Mapping[str, Any], ignore: Iterable[str]) -> dict[str, Any]:
    """Return the ignored columns that a user's own loss may read: weights, and lists of numbers such as masks."""
    names = {name.removeprefix("row.") for name in ignore} - _KNOWN
    ignored = {name: stored[name] for name in sorted(names) if stored.get(name) is not None}
    return {name: value for name, value in ignored.items() if _is_weight(name) or _list_lengths({name: value})}


def _is_weight(name: str) -> bool:
    return meaning_of(name) in ("loss_weight", "weight")


def _list_lengths(fields: Mapping[str, Any]) -> dict[str, int]:
    """Return the length of each field that is one row of numbers, perhaps with a batch axis of 1."""
    lengths = {}
    for name, value in fields.items():
        if isinstance(value, list | tuple) and value:
            row = value[0] if len(value) == 1 and isinstance(value[0], list | tuple) else value
            if row and (is_number(row[0]) or isinstance(row[0], bool | np.bool_)):
                lengths[name] = len(row)
        elif (shape := tuple(getattr(value, "shape", ()))) and shape[:-1] in ((), (1,)):
            lengths[name] = shape[-1]
    return lengths
