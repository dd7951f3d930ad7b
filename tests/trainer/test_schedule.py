"""The learning rate of a run whose length changes at a resume."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.optim.lr_scheduler import LambdaLR

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.migrations.optimizer import migrate_tuner
from mm_datamodule.trainer.schedule import WarmupCosine
from tests.lightning_parts import FsdpOnCpu, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import pair, write_chats, write_rows


def first_releases_share(step, total, fraction):
    warmup = math.ceil(fraction * total)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return 0.5 + 0.5 * math.cos(math.pi * min(1.0, (step - warmup) / max(1, total - warmup)))


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


def follow(total, fraction, state=None):
    """The rate and the saved state before each step that is left, and after the last, by step."""
    schedule, rates, states = WarmupCosine(optimizer := new_optimizer(), lambda: total, fraction), {}, {}
    if state:
        schedule.load_state_dict(state)
    schedule.set_peaks([1.0])
    optimizer.step()
    for step in range(schedule.last_epoch, total + 1):
        rates[step], states[step] = optimizer.param_groups[0]["lr"], schedule.state_dict()
        schedule.step()
    return rates, states


def first_releases_state(step, total, fraction, new_total):
    schedule = LambdaLR(optimizer := new_optimizer(), lambda at: first_releases_share(at, total, fraction))
    optimizer.step()
    for _ in range(step):
        schedule.step()
    settings = {"model_name_or_path": "model", "warmup_fraction": fraction}
    checkpoint = {"lr_schedulers": [schedule.state_dict()], "hyper_parameters": settings}
    migrate_tuner(checkpoint, {}, [], lambda: new_total)
    return checkpoint["lr_schedulers"][0]


@given(st.integers(1, 60), st.sampled_from([0, 0.03, 0.3, 1]), st.data())
def test_a_run_of_one_length_has_the_first_releases_rates_to_the_bit(total, fraction, data):
    expected = {step: first_releases_share(step, total, fraction) for step in range(total + 1)}
    rates, states = follow(total, fraction)
    assert rates == expected
    step = data.draw(st.integers(0, total))
    for state in (states[step], first_releases_state(step, total, fraction, total)):
        assert follow(total, fraction, state)[0].items() <= expected.items()


@pytest.mark.filterwarnings("ignore:.*So low a rate")
@given(st.sampled_from([0, 0.03, 0.3]), st.data())
def test_after_any_changes_of_length_the_rate_goes_on_ends_at_zero_and_resumes_exactly(fraction, data):
    rates, states = follow(40, fraction)
    for _ in range(3):
        step = data.draw(st.sampled_from([step for step in rates if step][:-1]))
        total, before = step + data.draw(st.integers(1, 60)), rates[step]
        rates, states = follow(total, fraction, states[step])
        assert rates[step] == pytest.approx(before, abs=1e-12)
        assert rates[total] == 0 < rates[total - 1]
        rises = [later > earlier for earlier, later in pairwise(rates.values())]
        assert rises == sorted(rises, reverse=True)
        assert max(rates.values()) <= 1
        assert follow(total, fraction, states[data.draw(st.sampled_from(list(states)))])[0].items() <= rates.items()


@pytest.mark.parametrize("release", ["this", "first"])
@pytest.mark.parametrize(
    ("step", "total", "expected"),
    [
        (12, 28, [math.cos(math.pi / 4 * (1 + at / 16)) ** 2 for at in range(17)]),  # the cosine's second half
        (12, 14, [0.5, math.cos(3 * math.pi / 8) ** 2, 0]),
        (1, 45, [0.4, 0.5, 0.6, 0.7, 0.8, 0.9] + [math.cos(math.pi * at / 76) ** 2 for at in range(39)]),
        (20, 40, [0.2 * n * math.cos(math.pi / 4) ** 2 for n in range(1, 5)]),  # it had finished
    ],
)
def test_the_rest_of_a_run_of_twenty_steps(release, step, total, expected):
    state = follow(20, 0.2)[1][step] if release == "this" else first_releases_state(step, 20, 0.2, total)
    rates = follow(total, 0.2, state)[0]
    assert list(rates.values())[: len(expected)] == pytest.approx(expected)
    assert rates[total] == 0


def test_a_warm_up_with_no_room_left_turns_into_the_decay():
    rates = follow(12, 0.5, follow(100, 0.5)[1][10])[0]
    assert rates[10] == pytest.approx(11 / 51)
    assert rates[10] > rates[11] > rates[12] == 0


def test_a_new_warmup_fraction_sets_the_slope_of_what_is_left_of_the_warm_up():
    rates, states = follow(20, 0.2)
    assert list(follow(20, 0.45, states[1])[0].values())[:7] == pytest.approx([0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1])
    assert follow(20, 0.45, states[6])[0] == pytest.approx({step: rates[step] for step in range(6, 21)})


def test_stretching_the_very_end_of_a_run_gets_a_warning():
    with pytest.warns(UserWarning, match="from 0.6% of its peak.*Raise learning_rate"):
        follow(100, 0, follow(20, 0)[1][19])


def fit(kind, model, rows, out, checkpoint=None, strategy="auto", on_change="restart", **flags):
    """Each step's rate for each group, and the module."""
    rates, strategy = {}, {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, strategy)
    note = LambdaCallback(
        on_before_optimizer_step=lambda trainer, _, optimizer: rates.update(
            {trainer.global_step: [group["lr"] for group in optimizer.param_groups]}
        )
    )
    trainer = quiet_trainer(
        devices=rank_count(),
        strategy=strategy() if callable(strategy) else strategy,
        callbacks=[note, ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=2)],
        enable_checkpointing=True,
        **flags,
    )
    data = MultimodalDataModule(
        model,
        mixture=rows,
        objective="preference" if kind is PreferenceTuner else "sft",
        max_length=64,
        batching="pad",
        global_batch_size=2,
        on_changed_data=on_change,
        num_workers=0,
    )
    module = kind(model, learning_rate=1e-3, learning_rates={"lm_head": 4e-3}, warmup_fraction=0)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    return rates, module


def second_half(first_step, steps):
    shares = {first_step + at: math.cos(math.pi / 4 * (1 + at / steps)) ** 2 for at in range(steps)}
    return {step: pytest.approx([1e-3 * share, 1e-3 * share, 4e-3 * share]) for step, share in shares.items()}


def _restart_on_more_rows_and_resume(kind, model, few, more, folder, strategy):
    fit(kind, model, few, folder / "first", strategy=strategy, max_epochs=1)
    rates, whole = fit(kind, model, more, folder / "second", folder / "first/step=2.ckpt", strategy, max_epochs=1)
    again, resumed = fit(kind, model, more, folder / "third", folder / "second/step=4.ckpt", strategy, max_epochs=1)
    assert again == {step: rates[step] for step in (4, 5, 6)}
    assert torch.equal(weights(resumed), weights(whole))
    return rates


class WithItsOwnHook(FineTuner):
    def configure_optimizers(self):
        return super().configure_optimizers()

    def on_save_checkpoint(self, checkpoint):
        pass


@pytest.mark.filterwarnings("ignore:The data starts afresh")
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [(kind, "auto") for kind in (FineTuner, PreferenceTuner, WithItsOwnHook)]
    + [pytest.param(FineTuner, strategy, marks=pytest.mark.slow) for strategy in ("ddp", "fsdp", "fsdp2")],
)
def test_every_groups_rate_goes_on_over_changed_data_and_resumes_exactly(tmp_path, tiny_model, kind, strategy):
    def write(count):
        if kind is PreferenceTuner:
            return write_rows(tmp_path / f"{count}.jsonl", [pair("what", "a " * n + "cat", "no") for n in range(count)])
        return write_chats(tmp_path / f"{count}.jsonl", count)

    arguments = kind, tiny_model("llama"), write(8), write(10), tmp_path, strategy
    run = _restart_on_more_rows_and_resume
    for rates in [run(*arguments)] if strategy == "auto" else on_ranks(run, *arguments):
        assert rates == second_half(2, 5)


def test_the_rate_goes_on_when_a_dataset_joins_a_continued_run(tmp_path, tiny_model):
    model, first, second = tiny_model("llama"), *(write_chats(tmp_path / f"{n}.jsonl", n, seed=n) for n in (8, 6))
    fit(FineTuner, model, first, tmp_path / "first", max_epochs=1)
    saved, flags = tmp_path / "first/step=2.ckpt", dict(on_change="continue", max_epochs=1)
    rates, _ = fit(FineTuner, model, [first, second], tmp_path / "second", saved, **flags)
    assert rates == second_half(2, (4 + 6) // 2)


@pytest.mark.parametrize(("flags", "steps"), [({"max_epochs": 2}, 6), ({"max_steps": 5}, 3), ({"max_steps": 3}, 1)])
def test_the_rate_goes_on_under_another_max_epochs_or_max_steps(tmp_path, tiny_model, flags, steps):
    arguments = FineTuner, tiny_model("llama"), write_chats(tmp_path / "rows.jsonl", 8)
    fit(*arguments, tmp_path / "first", max_epochs=1)
    assert fit(*arguments, tmp_path / "second", tmp_path / "first/step=2.ckpt", **flags)[0] == second_half(2, steps)
