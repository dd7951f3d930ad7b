"""What the training benchmark trains on: each task's model, rows, sizes and sides.

Every row is one sample or pair, of which only the last answer is labelled. Consecutive rows make up a step of the
baselines.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks import data, workloads

QUESTIONS = 5
TURNS = 8
_POPULATION = 100_000
_TOKEN_SIDE = 28  # of Qwen2-VL, in pixels
_LARGEST_IMAGE = 640  # in tokens

SHARING = "share_prefixes"
EACH_ANSWER = "each_answer with share_prefixes"
PACKED = "packs without sharing"
TRL = "TRL"
PAIRS = "PreferenceTuner"
GROUPED = "length-grouped, no mask"
GROUPED_MASKED = "length-grouped, stock mask"
RANDOM = "random padded batches"
FLATTENED = "DataCollatorWithFlattening"


@dataclass(frozen=True, kw_only=True)
class Size:
    step: int  # samples a step, on every side
    steps: int  # in a round
    pack: int = 4096  # the most tokens in one of our packs
    trl_batch: int | None = None  # samples in one of TRL's micro-batches, if not the whole step
    trl_rows: int | None = None  # TRL trains on only so many rows, where all are alike and it is many times slower
    image_edge: int = 512  # SmolVLM's longest edge: 512 gives 1 tile, 1,024 gives 5 and the published 2,048 gives 13
    workers: int = 0

    @property
    def rows(self):
        return self.step * self.steps


@dataclass(frozen=True, kw_only=True)
class Task:
    title: str
    model: str
    rows: Callable  # (prose, size, scratch) -> rows
    sides: tuple[str, ...]  # ours, and then its baselines
    cpu: Size
    epochs: int | None = None  # of a whole job, as jobs.py times it. Otherwise the sides take turns, an epoch each
    lora: bool = False
    runs_again: bool = False  # whether a second run, which finds the first one's cache, is timed too
    cuda: tuple[str, Size] | None = None  # the shape of a whole job's model on a GPU, and its size there


def _row(prose, asked, answered, *, system=None, images=()):
    messages = [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": "<image>" * len(images) + prose.text(asked)},
        {"role": "assistant", "content": prose.text(answered)},
    ]
    return {"messages": messages, "images": list(images)} if images else {"messages": messages}


def _length_grouped(parts, size):
    """Pick whole steps of a large dataset's length-grouped epoch, spread evenly from its short steps to its long ones.

    `parts` has a line for each sample, which adds up to its length. Grouping only the few samples of a benchmark
    would leave the baselines far more padding than they have in real use.
    """
    lengths, seeded = parts.sum(1), torch.Generator().manual_seed(0)
    order = get_length_grouped_indices(lengths.tolist(), size.step, generator=seeded)
    steps = np.reshape(order[: len(order) // size.step * size.step], (-1, size.step))
    by_width = lengths[steps].max(1).argsort(kind="stable")
    chosen = steps[by_width[(2 * np.arange(size.steps) + 1) * len(steps) // (2 * size.steps)]]
    return parts[chosen.ravel()].tolist()


def _lognormal_parts(size, *medians_and_sigmas):
    rng = np.random.default_rng(0)
    parts = [rng.lognormal(math.log(median), sigma, _POPULATION) for median, sigma in medians_and_sigmas]
    return _length_grouped(np.stack(parts, 1).round().clip(1, 1500).astype(int), size)


def _questions(prose, size, scratch, *, each=QUESTIONS):
    rng = np.random.default_rng(0)
    photos = [data.jpeg(scratch, 1280 + number // each, 960) for number in range(size.rows)]
    return [_row(prose, rng.integers(5, 12), rng.integers(1, 6), images=[photo]) for photo in photos]


def _pairs(prose, size, scratch):
    """Return preference rows, each with an image of its own."""
    rng, rows = np.random.default_rng(0), []
    for number in range(size.rows):
        row = _row(prose, rng.integers(5, 12), rng.integers(3, 20), images=[data.jpeg(scratch, 1280 + number, 960)])
        question, chosen = row.pop("messages")
        rejected = chosen | {"content": prose.text(rng.integers(3, 20))}
        rows.append(row | {"prompt": [question], "chosen": [chosen], "rejected": [rejected]})
    return rows


def _shared_prompt(prose, size, scratch):
    system = prose.text(1495)  # with the template's own tokens, these are 1,500 and 100
    return [_row(prose, 59, 29, system=system) for _ in range(size.rows)]


def _reasoning(prose, size, scratch):
    """Return each conversation once for each of its turns, up to that turn."""
    rows, messages = [], []
    for number in range(size.rows):
        question, answer = _row(prose, 15, 20)["messages"]
        answer["content"] = f"<think>\n{prose.text(50)}\n</think>\n\n{answer['content']}"
        messages = [*(messages if number % TURNS else []), question, answer]
        rows.append({"messages": messages})
    return rows


def _passages(prose, size, scratch):
    return [_row(prose, *parts) for parts in _lognormal_parts(size, (400, 0.5), (8, 0.6))]


def _instructions(prose, size, scratch, *, own_system=False):
    parts = _lognormal_parts(size, (18, 0.5), (45, 0.9))
    return [_row(prose, *one, system=prose.text(16) if own_system else None) for one in parts]


def _long_tailed(workload, prose, size, scratch):
    """Return rows with the lengths of a planning workload, scaled so that the longest is a quarter of a pack."""
    drawn = workloads.make(workload, _POPULATION)
    parts = np.stack([drawn.lengths - drawn.media_tokens, drawn.media_tokens], 1).astype(int)
    rows = []
    for text, media in _length_grouped(parts * min(size.pack // 4, 4096) // drawn.capacity, size):
        count = math.ceil(media / _LARGEST_IMAGE)  # a video's tokens become images too
        height = math.isqrt(media // count) if count else 1
        width = media // count // height if count else 0
        images = [data.jpeg(scratch, width * _TOKEN_SIDE, height * _TOKEN_SIDE) for _ in range(count)]
        rows.append(prose.row([text], images))
    return rows


_on_cuda = partial(Size, pack=16_384, trl_batch=8, workers=6)
TASKS = {
    "lora": Task(
        title="SmolVLM-256M, LoRA, three epochs of distinct images",
        model="smolvlm",
        rows=partial(_questions, each=1),
        sides=(PACKED, TRL),
        epochs=3,
        lora=True,
        runs_again=True,
        cpu=Size(step=2, steps=3),
        cuda=("Qwen2-VL-2B", _on_cuda(step=16, steps=12)),
    ),
    "lora-questions": Task(
        title="SmolVLM-256M, LoRA, three epochs of five questions an image",
        model="smolvlm",
        rows=_questions,
        sides=(SHARING, TRL),
        epochs=3,
        lora=True,
        cpu=Size(step=QUESTIONS, steps=2),
        cuda=("Qwen2-VL-2B", _on_cuda(step=16 * QUESTIONS, steps=8, trl_rows=32 * QUESTIONS)),
    ),
    "lora-preference": Task(
        title="SmolVLM-256M, LoRA, one epoch of DPO with an image",
        model="smolvlm",
        rows=_pairs,
        sides=(PAIRS, TRL),
        epochs=1,
        lora=True,
        cpu=Size(step=2, steps=2),
        cuda=("Qwen2-VL-2B", _on_cuda(step=16, steps=12, trl_batch=4)),
    ),
    "lora-text": Task(
        title="SmolLM2-135M, LoRA, one epoch of long passages",
        model="smollm",
        rows=_passages,
        sides=(PACKED, TRL),
        epochs=1,
        lora=True,
        cpu=Size(step=4, steps=4),
        cuda=("Qwen2.5-7B", _on_cuda(step=64, steps=12, pack=4096)),
    ),
    "questions": Task(
        title="SmolVLM-256M, five short questions an image",
        model="smolvlm",
        rows=_questions,
        sides=(SHARING, TRL, PACKED),
        cpu=Size(step=QUESTIONS, steps=1),
    ),
    "preference": Task(
        title="SmolVLM-256M, DPO with one image and short answers",
        model="smolvlm",
        rows=_pairs,
        sides=(PAIRS, TRL),
        epochs=1,
        cpu=Size(step=2, steps=1),
    ),
    "prompt": Task(
        title="SmolLM2-135M, a shared prompt of 1,500 tokens and 100 more a row",
        model="smollm",
        rows=_shared_prompt,
        sides=(SHARING, TRL),
        cpu=Size(step=25, steps=1, trl_batch=1, trl_rows=2),
    ),
    "reasoning": Task(
        title="SmolLM2-135M, eight-turn reasoning conversations",
        model="smollm",
        rows=_reasoning,
        sides=(EACH_ANSWER, PACKED),
        cpu=Size(step=TURNS, steps=1),
    ),
    "passages": Task(
        title="SmolLM2-135M, long passages and short answers",
        model="smollm",
        rows=_passages,
        sides=(PACKED, TRL),
        cpu=Size(step=2, steps=1, trl_batch=1),
    ),
    "alpaca": Task(
        title="SmolLM2-135M, Alpaca-like rows",
        model="smollm",
        rows=_instructions,
        sides=(PACKED, TRL),
        cpu=Size(step=4, steps=2),
    ),
    "unshared": Task(
        title="SmolLM2-135M, nothing to share",
        model="smollm",
        rows=partial(_instructions, own_system=True),
        sides=(SHARING, PACKED),
        cpu=Size(step=8, steps=1),
    ),
    "chat": Task(
        title="SmolLM2-135M, long-tailed chat",
        model="smollm",
        rows=partial(_long_tailed, "chat"),
        sides=(PACKED, GROUPED, GROUPED_MASKED, RANDOM, FLATTENED),
        cpu=Size(step=4, steps=4),  # a padded batch of 8, beside five models, takes over 24 GB
    ),
    "images": Task(
        title="A two-layer Qwen2-VL, images and chat",
        model="qwen2_vl",
        rows=partial(_long_tailed, "vlm"),
        sides=(PACKED, GROUPED, GROUPED_MASKED, RANDOM),
        cpu=Size(step=8, steps=10),
    ),
}
