"""The segments of the batch that a model is running, and the tree that they form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mm_datamodule.batching.pack_layout import PackLayout
from mm_datamodule.model.peers import Peers


class Segment(NamedTuple):
    start: int  # the slot of its first token, with the batch's rows laid end to end
    length: int
    shared: int  # how many keys come before its own, on the path from the root of its tree
    blocks: tuple[tuple[int, int], ...]  # spans of its own tokens, counted from `start`, that see each other both ways

    @property
    def end(self) -> int:
        return self.start + self.length


class Node(NamedTuple):
    """A run of a segment's tokens in the middle of which no branch leaves."""

    start: int
    end: int
    parent: int | None  # the number of the node before it on its path
    segment: Segment


class SplitLayout(PackLayout):
    """The layout of a pack whose tokens these ranks split between them."""

    def __init__(self, layout: PackLayout, peers: Peers) -> None:
        vars(self).update(vars(layout))
        self.peers = peers


@dataclass
class Pack:
    """The samples of the batch that is being run, as packed attention needs them."""

    positions: Tensor  # [rows, width]
    segments: list[Segment]
    table: Tensor  # the same for `read_table`, on the host. A compiled graph can depend only on tensors.
    peers: Peers | None = None  # the ranks that split its tokens between them
    in_full_layers: "Pack | None" = None  # this pack without its blocks, where only sliding layers have them
    level: int = 0  # of the nested model whose hook found the pack
    is_masked: bool = False  # whether the model has asked for a mask

    @classmethod
    def of(cls, positions: Tensor, layout: PackLayout, block_edges: Sequence[int] = ()) -> Self:
        values = [len(layout.lengths), *layout.lengths, *layout.shared, *block_edges]
        peers = layout.peers if isinstance(layout, SplitLayout) else None
        return cls(positions, read_table(values), mark_length_dynamic(torch.tensor(values, device="cpu")), peers)

    def has_shape(self, rows: int, width: int) -> bool:
        """Tell whether states of this shape are the pack's, or this rank's part of them."""
        own_rows, whole = self.positions.shape
        return rows == own_rows and (width == whole or (self.peers is not None and width == self.peers.width(whole)))

    @property
    def is_tree(self) -> bool:
        return any(segment.shared for segment in self.segments)


def read_table(table: Sequence[int]) -> list[Segment]:
    """Read the number of segments, their lengths, what they share, and the edges of all blocks."""
    count, *values = table
    lengths, shared, edges = values[:count], values[count : 2 * count], values[2 * count :]
    segments = []
    for start, length, depth in zip(accumulate(lengths, initial=0), lengths, shared, strict=False):
        inside = [min(max(edge - start, 0), length) for edge in edges]
        blocks = tuple((first, end) for first, end in zip(inside[::2], inside[1::2], strict=True) if first < end)
        segments.append(Segment(start, length, depth, blocks))
    return segments


def key_paths(segments: Sequence[Segment]) -> Iterator[NDArray[np.int64]]:
    """Yield the slots of each segment's keys: the shared part of the path before it, and then its own."""
    path = np.arange(0)
    for segment in segments:
        path = np.concatenate([path[: segment.shared], np.arange(segment.start, segment.end)])
        yield path


def nodes_of(segments: Sequence[Segment]) -> list[Node]:
    """Cut the segments wherever a branch leaves them. `abcd | e | f`, which share 0, 3 and 1, give a, bc, d, e, f."""
    forks: dict[int, int] = {}  # for each branch's first slot, the slot after the last token that it shares
    path: list[Segment] = []
    for segment in segments:
        while path and path[-1].shared >= segment.shared:
            path.pop()
        if path:
            forks[segment.start] = path[-1].start + segment.shared - path[-1].shared
        path.append(segment)
    edges = sorted({0, *forks.values(), *(segment.end for segment in segments)})
    ending_at = {end: number for number, end in enumerate(edges[1:])}
    starting_at = {segment.start: segment for segment in segments}
    nodes: list[Node] = []
    for start, end in pairwise(edges):
        if start in starting_at:
            parent = ending_at[forks[start]] if start in forks else None
            nodes.append(Node(start, end, parent, starting_at[start]))
        else:
            nodes.append(Node(start, end, len(nodes) - 1, nodes[-1].segment))
    return nodes


def from_host(values: Any, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    tensor = torch.as_tensor(values, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def mark_length_dynamic(tensor: Tensor, axis: int = -1) -> Tensor:
    """Tell torch.compile that an axis differs from pack to pack, so that it compiles only once."""
    if mark := getattr(getattr(torch, "_dynamo", None), "maybe_mark_dynamic", None):
        mark(tensor, axis % tensor.ndim)
    return tensor
