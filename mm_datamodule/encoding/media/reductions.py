"""Counts the items that the budgets shrank or thinned, and by how much.

Each such item gives its row a notice, so the index counts them as it counts all notices.
"""

from collections import Counter
from typing import Literal, TypeAlias

from mm_datamodule.types.notices import Notice, NoticeCounts
from mm_datamodule.types.text import counted

Reduction: TypeAlias = Literal["image size", "frame size", "frame count"]

_WORDS: dict[Reduction, tuple[str, str, str, str]] = {
    "image size": ("shrank", "image", "pixels", "image.max_pixels, image.max_tokens"),
    "frame size": ("shrank the frames of", "video", "pixels", "video.max_pixels, video.max_tokens"),
    "frame count": ("thinned", "video", "frames", "video.max_frames, video.max_tokens"),
}
_PLACE = "budget"
_ROUNDING = 0.95  # a processor loses this much just to reach a whole number of tokens


def reduced(what: Reduction, item: int, share: float) -> list[Notice]:
    """Return the notice, if any, that the item at this place in its row has kept only `share`."""
    # Two digits of the share keep the distinct notices few.
    return [Notice(f"{what}:{item}:{100 * share:.2g}", "fact", _PLACE)] if share < _ROUNDING else []


def reduction_lines(counts: NoticeCounts, *, whole: bool) -> list[tuple[str, int]]:
    """Return a sentence for each kind of reduction, and the first row that has it. Only a `whole` count has figures."""
    shares: dict[str, Counter[float]] = {what: Counter() for what in _WORDS}
    firsts: dict[str, int] = {}
    for notice, rows, first in counts:
        if notice.place == _PLACE:
            name, _, percent = notice.text.split(":")
            shares[name][float(percent)] += rows
            firsts[name] = min(first, firsts.get(name, first))
    lines = []
    for what, (verb, noun, unit, settings) in _WORDS.items():
        if not (items := shares[what].total()):
            continue
        mean = sum(percent * count for percent, count in shares[what].items()) / items
        kept = f"{mean:.2g}% of the {unit} on average and {min(shares[what]):g}% at worst"
        figures = f"{counted(items, noun)}, keeping {kept}"
        lines.append((f"The budgets {verb} {figures if whole else f'some {noun}s'} ({settings}).", firsts[what]))
    return lines
