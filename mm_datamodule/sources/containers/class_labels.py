"""Hugging Face's ClassLabel columns, which store a number and keep the classes' names beside the table."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson

from mm_datamodule.types.class_label import ClassLabel


@lru_cache(maxsize=256)
def classes_in_metadata(metadata: bytes) -> dict[str, Any]:
    """Read the entry that the `datasets` library writes into an Arrow schema."""
    try:
        return classes_in(orjson.loads(metadata)["info"]["features"]) or {}
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return {}


def classes_in(feature: Any) -> Any:
    """Return a ClassLabel's names, or a mapping that leads to such names by key. Lists make no difference."""
    if isinstance(feature, list) and feature:
        return classes_in(feature[0])
    if not isinstance(feature, Mapping):
        return None
    if "_type" in feature:
        return feature.get("names") if feature["_type"] == "ClassLabel" else classes_in(feature.get("feature"))
    return {key: classes for key, inner in feature.items() if (classes := classes_in(inner))}


def with_class_names(value: Any, classes: Any) -> Any:
    if isinstance(value, list):
        return [with_class_names(entry, classes) for entry in value]
    if isinstance(value, dict) and isinstance(classes, dict):
        return value | {key: with_class_names(value[key], classes[key]) for key in classes if key in value}
    if type(value) is not int or not isinstance(classes, list):
        return value
    label = ClassLabel(value)
    label.name = str(classes[value]) if 0 <= value < len(classes) else ""  # -1 stands for no label
    return label
