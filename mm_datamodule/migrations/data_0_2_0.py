"""Which rows a checkpoint of 0.2.0 had trained.

For each component of its mixtures it has a list of records. One of a small dataset counts each row. One of a large
dataset is a position in a seeded order of its samples, which were sorted by length.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from mm_datamodule.errors import UserError
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.fitting import LengthRules
from mm_datamodule.index.selection import SelectedShare
from mm_datamodule.migrations.old_data import (
    LostPositionError,
    OldComponent,
    OldData,
    content_digest,
    first_held_out,
    samples_digest,
)
from mm_datamodule.mixture import RowSet
from mm_datamodule.planning.arrays import Ints
from mm_datamodule.planning.groups import SAMPLE, Samples, Sorting
from mm_datamodule.planning.order import PassOrder
from mm_datamodule.storage.array_text import array_from_text
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.counts import Mask

_MOST_ROWS_READ = 2_000_000  # to see that they are the same. A larger dataset has records with digests of its samples
Plain = Mapping[str, Any]


class SavedProgress:
    def __init__(self, old: OldData) -> None:
        self._old, self._plain = old, json.loads(zlib.decompress(base64.b85decode(old.state["course"])))
        self._first_components, self._components = self._plain["standings"]  # as its plan began, and now
        self._largest = {one["dataset"]: one for one in self._components if one["rank"] == 0}
        self.changes: list[str] = []  # sentences on what is not as it was
        self._datasets = {name: self._find(one) for name, one in self._largest.items()}
        if "mixture_schedule" not in old.state["settings"]:
            self.changes += self._other_datasets()
        if not self.changes and self._has_the_same_mixture is False:
            self.changes.append("The mixture differs in its weights or its repeats.")

    def components(self) -> list[OldComponent]:
        components = []
        for saved in self._components:
            if dataset := self._datasets[saved["dataset"]]:
                times = self._times(dataset, saved["rows"]["size"], saved["records"])
                rows = self._rows(saved["rows"])
                components.append(OldComponent(dataset=dataset, rank=saved["rank"], rows=rows, times=times))
        return components

    def start_if_plain(self) -> tuple[int, int] | None:
        """Return the epoch and total steps at which the run began, if a new run from there still gets its plan."""
        if self._first_components or self._old.selection.schedule or self.changes or not self._has_the_same_mixture:
            return None
        epoch, _, total_steps = self._plain["origin"]
        return epoch, total_steps

    @cached_property
    def _has_the_same_mixture(self) -> bool | None:
        """One digest covered the mixture and its samples. So it is None if those differ, or shared prefixes."""
        old = self._old
        if old.state["planner"] != 2 or old.settings.share_prefixes:
            return None
        datasets = [self._digest(number, old.selection.rows_of(number)) for number in range(len(old.indexed))]
        if "".join(one[:4] for one in datasets[:64]) != old.state["datasets"]:
            return None
        shares = [(step, one.weight, self._parts_of(one)) for step, own in old.selection.mixtures for one in own]
        return bool(digest(*datasets, digest(repr(shares))) == old.state["data"])

    def _parts_of(self, share: SelectedShare) -> list[tuple[int, str, int]]:
        parts = [
            (part.dataset, self._digest(part.dataset, rows), part.repeats * times)
            for part in share.parts
            for rows, times in part.numbered.layers()
        ]
        return [part for part in parts if part[1] != samples_digest(np.zeros(0, SAMPLE))]

    def _digest(self, dataset: int, rows: RowSet) -> str:
        return samples_digest(self._old.samples(self._old.indexed[dataset], rows.mask()))

    def _other_datasets(self) -> Iterator[str]:
        old, counts = self._old, {}  # how many rows the mixture took of each dataset, under its present name
        for name in self._plain["trained_on"]:
            found, saved = self._datasets.get(name), self._largest.get(name)  # it has none before its first step
            counts[found.name if found else name] = saved and saved["rows"]["count"]
        for number, dataset in enumerate(old.indexed):
            if dataset.name not in counts:
                yield f"Dataset {dataset.name!r} is new."
                continue
            is_alike = counts.pop(dataset.name) in (None, old.selection.rows_of(number).count)
            if not (is_alike or self._has_the_same_mixture):
                yield f"The mixture takes another number of rows from {dataset.name!r}."
        yield from (f"Dataset {name!r} is no longer in the mixture." for name in counts)

    def _find(self, saved: Plain) -> IndexedDataset | None:
        """Return the dataset that has a saved component's rows at the same numbers."""
        old, name, size = self._old, saved["dataset"], saved["rows"]["size"]

        def has_the_rows(dataset: IndexedDataset) -> bool:
            if dataset.size < size:
                return False
            return size > _MOST_ROWS_READ or content_digest(dataset.dataset, size) == str(saved["content"])

        namesake = next((one for one in old.indexed if one.name == name), None)
        if namesake is None:
            renamed = [one for one in old.indexed if one.name not in self._largest and one.size == size]
            return next((one for one in [*renamed, self._removed(name, size)] if one and has_the_rows(one)), None)
        if has_the_rows(namesake):
            if namesake.size > size:
                self.changes.append(f"Dataset {name!r} has more rows.")
            return namesake
        if namesake.size != size:
            self.changes.append(
                f"Dataset {name!r} has been edited, and release 0.2.0 knew rows only by their numbers, so it starts "
                "afresh. To keep its progress, resume once on the rows as they were, save a checkpoint, and edit then."
            )
            return None
        self.changes.append(
            f"Dataset {name!r} has been edited, or some of its rows are now read differently. Release 0.2.0 knew rows "
            'by their numbers, so "continue" is right only if none of them has moved.'
        )
        return namesake

    def _removed(self, name: str, size: int) -> IndexedDataset | None:
        """A dataset that has left the mixture keeps its progress if it can still be opened."""
        old = self._old
        with suppress(UserError):
            if size <= _MOST_ROWS_READ:
                alone = old.configured.with_settings(replace(old.settings, mixtures={"train": name}, schedule=()))
                return IndexedDataset(alone.selection("train").datasets[0], old.settings.cache_dir)
        return None

    def _rows(self, plain: Plain) -> Mask:
        pool = ~first_held_out(plain["size"], plain["held_out"])
        return RowSet.of(pool).taking(plain["count"], head=plain["head"]).mask()

    def _times(self, dataset: IndexedDataset, size: int, records: Sequence[int]) -> Ints:
        """Return the counts as `OldComponent` has them."""
        epoch, times = self._old.state["epoch"], np.zeros((2, size, 1), np.int32)
        for record in (self._plain["records"][number] for number in records):
            if "times" in record:
                times = array_from_text(record["times"], record["dtype"]).reshape(record["shape"]).astype(np.int32)
                times[1] *= record["epoch"] == epoch
                continue
            samples = self._sorted_samples(dataset, record)
            missing_parts = max(int(samples["part"].max()) + 1 - times.shape[2], 0)
            times = np.pad(times, [(0, 0), (0, 0), (0, missing_parts)])
            own = times[:, samples["row"], samples["part"]]
            _walk(own, record, in_this_epoch=record["epoch"] == epoch)
            own[0] -= max(own[0].min() - 1, 0)  # it kept one of the passes that all samples had had
            times[:, samples["row"], samples["part"]] = own
        return times

    def _sorted_samples(self, dataset: IndexedDataset, record: Plain) -> Samples:
        """Return the first sample of each group that the record's positions went through."""
        recipe, measuring, old = record["recipe"], record["measuring"], self._old
        saved = recipe["rules"]
        rules = LengthRules(
            max_length=saved["max_length"],
            overlong=saved["overlong"],
            bounds=tuple(saved["bounds"]),
            has_pairs=dataset.dataset.has_pairs,
            group_slots=saved["pair_slots"],
            separator=saved["separator"],
        )
        settings = replace(old.settings, max_length=rules.max_length, overlong=rules.overlong)
        opened = old.configured.with_settings(settings).open_dataset(dataset.dataset.source.spec, "train")
        budgets = {"image": ImageBudget(**measuring["image"]), "video": VideoBudget(**measuring["video"])}
        opened = replace(opened, options=replace(opened.options, **measuring | budgets))
        dataset, rows = IndexedDataset(opened, settings.cache_dir), self._rows(recipe["rows"])
        if samples_digest(old.samples(dataset, rows, rules)) != record["digest"]:
            raise LostPositionError(
                f"For a dataset as large as {dataset.name!r}, release 0.2.0 saved only a position in the order of its "
                "samples' lengths, and those lengths have changed: its rows or the tokenizer have, or rows are now "
                "read differently. To go on exactly, finish the run with release 0.2.0."
            )
        sorting = Sorting(by_length=recipe["sorting"]["by_length"], separator=recipe["sorting"]["pair_separator"])
        groups = old.groups(dataset, rows, rules, sorting)
        return groups.samples[groups.offsets[:-1]]


def _walk(times: Ints, record: Plain, *, in_this_epoch: bool) -> None:
    """Add what a record's positions trained. They went through the samples that were behind, and then through all."""
    route, (epoch_start, first_pending, stop) = record["route"], record["positions"]
    sizes, before = route["sizes"], times[0].copy()
    starts = [0, *accumulate(sizes[:-1])]
    first = starts[-1] if record["caught_up"] else 0
    if record["caught_up"]:
        times[0] = starts[-1] > 0
    pending = first_pending + np.flatnonzero(np.unpackbits(array_from_text(record["pending"])))
    for number, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        is_last = number == len(sizes) - 1
        members = np.arange(size) if is_last else np.flatnonzero(before <= before.min() + number)
        order = PassOrder(size=size, take=route["take"], key=route["key"], reshuffles=route["reshuffles"])
        end = stop if is_last else min(stop, start + size)
        spans = [(times[0], max(first, start))]
        if in_this_epoch:
            spans.append((times[1], max(first, start, epoch_start)))
        for counts, low in spans:
            if low < end:
                counts[members] += _visits(order, end - start) - _visits(order, low - start)
                untrained = pending[(pending >= low) & (pending < end)]
                np.subtract.at(counts, members[order.places(untrained - start)], 1)


def _visits(order: PassOrder, positions: int) -> Ints:
    """Return how often the first positions have visited each place."""
    passes, rest = divmod(positions, order.size)
    visits = np.full(order.size, passes, np.int32)
    visits[order.places(np.arange(positions - rest, positions))] += 1
    return visits
