"""Naming the rows that are skipped, and stopping when they are too many."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import orjson

from mm_datamodule.errors import DataError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.mixture.spec import where_option_goes
from mm_datamodule.storage.files import write_atomically
from mm_datamodule.types.text import counted, printable

log = logging.getLogger(__name__)
_EXAMPLES = 3
_ENOUGH_TO_ADVISE = 1000
_ADVISED_OPTION = re.compile(r"`(columns|ignore|roles|message_keys|allow_urls|limits):")


@dataclass(frozen=True, kw_only=True)
class BadRow:
    dataset: str
    file: str
    row: int  # from 1, as a user looks it up
    cause: str
    too_long: bool = False  # the row is sound, and max_length is what loses it

    @classmethod
    def at(cls, dataset: OpenDataset, row: int, cause: str, too_long: bool = False) -> Self:
        file, number = dataset.source.locate(row)
        return cls(dataset=dataset.name, file=file, row=number, cause=printable(cause), too_long=too_long)

    def __str__(self) -> str:
        return printable(f"{self.file}, row {self.row}: {self.cause}")

    def as_line(self) -> bytes:
        return orjson.dumps(self, option=orjson.OPT_APPEND_NEWLINE)


@dataclass(frozen=True, kw_only=True)
class BadRowPolicy:
    on_bad_sample: Literal["skip", "raise"]
    max_bad_fraction: float

    def enforce(self, examples: Sequence[BadRow], bad: int, rows: int, report: Path | None = None) -> None:
        """Raise if a dataset of `rows` rows may not go on with `bad` bad ones, among them `examples`."""
        if not bad:
            return
        name = examples[0].dataset
        if self.on_bad_sample == "raise":
            heading = f"Dataset {name!r} has {counted(bad, 'bad row')}."
            last_remedy = 'or set on_bad_sample="skip".'
        elif bad > self.max_bad_fraction * rows:
            heading = (
                f"Dataset {name!r}: {bad:,} of {rows:,} rows ({bad / rows:.1%}) are unusable, "
                f"and max_bad_fraction is {self.max_bad_fraction}."
            )
            last_remedy = "or raise max_bad_fraction."
        else:
            return
        spread = examples[:: -(-len(examples) // _ENOUGH_TO_ADVISE)]
        too_long = sum(row.too_long for row in spread)
        remedies = ["Mend the rows"] if too_long < len(spread) else []
        if too_long:
            remedies.append(
                'raise max_length, fit the media with image.max_tokens or video.max_tokens, set overlong="drop"'
            )
        remedy = ", ".join([*remedies, last_remedy])
        lines = [heading, *_listed(examples, report), remedy[0].upper() + remedy[1:]]
        causes = " ".join(row.cause for row in examples[:_EXAMPLES])
        raise DataError("\n".join([*lines, *where_advised_option_goes(causes)]))


def where_advised_option_goes(cause: str) -> list[str]:
    """If a bad row's cause advises an option of its dataset, return a line on where to write that."""
    option = _ADVISED_OPTION.search(cause)
    return [where_option_goes(option[1])] if option else []


def write_report(path: Path, bad_rows: Iterable[BadRow]) -> None:
    with write_atomically(path) as file:
        file.writelines(row.as_line() for row in bad_rows)


def log_summary(by_dataset: Sequence[Sequence[BadRow]], report: Path) -> None:
    lines = ["Some rows are skipped."]
    for rows in filter(None, by_dataset):
        lines += [f"Dataset {rows[0].dataset!r}: {len(rows):,}", *_listed(rows, None)]
    log.warning("\n".join([*lines, f"All of them are listed in {report}"]))


def _listed(rows: Sequence[BadRow], report: Path | None) -> list[str]:
    lines = [f"  {row}" for row in rows[:_EXAMPLES]]
    if len(rows) > _EXAMPLES:
        lines.append(f"  and {len(rows) - _EXAMPLES:,} more" + (f", listed in {report}" if report else ""))
    return lines
