"""What the bundled modules do with a gradient: clip it, leave it out if it is not finite, and apply it."""

import csv
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import ConstantLR

from mm_datamodule import FineTuner, MultimodalDataModule
from mm_datamodule.errors import ConfigError
from tests import tiny
from tests.lightning_parts import FsdpOnCpu, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import FIRST_ID, numbered_rows, write_numbered

CONSTANT = partial(ConstantLR, factor=1.0)


@pytest.fixture
def rows(tmp_path):
    return write_numbered(tmp_path / "rows.jsonl", range(10))


def data_of(folder, rows, **settings):
    return MultimodalDataModule(folder, mixture=rows, max_length=32, batching="pad", num_workers=0, **settings)


def spoiled(module, ids):
    """Make the loss of some numbered rows NaN."""

    def spoil(_, arguments, output):
        return output + torch.where(torch.isin(arguments[0], torch.tensor(ids) + FIRST_ID), torch.nan, 0)[..., None]

    module.model.get_input_embeddings().register_forward_hook(spoil)
    return module


def plain_loop(make_optimizer, steps, max_norm=1.0):
    """The stock model's weights after steps on those numbered rows."""
    model, rows = tiny.build("llama")[0], numbered_rows(range(10))
    optimizer = make_optimizer(model.parameters())
    for step in steps:
        batches = [{key: torch.tensor([rows[row][key]]) for key in rows[row]} for row in step]
        labels = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        sum(model(**batch, num_items_in_batch=labels).loss for batch in batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def _train_past_a_bad_row(folder, rows, strategy="auto", **options):
    strategy = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, lambda: strategy)()
    module = spoiled(
        FineTuner(folder, learning_rate=1e-2, lr_scheduler=CONSTANT, export_dir=options.pop("out"), **options), [3]
    )
    trainer = quiet_trainer(max_steps=3, devices=rank_count(), strategy=strategy)
    trainer.fit(module, data_of(folder, rows, shuffle=False, global_batch_size=2))


def assert_trained_on(out, make_optimizer, steps):
    start, expected = weights(tiny.build("llama")[0]), plain_loop(make_optimizer, steps)
    assert (weights(FineTuner(str(out))) - expected).norm() < 1e-3 * (expected - start).norm()


ADAMW, SGD = partial(torch.optim.AdamW, lr=1e-2, weight_decay=0), partial(torch.optim.SGD, lr=1e-2, momentum=0.9)


@pytest.mark.parametrize("optimizer", [None, SGD])
def test_a_step_that_is_not_finite_is_left_out_and_its_row_is_named(rows, tmp_path, tiny_model, caplog, optimizer):
    _train_past_a_bad_row(tiny_model("llama"), rows, out=tmp_path / "out", optimizer=optimizer)
    assert_trained_on(tmp_path / "out", optimizer or ADAMW, [[0, 1], [4, 5]])
    [message] = [text for text in caplog.messages if "not finite" in text]
    assert message.startswith("Step 1 was left out")
    assert f"not finite: {rows}, row 4. " in message


def _on_each_strategy(folder, rows, out):
    for strategy in ("ddp", "fsdp", "fsdp2"):
        _train_past_a_bad_row(folder, rows, strategy, out=out / strategy)


@pytest.mark.slow
def test_one_ranks_bad_row_leaves_the_step_out_on_all(rows, tmp_path, tiny_model):
    on_ranks(_on_each_strategy, tiny_model("llama"), rows, tmp_path)
    for strategy in ("ddp", "fsdp", "fsdp2"):
        assert_trained_on(tmp_path / strategy, ADAMW, [[0, 1], [4, 5]])


@pytest.mark.parametrize(
    ("bad", "steps", "message"),
    [(range(2, 10), 10, "5 of the last 7"), (range(0, 10, 2), 60, "21 of the last 41"), (range(10), 3, "no step had")],
)
def test_too_many_such_steps_stop_the_run_with_sound_weights(rows, tmp_path, tiny_model, bad, steps, message):
    module = spoiled(FineTuner(folder := tiny_model("llama"), export_dir=tmp_path / "out"), list(bad))
    with pytest.raises(ConfigError, match=message):
        quiet_trainer(max_steps=steps).fit(module, data_of(folder, rows, shuffle=False))
    assert weights(module).isfinite().all()
    assert not list((tmp_path / "out").iterdir())


def test_a_validation_loss_that_is_not_finite_names_its_row(rows, tiny_model, caplog):
    module = spoiled(FineTuner(folder := tiny_model("llama")), [6])
    quiet_trainer().validate(module, data_of(folder, rows, val_mixture=rows), verbose=False)
    assert f"val data is not finite. These rows have a loss that is not finite: {rows}, row 7. " in caplog.text


@pytest.mark.parametrize("fused", [None, True])
def test_a_gradient_scalers_overflows_are_routine_and_its_gradients_are_clipped_unscaled(
    rows, tiny_model, caplog, fused
):
    module = FineTuner(
        folder := tiny_model("llama"), optimizer=partial(SGD, momentum=0, fused=fused), lr_scheduler=CONSTANT
    )
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**22))
    start, moves = weights(module), []
    note = LambdaCallback(on_train_batch_end=lambda *_: moves.append((weights(module) - start).norm().item()))
    quiet_trainer(max_steps=12, plugins=[plugin], callbacks=[note]).fit(module, data_of(folder, rows))
    assert moves[:5] == [0] * 5
    assert next(filter(None, moves)) == pytest.approx(1e-2, rel=1e-3)
    assert "not finite" not in caplog.text


@pytest.mark.parametrize(("given", "max_norm"), [(None, 1.0), (0.25, 0.25), (0, torch.inf)])
def test_the_gradient_is_clipped_to_one_unless_the_trainer_says_otherwise(rows, tiny_model, given, max_norm):
    module = FineTuner(folder := tiny_model("llama"), optimizer=partial(torch.optim.SGD, lr=1.0), lr_scheduler=CONSTANT)
    trainer = quiet_trainer(max_steps=1, gradient_clip_val=given, log_every_n_steps=1)
    start = weights(module)
    trainer.fit(module, data_of(folder, rows, shuffle=False))
    gradient = start - plain_loop(partial(torch.optim.SGD, lr=1.0), [[0]], torch.inf)
    assert trainer.callback_metrics["grad_norm"].item() == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert gradient.norm() > 1
    torch.testing.assert_close(start - weights(module), gradient * min(1, max_norm / gradient.norm()))


def test_a_users_optimizer_has_whichever_rate_was_set_and_never_a_default_by_chance(rows, tiny_model):
    def groups(optimizer, **options):
        module, trainer = (
            FineTuner(folder, optimizer=optimizer, warmup_fraction=0, **options),
            quiet_trainer(max_steps=1),
        )
        trainer.fit(module, data_of(folder, rows))
        return [(group["initial_lr"], group["weight_decay"]) for group in trainer.optimizers[0].param_groups]

    folder = tiny_model("llama")
    assert groups(torch.optim.AdamW, learning_rate=3e-4) == [(3e-4, 0), (3e-4, 0.01)]
    assert groups(partial(torch.optim.SGD, lr=0.5), learning_rates={"lm_head": 0.1})[1:] == [(0.5, 0), (0.1, 0)]
    for optimizer, rate in ((torch.optim.AdamW, 2e-5), (SGD, 3e-4)):
        with pytest.raises(ConfigError, match="Set both to the same value"):
            groups(optimizer, learning_rate=rate)


@pytest.mark.parametrize("flags", [{"max_steps": 7}, {"max_epochs": 4}])
def test_a_fit_after_lr_find_is_a_plain_fit_at_the_rate_that_it_found(rows, tmp_path, tiny_model, flags):
    def run(name, **options):
        module, data = (
            FineTuner(folder, export_dir=tmp_path / name, **options),
            data_of(folder, rows, global_batch_size=2),
        )
        logger = CSVLogger(tmp_path, "logs", name)
        trainer = quiet_trainer(default_root_dir=tmp_path, logger=logger, log_every_n_steps=2, **flags)
        if not options:
            suggestion = Tuner(trainer).lr_find(module, datamodule=data, num_training=16).suggestion()
            assert module.hparams["learning_rate"] == suggestion
            assert not list((tmp_path / name).iterdir())
        trainer.fit(module, data)
        with open(f"{logger.log_dir}/metrics.csv") as file:
            return module, [(line["step"], line["train_loss"]) for line in csv.DictReader(file)]

    folder = tiny_model("llama")
    searched, searched_log = run("searched")
    plain, plain_log = run("plain", learning_rate=searched.hparams["learning_rate"])
    assert torch.equal(weights(searched), weights(plain))
    assert searched_log == plain_log
