"""The training benchmark's whole jobs: each side in a new process, from its loaded model to the end of training.

Our indexing, planning and caching are on the clock, from an empty cache, and so is a reference model's work.
"""

import gc
import multiprocessing
import os
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks import baselines, measuring, tasks, trainers
from benchmarks.measuring import Figure
from benchmarks.operations import Operations
from benchmarks.turns import Side, check_work

_OUR_DATA = {
    tasks.PACKED: {},
    tasks.SHARING: {"share_prefixes": True},
    tasks.PAIRS: {"train_on": "assistant", "objective": "preference"},
}


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the process and its children
    last_epoch_seconds: float
    peak_gb: float  # of the GPU's allocated memory, or of the process's resident memory
    batch: int  # tokens in one of our packs, or rows in one of TRL's micro-batches


def compare(task, job, rounds, peak_tflops):
    """Return the speeds of our first run, and of a second one if the task has that, beside TRL's."""
    ours, job = task.sides[0], replace(job, epochs=task.epochs, lora=task.lora)
    trl_job = replace(job, rows=job.rows[: job.size.trl_rows])
    sides = {
        ours: partial(_as_large_as_fits, partial(_ours, ours, 1 + task.runs_again), job),
        tasks.TRL: partial(_as_large_as_fits, partial(_trl, ours == tasks.PAIRS), trl_job),
    }
    results = measuring.interleaved(sides, rounds)
    sequences = baselines.with_image_tokens(job.processor, _samples(job))
    trl_sequences = sequences[: len(_samples(trl_job))]
    figures = []
    for run, title in enumerate([task.title, "The same, in a second run"][: 1 + task.runs_again]):
        each = [([one[run] for one in results[ours]], sequences), (results[tasks.TRL], trl_sequences)]
        figure = partial(Figure, what=title, beside=tasks.TRL)
        for unit, clock in (("tokens a second", "seconds"), ("tokens a CPU second", "cpu_seconds")):
            speeds = [[job.epochs * sum(map(len, own)) / getattr(one, clock) for one in runs] for runs, own in each]
            note = "{:.1f} and {:.1f} s in the first round".format(*(getattr(runs[0], clock) for runs, _ in each))
            figures.append(figure(unit=unit, ours=speeds[0], theirs=speeds[1], note=note))
        peaks = [[one.peak_gb for one in runs] for runs, _ in each]
        note = f"packs of up to {each[0][0][0].batch} tokens, and micro-batches of {each[1][0][0].batch} rows"
        figures.append(figure(unit="GB at the peak", ours=peaks[0], theirs=peaks[1], note=note))
        if peak_tflops:
            counts = [_operations(job, sequences, shares=ours != tasks.PACKED), _operations(trl_job, trl_sequences)]
            shares = [
                [count / one.last_epoch_seconds / (peak_tflops * 1e10) for one in runs]
                for count, (runs, _) in zip(counts, each, strict=True)
            ]
            note = "of the language model being trained, in the last epoch"
            figures.append(figure(unit="% MFU", ours=shares[0], theirs=shares[1], note=note))
    return figures


def _as_large_as_fits(run, job):
    """Halve a side's micro-batches until they fit the GPU."""
    while True:
        try:
            return run(job)
        except torch.OutOfMemoryError:
            rows = job.size.trl_batch or job.size.step
            if rows == 1:
                raise
            job = replace(job, size=replace(job.size, pack=job.size.pack // 2, trl_batch=rows // 2))


def _ours(name, runs, job):
    cache = job.scratch / "cache-of-a-job"
    shutil.rmtree(cache, ignore_errors=True)
    make_data = trainers.our_data(job, **_OUR_DATA[name])
    train = partial(trainers.tuner, make_data=partial(make_data, cache_dir=cache))
    warm_up = partial(trainers.tuner, make_data=make_data, feature_cache=False)
    budget = make_data.keywords["max_length"] * make_data.keywords["micro_batch_size"]
    return [_in_a_new_process(_measure, name, train, warm_up, job, budget) for _ in range(runs)]


def _trl(has_pairs, job):
    train = trainers.dpo_trainer if has_pairs else trainers.sft_trainer
    return _in_a_new_process(_measure, tasks.TRL, train, train, job, job.size.trl_batch or job.size.step)


def _in_a_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "peft", "trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"])
    forking = partial(multiprocessing.set_start_method, "fork", force=True)  # its own workers, as in the other tasks
    with ProcessPoolExecutor(1, context, forking) as pool:
        return pool.submit(function, *arguments).result()


def _measure(name, train, warm_up, job, batch):
    trainers.prepare_process(job.cudnn_attention)
    if job.device == "cuda":  # kernels are compiled and memory is reserved in two steps that do not count
        _train(warm_up, replace(job, epochs=1, max_steps=2))
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    epochs, (seconds, cpu_seconds) = _train(train, job)
    samples = [baselines.tokenize(job.processor, row) for row in _samples(job)]
    check_work(name, epochs, samples, job.size.step * len(samples) // len(job.rows))
    on_host = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    peak = torch.cuda.max_memory_allocated() if job.device == "cuda" else on_host
    return Result(seconds, cpu_seconds, epochs[-1].seconds, peak / 1e9, batch)


def _train(train, job):
    """Return the epochs, and the wall and CPU seconds since the model was loaded."""
    began = []
    job = replace(job, model_is_loaded=lambda: began.extend(_clocks()))
    side = Side(partial(train, job), device=job.device, workers=job.size.workers)
    epochs = [side.run_epoch() for _ in range(job.epochs)]
    side.finish()
    gc.collect()  # a worker's CPU time counts once it has ended
    return epochs, [now - then for now, then in zip(_clocks(), began, strict=True)]


def _clocks():
    return time.perf_counter(), sum(os.times()[:4])


def _samples(job):
    return [side for row in job.rows for side in (baselines.sides_of(row) if "chosen" in row else [row])]


def _operations(job, sequences, *, shares=False):
    """Count an epoch's operations in the decoder, and in the output layer at the labels."""
    each = Operations.of(transformers.AutoConfig.from_pretrained(job.folder))
    if job.lora:  # frozen weights get no gradient
        each = replace(each, token=each.token * 2 // 3, logits=each.logits * 2 // 3)
    step = job.size.step * len(sequences) // len(job.rows) if shares else 1
    decoder = sum(each.decoder_as_tree(sequences[start : start + step]) for start in range(0, len(sequences), step))
    labels = sum(label != -100 for row in _samples(job) for label in baselines.tokenize(job.processor, row)["labels"])
    return decoder + labels * each.logits
