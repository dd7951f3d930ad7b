"""A flag or a small count for each of millions of things, in as few bits as they need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

Places = NDArray[np.integer[Any]]
_BLOCK = 1 << 16  # a multiple of 8, so that blocks are whole bytes


@dataclass(frozen=True, eq=False)
class Mask:
    """One bit for each of `size` things. The bits past `size` in the last byte are 0."""

    size: int
    bits: NDArray[np.uint8]

    @classmethod
    def of(cls, flags: NDArray[np.bool_]) -> Self:
        return cls(len(flags), np.packbits(flags, bitorder="little"))

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(size, np.zeros(-(-size // 8), np.uint8))

    @classmethod
    def where(cls, size: int, test: Callable[[Places], NDArray[np.bool_]]) -> Self:
        """Ask `test` about a block of places at a time."""
        mask = cls.empty(size)
        for start in range(0, size, _BLOCK):
            flags = test(np.arange(start, min(start + _BLOCK, size)))
            mask.bits[start // 8 : (start + _BLOCK) // 8] = np.packbits(flags, bitorder="little")
        return mask

    def __getitem__(self, places: Places) -> NDArray[np.bool_]:
        flags: NDArray[np.bool_] = self.bits[places >> 3] >> (places & 7).astype(np.uint8) & 1 > 0
        return flags

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.size, self.bits & other.bits)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.size, self.bits | other.bits)

    def __xor__(self, other: "Mask") -> "Mask":
        return Mask(self.size, self.bits ^ other.bits)

    def __invert__(self) -> "Mask":
        bits = ~self.bits
        bits[-1:] &= 0xFF >> -self.size % 8
        return Mask(self.size, bits)

    def __bool__(self) -> bool:
        return bool(self.bits.any())

    def __repr__(self) -> str:
        """Cache keys are made of this, so it covers every bit."""
        return f"Mask({self.size}, {xxh3_64_hexdigest(self.bits.data)})"

    def count(self) -> int:
        return int(np.bitwise_count(self.bits).sum(dtype=np.int64))

    def array(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.bits, count=self.size, bitorder="little").view(np.bool_)

    def flip(self, places: Places) -> None:
        np.bitwise_xor.at(self.bits, places >> 3, np.uint8(1) << (places & 7).astype(np.uint8))


class Counts:
    """A whole number for each of `size` things. Plane n holds bit n of all of them, so counts of 0 take no memory."""

    def __init__(self, size: int, planes: Iterable[Mask] = ()) -> None:
        self.size, self.planes = size, list(planes)
        while self.planes and not self.planes[-1]:
            self.planes.pop()

    @classmethod
    def of(cls, values: NDArray[np.integer[Any]]) -> Self:
        bits = range(int(values.max(initial=0)).bit_length())
        return cls(len(values), (Mask.of(values >> bit & 1 > 0) for bit in bits))

    def __getitem__(self, places: Places) -> NDArray[np.int64]:
        values = np.zeros(len(places), np.int64)
        for bit, plane in enumerate(self.planes):
            values |= plane[places].astype(np.int64) << bit
        return values

    def __repr__(self) -> str:
        return f"Counts({self.size}, {self.planes})"

    def array(self) -> NDArray[np.signedinteger[Any]]:
        values = np.zeros(self.size, np.min_scalar_type(-(1 << len(self.planes))))
        for bit, plane in enumerate(self.planes):
            values |= plane.array().astype(values.dtype) << bit
        return values

    def copy(self) -> "Counts":
        return Counts(self.size, (Mask(self.size, plane.bits.copy()) for plane in self.planes))

    def nonzero(self) -> Mask:
        return reduce(or_, self.planes, Mask.empty(self.size))

    def add(self, places: Places) -> None:
        """Add one for each time that a place is listed."""
        places, more = np.unique(places, return_counts=True)
        before = self[places]
        changed = before ^ (before + more)
        for bit in range(int(changed.max(initial=0)).bit_length()):
            if bit == len(self.planes):
                self.planes.append(Mask.empty(self.size))
            self.planes[bit].flip(places[changed >> bit & 1 > 0])

    def least(self, among: Mask) -> int:
        """From the highest bit down, keep the candidates that lack it, if there are any."""
        value = 0
        for plane in reversed(self.planes):
            lower = among & ~plane
            among, value = (lower, 2 * value) if lower else (among, 2 * value + 1)
        return value

    def most(self, among: Mask) -> int:
        value = 0
        for plane in reversed(self.planes):
            higher = among & plane
            among, value = (higher, 2 * value + 1) if higher else (among, 2 * value)
        return value

    def cleared(self, among: Mask) -> "Counts":
        return Counts(self.size, (plane & ~among for plane in self.planes))

    def lowered(self, amount: int, among: Mask) -> "Counts":
        """Subtract from some of the counts, none of which may be less than `amount`."""
        planes, borrow = [], Mask.empty(self.size)
        for bit, plane in enumerate(self.planes):
            if amount >> bit & 1:
                planes.append(plane ^ borrow ^ among)
                borrow = among & (~plane | borrow)
            else:
                planes.append(plane ^ borrow)
                borrow &= ~plane
        return Counts(self.size, planes)
