"""A stream worker's memory, and the time to resume a stream: python -m benchmarks.streaming"""

import json
import multiprocessing
import random
import re
import threading
import time
from itertools import islice
from pathlib import Path

from benchmarks import measuring
from benchmarks.measuring import Figure
from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.loading.loader import LoaderFactory

_BATCHES = 100  # over which a worker's memory is watched
_UNLIKE_ROWS, _FEW_ROWS = 1000, 10_000
_UNNAMED_MAPPING = re.compile(r"^\S+ \S+ \S+ 00:00 0 .*?^Private_Dirty: +(\d+) kB", re.MULTILINE | re.DOTALL)


def short_rows(scratch, rows):
    """Tokenised rows of 2 to 16 tokens, so that ten million are a small file."""
    path, rng = scratch / f"streamed-{rows}.jsonl", random.Random(0)
    if not path.exists():
        tokens = ([rng.randrange(1, 10) for _ in range(rng.randint(2, 16))] for _ in range(_UNLIKE_ROWS))
        lines = [json.dumps({"input_ids": ids, "labels": ids}, separators=(",", ":")) + "\n" for ids in tokens]
        scratch.mkdir(parents=True, exist_ok=True)
        with (unfinished := path.with_suffix(".part")).open("w") as file:
            file.writelines(lines[row % _UNLIKE_ROWS] for row in range(rows))
        unfinished.rename(path)
    return path


def open_run(path, workers):
    settings = dict(batching="stream", max_length=128, num_workers=workers, cache_dir=path.parent / "cache")
    run = imagined_run(MultimodalDataModule(mixture=str(path), **settings))
    run.announce = lambda _: None
    return run


def private_megabytes(process):
    """What a process has written to and shares with no other. Mapped files are left out: the system can drop them."""
    return sum(map(int, _UNNAMED_MAPPING.findall(Path(f"/proc/{process}/smaps").read_text()))) * 1024 / 1e6


def workers_peak(path):
    """The most private memory that one worker has, from its start to its hundredth pack."""
    run, others = open_run(path, workers=1), set(multiprocessing.active_children())
    sizes, done = [], threading.Event()

    def look():
        sizes.extend(private_megabytes(one.pid) for one in set(multiprocessing.active_children()) - others)

    def watch():
        while not done.wait(0.05):
            look()

    (watcher := threading.Thread(target=watch)).start()
    batches = iter(LoaderFactory(run).loader("train"))
    try:
        list(islice(batches, _BATCHES))
    finally:
        done.set()
        watcher.join()
    look()
    batches.close()
    return max(sizes)


def first_batch(path, state):
    """The CPU seconds from opening the data to the first batch of a resume, and that batch."""
    start = time.process_time()
    loader = LoaderFactory(open_run(path, workers=0)).loader("train")
    loader.load_state_dict(state)
    tokens = next(iter(loader))["input_ids"].tolist()
    return time.process_time() - start, tokens


def memory(scratch, rows, rounds):
    paths = {count: short_rows(scratch, count) for count in (rows, _FEW_ROWS)}
    peaks = measuring.interleaved({n: lambda path=path: workers_peak(path) for n, path in paths.items()}, rounds)
    what, beside = f"A worker's private memory, {rows:,} rows", f"{_FEW_ROWS:,} rows"
    return Figure(what=what, beside=beside, unit="MB", ours=peaks[rows], theirs=peaks[_FEW_ROWS])


def resumes(scratch, rows, rounds):
    path = short_rows(scratch, rows)
    loader, saved = LoaderFactory(open_run(path, workers=0)).loader("train"), {}
    batches = iter(loader)
    for percent in (5, 95):
        while loader.consumed_samples < rows * percent / 100:
            next(batches)
        saved[percent] = loader.state_dict(), next(batches)["input_ids"].tolist()
    for percent, (state, expected) in saved.items():
        sides = {"progress": state, "replay": state | {"progress": None}}
        results = measuring.interleaved({name: lambda s=s: first_batch(path, s) for name, s in sides.items()}, rounds)
        firsts = {name: each[0][1] for name, each in results.items()}
        measuring.require_equal("first batch", firsts | {"uninterrupted": expected})
        ours, theirs = ([seconds for seconds, _ in results[name]] for name in sides)
        what, note = f"Resume at {percent}% of {rows:,} rows", f"a state of {len(json.dumps(state))} bytes"
        yield Figure(what=what, beside="a replay", unit="CPU seconds", ours=ours, theirs=theirs, note=note)


def main(arguments=None):
    parser = measuring.command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7], help="at which memory is measured")
    parser.add_argument("--resume-rows", type=int, default=100_000, help="of the epoch that is resumed")
    options = parser.parse_args(arguments)
    measuring.use_one_thread()
    figures = [memory(options.scratch, rows, options.rounds) for rows in options.rows]
    figures += resumes(options.scratch, options.resume_rows, options.rounds)
    measuring.report("streaming", figures, options.scratch)


if __name__ == "__main__":
    main()
