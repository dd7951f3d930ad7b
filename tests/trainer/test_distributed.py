"""Real ranks. Each function that they run does many fits, since starting them is what takes time."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from mm_datamodule import MultimodalDataModule, PackingEfficiencyCallback
from mm_datamodule.errors import DataError
from tests.lightning_parts import Batches, Plain, Toy, quiet_trainer, weights
from tests.processes import on_ranks, outcomes_of_ranks, rank_count
from tests.rows import ids_in, numbered_rows, write_chats, write_numbered, write_rows

pytestmark = pytest.mark.slow


class ShardedToy(Toy):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def toy_fit(settings, strategy="ddp", checkpoint=None, **flags):
    ranks, module = rank_count(), Toy()
    if strategy == "fsdp2" and ranks > 1:
        module, strategy = ShardedToy(), ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=False)
    flags = {"max_epochs": 2, "devices": ranks, "strategy": strategy if ranks > 1 else "auto"} | flags
    data = MultimodalDataModule(**{"max_length": 32, "num_workers": 0} | settings)
    quiet_trainer(**flags).fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    return {"steps": module.steps, "weights": weights(module), "validated": module.validated}


def joined_steps(results):
    return {step: sorted(i for result in results for i in result["steps"][step]) for step in results[0]["steps"]}


def assert_same_run(ranks, alone, first_step=0):
    expected = {step: ids for step, ids in joined_steps([alone]).items() if step >= first_step}
    assert joined_steps(ranks) == expected
    moved = (alone["weights"] - weights(Toy())).norm()
    assert all((rank["weights"] - alone["weights"]).norm() < 1e-5 * moved for rank in ranks)


@pytest.fixture
def settings(tmp_path):
    train, val = write_numbered(tmp_path / "a.jsonl", range(29)), write_numbered(tmp_path / "v.jsonl", range(50, 57))
    return dict(mixture=train, val_mixture=val, global_batch_size=4)


def _fit_each(cases):
    return [toy_fit(*case) for case in cases]


def test_two_ranks_take_the_steps_of_one_and_end_with_its_weights(tmp_path, settings):
    one_row = write_numbered(tmp_path / "one.jsonl", [50])
    cases = [
        (settings, "ddp"),
        (settings | {"batching": "pad", "num_workers": 1}, "ddp"),
        (settings | {"batching": "bucket", "micro_batch_size": 2}, "fsdp2"),
        (settings | {"mixture": one_row, "val_mixture": one_row}, "ddp"),
        (settings | {"mixture": one_row, "val_mixture": one_row}, "fsdp2"),
    ]
    for case, *ranks in zip(cases, *on_ranks(_fit_each, cases), strict=True):
        alone = toy_fit(*case)
        assert_same_run(ranks, alone)
        assert sorted(ranks[0]["validated"][-1] + ranks[1]["validated"][-1]) == sorted(alone["validated"][-1])


def _on_two_nodes(settings, folder):
    return toy_fit(settings | {"cache_dir": folder / os.environ["NODE_RANK"]}, devices=1, num_nodes=2)


def test_two_nodes_each_with_its_own_cache(tmp_path, settings):
    assert_same_run(on_ranks(_on_two_nodes, settings, tmp_path, nodes=2), toy_fit(settings))


def _with_tensor_parallel_peers(settings):
    module, callbacks = ShardedToy(), [PackingEfficiencyCallback()]
    trainer = quiet_trainer(
        max_steps=2, devices=4, strategy=ModelParallelStrategy(2, 2), callbacks=callbacks, log_every_n_steps=1
    )
    trainer.fit(module, datamodule=MultimodalDataModule(**settings, max_length=32, num_workers=0))
    return {"steps": module.steps, "samples": float(trainer.callback_metrics["data/samples_per_step"])}


def test_tensor_parallel_peers_get_identical_batches_and_count_once(settings):
    first, its_peer, second, seconds_peer = on_ranks(_with_tensor_parallel_peers, settings, ranks=4)
    assert (first, second) == (its_peer, seconds_peer)
    alone = toy_fit(settings, max_steps=2)
    assert joined_steps([first, second]) == joined_steps([alone])
    assert first["samples"] == len(alone["steps"][1])


def _save_and_resume(settings, folder, strategy):
    saver = ModelCheckpoint(folder / strategy, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = toy_fit(settings, strategy, callbacks=[saver], enable_checkpointing=True)
    return whole, [toy_fit(settings, strategy, folder / strategy / f"step={step}.ckpt") for step in (1, 4, 6)]


@pytest.mark.parametrize(("strategy", "batching"), [("ddp", "pack"), ("fsdp2", "pack"), ("ddp", "stream")])
def test_resume_on_the_same_ranks_is_exact(tmp_path, settings, strategy, batching):
    for whole, resumed in on_ranks(_save_and_resume, settings | {"batching": batching}, tmp_path, strategy):
        for done, run in zip((1, 4, 6), resumed, strict=True):
            assert run["steps"] == {step: ids for step, ids in whole["steps"].items() if step >= done} != {}
            assert torch.equal(run["weights"], whole["weights"])


def _resume_and_save(settings, folder):
    saver = ModelCheckpoint(folder, "two-{step}", save_top_k=-1, every_n_train_steps=1)
    return toy_fit(settings, "ddp", folder / "step=1.ckpt", callbacks=[saver], enable_checkpointing=True)


def test_resume_from_one_rank_on_two_and_back(tmp_path, settings):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = toy_fit(settings, callbacks=[saver], enable_checkpointing=True)
    assert_same_run(on_ranks(_resume_and_save, settings, tmp_path), whole, first_step=1)
    assert_same_run([toy_fit(settings, checkpoint=tmp_path / "two-step=3.ckpt")], whole, first_step=3)


def test_resume_on_other_ranks_with_another_step_size_gives_the_setting_that_works(tmp_path, settings):
    settings["global_batch_size"] = None
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    toy_fit(settings, callbacks=[saver], enable_checkpointing=True, accumulate_grad_batches=4)
    for outcome in outcomes_of_ranks(toy_fit, settings, "ddp", tmp_path / "step=1.ckpt"):
        assert "was 4 and is 2. Set global_batch_size=4, or accumulate_grad_batches=2" in str(outcome)


def _metrics(settings):
    record, collectives = Batches(), mock.Mock(wraps=dist.all_gather)
    trainer = quiet_trainer(
        max_steps=3, devices=2, strategy="ddp", callbacks=[PackingEfficiencyCallback(), record], log_every_n_steps=3
    )
    with mock.patch.object(dist, "all_gather", collectives), mock.patch.object(dist, "barrier", mock.Mock()) as barrier:
        trainer.callbacks.append(ResetAtStart(collectives, barrier))
        trainer.fit(Toy(), datamodule=MultimodalDataModule(**settings, max_length=32, num_workers=0))
    figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return figures, [batch for batch, _ in record.seen], trainer.callbacks[-1].calls


class ResetAtStart(Callback):
    def __init__(self, *mocks):
        self.mocks = mocks

    def on_train_epoch_start(self, *_):
        for counter in self.mocks:
            counter.reset_mock()

    def on_train_batch_end(self, *_):
        self.calls = sum(counter.call_count for counter in self.mocks)


def test_the_callbacks_figures_are_global_from_one_collective(settings):
    (figures, mine, collectives), (others_figures, others, _) = on_ranks(_metrics, settings)
    tokens = sum(batch["input_ids"].numel() for batch in mine + others)
    assert figures == others_figures
    assert collectives == 1
    assert figures["data/tokens_per_step"] == pytest.approx(tokens / 3)
    assert figures["data/packing_efficiency"] == pytest.approx(tokens / (3 * 4 * 32))
    assert figures["data/samples_per_step"] == pytest.approx(len(ids_in(mine + others)) / 3)

    def cost(batch):
        lengths = batch["cu_seq_lens_q"].diff().double()
        return (lengths + lengths**2 / 12288).sum()

    costs = torch.tensor([[cost(batch) for batch in rank] for rank in (mine, others)]).view(2, 3, 2).sum(2)
    assert figures["data/rank_imbalance"] == pytest.approx(
        float(costs.amax(0).sum() / costs.mean(0).sum()) - 1, abs=1e-6
    )


def _vision_fit(model, folder, before_training=None, **settings):
    class Meddle(Callback):
        def on_train_start(self, trainer, _):
            if before_training and trainer.is_global_zero:
                before_training()
            trainer.strategy.barrier()

    node = os.environ["NODE_RANK"]
    rows = folder / node / "rows.jsonl"
    data = MultimodalDataModule(model, mixture=str(rows), max_length=200, batching="pad", num_workers=1, **settings)
    record = Batches()
    trainer = quiet_trainer(max_epochs=1, devices=1, num_nodes=2, strategy="ddp", callbacks=[record, Meddle()])
    trainer.fit(Plain("qwen2_vl"), datamodule=data)
    return [sample.index for _, info in record.seen for sample in info.samples], len(record.seen)


@pytest.fixture
def two_copies(tmp_path):
    write_chats(tmp_path / "0" / "rows.jsonl", 8, image_every=4)
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    return tmp_path


def _tolerant_fit(model, folder):
    return _vision_fit(model, folder, max_bad_fraction=0.5)


@pytest.mark.parametrize(
    ("missing", "message"), [("0-4-0.png", "the rows of 'rows.jsonl'"), ("rows.jsonl", "rows.jsonl")]
)
def test_a_file_missing_on_one_node_stops_all_at_setup_and_names_the_dataset(tiny_model, two_copies, missing, message):
    (two_copies / "1" / missing).unlink()
    outcomes = outcomes_of_ranks(_tolerant_fit, tiny_model("qwen2_vl"), two_copies, nodes=2)
    assert all(isinstance(outcome, RuntimeError) and message in str(outcome) for outcome in outcomes), outcomes


def _fit_losing_an_image(model, folder, on_bad_sample):
    def lose():
        for image in folder.glob("*/0-4-0.png"):
            image.unlink()

    return _vision_fit(model, folder, lose, max_bad_fraction=0.5, on_bad_sample=on_bad_sample)


def test_a_bad_sample_on_one_rank_changes_no_step_count(tiny_model, two_copies):
    (first, steps), (second, other_steps) = on_ranks(
        _fit_losing_an_image, tiny_model("qwen2_vl"), two_copies, "skip", nodes=2
    )
    assert sorted(first + second) == [0, 1, 2, 3, 5, 6, 7]
    assert steps == other_steps == 4


def test_a_fatal_data_error_on_one_rank_ends_the_whole_job_with_that_error(tiny_model, two_copies):
    outcomes = outcomes_of_ranks(_fit_losing_an_image, tiny_model("qwen2_vl"), two_copies, "raise", nodes=2)
    assert all(isinstance(outcome, RuntimeError) for outcome in outcomes)
    assert sum("rows.jsonl, row 5" in str(outcome) for outcome in outcomes) == 1


class Noting(Toy):
    def on_train_end(self):
        Path(f"steps-{self.global_rank}.json").write_text(json.dumps(self.steps))


def _spawning(settings, folder):
    os.chdir(folder)
    data = MultimodalDataModule(**settings, max_length=32, num_workers=0)
    data.setup("fit")
    trainer = quiet_trainer(max_epochs=2, devices=2, strategy="ddp_spawn", callbacks=[PackingEfficiencyCallback()])
    trainer.fit(module := Noting(), datamodule=data)
    return weights(module)


def test_ddp_spawn(tmp_path, settings):
    [final] = on_ranks(_spawning, settings, tmp_path, ranks=1)
    steps = [json.loads((tmp_path / f"steps-{rank}.json").read_text()) for rank in range(2)]
    ranks = [{"steps": {int(step): ids for step, ids in own.items()}, "weights": final} for own in steps]
    assert_same_run(ranks, toy_fit(settings))


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = numbered_rows(range(100, 141))
        return (rows[place] for place in torch.randperm(len(rows)))


def _plain_loops(rows):
    dist.init_process_group("gloo")
    registry = {"datasets": {"file": {"path": rows}, "own": Shuffling()}}
    cases = [
        dict(mixture="file"),
        dict(mixture="file+own", batching="stream", num_workers=2, global_batch_size=6),
        dict(mixture="file#4", batching="stream"),
    ]
    loaders = [
        MultimodalDataModule(registry=registry, max_length=32, **{"num_workers": 0} | case).train_dataloader()
        for case in cases
    ]
    return [[ids_in(batch) for batch in loader] for loader in loaders]


def test_plain_loops_share_out_all_rows_and_end_together(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", numbered_rows(range(29)))
    planned, streamed, one_row = zip(*on_ranks(_plain_loops, rows), strict=True)
    for (first, second), expected in ((planned, range(29)), (streamed, [*range(29), *range(100, 141)])):
        assert len(first) == len(second)
        assert Counter(row for batch in first + second for row in batch) == Counter(expected)
    assert len(streamed[0]) % 3 == 0
    assert sorted(len(batch) for rank in one_row for batch in rank) == [0, 1]


class ShardsItselfByRank(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(numbered_rows(range(dist.get_rank(), 40, 2)))


def _with_a_mind_of_its_own(rows):
    dist.init_process_group("gloo")
    registry, messages = {"datasets": {"file": {"path": rows}, "own": ShardsItselfByRank()}}, []
    for case in (
        dict(mixture="own", batching="stream"),
        dict(mixture="file", seed=dist.get_rank()),
        dict(mixture="file", batching="stream", num_workers=dist.get_rank()),
    ):
        with pytest.raises(DataError) as caught:
            MultimodalDataModule(registry=registry, max_length=32, **case).train_dataloader()
        messages.append(str(caught.value))
    return messages


def test_ranks_that_would_repeat_each_others_rows_are_stopped(tmp_path):
    for messages in on_ranks(_with_a_mind_of_its_own, write_numbered(tmp_path / "rows.jsonl", range(9))):
        for message, cause in zip(messages, ("the rows of 'own'", "seed", "num_workers"), strict=True):
            assert f"differ in {cause}" in message


def _default_workers(rows):
    dist.init_process_group("gloo")
    own, counts = range(4 * dist.get_rank(), 4 * dist.get_rank() + 4), []
    for cores in (own, range(4)):
        with mock.patch.object(os, "sched_getaffinity", return_value=set(cores)):
            data = MultimodalDataModule(mixture=rows, max_length=32, batching="stream")
            counts.append(data.train_dataloader().state_dict()["settings"]["num_workers"])
    return counts


def test_cores_are_divided_only_among_the_ranks_that_share_them(tmp_path):
    assert on_ranks(_default_workers, write_numbered(tmp_path / "rows.jsonl", range(9))) == [[4, 2], [4, 2]]
