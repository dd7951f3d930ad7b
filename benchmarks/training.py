"""Samples a second through Trainer.fit, beside TRL and other baselines: python -m benchmarks.training lora"""

import gc
import importlib.util
import statistics
import sys
import traceback
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks import baselines, data, jobs, measuring, models, tasks, trainers
from benchmarks.measuring import Figure
from benchmarks.operations import Operations
from benchmarks.tasks import TASKS, Size
from benchmarks.turns import Side, check_work

_DEFAULT_TASKS = [name for name, task in TASKS.items() if task.cuda]
TRAINERS = {
    tasks.SHARING: partial(trainers.fine_tuner, share_prefixes=True),
    tasks.EACH_ANSWER: partial(trainers.fine_tuner, share_prefixes=True, train_on="each_answer"),
    tasks.PACKED: trainers.fine_tuner,
    tasks.TRL: trainers.sft_trainer,
    tasks.GROUPED: partial(trainers.stock_model, collator=partial(baselines.Padding, mask=False), shuffle=False),
    tasks.GROUPED_MASKED: partial(trainers.stock_model, collator=baselines.Padding, shuffle=False),
    tasks.RANDOM: partial(trainers.stock_model, collator=baselines.Padding, shuffle=True),
    tasks.FLATTENED: partial(trainers.stock_model, collator=baselines.Flattening, shuffle=True),
}


def compare(task, size, folder, scratch, *, rounds=3, device="cpu", chat_template=None, peak_tflops=0):
    """Train all sides of a task in turns, and return a figure for each baseline."""
    options = {"size": {"longest_edge": size.image_edge}} if task.model == "smolvlm" else {}
    processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    processor.chat_template = chat_template or processor.chat_template
    rows = task.rows(data.Prose(getattr(processor, "tokenizer", processor)), size, scratch)
    job = trainers.Job(
        folder=folder,
        processor=processor,
        rows=rows,
        size=size,
        epochs=rounds,
        device=device,
        scratch=scratch,
        cudnn_attention=torch.backends.cuda.cudnn_sdp_enabled(),
    )
    if task.epochs:
        return jobs.compare(task, job, rounds, peak_tflops)
    by_side = {name: replace(job, rows=rows[: size.trl_rows]) if name == tasks.TRL else job for name in task.sides}
    sides = {name: Side(partial(TRAINERS[name], own), device=device, workers=0) for name, own in by_side.items()}
    epochs = measuring.interleaved({name: side.run_epoch for name, side in sides.items()}, job.epochs)
    for side in sides.values():
        side.finish()

    samples = [baselines.tokenize(processor, row) for row in rows]
    speeds, operations = {}, {}
    for name, own in by_side.items():
        count, timed = len(own.rows), epochs[name]
        check_work(name, timed, samples[:count], size.step)
        speeds[name] = [count / epoch.seconds for epoch in timed]
        if task.model != "qwen2_vl":  # its tower is not counted
            operations[name] = _count_operations(name, own, samples[:count], timed) / count

    ours, *others = task.sides
    figures = []
    for name in others:
        figure = Figure(what=task.title, beside=name, unit="samples a second", ours=speeds[ours], theirs=speeds[name])
        notes = [f"{size.steps} × {size.step} samples"]
        if len(by_side[name].rows) < len(rows):
            notes.append(f"{name} on the first {len(by_side[name].rows)}")
        if operations:
            limit = operations[name] / operations[ours]
            notes.insert(0, f"limit {measuring.short(limit)}, {statistics.median(figure.ratios) / limit:.0%} of it")
        figures.append(replace(figure, note="; ".join(notes)))
    return figures


def _count_operations(name, job, samples, epochs):
    """Return the operations that a side must do in an epoch."""
    sequences = baselines.with_image_tokens(job.processor, job.rows)
    each = Operations.of(transformers.AutoConfig.from_pretrained(job.folder), _tiles(job))
    labels = sum(token != -100 for sample in samples for token in sample["labels"])
    images = [tuple(row.get("images", ())) for row in job.rows]
    if name in (tasks.SHARING, tasks.EACH_ANSWER):  # nothing can be shared between steps, as the weights change
        steps = [slice(start, start + job.size.step) for start in range(0, len(samples), job.size.step)]
        trees = sum(each.decoder_as_tree(sequences[step]) + len(set(images[step])) * each.image for step in steps)
        return trees + labels * each.logits
    tower = len(images) * each.image
    if name == tasks.PACKED:
        return tower + sum(each.decoder(len(sequence)) for sequence in sequences) + labels * each.logits
    shapes = [batch.shape for epoch in epochs for batch in epoch.labels]
    decoder = sum(rows * each.decoder(width) for rows, width in shapes) / len(epochs)
    positions = sum(rows * width for rows, width in shapes) / len(epochs)
    if name == tasks.TRL:  # it computes logits again in the backward pass
        positions *= 4 / 3
    return tower + decoder + positions * each.logits


def _tiles(job):
    """Return how many tiles an image has. All are alike."""
    images = [Image.open(path) for path in job.rows[0].get("images", ())]
    return len(job.processor.image_processor(images)["pixel_values"][0]) if images else 0


def _parse(arguments):
    parser = measuring.command_line(__doc__, rounds=None)
    parser.add_argument("tasks", nargs="*", default=_DEFAULT_TASKS, metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda has random models of 2B and 7B")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the GPU's, in bf16, for MFU; an H100's")
    parser.add_argument("--smollm", default=models.SMOLLM, help="its name, or a folder")
    parser.add_argument("--smolvlm", default=models.SMOLVLM, help="its name, or a folder")
    parser.add_argument("--reasoning-template", type=Path, help="Qwen3's chat template, for the task `reasoning`")
    parser.add_argument("--cudnn-attention", action="store_true", help="let sdpa choose cuDNN, on every side")
    sizes = parser.add_argument_group("sizes", "These replace the task's own. benchmarks/tasks.py explains them.")
    for field in fields(Size):
        sizes.add_argument(f"--{field.name.replace('_', '-')}", type=int, metavar="N")
    options = parser.parse_args(arguments)
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()!r}. Choose from {', '.join(TASKS)}.")
    if "reasoning" in options.tasks and not (options.reasoning_template and options.reasoning_template.is_file()):
        parser.error("the task `reasoning` needs --reasoning-template, a file with Qwen3's chat template.")
    if any(tasks.TRL in TASKS[name].sides for name in options.tasks) and not importlib.util.find_spec("trl"):
        parser.error("TRL is a baseline here: pip install trl")
    if options.device == "cuda" and not set(options.tasks) <= set(_DEFAULT_TASKS):
        parser.error(f"--device cuda runs only {', '.join(_DEFAULT_TASKS)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none.")
    if options.device == "cpu" and options.workers:
        parser.error("--workers needs --device cuda. On a CPU, all the work is done and timed in one process.")
    return options


def _run_task(name, options):
    task, scratch, device = TASKS[name], options.scratch, options.device
    given = {field.name: value for field in fields(Size) if (value := getattr(options, field.name)) is not None}
    folder, size = getattr(options, task.model, None), task.cpu
    if device == "cuda":
        shape, size = task.cuda
        task = replace(task, model=shape, title=f"{shape},{task.title.partition(',')[2]}")
        folder = models.with_random_weights(models.of_real_shape(shape, scratch, options.smollm), scratch, device)
        torch.cuda.empty_cache()
    elif task.model == "qwen2_vl":
        folder = models.with_random_weights(models.location(task.model, scratch, options.smollm), scratch)
    template = options.reasoning_template.read_text(encoding="utf-8") if name == "reasoning" else None
    settings = dict(device=device, chat_template=template, peak_tflops=options.peak_tflops * (device == "cuda"))
    rounds = options.rounds or (1 if device == "cuda" else 3)
    figures = compare(task, replace(size, **given), folder, scratch, rounds=rounds, **settings)
    measuring.report(f"training-{device}-{name}", figures, scratch)


def main(arguments=None):
    options = _parse(arguments)
    trainers.prepare_process(options.cudnn_attention)
    if options.device == "cuda":
        print(torch.cuda.get_device_name(), flush=True)
    failed = []
    for name in options.tasks:
        try:
            _run_task(name, options)
        except Exception:  # the other tasks' figures are still worth having
            traceback.print_exc()
            failed.append(name)
        gc.collect()
    if failed:
        sys.exit(f"These tasks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
