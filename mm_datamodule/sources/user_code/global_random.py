"""Python's, numpy's and torch's global random generators, lent to a user's code so that its draws are repeatable."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class GlobalRandom:
    """A seeded state of the three generators. What runs outside `in_use` neither disturbs it nor is disturbed."""

    def __init__(self, seed: int) -> None:
        self._state: tuple[Any, Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
            torch.Generator().manual_seed(seed % 2**63).get_state(),
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = _swap(self._state)
        try:
            yield
        finally:
            self._state = _swap(outside)


def _swap(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    previous = (random.getstate(), np.random.get_state(), torch.get_rng_state())
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    return previous
