"""What a dataset's options draw for each row: the result of its `transform`, and one text of a list.

The draws depend on the row's number alone, so the index, every epoch, every rank and validation all see one result.
"""

import random
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.media.access import Archive
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.fields.values import describe
from mm_datamodule.sources.parsing.rows import RowParser
from mm_datamodule.types.conversation import ParsedRow

_FIRST_CALLS_CHECKED = 32
_LATER_CALLS_PER_CHECK = 64
_MOST_PARSERS = 4096
KEEPS_NONE = "returns None for every row, which leaves them all out. It must return the rows to keep."


class RowReader:
    """Transforms a stored row, and parses it with the prefix and the system prompt that are drawn for it."""

    def __init__(self, spec: DatasetSpec, media_dir: str, archive: Archive | None = None) -> None:
        self._spec, self._media_dir, self._archive = spec, media_dir, archive
        self._transform = spec.transform and RowTransform(spec.transform, spec.name)
        self._varies = bool(spec.prefixes or spec.system_prompts)
        self._usual = RowParser(spec, media_dir, archive)
        self._parsers: dict[tuple[str, str | None], RowParser] = {}

    def read(self, stored: Any, number: int) -> ParsedRow | None:
        """Return None for a row that is left out. `number` counts from 0, before `skip` is applied."""
        if self._transform and (stored := self._transform(stored, number)) is None:
            return None
        return (self._parser_for(number) if self._varies else self._usual).parse(stored)

    def _parser_for(self, number: int) -> RowParser:
        spec = self._spec
        prefix = _draw(spec.prefixes, b"prefix", number) or spec.prefix
        system_prompt = _draw(spec.system_prompts, b"system_prompt", number) or spec.system_prompt
        if (prefix, system_prompt) not in self._parsers:
            if len(self._parsers) >= _MOST_PARSERS:
                self._parsers.clear()
            drawn = replace(spec, prefix=prefix, system_prompt=system_prompt)
            self._parsers[prefix, system_prompt] = RowParser(drawn, self._media_dir, self._archive)
        return self._parsers[prefix, system_prompt]


def _draw(texts: tuple[str, ...], option: bytes, number: int) -> str:
    """Changing this would change the samples of runs that are under way."""
    return texts[xxh3_64_intdigest(option, number) % len(texts)] if texts else ""


class TransformedRows(Container):
    """A dataset's rows as its transform returns them, for the checks that are made as it is opened."""

    def __init__(self, spec: DatasetSpec, transform: UserFunction, containers: Sequence[Container]) -> None:
        self.name, self._containers = spec.name, containers
        self._transform = RowTransform(transform, spec.name)
        self._starts = list(accumulate(map(len, containers), initial=0))
        self.used = range(len(self))[spec.skip :][: spec.limit]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Any:
        if row not in self.used:
            return None
        part = bisect_right(self._starts, row) - 1
        return self._transform(self._containers[part].read(row - self._starts[part]), row)

    def keeps_any(self) -> bool:
        for row in chain(self.used[:: 1 + len(self.used) // _FIRST_CALLS_CHECKED], self.used):
            try:
                if self.read(row) is not None:
                    return True
            except BadSampleError:  # it is reported with the other bad rows
                return True
        return not self.used


class RowTransform:
    """Calls the user's function, and now and then calls it again to see that it gives the same."""

    def __init__(self, transform: UserFunction, dataset: str) -> None:
        self._transform, self._dataset = transform, dataset
        self._calls = 0

    def __call__(self, row: Any, number: int) -> Any:
        result = self._run(row, number)
        self._calls += 1
        is_early = self._calls <= _FIRST_CALLS_CHECKED
        if is_early or self._calls % _LATER_CALLS_PER_CHECK == 0:
            if _content(result) != _content(self._run(row, number)):
                raise self._not_repeatable(f"it gave two results for row {number + 1}")
            # A rare draw seldom shows in two results. We try twice, in case it was another thread that drew.
            if is_early and self._draws_globally(row, number) and self._draws_globally(row, number):
                raise self._not_repeatable("it draws from the global generator of random, numpy or torch")
        return result

    def _run(self, row: Any, number: int) -> Any:
        rng = random.Random(xxh3_64_intdigest(b"transform", number))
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


def _copied(value: Any) -> Any:
    """Copy a row's dicts and lists, so that a function which edits them leaves a dataset in memory as it is."""
    if isinstance(value, Mapping):
        return {key: _copied(entry) for key, entry in value.items()}
    return [_copied(entry) for entry in value] if type(value) is list else value


def _content(value: Any) -> Any:
    """Return a row in a form that `==` can compare, whatever arrays, images and NaNs it holds."""
    if isinstance(value, Mapping):
        return {key: _content(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_content(entry) for entry in value]
    if isinstance(value, str | bytes | int | None):
        return value
    from PIL.Image import Image  # here, so that reading text imports no image library

    if isinstance(value, Image):
        with suppress(OSError):  # a damaged image is reported when it is loaded
            return value.size, value.tobytes()
    return repr(value.tolist()) if hasattr(value, "tolist") else repr(value) if type(value) is float else type(value)


def _global_states() -> list[Any]:
    numpys: Any = np.random.get_state()
    torch = sys.modules.get("torch")  # whoever draws from it has imported it
    return [random.getstate(), numpys[1].tobytes(), numpys[2:], torch and torch.get_rng_state().numpy().tobytes()]
