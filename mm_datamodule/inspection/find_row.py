"""Finds a row from its dataset, file and row number, as error messages give them."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import PurePath

from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.selection import Selection
from mm_datamodule.inspection.display import short_path
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.settings import Split
from mm_datamodule.sources import Source
from mm_datamodule.types.conversation import ParsedRow
from mm_datamodule.types.text import counted


def find_dataset(configured: ConfiguredData, name: str | None, *, any_will_do: bool) -> tuple[Split, Selection, int]:
    """Return the first split that has this dataset, that split's selection, and the dataset's place in it."""
    known: list[str] = []
    splits: list[Split] = list(configured.settings.mixtures) or ["train"]
    for split in splits:
        selection = configured.selection(split)
        names = [dataset.name for dataset in selection.datasets]
        if name in names or (name is None and (any_will_do or len(names) == 1)):
            return split, selection, names.index(name or names[0])
        if name is None:
            raise ConfigError(f"Say which dataset the row is in: {', '.join(map(repr, names))}.")
        known += names
    raise ConfigError(f"No mixture has a dataset {name!r}. They have {', '.join(map(repr, dict.fromkeys(known)))}.")


def find_row(source: Source, file: str | None, row: int | None) -> int:
    """Return the dataset's own number for a file's row, or for its first. The end of the file's path is enough."""
    files = list(_files(source))
    if not files:
        raise DataError(f"Dataset {source.spec.name!r} has no rows.")
    wanted = PurePath(file or "").parts
    matches = [(name, rows) for name, rows in files if not wanted or PurePath(name).parts[-len(wanted) :] == wanted]
    if not matches or (len(matches) > 1 and row is not None):
        some = ", ".join(short_path(name) for name, _ in (matches or files)[:3])
        fault = "Say which file the row is in" if matches else f"None of them is {file!r}"
        raise ConfigError(f"Dataset {source.spec.name!r} has {counted(len(files), 'file')}, such as {some}. {fault}.")
    name, rows = matches[0]
    if row is None:
        return rows[0]
    place = bisect_left(rows, row, key=lambda number: source.locate(number)[1])
    if place == len(rows) or source.locate(rows[place])[1] != row:
        first, last = source.locate(rows[0])[1], source.locate(rows[-1])[1]
        raise ConfigError(f"The dataset has no row {row} of {name}. Its rows there lie between {first} and {last}.")
    return rows[place]


def _files(source: Source) -> Iterator[tuple[str, range]]:
    """Yield each file's name, with the dataset's numbers for its rows."""

    def file_at(start: int) -> tuple[str, range]:
        name = source.locate(start)[0]
        stop = bisect_left(range(len(source)), True, start, key=lambda number: source.locate(number)[0] != name)
        return name, range(start, stop)

    start = 0
    while start < len(source):
        name, rows = file_at(start)
        yield name, rows
        start = rows.stop


def read_row(dataset: OpenDataset, number: int) -> ParsedRow:
    if (row := dataset.source.read(number)) is None:
        raise BadSampleError("the dataset's filters leave it out.")
    return row


def find_streamed_row(dataset: OpenDataset, row: int | None) -> tuple[int, ParsedRow]:
    """Read a dataset that has no random access up to a row, and return that row with its number."""
    for number, parsed in dataset.source.stream(0, 1):
        if row is None or dataset.source.locate(number)[1] >= row:
            if parsed is None or isinstance(parsed, BadSampleError):
                raise DataError(f"{dataset.describe(number)}: {parsed or 'a filter leaves it out.'}")
            return number, parsed
    raise ConfigError(f"Dataset {dataset.name!r} ends before row {row or 1}.")
