"""The output layer in chunks. The oracle is the stock model's logits on each sample alone."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from mm_datamodule import batch_loss, sample_log_probs, use_packed_attention
from mm_datamodule.model import chunked_loss, output_layer
from mm_datamodule.model.sharding import shard_by_layer
from tests import tiny
from tests.encoding.oracle import gradients, summed_loss
from tests.model.test_attention import SHAPE
from tests.model.test_sample_loss import laid_out
from tests.model.trees import alone, relative_error, samples_of
from tests.processes import on_ranks

ROWS = 3  # of a chunk


class Products(TorchDispatchMode):
    """Notes the rows of each product that gives logits."""

    def __init__(self, model):
        super().__init__()
        self.vocabulary, self.rows = model.config.get_text_config().vocab_size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and result.shape[1] == self.vocabulary:
            self.rows.append(len(result))
        return result


@pytest.fixture
def chunked(monkeypatch):
    def with_small_chunks(model):
        products = Products(model)
        monkeypatch.setattr(chunked_loss, "CHUNK_LOGITS", ROWS * products.vocabulary)
        return products

    return with_small_chunks


def text_model(config_class=hf.LlamaConfig, **settings):
    torch.manual_seed(0)
    shape = SHAPE | {"vocab_size": tiny.build("llama")[0].config.vocab_size, "num_hidden_layers": 1}
    return hf.AutoModelForCausalLM.from_config(config_class(**shape, **settings)).eval()


def losses_alone(model):
    samples = [sample.tokens for sample in samples_of("llama")]
    logits = [model(input_ids=tokens["input_ids"][None]).logits[0].float() for tokens in samples]
    return torch.stack([summed_loss(own, tokens["labels"]) for own, tokens in zip(logits, samples, strict=True)])


def adapted(**options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(text_model(), peft.LoraConfig(r=2, init_lora_weights=False, **options))


def biased():
    model = text_model(hf.PhiConfig)
    torch.nn.init.normal_(model.lm_head.bias)
    return model


MODELS = {
    "tied": lambda: text_model(tie_word_embeddings=True),
    "bias": biased,
    "soft_cap": lambda: text_model(hf.Gemma2Config, final_logit_softcapping=1.5),
    "multiplied": lambda: text_model(hf.CohereConfig, logit_scale=0.3),
    "divided": lambda: text_model(hf.GraniteConfig, logits_scaling=3.0),
    "frozen": lambda: adapted(target_modules=["q_proj"]),
    "adapted": lambda: adapted(target_modules=["q_proj", "lm_head"]),
    "copied": lambda: adapted(target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "smolvlm"])
def test_chunks_give_each_familys_loss_and_gradients_and_compute_no_logit_twice(family, chunked):
    model, (batch, info) = tiny.build(family)[0], laid_out(family, "pack")
    use_packed_attention(model)
    with chunked(model) as products:
        found = gradients(model, loss := batch_loss(model, batch, info))
    assert (max(products.rows), sum(products.rows)) == (ROWS, info.label_tokens + 1)
    assert relative_error(loss, alone(family)[1]) < 1e-5
    assert relative_error(found, alone(family)[2]) < 1e-4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", ["pack", "padded"])
def test_weighted_losses_and_log_probabilities_hold_under_any_output_layer(name, layout, chunked):
    model, (batch, info) = MODELS[name](), laid_out("llama", layout)
    weights, expected = torch.tensor([0.5, 0.0, 2.0, 1.0]), losses_alone(model)
    expected_gradients = gradients(model, expected @ weights / 7)
    runs = [((one.label_tokens, float(weight)),) for one, weight in zip(info.samples, weights, strict=True)]
    samples = [replace(one, label_weights=own) for one, own in zip(info.samples, runs, strict=True)]
    with chunked(model) as products:
        loss = batch_loss(model, batch, replace(info, samples=tuple(samples), divisor=7.0))
        log_probs = sample_log_probs(model, batch, info)
    assert max(products.rows) == ROWS
    torch.testing.assert_close((loss, -log_probs), (expected @ weights / 7, expected))
    for found in (loss, -log_probs @ weights / 7):
        assert relative_error(gradients(model, found), expected_gradients) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32_and_masked_labels_count_for_nothing(dtype, chunked):
    model, (batch, info) = MODELS["soft_cap"](), laid_out("llama", "pack")
    batch["labels"] = batch["labels"].masked_fill(batch["seq_idx"] == 1, -100)
    chunked(model)
    with torch.autocast("cpu", dtype):
        expected, loss = model(**batch).loss, batch_loss(model, batch, info)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, expected)
    assert relative_error(gradients(model, loss), gradients(model, expected)) < 0.02


def test_a_model_that_does_something_else_to_its_logits_computes_them_whole(chunked, monkeypatch):
    monkeypatch.setattr(torch, "tanh", torch.sin)
    model = MODELS["soft_cap"]()
    chunked(model)
    for _ in range(2):
        torch.testing.assert_close(-sample_log_probs(model, *laid_out("llama", "pack")), losses_alone(model))


def test_a_hook_on_the_output_layer_sees_all_logits_at_once(chunked):
    model, (batch, info), seen = text_model(), laid_out("llama", "pack"), []
    chunked(model)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: seen.append(logits.shape[1]))
    batch_loss(model, batch, info)
    assert seen == [info.label_tokens]


def under(wrapper, model):
    if wrapper == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if wrapper == "fsdp":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    mesh = init_device_mesh("cpu", (2,))
    if wrapper == "fsdp2":
        shard_by_layer(model, mesh, None)
    else:
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return model


WRAPPED = [(wrapper, name) for wrapper in ("ddp", "fsdp", "fsdp2", "resharding") for name in ("tied", "adapted")]


def _errors_within_wrappers():
    """The first rank has chunks, and the second none. Each takes one step with either function."""
    dist.init_process_group("gloo")
    errors, (batch, info) = {}, laid_out("llama", "pack")
    chunked_loss.CHUNK_LOGITS = ROWS * text_model().config.vocab_size * (1000 if dist.get_rank() else 1)
    for wrapper, name in WRAPPED:
        expected = gradients(model := MODELS[name](), losses_alone(model).sum() / info.label_tokens)
        wrapped = under(wrapper, model := MODELS[name]())
        with mock.patch.object(output_layer, "chunked_losses", wraps=chunked_loss.chunked_losses) as chunks:
            batch_loss(wrapped, batch, info).backward()
            (-sample_log_probs(wrapped, batch, info).sum() / info.label_tokens).backward()
        assert chunks.call_count == (0 if dist.get_rank() else 2)
        with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=True):
            found = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
            found = torch.cat([(one.full_tensor() if hasattr(one, "full_tensor") else one).flatten() for one in found])
        errors[wrapper, name] = relative_error(found / 2, expected)
    return errors


@pytest.mark.slow
def test_chunks_work_under_ddp_and_fsdp_even_if_only_one_rank_has_them():
    for errors in on_ranks(_errors_within_wrappers, timeout=120):
        assert all(error < 1e-5 for error in errors.values()), errors


def test_chunks_work_in_a_compiled_model(chunked):
    model, (batch, info) = text_model(), laid_out("llama", "pack")
    chunked(model)
    with mock.patch.object(output_layer, "chunked_losses", wraps=chunked_loss.chunked_losses) as chunks:
        found = gradients(model, batch_loss(torch.compile(model, backend="eager"), batch, info))
    assert chunks.call_count == 1
    assert relative_error(found, gradients(model, losses_alone(model).sum() / info.label_tokens)) < 1e-5
