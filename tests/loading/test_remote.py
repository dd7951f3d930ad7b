"""Remote rows and media, beside the same files on disk. Requests are counted, and nothing is timed."""

import threading
from collections import Counter

import pytest
import torch

from benchmarks.servers import web_server
from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import DataError
from mm_datamodule.storage import files, prefetch
from tests.media_files import write_image
from tests.rows import chat, write_rows
from tests.sources.rows import tar_bytes, zip_bytes

ROWS = 40  # more than are spot-checked before indexing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The same rows in each layout. Two images are too large for one read-ahead."""
    folder = tmp_path_factory.mktemp("served")
    names = [f"{number:02}.png" if number % 10 == 4 else f"{number:02}.jpg" for number in range(ROWS)]
    for number, name in enumerate(names):
        write_image(folder / name, *((700, 600) if number in (3, 4) else (30 + number, 40)), seed=number, quality=95)
    write_rows(folder / "rows.jsonl", [chat("the", "cat " * (1 + n % 7), [name]) for n, name in enumerate(names)])
    members = [(name, (folder / name).read_bytes()) for name in names]
    (folder / "images.zip").write_bytes(zip_bytes(members))
    (folder / "images.tar").write_bytes(tar_bytes(members))
    (folder / "shard.tar").write_bytes(
        tar_bytes(one for pair in members for one in (pair, (f"{pair[0][:2]}.txt", b"a")))
    )
    return folder


@pytest.fixture
def server(folder, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0))
    with web_server(folder) as traffic:
        yield traffic


@pytest.fixture
def loader(tiny_model, folder):
    def of(root, layout="files", **settings):
        rows = {"path": str(folder / "rows.jsonl")}
        dataset = {
            "files": rows | {"media_dir": f"{root}"},
            "zip": rows | {"media_dir": f"{root}/images.zip"},
            "tar": rows | {"media_dir": f"{root}/images.tar"},
            "shard": {"path": f"{root}/shard.tar", "prefix": "the"},
        }[layout]
        usual = dict(batching="pad", micro_batch_size=4, shuffle=False, max_length=1024, num_workers=0)
        registry = {"datasets": {"a": dataset}}
        data = MultimodalDataModule(tiny_model("qwen2_vl"), registry=registry, mixture="a", **usual | settings)
        return data.train_dataloader()

    return of


def assert_same(batches, expected):
    for batch, other in zip(batches, expected, strict=True):
        assert batch.keys() == other.keys()
        for name, value in batch.items():
            assert torch.equal(value, other[name]) if torch.is_tensor(value) else value == other[name]


@pytest.mark.parametrize("layout", ["files", "zip", "tar", "shard"])
def test_a_row_is_loaded_in_one_request_and_as_it_is_from_disk(server, folder, loader, layout):
    remote = loader(server.url, layout)
    server.take()
    assert_same(list(remote), loader(folder, layout))
    served, size = server.take(), sum(path.stat().st_size for path in folder.glob("[0-9]*"))
    assert len(served) == ROWS
    assert sum(one.size for one in served) <= size + (layout != "files") * ROWS * 2048


def test_an_image_is_indexed_in_one_request_and_a_jpeg_by_its_start(server, folder, loader):
    loader(server.url)
    served = [one for one in server.take() if one.path.endswith((".jpg", ".png"))]
    assert {one.method for one in served} == {"GET"}
    assert len({one.path for one in served}) == ROWS
    assert len(served) <= ROWS + 32  # the spot check of media_dir
    assert max(one.size for one in served if one.path == "/03.jpg") < (folder / "03.jpg").stat().st_size / 3


def answer_only_when_together(server, count):
    """Hold the first `count` requests back until all of them have come, which they never do one after the other."""
    barrier, turns = threading.Barrier(count, timeout=20), iter(range(count))
    server.on_request = lambda path: None if next(turns, None) is None else barrier.wait() and None
    return barrier


def test_headers_are_fetched_together(server, loader):
    barrier = answer_only_when_together(server, 16)
    loader(server.url)
    assert server.served and not barrier.broken


@pytest.mark.parametrize("layout", ["files", "shard"])
def test_a_micro_batch_and_the_next_are_fetched_together(server, loader, layout):
    remote = loader(server.url, layout)
    barrier = answer_only_when_together(server, 8)
    next(iter(remote))
    assert not barrier.broken


@pytest.mark.slow
def test_forked_workers_each_fetch_their_own_next_micro_batch(server, folder, loader):
    remote, expected = loader(server.url, num_workers=2), list(loader(folder))
    for _ in range(2):
        server.take()
        assert_same(list(remote), expected)
        assert Counter(Counter(one.path for one in server.take()).values()) == {1: ROWS}


def test_a_failure_is_tried_again_and_stops_the_run_at_its_own_micro_batch(server, folder, loader):
    remote, expected = loader(server.url), list(loader(folder))
    faults = {"/01.jpg": [503] * 2, "/09.jpg": [503] * 99}
    server.on_request = lambda path: faults[path].pop() if faults.get(path) else None
    batches = []
    with pytest.raises(DataError, match=r"09\.jpg in 3 tries"):
        for batch in remote:
            batches.append(batch)
    assert_same(batches, expected[:2])
    assert len(faults["/09.jpg"]) == 99 - 3


def test_an_image_that_has_gone_loses_its_row_alone(server, loader):
    remote = loader(server.url, max_bad_fraction=0.1)
    server.on_request = lambda path: 404 if path == "/05.jpg" else None
    assert [len(batch["input_ids"]) for batch in remote] == [4, 3] + [4] * 8


def test_what_does_not_fit_in_memory_is_fetched_when_it_is_read(server, folder, loader, monkeypatch):
    monkeypatch.setattr(prefetch, "MOST_BYTES", 20_000)
    assert_same(list(loader(server.url, "shard")), loader(folder, "shard"))


@pytest.mark.parametrize("layout", ["files", "shard"])
def test_a_stream_fetches_the_rows_that_it_measures_together(server, folder, loader, layout):
    remote = loader(server.url, layout, batching="stream")
    barrier = answer_only_when_together(server, 16)
    assert_same(list(remote), loader(folder, layout, batching="stream"))
    assert not barrier.broken
