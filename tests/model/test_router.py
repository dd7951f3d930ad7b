"""The loss that balances a mixture of experts. The oracle is its formula, on each sample's own router logits."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from mm_datamodule import PackingCollator, PaddingCollator, use_packed_attention
from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.batching.label_logits import LabelLogits
from tests import tiny
from tests.encoding.oracle import OPTIONS, chat, encoder_of, gradients, summed_loss

COEFFICIENT = 0.5
both = pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_omni_moe"])


def balancing(family):
    model = tiny.build(family)[0].train()
    model.router_aux_loss_coef = model.config.text_config.router_aux_loss_coef = COEFFICIENT
    model.config.output_router_logits = model.config.text_config.output_router_logits = True
    return model


def samples_of(family):
    rows = [chat("What is this row?", "a row"), chat("What is this text here?", "It is a text with many words")]
    return [encoder_of(family).encode(row, OPTIONS) for row in rows]


@cache
def alone(family, shared=0):
    """The labels' mean loss and the router's over the samples' tokens together, and the gradients of their sum."""
    model, samples = balancing(family), samples_of(family)
    outputs = [model(input_ids=one.tokens["input_ids"][None], use_cache=False) for one in samples]
    losses = [summed_loss(own.logits[0], one.tokens["labels"]) for own, one in zip(outputs, samples, strict=True)]
    mean = sum(losses) / sum(one.label_tokens for one in samples)
    shares = torch.cat([*outputs[0].router_logits, *(layer[shared:] for layer in outputs[1].router_logits)]).softmax(-1)
    chosen = torch.zeros_like(shares).scatter(1, shares.topk(2).indices, 1.0)
    router = 4 * (chosen.mean(0) * shares.mean(0)).sum()
    return mean.detach(), router.detach(), gradients(model, mean + COEFFICIENT * router)


def batch_of(family, collator, samples):
    encoder = encoder_of(family)
    filled = samples + fillers_for(samples, ["image"], encoder.blank, encoder.rules)
    return encoder.rules.finish(collator(encoder.rules, pad_to_multiple_of=64)(filled))


@pytest.mark.parametrize(
    ("family", "collator", "shared"),
    [
        ("qwen3_5_moe", PackingCollator, 0),
        ("qwen3_5_moe", PaddingCollator, 0),
        ("qwen3_5_moe", PackingCollator, 6),
        ("qwen3_omni_moe", PackingCollator, 0),
        ("qwen3_omni_moe", PackingCollator, 6),
    ],
)
def test_the_routers_loss_counts_each_computed_token_of_the_samples_and_no_other(family, collator, shared):
    (mean, router, expected), model, (first, second) = alone(family, shared), balancing(family), samples_of(family)
    use_packed_attention(model)
    batch = batch_of(family, collator, [first, replace(second, shared=shared)])
    loss = model(**LabelLogits(model.config)(batch)).loss
    torch.testing.assert_close(loss, mean + COEFFICIENT * router)
    assert (gradients(model, loss) - expected).norm() < 1e-4 * expected.norm()
    halved = model(**batch, num_items_in_batch=2 * (first.label_tokens + second.label_tokens)).loss
    torch.testing.assert_close(halved, mean / 2 + COEFFICIENT * router)
    del batch["router_mask"]
    assert abs(model(**batch).aux_loss - router) > 1e-3


@both
@pytest.mark.parametrize("collator", [PackingCollator, PaddingCollator])
def test_a_batch_of_fillers_teaches_the_router_nothing(family, collator):
    use_packed_attention(model := balancing(family))
    loss = model(**batch_of(family, collator, []), num_items_in_batch=10.0).loss
    assert loss == 0
    assert not gradients(model, loss).any()
