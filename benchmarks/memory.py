"""The memory and CPU seconds of one step, for the loss at Qwen's vocabulary and for a tree with many branches.

python -m benchmarks.memory loss [--labels 4096] [--width 64]
python -m benchmarks.memory tree [--branches 200] [--trunk 4000]

Each case runs in a process of its own. The memory is the peak that the step adds to that of the model and the batch.
"""

import argparse
import multiprocessing
import resource
import time
from functools import partial

import torch
import transformers as hf

from mm_datamodule import PackingCollator, batch_loss, use_packed_attention
from mm_datamodule.types.sample import Sample


def model_of(**shape):
    torch.manual_seed(0)
    model = hf.Qwen2ForCausalLM(hf.Qwen2Config(num_hidden_layers=2, **shape))
    use_packed_attention(model)
    return model


def loss_step(labels, width, chunked):
    shape = dict(hidden_size=width, intermediate_size=width, num_attention_heads=width // 64, num_key_value_heads=1)
    model = model_of(vocab_size=151_936, **shape)
    batch = PackingCollator()([{"input_ids": ids} for ids in torch.randint(151_936, (labels // 256, 257))])
    return lambda: batch_loss(model, batch, None) if chunked else model(**batch).loss


def tree_step(branches, trunk):
    model = model_of(
        vocab_size=512, hidden_size=512, intermediate_size=512, num_attention_heads=8, num_key_value_heads=8
    )
    shared = torch.randint(512, (trunk,))
    paths = [torch.cat([shared, own]) for own in torch.randint(512, (branches, 20))]
    batch = PackingCollator()([Sample({"input_ids": ids}, shared=trunk * bool(n)) for n, ids in enumerate(paths)])
    return lambda: model(**batch).logits.square().mean()


def measure(name, prepare):
    torch.set_num_threads(1)
    step = prepare()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    (loss := step()).backward()
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e9
    print(f"{name}: {added:.2f} GB, {time.process_time() - start:.1f} s, loss {loss.item():.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["loss", "tree"])
    for name, default in {"labels": 4096, "width": 64, "branches": 200, "trunk": 4000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.case == "tree":
        cases = {"tree": partial(tree_step, options.branches, options.trunk)}
    else:
        cases = {
            "model(**batch).loss": partial(loss_step, options.labels, options.width, chunked=False),
            "batch_loss": partial(loss_step, options.labels, options.width, chunked=True),
        }
    for case in cases.items():
        process = multiprocessing.get_context("fork").Process(target=measure, args=case)
        process.start()
        process.join()


if __name__ == "__main__":
    main()
