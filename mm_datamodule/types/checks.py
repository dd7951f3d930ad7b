"""Tests of a value's type that settings, registries and rows share."""

from numbers import Real
from typing import Any


def is_number(value: Any) -> bool:
    """Return whether this is an integer or a float, of Python or numpy. A boolean is not."""
    return isinstance(value, Real) and not isinstance(value, bool)
