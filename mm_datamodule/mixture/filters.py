"""Declarative tests on a row's columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.values import BOOLEANS
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.class_label import ClassLabel

Test = Literal["in", "not_in", "min", "max"]


@dataclass(frozen=True, kw_only=True)
class Filter:
    """One test that a row must pass to be kept. Its repr is the same in every process."""

    column: str  # as the file names it
    test: Test
    operand: Any  # a tuple of values for `in` and `not_in`; a number for `min` and `max`, which are inclusive

    def matches(self, value: Any) -> bool:
        """Whether a row with this value in the column is kept. None stands for a null or absent value."""
        if self.test in ("in", "not_in"):
            return any(_same(value, wanted) for wanted in self.operand) == (self.test == "in")
        if value is None:
            return False
        if not is_number(value):
            raise BadSampleError(
                f"the filter `{self.test}: {self.operand}` needs a number in column {self.column!r}, not "
                f"{value!r:.80}. To test text, use `in` or `not_in`."
            )
        return bool(value >= self.operand if self.test == "min" else value <= self.operand)


def parse_filters(written: Mapping[str, Any]) -> tuple[Filter, ...]:
    """Read `{column: value}`, `{column: [values]}` and `{column: {test: operand}}`."""
    filters = []
    for column, tests in written.items():
        if not isinstance(tests, Mapping):
            tests = {"in": tests}
        if not tests:
            raise ConfigError(f"the filter on {column!r} is empty. Give it one of: {', '.join(get_args(Test))}.")
        filters += [_parse_test(column, test, operand) for test, operand in tests.items()]
    return tuple(sorted(filters, key=lambda found: (found.column, found.test)))


def _parse_test(column: str, test: Any, operand: Any) -> Filter:
    if test in ("min", "max"):
        if not is_number(operand) or operand != operand:
            raise ConfigError(f"`{test}` in the filter on {column!r} must be a number, not {operand!r}.")
    elif test in ("in", "not_in"):
        operand = tuple(operand) if isinstance(operand, list | tuple) else (operand,)
        for value in operand:
            if value is not None and not isinstance(value, str | int | float):
                raise ConfigError(f"the filter on {column!r} takes text, numbers, booleans or null, not {value!r}.")
    else:
        raise ConfigError(f"the filter on {column!r} has no test {test!r}. Use one of: {', '.join(get_args(Test))}.")
    return Filter(column=column, test=test, operand=operand)


def _same(value: Any, wanted: Any) -> bool:
    # Ids of mixed type are common, and YAML cannot show whether 2024 was meant as text.
    if {type(value), type(wanted)} == {int, str}:
        return str(value) == str(wanted)
    if isinstance(value, bool) and isinstance(wanted, str):
        return BOOLEANS.get(wanted.lower()) is value
    if isinstance(value, ClassLabel) and isinstance(wanted, str | bool):
        return _same(value.name, wanted) or str(int(value)) == wanted
    if isinstance(value, str) and isinstance(wanted, bool):
        return (BOOLEANS | {"1": True, "0": False}).get(value.strip().lower()) is wanted
    return (value is None or isinstance(value, str | Real)) and bool(value == wanted)
