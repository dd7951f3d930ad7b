import pytest
import torch

from mm_datamodule import PackingCollator
from mm_datamodule.batching.label_logits import LabelLogits
from mm_datamodule.model.compiling import compile_layers
from mm_datamodule.types.sample import Sample
from tests.batching.samples import assert_close, gradients
from tests.model.test_attention import pair
from tests.model.test_trees import BRANCHES, BUSHY, text_tree
from tests.model.trees import as_on_cuda

# All of one width, as under pad_to_multiple_of, so that the stock model compiles once.
LAYOUTS = [[(0, 20), (0, 7), (0, 5)], [(0, 32)], [(0, 20), (17, 1), (12, 9), (2, 2)], [(0, 2)] * 16, [(0, 30), (9, 2)]]


@pytest.fixture
def graphs():
    torch.compiler.reset()
    yield []
    torch.compiler.reset()


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph.forward


def batches(config):
    for number, layout in enumerate(LAYOUTS):
        samples = []
        for sample in text_tree(*layout):
            labels = sample.tokens["input_ids"].clone()
            labels[: max(sample.shared + 1, number * (len(sample) > 8))] = -100
            samples.append(Sample(sample.tokens | {"labels": labels}, shared=sample.shared))
        yield LabelLogits(config)(PackingCollator()(samples))


@pytest.mark.parametrize("path", ["cpu", "cuda"])
def test_packs_and_trees_of_any_layout_share_one_graph(path, graphs, monkeypatch):
    if path == "cuda":
        as_on_cuda(monkeypatch)
    packed, compiled = pair("window")[1], pair("window")[1]
    compiled.compile(backend=counting(graphs))
    for batch in batches(packed.config):
        actual, expected = compiled(**batch).logits, packed(**batch).logits
        assert_close(actual, expected)
        assert_close(gradients(compiled, actual), gradients(packed, expected))
    assert len(graphs) == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_layers_share_one_graph_as_packs_vary_and_generate_adds_none(recompute, graphs):
    packed, compiled = pair("window")[1].train(), pair("window")[1].train()
    if recompute:
        compiled.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    compile_layers(compiled, counting(graphs))
    assert compiled.state_dict().keys() == packed.state_dict().keys()
    for layout in ([(0, 32)], [(0, 5), (0, 3)], BRANCHES, BUSHY):
        batch = PackingCollator()(text_tree(*layout))
        actual, expected = compiled(**batch).logits, packed(**batch).logits
        assert_close(actual, expected)
        assert_close(gradients(compiled, actual), gradients(packed, expected))
    answers = [model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3) for model in (compiled, packed)]
    assert torch.equal(*answers)
    assert len(graphs) == 1
    assert compiled.is_gradient_checkpointing == recompute


def test_the_operator_over_segments_suits_an_ahead_of_time_compiler():
    states = [torch.randn(9, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    table = torch.tensor([2, 6, 3, 0, 4, 1, 3])
    torch.library.opcheck(torch.ops.mm_datamodule.attend, (*states, table, 5, None, 0.3))
