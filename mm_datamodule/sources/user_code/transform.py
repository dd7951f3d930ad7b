"""Running a dataset's `transform`, with a generator whose seed follows what the row says.

What a row says is known only once it is transformed and parsed. So the transform first runs with a fixed seed. If it
has drawn nothing, that is the result. Otherwise the parsed result gives the seed for a second run.
Where that cannot be had, or most rows say the same, the stored row gives the seed.
"""

import random
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.fields.values import describe
from mm_datamodule.sources.user_code.code_digest import probed_rows

_FIRST_CALLS_CHECKED = 32
_LATER_CALLS_PER_CHECK = 64
_ENOUGH_SEEDS_TO_COMPARE = 16
# Each with its first number. One is near 0 and one near 1, so a transform that drops rows at random keeps one result.
_TRIAL_SEEDS = {seed: random.Random(seed).random() for seed in (139, 526)}
KEEPS_NONE = "returns None for every row, which leaves them all out. It must return the rows to keep."


class RowTransform:
    """Calls the user's function, and now and then calls it again to see that it gives the same."""

    def __init__(self, transform: UserFunction, spec: DatasetSpec, seed_of: Callable[[Any], int | None]) -> None:
        self._transform, self._dataset, self._ignore, self._seed_of = transform, spec.name, spec.ignore, seed_of
        self._calls = 0
        self.rows_say_the_same = False  # as where the transform makes up the text

    def __call__(self, row: Any, number: int) -> Any:
        result = self._run(row, number)
        self._calls += 1
        is_early = self._calls <= _FIRST_CALLS_CHECKED
        if is_early or self._calls % _LATER_CALLS_PER_CHECK == 0:
            if comparable(result) != comparable(self._run(row, number)):
                raise self._not_repeatable(f"it gave two results for row {number + 1}")
            # A rare draw seldom shows in two results. We try twice, in case it was another thread that drew.
            if is_early and self._draws_globally(row, number) and self._draws_globally(row, number):
                raise self._not_repeatable("it draws from the global generator of random, numpy or torch")
        return result

    def trial(self, row: Any, number: int) -> tuple[int | None, Any]:
        """Return the row's seed, or else None and the result if the transform draws nothing for this row."""
        for trial_seed, first_number in _TRIAL_SEEDS.items():
            rng = random.Random(trial_seed)
            try:
                result = self._call(row, number, rng)
            except BadSampleError:
                continue
            if rng.random() == first_number:
                return None, result
            if self.rows_say_the_same:
                break
            if result is not None and (seed := self._seed_of(result)) is not None:
                return seed, None
        if isinstance(row, Mapping):
            row = {column: value for column, value in row.items() if column not in self._ignore}
        return xxh3_64_intdigest(ascii(comparable(row)).encode()), None

    def _run(self, row: Any, number: int) -> Any:
        seed, result = self.trial(row, number)
        return result if seed is None else self._call(row, number, random.Random(seed))

    def _call(self, row: Any, number: int, rng: random.Random) -> Any:
        try:
            result = self._transform.function(_copied(row), rng)
        except BadSampleError:
            raise
        except Exception as error:
            error.add_note(f"This came from the {self._transform}, on row {number + 1} of dataset {self._dataset!r}.")
            raise
        if not isinstance(result, Mapping | list | tuple | None):
            raise ConfigError(
                f"The {self._transform} returned {describe(result)} for row {number + 1} of dataset "
                f"{self._dataset!r}. It must return the row, or None to leave it out."
            )
        return result

    def _draws_globally(self, row: Any, number: int) -> bool:
        before = _global_states()
        self._run(row, number)
        return before != _global_states()

    def _not_repeatable(self, evidence: str) -> ConfigError:
        return ConfigError(
            f"The {self._transform} of dataset {self._dataset!r} is not repeatable: {evidence}. Rows are measured "
            "before they are loaded, so it must draw from its rng argument alone. For images that differ by epoch, "
            "use `augment`."
        )


class TransformedRows(Container):
    """A dataset's rows as its transform returns them, for the checks and the choice of seeds as it is opened."""

    def __init__(self, spec: DatasetSpec, parts: Sequence[tuple[Container, RowTransform]]) -> None:
        self.name, self._spec, self._parts = spec.name, spec, parts
        self._starts = list(accumulate((len(container) for container, _ in parts), initial=0))
        self._used = range(len(self))[spec.skip :][: spec.limit]
        if self._say_the_same():
            for _, transform in parts:
                transform.rows_say_the_same = True

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Any:
        if row not in self._used:
            return None
        transform, stored = self._stored(row)
        return transform(stored, row)

    def _say_the_same(self) -> bool:
        seeds = []
        for row in probed_rows(self, self._spec):
            with suppress(BadSampleError):
                transform, stored = self._stored(row)
                if (seed := transform.trial(stored, row)[0]) is not None:
                    seeds.append(seed)
        return len(seeds) >= max(_ENOUGH_SEEDS_TO_COMPARE, 4 * len(set(seeds)))

    def keeps_any(self) -> bool:
        for row in chain(probed_rows(self, self._spec), self._used):
            try:
                if self.read(row) is not None:
                    return True
            except BadSampleError:  # it is reported with the other bad rows
                return True
        return not self._used

    def _stored(self, row: int) -> tuple[RowTransform, Any]:
        part = bisect_right(self._starts, row) - 1
        container, transform = self._parts[part]
        return transform, container.read(row - self._starts[part])


def _copied(value: Any) -> Any:
    """Copy a row's dicts and lists, so that a function which edits them leaves a dataset in memory as it is."""
    if isinstance(value, Mapping):
        return {key: _copied(entry) for key, entry in value.items()}
    return [_copied(entry) for entry in value] if type(value) is list else value


def comparable(value: Any) -> Any:
    """Return a row in a short form that `==` can compare, whatever arrays, images and NaNs it holds."""
    if isinstance(value, Mapping):
        return {key: comparable(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [comparable(entry) for entry in value]
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, bytes):
        return xxh3_64_intdigest(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, comparable(value.tobytes())
    from PIL.Image import Image  # here, so that reading text imports no image library

    if isinstance(value, Image):
        with suppress(OSError):  # a damaged image is reported when it is loaded
            return value.size, comparable(value.tobytes())
    return repr(value.tolist()) if hasattr(value, "tolist") else repr(value) if type(value) is float else type(value)


def _global_states() -> list[Any]:
    numpys: Any = np.random.get_state()
    torch = sys.modules.get("torch")  # whoever draws from it has imported it
    return [random.getstate(), numpys[1].tobytes(), numpys[2:], torch and torch.get_rng_state().numpy().tobytes()]
