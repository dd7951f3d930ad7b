"""What becomes of the rows that a mixture takes from one dataset, counted block by block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import DataError
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.fitting import FittedRows, RowStatus
from mm_datamodule.index.length_loss import length_loss
from mm_datamodule.index.numbers import Numbers
from mm_datamodule.planning.groups import Samples
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.notices import NoticeCounts
from mm_datamodule.types.overlong import LengthLoss

LOST = np.dtype([("row", "<i4"), ("status", "u1"), ("uncut_length", "<i4")])
_LOST_AT_ONCE = 1 << 12
_SPREAD = 32  # samples of each kind of media that are noted from all over the rows


@dataclass(frozen=True, kw_only=True, eq=False)
class BadRows(Sequence[BadRow]):
    """There may be millions, so each is read and put into words only when it is asked for."""

    size: int
    read: Callable[[int, int], NDArray[np.void]]  # gives LOST, from one place up to another
    explain: Callable[[int, RowStatus, int], BadRow]
    key: str | None  # changes with anything that they say. Only those of a stored index have one

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[BadRow]:
        for start in range(0, self.size, _LOST_AT_ONCE):
            for row, status, length in self.read(start, start + _LOST_AT_ONCE).tolist():
                yield self.explain(row, RowStatus(status), length)

    @cached_property
    def digest(self) -> str:
        return self.key or digest(*(row.as_line().decode() for row in self))

    @overload
    def __getitem__(self, place: int) -> BadRow: ...
    @overload
    def __getitem__(self, place: slice) -> list[BadRow]: ...
    def __getitem__(self, place: int | slice) -> BadRow | list[BadRow]:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        place = range(self.size)[place]
        row, status, length = self.read(place, place + 1)[0].item()
        return self.explain(row, RowStatus(status), length)


@dataclass(frozen=True, kw_only=True)
class Statistics:
    statuses: dict[RowStatus, int]  # of the distinct rows
    bad_rows: BadRows
    overlong_error: DataError | None  # what overlong="raise" has to say of the first row that is too long
    loss: LengthLoss
    notices: NoticeCounts  # of all the dataset's rows, whether the mixture takes them or not
    # Of the usable samples, under the names of `weight_by` and "media_tokens". In "samples", a group counts as one.
    totals: dict[str, int]
    with_media: dict[MediaKind, int]  # how many samples hold each kind
    largest_group: int  # the most samples of a row that are never parted
    notable: NDArray[np.void]  # a few samples that stand for all: see `notable_among`

    @property
    def rows(self) -> int:
        return sum(self.statuses.values()) - self.statuses[RowStatus.FILTERED]


class Counting:
    """Adds up the blocks of a dataset, into the plain values and arrays that the cache keeps for `Statistics`."""

    def __init__(self, samples: int) -> None:
        self._usable = Mask.empty(samples)
        self._statuses = np.zeros(len(RowStatus), np.int64)
        self._totals = dict.fromkeys(("samples", "tokens", "label_tokens", "media_tokens"), 0)
        self._with_media = dict.fromkeys(MEDIA_KINDS, 0)
        self._largest_group = 1
        self._first_overlong: int | None = None
        self._loss = LengthLoss()
        self._lost: list[NDArray[np.void]] = []
        self._notable: list[NDArray[np.void]] = []

    def add(self, start: int, fitted: FittedRows, taken: Numbers, samples: Samples) -> None:
        """`fitted` has the rows from `start` on, and `taken` those of them that the mixture takes."""
        statuses = fitted.statuses[taken]
        self._statuses += np.bincount(statuses, minlength=len(RowStatus))
        if self._first_overlong is None and len(overlong := fitted.overlong_among(taken)):
            self._first_overlong = start + int(overlong[0])
        lost = np.zeros(len(bad := taken[statuses >= RowStatus.UNLABELLED]), LOST)
        lost["row"], lost["status"], lost["uncut_length"] = start + bad, fitted.statuses[bad], fitted.uncut_lengths[bad]
        self._lost.append(lost)
        self._loss += length_loss(fitted, taken)
        self._totals["samples"] += len(samples) - int(samples["attached"].sum())
        self._largest_group = max(self._largest_group, 1 + int(samples["part"][samples["attached"]].max(initial=0)))
        for name, field in (("tokens", "length"), ("label_tokens",) * 2, ("media_tokens",) * 2):
            self._totals[name] += int(samples[field].sum(dtype=np.int64))
        for kind in MEDIA_KINDS:
            self._with_media[kind] += int(holds(samples, kind).sum())
        self._usable.flip(samples["number"])
        self._notable.append(notable_among(samples))

    def notes(self) -> dict[str, Any]:
        return {
            "statuses": self._statuses.tolist(),
            "totals": self._totals,
            "with_media": self._with_media,
            "largest_group": self._largest_group,
            "first_overlong": self._first_overlong,
            "loss": vars(self._loss) | {"needs": list(self._loss.needs.items())},
        }

    def arrays(self) -> dict[str, NDArray[Any]]:
        notable = notable_among(np.concatenate(self._notable))
        return {"lost": np.concatenate(self._lost), "notable": notable, "usable": self._usable.bits}


def holds(samples: NDArray[np.void], kind: MediaKind) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = samples["media_kinds"] & (1 << MEDIA_KINDS.index(kind)) > 0
    return found


def notable_among(samples: NDArray[np.void]) -> NDArray[np.void]:
    """Keep the shortest and longest samples, and for each kind of media the shortest, lightest, heaviest and others."""
    kept = [int(samples["length"].argmin()), int(samples["length"].argmax())] if len(samples) else []
    for kind in MEDIA_KINDS:
        if len(own := np.flatnonzero(holds(samples, kind))):
            lengths, media_tokens = samples["length"][own], samples["media_tokens"][own]
            spread = np.linspace(0, len(own) - 1, _SPREAD, dtype=int)
            kept += own[[lengths.argmin(), media_tokens.argmin(), media_tokens.argmax(), *spread]].tolist()
    return samples[sorted(set(kept))]
