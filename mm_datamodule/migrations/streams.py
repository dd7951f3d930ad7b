"""The state of an older release's stream.

Release 0.2.0 drew rows in today's order, so its progress is only written anew. A run that began under 0.1.0 had another
order, which a state names as planner 1. Its packs are made again from the index, to find the rows that its epoch still
had, and today's stream takes those as the rest of that epoch.
"""

import base64
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from mm_datamodule.batching.buffer import PackBuffer
from mm_datamodule.index.selection import Selection
from mm_datamodule.migrations.first_planner import FirstPlanner, Group, SampleSizes
from mm_datamodule.migrations.old_data import LostPositionError, OldData
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.run.comparison import PER_STEP, describe
from mm_datamodule.run.left_out import LeftOut
from mm_datamodule.run.row_list import counts_as_text
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.stream_progress import EpochStart, RankProgress, StreamProgress, WorkerProgress
from mm_datamodule.storage.array_text import array_as_text
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.counts import Counts

_BUFFER_SIZE = 200
_MOST_LISTED, _MOST_LISTED_A_ROW = 100_000_000, 10  # past both, an epoch was listed without its shares' common repeats


def entries_of_stream(old: OldData, train: OpenSplit, sides: dict[str, Any]) -> dict[str, Any]:
    """`sides` are the entries that say which rows are held out."""
    state, datasets = old.state, old.written.datasets
    split, is_first_order = train.set_up_like({"settings": state["settings"], **sides}), state["planner"] == 1
    selection = old.selection if old.settings.val_fraction else old.written
    if state["data"] != digest(*(own["rows"] for own in split.digests.values()), _digest(selection, is_first_order)):
        return describe(split) | sides | {"known_changes": ["The mixture or its datasets' rows differ."]}
    no_ids = np.zeros(0, np.int64)
    start = EpochStart(
        epoch=state["epoch"], step=0, left_out=LeftOut(no_ids, [no_ids] * len(datasets)).texts, rows=None
    )
    progress = state.get("bookmark") and _rewritten(state["bookmark"])
    is_reordered = is_first_order and not all(dataset.source.iterable for dataset in datasets)
    if is_reordered and state["step"]:
        start["step"], start["rows"] = state["step"], _rows_to_come(old, selection, progress)
    entries = {"epoch_start": start, "progress": None if is_reordered else progress, "changed": is_reordered}
    return describe(split) | sides | entries


def _digest(selection: Selection, is_first_order: bool) -> str:
    taken = []
    for share in selection.shares:
        for part in share.parts:
            rows: object
            if part.rows is None:
                rows = True if is_first_order else None
            else:
                rows = int(part.rows.array().sum()) if is_first_order else (part.rows.count, part.rows.head)
            taken.append((share.weight, part.dataset, part.repeats, rows))
    return digest(repr(taken))


def _rewritten(bookmark: StreamProgress) -> StreamProgress:
    contents = (np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8) for text in bookmark["ranks"])
    return StreamProgress(epoch=bookmark["epoch"], step=bookmark["step"], ranks=list(map(array_as_text, contents)))


def _rows_to_come(old: OldData, selection: Selection, progress: StreamProgress | None) -> list[list[str]]:
    """Return how often the rest of the epoch has each row of each dataset."""
    if any(dataset.source.iterable for dataset in selection.datasets):
        raise LostPositionError(
            "This run began under release 0.1.0, which mixed the rows of files with those of an iterable dataset in "
            "another order, so its step does not tell which were trained. To lose and repeat no row, finish this epoch "
            "with the release that saved the checkpoint, and go on from the epoch's end."
        )
    state, settings = old.state, old.state["settings"]
    firsts = running_totals(np.array([dataset.size for dataset in old.indexed]))  # rows count on through the datasets
    drawn, lengths = _epoch(old, selection, firsts), np.zeros(firsts[-1], np.int32)
    for number, dataset in enumerate(old.indexed):
        samples = old.samples(dataset, selection.rows_of(number).mask())
        lengths[firsts[number] + samples["row"]] = samples["length"]

    ranks, workers = settings["ranks"], max(settings["num_workers"], 1)
    buffer = PackBuffer(old.plan_settings.longest_pack, _BUFFER_SIZE, old.plan_settings.separator)
    packs = (state["step"] - (progress["step"] if progress else 0)) * settings[PER_STEP] // ranks
    is_to_come = np.zeros(len(drawn), np.bool_)
    for rank in range(ranks):
        own = (
            RankProgress.from_text(progress["ranks"][rank]) if progress else RankProgress([WorkerProgress()] * workers)
        )
        streams = []
        for worker in np.roll(np.arange(workers), -own.next_worker):
            shard = np.arange(rank * workers + worker, len(drawn), ranks * workers)
            waiting = [place for place, _ in own.workers[worker].waiting]
            positions = np.append(shard[waiting], shard[own.workers[worker].next_place :])
            is_to_come[positions] = True
            usable = positions[lengths[drawn[positions]] > 0]
            streams.append(buffer.packs(usable, lambda position: int(lengths[drawn[position]])))
        for pack in islice(_in_turn(streams), packs):
            is_to_come[pack] = False
    times = np.bincount(drawn[is_to_come], minlength=firsts[-1])
    return [counts_as_text(Counts.of(own)) for own in np.split(times, firsts[1:-1])]


def _epoch(old: OldData, selection: Selection, firsts: Ints) -> Ints:
    """Return the epoch's rows in the order of 0.1.0, whose planner drew them as if all samples had one length."""
    parts = list(chain.from_iterable(share.parts for share in selection.shares))
    pools = {part.dataset: part.numbered.pool for part in parts}
    most = max(_MOST_LISTED, _MOST_LISTED_A_ROW * sum(pools.values()))
    too_many = sum(part.numbered.count * part.repeats for part in parts) > most
    groups, listed, count = [], [], 0
    for share in selection.shares:
        start, common = count, math.gcd(*(part.repeats for part in share.parts)) if too_many else 1
        for part in share.parts:
            listed.append(np.tile(firsts[part.dataset] + part.numbered.array(), part.repeats // common))
            count += len(listed[-1])
        if count > start or share.weight is not None:
            groups.append(Group(name=share.name, start=start, stop=count, weight=share.weight, repeats=common))
    ones = np.ones(count, np.int32)
    sizes = SampleSizes(lengths=ones, label_tokens=ones, media_tokens=np.zeros_like(ones))
    settings = old.configured.plan_settings("train")
    settings = replace(settings, batching="pad", micro_batch_size=1, separator=0, pad_to_multiple_of=1)
    plan = FirstPlanner(sizes, groups, settings).epoch(old.state["epoch"] if settings.shuffle else 0)
    return np.concatenate(listed)[plan.sample_ids]


def _in_turn(streams: Sequence[Iterator[list[int]]]) -> Iterator[list[int]]:
    """Take a pack from each worker in turn, as a DataLoader does."""
    while packs := [pack for stream in streams for pack in islice(stream, 1)]:
        yield from packs
