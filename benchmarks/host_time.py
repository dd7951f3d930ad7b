"""The host's time for a forward and backward pass on CUDA's path, beside the stock model's on one sample.

python -m benchmarks.host_time

The model has 30 layers so narrow that computing costs next to nothing. In place of each call of CUDA's kernel, the
CPU's runs once on states of the stock model's size, so a kernel call costs both sides alike.
"""

import statistics
import time
from types import SimpleNamespace

import torch
import transformers as hf

from benchmarks.measuring import interleaved
from mm_datamodule import PackingCollator, use_packed_attention
from mm_datamodule.model import kernel_checks, kernels
from mm_datamodule.types.sample import Sample

TOKENS, HEADS, FEATURES = 32, 2, 8
# Each sample's shared and own tokens.
LAYOUTS = {
    "a pack": [(0, 8)] * 4,
    "a tree with four branches": [(0, 20), *[(16, 4)] * 3],
    "a tree whose trunk is attended to once": [(0, 22), *[(21, 1)] * 10],
}


def stub_kernel():
    aten, states = torch.ops.aten, torch.zeros(1, HEADS, TOKENS, FEATURES)
    result = aten._scaled_dot_product_flash_attention_for_cpu(states, states, states, 0.0, True)

    def backward(gradient, query, key, value, *_, **__):
        aten._scaled_dot_product_flash_attention_for_cpu_backward(states, states, states, states, *result, 0.0, True)
        return gradient, key, value

    def forward(query, key, value, *_, **__):
        aten._scaled_dot_product_flash_attention_for_cpu(states, states, states, 0.0, True)
        lse = query.new_zeros(HEADS, query.shape[0])
        if not torch.is_grad_enabled():
            return query.detach(), lse
        backward(query, query, key, value)  # autograd would run it, from a node with these three inputs
        return torch.addcmul(query, key, value), lse

    kernels.aten = SimpleNamespace(_flash_attention_forward=forward, _flash_attention_backward=backward)
    kernels.KERNELS["cpu"] = kernels.KERNELS["cuda"]
    kernel_checks._works = lambda *_: True


def sides():
    shape = dict(vocab_size=64, hidden_size=HEADS * FEATURES, intermediate_size=16, num_attention_heads=HEADS)
    stock, packed = (hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=30, **shape)) for _ in range(2))
    use_packed_attention(packed)
    ids = torch.arange(TOKENS)

    def timed(model, batch):
        def step():
            start = time.process_time()
            model(**batch).logits.sum().backward()
            return time.process_time() - start

        return step

    steps = {"the stock model": timed(stock, dict(input_ids=ids[None], use_cache=False))}
    for name, layout in LAYOUTS.items():
        samples = [Sample({"input_ids": ids[: shared + own]}, shared=shared) for shared, own in layout]
        steps[name] = timed(packed, PackingCollator()(samples))
    return steps


def main():
    torch.set_num_threads(1)
    stub_kernel()
    seconds = {name: statistics.mean(own[2:]) for name, own in interleaved(sides(), 52).items()}
    for name, own in seconds.items():
        print(f"{name}: {own * 1000:.1f} ms, {own / seconds['the stock model']:.2f} times")


if __name__ == "__main__":
    main()
