"""What a run on very many rows costs a rank in time, memory and checkpoint: python -m benchmarks.large_runs [PART ...]

Each figure is from a real `Trainer.fit` on a synthetic index, in a new process that has only done its imports. There
are no workers, so the first batch is loaded in that process too. Memory is what it gains for itself, without the
mapped files that all ranks share.
"""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

from benchmarks import measuring, synthetic_index
from benchmarks.large_index import Costs, private_megabytes
from mm_datamodule import MultimodalDataModule
from mm_datamodule.planning.epochs import MOST_WINDOW
from mm_datamodule.trainer.resume import ResumeCallback

SETTINGS = {"max_length": 4096, "global_batch_size": 64, "num_workers": 0, "on_changed_data": "continue"}
SAMPLES_PLANNED = 4 * MOST_WINDOW


class _StopError(Exception):
    pass


class FirstBatch(LightningModule):
    """Calls `arrived(trainer, batch_idx)` with the first batch, and ends the run."""

    def __init__(self, arrived):
        super().__init__()
        self.weight, self._arrived = torch.nn.Parameter(torch.zeros(())), arrived

    def training_step(self, batch, batch_idx):
        self.result = self._arrived(self.trainer, batch_idx)
        raise _StopError

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def at_first_batch(arrived, make_data, checkpoint=None):
    module, trainer = FirstBatch(arrived), Trainer(accelerator="cpu", max_epochs=1, **measuring.TRAINER_FLAGS)
    try:
        with redirect_stdout(None):
            trainer.fit(module, make_data(), ckpt_path=checkpoint)
    except _StopError:
        return module.result
    raise measuring.UnequalWorkError("The run had no batch.")


def save_at(step, path, trainer):
    """Save the checkpoint of a run that has come to this step, without training up to there."""
    ResumeCallback.of(trainer).run.position.resume_at(0, step, step)
    trainer.save_checkpoint(path)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _data(settings):
    return MultimodalDataModule(**SETTINGS | settings)


def _write_index(settings):
    synthetic_index.write_index(_data(settings))


def _sort(settings):
    with Costs() as costs:
        _data(settings).prepare_data()
    return costs


def _start(settings, checkpoint=None, step=0):
    def arrived(trainer, batch_idx):
        measuring.require_equal("first step", {"wanted": step, "reached": batch_idx // trainer.accumulate_grad_batches})
        costs.stop()

    with Costs() as costs:
        at_first_batch(arrived, partial(_data, settings), checkpoint)
    return costs


def _go_on(settings, checkpoint):
    """Plan some windows from the middle of the epoch, and save a checkpoint at 90% of it."""

    def arrived(trainer, _):
        plans = ResumeCallback.of(trainer).run.split("train").plans
        steps, samples, clock = plans.steps_in(0), 0, [time.thread_time()]
        for some in plans.steps(0, steps // 2):
            clock.append(time.thread_time())
            if (samples := samples + len(some.samples)) >= SAMPLES_PLANNED:
                break
        started = time.thread_time()
        save_at(steps * 9 // 10, checkpoint, trainer)
        return {
            "saving": time.thread_time() - started,
            "steps": steps,
            "samples": plans.first.rates.epoch_size,
            "a sample": (clock[-1] - clock[0]) / samples,
            "stall": max(later - earlier for earlier, later in pairwise(clock)),
            "held": private_megabytes() - before,
        }

    before = private_megabytes()
    with Costs() as costs:
        found = at_first_batch(arrived, partial(_data, settings))
    return found | {"peak": costs.megabytes}


def _forget_pages(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _figures(settings, scratch, rounds):
    """Return the figures of one run, by their titles."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        settings, checkpoint = settings | {"cache_dir": Path(name)}, Path(name, "late.ckpt")
        in_new_process(_write_index, settings)
        indexed = _bytes_in(Path(name))
        sorting = in_new_process(_sort, settings)
        sorted_bytes, first = _bytes_in(Path(name)) - indexed, in_new_process(_start, settings)
        found = in_new_process(_go_on, settings, checkpoint)
        late = checkpoint, found["steps"] * 9 // 10
        sides = {"start": (), "resume": late}
        warm = measuring.interleaved({n: partial(in_new_process, _start, settings, *sides[n]) for n in sides}, rounds)
        changed = settings | {"global_batch_size": SETTINGS["global_batch_size"] // 2}
        continued, again = (in_new_process(_start, changed, *late) for _ in range(2))
        _forget_pages(Path(name))
        cold = in_new_process(_start, settings)
        return {
            "An epoch's samples, steps": f"{found['samples']:,}, {found['steps']:,}",
            "Private MB in training, and at the peak": f"{found['held']:.0f}, {found['peak']:.0f}",
            "First batch": _median(warm["start"]),
            "First batch, resumed at 90%": _median(warm["resume"]),
            "First batch, with the cache not in memory": _median([cold]),
            "Planning a sample": f"{found['a sample'] * 1e6:.2f} µs",
            "The longest pause for planning": f"{found['stall']:.2f} s",
            "The checkpoint, less the model": f"{checkpoint.stat().st_size / 1000:,.0f} KB",
            "Counting 90% of an epoch for one checkpoint": f"{found['saving']:.1f} s",
            "Once: sorting the rows": f"{_with_memory(sorting)}, {sorted_bytes / 1e6:,.0f} MB of disk",
            "Once: the very first batch": _with_memory(first),
            'Once: a "continue" at 90%': _with_memory(continued),
            'The same "continue" again': _with_memory(again),
        }


def _bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _median(costs):
    cpu, clock = (statistics.median(getattr(one, name) for one in costs) for name in ("cpu", "clock"))
    return f"{cpu:.2f} s ({clock:.2f})"


def _with_memory(costs):
    return f"{_median([costs])}, {costs.megabytes:.0f} MB"


def _table(columns, scratch, rounds):
    results = [_figures(settings, scratch, rounds) for settings in columns.values()]
    yield "CPU seconds (on the clock)", *columns
    yield from ((title, *(figures[title] for figures in results)) for title in results[0])


def _one_dataset(rows, mixture="a", **options):
    return {"registry": {"a": synthetic_index.dataset(rows, **options)}, "mixture": mixture}


def sizes(rows, scratch, rounds):
    return _table({f"{count:,} rows": _one_dataset(count) for count in rows}, scratch, rounds)


def awkward(rows, scratch, rounds):
    """One row in a hundred is bad, for a media file that cannot be read. 1% are held out, and `#` takes 90%."""
    more = {"val_fraction": 0.01, "max_bad_fraction": 0.02}
    columns = {f"{count:,} rows": _one_dataset(count, "a#90", bad_every=100, unreadable=True) | more for count in rows}
    return _table(columns, scratch, rounds)


def sharing(rows, scratch, rounds):
    """Each five rows have a prompt in common."""
    more = {"share_prefixes": True, "max_length": SETTINGS["max_length"] + synthetic_index.PROMPT}
    return _table({f"{count:,} rows": _one_dataset(count, prompts=True) | more for count in rows}, scratch, rounds)


def _many_datasets(rows, count):
    registry = {f"d{number}": synthetic_index.dataset(rows // count + number) for number in range(count)}
    return {"registry": registry, "mixture": "+".join(registry)}


def many(rows, scratch, rounds, datasets=200):
    """Many datasets make the window as large as it gets."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        settings = _many_datasets(rows[0], datasets) | {"cache_dir": Path(name)}
        in_new_process(_write_index, settings)
        in_new_process(_sort, settings)
        yield f"{rows[0]:,} rows in {datasets} datasets", "CPU seconds (on the clock)"
        yield "First batch", _with_memory(in_new_process(_start, settings))
        found = in_new_process(_go_on, settings, Path(name, "late.ckpt"))
        yield "Private MB at the peak", f"{found['peak']:.0f}"
        yield "Planning a sample, the longest pause", f"{found['a sample'] * 1e6:.2f} µs, {found['stall']:.2f} s"


PARTS = {part.__name__: part for part in (sizes, awkward, sharing, many)}


def main(arguments=None):
    parser = measuring.command_line(__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, default="sizes")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[10**6, 10**7, 10**8], help="each takes 110 bytes of disk"
    )
    options = parser.parse_args(arguments)
    options.scratch.mkdir(parents=True, exist_ok=True)
    measuring.use_one_thread()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:  # so that no figure has the libraries' late imports
        _start(_one_dataset(100) | {"cache_dir": name, "global_batch_size": 1})
    for part in [options.parts] if isinstance(options.parts, str) else options.parts:
        measuring.print_table(PARTS[part](options.rows, options.scratch, options.rounds))


if __name__ == "__main__":
    main()
