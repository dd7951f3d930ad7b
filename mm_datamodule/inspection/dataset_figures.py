"""The report's figures for each dataset: what becomes of its rows, and how much of an epoch they make up."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.noticed import Noticed, noticed_in, quiet_line, warning_lines
from mm_datamodule.index.selection import Selection
from mm_datamodule.inspection.display import abbreviated, one_line, row_location
from mm_datamodule.inspection.overlap import count_duplicates
from mm_datamodule.inspection.totals import Totals
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.overlong import lost_shares
from mm_datamodule.types.text import counted

COLUMNS = ("Dataset", "Rows", "Repeats", "Samples", "Tokens", "Labels", "Media", "Share")
_MOST_CAUSES = 5
MOST_BAD_ROWS = 20_000  # of a dataset, that are put into words. There may be millions
_PARTICULARS = re.compile(r"\S*[/\\\d]\S*")  # paths and numbers, which differ between rows with the same fault


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One kind of fault, with the first row that has it."""

    rows: int  # how many have it
    file: str
    row: int
    cause: str


@dataclass(frozen=True, kw_only=True)
class DatasetFigures:
    """One line of the report's table. A figure is None if it cannot be known before the run."""

    name: str
    rows: int | None  # the distinct rows that the mixture takes
    cut: int | None = None  # of those, cut to max_length and used
    filtered: int | None = None  # left out by the dataset's filters
    dropped: int | None = None  # left out by overlong="drop"
    excluded: int | None = None  # left out by `exclude`
    in_evaluation: int | None = None  # left out, since the validation or test data has them too
    duplicates: int | None = None  # that equal an earlier row. They are trained like any other
    bad: int | None = None  # unusable
    lost_labels: float | None = None  # the share of the rows' labels that is lost for their length
    lost_media: float | None = None  # and of their media items
    causes: tuple[Cause, ...] = ()  # the commonest among the bad rows
    notices: tuple[Noticed, ...] = ()  # warnings and unread names, over all of the dataset's rows
    samples: int | None = None  # this and the figures below count the first epoch
    tokens: int | None = None
    label_tokens: int | None = None
    media_tokens: int | None = None
    repeats: float | None = None  # samples ÷ distinct usable samples
    share: float | None = None  # of what `weight_by` counts
    first_step: int = 0  # of the first mixture that has it

    def cells(self) -> list[str]:
        """Return the text under each of the `COLUMNS`."""
        counts = self.samples, self.tokens, self.label_tokens, self.media_tokens
        repeats = "?" if self.repeats is None else f"{self.repeats:.2f}"
        share = "?" if self.share is None else f"{self.share:.1%}"
        figures = [repeats, *map(abbreviated, counts), share]
        return [one_line(self.name), abbreviated(self.rows), *(["-"] * len(figures) if self.comes_later else figures)]

    @property
    def comes_later(self) -> bool:
        """Whether it joins the mixture only after the first epoch."""
        return self.first_step > 0 and not self.samples

    def lost_rows(self) -> str:
        """Return a line that counts the rows that are cut, left out or duplicates. It is empty if there are none."""
        statuses = {
            "cut to max_length": self.cut,
            "filtered out": self.filtered,
            "dropped as overlong": self.dropped,
            "excluded": self.excluded,
            "left out as validation or test rows": self.in_evaluation,
            "bad": self.bad,
            "equal to an earlier one": self.duplicates,
        }
        listed = ", ".join(f"{counted(count, 'row')} {status}" for status, count in statuses.items() if count)
        if lost := lost_shares(self.lost_labels or 0, self.lost_media or 0):
            listed += f". max_length loses {lost}."
        return listed and f"{one_line(self.name)}: {listed}"

    def bad_row_lines(self) -> list[str]:
        lines = []
        for cause in self.causes:
            alike = f" and {cause.rows - 1:,} like it" if cause.rows > 1 else ""
            lines.append(one_line(f"{row_location(cause.file, cause.row)}{alike}: {cause.cause}"))
        if others := (self.bad or 0) - sum(cause.rows for cause in self.causes):
            lines.append(f"and {others:,} more")
        return lines

    def notice_lines(self) -> list[str]:
        lines = [*warning_lines(self.notices, row_location), quiet_line(self.notices)]
        return [one_line(line) for line in lines if line]


def count_rows(selection: Selection) -> tuple[DatasetFigures, ...]:
    """Return each dataset's number of rows, which is all that is known without an index."""
    return tuple(
        DatasetFigures(name=dataset.name, rows=None if dataset.source.iterable else selection.rows_of(number).count)
        for number, dataset in enumerate(selection.datasets)
    )


def measure_datasets(split: PlannedSplit, totals: Totals) -> tuple[DatasetFigures, ...]:
    index, shares = split.index, totals.shares(split.settings.weight_by)
    first_steps = {
        part.dataset: step for step, own in reversed(split.selection.mixtures) for share in own for part in share.parts
    }
    figures = []
    for number, (dataset, statistics) in enumerate(zip(index.datasets, index.statistics, strict=True)):
        (samples, tokens, label_tokens, media_tokens), statuses = totals.amounts[:, number], statistics.statuses
        figures.append(
            DatasetFigures(
                name=dataset.name,
                rows=sum(statuses.values()),
                cut=statuses[RowStatus.CUT],
                filtered=statuses[RowStatus.FILTERED],
                dropped=statuses[RowStatus.DROPPED],
                excluded=statuses[RowStatus.EXCLUDED],
                in_evaluation=statuses[RowStatus.IN_EVALUATION],
                duplicates=count_duplicates(split, number),
                bad=len(statistics.bad_rows),
                lost_labels=statistics.loss.label_share,
                lost_media=statistics.loss.media_share,
                causes=_commonest_causes(statistics.bad_rows),
                notices=noticed_in(dataset, statistics.notices),
                samples=samples,
                tokens=tokens,
                label_tokens=label_tokens,
                media_tokens=media_tokens,
                repeats=samples / max(statistics.totals["samples"], 1),
                share=shares[number],
                first_step=first_steps[number],
            )
        )
    return tuple(figures)


def _commonest_causes(bad_rows: Sequence[BadRow]) -> tuple[Cause, ...]:
    alike = defaultdict(list)
    for row in bad_rows[:MOST_BAD_ROWS]:
        alike[_PARTICULARS.sub("", row.cause)].append(row)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_CAUSES]
    return tuple(Cause(rows=len(rows), file=rows[0].file, row=rows[0].row, cause=rows[0].cause) for rows in commonest)
