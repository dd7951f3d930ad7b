"""The positions of a pack whose model is not known.

Most models take one row of positions, `[1, T]`. Qwen2-VL and its like expand such a row to M-RoPE's three, with
`positions[None, ...].expand(3, 1, -1)`, and then find no samples in it: they look for those only in a fourth row. Text
alone does not show which kind of model it is for, and no plain tensor suits both. So these expand to four rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

_MOVES = frozenset(("to", "cuda", "cpu", "pin_memory", "clone", "contiguous", "detach", "__deepcopy__"))


class PackPositions(Tensor):
    """It keeps its type as a batch is moved or copied. Any other operation gives a plain tensor."""

    plain: Tensor  # operations run on this, since a compiled graph cannot take a subclass

    @classmethod
    def of(cls, plain: Tensor) -> Self:
        positions = plain.as_subclass(cls)
        positions.plain = plain
        return positions

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Leave a worker as a list. A tensor would go through shared memory, at the cost of a file."""
        return _from_list, (self.tolist(),)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__ if args and isinstance(args[0], cls) else ""
        args, kwargs = _plain(args), {key: _plain(value) for key, value in (kwargs or {}).items()}
        if name == "expand" and args[0].ndim == 3 and args[1:] == (3, 1, -1):
            return args[0].expand(4, 1, -1)
        adds_an_axis = name == "__getitem__" and _is_new_first_axis(args[1])
        result = func(*args, **kwargs)
        return cls.of(result) if name in _MOVES or adds_an_axis else result


def _is_new_first_axis(index: object) -> bool:
    return isinstance(index, tuple) and len(index) == 2 and index[0] is None and index[1] is ...


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_plain(entry) for entry in value])
    return value.plain if isinstance(value, PackPositions) else value


def _from_list(values: list[Any]) -> PackPositions:
    return PackPositions.of(torch.tensor(values, device="cpu"))


torch.serialization.add_safe_globals([_from_list])  # so that a saved pack loads under weights_only
