"""Swapping a few draws between two consecutive epochs, so that both hold about the same number of tokens.

Samples of like length may differ widely in label tokens. If one epoch would hold 900 and the next 1,100, a sample
with 50 in the first and one with 150 in the second change places, and both epochs hold 1,000. The two come from one
cell of `PassOrder` and from one pass, so they still fit the template, and no sample comes before its turn.
"""

import numpy as np

from mm_datamodule.planning.arrays import Ints, fill_greedily
from mm_datamodule.planning.samplers import SamplerOrder

# Totals are made equal within a span of a pass, which has to be read. It spans this many epochs or draws at most.
_MOST_EPOCHS, _MOST_DRAWS = 32, 1 << 18


def swaps(sampler_order: SamplerOrder, field: str, epoch: int, before: int, start: int, stop: int) -> tuple[Ints, Ints]:
    """Return the positions that the previous epoch leaves to this one, and those that it takes from it in return.

    The positions from `before` to `start` are the previous epoch's, and those from there to `stop` this one's. The
    epochs are to have equal sums of their samples' `field`.
    """
    sampler = sampler_order.sampler
    order, into_whole = sampler_order.of_pass(-1), start - sampler.first_positions[-1]
    if into_whole <= 0 or not (order.take or 0) % order.size:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    size, cells, done = order.size, order.cells, into_whole % order.size

    def amounts(positions: Ints) -> Ints:
        groups = sampler.passes[-1].groups.take(order.places(positions))
        return groups.reduce(np.add, groups.samples[field])

    spans = -(-size // min(_MOST_EPOCHS * cells, _MOST_DRAWS))
    span = done * spans // size
    low, high = span * size // spans, -(-(span + 1) * size // spans)
    around = amounts(np.arange(low, high))
    shortfall = int(around.sum()) * (done - low) // (high - low) - int(around[: done - low].sum())

    # Within a pass, positions that are `cells` apart share a cell. Even and odd cells swap at alternate epochs, so
    # that no draw moves twice.
    early = np.arange(done - min(cells, done, start - before), min(done, size - cells, done + stop - start - cells))
    early = early[early % cells % 2 == epoch % 2]
    gains = (amounts(early + cells) - amounts(early)) * np.sign(shortfall)
    left = early[fill_greedily(gains, abs(shortfall))] + start - done
    return left, left + cells
