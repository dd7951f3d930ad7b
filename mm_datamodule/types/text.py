"""Text for messages and the terminal."""

import json
import re
from collections.abc import Iterable

_PLAIN_IN_YAML = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with escape codes, and whatever else a terminal would obey, spelt out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("batch") else "s")


def yaml_list(names: Iterable[str]) -> str:
    """Write the names so that they can be pasted into a registry."""
    written = (name if _PLAIN_IN_YAML.fullmatch(name) else json.dumps(name, ensure_ascii=False) for name in names)
    return f"[{', '.join(dict.fromkeys(written))}]"
