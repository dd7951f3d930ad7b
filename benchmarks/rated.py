"""A training step on eight rated answers to one image, as a tree and packed apart, in CPU time with loading.

python -m benchmarks.rated
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from mm_datamodule import MultimodalDataModule, sample_log_probs, use_packed_attention

ANSWERS = 8


def step(model, name, rows, folder, objective):
    """Return the CPU seconds of a pass over the rows, and the answers' summed log-probability."""
    (path := folder / f"{objective}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"processor_kwargs": {"do_image_splitting": False}, "cache_dir": folder, "num_workers": 0}
    data = MultimodalDataModule(name, mixture=str(path), objective=objective, max_length=2048, **options)
    loader, total, start = data.train_dataloader(), 0.0, time.process_time()
    for number, batch in enumerate(loader):
        log_prob = sample_log_probs(model, batch, data.batch_info(number)).sum()
        log_prob.backward()
        total += log_prob.item()
    return time.process_time() - start, total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--words", type=int, nargs="+", default=[10, 60], help="in an answer")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32).train()
    use_packed_attention(model)
    rng, asked = np.random.default_rng(0), {"prompt": "<image>What do you see?", "images": ["a.png"]}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Image.fromarray(rng.integers(0, 256, (480, 640, 3), np.uint8)).save(folder / "a.png")
        step(model, options.model, [asked | {"completion": "A warm-up."}], folder, "sft")
        for words in options.words:
            answers = [" ".join(rng.choice(["a", "red", "cat", "sits"], words)) for _ in range(ANSWERS)]
            rated = [asked | {"completions": answers, "rewards": list(range(ANSWERS))}]
            tree, log_prob = step(model, options.model, rated, folder, "rated")
            apart, theirs = step(model, options.model, [asked | {"completion": one} for one in answers], folder, "sft")
            print(
                f"{words} words: {tree:.2f} s as a tree, {apart:.2f} s apart, {apart / tree:.1f} times as fast. "
                f"Log-probability {log_prob:.3f} and {theirs:.3f}."
            )


if __name__ == "__main__":
    main()
