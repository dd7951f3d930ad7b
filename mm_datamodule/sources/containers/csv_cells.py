"""What the names and cells of a CSV file mean.

A cell has no type. Questions and answers must stay as they were typed, be that 007, 1.50 or [10, 20]. In other
columns, a cell becomes the list, number or boolean that the same row would hold in JSON.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects import COLUMNS
from mm_datamodule.sources.fields.values import parse_json
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.sources.parsing.columns import kept_columns
from mm_datamodule.types.budgets import Limits

_TEXT_COLUMNS = frozenset(
    {"instruction", "prompt", "question", "query", "problem", "input", "context", "system", "system_prompt"}
    | {"output", "response", "completion", "answer", "solution", "chosen", "rejected", "rejected_response"}
    | {"source", "target", "caption", "text", "reasoning_content", "chosen_response"}
)
_KNOWN_COLUMNS = frozenset({*_TEXT_COLUMNS, *COLUMNS, *KIND_OF_COLUMN, "file_name", "input_ids"})
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# numpy prints no commas, and Python would join ['a' 'b'] into one string. This finds the gaps outside strings.
_VALUE_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}\d])(\s+(?=['"{\[\d-]))?""", re.DOTALL)


class Columns:
    """Turns the cells of a row into named values, under a dataset's options."""

    def __init__(self, spec: DatasetSpec) -> None:
        written = [*spec.columns.values(), *(test.column for test in spec.filters)]
        # In `meta.score`, the column is either that or `meta`.
        self._spellings = {_plain(name): name for column in written for name in (column.partition(".")[0], column)}
        kept = [name for column in kept_columns(spec) for name in (column.partition(".")[0], column)]
        self._others = {
            _plain(name): name for name in (*spec.ignore, *kept) if name in spec.ignore or not self.is_known(name)
        }
        # A kept column that we read too, such as "Question", needs both spellings.
        self._copied = {name: self.name(name) for name in kept if self.name(name) != name}
        renamed = {theirs for ours, theirs in spec.columns.items() if ours in _TEXT_COLUMNS}
        self._text = (_TEXT_COLUMNS - set(self._spellings.values())) | renamed
        self._text |= _TEXT_COLUMNS & {test.column for test in spec.filters}
        self._sides = {spec.columns.get(side, side) for side in ("chosen", "rejected")}
        self._compared = {test.column for test in spec.filters if test.test in ("min", "max")}
        self._limits = spec.limits

    def is_known(self, heading: str) -> bool:
        return _plain(heading) in _KNOWN_COLUMNS or _plain(heading) in self._spellings

    def name(self, heading: str) -> str:
        """Return a column's name as the dataset's options spell it, or else in lower case with underscores."""
        if heading in self._spellings.values():
            return heading
        return (self._others | self._spellings).get(_plain(heading), _plain(heading))

    def row(self, names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
        row = {
            name or f"column_{number}": self._value(name, cell)
            for number, (name, cell) in enumerate(zip(names, cells, strict=True), 1)
            if name or cell
        }
        row.update((kept, row[name]) for kept, name in self._copied.items() if name in row)
        return row

    def _value(self, name: str, cell: str) -> Any:
        if not (text := cell.strip()):
            return None
        if name in self._text:
            # TRL's prompts and completions are lists of messages.
            if name in self._sides and text[0] == "{":  # LLaMA-Factory's are single messages
                return message if _is_message(message := _structure(text, self._limits)) else cell
            messages = _structure(text, self._limits) if text[0] == "[" else None
            return messages if messages and all(map(_is_message, messages)) else cell
        if text[0] in "[{":
            return cell if (structure := _structure(text, self._limits)) is None else structure
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if name not in KIND_OF_COLUMN and (found := _NUMBER.fullmatch(text)):
            number = float(text) if found[1] or found[2] else int(text)
            if str(number) == text or name in self._compared:  # an id such as 007 or 1e5 stays text
                return number
        return cell


def _plain(heading: str) -> str:
    return "_".join(heading.lower().split())


def _is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and (entry.keys() >= {"role", "content"} or entry.keys() >= {"from", "value"})


def _structure(text: str, limits: Limits) -> Any:
    """Parse a list or an object that is written as JSON, or as Python or numpy print it. Other text gives None."""
    with suppress(BadSampleError):
        return parse_json(text.encode(), limits)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(_VALUE_AND_GAP.sub(lambda found: found[1] + ("," if found[2] else ""), text))
        return value if isinstance(value, list | dict) else None
    return None
