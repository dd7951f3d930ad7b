"""`show_step`: the rows that a run trains on at one step."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from mm_datamodule.datamodule import MultimodalDataModule, imagined_run
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.inspection.display import Displayed, one_line, row_location, unwrapped
from mm_datamodule.inspection.find_row import read_row
from mm_datamodule.inspection.samples import SIDES, ShownSample, show_part
from mm_datamodule.inspection.saved_run import SavedRun
from mm_datamodule.inspection.stretches import LEGEND
from mm_datamodule.planning.settings import check_integer
from mm_datamodule.planning.steps import keys_of
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.types.text import counted, printable

_NEVER_CHANGED = (
    "This is the step of a run that had this config from step 0 on. If the run's data was changed on a resume, give a "
    "checkpoint that was saved after the change."
)


@dataclass(frozen=True, kw_only=True)
class StepRow:
    pack: int  # its micro-batch's place in the step, whatever the ranks
    rank: int
    dataset: str
    file: str
    row: int  # from 1, and in JSONL the line
    tokens: int
    label_tokens: int
    skipped: str | None  # why it was left out, if it is known to have failed as it was loaded
    part: int = 0  # which of its row's samples it is, from 0
    shared_tokens: int = 0  # its first tokens that an earlier sample of the pack computes
    preferred: bool | None = None  # whether it is the chosen side, if it is one side of a pair


@dataclass(frozen=True, kw_only=True, repr=False)
class ShownStep(Displayed):
    step: int  # as the logger counts: from 0, over all epochs
    epoch: int
    rows: tuple[StepRow, ...]
    pack: int | None = None  # if one was asked for, `rows` has only its rows
    samples: tuple[ShownSample, ...] = ()  # and these are its samples
    notes: tuple[str, ...] = ()  # on which run this is a step of

    def as_dict(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.rows]
        return {"step": self.step, "epoch": self.epoch, "rows": rows, "notes": list(self.notes)}

    def __rich__(self) -> RenderableType:
        used = [row for row in self.rows if row.skipped is None]
        tokens, labels = sum(row.tokens for row in used), sum(row.label_tokens for row in used)
        title = f"Step {self.step}, in epoch {self.epoch}" + ("" if self.pack is None else f", pack {self.pack}")
        heading = Text(f"{title}: {counted(len(used), 'sample')}, {tokens:,} tokens, {labels:,} labelled", "bold")
        if shared := sum(row.shared_tokens for row in used):
            heading.append(f", {shared:,} shared")
        top = [heading, *(Text(printable(note), "yellow") for note in self.notes)]
        if self.pack is None:
            return Group(*top, "", *self._listing())
        skipped = [unwrapped(_source(row), "yellow") for row in self.rows if row.skipped]
        return Group(*top, *skipped, *(part for one in self.samples for part in ("", *one.parts())), "", LEGEND)

    def _listing(self) -> list[Text]:
        width = max(map(cell_len, ["Dataset", *(one_line(row.dataset) for row in self.rows)]))

        def line(pack: object, rank: object, tokens: object, labels: object, dataset: str, source: str) -> str:
            return (
                f"{pack:>4} {rank:>4} {tokens:>7} {labels:>7}  {dataset}{' ' * (width - cell_len(dataset))}  {source}"
            )

        lines = [unwrapped(line("Pack", "Rank", "Tokens", "Labels", "Dataset", "File and row"), "dim")]
        for row in self.rows:
            cells = row.pack, row.rank, row.tokens, row.label_tokens, one_line(row.dataset), _source(row)
            lines.append(unwrapped(line(*cells), "yellow" if row.skipped else ""))
        return lines


def _source(row: StepRow) -> str:
    source = row_location(row.file, row.row)
    if row.preferred is not None or row.part:
        source += f", {SIDES[row.part]}" if row.preferred is not None else f", sample {row.part + 1}"
    if row.skipped:
        return one_line(f"{source} (skipped: {row.skipped})")
    return one_line(source + (f" (shares {row.shared_tokens:,})" if row.shared_tokens else ""))


def show_step(
    data: MultimodalDataModule,
    step: int,
    *,
    pack: int | None = None,
    checkpoint: str | Path | None = None,
    world_size: int = 1,
    accumulate_grad_batches: int = 1,
    limit_train_batches: int | float | None = None,
) -> ShownStep:
    """Return the rows of the logger's step `step` on all ranks or, with `pack`, one micro-batch as the model sees it.

    The data, the DataModule's settings and these flags must be the run's. Give a `checkpoint` to have that checked.
    One is needed if the data was changed on a resume, and then tells of the steps since that change.
    `world_size` counts data-parallel ranks; if `global_batch_size` is set, it changes only the rows' ranks.
    """
    check_integer("The step", step, 0)
    run = imagined_run(data, Launch.imagined(world_size, accumulate_grad_batches, limit_train_batches))
    saved = None if checkpoint is None else SavedRun(checkpoint)
    run.splits["train"] = train = run.open("train")
    if not isinstance(train, PlannedSplit):
        raise ConfigError(
            'With batching="stream", packs are made during the run, so what a step holds cannot be worked out '
            'before or after it. Log data.batch_info(batch_idx) from the run, or use batching="pack".'
        )
    train.index.refuse_overlong()
    if saved:
        on_the_run = saved.go_on_with(run, step)
        train = run.splits["train"]
        assert isinstance(train, PlannedSplit)
    else:
        on_the_run = [_NEVER_CHANGED] * (train.settings.on_changed_data != "raise")
    per_step = train.micro_batches_per_step
    if pack is not None and pack not in range(per_step):
        raise ConfigError(f"There is no pack {pack!r}: a step has {per_step}, numbered from 0.")
    epoch, within = train.plans.locate(step)
    [one_step] = train.plans.steps(epoch, within, within + 1)
    ranks = {number: rank for rank in range(world_size) for number in one_step.deal(rank, world_size).tolist()}
    failed = _failed_in_runs(train.load_failures)
    rows, samples = [], []
    for number in range(per_step) if pack is None else [pack]:
        for key in keys_of(one_step.samples_of(number)):
            dataset = train.datasets[key.dataset]
            file, row = dataset.source.locate(key.row)
            skipped = failed.get((dataset.name, file, row))
            if pack is not None:
                try:
                    parsed = read_row(dataset, key.row)
                    notes = (f"Earlier samples compute its first {key.shared:,} tokens.",) if key.shared else ()
                    parts = dataset.measured_parts(parsed)
                    samples.append(show_part(run.configured, "train", dataset, key.row, parsed, parts, key.part, notes))
                except BadSampleError as error:
                    skipped = str(error)
            rows.append(
                StepRow(
                    pack=number,
                    rank=ranks[number],
                    dataset=dataset.name,
                    file=file,
                    row=row,
                    tokens=key.length,
                    label_tokens=key.label_tokens,
                    skipped=skipped,
                    part=key.part,
                    shared_tokens=key.shared,
                    preferred=key.part == 0 if dataset.has_pairs else None,
                )
            )
    return ShownStep(
        step=step, epoch=epoch, rows=tuple(rows), pack=pack, samples=tuple(samples), notes=tuple(on_the_run)
    )


def _failed_in_runs(listing: Path) -> dict[tuple[str, str, int], str]:
    """Read which rows earlier runs failed to load. The plan cannot know them, since the index reads only headers."""
    failed = {}
    for line in listing.read_bytes().splitlines() if listing.is_file() else ():
        with suppress(orjson.JSONDecodeError):  # a killed run may leave half a line
            bad = orjson.loads(line)
            failed[bad["dataset"], bad["file"], bad["row"]] = bad["cause"]
    return failed
