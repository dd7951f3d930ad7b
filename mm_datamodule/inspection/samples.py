"""`show_sample`: one sample as the model sees it, with its labelled tokens marked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
from PIL.Image import Image
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mm_datamodule.datamodule import MultimodalDataModule, imagined_run
from mm_datamodule.errors import BadSampleError, DataError, MissingMediaError
from mm_datamodule.index.bad_rows import where_advised_option_goes
from mm_datamodule.index.fitting import RowStatus, fit_rows, status_of
from mm_datamodule.index.measure import OpenDataset, notices_of
from mm_datamodule.index.row_ids import id_as_text
from mm_datamodule.inspection.boxes import as_html, images_with_boxes
from mm_datamodule.inspection.display import Displayed, one_line, row_location, unwrapped
from mm_datamodule.inspection.find_row import find_dataset, find_row, find_streamed_row, read_row
from mm_datamodule.inspection.stretches import LEGEND, SPELT_NOTE, Stretch, marked, stretches_of
from mm_datamodule.planning.settings import check_integer
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.settings import Split
from mm_datamodule.types.conversation import ParsedRow
from mm_datamodule.types.layout import Layout
from mm_datamodule.types.text import counted, printable

_STATUSES = {
    RowStatus.FILTERED: "The dataset's min_length or max_length leaves this row out.",
    RowStatus.DROPPED: 'It is past max_length, so overlong="drop" leaves it out.',
    RowStatus.UNLABELLED: "It counts as a bad row, since max_length leaves it no answer or breaks its prompt.",
}
SIDES = ("chosen", "rejected")
_ONE_LEFT_OUT = "This sample is left out for its length."


@dataclass(frozen=True, kw_only=True, repr=False)
class ShownSample(Displayed):
    dataset: str
    file: str
    row: int  # from 1, and in JSONL the line
    tokens: int
    label_tokens: int
    stretches: tuple[Stretch, ...]
    notes: tuple[str, ...]
    images: tuple[Image, ...] = ()  # those that have boxes, as the model will see them, with the boxes drawn in
    part: int = 0  # which of its row's samples it is, from 0
    of: int = 1  # how many the row has
    preferred: bool | None = None  # whether it is the chosen side, if it is one side of a pair

    def parts(self) -> list[RenderableType]:
        """Return the heading, the notes and the text, without the legend."""
        heading = self.heading()
        if self.of > 1:
            heading.append(
                f", sample {self.part + 1} of {self.of}" if self.preferred is None else f", {SIDES[self.part]}"
            )
        heading.append(f" ({self.counts()})", "not bold dim")
        return [heading, *_as_warnings(self.notes), marked(self.stretches, unwrapped())]

    def heading(self) -> Text:
        return unwrapped(one_line(f"{self.dataset}: {row_location(self.file, self.row)}"), "bold")

    def counts(self) -> str:
        return f"{counted(self.tokens, 'token')}, {self.label_tokens:,} labelled"

    def __rich__(self) -> RenderableType:
        return Group(*self.parts(), "", LEGEND)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(map(as_html, self.images))


@dataclass(frozen=True, kw_only=True, repr=False)
class ShownRow(ShownSample):
    """A row's first sample, which is usually its only one, with all of the row's images."""

    id: str  # as `exclude` takes it
    later: tuple[ShownSample, ...]
    prompt: int = 0  # how many of the stretches are the prompt that both sides of a pair have in common

    def heading(self) -> Text:
        return super().heading().append(f", id {self.id}")

    def __rich__(self) -> RenderableType:
        samples = (self, *self.later)
        if self.preferred is None:
            return Group(*(part for sample in samples for part in (*sample.parts(), "")), LEGEND)
        answers = Table(box=box.SQUARE, expand=True)
        for name, side in zip(SIDES, samples, strict=True):
            answers.add_column(f"{name.capitalize()} ({side.counts()})", ratio=1, overflow="fold")
        answers.add_row(*(marked(side.stretches[self.prompt :], Text()) for side in samples))
        notes = _as_warnings(dict.fromkeys(note for side in samples for note in side.notes))
        prompt = [marked(self.stretches[: self.prompt], unwrapped())] if self.prompt else []
        return Group(self.heading(), *notes, *prompt, answers, "", LEGEND)


def _as_warnings(notes: Iterable[str]) -> list[Text]:
    return [Text(printable(note), "yellow") for note in notes]


def show_sample(
    data: MultimodalDataModule, row: int | None = None, *, dataset: str | None = None, file: str | None = None
) -> ShownRow:
    """Return one row as the model sees it. No index is needed. If it has several samples, `later` has the rest.

    Args:
        data: The DataModule.
        row: Its number as messages give it: counted from 1, and in JSONL the line. The default is the first row.
        dataset: Its dataset's name, which is needed only if `row` is given and there are several datasets.
        file: Its file, or the end of that path, if the dataset has several.
    """
    if row is not None:
        check_integer("The row", row, 1)
    configured = imagined_run(data).configured
    split, selection, place = find_dataset(configured, dataset, any_will_do=row is None)
    found = selection.datasets[place]
    if found.source.iterable:
        return _show_row(configured, split, found, *find_streamed_row(found, row))
    number = find_row(found.source, file, row)
    [is_taken] = selection.rows_of(place).holds(np.array([number]))
    notes = () if is_taken else (f"A subset or val_fraction leaves this row out of the {split} data.",)
    try:
        return _show_row(configured, split, found, number, read_row(found, number), notes)
    except BadSampleError as error:
        if isinstance(error, MissingMediaError):
            found.check_media_dir()
        lines = [f"{found.describe(number)}: {error}", *where_advised_option_goes(str(error))]
        raise DataError("\n".join(lines)) from error


def _show_row(
    configured: ConfiguredData,
    split: Split,
    dataset: OpenDataset,
    number: int,
    parsed: ParsedRow,
    notes: tuple[str, ...] = (),
) -> ShownRow:
    parts = dataset.measured_parts(parsed)
    shown = (part for part, (_, layout) in enumerate(parts) if layout.label_spans or not layout.piece)
    first, *later = (show_part(configured, split, dataset, number, parsed, parts, part, notes) for part in shown)
    row_id = id_as_text(dataset.identify(number, parsed).id)
    if dataset.has_groups:
        index = dataset.measure([number])
        groups = fit_rows(index, number + 1, configured.length_rules(split).for_dataset(dataset)).groups
        if groups and number in groups.causes:
            noun = "pair" if dataset.has_pairs else "row"
            first = replace(first, notes=(*first.notes, f"This {noun} is left out: {groups.causes[number]}"))
    if not dataset.has_pairs:
        return ShownRow(**vars(replace(first, images=[first, *later][-1].images)), id=row_id, later=tuple(later))
    prompt = sum(
        takewhile(bool, (a == b and not a.labelled for a, b in zip(first.stretches, later[0].stretches, strict=False)))
    )
    if index.alike[1] < index.label_spans[:, 1].min():
        first, prompt = replace(first, notes=(*first.notes, "The two sides differ before their answers.")), 0
    first = replace(first, images=first.images + later[0].images)
    return ShownRow(**vars(first), id=row_id, later=tuple(later), prompt=prompt)


def show_part(
    configured: ConfiguredData,
    split: Split,
    dataset: OpenDataset,
    number: int,
    row: ParsedRow,
    parts: Sequence[tuple[ParsedRow, Layout]],
    part: int,
    notes: tuple[str, ...],
) -> ShownSample:
    """Return one of a row's samples. One that is left out for its length is shown as far as `max_length`."""
    if part >= len(parts):
        raise BadSampleError("it has changed since it was indexed, and now has fewer samples.")
    (parsed, whole), count = parts[part], len(parts)
    rules, longest_exact = configured.length_rules(split).for_dataset(dataset), dataset.options.exact_tokens
    shown_anyway = replace(rules, overlong="truncate") if rules.overlong == "raise" else rules
    status = status_of(whole, shown_anyway, partial(dataset.describe, number))
    options = dataset.options if status <= RowStatus.CUT else replace(dataset.options, overlong="truncate")
    sample = dataset.encoder.encode(parsed, options, rules.max_length)
    stretches = tuple(stretches_of(sample, dataset.encoder))
    if len(sample) < whole.length:
        notes += (f"Cut from {'about ' * (whole.length > longest_exact)}{whole.length:,} tokens.",)
    notes += tuple(one.text[0].upper() + one.text[1:] for one in notices_of(parsed, [whole]) if one.kind == "warning")
    if any(stretch.spelt for stretch in stretches):
        notes += (SPELT_NOTE,)
    if status in _STATUSES:
        notes += (_STATUSES[status] if count == 1 or dataset.has_groups else _ONE_LEFT_OUT,)
    if (reward := dataset.reward(row, part)) is not None:
        notes += (f"Reward: {reward:g}.",)
    if weights := sample.label_weights(dataset.source.spec.loss_weight):
        runs = ", then ".join(f"{weight:g} on {counted(labels, 'label')}" for labels, weight in weights)
        notes += (f"Loss weights: {runs}.",)
    file, in_file = dataset.source.locate(number)
    return ShownSample(
        dataset=dataset.name,
        file=file,
        row=in_file,
        tokens=len(sample),
        label_tokens=sample.label_tokens,
        stretches=stretches,
        images=images_with_boxes(dataset, parsed),
        notes=notes,
        part=part,
        of=count,
        preferred=part == 0 if dataset.has_pairs else None,
    )
