"""Rows indexed a second on one core, from an empty cache, beside the processor: python -m benchmarks.indexing"""

import tempfile
import time
from functools import partial

from transformers import AutoProcessor

from benchmarks import baselines, data, measuring, models
from benchmarks.measuring import Figure
from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run

_MAX_LENGTH = 8192  # cuts no row


def index(model, path, scratch, *, plan=False, **options):
    """Return rows a CPU second, and the rows' lengths. Nothing is left from an earlier call, on disk or in memory."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        module = MultimodalDataModule(
            model, mixture=path, max_length=_MAX_LENGTH, cache_dir=cache, on_bad_sample="raise", **options
        )
        _ = module.processor  # the other side's is loaded already too
        start = time.process_time()
        module.prepare_data()
        indexed = time.process_time()
        train = imagined_run(module).open("train")
        if plan:
            next(train.plans.steps(0))
        seconds = (time.process_time() if plan else indexed) - start
        lengths = train.indexed[0].index.samples[:, 1].tolist()
    return len(lengths) / seconds, lengths


def process(processor, rows):
    start = time.process_time()
    lengths = [baselines.run_processor(processor, [row])["input_ids"].numel() for row in rows]
    return len(rows) / (time.process_time() - start), lengths


def compare(family, turns, scratch, *, rows, files, sample, rounds):
    model, path = models.location(family, scratch), data.conversations(scratch, rows, turns=turns, files=files)
    processor, first_rows = AutoProcessor.from_pretrained(model), baselines.read_rows(path, sample)
    process(processor, first_rows[:1])
    sides = {"ours": partial(index, model, path, scratch), "theirs": partial(process, processor, first_rows)}
    with measuring.one_core():
        results = measuring.interleaved(sides, rounds)
    lengths = {side: [lengths[:sample] for _, lengths in each] for side, each in results.items()}
    measuring.require_equal("lengths", lengths)
    return Figure(
        what=f"{models.TITLES[family]}, {turns} turn{'s' * (turns > 1)}",
        beside="the processor on every row",
        unit="rows a second",
        **{side: [speed for speed, _ in each] for side, each in results.items()},
    )


def compare_sharing(family, turns, scratch, *, rows, files, sample, rounds):
    """Time indexing and planning with share_prefixes and without. Rows that have the same file can share it."""
    model, path = models.location(family, scratch), data.conversations(scratch, rows, turns=turns, files=files)
    sides = {
        side: partial(index, model, path, scratch, plan=True, share_prefixes=side == "ours")
        for side in ("ours", "theirs")
    }
    index(model, data.conversations(scratch, sample, turns=turns, files=files), scratch, plan=True, share_prefixes=True)
    with measuring.one_core():  # the call above has paid for the imports
        results = measuring.interleaved(sides, rounds)
    measuring.require_equal("lengths", {side: [lengths for _, lengths in each] for side, each in results.items()})
    return Figure(
        what=f"{models.TITLES[family]}, indexing and planning with share_prefixes, {rows / files:g} rows an image",
        beside="without sharing",
        unit="CPU seconds",
        **{side: [rows / speed for speed, _ in each] for side, each in results.items()},
    )


def main(arguments=None):
    parser = measuring.command_line(__doc__)
    parser.add_argument("family", choices=["smolvlm", "qwen2_vl"])
    parser.add_argument("--turns", type=int, default=1, help="questions with an answer, in a row")
    parser.add_argument("--rows", type=int, default=100_000, help="each has one image")
    parser.add_argument("--files", type=int, default=1000, help="distinct images, each of another size")
    parser.add_argument("--sample", type=int, default=50, help="the rows that the processor is timed on")
    parser.add_argument("--sharing", action="store_true", help="compare share_prefixes on and off, planning included")
    options = vars(parser.parse_args(arguments))
    measuring.use_one_thread()
    name, run = ("sharing", compare_sharing) if options.pop("sharing") else ("indexing", compare)
    measuring.report(f"{name}-{options['family']}-{options['turns']}", [run(**options)], options["scratch"])


if __name__ == "__main__":
    main()
