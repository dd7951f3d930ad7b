"""The index itself: every row's layout as flat arrays."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from mm_datamodule.errors import BadSampleError, MediaError
from mm_datamodule.index.causes import Causes
from mm_datamodule.index.marks import Marks
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MEDIA_KINDS
from mm_datamodule.types.layout import Layout
from mm_datamodule.types.notices import NoticeCounts

FORMAT_VERSION = 6
MOST = 2**31 - 1  # rows, and samples, of one dataset

Numbers = NDArray[np.int32]
Arrays = dict[str, NDArray[Any]]
_BY_SAMPLE = ("label_spans", "media_spans", "marks")
_FIELDS = ("samples", *_BY_SAMPLE, "alike", "unreadable")


class MeasuredRow(NamedTuple):
    number: int
    samples: Sequence[Layout] | BadSampleError
    marks: Sequence[Marks] = ()  # one for each sample, if prefixes are to be shared or the row is a pair


@dataclass(frozen=True, kw_only=True, eq=False)
class RowIndex:
    """The measured rows of a source, or some of them. A row that a filter left out is in none of the arrays.

    A row has one sample or several, which lie side by side in `samples`. Other arrays name a sample by its place there.
    Every array is in the order of the rows.
    """

    samples: Numbers  # [samples, 3]: row, tokens, the most tokens that it may take from another sample
    label_spans: Numbers  # [spans, 3]: sample, start, end
    media_spans: Numbers  # [spans, 4]: sample, start, end, place of the kind in MEDIA_KINDS
    marks: Numbers  # [marks, 5]: sample, a prefix's tokens, its media tokens, the two halves of its digest
    alike: Numbers  # [pairs]: for preference data, how many tokens the two sides of each pair begin with alike
    unreadable: Numbers  # the bad rows whose media file may be mended while the row stays the same
    causes: Causes  # why each bad row is bad
    has_video: bool  # whether the numbers depend on the video budget
    notices: NoticeCounts = field(default_factory=NoticeCounts)
    content_sum: int = 0  # of the rows' hashes (content.py), modulo 2**64

    @classmethod
    def from_rows(cls, measured: Iterable[MeasuredRow], has_video: bool) -> Self:
        samples: list[tuple[int, ...]] = []
        labels: list[tuple[int, ...]] = []
        media: list[tuple[int, ...]] = []
        marked: list[tuple[int, Marks]] = []
        errors = {}
        for row, layouts, marks in sorted(measured, key=lambda one: one.number):
            if isinstance(layouts, BadSampleError):
                errors[row] = layouts
                continue
            marked += enumerate(marks, len(samples))
            for part, layout in enumerate(layouts):
                sample = len(samples)
                samples.append((row, layout.length, marks[part].limit if marks else 0))
                labels += [(sample, start, end) for start, end in layout.label_spans]
                media += [(sample, start, end, MEDIA_KINDS.index(kind)) for start, end, kind in layout.media_spans]
        return cls(
            samples=np.array(samples, np.int32).reshape(-1, 3),
            label_spans=np.array(labels, np.int32).reshape(-1, 3),
            media_spans=np.array(media, np.int32).reshape(-1, 4),
            marks=_table_of_marks(marked),
            alike=np.array([marks.alike for _, marks in marked if marks.alike is not None], np.int32),
            unreadable=np.array([row for row, error in errors.items() if isinstance(error, MediaError)], np.int32),
            causes=Causes.of({row: str(error) for row, error in errors.items()}),
            has_video=has_video,
        )

    @staticmethod
    def join(parts: Sequence["RowIndex"]) -> "RowIndex":
        """Join indexes of different rows, which may come in any order."""
        pieces = list(end_to_end(parts))
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return RowIndex(
            **fields_of(_in_row_order(arrays)),
            has_video=any(part.has_video for part in parts),
            notices=NoticeCounts.join(part.notices for part in parts),
            content_sum=sum(part.content_sum for part in parts) % 2**64,
        )

    @property
    def arrays(self) -> Arrays:
        arrays = {name: getattr(self, name) for name in _FIELDS}
        return dict(arrays, bad_rows=self.causes.rows, cause_ends=self.causes.ends, cause_text=self.causes.text)

    @cached_property
    def digest(self) -> str:
        """Of all the numbers, and of which rows are bad."""
        numbers = NumbersDigest()
        numbers.add(self.arrays)
        return numbers.result()

    @property
    def content_digest(self) -> str:
        """Of what the rows say, and of their order. No model, setting, folder or media file changes it."""
        return f"{self.content_sum:016x}"

    @cached_property
    def most_parts(self) -> int:
        """The most samples that one row has, and at least 1."""
        firsts = np.flatnonzero(np.diff(self.samples[:, 0], prepend=-1))
        return int(np.diff(firsts, append=len(self.samples)).max(initial=1))

    def block(self, start: int, stop: int, *, renumber: bool = True) -> "RowIndex":
        """Return a copy of the rows from `start` to `stop`, without notices or content. They count from 0 in it."""
        start, stop, arrays = int(start), int(stop), self.arrays

        def between(name: str, low: int, high: int) -> tuple[int, int]:
            keys = arrays[name] if arrays[name].ndim == 1 else arrays[name][:, 0]
            first = bisect_left(keys, low)  # np.searchsorted would copy the whole column
            last = bisect_left(keys, high, first)
            self._check(name, max(first - 1, 0), last + 1)  # if the neighbours are sound, the search was right
            return first, last

        first, last = between("samples", start, stop)
        first_bad, last_bad = between("bad_rows", start, stop)
        self._check("cause_ends", max(first_bad - 1, 0), last_bad)
        text_start, text_end = (int(self.causes.ends[bad - 1]) if bad else 0 for bad in (first_bad, last_bad))
        places = {
            "samples": (first, last),
            **{name: between(name, first, last) for name in _BY_SAMPLE},
            "alike": (first // 2, last // 2),
            "unreadable": between("unreadable", start, stop),
            "bad_rows": (first_bad, last_bad),
            "cause_ends": (first_bad, last_bad),
            "cause_text": (text_start, text_end),
        }
        for name in ("alike", "cause_text"):
            self._check(name, *places[name])
        own = {name: arrays[name][begin:end].copy() for name, (begin, end) in places.items()}
        for name in _BY_SAMPLE:
            own[name][:, 0] -= first
        own["cause_ends"] -= text_start
        if renumber:
            for rows in (own["samples"][:, 0], own["unreadable"], own["bad_rows"]):
                rows -= start
        return RowIndex(**fields_of(own), has_video=self.has_video)

    def without_unreadable(self) -> "RowIndex":
        kept = np.setdiff1d(self.causes.rows, self.unreadable).tolist()
        return replace(self, unreadable=self.unreadable[:0], causes=Causes.of({row: self.causes[row] for row in kept}))

    def _check(self, name: str, start: int, stop: int) -> None:
        """Raise if these entries of an array are damaged, which only those in a file can be."""


class NumbersDigest:
    """The digest of an index whose arrays come piece by piece. It does not depend on where they are cut."""

    def __init__(self) -> None:
        self._hashers = {name: xxh3_128() for name in ("samples", *_BY_SAMPLE, "alike", "bad_rows")}

    def add(self, arrays: Arrays) -> None:
        for name, hasher in self._hashers.items():
            hasher.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)

    def result(self) -> str:
        return digest(*(hasher.hexdigest() for hasher in self._hashers.values()))


def end_to_end(parts: Iterable[RowIndex]) -> Iterator[Arrays]:
    """Yield each part's arrays as they are to lie behind those of the parts before it."""
    samples = text = 0
    for part in parts:
        arrays = part.arrays
        for name in _BY_SAMPLE:
            if samples and len(arrays[name]):
                arrays[name] = arrays[name].copy()
                arrays[name][:, 0] += samples
        arrays["cause_ends"] = arrays["cause_ends"] + text
        samples, text = samples + len(part.samples), text + len(part.causes.text)
        yield arrays


def fields_of(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Undo `RowIndex.arrays`."""
    causes = Causes(arrays["bad_rows"], arrays["cause_ends"], arrays["cause_text"])
    return {name: arrays[name] for name in _FIELDS} | {"causes": causes}


def _in_row_order(arrays: Arrays) -> Arrays:
    rows, bad = arrays["samples"][:, 0], arrays["bad_rows"]
    if (rows[1:] < rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        places = np.argsort(order)
        arrays["samples"] = arrays["samples"][order]
        if len(arrays["alike"]):
            arrays["alike"] = arrays["alike"][order[::2] // 2]
        for name in _BY_SAMPLE:
            arrays[name][:, 0] = places[arrays[name][:, 0]]
            arrays[name] = arrays[name][np.argsort(arrays[name][:, 0], kind="stable")]
    if (bad[1:] < bad[:-1]).any():
        texts = np.split(arrays["cause_text"], arrays["cause_ends"][:-1])
        order = np.argsort(bad)
        arrays["bad_rows"] = bad[order]
        arrays["cause_ends"] = np.diff(arrays["cause_ends"], prepend=0)[order].cumsum()
        arrays["cause_text"] = np.concatenate([texts[place] for place in order])
        arrays["unreadable"].sort()
    return arrays


def _table_of_marks(marked: Sequence[tuple[int, Marks]]) -> Numbers:
    counts = [len(marks.depths) for _, marks in marked]
    table = np.empty((sum(counts), 5), np.int32)
    if len(table):
        table[:, 0] = np.repeat([sample for sample, _ in marked], counts)
        table[:, 1] = [depth for _, marks in marked for depth in marks.depths]
        table[:, 2] = [depth for _, marks in marked for depth in marks.media_depths]
        table[:, 3:] = np.concatenate([marks.digests for _, marks in marked]).view(np.int32).reshape(-1, 2)
    return table
