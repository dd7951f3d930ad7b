"""Many shards and remote files, on servers that run on loopback: python -m benchmarks.remote"""

import io
import multiprocessing
import shutil
import tarfile
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import baselines, data, measuring, models
from benchmarks.loading import drain
from benchmarks.measuring import Figure
from benchmarks.servers import s3_server, web_server
from mm_datamodule import MultimodalDataModule
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources import open_source
from mm_datamodule.sources.containers.data_file import SETTLE_SECONDS
from mm_datamodule.storage.files import write_atomically

DELAY = 0.05
_SPOT_CHECK = "and up to 32 more to check media_dir"


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, stored in members:
            info = tarfile.TarInfo(name)
            info.size = len(stored)
            tar.addfile(info, io.BytesIO(stored))
    return content.getvalue()


def small_shards(scratch, count):
    """A folder of shards with four captions each, so that what is timed is the cost of a shard and not of its rows."""
    folder = scratch / "shards" / str(count)
    if not (folder / f"{count - 1:05}.tar").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(count):
            (folder / f"{shard:05}.tar").write_bytes(tar_of((f"{shard}-{row}.txt", b"a cat") for row in range(4)))
        time.sleep(SETTLE_SECONDS)
    return folder


def seconds_to_open(path, cache, shards):
    start = time.perf_counter()
    source = open_source(DatasetSpec(name="shards", path=str(path)), cache)
    seconds = time.perf_counter() - start
    measuring.require_equal("rows", {"found": len(source), "written": 4 * shards})
    return seconds


def first_open(scratch, *, shards, rounds):
    with tempfile.TemporaryDirectory(dir=scratch) as caches:

        def side(count):
            return seconds_to_open(small_shards(scratch, count), tempfile.mkdtemp(dir=caches), count)

        seconds = measuring.interleaved({count: partial(side, count) for count in (10 * shards, shards)}, rounds)
    what, beside = f"First open of {10 * shards:,} tar shards", f"{shards:,} shards"
    return [Figure(what=what, beside=beside, unit="s", ours=seconds[10 * shards], theirs=seconds[shards])]


def remote_start(scratch, *, shards, delay=DELAY):
    """Open shards that a brace range names, with an empty cache and then again."""
    folder = small_shards(scratch, shards)
    with web_server(folder) as web, s3_server() as (client, s3):
        client.pipe({f"data/{path.name}": path.read_bytes() for path in folder.iterdir()})
        for protocol, traffic in (("S3", s3), ("HTTP", web)):
            traffic.delay, path = delay, f"{traffic.url}/{{00000..{shards - 1:05}}}.tar"
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                for start in ("First start", "Later start"):
                    traffic.take()
                    seconds, at_once = seconds_to_open(path, cache, shards), traffic.most_at_once
                    counts = Counter(one.method for one in traffic.take())
                    yield Figure(
                        what=f"{start} on {shards:,} shards over {protocol}",
                        beside="one request a shard, in turn",
                        unit="s",
                        ours=[seconds],
                        theirs=[shards * delay],
                        note=", ".join(f"{count:,} {method}" for method, count in counts.items())
                        + f"; {at_once} at once",
                    )


def photo_datasets(scratch, rows):
    """The same photos, as files that rows name and in a shard. Both paths are relative to the scratch folder."""
    stored = baselines.read_rows(data.conversations(scratch, rows, files=rows))
    named = [row | {"images": [f"images/{Path(row['images'][0]).name}"]} for row in stored]
    data.write_rows(scratch / f"photos-{rows}.jsonl", named)
    with write_atomically(scratch / f"photos-{rows}.tar") as file:
        images = [(f"{number}.jpg", Path(row["images"][0]).read_bytes()) for number, row in enumerate(stored)]
        texts = [(f"{number}.txt", row["messages"][1]["content"].encode()) for number, row in enumerate(stored)]
        file.write(tar_of(member for pair in zip(images, texts, strict=True) for member in pair))
    return {"images named in rows": f"photos-{rows}.jsonl", "a tar shard": f"photos-{rows}.tar"}


def loader_of(path, family, scratch, workers):
    cache = tempfile.mkdtemp(dir=scratch / "remote-caches")
    settings = dict(mixture=str(path), max_length=4096, num_workers=workers, cache_dir=cache)
    return MultimodalDataModule(models.location(family, scratch), **settings).train_dataloader()


def requests_for_an_image(scratch, *, rows):
    name = photo_datasets(scratch, rows)["images named in rows"]
    size = sum(Path(path).stat().st_size for path in data.photos(scratch, rows))
    with _caches(scratch), web_server(scratch) as traffic:
        loader = loader_of(f"{traffic.url}/{name}", "qwen2_vl", scratch, 0)
        indexing = traffic.take()
        drain(loader)
        loading = traffic.take()
    for stage, served, note in (("index", indexing, _SPOT_CHECK), ("load", loading, "")):
        images = [one for one in served if one.path.endswith(".jpg")]
        figure = partial(Figure, what=f"To {stage} an image named in a row")
        yield figure(beside="one request", unit="requests", ours=[len(images) / rows], theirs=[1], note=note)
        sent = sum(one.size for one in images)
        yield figure(beside="its size", unit="kB", ours=[sent / rows / 1e3], theirs=[size / rows / 1e3])


def samples_a_second(family, scratch, *, rows, workers, rounds, delay=DELAY):
    """Whole epochs, each of which waits for its first requests. The server has a process of its own."""
    datasets = photo_datasets(scratch, rows)
    with _caches(scratch), _web_server_apart(scratch, delay) as url:
        for layout, name in datasets.items():
            sides = {"remote": url, "local": scratch}
            loaders = {side: loader_of(f"{root}/{name}", family, scratch, workers) for side, root in sides.items()}
            results = measuring.interleaved({side: partial(drain, loaders[side]) for side in sides}, 1 + rounds)
            measuring.require_equal("bytes and tokens", {side: [one[1:] for one in results[side]] for side in sides})
            remote, local = ([rows / seconds for seconds, *_ in results[side][1:]] for side in sides)
            what = f"{models.TITLES[family]}, {layout}, {delay * 1000:.0f} ms a request"
            yield Figure(what=what, beside="the same files on disk", unit="samples a second", ours=remote, theirs=local)


def rows_indexed_a_second(family, scratch, *, rows, rounds, delay=DELAY):
    """One process, from an empty cache. The rows come eight times, too far apart to share a request."""
    stored = baselines.read_rows(scratch / photo_datasets(scratch, rows)["images named in rows"])
    path, model = (
        data.write_rows(scratch / f"photos-{rows}-repeated.jsonl", stored * 8),
        models.location(family, scratch),
    )

    def index(root):
        with tempfile.TemporaryDirectory(dir=scratch) as cache, measuring.one_core():
            registry = {"photos": {"path": path, "media_dir": str(root)}}
            module = MultimodalDataModule(model, registry=registry, mixture="photos", max_length=4096, cache_dir=cache)
            _ = module.processor
            start = time.perf_counter()
            module.prepare_data()
            return 8 * rows / (time.perf_counter() - start)

    with _web_server_apart(scratch, delay) as url:
        speeds = measuring.interleaved({"ours": partial(index, url), "theirs": partial(index, scratch)}, rounds)
    what = f"{models.TITLES[family]}, indexing, {delay * 1000:.0f} ms a request"
    return [Figure(what=what, beside="the same files on disk", unit="rows a second", **speeds)]


@contextmanager
def _caches(scratch):
    (scratch / "remote-caches").mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(scratch / "remote-caches")


@contextmanager
def _web_server_apart(folder, delay):
    def serve():
        with web_server(folder) as traffic:
            traffic.delay = delay
            theirs.send(traffic.url)
            theirs.recv()

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def main(arguments=None):
    parser = measuring.command_line(__doc__)
    parser.add_argument("--shards", type=int, default=300, help="are opened beside ten times as many")
    parser.add_argument("--remote-shards", type=int, default=1000, help="on each server")
    parser.add_argument("--rows", type=int, default=128, help="each has a photo of another size")
    parser.add_argument("--workers", type=int, default=1, help="of every side's loader")
    options = parser.parse_args(arguments)
    scratch, rows, rounds = options.scratch, options.rows, options.rounds
    scratch.mkdir(parents=True, exist_ok=True)
    measuring.use_one_thread()
    figures = [
        *first_open(scratch, shards=options.shards, rounds=rounds),
        *remote_start(scratch, shards=options.remote_shards),
        *requests_for_an_image(scratch, rows=rows),
        *samples_a_second("qwen2_vl", scratch, rows=rows, workers=options.workers, rounds=rounds),
        *rows_indexed_a_second("qwen2_vl", scratch, rows=rows, rounds=rounds),
    ]
    measuring.report("remote", figures, scratch)


if __name__ == "__main__":
    main()
