"""Under FSDP2 a rank holds only its shard of a model that is stored in half precision, and trains the same weights."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from lightning.pytorch.strategies import ModelParallelStrategy

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.encoding.pretrained import load_model
from mm_datamodule.model import mapped
from mm_datamodule.model.sharding import shard_by_layer, whole_weights
from mm_datamodule.model.weights import weights_digest
from tests import tiny
from tests.lightning_parts import quiet_trainer, weights
from tests.memory import peak_bytes
from tests.processes import on_ranks, rank_count
from tests.rows import pair, write_chats, write_rows
from tests.tiny.parts import decoder_for


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    """Stored in bfloat16 but for one weight, as Qwen3.5 is."""
    folder, (model, tokenizer) = tmp_path_factory.mktemp("halved"), tiny.build("llama")
    model.bfloat16().model.norm.weight.data = torch.linspace(0.9, 1.1, tiny.HIDDEN)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("use", ["call", "load", "adapter"])
def test_a_large_model_has_its_float32_weights_as_soon_as_it_is_used(halved, monkeypatch, use):
    expected = load_model(halved, dtype=torch.float32)
    monkeypatch.setattr(mapped, "LARGE", 0)
    model = FineTuner(halved, lora={"r": 2, "use_dora": True} if use == "adapter" else None).model
    if use == "adapter":  # which starts from the weights' norms
        model = model.unload()
    else:
        assert model.lm_head.weight.dtype == torch.bfloat16
        assert weights_digest(model) == weights_digest(expected)
    if use == "call":
        model(torch.tensor([[5, 6]]))
    if use == "load":
        expected.lm_head.weight.data += 1e-6
        model.load_state_dict(expected.state_dict())
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert torch.equal(weights(model), weights(expected))


def fit(kind, folder, rows, out, checkpoint=None, steps=2, **options):
    torch.manual_seed(0)
    module = kind(folder, learning_rate=0.01, export_dir=out, optimizer=torch.optim.SGD, **options)
    objective = "preference" if kind is PreferenceTuner else "sft"
    data = MultimodalDataModule(
        folder,
        mixture=rows,
        max_length=60,
        global_batch_size=2,
        num_workers=0,
        objective=objective,
        on_changed_data="continue",
        cache_dir=out / "cache",
    )
    strategy = ModelParallelStrategy(2, 1) if rank_count() > 1 else "auto"
    trainer = quiet_trainer(devices=rank_count(), strategy=strategy, max_steps=steps)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    trainer.save_checkpoint(out / "saved")
    return weights(module)


def _runs(folder, out, name):
    """The resumed run has new pairs, for whose reference it borrows the first weights."""
    (here := out / name).mkdir(exist_ok=True)
    return [
        fit(FineTuner, folder, str(out / "chats.jsonl"), here / "whole"),
        fit(FineTuner, folder, str(out / "chats.jsonl"), here / "lora", lora={"r": 2}),
        fit(PreferenceTuner, folder, str(out / "pairs.jsonl"), here / "pairs", steps=1),
        fit(PreferenceTuner, folder, str(out / "other" / "pairs.jsonl"), here / "more", here / "pairs" / "saved"),
    ]


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _on_two(folder, wide, out):
    from torch.distributed.device_mesh import init_device_mesh

    with mock.patch.object(mapped, "LARGE", 0):
        runs, before = _runs(folder, out, "mapped"), private_bytes()
        module = FineTuner(wide)
    loaded, mesh = private_bytes() - before, init_device_mesh("cpu", (2,))
    sharding = peak_bytes(lambda: shard_by_layer(module.model, mesh, None))
    return runs, _runs(folder, out, "cast"), loaded, sharding, peak_bytes(lambda: whole_weights(module))


@pytest.mark.slow
def test_a_rank_holds_only_its_shard_and_trains_as_if_it_had_loaded_all(halved, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 24}
    wide = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_for(tiny.build("llama")[1], **shape)))
    size = sum(weight.nbytes for weight in wide.parameters())
    wide.bfloat16().save_pretrained(tmp_path / "wide")
    write_chats(tmp_path / "chats.jsonl", 8)
    for path, word in ((tmp_path, "red"), (tmp_path / "other", "blue")):
        write_rows(path / "pairs.jsonl", [pair("a " * count, word, "a cat") for count in range(1, 9)])
    ranks = on_ranks(_on_two, halved, str(tmp_path / "wide"), tmp_path)
    print([[f"{peak / size:.0%}" for peak in rank[2:]] for rank in ranks], f"of {size / 1e6:.0f} MB")
    for runs, expected, loaded, sharding, _ in ranks:
        assert loaded < 0.1 * size and sharding < 0.6 * size
        assert all(torch.equal(runs[case], expected[case]) for case in (0, 2, 3))
        assert torch.allclose(runs[1], expected[1], atol=1e-3)  # peft rounds a new adapter's random start
    assert ranks[1][-1] < 0.2 * size < size <= ranks[0][-1]  # only the first gathers for the export
    exported = load_model(str(tmp_path / "mapped" / "whole"), dtype="auto")
    assert torch.equal(weights(exported), ranks[0][0][0])
