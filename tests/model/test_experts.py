import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mm_datamodule import use_packed_attention
from tests.encoding.oracle import gradients
from tests.model.trees import relative_error
from tests.tiny.hybrids import text_model


@pytest.mark.parametrize("adapted", [False, True])
def test_float32_experts_compute_in_autocasts_type(adapted):
    types = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            if "grouped_mm" in str(func):
                types.add(args[1].dtype)
            return func(*args, **kwargs or {})

    model, ids = text_model("qwen3_5_moe_text", num_experts_per_tok=4), torch.arange(5, 45)[None]
    if adapted:
        peft = pytest.importorskip("peft")
        fused = ["experts.gate_up_proj", "experts.down_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=fused))
    with torch.autocast("cpu", torch.bfloat16):
        expected = gradients(model, model(input_ids=ids, labels=ids).loss)
    use_packed_attention(model)
    with Products(), torch.autocast("cpu", torch.bfloat16):
        found = gradients(model, model(input_ids=ids, labels=ids).loss)
    assert types == {torch.bfloat16}
    assert relative_error(found, expected) < 0.05
