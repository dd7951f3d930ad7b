"""The variable-length kernel in bfloat16, forward and backward, against each sample alone."""

from types import SimpleNamespace

import pytest
import torch

from mm_datamodule import use_packed_attention
from mm_datamodule.batching.pack_layout import PackLayout
from mm_datamodule.model import kernel_checks
from mm_datamodule.model.compiling import compile_layers
from mm_datamodule.model.pack import Pack
from mm_datamodule.model.pack_attention import attend_to_pack
from mm_datamodule.model.pack_mask import PackMask
from tests import tiny
from tests.model.trees import (
    alone,
    as_one_row,
    batch_of,
    each_alone,
    errors,
    moved,
    record_varlen_calls,
    relative_error,
    run_alone,
)

# Each segment's shared and own tokens, and the edges of image blocks.
LAYOUTS = {
    "pack": ([(0, 300), (0, 1), (0, 131), (0, 17)], []),
    "tree": ([(0, 300), (290, 1), (200, 140), (330, 7), (5, 150), (0, 9)], []),
    "blocks": ([(0, 300), (290, 1), (200, 140), (5, 150)], [10, 60, 70, 80, 310, 420]),
    "many_branches": ([(0, 400), *[(399, 1)] * 40], []),
    "deep_with_blocks": ([(0, 400), *[(399, 1)] * 20, (300, 30), *[(320, 2)] * 10], [10, 60, 425, 435]),
}


@pytest.mark.rehearsed
@pytest.mark.parametrize("window", [None, 33])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_equals_plain_attention_on_each_path(layout, window, device, monkeypatch):
    calls = record_varlen_calls(monkeypatch, stand_in=device.type == "cpu")
    segments, blocks = LAYOUTS[layout]
    shared, lengths = map(list, zip(*segments, strict=True))
    generator = torch.Generator().manual_seed(0)
    *states, weights = (torch.randn(sum(lengths), heads, 32, generator=generator).bfloat16() for heads in (4, 2, 2, 4))

    def with_gradients(attend, inputs):
        inputs = [part.clone().requires_grad_() for part in inputs]
        output = attend(*inputs)
        return [
            part.detach().float().cpu() for part in (output, *torch.autograd.grad(output, inputs, weights.to(output)))
        ]

    pack = Pack.of(torch.zeros(1, sum(lengths), device=device), PackLayout(lengths, shared), blocks)
    arguments = {"config": SimpleNamespace(), "local_size": window, "allow_is_causal_skip": True}
    mask = PackMask(pack, arguments, additive=False)
    actual = with_gradients(
        lambda *s: attend_to_pack(*as_one_row(s), mask, 0.2, 0.0, None)[0], [s.to(device) for s in states]
    )
    expected = with_gradients(lambda *s: each_alone(*s, segments, blocks, window), [s.float() for s in states])
    assert calls, "the variable-length kernel was not chosen"
    # By token, so that one wrong branch shows. A token's scale has a floor, as some gradients are nearly zero.
    worst = {}
    for name, ours, theirs in zip(("output", "query", "key", "value"), actual, expected, strict=True):
        scale = theirs.norm(dim=(1, 2))
        off = (ours - theirs).norm(dim=(1, 2)) / (scale + scale.mean())
        worst[name] = (round(float(off.max()), 4), f"token {int(off.argmax())}")
    assert all(off < 0.03 for off, _ in worst.values()), worst


def assert_as_near_as_stock(model, family, tree, device):
    """Both in bfloat16, the pack must be about as near to float32 as the stock model is on each sample alone."""
    expected, (batch, places) = alone(family), batch_of(family, tree=tree)
    with torch.autocast(device.type, torch.bfloat16):
        logits, _, gradients = run_alone(tiny.build(family, "eager")[0].to(device), family)
        found = errors(model, moved(batch, device), places, expected)
    stock = max(map(relative_error, [*logits, gradients], [*expected[0], expected[2]]))
    assert all(off < 2 * stock + 0.01 for off in found.values()), f"{found}, and the stock model is off by {stock}"


def families(*rehearsed):
    return [pytest.param(name, marks=[pytest.mark.rehearsed] * (name in rehearsed)) for name in tiny.FAMILIES]


@pytest.mark.parametrize("layout", ["pack", "tree"])
@pytest.mark.parametrize("name", families("gemma3"))
def test_a_model_in_bfloat16_equals_each_sample_alone(name, layout, device, available, monkeypatch):
    calls = record_varlen_calls(monkeypatch, stand_in=device.type == "cpu")
    model = tiny.build(available(name))[0].to(device)
    use_packed_attention(model)
    assert_as_near_as_stock(model, name, layout == "tree", device)
    layers = 1 if name in tiny.HYBRIDS else 2
    assert sum(right == 0 for _, right in calls) >= layers, f"each attention layer makes a causal call, but: {calls}"


@pytest.mark.parametrize(
    ("name", "dtype", "features"),
    [
        *(("flash", dtype, features) for dtype in (torch.bfloat16, torch.float16) for features in (64, 128)),
        ("efficient", torch.bfloat16, 512),  # Gemma 4's global layers
        ("efficient", torch.float32, 64),
    ],
)
def test_the_kernels_pass_their_own_check(name, dtype, features, cuda):
    states = torch.empty(1, 1, features, dtype=dtype, device=cuda)
    assert kernel_checks.has_kernel(name, states, states)


def test_a_towers_backward_pass_does_not_go_to_cudnn(cuda):
    model, grid = tiny.build("qwen2_vl")[0].to(cuda, torch.bfloat16), torch.tensor([[1, 32, 32]])
    use_packed_attention(model)
    pixels = torch.randn(1024, 3 * 2 * 14 * 14, device=cuda, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.model.visual(pixels, grid_thw=grid).pooler_output.sum().backward()
    operators = {event.key for event in profile.key_averages()}
    assert "aten::_flash_attention_backward" in operators
    assert not any("cudnn_attention" in name for name in operators)


@pytest.mark.parametrize("layout", ["pack", "tree"])
@pytest.mark.parametrize("name", ["mistral", "gemma3", "qwen2_5_vl"])
def test_a_model_in_float32_equals_each_sample_alone(name, layout, cuda):
    model = tiny.build(name)[0].to(cuda)
    use_packed_attention(model)
    batch, places = batch_of(name, tree=layout == "tree")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = errors(model, moved(batch, cuda), places, alone(name))
    assert all(off < 1e-3 for off in found.values()), found


@pytest.mark.parametrize("layout", ["pack", "tree"])
@pytest.mark.parametrize("name", ["mistral", "llava", "qwen2_5_vl"])
def test_a_model_under_flash_attention_equals_each_sample_alone(name, layout, cuda):
    pytest.importorskip("flash_attn", reason="flash-attn is not installed")
    model = tiny.build(name, "flash_attention_2")[0].to(cuda)
    use_packed_attention(model)
    assert_as_near_as_stock(model, name, layout == "tree", cuda)


def test_a_compiled_model_has_the_kernel_in_its_one_graph(cuda):
    model, graphs = tiny.build("mistral")[0].to(cuda), []
    use_packed_attention(model)
    torch.compiler.reset()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert_as_near_as_stock(model, "mistral", True, cuda)
    assert ["mm_datamodule.attend" in str(graph.graph) for graph in graphs] == [True]


def test_layers_that_inductor_compiled_equal_each_sample_alone(cuda):
    model = tiny.build("mistral")[0].to(cuda)
    use_packed_attention(model)
    torch.compiler.reset()
    compile_layers(model)
    assert_as_near_as_stock(model, "mistral", False, cuda)
    with torch.compiler.set_stance("fail_on_recompile"), torch.autocast("cuda", torch.bfloat16):
        model(**moved(batch_of("mistral")[0], cuda)).loss.backward()
