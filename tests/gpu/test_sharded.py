"""FSDP2 and DDP over NCCL, on all the GPUs there are. Without one, two ranks rehearse over gloo."""

import os
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from mm_datamodule import FineTuner, MultimodalDataModule, batch_loss, use_packed_attention
from mm_datamodule.model.sharding import layers_of
from tests import tiny
from tests.encoding.oracle import encoder_of
from tests.lightning_parts import quiet_trainer, weights
from tests.model.test_context_parallel import batch_and_info
from tests.model.trees import alone, batch_of, moved, relative_error, samples_of
from tests.processes import free_port, on_ranks
from tests.rows import chat_rows, write_rows

FAMILY = "qwen2_5_vl"


def _fit_and_resume(folder, rows, saved, kind, ranks):
    """Returns how far a resumed run ends from the whole one, as a share of what training moved the weights."""

    def fit(checkpoint=None, callbacks=()):
        module = FineTuner(folder, learning_rate=1e-3)
        data = MultimodalDataModule(folder, mixture=rows, max_length=256, val_fraction=0.2, num_workers=0)
        trainer = quiet_trainer(
            accelerator=kind,
            devices=ranks,
            strategy=ModelParallelStrategy(ranks, 1),
            precision="bf16-mixed" if kind == "cuda" else "32-true",
            max_steps=4,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            limit_val_batches=1,
        )
        if callbacks:
            trainer.validate(module, data, verbose=False)  # leaves inference tensors, which NCCL may not reduce into
        trainer.fit(module, data, ckpt_path=checkpoint)
        return weights(module).cpu()

    whole = fit(callbacks=[ModelCheckpoint(saved, "{step}", every_n_train_steps=2, save_top_k=-1)])
    resumed = fit(f"{saved}/step=2.ckpt")
    return float((resumed - whole).norm() / (whole - weights(tiny.build(FAMILY)[0])).norm())


def _tree_gradients(wrapper, kind, ranks, split):
    """Every rank has the same tree, which starts on the host, so the mean gradient is that of its samples alone."""
    model = tiny.build(FAMILY)[0].to(kind).train()
    use_packed_attention(model)
    if wrapper == "fsdp2":
        mesh = init_device_mesh(kind, (ranks,))
        for module in (*layers_of(model), model):
            wrapped = fully_shard(module, mesh=mesh)
    else:
        wrapped = DistributedDataParallel(model, device_ids=[torch.cuda.current_device()] if kind == "cuda" else None)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if split:  # context parallelism over all ranks
            batch, info = batch_and_info(samples_of(FAMILY), ranks, encoder_of(FAMILY).rules)
            batch_loss(wrapped, moved(batch, kind), info).backward()
        else:
            wrapped(**batch_of(FAMILY)[0]).loss.backward()
    whole = [p.grad.full_tensor() if wrapper == "fsdp2" else p.grad for p in model.parameters()]
    return relative_error(torch.cat([part.flatten() for part in whole]), alone(FAMILY)[2])


def _all_checks(folder, rows, saved, kind, ranks):
    found = {"resume": _fit_and_resume(folder, rows, saved, kind, ranks), "backend": distributed.get_backend()}
    cases = [(wrapper, split) for wrapper in ("fsdp2", "ddp") for split in (False, True)]
    return found | {"trees": {case: _tree_gradients(case[0], kind, ranks, case[1]) for case in cases}}


@pytest.mark.slow
@pytest.mark.rehearsed
def test_fsdp2_resumes_exactly_and_trees_pass_through_the_wrappers_whole_and_split(device, tiny_model, tmp_path):
    ranks = torch.cuda.device_count() or 2
    rows = write_rows(tmp_path / "rows.jsonl", chat_rows(tmp_path, 40 * ranks, image_every=3))
    arguments = tiny_model(FAMILY), rows, str(tmp_path / "saved"), device.type, ranks
    if ranks > 1:
        results = on_ranks(_all_checks, *arguments, ranks=ranks)
    else:  # in this process, since starting another takes longer than the test
        with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())):
            try:
                results = [_all_checks(*arguments)]
            finally:
                if distributed.is_initialized():
                    distributed.destroy_process_group()
    for found in results:
        assert ("nccl" if device.type == "cuda" else "gloo") in found["backend"], found
        # The kernel's backward pass sums in no fixed order. A step on other rows would be off by far more.
        assert found["resume"] < (0.05 if device.type == "cuda" else 1e-5), found
        assert all(error < 1e-3 for error in found["trees"].values()), found
