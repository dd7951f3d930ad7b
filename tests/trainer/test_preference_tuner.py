import json
import math
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.encoding.pretrained import load_model
from mm_datamodule.errors import ConfigError
from mm_datamodule.trainer import reference
from tests.lightning_parts import FsdpOnCpu, Plain, quiet_trainer, weights
from tests.media_files import write_image
from tests.processes import on_ranks, rank_count
from tests.rows import pair, pair_rows, write_chats, write_rows


def write_pairs(path, count, chosen="a cat"):
    return write_rows(path, [pair("what " * n, f"{chosen} {n}", "no " * n) for n in range(1, count + 1)])


@pytest.fixture
def computed():
    """Gives the number of pairs that the reference has been run on since it was last asked."""

    def count():
        pairs = sum(len(call.args[2].samples) // 2 for call in forward.call_args_list)
        forward.reset_mock()
        return pairs

    with mock.patch.object(reference, "log_probs_of", wraps=reference.log_probs_of) as forward:
        yield count


@pytest.fixture
def data_of(tmp_path, tiny_model):
    usual = dict(objective="preference", max_length=80, num_workers=0, cache_dir=tmp_path / "cache")
    usual["mixture"] = write_pairs(tmp_path / "pairs.jsonl", 6)
    return lambda **settings: MultimodalDataModule(tiny_model("llama"), **usual | settings)


def fit(module, data, steps=1, checkpoint=None, folder=None, **flags):
    savers = [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)] if folder else []
    flags |= dict(max_steps=steps, log_every_n_steps=1, callbacks=savers, enable_checkpointing=bool(folder))
    trainer = quiet_trainer(val_check_interval=2, check_val_every_n_epoch=None, **flags)
    trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@mock.patch("mm_datamodule.trainer.extra_pass._SHARE_EVERY", 1)
@mock.patch.object(reference, "_SAVE_EVERY_SECONDS", 0)  # so that each pass saves as it goes
def test_the_cache_serves_the_same_weights_and_pairs_and_nothing_else(data_of, computed, tiny_model, tmp_path):
    def computed_for(module, **settings):  # a model's first loss against itself is log 2
        logged = fit(module, data_of(**{"global_batch_size": 8} | settings))
        assert logged["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
        return computed()

    folder = tiny_model("llama")
    assert computed_for(PreferenceTuner(folder)) == 6
    assert computed_for(PreferenceTuner(folder, beta=0.5), seed=3, micro_batch_size=2) == 0
    rows = [json.loads(line) for line in (tmp_path / "pairs.jsonl").read_text().splitlines()]
    assert computed_for(PreferenceTuner(folder), mixture=write_rows(tmp_path / "moved.jsonl", rows[::-1])) == 0
    write_rows(tmp_path / "pairs.jsonl", [pair("what " * 30, "a tree", "no"), *rows])
    assert 1 <= computed_for(PreferenceTuner(folder)) <= 2  # the new pair, and any that shares its pack
    changed = PreferenceTuner(folder)
    changed.model.lm_head.weight.data[5:9] *= 3
    assert computed_for(changed) == 7
    write_pairs(tmp_path / "pairs.jsonl", 6, chosen="a dog")
    assert computed_for(PreferenceTuner(folder)) == 6
    lora = {"r": 2, "lora_dropout": 0.5}
    computed_for(PreferenceTuner(folder, lora=lora))
    assert computed_for(PreferenceTuner(folder, lora=lora)) == 0
    assert len(list((tmp_path / "cache" / "reference").glob("*.arrays"))) <= 3  # one for each set of weights


def test_all_dropout_is_off_and_the_defaults_suit_the_loss(data_of, tiny_model):
    module = PreferenceTuner(tiny_model("llama"), model_kwargs={"attention_dropout": 0.5})
    assert fit(module, data_of())["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert module.hparams.learning_rate == 1e-6
    assert (module.hparams.beta, PreferenceTuner(tiny_model("llama"), loss="simpo").hparams.beta) == (0.1, 2)


def test_rows_that_only_later_epochs_draw_have_a_reference(data_of, tiny_model, tmp_path, caplog):
    other = write_pairs(tmp_path / "other.jsonl", 5, chosen="a dog")
    data = data_of(mixture={str(tmp_path / "pairs.jsonl"): 1, other: 3}, samples_per_epoch=4, micro_batch_size=4)
    logged = fit(PreferenceTuner(tiny_model("llama"), learning_rate=0), data, steps=6)
    assert logged["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert "is computed now" not in caplog.text


def test_a_resume_keeps_the_first_reference_whatever_is_gone(data_of, computed, tiny_model, tmp_path):
    folder = str(shutil.copytree(tiny_model("llama"), tmp_path / "model"))
    new, resume = write_pairs(tmp_path / "new.jsonl", 3, chosen="a dog"), (4, tmp_path / "step=2.ckpt")
    whole, resumed, with_new_data, overwritten = (PreferenceTuner(folder, learning_rate=1e-2) for _ in range(4))
    expected = fit(whole, data_of(val_mixture=new), 4, folder=tmp_path)
    assert expected["val_reward_margin"] != 0
    shutil.rmtree(tmp_path / "cache")
    assert computed() == 6 + 3
    assert fit(resumed, data_of(val_mixture=new), *resume) == expected
    assert computed() == 0
    assert torch.equal(weights(resumed), weights(whole))

    newer = write_pairs(tmp_path / "newer.jsonl", 3, chosen="a tree")
    expected = fit(PreferenceTuner(folder, learning_rate=1e-2), data_of(val_mixture=newer), 4)
    shutil.rmtree(tmp_path / "cache")
    logged = fit(with_new_data, data_of(val_mixture=newer), *resume)
    assert logged["val_reward_margin"] == pytest.approx(expected["val_reward_margin"], rel=1e-4)
    assert torch.equal(weights(with_new_data), weights(whole))
    shutil.rmtree(tmp_path / "cache")
    [tested] = quiet_trainer().test(whole, data_of(test_mixture=newer), verbose=False)
    assert tested["test_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)

    shutil.rmtree(tmp_path / "cache")
    whole.model.save_pretrained(folder)
    with pytest.raises(ConfigError, match="does not have those weights"):
        fit(overwritten, data_of(val_mixture=newer), *resume)


def test_a_pairs_weight_multiplies_its_loss(data_of, tiny_model, tmp_path):
    class Noting(PreferenceTuner):
        def on_before_optimizer_step(self, optimizer):
            self.gradient = self.model.lm_head.weight.grad.clone()

    first, second = pair("what", "a cat", "no"), pair("and this", "a red dog", "a tree")
    modules = []
    for rows in ([first | {"loss_weight": 3}, second | {"loss_weight": 1}], [first] * 3 + [second]):
        modules.append(Noting(tiny_model("llama")))
        fit(modules[-1], data_of(mixture=write_rows(tmp_path / f"{len(rows)}.jsonl", rows), micro_batch_size=4))
    torch.testing.assert_close(modules[0].gradient * 2, modules[1].gradient * 4)


def _first_loss(folder, root, fault):
    """The model is still its own reference, so the loss is log 2 unless a value is stale."""
    image = root / "0.png"
    picture = image.read_bytes()
    hooks = {  # before and after the module's own on_train_start
        "none": {},
        "fails once": dict(
            on_train_start=lambda *_: image.write_bytes(picture[:100]),
            on_train_epoch_start=lambda *_: image.write_bytes(picture),
        ),
        "replaced": dict(on_train_epoch_start=lambda *_: write_image(image, 60, 50, seed=9)),
    }[fault]
    settings = dict(objective="preference", max_length=128, num_workers=0, max_bad_fraction=1.0, global_batch_size=8)
    data = MultimodalDataModule(folder, mixture=str(root / "pairs.jsonl"), **settings)
    trainer = quiet_trainer(max_steps=1, log_every_n_steps=1, callbacks=[LambdaCallback(**hooks)])
    trainer.fit(PreferenceTuner(folder), data)
    return float(trainer.callback_metrics["train_loss"])


def test_no_value_outlives_its_image_and_a_failed_load_is_not_remembered(tmp_path, tiny_model, caplog):
    folder = tiny_model("qwen2_vl")
    write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 3))
    assert _first_loss(folder, tmp_path, "fails once") == pytest.approx(math.log(2), abs=1e-5)
    assert "pairs.jsonl, row 1 has changed since the reference was computed, or could not be loaded" in caplog.text
    assert _first_loss(folder, tmp_path, "replaced") == pytest.approx(math.log(2), abs=1e-5)
    caplog.clear()
    write_image(tmp_path / "1.png", 60, 50, seed=8)
    assert _first_loss(folder, tmp_path, "none") == pytest.approx(math.log(2), abs=1e-5)
    assert "is computed now" not in caplog.text


@pytest.mark.parametrize(("interruption", "sanity"), [(SIGTERMException, 0), (SIGTERMException, 1), (MemoryError, 0)])
def test_an_interrupted_pass_ends_at_once_and_keeps_its_work(data_of, tiny_model, tmp_path, interruption, sanity):
    def forward(module, batch, info, usual=reference.log_probs_of):
        if len(done) == 1 and interruption is MemoryError and not resumed:
            raise MemoryError
        if not resumed and interruption is SIGTERMException:
            os.kill(os.getpid(), signal.SIGTERM)
        done.append([sample.row for sample in info.samples[::2]])
        return usual(module, batch, info)

    folder, done, resumed, checkpoint = tiny_model("llama"), [], False, None
    with mock.patch.object(reference, "log_probs_of", forward):
        with pytest.raises(interruption) as raised:
            data = data_of(val_fraction=0.34)
            fit(PreferenceTuner(folder), data, 2, folder=tmp_path / "saved", num_sanity_val_steps=sanity)
        assert len(done) == 1
        if interruption is SIGTERMException:  # the job may come back on a node that has another cache
            assert raised.value.code == 143
            shutil.rmtree(tmp_path / "cache")
            [checkpoint] = (tmp_path / "saved").iterdir()
        resumed = True
        fit(module := PreferenceTuner(folder, learning_rate=1e-2), data_of(val_fraction=0.34), 2, checkpoint)
    assert sorted(row for rows in done for row in rows) == [1, 2, 3, 4, 5, 6]
    fit(whole := PreferenceTuner(folder, learning_rate=1e-2), data_of(val_fraction=0.34), 2)
    assert torch.equal(weights(module), weights(whole))


def _stop_in_the_pass(folder, rows, out):
    """Return this rank's forward passes before and after a SIGTERM that only the second rank gets."""

    def forward(module, *arguments, usual=reference.log_probs_of):
        if module.global_rank and not counts[0]:
            os.kill(os.getpid(), signal.SIGTERM)
        counts[-1] += 1
        return usual(module, *arguments)

    counts, flags = [0], dict(devices=2, strategy="ddp")
    settings = dict(mixture=rows, objective="preference", max_length=80, num_workers=0)
    with mock.patch.object(reference, "log_probs_of", forward):
        with pytest.raises(SIGTERMException):
            fit(PreferenceTuner(folder), MultimodalDataModule(folder, **settings), folder=out, **flags)
        counts.append(0)
        logged = fit(PreferenceTuner(folder), MultimodalDataModule(folder, **settings), 1, out / "last-0.ckpt", **flags)
    return counts, logged["train_loss"]


@pytest.mark.slow
def test_two_ranks_leave_the_pass_together_and_go_on_with_it(tiny_model, tmp_path):
    rows = write_pairs(tmp_path / "pairs.jsonl", 8)
    first, second = on_ranks(_stop_in_the_pass, tiny_model("llama"), rows, tmp_path / "saved", timeout=60)
    assert first == second
    assert first[0][0] == 1 <= first[0][1]
    assert first[1] == pytest.approx(math.log(2), abs=1e-5)


def test_the_values_of_a_released_checkpoint_serve_when_its_first_weights_are_gone(tmp_path, monkeypatch):
    release = shutil.copytree(Path(__file__).parents[1] / "releases" / "0.2.0", tmp_path / "release")
    monkeypatch.chdir(release / "preference")
    module, losses = PreferenceTuner("../model", learning_rate=0.005, warmup_fraction=0.2), {}
    other = load_model("../model")
    other.get_output_embeddings().weight.data[5] += 1
    monkeypatch.setattr(module, "_load_model", lambda: other)
    settings = dict(max_length=160, val_fraction=0.1, objective="preference", overlong="truncate", num_workers=0)
    data = MultimodalDataModule("../model", mixture="../pairs/rows.jsonl", **settings)

    def note(trainer, *_):
        losses[str(trainer.global_step - 1)] = float(trainer.callback_metrics["train_loss"])

    trainer = quiet_trainer(max_epochs=2, log_every_n_steps=1, callbacks=[LambdaCallback(on_train_batch_end=note)])
    trainer.fit(module, data, ckpt_path="step3.ckpt", weights_only=True)
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text()), abs=2e-3)


def test_mistakes_are_named(data_of, tiny_model, tmp_path):
    folder, chats = tiny_model("llama"), write_chats(tmp_path / "chats.jsonl", 4)
    for name, value in {"loss": "kto", "beta": 0, "sft_weight": -1}.items():
        with pytest.raises(ConfigError, match=f"{name} must be"):
            PreferenceTuner(folder, **{name: value})
    with pytest.raises(ConfigError, match='objective="preference"'):
        fit(PreferenceTuner(folder), data_of(mixture=chats, objective="sft"))
    for module in (FineTuner(folder), Plain("llama")):
        with pytest.raises(ConfigError, match="Use PreferenceTuner"):
            fit(module, data_of(batching="pad"))
    registry = {"datasets": {"turned": {"path": str(tmp_path / "pairs.jsonl"), "augment": lambda image, rng: image}}}
    with pytest.raises(ConfigError, match="has an augment"):
        fit(PreferenceTuner(folder), data_of(mixture="turned", registry=registry))
    fit(PreferenceTuner(folder, loss="simpo"), data_of(), steps=2, folder=tmp_path)
    with pytest.raises(ConfigError, match="had no reference"):
        fit(PreferenceTuner(folder), data_of(), steps=3, checkpoint=tmp_path / "step=2.ckpt")


class Forgetful(PreferenceTuner):
    """Its last rank lacks a value in the middle of a step, as if that row's image had been replaced."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2 and batch_idx % 2 and self.global_rank == rank_count() - 1:
            table, info = self._reference._table, self.trainer.datamodule.batch_info(batch_idx)
            kept = ~np.isin(table.keys, self._reference._keys(info.samples))
            assert not kept.all()
            self._reference._table = type(table)(table.keys[kept], table.values[kept])
        super().on_train_batch_start(batch, batch_idx)


def _tune(folder, rows, val, out, name, checkpoint=None):
    strategy = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(name, lambda: name)()
    module = (PreferenceTuner if name == "auto" else Forgetful)(
        folder, learning_rate=1e-3, learning_rates={"vision": 1e-4}, sft_weight=0.5, export_dir=out
    )
    settings = dict(max_length=128, global_batch_size=4, num_workers=0, cache_dir=out / "cache")
    data = MultimodalDataModule(folder, mixture=rows, val_mixture=val, objective="preference", **settings)
    flags = dict(devices=rank_count(), strategy=strategy, num_sanity_val_steps=1)
    return fit(module, data, 4, checkpoint, out / "saved", **flags)


def _tune_and_resume(folder, rows, val, other_val, out, name):
    """The resumed run has no cache, and validation data for which it must go back to the first weights."""
    whole = _tune(folder, rows, val, out / "whole", name)
    return whole, _tune(folder, rows, other_val, out / "resumed", name, out / "whole" / "saved" / "step=2.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_two_ranks_share_the_reference_pass_and_train_and_resume_as_one(strategy, tmp_path, tiny_model):
    folder, pairs = tiny_model("qwen2_vl"), pair_rows(tmp_path, 12)
    rows = write_rows(tmp_path / "pairs.jsonl", pairs)
    val = write_rows(tmp_path / "val.jsonl", [pair("what", "a cat", "no")])
    other_val = write_rows(tmp_path / "other.jsonl", [pair("and this", "a red dog", "a tree", ["1.png"])])
    expected = [_tune(folder, rows, one, tmp_path / out, "auto") for one, out in ((val, "alone"), (other_val, "other"))]
    for logs in on_ranks(_tune_and_resume, folder, rows, val, other_val, tmp_path, strategy):
        for name in ("train_loss", "val_loss", "val_reward_margin"):
            assert [logged[name] for logged in logs] == pytest.approx([one[name] for one in expected], rel=2e-3), name
    alone, whole, resumed = (weights(load_model(str(tmp_path / run))) for run in ("alone", "whole", "resumed"))
    assert (whole - alone).norm() < 1e-2 * (alone - weights(load_model(folder))).norm()  # Adam magnifies rounding
    assert torch.equal(resumed, whole)
