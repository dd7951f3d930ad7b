import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import ConfigError
from tests.lightning_parts import Toy, quiet_trainer
from tests.rows import write_numbered


def fit(tmp_path, flags, **settings):
    rows = write_numbered(tmp_path / "rows.jsonl", range(40))
    data = MultimodalDataModule(mixture=rows, max_length=32, batching="pad", num_workers=0, **settings)
    module = Toy()
    quiet_trainer(max_epochs=1, **flags).fit(module, datamodule=data)
    return module


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"limit_train_batches": 11}, {"global_batch_size": 4}, "nearest that works is limit_train_batches=12"),
        ({"limit_train_batches": 1}, {"global_batch_size": 4}, "nearest that works is limit_train_batches=4"),
        ({"limit_train_batches": 0.23, "accumulate_grad_batches": 4}, {}, "works is limit_train_batches=8"),
        ({"accumulate_grad_batches": 2}, {"global_batch_size": 4}, "global_batch_size=4.*accumulate_grad_batches=2"),
        ({"overfit_batches": 2}, {}, "overfit_batches"),
        ({"callbacks": [GradientAccumulationScheduler({0: 2})]}, {}, "GradientAccumulationScheduler"),
        ({}, {"group_micro_batches": True}, "automatic_optimization = False"),
    ],
)
def test_a_flag_that_would_break_a_promise_is_refused_by_name(tmp_path, flags, settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(tmp_path, flags, **settings)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({}, 10),
        ({"limit_train_batches": 8}, 2),
        ({"limit_train_batches": 99}, 10),
        ({"accumulate_grad_batches": 4}, 10),
    ],
)
def test_global_batch_size_sets_the_accumulation(tmp_path, flags, steps):
    module = fit(tmp_path, flags, global_batch_size=4)
    assert [len(step) for step in module.steps.values()] == [4] * steps
    assert module.estimated_steps == steps


def test_fast_dev_run_runs(tmp_path):
    assert len(fit(tmp_path, {"fast_dev_run": True}, global_batch_size=4).steps) == 1


@pytest.mark.parametrize("accumulation", [1, 4])
def test_under_global_batch_size_an_integer_val_check_interval_counts_steps_in_every_fit(tmp_path, accumulation):
    rows, steps = write_numbered(tmp_path / "rows.jsonl", range(40)), []
    held_out = write_numbered(tmp_path / "val.jsonl", [50])
    settings = dict(max_length=32, batching="pad", num_workers=0, micro_batch_size=4 // accumulation)
    data = MultimodalDataModule(mixture=rows, val_mixture=held_out, global_batch_size=4, **settings)
    note = LambdaCallback(on_validation_start=lambda trainer, _: steps.append(trainer.global_step))
    trainer, module = quiet_trainer(max_epochs=1, val_check_interval=4, callbacks=[note]), Toy()
    trainer.fit(module, datamodule=data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, datamodule=data)
    assert steps == [4, 8, 14, 18]
