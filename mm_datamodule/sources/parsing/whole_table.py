"""Recognises a table that was saved as one JSON object, as pandas does by default, to explain why its "row" is bad."""

from typing import Any

WHOLE_TABLE = (
    "the file's only row seems to be a whole table, with all its rows in one object. Save a row on each line, as "
    'pandas does with to_json(path, orient="records", lines=True).'
)


def is_a_whole_table(row: Any) -> bool:
    if not isinstance(row, dict) or not row:
        return False
    if row.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        return True
    values = list(row.values())
    if all(isinstance(value, dict) for value in values):  # orient="index" or "columns"
        return _is_numbered(row) or all(map(_is_numbered, values))
    # As to_dict("list") gives it. A list of objects may be one conversation's messages.
    return all(
        isinstance(value, list) and len(value) == len(values[0]) > 1 and isinstance(value[0], str) for value in values
    )


def _is_numbered(mapping: dict[Any, Any]) -> bool:
    return bool(mapping) and all(str(key).isdecimal() for key in mapping)
