"""A chart of the training benchmark's last results: python -m benchmarks.chart"""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from benchmarks import measuring
from benchmarks.tasks import TASKS


def draw(axes, figures):
    medians = [statistics.median(figure.ratios) for figure in figures]
    below = [median - min(figure.ratios) for median, figure in zip(medians, figures, strict=True)]
    above = [max(figure.ratios) - median for median, figure in zip(medians, figures, strict=True)]
    names = [f"{figure.what}\nbeside {figure.beside}" for figure in figures]
    bars = axes.barh(names, medians, xerr=[below, above], color="#2f6fbf", ecolor="#444")
    axes.bar_label(bars, [measuring.short(median) for median in medians], padding=4)
    axes.axvline(1, color="#aab2bf")
    axes.invert_yaxis()
    axes.set_xlabel("Times the baseline's samples a second")
    axes.spines[["top", "right"]].set_visible(False)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, default=measuring.SCRATCH, help="where the benchmarks kept results")
    parser.add_argument("--output", type=Path, default=Path("performance.png"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="whose results to draw")
    options = parser.parse_args(arguments)
    figures = [
        one for task in TASKS for one in measuring.reported(f"training-{options.device}-{task}", options.scratch)
    ]
    figures = [figure for figure in figures if figure.unit.endswith("a second")]
    if not figures:
        parser.error(f"{options.scratch} has no results of benchmarks.training on {options.device}.")
    canvas = Canvas(figsize=(10, 1 + 0.55 * len(figures)), layout="constrained")
    draw(canvas.subplots(), figures)
    canvas.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
