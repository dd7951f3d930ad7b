import pytest
import torch

from mm_datamodule import PackingCollator
from mm_datamodule.batching.label_logits import LabelLogits
from mm_datamodule.model import kernels
from mm_datamodule.types.sample import Sample
from tests.batching.samples import assert_close, gradients
from tests.model.test_attention import pair
from tests.model.test_trees import text_tree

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


@pytest.mark.parametrize("part", ["model", "layers"])
def test_packs_and_trees_of_any_layout_share_one_graph(part, graphs):
    packed, compiled = pair("window")[1], pair("window")[1]
    backend = counting(graphs)
    for module in [compiled] if part == "model" else compiled.model.layers:
        module.compile(backend=backend)
    for batch in batches(packed.config):
        actual, expected = compiled(**batch).logits, packed(**batch).logits
        assert_close(actual, expected)
        assert_close(gradients(compiled, actual), gradients(packed, expected))
    assert len(graphs) == 1


def test_the_varlen_kernel_is_in_the_graph_which_differs_only_between_packs_and_trees(graphs, monkeypatch):
    monkeypatch.setattr(kernels, "has_varlen_kernel", lambda *states: True)
    model = pair("window")[1].to("meta")  # where the kernel gives the right shapes
    compiled = torch.compile(model.model, backend=counting(graphs))
    for batch in batches(model.config):
        names = {"input_ids", "position_ids"}
        compiled(**{name: value.to("meta") if name in names else value for name, value in batch.items()})
    assert [str(graph.graph).count("target=torch.ops.torch_attn._varlen_attn") for graph in graphs] == [2, 2]


def test_the_operator_over_segments_suits_an_ahead_of_time_compiler():
    states = [torch.randn(9, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    table = torch.tensor([2, 6, 3, 0, 4, 1, 3])
    torch.library.opcheck(torch.ops.mm_datamodule.attend, (*states, table, 5, None, 0.3))
