"""Cutting a pack's attention into spans, and the spans into calls of a variable-length kernel.

A span is some queries and the keys that they attend to. Take the tree `a b c | d | e`, whose branches `d` and `e`
follow `a b`. It can be cut in two ways:

    by path       abc -> abc    d -> abd    e -> abe
    trunk once    abc -> abc    d -> d      e -> e      de -> ab

The first gathers the trunk's keys again for each branch. The second does not, but gives a query several results, which
must be merged. A call's spans hold a few times the pack at most, and nothing gathered outlives its call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mm_datamodule.model.pack import Segment, from_host, key_paths, nodes_of

_CALL_SIZE = 4  # times the pack: the most queries or keys in one call


class Span(NamedTuple):
    queries: NDArray[np.int64]  # slots
    keys: NDArray[np.int64]


@dataclass(frozen=True)
class Call:
    """The arguments of one call. Each span's last query is lined up with its last key."""

    bounds: Tensor  # int32: where each span's queries start, and where the last one's end
    key_bounds: Tensor
    longest: int  # no span has more queries
    longest_key: int
    window: tuple[int, int]  # how many keys a query sees behind and ahead of its own; -1 is all
    query_slots: Tensor | None = None  # the tokens to gather; None takes all of them as they lie
    key_slots: Tensor | None = None

    @classmethod
    def of(cls, spans: Sequence[Span], window: tuple[int, int], slots: int, device: torch.device) -> Self:
        sides = list(zip(*spans, strict=True))
        lengths = [list(map(len, side)) for side in sides]
        bounds, key_bounds = (from_host(np.cumsum([0, *side], dtype=np.int32), device) for side in lengths)
        query_slots, key_slots = (
            None if np.array_equal(joined, np.arange(slots)) else from_host(joined, device)
            for joined in map(np.concatenate, sides)
        )
        return cls(bounds, key_bounds, max(lengths[0]), max(lengths[1]), window, query_slots, key_slots)


def plan_calls(segments: Sequence[Segment], window: int | None, chunk: int | None, device: torch.device) -> list[Call]:
    """Return the calls for a layer, in which a token sees the last `window` tokens, or those of its `chunk`."""
    slots = segments[-1].end
    trunks = _trunks_worth_merging(segments, window or chunk)
    if trunks:
        segments = [segment._replace(shared=0) for segment in segments]
    behind = window - 1 if window else -1  # transformers' window counts the query's own token, and torch's does not
    spans: dict[tuple[int, int], list[Span]] = {(behind, 0): [], (behind, -1): []}
    for segment, path in zip(segments, key_paths(segments), strict=True):
        for span, is_block in _along_path(segment, path, window, chunk):
            spans[behind, -1 if is_block else 0].append(span)
    spans.setdefault((-1, -1), []).extend(trunks)
    return [
        Call.of(own[part], seen, slots, device) for seen, own in spans.items() for part in within_call_size(own, slots)
    ]


def _along_path(
    segment: Segment, path: NDArray[np.int64], window: int | None, chunk: int | None
) -> Iterator[tuple[Span, bool]]:
    """Yield a segment's spans, and whether each is a block. It is cut at the edges of blocks and of chunks."""
    blocks = [(segment.shared + start, segment.shared + end) for start, end in segment.blocks]
    edges = {segment.shared, len(path), *(edge for block in blocks for edge in block)}
    if chunk:
        edges.update(range(segment.shared + -segment.shared % chunk, len(path), chunk))
    for start, end in pairwise(sorted(edges)):
        first_key = start - start % chunk if chunk else 0
        if window:
            first_key = max(start - window + 1, 0)
        yield Span(path[start:end], path[first_key:end]), any(first <= start < last for first, last in blocks)


def _trunks_worth_merging(segments: Sequence[Segment], reach: int | None) -> list[Span]:
    """Return a span for each node that later segments share, or none if going by path is the cheaper way."""
    copies = sum(segment.shared for segment in segments)
    if copies <= (_CALL_SIZE - 1) * segments[-1].end:  # by path it is one call, with nothing to merge
        return []
    if reach and any(segment.shared and segment.shared + segment.length > reach for segment in segments):
        return []  # each branch sees another part of the trunk
    nodes = nodes_of(segments)
    ends = [node.end for node in nodes]  # of each node's descendants, which lie together in a pack
    for number in reversed(range(len(nodes))):
        if (parent := nodes[number].parent) is not None:
            ends[parent] = max(ends[parent], ends[number])
    shared = [(node, end) for node, end in zip(nodes, ends, strict=True) if end > node.segment.end]
    if 2 * sum(end - node.segment.end for node, end in shared) > copies:  # a merge costs more than a copy
        return []
    return [Span(np.arange(node.segment.end, end), np.arange(node.start, node.end)) for node, end in shared]


def within_call_size(spans: Sequence[Span], slots: int) -> Iterator[slice]:
    """Split the spans, in order, into as few calls as can hold them."""
    start = size = 0
    for number, span in enumerate(spans):
        size += (rows := max(map(len, span)))
        if size > _CALL_SIZE * slots:
            yield slice(start, number)
            start, size = number, rows
    if spans:
        yield slice(start, len(spans))
