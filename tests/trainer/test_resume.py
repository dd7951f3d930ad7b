import copy
import json
import os
import pickle
import shutil
import signal
from itertools import chain
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import DataError
from tests.lightning_parts import Batches, Plain, Toy, quiet_trainer, weights
from tests.processes import outcomes_of_ranks
from tests.rows import ids_in, write_chats, write_numbered

HOOKS = [
    *(f"on_train_{moment}" for moment in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")),
    *(f"on_validation_{moment}" for moment in ("start", "batch_start", "end")),
]


class SaveEverywhere(Callback):
    def __init__(self, folder):
        self.folder, self.paths = folder, []
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, hook))

    def save(self, trainer, hook):
        self.paths.append(self.folder / f"{len(self.paths)}-{hook}.ckpt")
        trainer.save_checkpoint(self.paths[-1], weights_only=False)


class Memory(CSVLogger):
    """Keeps the step that each value was logged at."""

    def __init__(self):
        super().__init__(".")
        self.steps = []

    experiment = None

    def log_metrics(self, metrics, step=None):
        self.steps.append((step, metrics["epoch_of_step"]))

    def log_hyperparams(self, *_):
        pass

    save = finalize = log_hyperparams


@pytest.fixture
def settings(tmp_path):
    train, val = write_numbered(tmp_path / "a.jsonl", range(10)), write_numbered(tmp_path / "v.jsonl", range(50, 53))
    return dict(mixture=train, val_mixture=val, max_length=32, global_batch_size=2, num_workers=0)


def fit(settings, checkpoint=None, data_class=MultimodalDataModule, **flags):
    module = Toy()
    trainer = quiet_trainer(**{"max_epochs": 2, "logger": Memory(), "log_every_n_steps": 1} | flags)
    trainer.fit(module, datamodule=data_class(**settings), ckpt_path=checkpoint, weights_only=True)
    return module


def assert_continues(resumed, whole, checkpoint):
    done = torch.load(checkpoint, weights_only=True)["global_step"]
    assert resumed.steps == {step: ids for step, ids in whole.steps.items() if step >= done}, checkpoint.name
    assert torch.equal(weights(resumed), weights(whole)), checkpoint.name
    assert resumed.logger.steps == whole.logger.steps[done:], checkpoint.name
    assert all(sorted(seen) == [50, 51, 52] for seen in resumed.validated), checkpoint.name


@pytest.mark.parametrize(
    ("batching", "flags"),
    [
        ("pack", {}),
        ("pack", {"max_epochs": -1, "max_steps": 5, "val_check_interval": 3}),
        ("pad", {"limit_train_batches": 4, "limit_val_batches": 0, "reload_dataloaders_every_n_epochs": 1}),
        ("pack", {"val_check_interval": 4, "check_val_every_n_epoch": None, "num_sanity_val_steps": 9}),
        ("stream", {}),
        ("stream", {"max_steps": 5, "val_check_interval": 2}),
    ],
)
def test_resume_from_every_save_point_equals_an_uninterrupted_run(tmp_path, settings, batching, flags):
    settings["batching"] = batching
    saver = SaveEverywhere(tmp_path)
    whole = fit(settings, callbacks=[saver], **flags)
    assert len(whole.steps) >= 4
    for checkpoint in saver.paths:
        assert_continues(fit(settings, checkpoint, **flags), whole, checkpoint)


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_run_resumed_after_every_step_ends_as_an_uninterrupted_one(tmp_path, settings, batching):
    settings |= {"batching": batching, "num_workers": 2, "val_mixture": None}
    whole, steps, checkpoint = fit(settings), {}, None
    for stop in range(1, len(whole.steps) + 1):
        if batching == "pack":
            settings["num_workers"] = stop % 3
        part = fit(settings, checkpoint, max_steps=stop)
        steps |= part.steps
        part.trainer.save_checkpoint(checkpoint := tmp_path / f"{stop}.ckpt", weights_only=False)
        assert list(part.steps) == [stop - 1]
    assert steps == whole.steps
    assert torch.equal(weights(part), weights(whole))


class Signal(Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.current_epoch == 1 and batch_idx == 2:  # inside a step
            os.kill(os.getpid(), self.number)


def _fit_until_signal(settings, folder, number):
    saver = OnExceptionCheckpoint(folder, "last")
    if number == signal.SIGKILL:
        saver = ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
    fit(settings, callbacks=[saver, Signal(number)], enable_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_resume_after_a_signal(tmp_path, settings, number):
    [outcome] = outcomes_of_ranks(_fit_until_signal, settings | {"num_workers": 1}, tmp_path, number, ranks=1)
    assert outcome == -9 if number == signal.SIGKILL else "SIGTERM" in str(outcome)
    resumed, whole = fit(settings, tmp_path / "last.ckpt"), fit(settings)
    assert len(resumed.steps) == len(whole.steps) // 2 - (1 if number == signal.SIGKILL else 2)
    assert_continues(resumed, whole, tmp_path / "last.ckpt")


def saved_after(steps, settings, folder):
    fit(settings, max_steps=steps).trainer.save_checkpoint(folder / "saved.ckpt", weights_only=False)
    return folder / "saved.ckpt"


def test_no_completed_step_is_read_again(tmp_path, settings, monkeypatch):
    from mm_datamodule.sources import Source

    settings["val_mixture"] = None
    checkpoint, read, reads = saved_after(2, settings, tmp_path), Source.read, []
    monkeypatch.setattr(Source, "read", lambda source, row: reads.append(row) or read(source, row))
    resumed = fit(settings, checkpoint, max_epochs=1)
    assert reads == [row_id for step in resumed.steps.values() for row_id in step] != []


def test_a_moved_folder_a_new_cache_and_a_subclass_do_not_break_a_resume(tmp_path, settings):
    class Renamed(MultimodalDataModule):
        pass

    whole, checkpoint = fit(settings), saved_after(2, settings, tmp_path)
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(settings["mixture"], tmp_path / "elsewhere")
    resumed = fit(settings | {"mixture": moved, "cache_dir": tmp_path / "new"}, checkpoint, Renamed)
    assert_continues(resumed, whole, checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, "seed was 0 and is 3"),
        ({"max_length": 48}, "max_length was 32 and is 48"),
        ({"batching": "pad"}, "batching was 'pack' and is 'pad'"),
        ({"global_batch_size": 3}, "per step was 2 and is 3. Set global_batch_size=2"),
        ({"mixture": "{}*2"}, "weights, its repeats"),
        ({"mixture": "{}#50"}, "The mixture differs"),
    ],
)
def test_changed_settings_are_refused_with_what_changed_and_the_way_out(tmp_path, settings, change, message):
    checkpoint = saved_after(2, settings, tmp_path)
    if "mixture" in change:
        change = {"mixture": change["mixture"].format(settings["mixture"])}
    with pytest.raises(DataError, match=f'(?s){message}.*on_changed_data="restart"'):
        fit(settings | change, checkpoint)


def test_changed_data_can_start_afresh_with_the_weights_kept_and_then_resumes_exactly(tmp_path, settings):
    checkpoint = saved_after(2, settings, tmp_path)
    write_numbered(Path(settings["mixture"]), range(20, 35))
    with pytest.raises(DataError, match=r"Dataset 'a\.jsonl'"):
        fit(settings, checkpoint)
    settings["on_changed_data"] = "restart"
    saver = SaveEverywhere(tmp_path)
    with pytest.warns(UserWarning, match="starts afresh"):
        restarted = fit(settings, checkpoint, callbacks=[saver])
    assert list(restarted.steps.values()) == list(fit(settings).steps.values())
    assert min(restarted.steps) == 2
    torch.testing.assert_close(torch.load(saver.paths[0])["state_dict"], torch.load(checkpoint)["state_dict"])
    assert fit(settings, saver.paths[6]).steps == {step: ids for step, ids in restarted.steps.items() if step > 2}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"mm_datamodule": 99}, "Upgrade mm_datamodule"),
        (None, "not saved with a MultimodalDataModule's position"),
    ],
)
def test_a_state_from_elsewhere_is_refused(tmp_path, settings, edit, message):
    checkpoint = torch.load(path := saved_after(2, settings, tmp_path))
    state = checkpoint.pop("MultimodalDataModule")
    torch.save(checkpoint | ({"MultimodalDataModule": state | edit} if edit else {}), path)
    with pytest.raises(DataError, match=message):
        fit(settings, path)


def test_a_stream_refuses_another_number_of_workers(tmp_path, settings):
    settings["batching"] = "stream"
    with pytest.raises(DataError, match="num_workers was 0 and is 1"):
        fit(settings | {"num_workers": 1}, saved_after(2, settings, tmp_path))


def test_a_stream_keeps_its_default_number_of_workers_on_a_node_with_other_cores(settings, monkeypatch):
    settings |= {"batching": "stream", "num_workers": None}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    batches = iter(loader := MultimodalDataModule(**settings).train_dataloader())
    next(batches), next(batches)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    (resumed := MultimodalDataModule(**settings).train_dataloader()).load_state_dict(loader.state_dict())
    assert list(map(ids_in, resumed)) == list(map(ids_in, batches)) != []


def test_a_stream_refuses_another_tokenizer_or_template_but_not_an_upgrade(tmp_path, tiny_model, monkeypatch):
    def stream(**changes):
        rows, model = write_chats(tmp_path / "rows.jsonl", 6), tiny_model("llama")
        return MultimodalDataModule(model, mixture=rows, batching="stream", max_length=60, num_workers=0, **changes)

    next(iter((data := stream()).train_dataloader()))
    state, larger = data.state_dict(), copy.deepcopy(data.processor)
    larger.add_tokens(["big cat"])
    for changes, message in [
        ({"processor": larger}, "the tokenizer's fingerprint was"),
        ({"chat_template": "Well: " + data.processor.chat_template}, "the chat template's fingerprint was"),
        ({"train_on": "all"}, "train_on was 'assistant'"),
        ({"image": {"max_pixels": 999}}, "the media budgets' fingerprint was"),
    ]:
        with pytest.raises(DataError, match=message):
            stream(**changes).load_state_dict(state)
    monkeypatch.setattr("transformers.__version__", "9.0.0")
    monkeypatch.setattr("mm_datamodule.encoding.encoder.ENCODER_VERSION", 99)
    (upgraded := stream()).load_state_dict(state)
    assert upgraded.state_dict() == state


def test_a_plan_that_cannot_be_made_again_gives_way_to_one_with_the_same_rows(tmp_path, settings):
    checkpoint = torch.load(path := saved_after(2, settings, tmp_path))
    expected = fit(settings, path, max_epochs=1).steps
    checkpoint["MultimodalDataModule"]["plan"] = "as with another numpy"
    torch.save(checkpoint, path)
    with pytest.warns(UserWarning, match="planned in another order"):
        steps = fit(settings, path, max_epochs=1).steps
    assert sorted(chain(*steps.values())) == sorted(chain(*expected.values()))


def test_a_run_takes_in_a_row_whose_missing_image_comes_back(tmp_path, tiny_model):
    rows = write_chats(tmp_path / "rows.jsonl", 12, image_every=4)
    image = tmp_path / "0-4-0.png"
    hidden = image.rename(tmp_path / "hidden")

    def steps(cache, checkpoint=None, **flags):
        settings = dict(max_length=200, batching="pad", max_bad_fraction=0.5, num_workers=0, cache_dir=tmp_path / cache)
        trainer = quiet_trainer(max_epochs=1, callbacks=[record := Batches()], **flags)
        data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=rows, **settings)
        trainer.fit(Plain("qwen2_vl"), datamodule=data, ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt", weights_only=False)
        return [sample.index for _, info in record.seen for sample in info.samples]

    whole, first = steps("cache"), steps("cache", max_steps=3)
    hidden.rename(image)
    with pytest.warns(UserWarning, match="media have become readable"):
        second = steps("cache", tmp_path / "3.ckpt", max_steps=6)
    assert sorted(first + second + steps("rebuilt", tmp_path / "6.ckpt")) == sorted([*whole, 4]) == list(range(12))


def test_the_state_is_plain_values_and_small_for_each_dataset(tmp_path):
    paths = [write_numbered(tmp_path / f"dataset-with-a-long-name-{n}.jsonl", [n]) for n in range(100)]
    data = MultimodalDataModule(mixture=paths, max_length=32, num_workers=0)
    next(iter(data.train_dataloader()))
    state = data.state_dict()
    assert json.loads(json.dumps(state)) == state
    assert len(pickle.dumps(state)) < 400 * len(paths)


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_a_plain_loop_resumes_from_the_datamodules_state(settings, batching):
    data = MultimodalDataModule(**settings, batching=batching)
    seen = [(ids_in(batch), data.state_dict()) for _ in range(2) for batch in data.train_dataloader()]
    for done in range(2, len(seen), 2):
        resumed = MultimodalDataModule(**settings, batching=batching)
        resumed.load_state_dict(state := seen[done - 1][1])
        rest = [ids_in(batch) for _ in range(state["epoch"], 2) for batch in resumed.train_dataloader()]
        assert rest == [ids for ids, _ in seen[done:]]
