"""Our planner beside other packers, and beside that of release 0.1.0: python -m benchmarks.planning [TABLE ...]

The peers come with the `benchmarks` extra; a missing one is skipped. Times are CPU seconds of this process.
"""

import argparse
import importlib.metadata
import time
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from benchmarks import workloads
from benchmarks.plans import ArrayPlanner, samples_of
from mm_datamodule.planning import PlanSettings, pack_lengths

SAMPLES = 100_000
SIZES = SAMPLES, 10 * SAMPLES
DATASETS = 2, 30, 200
RANKS = 64
_TOPICS, _SPANS = 200, 20


def timed(work):
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def numbers_of(packs):
    """Each sample's pack number, from each pack's samples."""
    numbers = np.empty(sum(map(len, packs)), np.int64)
    numbers[np.concatenate(packs)] = np.repeat(np.arange(len(packs)), [len(pack) for pack in packs])
    return numbers


# Each packer returns pack numbers and seconds. Converting its input and output is not timed.


def ours(lengths, capacity):
    return timed(partial(pack_lengths, lengths, capacity))


def with_lightbinpack(lengths, capacity):
    from lightbinpack import obfd

    packs, seconds = timed(partial(obfd, lengths.tolist(), capacity))
    return numbers_of(packs), seconds


def with_binpacking(lengths, capacity):
    """A thousand samples at a time, as the other buffered packers work, since its time is quadratic."""
    from binpacking import to_constant_volume

    samples = list(enumerate(lengths.tolist()))
    parts = [dict(samples[start : start + 1000]) for start in range(0, len(samples), 1000)]
    packs, seconds = timed(lambda: [pack for part in parts for pack in to_constant_volume(part, capacity)])
    return numbers_of([list(pack) for pack in packs]), seconds


def with_trl(lengths, capacity):
    """With its defaults. It packs tokens rather than lengths, so each sample's tokens are its own number."""
    import datasets
    import pyarrow as pa
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    tokens = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    column = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), tokens)
    dataset = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="lengths")
    packed, seconds = timed(partial(pack_dataset, dataset, capacity))
    return numbers_of([np.unique(pack.values.to_numpy()) for pack in packed.data["input_ids"]]), seconds


PEERS = {"lightbinpack": with_lightbinpack, "binpacking": with_binpacking, "trl": with_trl}


def installed(names):
    for name in names:
        try:
            yield f"{name} {importlib.metadata.version(name)}", PEERS[name]
        except importlib.metadata.PackageNotFoundError:
            print(f"Skipping {name}: it is not installed.")


def make_planner(workload, *, label_tokens=None, sizes=None, weights=None, **settings):
    samples = samples_of(workload.lengths, label_tokens, workload.media_tokens)
    return ArrayPlanner(samples, PlanSettings(max_length=workload.capacity, **settings), sizes, weights)


def packers():
    yield "Packer", *workloads.WORKLOADS, "Similarity on chat, vlm", "Seconds on vlm"
    loads = {name: workloads.make(name, SAMPLES) for name in workloads.WORKLOADS}
    fewest = {name: workloads.fewest_packs(load.lengths, load.capacity) for name, load in loads.items()}

    def cell(name, packs):
        return f"{loads[name].lengths.sum() / packs / loads[name].capacity:.3%} (+{packs - fewest[name]})"

    yield "Bound", *(cell(name, fewest[name]) for name in loads), "", ""
    for title, pack in [("`pack_lengths`", ours), *installed(PEERS)]:
        results = {name: pack(load.lengths, load.capacity) for name, load in loads.items()}
        alike = [f"{workloads.similarity(loads[name].lengths, results[name][0]):.2f}" for name in ("chat", "vlm")]
        fills = [cell(name, numbers.max() + 1) for name, (numbers, _) in results.items()]
        yield title, *fills, ", ".join(alike), f"{results['vlm'][1]:.2f}"


def balance():
    yield "`balance_window`", f"Overhead, {RANKS} ranks", f"Overhead, 8 ranks × {RANKS // 8}", "Spread of media share"
    workload = workloads.make("vlm", SAMPLES)
    for window in (1, 2, 4, 8, 16, 32, SAMPLES):
        plan = make_planner(workload, micro_batches_per_step=RANKS, balance_window=window).epoch(0)
        overheads = []
        for ranks in (RANKS, 8):
            sums = [plan.costs[plan.deal(rank, ranks)].reshape(-1, RANKS // ranks).sum(1) for rank in range(ranks)]
            overheads.append(f"{workloads.straggler_overhead(np.stack(sums, axis=1)):.2%}")
        steps = numbers_of(np.split(plan.sample_ids, plan.offsets[RANKS:-1:RANKS]))
        spread = 100 * workloads.media_spread(workload, steps)
        yield window if window < SAMPLES else "whole epoch", *overheads, f"{spread:.1f} points"


def bucket():
    yield "Real tokens", "chat", "vlm"
    loads = [workloads.make(name, SAMPLES) for name in ("chat", "vlm")]
    for batching, size, multiple in (("pad", 8, 1), ("bucket", 1, 1), ("bucket", 1, 8), ("bucket", 1, 64)):
        shares = []
        for load in loads:
            plan = make_planner(load, batching=batching, micro_batch_size=size, pad_to_multiple_of=multiple).epoch(0)
            widths = -(-np.maximum.reduceat(load.lengths[plan.sample_ids], plan.offsets[:-1]) // multiple) * multiple
            shares.append(f"{load.lengths.sum() / (widths @ np.diff(plan.offsets)):.2%}")
        yield f"`{batching}`, `micro_batch_size={size}`, `pad_to_multiple_of={multiple}`", *shares


def mixing():
    """Two halves of `vlm` weighted 0.7 and 0.3, with a random part of each sample's text labelled; 10 epochs."""
    yield "`samples_per_epoch`", "Worst miss by tokens", "Worst miss by label tokens", "Lowest fill"
    workload, half = workloads.make("vlm", SAMPLES), SAMPLES // 2
    labels = np.random.default_rng(0).integers(1, workload.lengths - workload.media_tokens)
    for samples in (1000, 3000, 10_000, SAMPLES):
        misses, fills = [], []
        for weight_by, amounts in (("tokens", workload.lengths), ("label_tokens", labels)):
            options = {
                "sizes": [half, half],
                "weights": [0.7, 0.3],
                "weight_by": weight_by,
                "samples_per_epoch": samples,
            }
            planner = make_planner(workload, label_tokens=labels, **options)
            epochs = [planner.epoch(number).sample_ids for number in range(10)]
            misses.append(max(abs(amounts[ids[ids < half]].sum() / amounts[ids].sum() - 0.7) for ids in epochs))
            fills += [workload.lengths[ids].sum() / planner.steps / workload.capacity for ids in epochs]
        yield f"{samples:,}", *(f"{100 * miss:.2f} points" for miss in misses), f"{min(fills):.2%}"


def reordered(workload, order):
    return replace(workload, lengths=workload.lengths[order], media_tokens=workload.media_tokens[order])


def unlike_parts(workload, parts):
    """Return the workload cut into parts that differ in their typical lengths, and their sizes, which fall as 1/n."""
    rng, logs = np.random.default_rng(0), np.log(workload.lengths)
    shares = rng.permutation(1 / np.arange(1, parts + 1))
    edges = np.append(0, (shares.cumsum() / shares.sum() * len(logs)).round().astype(int))
    order = np.argsort(logs + rng.normal(0, logs.std(), len(logs)))
    order = np.concatenate([rng.permutation(part) for part in np.split(order, edges[1:-1])])
    return reordered(workload, order), np.diff(edges).tolist()


def over_mixtures(measure):
    """Each cell is a percentage.

    The weights are the roots of the datasets' sizes, so the small ones are repeated and the large ones come in part.
    """
    mixtures = list(product(DATASETS, ("natural", "weighted")))
    yield "Workload, samples", *(f"{datasets} datasets, {how}" for datasets, how in mixtures)
    for name, count in product(workloads.WORKLOADS, SIZES):
        cells, whole = [], workloads.make(name, count)
        for datasets, how in mixtures:
            workload, sizes = unlike_parts(whole, datasets)
            weights = np.sqrt(sizes).tolist() if how == "weighted" else None
            cells.append(f"{measure(workload, sizes=sizes, weights=weights):.2%}")
        yield f"{name}, {count:,}", *cells


def fill():
    """A step is one pack here, since rounding an epoch up to whole steps would hide the differences."""

    def measure(workload, **options):
        plan = make_planner(workload, **options).epoch(0)
        return plan.samples["length"].sum() / len(plan.costs) / workload.capacity

    return over_mixtures(measure)


def waiting():
    """The time that 64 ranks wait for the slowest, with a pack each, over the time that they work."""

    def measure(workload, **options):
        plan = make_planner(workload, micro_batches_per_step=RANKS, balance_window=8, **options).epoch(0)
        return workloads.straggler_overhead(plan.costs.reshape(-1, RANKS))

    return over_mixtures(measure)


def unevenness(groups, values):
    """Return the variance over the groups of their means. For categories, it is the sum over those of their shares."""
    sizes = np.bincount(groups)
    if values.dtype.kind == "f":
        return np.var(np.bincount(groups, values) / sizes)
    kinds = values.max() + 1
    counts = np.bincount(groups * kinds + values, minlength=len(sizes) * kinds).reshape(-1, kinds)
    return np.var(counts / sizes[:, None], axis=0).sum()


def fairness():
    """How unlike each other steps of 64 packs are, as a multiple of steps that are drawn at random.

    A random step is as many tokens of a plain shuffle. Drift compares twentieths of the epoch in place of steps. At 1
    the plan is as good as random, below 1 it is more even, and above 1 like samples come together.
    """
    yield (
        "Files, `balance_window`",
        "Row position",
        "Log length",
        "Dataset",
        "Topic",
        "Drift of length",
        "Drift of topic",
    )
    count, rng = SIZES[-1], np.random.default_rng(0)
    rows, sizes = np.arange(count), [count // 2, count * 3 // 10, count // 5]
    datasets = np.repeat(np.arange(len(sizes)), sizes)
    for name, sorted_by, window in product(("chat", "vlm"), ("length", "topic"), (1, 8)):
        workload, topic_sizes = unlike_parts(workloads.make(name, count), _TOPICS)
        topics = np.repeat(np.arange(_TOPICS), topic_sizes)
        if sorted_by == "length":
            order = np.lexsort((workload.lengths, datasets))
            workload, topics = reordered(workload, order), topics[order]
        logs = np.log(workload.lengths)

        def figures(ids, steps, logs=logs, topics=topics):
            spans = steps * _SPANS // (steps[-1] + 1)
            of_steps = [unevenness(steps, values[ids]) for values in (rows / count, logs, datasets, topics)]
            return np.array([*of_steps, *(unevenness(spans, values[ids]) for values in (logs, topics))])

        plan = make_planner(workload, sizes=sizes, micro_batches_per_step=RANKS, balance_window=window).epoch(0)
        measured, random = figures(plan.sample_ids, np.repeat(np.arange(len(plan)), np.diff(plan.offsets[::RANKS]))), []
        for ids in (rng.permutation(count) for _ in range(5)):
            tokens = workload.lengths[ids].cumsum()
            random.append(figures(ids, (tokens - 1) * len(plan) // tokens[-1]))
        yield f"{name} by {sorted_by}, {window}", *(f"{ratio:.2f}" for ratio in measured / np.mean(random, axis=0))


TABLES = {table.__name__: table for table in (packers, balance, bucket, mixing, fill, waiting, fairness)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, default="packers")
    names = parser.parse_args(arguments).tables
    for name in [names] if isinstance(names, str) else names:
        header, *rows = TABLES[name]()
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(map(str, row)), "|")
        print(flush=True)


if __name__ == "__main__":
    main()
