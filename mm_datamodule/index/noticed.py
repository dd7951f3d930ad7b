"""Putting a dataset's notices into words, and saying each of them once."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mm_datamodule.encoding.media.reductions import reduction_lines
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.types.notices import NoticeCounts
from mm_datamodule.types.text import counted, printable, yaml_list

log = logging.getLogger(__name__)
_MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Noticed:
    """A notice, with the rows of a dataset that have it."""

    kind: str  # "warning", "unread", "harmless" or "budget"
    text: str  # a sentence, or the name that is unread
    place: str  # what that name is, such as "column"
    ignore_as: str  # how `ignore` should spell it, if the name alone would also hide something that is read
    rows: int | None  # how many have it; a stream does not know
    file: str
    row: int  # the first of them, as a user looks it up


def noticed_in(dataset: OpenDataset, counts: NoticeCounts, *, whole: bool = True) -> tuple[Noticed, ...]:
    """Return the notices that are shown. Unless `whole`, only some of the dataset's rows were counted."""
    found = []
    for notice, rows, first in sorted(counts, key=lambda entry: (entry[2], entry[0])):
        if notice.kind != "fact":
            file, row = dataset.source.locate(first)
            found.append(Noticed(**notice._asdict(), rows=rows if whole else None, file=file, row=row))
    for text, first in reduction_lines(counts, whole=whole):
        file, row = dataset.source.locate(first)
        found.append(Noticed(kind="budget", text=text, place="", ignore_as="", rows=None, file=file, row=row))
    return tuple(found)


def warning_lines(noticed: Sequence[Noticed], locate: Callable[[str, int], str] = "{}, row {}".format) -> list[str]:
    """Return a line for each warning and each unread name. `locate` words a file and a row in it."""

    def where(one: Noticed) -> str:
        example = locate(one.file, one.row)
        return example if one.rows is None else f"{counted(one.rows, 'row')}, such as {example}"

    lines = [f"{where(one)}: {one.text}" for one in noticed if one.kind == "warning"]
    if unread := [one for one in noticed if one.kind == "unread"]:
        listed, others = unread[:_MOST_LISTED], len(unread) - _MOST_LISTED
        lines += [f"{where(one)}: the {one.place} {one.text!r} is not read." for one in listed]
        if others > 0:
            lines.append(f"At least {others:,} more names are not read.")
        lines.append(
            f"If that is as it should be, set `ignore: {yaml_list(one.ignore_as or one.text for one in listed)}`."
        )
    return lines


def quiet_line(noticed: Sequence[Noticed]) -> str | None:
    names = list(dict.fromkeys(one.text for one in noticed if one.kind == "harmless"))
    sentences = [f"Not read, and taken for bookkeeping: {', '.join(names[:_MOST_LISTED])}."] if names else []
    return " ".join([*sentences, *(one.text for one in noticed if one.kind == "budget")]) or None


class NoticeLog:
    """Says each notice of a dataset once, however many splits, stages and epochs meet it."""

    def __init__(self) -> None:
        self._said: set[tuple[str, ...]] = set()

    def say(self, dataset: str, noticed: Sequence[Noticed], quietly: Callable[[str], None] = log.info) -> None:
        keyed = {(dataset, one.kind, one.text, one.place): one for one in noticed}
        new = [one for key, one in keyed.items() if key not in self._said]
        self._said.update(keyed)
        if lines := warning_lines(new):
            log.warning(printable("\n  ".join([f"Dataset {dataset!r}:", *lines])))
        if line := quiet_line(new):
            quietly(printable(f"Dataset {dataset!r}. {line}"))
