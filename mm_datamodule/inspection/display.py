"""Prints results in a terminal, a pipe or a notebook, so that users' text is shown and never obeyed."""

import io
import json
from abc import ABC, abstractmethod
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from mm_datamodule.types.text import printable

_NOTEBOOK_WIDTH = 100


class Displayed(ABC):
    """A result that prints itself. Subclasses give rich users' text as `Text`, since it reads markup in a string."""

    @abstractmethod
    def __rich__(self) -> RenderableType: ...

    def __repr__(self) -> str:
        return self._recorded().export_text()

    def _repr_html_(self) -> str:
        frame = '<pre style="white-space: pre-wrap">{code}</pre>'
        return self._recorded().export_html(inline_styles=True, code_format=frame)

    def _recorded(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=_NOTEBOOK_WIDTH, force_jupyter=False)
        console.print(self, crop=False)
        return console


def print_result(result: Displayed) -> None:
    Console(markup=False, highlight=False, emoji=False).print(result, crop=False)


def print_json(values: object) -> None:
    """Print JSON in ASCII, which a terminal cannot obey. It goes through rich, which ends quietly on a closed pipe."""
    Console().out(json.dumps(values, indent=2), highlight=False)


def abbreviated(count: int | None) -> str:
    if count is None:
        return "?"
    for unit, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.{2 if count < 100 * unit else 1}f}{letter}"
    return f"{count:,}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def unwrapped(text: str = "", style: str = "") -> Text:
    """Return text that gains no line breaks, so that its paths can be copied and searched for."""
    return Text(printable(text), style, no_wrap=True, overflow="ignore")


def short_path(file: str) -> str:
    """Return the path relative to the working folder, if it lies under it."""
    return str(Path(file).relative_to(Path.cwd())) if Path(file).is_relative_to(Path.cwd()) else file


def row_location(file: str, row: int) -> str:
    return f"{short_path(file)}, row {row}"
