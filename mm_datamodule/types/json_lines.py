"""Writing results that may hold a user's own columns."""

import orjson

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def json_line(value: object) -> bytes:
    """A value that JSON has no form for, such as a Decimal or bytes, is written as text."""
    return orjson.dumps(value, default=str, option=_OPTIONS)
