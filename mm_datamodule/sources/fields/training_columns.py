"""Columns that say how a row is to be trained on: weights, ratings, and the two sides of a preference pair."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Literal

from mm_datamodule.mixture.values import as_loss_weight
from mm_datamodule.sources.fields.meanings import meaning_of
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import as_flag, describe, in_yaml, is_missing, is_nan
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.types.class_label import class_name

_OF_A_SIDE = re.compile(r"(?:chosen|rejected)_(?:tools|objects|system)")
_BAD_RATINGS = ("bad", "undesirable", "rejected", "incorrect", "-1", "-1.0")


def read_weight(row: TrackedRow, columns: Iterable[str]) -> float:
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
        else:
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
    for column in sorted(
        (one for one in columns if meaning_of(one) == "side" or _OF_A_SIDE.fullmatch(str(one))), key=len
    ):
        name = column.lower()
        if ("chosen" in name or name.startswith("preferred")) == (side == "chosen"):
            usual = [word for word in name.split("_") if word in (*KIND_OF_COLUMN, "tools", "objects", "system")]
            found.append((column, usual[0] if usual else "answer"))
    return found


def refuse_preferences(row: TrackedRow) -> None:
    # A boolean under such a name is a reviewer's verdict, and no answer.
    unread = [column for column in row.meanings["side"] if column not in row.read and not isinstance(row[column], int)]
    if columns := [column for column in unread if not is_missing(row[column])]:
        row.read.update(columns)
        cause = f"it has {' and '.join(columns)}, as preference data does."
        row.refuse(f'{cause} To learn from pairs, set objective="preference".', "row", *columns)


def check_ratings(row: TrackedRow, answer: str, filtered: Collection[str], has_classes: Callable[[str], bool]) -> None:
    """Refuse an answer that is rated as one to avoid. A label may instead be the answer, a choice or a class."""
    may_be_answer = row.has_choices or as_flag(answer) is not None or row.is_lone_text(answer)
    labels = () if may_be_answer else row.meanings.get("label", ())
    verdicts, rewards = row.meanings.get("rating", ()), row.meanings.get("rewards", ())
    for column in (*labels, *verdicts, *rewards):
        rating = class_name(row.get(column))
        is_bad = as_flag(rating) is False or str(rating).lower() in _BAD_RATINGS
        is_bad = is_bad or (column in verdicts and str(rating).lower() == "no")
        if as_flag(rating):
            row.read.add(column)
        elif is_bad and column not in filtered and not has_classes(column):
            is_flag = as_flag(rating) is not None and column not in rewards  # other rewards may lie between 0 and 1
            wanted = "true" if is_flag else f"{{not_in: [{in_yaml(rating) if isinstance(rating, str) else rating}]}}"
            cause = (
                f"its {column} is {str(rating).lower()}, which in preference data marks an answer to avoid. Choose "
                f"the rows to train on, as in `filters: {{{in_yaml(column)}: {wanted}}}`, or set "
                'objective="rated".'
            )
            row.refuse(cause, "row", column)
