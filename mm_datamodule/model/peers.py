"""The ranks that split one micro-batch between them, and how tensors pass from one to another.

Each exchange's backward pass is its exact transpose. All n peers end with the same loss, so their gradients add up to n
times its gradient, and the average over ranks that DDP or FSDP takes is that of one process.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

_groups: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # for each world, by their size


@dataclass(frozen=True)
class Peers:
    rank: int
    count: int
    group: Any = None

    @classmethod
    def of(cls, count: int) -> Self:
        """Return this process's run of `count` consecutive ranks. All ranks must make the first call together."""
        groups = _groups.setdefault(dist.group.WORLD, {})
        if count not in groups:
            groups[count], _ = dist.new_subgroups(count)
        return cls(dist.get_rank() % count, count, groups[count])

    def width(self, size: int) -> int:
        """Return how many of `size` entries each peer has. The last ones fill theirs up with zeros."""
        return -(-size // self.count)

    def part(self, values: Tensor, axis: int) -> Tensor:
        """Return a copy of this peer's part of an axis, so that the rest can be freed."""
        size, width = values.shape[axis], self.width(values.shape[axis])
        start = min(self.rank * width, size)
        return _padded(values.narrow(axis, start, min(width, size - start)), axis, width)

    def whole(self, part: Tensor, axis: int, size: int) -> Tensor:
        """Undo `part`, for an axis that had `size` entries."""
        return self._joined(part.expand(self.count, *part.shape), axis, size)

    def exchange(self, values: Tensor, split_axis: int, join_axis: int, size: int) -> Tensor:
        """Trade a part of `join_axis`, which has `size` entries in all, for a part of `split_axis`."""
        length = self.count * self.width(values.shape[split_axis])
        values = values if values.shape[split_axis] == length else _padded(values, split_axis, length)
        return self._joined(values.unflatten(split_axis, (self.count, -1)).movedim(split_axis, 0), join_axis, size)

    def concatenated(self, values: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """Join the peers' tensors, which have these unlike `sizes` on an axis."""
        own = _padded(values, axis, max(sizes))
        received = _AllToAll.apply(own.expand(self.count, *own.shape), self.group)
        return torch.cat([one.narrow(axis, 0, size) for one, size in zip(received, sizes, strict=True)], axis)

    def numbers(self, own: Tensor) -> list[Any]:
        """Return each peer's numbers on the host. This waits for the device."""
        return self.whole(own[None], 0, self.count).tolist()

    def _joined(self, sent: Tensor, axis: int, size: int) -> Tensor:
        received: Tensor = _AllToAll.apply(sent, self.group)
        return received.movedim(0, axis).flatten(axis, axis + 1).narrow(axis, 0, size)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_all_tokens(
    peers: Peers, tokens: int, function: Callable[..., Tensor], states: Sequence[Tensor], weights: Sequence[Any] = ()
) -> Tensor:
    """Run a function that mixes tokens but keeps heads apart. Each peer runs it on all tokens, for some of the heads.

    `states` and the result are `[1, this peer's tokens, heads, ...]`, and `weights` are `[heads, ...]` or None. A key
    head may serve a group of query heads. If the groups do not divide among the peers, heads are repeated until they
    do: for 8 peers, 4 key heads with 7 query heads each become 8 key heads with 4.
    """
    heads = [one.shape[2] for one in states]
    groups = min(heads)
    copies = peers.count // math.gcd(groups, peers.count)

    def repeated(values: Tensor, axis: int) -> Tensor:
        by_group = values.unflatten(axis, (groups, -1))
        if not (lacking := -by_group.shape[axis + 1] % copies):
            return values
        return torch.cat([by_group, *[by_group.narrow(axis + 1, 0, 1)] * lacking], axis + 1).flatten(axis, axis + 1)

    own_states = [peers.exchange(repeated(one, 2), 2, 1, tokens) for one in states]
    own_weights = [None if one is None else peers.part(repeated(one, 0), 0) for one in weights]
    output = function(*own_states, *own_weights)
    output = peers.exchange(output, 1, 2, output.shape[2] * peers.count)
    return torch.unflatten(output, 2, (groups, -1))[:, :, :, : max(heads) // groups].flatten(2, 3)


def _padded(values: Tensor, axis: int, size: int) -> Tensor:
    later_axes = values.ndim - 1 - axis % values.ndim
    return pad(values, (0, 0) * later_axes + (0, size - values.shape[axis]))


class _AllToAll(torch.autograd.Function):
    """Sends each entry of the first axis to the peer of that number, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group, sent = group, sent.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
