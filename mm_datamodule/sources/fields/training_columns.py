"""Columns that say how a row is to be trained on: weights, ratings, and the two sides of a preference pair."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

from mm_datamodule.errors import BadSampleError
from mm_datamodule.mixture.values import as_loss_weight
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import as_flag, describe, is_missing, is_nan
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.types.notices import Notice

WEIGHT_COLUMNS = ("loss_weight", "loss_scale", "sample_weight", "weight")
RATING_COLUMNS = ("label", "kto_tag")
_SUBJECT = r"(?:response|answer|completion|output|message|conversation|text|image|video|audio)s?"
_SIDE = "(?:chosen|rejected|dispreferred|non_preferred)"
_PREFERENCE = re.compile(
    rf"{_SIDE}(?:_{_SUBJECT})?|{_SUBJECT}_{_SIDE}|negative_(?:response|answer|messages)", re.IGNORECASE
)
_OF_A_SIDE = re.compile(r"(?:chosen|rejected)_(?:tools|objects|system)")
_BARE_WEIGHT = Notice(
    "its column 'weight' multiplies its loss. If that is meant, set `columns: {loss_weight: weight}`, and otherwise "
    "`ignore: [row.weight]`."
)


def read_training_columns(row: TrackedRow, *, takes_pairs: bool) -> float:
    """Return the row's loss weight. Unless it `takes_pairs`, refuse a row that ranks answers."""
    weights, answers = _among(tuple(row))
    if answers and not takes_pairs:
        _refuse_preferences(row, answers)
    return read_weight(row, weights) if weights else 1.0


def read_weight(row: TrackedRow, columns: Sequence[str]) -> float:
    """Return the product of the weights in these columns."""
    product = 1.0
    for column in columns:
        if is_missing(value := row[column]) and not is_nan(value):
            continue
        row.read.add(column)
        if (weight := as_loss_weight(value) if (flag := as_flag(value)) is None else float(flag)) is None:
            row.refuse(
                f"its {column} is {describe(value)}, and a weight must be a number of at least 0.", "row", column
            )
        elif weight != 1:
            row.notices += [_BARE_WEIGHT] * (column == "weight" and weight > 0)
            product *= weight
    return product


def side_columns(row: TrackedRow, side: Literal["chosen", "rejected"]) -> dict[str, str]:
    """Return the columns of one side of a pair, by what they hold: "answer", or a usual name such as "images"."""
    found: dict[str, str] = {}
    for column, holds in _of_side(tuple(row), side):
        if not is_missing(row[column]) and not isinstance(row[column], bool):
            found.setdefault(holds, column)
    return found


@lru_cache(maxsize=1024)
def _of_side(columns: tuple[str, ...], side: str) -> list[tuple[str, str]]:
    found = []
    for column in sorted([*_among(columns)[1], *filter(_OF_A_SIDE.fullmatch, map(str, columns))], key=len):
        words = column.lower().split("_")
        if ("chosen" in words) == (side == "chosen"):
            usual = [word for word in words if word in KIND_OF_COLUMN or word in ("tools", "objects", "system")]
            found.append((column, usual[0] if usual else "answer"))
    return found


@lru_cache(maxsize=1024)
def _among(columns: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the columns whose names say that they hold a weight, and those that say that they hold a ranked answer."""
    weights = [one for one in columns if one in WEIGHT_COLUMNS]
    return weights, [one for one in columns if _PREFERENCE.fullmatch(str(one))]


def _refuse_preferences(row: TrackedRow, candidates: list[str]) -> None:
    # A boolean under such a name is a reviewer's verdict, and no answer.
    unread = [column for column in candidates if column not in row.read and not isinstance(row[column], int)]
    if columns := [column for column in unread if not is_missing(row[column])]:
        row.read.update(columns)
        cause = f"it has {' and '.join(columns)}, as preference data does."
        row.refuse(f'{cause} To learn from pairs, set objective="preference".', "row", *columns)


def check_ratings(row: TrackedRow, columns: Iterable[str]) -> None:
    for column in columns:
        if row.get(column) is False:
            raise BadSampleError(
                f"its {column} is false, which in preference data marks an answer to avoid. Choose the rows to "
                f"train on, as in `filters: {{{column}: true}}`."
            )
        if row.get(column) is True:
            row.read.add(column)
