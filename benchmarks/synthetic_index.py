"""A dataset of any number of rows that takes no disk, and its index, which is written in seconds and not measured.

    module = MultimodalDataModule(model, registry={"a": dataset(10**8)}, mixture="a", max_length=4096)
    write_index(module)

The rows are token ids, with the lengths of a workload, and have no media. Every token but the first is labelled. The
loader reads them as it does any user's dataset, and checks each against the index.
"""

from dataclasses import replace

import numpy as np

from benchmarks import workloads
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.errors import MediaError
from mm_datamodule.index.cache import WHOLE, IndexFolder
from mm_datamodule.index.causes import Causes
from mm_datamodule.index.numbers import RowIndex
from mm_datamodule.planning.order import mixed

_LENGTH_BITS = 16  # the lengths are drawn from this many bits' worth of the workload's
_CHUNK_ROWS = 2**17
PROMPT = 64  # tokens


class SyntheticRows:
    def __init__(self, rows, workload="chat", by_length=False, bad_every=0, unreadable=False, prompts=False):
        self.prompt = PROMPT * prompts
        self._rows, self._by_length, self._bad_every, self._unreadable = rows, by_length, bad_every, unreadable
        self._lengths = np.sort(workloads.make(workload, 2**_LENGTH_BITS).lengths)

    def __len__(self):
        return self._rows

    def __getitem__(self, row):
        rows = np.array([row])
        if self._unreadable and self.are_bad(rows)[0]:
            raise MediaError("its image cannot be read.")
        if self.are_bad(rows)[0]:
            return {"input_ids": "broken"}
        answer = [10 + row % 50] * int(self.lengths(rows)[0])
        return {"input_ids": [10 + row // 5 % 50] * self.prompt + answer, "labels": [-100] * self.prompt + answer}

    def are_bad(self, rows):
        return rows % self._bad_every == self._bad_every - 1 if self._bad_every else np.zeros(len(rows), bool)

    def lengths(self, rows):
        if self._by_length:
            return self._lengths[(rows.astype(np.int64) << _LENGTH_BITS) // self._rows]
        bits = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        return self._lengths[bits >> np.uint64(64 - _LENGTH_BITS)]


def dataset(rows, workload="chat", *, by_length=False, bad_every=0, unreadable=False, prompts=False):
    """Return a registry's entry. `by_length` sorts the rows, and with `bad_every=100` each hundredth one is bad.

    With `unreadable`, it is bad as a row is whose media file is missing, and which a checkpoint has to list.
    With `prompts`, each five rows begin alike, with tokens that are not labelled.
    """
    arguments = dict(rows=rows, workload=workload, by_length=by_length, bad_every=bad_every, unreadable=unreadable)
    return {"class_path": "benchmarks.synthetic_index.SyntheticRows", "init_args": arguments | {"prompts": prompts}}


def open_datasets(module):
    return imagined_run(module).configured.selection("train").datasets


def write_index(module):
    """Write the index of each of a DataModule's training datasets, unless it is there, and return their paths."""
    paths = []
    for opened in open_datasets(module):
        folder = IndexFolder(opened, imagined_run(module).configured.settings.cache_dir)
        if not folder.find(WHOLE):
            starts = range(0, len(opened.source), _CHUNK_ROWS)
            make = chunk_maker(opened)
            folder.save(WHOLE, lambda make=make, starts=starts: (make(range(at, at + _CHUNK_ROWS)) for at in starts))
        paths.append(folder.find(WHOLE))
    return paths


def chunk_maker(opened):
    """Return a function that gives what `opened.measure` would for a range of rows, but for the ids' values."""
    synthetic, empty = SyntheticRows(**opened.source.spec.init_args), RowIndex.from_rows([], has_video=False)
    first = np.arange(min(len(synthetic), _CHUNK_ROWS))
    example = opened.measure(first[synthetic.are_bad(first)][:1].tolist())
    cause = example.causes.text

    def make(wanted):
        rows = np.arange(wanted.start, min(wanted.stop, len(synthetic)), dtype=np.int32)
        is_bad = synthetic.are_bad(rows)
        good, bad = rows[~is_bad], rows[is_bad]
        ids = np.where(is_bad, 0, mixed(rows + 1).view(np.int64))
        lengths, places = synthetic.lengths(good), np.arange(len(good), dtype=np.int32)
        prompt = np.full_like(good, synthetic.prompt)
        digests = mixed(good // 5 + 1).view(np.int32).reshape(-1, 2)
        hashes = np.column_stack([places, prompt - 1, 0 * good, digests]) if synthetic.prompt else empty.prefix_hashes
        return replace(
            empty,
            samples=np.stack([good, prompt + lengths, np.maximum(prompt - 1, 0)], 1),
            prefix_hashes=hashes,
            label_spans=np.stack([places, np.maximum(prompt, 1), prompt + lengths], 1),
            causes=Causes(bad, len(cause) * np.arange(1, len(bad) + 1), np.tile(cause, len(bad))),
            unreadable=bad if len(example.unreadable) else bad[:0],
            identities=np.stack([rows, ids, ids, 0 * ids], 1),
        )

    return make
