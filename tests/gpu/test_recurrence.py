"""Hybrid models on their own kernels, flash-linear-attention and causal-conv1d, and without them."""

import copy

import pytest
import torch

from mm_datamodule import PackingCollator, use_packed_attention
from mm_datamodule.model import recurrence
from tests.encoding.oracle import gradients
from tests.model.test_recurrence import SAMPLES, alone, encoder_for
from tests.model.test_trees import BUSHY, text_tree
from tests.model.trees import moved, relative_error
from tests.tiny.hybrids import text_model


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param("qwen3_5_text", (), marks=pytest.mark.rehearsed),
        ("qwen3_5_text", ("fla",)),
        ("qwen3_5_text", ("fla", "causal_conv1d")),
        ("lfm2", ()),
        ("lfm2", ("causal_conv1d",)),
    ],
)
def test_a_hybrids_pack_in_bfloat16_is_as_near_to_float32_as_each_sample_alone(name, kernels, device, monkeypatch):
    for package in kernels:
        pytest.importorskip(package, reason=f"{package} is not installed")
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if name != "lfm2" else {}
    exact = text_model(name, **heads)
    logits, _, expected = alone(exact)
    model = copy.deepcopy(exact).to(device, torch.bfloat16)
    with torch.no_grad():
        each = [model(input_ids=one.tokens["input_ids"][None].to(device), use_cache=False).logits[0] for one in SAMPLES]
    use_packed_attention(model)
    monkeypatch.setattr(recurrence, "_heeds_marker", verdicts := {})
    output = model(**moved(PackingCollator(encoder_for(model).rules)(SAMPLES), device))
    stock = relative_error(torch.cat(each), logits)
    assert sum(verdicts.values()) >= len(kernels), "an installed kernel was not given whole packs"
    assert relative_error(output.logits[0], logits) < 2 * stock + 0.01
    assert relative_error(gradients(model, output.loss), expected) < 5 * stock + 0.05

    tree = text_tree(*BUSHY)
    logits = torch.cat([exact(input_ids=one.tokens["input_ids"][None]).logits[0, one.shared :] for one in tree])
    found = model(**moved(PackingCollator()(tree), device)).logits[0]
    assert relative_error(found, logits.detach()) < 2 * stock + 0.01
    actual, expected = (gradients(own, one.float().square().mean()) for own, one in ((model, found), (exact, logits)))
    assert relative_error(actual, expected) < 5 * stock + 0.05
