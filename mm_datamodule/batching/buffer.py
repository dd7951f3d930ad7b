"""Packing a stream, with no knowledge of what is still to come."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


class PackBuffer:
    """Holds `buffer_size` items, or one pack's worth if that is more, and takes the fullest pack out of them.

    Each pack starts with the oldest item, so none waits for more packs than there were items ahead of it. The rest is
    an exact subset sum. It tries long items first, which keeps the short ones at hand to close later gaps.
    """

    def __init__(self, capacity: int, buffer_size: int, separator: int = 0) -> None:
        self.capacity = capacity
        self.buffer_size = buffer_size
        self.separator = separator

    def packs(self, items: Iterable[T], length: Callable[[Any], int] = len) -> Iterator[list[T]]:
        """Yield packs that hold every item once. Within a pack, items keep the order in which they came."""
        room = self.capacity + self.separator  # each item pays for a separator, though the last one needs none
        waiting: list[T] = []
        sizes: list[int] = []
        for item in items:
            if (size := length(item) + self.separator) > room:
                raise ValueError(f"An item of length {length(item)} does not fit a pack of {self.capacity}.")
            waiting.append(item)
            sizes.append(size)
            while len(waiting) >= self.buffer_size and sum(sizes) >= room:
                yield _take_pack(waiting, sizes, room)
        while waiting:
            yield _take_pack(waiting, sizes, room)


def unshared(fields: dict[str, Any]) -> dict[str, Any]:
    """Copy tensors out of shared memory. Each holds a file descriptor open, and a bufferful would pass the limit."""
    return {name: v.clone() if isinstance(v, Tensor) and v.is_shared() else v for name, v in fields.items()}


def _take_pack(waiting: list[T], sizes: list[int], room: int) -> list[T]:
    chosen = sorted([0, *_closest_subset(sizes, room - sizes[0])])
    pack = [waiting[place] for place in chosen]
    for place in reversed(chosen):
        del waiting[place], sizes[place]
    return pack


def _closest_subset(sizes: list[int], gap: int) -> list[int]:
    """Return the places, other than the first, whose sizes sum closest to `gap` without passing it."""
    candidates = sorted(range(1, len(sizes)), key=sizes.__getitem__, reverse=True)
    # Bit n of gaps[i] is set if some of the first i candidates leave a gap of n.
    gaps = [1 << gap]
    for place in candidates:
        if gaps[-1] & 1:
            break
        gaps.append(gaps[-1] | gaps[-1] >> sizes[place])
    left = (gaps[-1] & -gaps[-1]).bit_length() - 1
    chosen = []
    for tried in reversed(range(len(gaps) - 1)):
        if not gaps[tried] >> left & 1:
            chosen.append(candidates[tried])
            left += sizes[candidates[tried]]
    return chosen
