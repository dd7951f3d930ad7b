"""What a large dataset's index and row offsets cost in time, disk and memory: python -m benchmarks.large_index

The index is synthetic, so this leaves out the measuring of rows, which benchmarks.indexing times. Memory is what the
process holds for itself: mapped files are shared, and the system takes their pages back when it needs them.
"""

import argparse
import pickle
import random
import re
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from benchmarks import measuring, synthetic_index
from mm_datamodule import MultimodalDataModule
from mm_datamodule.index.build import build_index, chunks_of, load_index
from mm_datamodule.index.cache import WHOLE, IndexFolder
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources import open_source
from mm_datamodule.sources.containers.data_file import SETTLE_SECONDS

_BATCH_ROWS = 1000  # as Hugging Face's datasets writes Arrow
_TEXTS = {
    "jsonl": (b"", b'{"text":"%b"}\n', b""),
    "json": (b"[", b'{"text":"%b"},', b"]"),
    "csv": (b"text\n", b"%b\n", b""),
}


def private_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


class Costs:
    """A block's CPU seconds in this thread, its seconds on the clock, and the most private memory that it added."""

    def __enter__(self):
        self._least = self._most = private_megabytes()
        self._done, self._watcher = threading.Event(), threading.Thread(target=self._watch)
        self._watcher.start()
        self._began = time.thread_time(), time.perf_counter()
        return self

    def _watch(self):
        while not self._done.wait(0.005):
            self._most = max(self._most, private_megabytes())

    def stop(self):
        if self._watcher:
            self.cpu, self.clock = time.thread_time() - self._began[0], time.perf_counter() - self._began[1]
            self._done.set()
            self._watcher.join()
            self.megabytes = max(self._most, private_megabytes()) - self._least
            self._done = self._watcher = None  # which lets it be pickled

    def __exit__(self, *error):
        self.stop()


@contextmanager
def costs(what):
    with Costs() as found:
        yield
    print(f"| {what} | {found.cpu:.3g} | {found.clock:.3g} | {found.megabytes:.0f} |", flush=True)


def index(rows, folder):
    """A job array's last job joins the chunks, and then a run opens the index. One row in a hundred is bad."""
    registry = {"a": synthetic_index.dataset(rows, bad_every=100)}
    module = MultimodalDataModule(registry=registry, mixture="a", max_length=4096, cache_dir=folder)
    [dataset] = synthetic_index.open_datasets(module)
    files, make, chunks = IndexFolder(dataset, folder), synthetic_index.chunk_maker(dataset), chunks_of(rows)
    for name, places in chunks.items():
        files.save(name, [make(places)].copy)
    with costs(f"Join {len(chunks):,} chunks"):
        build_index(dataset, folder, processes=1, shard=(0, len(chunks)))
    with costs(f"Open the index, of {files.find(WHOLE).stat().st_size / rows:.1f} bytes a row"):
        build_index(dataset, folder)
        opened = load_index(dataset, folder)
    with costs("Read 1,000 blocks of 1,000 rows"):
        for start in random.Random(0).choices(range(rows), k=1000):
            opened.block(start, start + 1000)
    assert len(pickle.dumps(opened)) < 1000


def write_file(path, rows, letters):
    texts = [random.Random(row).randbytes(letters).hex()[:letters] for row in range(_BATCH_ROWS)]
    kind, batches = path.suffix[1:], range(rows // _BATCH_ROWS)
    if kind in _TEXTS:
        head, row, tail = _TEXTS[kind]
        with path.open("wb") as file:
            file.writelines([head, *[b"".join(row % text.encode() for text in texts)] * len(batches), tail])
        return
    batch = pa.record_batch({"text": texts})
    # The batches are all the same, so a dictionary would make the file smaller than a real one.
    writing = pa.ipc.new_stream if kind == "arrow" else partial(parquet.ParquetWriter, use_dictionary=False)
    with writing(str(path), batch.schema) as writer:
        if kind == "parquet":  # in row groups of 100,000
            batch, batches = pa.concat_batches([batch] * min(100, len(batches))), batches[::100]
        for _ in batches:
            writer.write_batch(batch)


def offsets(kind, rows, letters, folder):
    write_file(path := folder / f"rows.{kind}", rows, letters)
    time.sleep(SETTLE_SECONDS)  # a file that is younger is hashed at each opening
    spec = DatasetSpec(name="a", path=str(path))
    with costs(f"{kind}: first opening of {path.stat().st_size / 1e6:,.0f} MB"):
        open_source(spec, folder / "cache")
    size = sum(file.stat().st_size for file in (folder / "cache").rglob("*"))
    with costs(f"{kind}: open again and read 10 rows, with {size / rows:.1f} bytes a row in the cache"):
        source = pickle.loads(pickle.dumps(open_source(spec, folder / "cache")))
        for row in random.Random(0).choices(range(rows), k=10):
            source.read(row)
    with costs(f"{kind}: read 1,000 rows at random"):
        for row in random.Random(1).choices(range(rows), k=1000):
            source.read(row)
    assert len(source) == rows


def main(arguments=None):
    kinds = ["index", *_TEXTS, "arrow", "parquet"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="a multiple of 100,000")
    parser.add_argument("--letters", type=int, default=1, help="in each row of the files")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--scratch", type=Path, default=measuring.SCRATCH, help="takes up to 50 bytes a row")
    options = parser.parse_args(arguments)
    options.scratch.mkdir(parents=True, exist_ok=True)
    print(f"| {options.rows:,} rows | CPU seconds | Seconds | Private MB |\n| --- | --- | --- | --- |")
    for kind in options.only:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            if kind == "index":
                index(options.rows, Path(folder))
            else:
                offsets(kind, options.rows, options.letters, Path(folder))


if __name__ == "__main__":
    main()
