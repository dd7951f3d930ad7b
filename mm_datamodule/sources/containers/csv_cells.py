"""What the names and cells of a CSV file mean.

A cell has no type. Questions and answers must stay as they were typed, be that 007, 1.50 or [10, 20]. In other
columns, a cell becomes the list, number or boolean that the same row would hold in JSON.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects import COLUMNS
from mm_datamodule.sources.fields.meanings import NAMED_ONLY, meaning_of
from mm_datamodule.sources.fields.values import structure_in
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.sources.parsing.columns import kept_columns
from mm_datamodule.types.conversation import MEDIA_KINDS

_TEXT_MEANINGS = {"system", "instruction", "passage", "question", "input", "option", "reasoning", "answer", "caption"}
_KNOWN_COLUMNS = frozenset({*COLUMNS, *KIND_OF_COLUMN, "text", "input", "file_name", "input_ids"})
_KNOWN_COLUMNS |= {"system", "system_prompt", "context", "history", "choices", "chosen", "rejected"}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


class Columns:
    """Turns the cells of a row into named values, under a dataset's options."""

    def __init__(self, spec: DatasetSpec) -> None:
        written = [*spec.columns.values(), *(test.column for test in spec.filters)]
        # In `meta.score`, the column is either that or `meta`.
        self._spellings = {_plain(name): name for column in written for name in (column.partition(".")[0], column)}
        kept = [name for column in kept_columns(spec) for name in (column.partition(".")[0], column)]
        self._others = {_plain(name): name for name in kept if not self.is_known(name)}
        self._others |= {_plain(name): name for name in spec.ignore}
        # A kept column that we read too, such as "Question", needs both spellings.
        self._copied = {name: self.name(name) for name in kept if self.name(name) != name}
        # A renamed column holds text if its new name says so.
        self._is_text = {column.partition(".")[0]: False for column in spec.columns.values()}
        self._is_text |= {theirs: True for ours, theirs in spec.columns.items() if _holds_text(ours)}
        self._is_text |= {test.column.partition(".")[0]: False for test in spec.filters if "." in test.column}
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
        if self._is_text.get(name, _holds_text(name)):
            # TRL's prompts and completions are lists of messages.
            if name in self._sides and text[0] == "{":  # LLaMA-Factory's are single messages
                return message if _is_message(message := structure_in(text, self._limits)) else cell
            messages = structure_in(text, self._limits) if text[0] == "[" else None
            return messages if messages and all(map(_is_message, messages)) else cell
        if text[0] in "[{":
            return cell if (structure := structure_in(text, self._limits)) is None else structure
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


@lru_cache(maxsize=1024)
def _holds_text(name: str) -> bool:
    if meaning_of(name) == "side":
        return not any(word in name for word in ("message", "conversation", *MEDIA_KINDS))
    return name in (*NAMED_ONLY, "text") or (meaning_of(name) in _TEXT_MEANINGS and name != "answers")
