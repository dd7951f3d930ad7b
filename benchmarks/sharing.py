"""How fast and how well packs are planned as trees. Run `python -m benchmarks.sharing [SAMPLES]`.

The samples are numbers alone. Each is a path of trunks, and has the hashes that the index would give it.
"""

import sys
import time

import numpy as np

from benchmarks.plans import ArrayPlanner, samples_of
from mm_datamodule.planning import PlanSettings
from mm_datamodule.planning.prefixes import PrefixHashes, grow_tree

CAPACITY = 4096


def workloads(count, rng):
    """Yield a name, and for each level of trunks: each sample's trunk, its tokens, and how many hashes lie in it."""
    everyone, alone = np.zeros(count, np.int64), np.arange(count)
    images, documents = rng.integers(count // 5, size=count), rng.integers(count // 40, size=count)
    yield "Nothing to share", [(alone, 10 + alone % 200, 6)]
    yield "A prompt of 1,500", [(everyone, everyone + 1500, 35)]
    yield "Five questions an image", [(images, 300 + images % 700, 2)]
    yield "A prompt of 200, then images", [(everyone, everyone + 200, 6), (images, 300 + images % 700, 2)]
    yield "Forty questions a document", [(documents, 500 + documents % 2000, 30)]


def hashes_of(levels, rng):
    depths, digests, start, path = [], [], 0, 0
    for trunks, tokens, hashes in levels:
        path = path + rng.integers(2**56, size=trunks.max() + 1)[trunks]
        for number in range(1, hashes + 1):
            depths.append((start + tokens * number // hashes).astype(np.int32))
            digests.append(path * 127 + rng.integers(2**56))
        start = start + tokens
    samples = np.repeat(np.arange(len(start), dtype=np.int32), len(depths))
    depths, digests = np.stack(depths, 1).ravel(), np.stack(digests, 1).ravel()
    return PrefixHashes(samples=samples, depths=depths, media_depths=np.zeros_like(depths), digests=digests), start


def main(count):
    rng = np.random.default_rng(0)
    print("| Data | Tokens not computed | Fill | Seconds | Without sharing |\n| --- | --- | --- | --- | --- |")
    for name, levels in workloads(count, rng):
        hashes, trunks = hashes_of(levels, rng)
        own = np.clip(rng.lognormal(4.3, 0.7, count), 4, 1000).astype(np.int32)
        lengths = (trunks + own).astype(np.int32)
        common = samples_of(lengths, own - 1), PlanSettings(max_length=CAPACITY)
        began = time.process_time()
        ArrayPlanner(*common).epoch(0)
        without = time.process_time() - began
        plan = ArrayPlanner(*common, tree=grow_tree(hashes, lengths, trunks, np.arange(count))).epoch(0)
        seconds = time.process_time() - began - without
        tokens, shared = lengths.sum(), plan.shared.sum()
        fill = (tokens - shared) / len(plan.costs) / CAPACITY
        print(f"| {name} | {shared / tokens:.1%} | {fill:.1%} | {seconds:.1f} | {without:.1f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
