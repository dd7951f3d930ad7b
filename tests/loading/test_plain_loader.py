"""The loaders outside Lightning's Trainer: their own state, Fabric, accelerate and transformers' Trainer."""

import json
import os
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.fabric import Fabric

from mm_datamodule import MultimodalDataModule, use_packed_attention
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.run.stream_progress import RankProgress
from mm_datamodule.sources import Source
from tests import tiny
from tests.lightning_parts import Bigram, Plain, Toy, quiet_trainer, weights
from tests.processes import on_ranks
from tests.releases import streams
from tests.rows import ids_in, write_chats, write_numbered


@pytest.fixture
def settings(tmp_path):
    rows = write_numbered(tmp_path / "a.jsonl", range(29))
    return dict(mixture=rows, val_mixture=rows, max_length=32, num_workers=0, global_batch_size=2)


def loader_of(settings, split="train"):
    return getattr(MultimodalDataModule(**settings), f"{split}_dataloader")()


@pytest.mark.parametrize("batching", ["pack", "stream"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_loader_goes_on_from_its_own_state(settings, batching, split):
    settings |= {"batching": batching, "global_batch_size": 1}
    loader = loader_of(settings, split)
    list(loader)
    between = loader.state_dict()
    seen = [(ids_in(batch), loader.state_dict()) for batch in loader]
    for done, state in ((0, between), (1, seen[0][1]), (5, seen[4][1])):
        (resumed := loader_of(settings, split)).load_state_dict(state)
        assert list(map(ids_in, resumed)) == [ids for ids, _ in seen[done:]]
    assert list(map(ids_in, resumed)) == list(map(ids_in, loader))


def test_a_loaders_state_is_refused_for_other_data(settings):
    with pytest.raises(DataError, match="seed was 0 and is 1"):
        loader_of(settings | {"seed": 1}).load_state_dict(loader_of(settings).state_dict())
    with pytest.raises(ConfigError, match="not saved by a val loader"):
        loader_of(settings, "val").load_state_dict(loader_of(settings).state_dict())


def test_lightning_can_still_be_given_a_loader_that_was_made_beforehand(settings):
    class Predicting(Toy):
        def predict_step(self, batch):
            return batch["input_ids"].tolist()

    loader = loader_of(settings | {"predict_mixture": settings["mixture"]}, "predict")
    assert quiet_trainer().predict(Predicting(), loader) == [batch["input_ids"].tolist() for batch in loader]


def test_data_parallel_gives_each_place_its_share_of_every_step(settings):
    whole = list(map(ids_in, loader_of(settings)))
    first, second = (list(map(ids_in, loader_of(settings | {"data_parallel": [rank, 2]}))) for rank in range(2))
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [
        sorted(a + b) for a, b in zip(whole[::2], whole[1::2], strict=True)
    ]
    trainer, module = quiet_trainer(max_epochs=1), Toy()
    trainer.fit(module, datamodule=MultimodalDataModule(**settings, data_parallel=(1, 2)))
    assert list(module.steps.values()) == second


@pytest.mark.parametrize("written", [(2, 2), (-1, 2), (0, 0), (0,), 2, "0,2", (0.0, 2)])
def test_a_wrong_data_parallel_is_refused(settings, written):
    with pytest.raises(ConfigError, match="data_parallel must be"):
        MultimodalDataModule(**settings, data_parallel=written)


def fabric_run(fabric, settings, steps, load=None, save=None):
    model = Bigram()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))
    loader = fabric.setup_dataloaders(loader_of(settings))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if load:
        fabric.load(load, state)
    batches = (batch for _ in range(9) for batch in loader)
    for number, batch in enumerate(islice(batches, steps * loader.accumulation), 1):
        fabric.backward(model(**batch) / loader.accumulation)
        if number % loader.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return weights(model)


class OurData(transformers.Trainer):
    def get_train_dataloader(self):
        return self.data.train_dataloader()


def transformers_run(family, settings, folder, checkpoint=None, *, load=False, **arguments):
    module = Plain(family)
    if load:
        module.model = type(module.model).from_pretrained(checkpoint)
    use_packed_attention(module.model)
    defaults = dict(num_train_epochs=2, gradient_accumulation_steps=2, save_steps=1, max_grad_norm=0)
    quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True, lr_scheduler_type="constant")
    arguments = transformers.TrainingArguments(folder, **defaults | quiet | arguments)
    trainer = OurData(module.model, arguments, optimizers=(module.configure_optimizers(), None))
    trainer.data = MultimodalDataModule(**settings)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return weights(module)


def lightning_run(family, settings):
    quiet_trainer(max_epochs=2).fit(module := Plain(family), datamodule=MultimodalDataModule(**settings))
    return weights(module)


@pytest.fixture
def chats(tmp_path, tiny_model):
    def settings(family, **changes):
        rows = write_chats(tmp_path / "chats.jsonl", 10)
        fixed = dict(mixture=rows, max_length=100, batching="pad", global_batch_size=4, num_workers=0)
        return fixed | {"model_name_or_path": tiny_model(family)} | changes

    return settings


def assert_close(family, got, expected):
    assert (got - expected).norm() < 1e-4 * (expected - weights(tiny.build(family)[0])).norm()


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_vl"]
)  # the Trainer counts the labels for one, and not for the other
def test_transformers_trainer_ends_as_lightning_does_and_resumes_without_replay(tmp_path, chats, family, monkeypatch):
    settings = chats(family, global_batch_size=2)
    whole = transformers_run(family, settings, tmp_path)
    assert_close(family, whole, lightning_run(family, settings))
    assert torch.equal(transformers_run(family, settings, tmp_path / "again", tmp_path / "checkpoint-5"), whole)
    read, reads = Source.read, []
    monkeypatch.setattr(Source, "read", lambda source, row: reads.append(row) or read(source, row))
    assert torch.equal(transformers_run(family, settings, tmp_path / "again", tmp_path / "checkpoint-7"), whole)
    assert len(reads) == 6
    with pytest.raises(DataError, match="seed was 0 and is 1"):
        transformers_run(family, settings | {"seed": 1}, tmp_path / "again", tmp_path / "checkpoint-7")


def test_transformers_trainer_resumes_a_stream_in_its_first_epoch_and_is_refused_later(tmp_path, chats):
    settings, steps = chats("llama", batching="stream", global_batch_size=2), dict(max_steps=6)
    whole = transformers_run("llama", settings, tmp_path, **steps)
    assert torch.equal(transformers_run("llama", settings, tmp_path / "b", tmp_path / "checkpoint-1", **steps), whole)
    with pytest.raises(ConfigError, match="past its first epoch"):
        transformers_run("llama", settings, tmp_path / "b", tmp_path / "checkpoint-5", **steps)


def test_transformers_trainer_resumes_a_stream_from_its_progress(tmp_path, chats, monkeypatch):
    monkeypatch.setattr("mm_datamodule.loading.streamed_steps._SHARE_PROGRESS_EVERY", 2)
    settings, steps = chats("llama", batching="stream", global_batch_size=2, max_length=50), dict(max_steps=4)
    whole = transformers_run("llama", settings, tmp_path, **steps)
    resumed_at, from_text = [], RankProgress.from_text
    monkeypatch.setattr(RankProgress, "from_text", lambda text: resumed_at.append(from_text(text)) or resumed_at[-1])
    assert torch.equal(transformers_run("llama", settings, tmp_path / "b", tmp_path / "checkpoint-3", **steps), whole)
    assert 0 < len(resumed_at[0].workers[0].waiting) <= 6


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_transformers_trainer_resumes_from_the_record_of_release_0_2_0(tmp_path, batching):
    old, path = streams.recorded("0.2.0", f"transformers_{batching}"), tmp_path / "checkpoint-20/trainer_state.json"
    streams.rows_under_transformers_trainer(tmp_path, batching)
    saved = json.loads(path.read_text())
    saved["stateful_callbacks"]["mm_datamodule"] = old["state"]
    path.write_text(json.dumps(saved))
    assert streams.rows_under_transformers_trainer(tmp_path, batching, path.parent) == old["rows"] != []


def test_transformers_trainer_is_stopped_if_it_has_not_loaded_the_weights(tmp_path, chats):
    settings, steps, checkpoint = chats("gemma3", global_batch_size=2), dict(max_steps=2), tmp_path / "checkpoint-1"
    whole = transformers_run("gemma3", settings, tmp_path, **steps)
    with pytest.raises(ConfigError, match=r"has not loaded.*from_pretrained\(.*checkpoint-1"):
        transformers_run("gemma3", settings, tmp_path / "b", checkpoint, **steps)
    assert_close("gemma3", transformers_run("gemma3", settings, tmp_path / "b", checkpoint, load=True, **steps), whole)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_vl", {"global_batch_size": None}, "Set global_batch_size=2"),
        ("llama", {"group_micro_batches": True}, "group_micro_batches"),
    ],
)
def test_transformers_trainer_is_refused_where_it_would_miss_the_token_mean(tmp_path, chats, family, changes, message):
    with pytest.raises(ConfigError, match=message):
        transformers_run(family, chats(family, **changes), tmp_path)


def _on_two_ranks(settings, chat_settings, folder):
    too_early = loader_of(settings)
    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    with pytest.raises(ConfigError, match="before the process group began"):
        list(too_early)
    results = {"fabric": fabric_run(fabric, settings, 12)}
    fabric_run(fabric, settings, 9, save=folder / "fabric.ckpt")
    assert torch.equal(fabric_run(fabric, settings, 3, load=folder / "fabric.ckpt"), results["fabric"])
    results["streamed"] = ids_in(list(fabric.setup_dataloaders(loader_of(settings | {"batching": "stream"}))))

    results["peers"] = ids_in(list(loader_of(settings | {"data_parallel": (0, 1)})))
    with pytest.raises(ConfigError, match="repeated and others lost"):
        loader_of(settings | {"data_parallel": (0, 2)})

    os.environ["LOCAL_WORLD_SIZE"] = "2"
    for family, own in chat_settings.items():
        results[family] = transformers_run(family, own, folder, ddp_find_unused_parameters=True, save_steps=99)
    with pytest.raises(ConfigError, match="average_tokens_across_devices"):
        transformers_run("llama", chat_settings["llama"], folder, average_tokens_across_devices=False)
    results["accelerate"] = ids_in(list(Accelerator(cpu=True).prepare(loader_of(settings))))
    dist.barrier()
    return results


@pytest.mark.slow
def test_on_two_ranks_other_loops_shard_once_and_end_with_the_weights_of_one(tmp_path, settings, chats):
    chat_settings = {family: chats(family) for family in ("llama", "qwen3_vl")}
    first, second = on_ranks(_on_two_ranks, settings, chat_settings, tmp_path)
    quiet_trainer(max_steps=12).fit(alone := ConstantRate(), datamodule=MultimodalDataModule(**settings))
    torch.testing.assert_close(first["fabric"], weights(alone))
    for name in ("streamed", "accelerate"):
        assert Counter(first[name] + second[name]) == Counter(range(29))
    assert first["peers"] == second["peers"] == ids_in(list(loader_of(settings)))
    for family, own in chat_settings.items():
        assert_close(family, first[family], lightning_run(family, own))


class ConstantRate(Toy):
    def configure_optimizers(self):
        return super().configure_optimizers()["optimizer"]
