"""mixture_schedule and on_changed_data="continue" under a real Trainer."""

import gc
import math
import multiprocessing
import os
import warnings
from collections import Counter
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.run.planned_split import PlannedSplit
from tests.lightning_parts import quiet_trainer
from tests.processes import on_ranks, outcomes_of_ranks, rank_count
from tests.rows import pair, write_chats, write_numbered
from tests.run.support import Training
from tests.trainer.test_resume import SaveEverywhere, assert_continues, fit, saved_after

pytestmark = pytest.mark.filterwarnings("ignore:The data has changed")
IDS = {"a": range(6), "b": range(10, 16), "c": range(20, 22), "v": range(50, 53)}
# With two rows a step, the epochs have 3, 6, 6, 1 and 1 steps.
SCHEDULE = [{"step": 4, "mixture": "a+b"}, {"step": 15, "mixture": "c"}]
EPOCH_ENDS = [3, 9, 15, 16, 17]


@pytest.fixture
def settings(tmp_path):
    registry = {name: write_numbered(tmp_path / f"{name}.jsonl", ids) for name, ids in IDS.items()}
    usual = dict(mixture="a", val_mixture="v", max_length=32, batching="pad", global_batch_size=2, num_workers=0)
    return usual | {"registry": {"datasets": registry}}


def rows_of(*modules):
    return sorted(row for module in modules for ids in module.steps.values() for row in ids)


def noting(hook, what):
    notes = []
    return notes, LambdaCallback(**{hook: lambda trainer, *_: notes.append(what(trainer))})


@pytest.mark.parametrize(
    ("flags", "validated_after"),
    [({}, EPOCH_ENDS), ({"val_check_interval": 4}, [3, 7, 13, 16, 17])],
)
def test_longer_and_shorter_epochs_run_whole_and_are_validated(settings, flags, validated_after):
    settings["mixture_schedule"] = SCHEDULE
    validated, on_validation = noting("on_validation_end", lambda trainer: trainer.global_step)
    ends, on_end = noting("on_train_epoch_end", lambda trainer: (trainer.global_step, trainer.train_dataloader.steps))
    module = fit(settings, max_epochs=5, callbacks=[on_validation, on_end], **flags)
    assert list(module.steps.values()) == Training(settings).steps(17)
    assert ([step for step, _ in ends], validated, module.estimated_steps) == (EPOCH_ENDS, validated_after, 17)
    trainer = module.trainer
    assert (type(trainer), trainer.reload_dataloaders_every_n_epochs) == (Trainer, 0)
    assert trainer.val_check_interval == (8 if flags else 1.0)  # four steps of two micro-batches


@pytest.mark.parametrize("flags", [{}, {"max_epochs": -1, "max_steps": 6, "limit_train_batches": 6}])
def test_resume_from_every_save_point_after_a_change_and_across_a_schedule(tmp_path, settings, flags):
    flags = {"max_epochs": 3, "limit_val_batches": 0 if flags else 1.0} | flags
    checkpoint = saved_after(1, settings, tmp_path)
    settings |= {"mixture": "a+c", "mixture_schedule": [{"step": 5, "mixture": "c"}]}
    saver = SaveEverywhere(tmp_path)
    whole = fit(settings | {"on_changed_data": "continue"}, checkpoint, callbacks=[saver], **flags)
    whole.logger.steps.insert(0, None)
    assert whole.trainer.global_step == whole.estimated_steps > 5
    seen = set()
    for path in saver.paths:
        if (moment := (torch.load(path)["global_step"], path.stem.partition("-")[2])) not in seen:
            seen.add(moment)
            resumed = fit(settings, path, **flags)
            assert_continues(resumed, whole, path)
            assert resumed.estimated_steps == whole.estimated_steps


@pytest.mark.parametrize(
    ("change", "flags", "rows_a_step"),
    [
        ({"global_batch_size": 5}, {}, 5),
        ({"micro_batch_size": 2}, {"max_steps": 99}, 2),
        ({"global_batch_size": None}, {"accumulate_grad_batches": 1}, 1),
        ({"global_batch_size": 10}, {"val_check_interval": 12}, 10),
    ],
)
def test_the_batch_size_changes_in_mid_epoch(tmp_path, settings, change, flags, rows_a_step):
    settings |= {"mixture": "a+b", "on_changed_data": "continue"}
    checkpoint = saved_after(1, settings, tmp_path)
    ends, on_end = noting("on_train_epoch_end", lambda trainer: trainer.global_step)
    resumed = fit(settings | change, checkpoint, callbacks=[on_end], **flags)
    first = 1 + 10 // rows_a_step
    assert ends == [first, first + math.ceil(12 / rows_a_step)]
    assert rows_of(fit(settings, max_steps=1), resumed) == sorted([*IDS["a"], *IDS["b"]] * 2)
    assert [step for step, _ in resumed.logger.steps] == list(range(1, ends[1]))
    assert (len(resumed.validated), resumed.estimated_steps) == (2, ends[1])


@pytest.mark.parametrize(("flags", "steps"), [({"max_epochs": 1}, 2), ({}, 3), ({"max_epochs": 9, "max_steps": 4}, 4)])
def test_an_epoch_with_nothing_left_gives_way_to_the_next(tmp_path, settings, flags, steps):
    settings["mixture"] = "c*3"
    checkpoint = saved_after(2, settings, tmp_path)
    with pytest.warns(UserWarning, match=r"Epoch 0 has nothing left\.\s+Epoch 1 now has 1 step\.$"):
        resumed = fit(settings | {"mixture": "c", "on_changed_data": "continue"}, checkpoint, **flags)
    assert resumed.logger.steps == [(step, step - 1) for step in range(2, steps)]
    assert rows_of(resumed) == sorted([*IDS["c"]] * (steps - 2))


def test_a_limit_that_would_end_a_later_epoch_inside_a_step_is_refused_at_the_start(tmp_path, settings):
    checkpoint, changed = saved_after(1, settings, tmp_path), {"mixture": "a*2", "on_changed_data": "continue"}
    with pytest.raises(ConfigError, match="limit_train_batches=7 ends an epoch inside a step"):
        fit(settings | {"mixture_schedule": SCHEDULE}, limit_train_batches=7, max_epochs=1)
    with pytest.raises(ConfigError, match="Give it as a count"):
        fit(settings | changed, checkpoint, limit_train_batches=0.5)
    with pytest.warns(UserWarning, match="Epoch 0 has nothing left"):
        assert len(fit(settings | changed, checkpoint, limit_train_batches=2).steps) == 1
    settings["mixture_schedule"] = SCHEDULE
    fit(settings, max_steps=1, limit_train_batches=8).trainer.save_checkpoint(checkpoint)
    with pytest.raises(DataError, match="in steps, was 4 and is 5"):
        fit(settings, checkpoint, limit_train_batches=10)


@pytest.mark.parametrize("first_stop", [{"max_steps": 2}, {"max_epochs": 1}])
def test_a_second_fit_by_one_trainer_goes_on_with_the_changed_plan(tmp_path, settings, first_stop):
    checkpoint = saved_after(1, settings, tmp_path)
    settings |= {"mixture": {"a": 1, "b": 3}, "samples_per_epoch": 8, "on_changed_data": "continue"}
    settings["mixture_schedule"] = [{"step": 6, "mixture": {"a": 1}}]
    module = fit(settings, checkpoint, **first_stop)
    trainer = module.trainer
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 3, -1
    trainer.fit(module, datamodule=trainer.datamodule)
    whole = fit(settings, checkpoint, max_epochs=3)
    assert (module.steps, module.logger.steps) == (whole.steps, whole.logger.steps)


@pytest.mark.parametrize("policy", ["continue", "raise"])
def test_a_second_fit_with_another_datamodule_keeps_the_step_count(settings, policy):
    module = fit(settings, max_steps=2)
    trainer, before = module.trainer, rows_of(module)
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 1 + (policy == "raise"), -1
    changes = {"mixture": "a+c", "on_changed_data": policy, "global_batch_size": 4}
    trainer.fit(module, data := MultimodalDataModule(**settings | changes))
    assert rows_of(module) == sorted([*IDS["a"], *IDS["c"], *(before if policy == "raise" else ())])
    assert data.state_dict()["total_steps"] == trainer.global_step == module.estimated_steps


def test_a_second_fit_finishes_a_streams_epoch_and_starts_over_if_the_epochs_were_set_back(settings):
    settings |= {"batching": "stream", "mixture": "a+b", "global_batch_size": 1}
    module, whole = fit(settings, max_steps=2), fit(settings)
    trainer = module.trainer
    trainer.fit_loop.epoch_loop.max_steps = -1
    trainer.fit(module, trainer.datamodule)
    assert module.steps == whole.steps
    trainer.fit_loop.epoch_progress.reset()
    trainer.fit(module, MultimodalDataModule(**settings))
    assert list(module.steps.values()) == list(whole.steps.values()) * 2


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1.0, 8])
def test_no_worker_outlives_the_loader_of_an_earlier_epoch(settings, limit):
    settings |= {"mixture_schedule": SCHEDULE, "num_workers": 1, "val_mixture": None}
    before = set(multiprocessing.active_children())
    counts, on_batch = noting("on_train_batch_end", lambda _: len(set(multiprocessing.active_children()) - before))
    gc.disable()
    try:
        fit(settings, max_epochs=5, callbacks=[on_batch], limit_train_batches=limit)
        assert (set(counts), set(multiprocessing.active_children()) - before) == ({1}, set())
    finally:
        gc.enable()


def test_finetuners_rate_does_not_jump_at_a_change_and_ends_with_the_last_step(tmp_path, tiny_model):
    a, b = write_chats(tmp_path / "a.jsonl", 6), write_chats(tmp_path / "b.jsonl", 4, seed=1)

    def rates(checkpoint=None, **settings):
        noted, on_batch = noting("on_train_batch_start", lambda trainer: trainer.optimizers[0].param_groups[0]["lr"])
        saver = LambdaCallback(
            on_train_batch_end=lambda t, *_: t.global_step == 4 and t.save_checkpoint(tmp_path / "4")
        )
        data = MultimodalDataModule(tiny_model("llama"), max_length=80, batching="pad", num_workers=0, **settings)
        trainer = quiet_trainer(max_epochs=2, callbacks=[on_batch, saver])
        trainer.fit(FineTuner(tiny_model("llama"), learning_rate=1e-3, warmup_fraction=0), data, ckpt_path=checkpoint)
        return [*noted, trainer.optimizers[0].param_groups[0]["lr"]]

    planned = rates(mixture=a, mixture_schedule=[{"step": 8, "mixture": b}])
    assert planned == pytest.approx([5e-4 * (1 + math.cos(math.pi * step / 12)) for step in range(13)])
    changed = rates(tmp_path / "4", mixture=[a, b], on_changed_data="continue")
    assert (len(changed), changed[0], changed[-1]) == (17, pytest.approx(planned[4]), pytest.approx(0))
    assert all(rate > later for rate, later in pairwise(changed))


def test_pairs_that_join_by_schedule_or_at_a_resume_have_the_first_weights_as_reference(tmp_path, tiny_model):
    def pairs(animal):  # all have the same token counts
        return {"dataset": [pair("the " * n, f"a {animal}", "red " * n) for n in (1, 2)]}

    def losses(checkpoint=None, rate=0.0, b="dog", **settings):
        noted, on_batch = noting("on_train_batch_end", lambda trainer: float(trainer.callback_metrics["train_loss"]))
        usual = dict(objective="preference", max_length=80, batching="pad", num_workers=0, on_changed_data="continue")
        data = MultimodalDataModule(
            tiny_model("llama"), registry={"a": pairs("cat"), "b": pairs(b)}, **usual | settings
        )
        trainer = quiet_trainer(max_steps=6 if checkpoint else 4, log_every_n_steps=1, callbacks=[on_batch])
        trainer.fit(PreferenceTuner(tiny_model("llama"), learning_rate=rate), data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{trainer.global_step}")
        return noted

    unmoved = pytest.approx(math.log(2), abs=1e-5)  # the loss of a model against itself
    assert losses(mixture="a", mixture_schedule=[{"step": 1, "mixture": "b"}]) == [unmoved] * 4
    assert losses(tmp_path / "4", b="big", mixture="b") == [unmoved] * 2
    losses(rate=0.05, mixture="a")
    assert unmoved not in losses(tmp_path / "4", mixture="b")


def _fit_on_ranks(settings, checkpoint, failing_rank=None):
    def fail(*_):
        raise DataError("The cache is gone.")

    if os.environ["RANK"] == str(failing_rank):
        PlannedSplit.continued = fail
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = fit(settings, checkpoint, devices=rank_count(), strategy="ddp", max_epochs=3)
    return module.steps, sum("The data has changed" in str(one.message) for one in caught)


@pytest.mark.slow
def test_two_ranks_go_on_from_one_with_one_message_and_stop_together(tmp_path, settings):
    checkpoint = saved_after(1, settings, tmp_path)
    settings |= {"mixture": "a+b", "on_changed_data": "continue", "mixture_schedule": [{"step": 8, "mixture": "c"}]}
    (first, said), (second, also_said) = on_ranks(_fit_on_ranks, settings, checkpoint)
    alone = {step: Counter(ids) for step, ids in fit(settings, checkpoint, max_epochs=3).steps.items()}
    assert ({step: Counter(ids + second[step]) for step, ids in first.items()}, said, also_said) == (alone, 1, 0)
    outcomes = outcomes_of_ranks(_fit_on_ranks, settings, checkpoint, 1)
    assert list(map(str, outcomes)) == [
        "DataError: Rank 1 stopped: The cache is gone.",
        "DataError: The cache is gone.",
    ]
