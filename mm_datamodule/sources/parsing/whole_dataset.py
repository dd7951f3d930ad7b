"""What one row leaves open, and the other rows of its dataset may settle.

Each question is asked only when a row raises it, and once in each process. The rows are always looked at in the same
order, so all processes find the same. An iterable dataset has no rows to look at.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Protocol

from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.values import as_number
from mm_datamodule.sources.dialects import read_options, read_turns
from mm_datamodule.sources.dialects.question_answer import answer_column, answer_text
from mm_datamodule.sources.fields.meanings import COUNTINGS
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import in_yaml
from mm_datamodule.sources.parsing.choices import read_choices, readings
from mm_datamodule.sources.parsing.columns import ColumnChooser, as_mapping
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.class_label import class_name
from mm_datamodule.types.text import yaml_list

_SPREAD_ROWS = 100
_HELD_OUT = "test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?|h[eo]ld[ _-]?out"
_SPLIT = re.compile(rf"(?:(?P<train>train(?:ing)?)|{_HELD_OUT})(?![a-z])", re.IGNORECASE)


class _Rows(Protocol):
    def __len__(self) -> int: ...

    def read(self, row: int) -> Any: ...


class _Split(NamedTuple):
    name: str
    is_train: bool


class WholeDataset:
    def __init__(self, spec: DatasetSpec, containers: Sequence[_Rows] = ()) -> None:
        """`containers` give the rows as any transform returns them."""
        self._spec, self._containers = spec, containers
        self._chooser = ColumnChooser(spec)
        self._has_classes: dict[str, bool] = {}
        self._first_splits: dict[str, _Split] = {}

    @cached_property
    def countings(self) -> frozenset[str]:
        """The ways of counting choices that the answers allow. An answer of 0 rules out counting from 1."""
        possible = frozenset(COUNTINGS)
        for row in self._rows():
            with suppress(BadSampleError):
                if (choices := read_choices(row, self._spec.limits)) and (column := answer_column(row)):
                    possible = possible.intersection(readings(answer_text(row[column]), choices)) or possible
            if len(possible) == 1:
                break
        return possible

    @cached_property
    def has_questions(self) -> bool:
        """Whether some rows have words from the user. If we cannot look, only a `prefix` explains their absence."""
        if not self._containers:
            return not self._spec.prefix
        options = read_options(self._spec, "")
        for row in islice(self._rows(), _SPREAD_ROWS):
            with suppress(BadSampleError):
                turns = read_turns(row, options, has_media=False) or ()
                if any(text.strip() for turn in turns if turn.role == "user" for text in turn.texts()):
                    return True
        return False

    def has_classes(self, column: str) -> bool:
        """Whether the column has numbers above 1, so that its 0 is a class and no verdict."""
        if column not in self._has_classes:
            values = (as_number(row.get(column)) for row in islice(self._rows(), _SPREAD_ROWS))
            self._has_classes[column] = any(is_number(value) and value > 1 for value in values)
        return self._has_classes[column]

    def check_split(self, row: TrackedRow, column: str) -> None:
        """Stop if this row is for training and the first that names a split is not, or the other way round."""
        if (own := _split_in(row, column)) is None:
            return
        if column not in self._first_splits:
            self._first_splits[column] = next(filter(None, (_split_in(other, column) for other in self._rows())), own)
        first = self._first_splits[column]
        if own.is_train != first.is_train:
            train = own if own.is_train else first
            raise AmbiguousRowError(
                f"its {column} is {own.name!r}, and that of other rows is {first.name!r}, so held-out rows would be "
                f"mixed with training rows. Choose some, as in `filters: {{{in_yaml(column)}: {in_yaml(train.name)}}}`"
                f", or set `ignore: {yaml_list([column])}` to use them all."
            )

    def _rows(self) -> Iterator[TrackedRow]:
        """Yield the rows that the dataset uses: some from all over it, and then all."""
        starts = list(accumulate(map(len, self._containers), initial=0))
        used = range(starts[-1])[self._spec.skip :][: self._spec.limit]
        for number in chain(used[:: 1 + len(used) // _SPREAD_ROWS], used):
            part = bisect_right(starts, number) - 1
            with suppress(BadSampleError):
                stored = as_mapping(self._containers[part].read(number - starts[part]))
                if self._chooser.passes_filters(stored):
                    yield self._chooser.choose(stored)


def _split_in(row: TrackedRow, column: str) -> _Split | None:
    name = class_name(row.get(column))
    found = _SPLIT.match(name) if isinstance(name, str) else None
    return _Split(name, bool(found["train"])) if found else None
