"""Which rows a checkpoint of 0.2.0 had trained.

For each component of its mixtures it has a list of records. One of a small dataset counts each row. One of a large
dataset is a position in a seeded order of its samples, which were sorted by length.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from mm_datamodule.errors import UserError
from mm_datamodule.index.filtered import IndexedDataset
from mm_datamodule.index.fitting import LengthRules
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
from mm_datamodule.planning.groups import Samples, Sorting
from mm_datamodule.planning.order import PassOrder
from mm_datamodule.storage.array_text import array_from_text
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.counts import Mask

_MOST_ROWS_READ = 2_000_000  # to see that they are the same. A larger dataset has records with digests of its samples
Plain = Mapping[str, Any]


class SavedCourse:
    def __init__(self, old: OldData) -> None:
        self._old, self._plain = old, json.loads(zlib.decompress(base64.b85decode(old.state["course"])))
        self.changes: list[str] = []  # sentences on the datasets that are not what they were
        standings = self._plain["standings"][1]
        self._datasets = {name: self._find(one) for name, one in {one["dataset"]: one for one in standings}.items()}
        if "mixture_schedule" not in old.state["settings"]:
            found = {name: self._datasets.get(name) for name in self._plain["trained_on"]}
            names = {name: dataset.name if dataset else name for name, dataset in found.items()}
            present = [dataset.name for dataset in old.indexed]
            self.changes += (f"Dataset {name!r} is new." for name in present if name not in names.values())
            self.changes += (
                f"Dataset {name!r} is no longer in the mixture." for name in names if names[name] not in present
            )

    def components(self) -> list[OldComponent]:
        components = []
        for standing in self._plain["standings"][1]:
            if dataset := self._datasets[standing["dataset"]]:
                times = self._times(dataset, standing["rows"]["size"], standing["records"])
                rows = self._rows(standing["rows"])
                components.append(OldComponent(dataset=dataset, rank=standing["rank"], rows=rows, times=times))
        return components

    def origin_if_plain(self) -> tuple[int, int] | None:
        """Return the epoch and total steps at which the run began, if a new run from there still gets its plan."""
        old, (epoch, _, total_steps) = self._old, self._plain["origin"]
        was_plain = old.state["planner"] == 2 and not self._plain["standings"][0] and not old.settings.share_prefixes
        if not was_plain or old.selection.schedule or self.changes:
            return None

        def digest_of(dataset: int, rows: RowSet) -> str | None:
            samples = old.samples(old.indexed[dataset], rows.mask())
            return samples_digest(samples) if len(samples) else None

        taken = []
        for share in old.selection.shares:
            layers = ((part, *layer) for part in share.parts for layer in part.numbered.layers())
            parts = [
                (part.dataset, digest_of(part.dataset, rows), part.repeats * times) for part, rows, times in layers
            ]
            taken.append((0, share.weight, [part for part in parts if part[1]]))
        whole = (samples_digest(old.samples(one, old.selection.rows_of(n).mask())) for n, one in enumerate(old.indexed))
        return (epoch, total_steps) if digest(*whole, digest(repr(taken))) == old.state["data"] else None

    def _find(self, standing: Plain) -> IndexedDataset | None:
        """Return the dataset that has a standing's rows at the same numbers."""
        old, name, size = self._old, standing["dataset"], standing["rows"]["size"]
        saved_names = {one["dataset"] for one in self._plain["standings"][1]}
        namesake = next((one for one in old.indexed if one.name == name), None)
        renamed = [one for one in old.indexed if one.name not in saved_names and one.size == size]
        for dataset in [namesake] if namesake else [*renamed, self._removed(name, size)]:
            if dataset is None or dataset.size < size:
                continue
            if size > _MOST_ROWS_READ or content_digest(dataset.dataset, size) == standing["content"]:
                self.changes += [f"Dataset {name!r} has more rows."] * (dataset.size > size and dataset is namesake)
                return dataset
        if namesake is None:
            return None
        if namesake.size != size:
            self.changes.append(
                f"Dataset {name!r} has been edited, and release 0.2.0 could not follow that. It starts afresh."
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
        epoch, times = self._old.state["epoch"], np.zeros((2, size, 1), np.int32)
        for record in (self._plain["records"][number] for number in records):
            if "times" in record:
                times = array_from_text(record["times"], record["dtype"]).reshape(record["shape"]).astype(np.int32)
                times[1] *= record["epoch"] == epoch
                continue
            samples = self._sorted_samples(dataset, record)
            times = np.pad(times, [(0, 0), (0, 0), (0, max(int(samples["part"].max()) + 1 - times.shape[2], 0))])
            own = times[:, samples["row"], samples["part"]]
            _walk(own, record, in_this_epoch=record["epoch"] == epoch)
            own[0] -= max(own[0].min() - 1, 0)
            times[:, samples["row"], samples["part"]] = own
        return times

    def _sorted_samples(self, dataset: IndexedDataset, record: Plain) -> Samples:
        """Return the first sample of each group that the record's positions went through."""
        recipe, measuring, old = record["recipe"], record["measuring"], self._old
        rules = LengthRules(**recipe["rules"] | {"bounds": tuple(recipe["rules"]["bounds"])})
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
        for counts, low in zip(times[: 1 + in_this_epoch], (first, max(first, epoch_start)), strict=False):
            low = max(low, start)
            if low < end:
                counts[members] += _visits(order, end - start) - _visits(order, low - start)
                np.subtract.at(counts, members[order.places(pending[(pending >= low) & (pending < end)] - start)], 1)


def _visits(order: PassOrder, positions: int) -> Ints:
    """Return how often the first positions have visited each place."""
    passes, rest = divmod(positions, order.size)
    return passes + np.bincount(order.places(np.arange(positions - rest, positions)), minlength=order.size).astype(
        np.int32
    )
