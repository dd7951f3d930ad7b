"""Attention in calls, on random trees. The oracle is plain attention on each path."""

import random
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mm_datamodule.model import kernel_checks, kernels
from mm_datamodule.model.pack import read_table
from mm_datamodule.model.span_attention import attend_in_calls
from mm_datamodule.model.spans import plan_calls
from tests.model.trees import as_on_cuda, as_one_row, each_alone

CPU = torch.device("cpu")


def segments_of(branches, blocks=()):
    shared, lengths = zip(*branches, strict=True)
    return read_table([len(lengths), *lengths, *shared, *blocks])


@pytest.mark.parametrize("path", ["cpu", "cuda"])
def test_random_trees_equal_plain_attention_on_each_path(path, monkeypatch):
    if path == "cuda":
        as_on_cuda(monkeypatch)
    rng, forms = random.Random(0), set()
    for _ in range(40):
        branches = [(0, rng.choice([30, 80]))]
        for _ in range(rng.randrange(20)):
            depth = sum(branches[-1])
            branches.append((max(0, depth - rng.choice([0, 1, 2, 3, 3, 5, 9, 40])), rng.randint(1, 6)))
        blocks, window = rng.choice([[], [2, 9]]), rng.choice([None, None, 4, 70, 500])
        calls = plan_calls(segments_of(branches, blocks), window, None, CPU)
        forms.add((len(calls) > 1, calls[0].key_slots is None))
        *states, upstream = torch.randn(sum(own for _, own in branches), 12, 8).split([4, 2, 2, 4], 1)
        states = [part.requires_grad_() for part in states]
        outputs = attend_in_calls(*as_one_row(states), calls, 0.2)[0], each_alone(*states, branches, blocks, window)
        torch.testing.assert_close(*((output, *torch.autograd.grad(output, states, upstream)) for output in outputs))
    assert len(forms) == 4


def test_a_trunk_with_many_branches_is_attended_to_once_and_no_call_outgrows_the_pack():
    segments = segments_of([(0, 4020), *[(4000, 20)] * 199])
    assert [int(call.key_bounds[-1]) for call in plan_calls(segments, None, None, CPU)] == [8000, 4000]
    assert max(int(call.key_bounds[-1]) for call in plan_calls(segments, 1024, None, CPU)) <= 4 * 8000


@pytest.mark.parametrize("window", [None, 3])
def test_the_flash_kernel_gets_the_arguments_that_torchs_own_varlen_attn_gives_it(window, monkeypatch):
    from torch.nn.attention import varlen

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "flash_attention" in str(func):
                plain = [(one.shape, one.dtype) if torch.is_tensor(one) else one for one in args]
                seen.append((func, plain, kwargs))
            return func(*args, **kwargs or {})

    [call], seen = plan_calls(segments_of([(0, 5), (0, 4)]), window, None, torch.device("meta")), []
    states, lengths = [torch.empty(9, 2, 8, dtype=torch.bfloat16, device="meta")] * 3, (call.bounds, call.bounds, 5, 5)
    with Calls():
        output, lse = kernels.KERNELS["cuda"].forward(call, 0.3, *states)
        kernels.KERNELS["cuda"].backward(call, 0.3, output, *states, output, lse)
        output, lse, state = varlen._varlen_attn._init_fn(*states, *lengths, not window, 0.3, list(call.window))
        varlen._varlen_attn_backward._init_fn(
            output, *states, output, lse, *lengths, not window, state, 0.3, list(call.window)
        )
    assert len(seen) == 4
    assert seen[:2] == seen[2:]


@pytest.mark.parametrize("name", ["flash", "efficient"])
def test_a_kernel_is_checked_once_and_passed_over_if_it_is_wrong(name, monkeypatch):
    works, offers, states = kernel_checks._works.__wrapped__, [], torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    as_on_cuda(monkeypatch)
    monkeypatch.setattr(kernel_checks, "_is_offered", lambda *arguments: offers.append(arguments) or True)
    monkeypatch.setattr(kernel_checks, "_works", cache(works))
    with torch.inference_mode():
        assert kernel_checks.has_kernel(name, states, states) and kernel_checks.has_kernel(name, states, states)
    assert len(offers) == 1

    flash, efficient = kernels.KERNELS["cpu"], kernels.memory_efficient

    def with_own_lse(call, scale, gradient, *tensors):  # as autograd through the merge would be
        return flash.backward(call, scale, gradient, *tensors[:3], *flash.forward(call, scale, *tensors[:3]))

    monkeypatch.setitem(kernels.KERNELS, "cpu", flash._replace(backward=with_own_lse))
    monkeypatch.setattr(kernels, "memory_efficient", lambda call, scale, *states: efficient(call, None, *states))
    monkeypatch.setattr(kernel_checks, "_works", cache(works))
    with pytest.warns(UserWarning, match="kernel is off by"):
        assert not kernel_checks.has_kernel(name, states, states)
