"""Every kind of cache file, through the DataModule: damaged, read-only, and built by several processes at once."""

import ctypes
import errno
import fcntl
import gzip
import json
import logging
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.errors import DataError
from mm_datamodule.index import build
from mm_datamodule.sources.containers import data_file
from mm_datamodule.storage.cache_file import CacheFile
from tests.media_files import write_image
from tests.processes import on_ranks
from tests.rows import chat, ids_in, numbered_rows, write_numbered, write_rows
from tests.sources.rows import tar_bytes

DAMAGE = {
    "cut": lambda content: content[: len(content) * 3 // 4],
    "emptied": lambda content: b"",
    "zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "doubled": lambda content: content * 2,
}


@pytest.fixture(autouse=True)
def _one_process_that_notes_digests(monkeypatch):
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(build, "usable_cores", lambda: 1)


def data(mixture, model=None, **settings):
    return MultimodalDataModule(model, mixture=mixture, max_length=300, num_workers=0, **settings)


def trained(mixture, **settings):
    return sorted(ids_in(list(data(mixture, **settings).train_dataloader())))


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def every_container(folder, each):
    """Rows 0 to 4 × each, in files that need a row table, an unpacked copy and a Parquet copy."""
    first, second, third, fourth = (numbered_rows(range(n * each, (n + 1) * each), longest=5) for n in range(4))
    (folder / "a.json").write_text(json.dumps(first))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, second)).encode()))
    parquet.write_table(pa.Table.from_pylist(third), folder / "c.parquet")
    (folder / "d.tar").write_bytes(tar_bytes((f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(fourth)))
    return [str(folder / name) for name in ("a.json", "b.jsonl.gz", "c.parquet", "d.tar")]


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_any_damaged_file_is_rebuilt_with_one_line(tmp_path, caplog, damage):
    mixture = every_container(tmp_path, 3)
    assert trained(mixture) == list(range(12))
    whole = {path: path.read_bytes() for path in files_in(tmp_path / "cache")}
    assert {".copy", ".arrow", ".arrays", ".seal"} <= {p.suffix for p in whole}
    for path, content in whole.items():
        path.unlink()  # a new file, since this process still has the old one mapped
        path.write_bytes(DAMAGE[damage](content))
        caplog.clear()
        assert trained(mixture) == list(range(12)), path
        assert caplog.text.count("is damaged, and is rebuilt") == 1, path
        assert {path: path.read_bytes() for path in files_in(tmp_path / "cache")} == whole


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("size", [2, 16_384, 200_000, 3_000_000])
def test_a_file_of_any_size_proves_that_it_is_whole(tmp_path, damage, size):
    cached, content = CacheFile(tmp_path / "a.bin", "a"), random.Random(size).randbytes(size)
    path = cached.write(lambda file: file.write(content))
    assert cached.find() == path
    path.write_bytes(DAMAGE[damage](content))
    assert cached.find() is None
    assert cached.find_or_write(lambda file: file.write(content)).read_bytes() == content


def test_a_huge_file_is_checked_without_being_read(tmp_path):
    cached, start = CacheFile(tmp_path / "a.bin", "a"), time.process_time()
    assert cached.write(lambda file: file.truncate(2**36)) == cached.find()
    assert time.process_time() - start < 1
    cached.remove()
    assert not files_in(tmp_path)


def test_a_damaged_chunk_is_measured_again(tmp_path, caplog):
    rows = write_numbered(tmp_path / "rows.jsonl", range(600), longest=5)
    [dataset] = imagined_run(data(rows)).configured.selection("train").datasets
    build.build_index(dataset, tmp_path / "cache", shard=(0, 2))
    chunk = next((tmp_path / "cache").rglob("chunk-*.arrays"))
    chunk.write_bytes(chunk.read_bytes()[:300])
    assert trained(rows) == list(range(600))
    assert caplog.text.count("is damaged") == 1


def test_a_second_writer_leaves_alone_the_first_ones_files(tmp_path):
    cached = CacheFile(tmp_path / "a.bin", "a")
    inodes = []

    def overtaken(file):
        file.write(b"con")
        inodes.append(cached.write(lambda other: other.write(b"content")).stat().st_ino)
        file.write(b"tent")

    path = cached.write(overtaken)
    assert (path.read_bytes(), [path.stat().st_ino]) == (b"content", inodes)


def test_what_a_killed_job_left_is_removed_after_a_day(tmp_path):
    (tmp_path / "unfinished").mkdir()
    for name, hours in (("old.partial", 25), ("live.partial", 5)):
        (tmp_path / "unfinished" / name).touch()
        os.utime(tmp_path / "unfinished" / name, (time.time() - hours * 3600,) * 2)
    CacheFile(tmp_path / "a.bin", "a").write(lambda file: None)
    assert os.listdir(tmp_path / "unfinished") == ["live.partial"]


def test_the_calls_that_windows_lacks_are_not_needed(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EPERM, "no hard links here")

    for name in ("pread", "preadv", "sched_getaffinity", "fork", "getuid"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setattr("mm_datamodule.storage.cache_file.sys", type("sys", (), {"platform": "win32"}))
    assert trained(every_container(tmp_path, 2)) == list(range(8))


def _node(mixture, meeting):
    """One of three nodes, on which a lock holds nobody back or is refused. Its disk is slow at random."""
    rank, fstat = int(os.environ["RANK"]), os.fstat
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"):
        del os.environ[name]

    def flock(*arguments):
        if rank == 0:
            raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, build.usable_cores = flock, lambda: 1
    os.fstat = lambda descriptor: time.sleep(random.Random().random() / 50) or fstat(descriptor)
    logging.getLogger("mm_datamodule").addHandler(logging.FileHandler(meeting / f"{rank}.log"))
    while len(os.listdir(meeting)) < 3:
        time.sleep(0.005)
    return [trained(mixture, cache_dir=meeting.parent / f"cache-{attempt}") for attempt in range(2)]


@pytest.mark.slow
def test_nodes_with_no_working_lock_build_one_whole_cache(tmp_path):
    mixture = [*every_container(tmp_path, 25), write_numbered(tmp_path / "e.jsonl", range(100, 1000), longest=5)]
    (tmp_path / "logs").mkdir()
    assert on_ranks(_node, mixture, tmp_path / "logs", ranks=3) == [[list(range(1000))] * 2] * 3
    assert [path.read_text() for path in files_in(tmp_path / "logs")] == [""] * 3
    assert not [path for path in files_in(tmp_path / "cache-0") if "chunk" in path.name or "unfinished" in path.parts]


def _as_a_reader(cache, mixture, pictures, model, unindexed):
    tempfile.tempdir = str(cache.parent)
    # Root may write anywhere, until it gives up its capabilities.
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
    with pytest.raises(PermissionError):
        (cache / "probe").touch()
    logging.getLogger("mm_datamodule").addHandler(logging.FileHandler(cache.parent / "log"))
    ids = trained(mixture)
    list(data(pictures, model, max_bad_fraction=1).train_dataloader())
    for settings in ({"mixture": unindexed}, {"mixture": pictures, "model": model, "train_on": "all"}):
        with pytest.raises(DataError, match=r"read-only, and lacks .*mm-datamodule index"):
            data(**settings).train_dataloader()
    return ids


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it drops Linux's capabilities")
def test_a_read_only_cache_works_if_it_is_complete_and_says_so_if_not(tmp_path, tiny_model):
    mixture, model, cache = every_container(tmp_path, 3), tiny_model("llava"), tmp_path / "cache"
    rows = [chat("a", "b"), {"messages": 5}, chat("a", "b", ["late.png"]), chat("a", "b", ["gone.png"])]
    pictures = write_rows(tmp_path / "pictures.jsonl", rows)
    write_image(tmp_path / "gone.png", 40, 40)
    trained(mixture)
    data(pictures, model, max_bad_fraction=1).train_dataloader()
    write_image(tmp_path / "late.png", 40, 40)
    (tmp_path / "gone.png").unlink()
    unindexed = write_numbered(tmp_path / "new.jsonl", range(3))
    paths = [cache, *cache.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        assert on_ranks(_as_a_reader, cache, mixture, pictures, model, unindexed, ranks=1) == [list(range(12))]
    finally:
        for path in paths:
            path.chmod(0o755)
    log = (tmp_path / "log").read_text()
    assert "goes on skipping 1 row whose media can now be read" in log
    report = Path(log.split("listed in ")[-1].splitlines()[0])
    assert sorted(json.loads(line)["row"] for line in report.read_text().splitlines()) == [2, 3, 4]
