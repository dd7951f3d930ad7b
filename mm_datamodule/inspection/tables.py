"""The report's tables, as a terminal shows them."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from mm_datamodule.inspection.dataset_figures import COLUMNS, DatasetFigures
from mm_datamodule.inspection.display import one_line, unwrapped
from mm_datamodule.inspection.epoch_figures import Finding
from mm_datamodule.inspection.run_figures import RUN_COLUMNS, RunFigures
from mm_datamodule.types.text import printable

_HEIGHTS = "▁▂▃▄▅▆▇█"
_CHART_WIDTH = 20


def datasets_section(datasets: Sequence[DatasetFigures]) -> Iterator[RenderableType]:
    yield _table(COLUMNS, [dataset.cells() for dataset in datasets])
    lines = [
        Text(f"{one_line(dataset.name)} joins the mixture at step {dataset.first_step:,}.")
        for dataset in datasets
        if dataset.first_step
    ]
    for dataset in filter(DatasetFigures.lost_rows, datasets):
        lines += [Text(dataset.lost_rows(), "yellow"), *(unwrapped(f"  {line}") for line in dataset.bad_row_lines())]
    yield from [Text(), *lines] if lines else []
    for dataset in datasets:
        if dataset.notices:
            yield Text(f"\n{printable(dataset.name)}: notices", "yellow")
            yield from (unwrapped(f"  {line}") for line in dataset.notice_lines())


def run_section(run: RunFigures) -> Iterator[RenderableType]:
    if len(run.stages) < 2:
        yield _table(RUN_COLUMNS, [dataset.cells() for dataset in run.datasets])
    else:
        rows = [[*one.cells(), _chart(run.mean_shares(one.name, _CHART_WIDTH))] for one in run.datasets]
        stages = Table.grid(padding=(0, 2))
        stages.add_column(no_wrap=True)
        stages.add_column(no_wrap=True)
        stages.add_column(overflow="fold")
        for stage in run.stages:
            stages.add_row(*stage.when(), Text(stage.listed_shares()))
        yield from (_table([*RUN_COLUMNS, "Share over the run"], rows), "", stages)
    lines = [*map(Text, run.notes), *(Text(warning, "bold yellow") for warning in run.warnings)]
    yield from [Text(), *lines] if lines else []


def findings_table(findings: Sequence[Finding]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(justify="right", style="bold cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, figure, remarks in findings:
        table.add_row(name, figure, Text("\n".join(remarks)))
    return table


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="")
    table.add_column(columns[0], overflow="fold")
    for name in columns[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for cells in rows:
        table.add_row(*map(Text, cells))
    return table


def _chart(shares: Sequence[float]) -> str:
    """Any share above 0 has a bar, so that a small one is not taken for none."""
    return "".join(_HEIGHTS[max(round(share * len(_HEIGHTS)), 1) - 1] if share else "·" for share in shares)
