"""Where each dataset stands: which of its rows have come, in a form that outlasts a change of mixture or settings.

A standing is a list of records. A small dataset has one, which counts each row. A large one has a record for each
stage of the run, which holds the order of its lane and a position in it, so that its size does not follow the rows.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.fitting import LengthRules
from mm_datamodule.index.survey import Recipe
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning.lanes import Progress, Route
from mm_datamodule.planning.lines import Sorting
from mm_datamodule.types.budgets import ImageBudget, VideoBudget


@dataclass(frozen=True, kw_only=True, eq=False)
class Counted:
    """How often each sample has come. It replaces all earlier records."""

    epoch: int
    # [2, rows, samples of a row]: in all, less the passes that every row has had but one; and in `epoch`
    times: NDArray[np.signedinteger[Any]]

    def with_parts(self, parts: int) -> Self:
        """Follow train_on to or from "each_answer". A row has come if any of its answers has, and the other way."""
        if (parts == 1) == (self.times.shape[2] == 1):
            return self
        return replace(self, times=self.times.max(2, keepdims=True).repeat(parts, 2))

    def plain(self) -> dict[str, Any]:
        times = self.times.astype(np.min_scalar_type(-1 - int(self.times.max(initial=0))).newbyteorder("<"))
        return {"epoch": self.epoch, "shape": times.shape, "dtype": times.dtype.str, "times": _as_text(times)}

    @classmethod
    def read(cls, plain: dict[str, Any]) -> Self:
        return cls(epoch=plain["epoch"], times=_as_array(plain["times"], plain["dtype"]).reshape(plain["shape"]))


@dataclass(frozen=True, kw_only=True, eq=False)
class Walked:
    """How far one stage came along a lane, and all that is needed to make that lane again."""

    epoch: int  # the one that it ended in
    progress: Progress
    recipe: Recipe
    measuring: dict[str, Any]  # the dataset's `EncodeOptions` that follow the run's settings
    digest: str  # of the whole line
    caught_up: bool = False  # no row was behind any more, so the records before this one were dropped

    def plain(self) -> dict[str, Any]:
        progress = self.progress
        first = int(progress.pending[0]) if len(progress.pending) else progress.stop
        is_pending = np.zeros(progress.stop - first, np.bool_)
        is_pending[progress.pending - first] = True
        return {
            "epoch": self.epoch,
            "route": asdict(progress.route),
            "positions": [progress.epoch_start, first, progress.stop],
            "pending": _as_text(np.packbits(is_pending)),
            "recipe": asdict(self.recipe),
            "measuring": self.measuring | {name: asdict(self.measuring[name]) for name in ("image", "video")},
            "digest": self.digest,
            "caught_up": self.caught_up,
        }

    @classmethod
    def read(cls, plain: dict[str, Any]) -> Self:
        route, recipe, measuring = plain["route"], plain["recipe"], plain["measuring"]
        epoch_start, first, stop = plain["positions"]
        return cls(
            epoch=plain["epoch"],
            progress=Progress(
                route=Route(**route | {"sizes": tuple(route["sizes"])}),
                epoch_start=epoch_start,
                stop=stop,
                pending=first + np.flatnonzero(np.unpackbits(_as_array(plain["pending"], "u1"))),
            ),
            recipe=Recipe(
                rows=RowSet(**recipe["rows"]),
                rules=LengthRules(**recipe["rules"] | {"bounds": tuple(recipe["rules"]["bounds"])}),
                sorting=Sorting(**recipe["sorting"]),
            ),
            measuring=measuring
            | {"image": ImageBudget(**measuring["image"]), "video": VideoBudget(**measuring["video"])},
            digest=plain["digest"],
            caught_up=plain["caught_up"],
        )


Record = Counted | Walked


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Of one part of a mixture. "a+a#50" has two, so that the rows of the second still come twice as often."""

    dataset: str
    content: str  # a digest of what the dataset's rows say
    place: str = ""  # a digest of where it lies, if it has media
    rank: int = 0  # among its dataset's parts, from the largest down
    rows: RowSet
    records: tuple[Record, ...] = ()

    def walked(self, record: Walked, epoch: int) -> Self:
        """Add a record, in the run's epoch `epoch`. Earlier ones go once they tell nothing that it does not."""
        progress, whole_from = record.progress, record.progress.route.starts[-1]
        all_have_come = whole_from or progress.route.sizes[-1]  # if none was behind, only a whole pass shows that
        if (
            self.records
            and min([progress.stop, *progress.pending[:1]]) >= all_have_come
            and (record.epoch < epoch or progress.epoch_start >= whole_from)
            and all(one.epoch < epoch for one in self.records)
            and all(map(self._has_all_rows_of, self.records))
        ):
            return replace(self, records=(replace(record, caught_up=True),))
        return replace(self, records=(*self.records, record))

    def _has_all_rows_of(self, record: Record) -> bool:
        """Otherwise the record tells of rows that are resting, as when "a" has shrunk to "a#10"."""
        return self.rows.count == self.rows.size or (isinstance(record, Walked) and record.recipe.rows == self.rows)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A step from which a run is planned anew, and where the datasets stood just before it."""

    epoch: int = 0
    step: int = 0  # within that epoch
    total_steps: int = 0
    standings: tuple[Standing, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SavedCourse:
    """What a checkpoint keeps: the origin for going on exactly, and the present standings for going on otherwise."""

    origin: Origin
    standings: tuple[Standing, ...]
    trained_on: Sequence[str]  # the datasets of the present mixture

    def write(self) -> str:
        """Return short text, which any checkpoint format can hold. A record that both lists have is written once."""
        both = self.origin.standings, self.standings
        records = {record: None for standings in both for one in standings for record in one.records}
        numbers = {record: number for number, record in enumerate(records)}
        plain = {
            "origin": [self.origin.epoch, self.origin.step, self.origin.total_steps],
            "trained_on": list(self.trained_on),
            "records": [record.plain() for record in records],
            "standings": [
                [vars(one) | {"rows": asdict(one.rows), "records": [numbers[r] for r in one.records]} for one in own]
                for own in both
            ],
        }
        return base64.b85encode(zlib.compress(json.dumps(plain).encode())).decode()

    @classmethod
    def read(cls, text: str) -> Self:
        plain = json.loads(zlib.decompress(base64.b85decode(text)))
        records = [Counted.read(one) if "times" in one else Walked.read(one) for one in plain["records"]]
        first, present = (
            tuple(
                Standing(**one | {"rows": RowSet(**one["rows"]), "records": tuple(records[n] for n in one["records"])})
                for one in standings
            )
            for standings in plain["standings"]
        )
        epoch, step, total_steps = plain["origin"]
        origin = Origin(epoch=epoch, step=step, total_steps=total_steps, standings=first)
        return cls(origin=origin, standings=present, trained_on=plain["trained_on"])


def _as_text(array: NDArray[Any]) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _as_array(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
