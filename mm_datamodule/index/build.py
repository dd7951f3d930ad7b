"""Building an index in parallel, chunk by chunk, so that a killed job or several jobs at once lose nothing."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch.utils.data
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mm_datamodule.errors import DataError, UserError
from mm_datamodule.index.cache import WHOLE, IndexFolder, check_size
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import RowIndex
from mm_datamodule.index.stored import StoredIndex
from mm_datamodule.index.workers import prepare_worker, unchanged, usable_cores
from mm_datamodule.storage.cache_file import UnwritableCacheError
from mm_datamodule.types.notices import NoticeCounts
from mm_datamodule.types.text import counted

log = logging.getLogger(__name__)
_MOST_BUILDS = 4  # a build is repeated if a chunk turns out damaged, or a job with other settings has removed it
_MOST_CHUNKS = 8192  # each is two files in one folder
_UNREADABLE_ROWS_TRIED = 256
_ROWS_COPIED_AT_ONCE = 2**17


class _MissingChunkError(Exception):
    pass


def build_index(
    dataset: OpenDataset,
    cache_dir: Path,
    *,
    processes: int | None = None,
    shard: tuple[int, int] = (0, 1),
    thorough: bool = False,
) -> None:
    """Bring a dataset's cached index up to date. With `shard=(k, n)`, measure every n-th chunk only.

    An index that is there takes a bounded time, unless `thorough` asks to check all of it for damage, and to try
    every unreadable row again.
    """
    if dataset.source.key is None:
        return
    folder = IndexFolder(dataset, cache_dir)
    if thorough:
        folder.load(WHOLE, check=True)
    index: StoredIndex | None
    if shard[1] == 1:
        index = _load_or_build(dataset, folder, processes)
    else:
        index = folder.load(WHOLE) or _build(dataset, folder, processes, shard)
    if index is not None and len(index.unreadable):  # even a new index may hold chunks from long ago
        _retry_unreadable(dataset, folder, index, processes, thorough)


def load_index(dataset: OpenDataset, cache_dir: Path) -> RowIndex:
    """A dataset's index, which is built if need be."""
    if dataset.source.key is None:  # nothing tells whether an object in memory has changed, so it is not cached
        dataset.check_media_dir()
        return _measure_in_memory(dataset, chunks_of(len(dataset.source)), None)
    return _load_or_build(dataset, IndexFolder(dataset, cache_dir), None)


def _load_or_build(dataset: OpenDataset, folder: IndexFolder, processes: int | None) -> StoredIndex:
    for _ in range(_MOST_BUILDS):
        if index := folder.load(WHOLE) or _build(dataset, folder, processes, (0, 1)):
            return index
    raise DataError(
        f"The index of {dataset.name!r} cannot be completed: files in {folder.path} keep being removed or damaged. "
        "Set another cache_dir."
    )


def _build(
    dataset: OpenDataset, folder: IndexFolder, processes: int | None, shard: tuple[int, int]
) -> StoredIndex | None:
    """Measure the shard's missing chunks. Then join the chunks, unless one of them is still missing."""
    check_size(dataset.name, len(dataset.source), "rows")
    dataset.check_media_dir()
    chunks = chunks_of(len(dataset.source))
    number, shards = shard
    # Each dataset begins at another shard, or the first shards would get all the chunks of the small ones.
    first = (number + int(folder.path.name, 16)) % shards
    mine = {name: chunks[name] for name in list(chunks)[first::shards]}
    for _ in _measure_in_parallel(_Chunks(dataset, mine, folder), processes):
        pass
    return _join(folder, list(chunks))


def _join(folder: IndexFolder, chunks: Sequence[str]) -> StoredIndex | None:
    def parts() -> Iterator[RowIndex]:
        for name in chunks:
            if (part := folder.load(name, check=True)) is None:
                raise _MissingChunkError
            yield part

    if not folder.find(WHOLE) and folder.names().issuperset(chunks):
        with suppress(_MissingChunkError):  # it was damaged, or another job has just joined the chunks
            folder.save(WHOLE, parts)
    if index := folder.load(WHOLE):
        for name in folder.names().intersection(chunks):
            folder.remove(name)
    return index


def _retry_unreadable(
    dataset: OpenDataset, folder: IndexFolder, index: StoredIndex, processes: int | None, thorough: bool
) -> None:
    """Try a few unreadable rows from all over the dataset, and the others only if one of those has been mended."""
    rows = index.file.checked("unreadable")
    tried = rows[:: -(-len(rows) // _UNREADABLE_ROWS_TRIED)]
    retried = dataset.measure(tried.tolist())
    if len(tried) < len(rows) and (thorough or len(retried.unreadable) < len(tried)):
        chunks = {name: rows[places.start : places.stop].tolist() for name, places in chunks_of(len(rows)).items()}
        tried, retried = rows, _measure_in_memory(dataset, chunks, processes)
    if not (mended := len(tried) - len(retried.unreadable)):
        return

    def parts() -> Iterator[RowIndex]:
        notices = NoticeCounts.join([index.notices, retried.notices])
        length = max(index.divisible_length, retried.divisible_length)
        highest_id = max(index.highest_id, retried.highest_id)
        yield replace(index.block(0, 0), notices=notices, divisible_length=length, highest_id=highest_id)
        for start in range(0, len(dataset.source), _ROWS_COPIED_AT_ONCE):
            old, new = (one.block(start, start + _ROWS_COPIED_AT_ONCE, renumber=False) for one in (index, retried))
            yield RowIndex.join([old.without_unreadable(), new])

    try:
        folder.save(WHOLE, parts, replacing=True)
    except UnwritableCacheError:
        log.warning(
            f"Dataset {dataset.name!r} goes on skipping {counted(mended, 'row')} whose media can now be read, "
            f"since its index in {folder.path} cannot be updated."
        )


def _measure_in_memory(dataset: OpenDataset, chunks: Mapping[str, Sequence[int]], processes: int | None) -> RowIndex:
    parts = _measure_in_parallel(_Chunks(dataset, chunks, None), processes)
    return RowIndex.join(sorted(parts, key=lambda part: part.identities[:1, 0].tolist()))  # which spares it a sort


def chunks_of(rows: int) -> dict[str, range]:
    """Return the rows of each chunk, by the chunk's name."""
    size = max(min(rows // 128, 8192), 256, -(-rows // _MOST_CHUNKS))
    return {f"chunk-{start}": range(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)}


class _Chunks(torch.utils.data.Dataset[tuple[int, RowIndex | UserError | None]]):
    """Measures one chunk an item: into the folder if there is one, and otherwise for the caller."""

    def __init__(self, dataset: OpenDataset, chunks: Mapping[str, Sequence[int]], folder: IndexFolder | None) -> None:
        self.dataset, self.folder = dataset, folder
        self.chunks = list(chunks.items())
        random.Random().shuffle(self.chunks)  # jobs that share the folder then share the work

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, number: int) -> tuple[int, RowIndex | UserError | None]:
        name, rows = self.chunks[number]
        try:
            if self.folder is None:
                return len(rows), self.dataset.measure(rows)
            if not self.folder.find(WHOLE) and not self.folder.find(name):
                measured = self.dataset.measure(rows)
                self.folder.save(name, lambda: [measured])
        except UserError as error:  # raised in a worker, it would reach the user inside a traceback
            return len(rows), error
        return len(rows), None


def _measure_in_parallel(chunks: _Chunks, processes: int | None) -> Iterator[RowIndex]:
    processes = min(processes or usable_cores(), len(chunks))
    # Unlike a process pool's, a DataLoader's workers end when their parent is killed.
    results = torch.utils.data.DataLoader(
        chunks,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=processes if processes > 1 else 0,
        worker_init_fn=prepare_worker,
        generator=torch.Generator(),
        in_order=False,
    )
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    started = iter(results)  # fork before the progress bar starts its thread
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Indexing {chunks.dataset.name!r}", total=sum(len(rows) for _, rows in chunks.chunks))
        for rows, result in started:
            if isinstance(result, UserError):
                raise result
            if result is not None:
                yield result
            progress.advance(task, rows)
