"""FineTuner under Lightning's strategies and precisions."""

import shutil
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import BitsandbytesPrecision, TransformerEnginePrecision
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceXLAStrategy,
    StrategyRegistry,
    XLAStrategy,
)
from safetensors.torch import load_file

from mm_datamodule import FineTuner, MultimodalDataModule, PackingEfficiencyCallback
from mm_datamodule.encoding.pretrained import load_model
from mm_datamodule.errors import ConfigError
from mm_datamodule.trainer.strategies import check_precision
from tests.lightning_parts import FsdpOnCpu, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import write_chats, write_numbered


def without_its_library(kind):
    return kind.__new__(kind)


@pytest.mark.parametrize("kind", [DeepSpeedStrategy, XLAStrategy, SingleDeviceXLAStrategy])
def test_a_strategy_that_would_go_wrong_is_refused_by_name(tmp_path, kind):
    data = MultimodalDataModule(mixture=write_numbered(tmp_path / "rows.jsonl", range(3)), max_length=32)
    data.trainer = mock.Mock(strategy=without_its_library(kind), state=mock.Mock(status="running"))
    with pytest.raises(ConfigError, match=f"{kind.__name__} is not supported"):
        data.setup("fit")


def test_no_strategy_of_lightnings_is_missing_from_the_docs(request):
    page = (request.config.rootpath / "docs" / "distributed.md").read_text()
    assert [name for name, entry in StrategyRegistry.items() if entry["strategy"].__name__ not in page] == []


def test_a_precision_that_would_go_wrong_is_refused_by_name(tmp_path, tiny_model):
    for kind in (BitsandbytesPrecision, TransformerEnginePrecision):
        with pytest.raises(ConfigError, match=kind.__name__):
            check_precision(mock.Mock(precision_plugin=without_its_library(kind)))
    with pytest.raises(ConfigError, match="16-true"):
        fine_tune(tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 2), tmp_path, precision="16-true")


class Gradients(Callback):
    """Keeps the first step's gradient of the output layer."""

    first = None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.first is None:
            self.first = module.model.lm_head.weight.grad.to(torch.float64, copy=True)


def fine_tune(folder, rows, out, strategy="auto", options=(), checkpoint=None, validate_first=False, **flags):
    strategy = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, lambda: strategy)()
    saver = ModelCheckpoint(out / "saved", "{step}", save_top_k=-1, every_n_train_steps=2)
    flags |= dict(devices=rank_count(), strategy=strategy, callbacks=[saver, *flags.get("callbacks", [])])
    trainer = quiet_trainer(
        **{
            "max_steps": 3,
            "enable_checkpointing": True,
            "limit_val_batches": int(validate_first),
            "log_every_n_steps": 1,
        }
        | flags
    )
    module = FineTuner(folder, **dict(learning_rate=1e-3, weight_decay=0.5, export_dir=out) | dict(options))
    data = MultimodalDataModule(
        folder, mixture=rows, val_mixture=rows, max_length=100, batching="pad", global_batch_size=2, num_workers=0
    )
    if validate_first:
        trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    return module


@pytest.mark.parametrize(("precision", "error"), [("64-true", 1e-5), ("bf16-mixed", 0.05), ("bf16-true", 0.05)])
def test_each_precision_gives_float32s_gradient_and_keeps_the_rotary_frequencies(
    tmp_path, tiny_model, precision, error
):
    folder, rows = tiny_model("qwen2_vl"), write_chats(tmp_path / "rows.jsonl", 4, image_every=2)
    exact, frequencies = Gradients(), load_model(folder).get_decoder().rotary_emb.inv_freq
    fine_tune(folder, rows, tmp_path, max_steps=1, callbacks=[exact])
    rounded = Gradients()
    module = fine_tune(folder, rows, tmp_path, max_steps=1, precision=precision, callbacks=[rounded], **CLIPPED)
    assert (rounded.first - exact.first).norm() < error * exact.first.norm()
    assert torch.equal(module.model.get_decoder().rotary_emb.inv_freq.float(), frequencies)


def test_a_micro_batchs_weight_is_not_rounded_to_bfloat16(tmp_path, tiny_model):
    folder, weighted = tiny_model("llama"), []

    def note(trainer, module, outputs, batch, _):
        weighted.append(outputs["loss"].item() * batch["num_items_in_batch"] * 2)
        assert sum(weighted) == pytest.approx(module._totals["train"]._sums["rows.jsonl"][1].item(), rel=1e-5)

    flags = dict(precision="bf16-true", log_every_n_steps=50, callbacks=[LambdaCallback(on_train_batch_end=note)])
    fine_tune(folder, write_chats(tmp_path / "rows.jsonl", 6), tmp_path, **flags)
    assert len(weighted) == 6


def test_a_run_that_is_resumed_with_nothing_left_to_train_still_exports(tmp_path, tiny_model):
    folder, rows = tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 4)
    whole = fine_tune(folder, rows, tmp_path / "whole", max_steps=2)
    fine_tune(folder, rows, tmp_path / "resumed", checkpoint=tmp_path / "whole" / "saved" / "step=2.ckpt", max_steps=2)
    assert torch.equal(weights(load_model(str(tmp_path / "resumed"))), weights(whole))


class GroupedByName(FineTuner):
    """Has the optimizer's groups of version 0.1.0."""

    def configure_model(self):
        super().configure_model()
        decays = self._optimization.decays
        decays.update({name: not ("bias" in name or "norm" in name.lower()) for name in decays})

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["lr_schedulers"][0]["curve"]


CLIPPED = dict(gradient_clip_val=1e-7)  # so small that AdamW's steps depend on it
LORA = dict(lora={"r": 2, "init_lora_weights": False}, model_kwargs={"dtype": "bfloat16"})


def _sharded_runs(llava, qwen, rows, out):
    for strategy in ("ddp", "fsdp", "fsdp2"):
        here = out / strategy
        fine_tune(llava, rows, here / "whole", strategy, **CLIPPED)
        torch.manual_seed(0)
        fine_tune(qwen, rows, here / "lora", strategy, LORA, max_steps=1, precision="bf16-mixed")
        if strategy == "ddp":
            continue
        fine_tune(llava, rows, here / "resumed", strategy, checkpoint=here / "whole/saved/step=2.ckpt", **CLIPPED)
        with mock.patch(f"{__name__}.FineTuner", GroupedByName):
            fine_tune(qwen, rows, here / "old", strategy, {"weight_decay": 0}, gradient_clip_val=0)
        fine_tune(qwen, rows, here / "new", strategy, {"weight_decay": 0}, here / "old/saved/step=2.ckpt")

    with mock.patch("mm_datamodule.trainer.model_setup.start_optimizer_state"):  # as in version 0.1.0
        fine_tune(llava, rows, out / "lacking", "fsdp2", **CLIPPED)
    fine_tune(llava, rows, out / "completed", "fsdp2", checkpoint=out / "lacking/saved/step=2.ckpt", **CLIPPED)
    (flat := FsdpOnCpu()).kwargs["use_orig_params"] = False
    with pytest.raises(ConfigError, match="use_orig_params"):
        fine_tune(llava, rows, out / "flat", flat)

    gathered = []

    def watch(_, module):
        layer = module.model.get_decoder().layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda own, _: gathered.append(own.weight.dtype))

    watcher = LambdaCallback(on_train_start=watch)
    module = fine_tune(qwen, rows, out / "mixed", "fsdp2", precision="bf16-mixed", max_steps=1, callbacks=[watcher])
    assert (set(gathered), weights(module).dtype) == ({torch.bfloat16}, torch.float32)

    # Lightning evaluates in inference mode on every backend but gloo.
    with mock.patch("lightning.pytorch.loops.utilities.dist", get_backend=lambda: "nccl"):
        flags = dict(validate_first=True, callbacks=[PackingEfficiencyCallback()], num_sanity_val_steps=1)
        fine_tune(llava, rows, out / "validated", "fsdp2", **flags | CLIPPED)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    """LLaVA's last vision layer never gets a gradient, and only one of these rows has an image."""
    out, llava = tmp_path_factory.mktemp("runs"), tiny_model("llava")
    rows = write_chats(out / "rows.jsonl", 6, image_every=6, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MM_DATAMODULE_CACHE", str(out / "cache"))
        fine_tune(llava, rows, out / "alone", **CLIPPED)
        on_ranks(_sharded_runs, llava, tiny_model("qwen2_vl"), rows, out, timeout=280)
    shutil.copytree(llava, out / "start")
    return lambda name: torch.cat(
        [one.flatten() for one in load_file(next((out / name).glob("*.safetensors"))).values()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_clipping_and_weight_decay_move_the_same_parameters_on_two_ranks_as_on_one_device(runs, strategy):
    alone, ranks = runs("alone") - runs("start"), runs(f"{strategy}/whole") - runs("start")
    assert (ranks - alone).norm() < 1e-3 * alone.norm()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
class TestSharded:
    def test_a_parameter_that_never_had_a_gradient_does_not_stop_a_resume(self, runs, strategy):
        assert torch.equal(runs(f"{strategy}/resumed"), runs(f"{strategy}/whole"))

    def test_an_optimizer_saved_with_the_first_releases_groups_keeps_its_moments(self, runs, strategy):
        assert torch.equal(runs(f"{strategy}/new"), runs(f"{strategy}/old"))

    def test_float32_adapters_train_on_a_bfloat16_model(self, runs, strategy):
        assert runs(f"{strategy}/lora").dtype == torch.float32
        assert (runs(f"{strategy}/lora") - runs("ddp/lora")).abs().mean() < 1e-4  # a step moves each by 1e-3


@pytest.mark.slow
def test_validating_before_a_sharded_fit_changes_nothing(runs):
    assert torch.equal(runs("validated"), runs("fsdp2/whole"))


@pytest.mark.slow
def test_a_sharded_checkpoint_that_lacks_an_unused_parameters_state_resumes(runs):
    assert torch.equal(runs("completed"), runs("lacking"))
    assert torch.equal(runs("lacking"), runs("fsdp2/whole"))
