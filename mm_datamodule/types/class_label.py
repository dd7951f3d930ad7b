"""A value of a Hugging Face ClassLabel column."""

from typing import Any


class ClassLabel(int):
    """A class's number, as a transform and a filter see it. Where a sample needs text, the class's name is written."""

    name: str


def class_name(value: Any) -> Any:
    """Return a ClassLabel's name, and any other value as it is."""
    return value.name if isinstance(value, ClassLabel) else value
