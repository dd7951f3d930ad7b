"""`show_step` against what a real Trainer trains on, and at which of its logger's steps."""

from dataclasses import replace

import pytest
from lightning.pytorch.loggers import Logger

from mm_datamodule import MultimodalDataModule, show_step
from mm_datamodule.errors import UserError
from mm_datamodule.run.ranks import Ranks
from tests.lightning_parts import Batches, Plain, Toy, quiet_trainer
from tests.media_files import write_image
from tests.rows import chat, ids_in, write_numbered, write_rows


class Steps(Logger):
    """Takes the rows that the module has seen since the last logged step."""

    name = version = None

    def __init__(self, module):
        super().__init__()
        self.module, self.rows = module, {}

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.rows[step] = (metrics["epoch"], [row for rows in self.module.steps.values() for row in rows])
        self.module.steps.clear()


@pytest.fixture
def module(tmp_path):
    a, b = write_numbered(tmp_path / "a.jsonl", range(30)), write_numbered(tmp_path / "b.jsonl", range(100, 110))
    registry = {"datasets": {"a": {"path": a}, "b": {"path": b}}}
    return lambda **more: MultimodalDataModule(
        **dict(mixture="a+b*2", registry=registry, max_length=40, num_workers=0, seed=3) | more
    )


def fit(data, ckpt_path=None, **flags):
    toy = Toy()
    trainer = quiet_trainer(logger=Steps(toy), log_every_n_steps=1, **{"max_epochs": 3} | flags)
    trainer.fit(toy, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def listed(step):
    return step.epoch, [row.row - 1 + 100 * (row.dataset == "b") for row in step.rows]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        (dict(global_batch_size=4, balance_window=2, val_fraction=0.2), {}),
        (dict(mixture={"a": 0.3, "b": 0.7}, samples_per_epoch=20), dict(accumulate_grad_batches=3)),
        (dict(batching="bucket", global_batch_size=2), dict(limit_train_batches=6)),
        (dict(mixture_schedule=[{"step": 4, "mixture": "b*3"}, {"step": 16, "mixture": "a#50"}]), {}),
        (dict(batching="pad", micro_batch_size=5), dict(limit_train_batches=0.5)),
    ],
)
def test_every_step_of_three_epochs_is_what_fit_trained_on(module, settings, flags):
    trained, data = fit(module(**settings), **flags).logger.rows, module(**settings)
    assert {epoch for epoch, _ in trained.values()} == {0, 1, 2}
    assert {step: listed(show_step(data, step, **flags)) for step in trained} == trained


def test_ranks_are_those_that_the_loader_deals_to(module, monkeypatch):
    shown = show_step(module(), 1, world_size=2, accumulate_grad_batches=3)
    for rank in (0, 1):
        monkeypatch.setattr(Ranks, "of_process_group", lambda rank=rank: Ranks(rank=rank, count=2))
        batches = list(module(global_batch_size=6).train_dataloader())[3:6]
        own = replace(shown, rows=[row for row in shown.rows if row.rank == rank])
        assert sorted(listed(own)[1]) == sorted(ids_in(batches))


def test_a_pack_is_its_rows_in_full(module):
    data = module(global_batch_size=2)
    pack = show_step(data, 4, pack=1)
    assert pack.rows == tuple(row for row in show_step(data, 4).rows if row.pack == 1)
    assert [(one.row, one.tokens) for one in pack.samples] == [(row.row, row.tokens) for row in pack.rows]
    with pytest.raises(UserError, match="no pack 2"):
        show_step(data, 4, pack=2)


def test_a_streams_steps_cannot_be_known(module):
    with pytest.raises(UserError, match="cannot be worked out"):
        show_step(module(batching="stream"), 0)


def test_a_checkpoint_notices_what_is_not_as_in_the_run(module, tmp_path):
    flags, saved = dict(accumulate_grad_batches=2, limit_train_batches=6), tmp_path / "run.ckpt"
    trainer = fit(module(), max_steps=5, **flags)
    trainer.save_checkpoint(saved)
    assert listed(show_step(module(), 1, checkpoint=saved, **flags)) == trainer.logger.rows[1]
    for data, other, message in [
        (module(seed=4), {}, "seed was 3"),
        (module(), dict(world_size=2), "micro-batches per step was 2"),
        (module(), dict(limit_train_batches=None), "limit_train_batches"),
        (module(mixture="a+b*3"), {}, "mixture differs"),
    ]:
        with pytest.raises(UserError, match=message):
            show_step(data, 1, checkpoint=saved, **flags | other)
    with pytest.raises(UserError, match="cannot be read"):
        show_step(module(), 1, checkpoint=tmp_path / "a.jsonl")


@pytest.mark.filterwarnings("ignore:The data starts afresh")
def test_a_checkpoint_places_the_steps_after_a_restart(module, tmp_path):
    fit(module(), max_steps=3).save_checkpoint(tmp_path / "first.ckpt")
    trainer = fit(module(seed=4, on_changed_data="restart"), tmp_path / "first.ckpt", max_steps=6)
    trainer.save_checkpoint(saved := tmp_path / "second.ckpt")
    assert listed(show_step(module(seed=4), 4, checkpoint=saved)) == trainer.logger.rows[4]
    with pytest.raises(UserError, match="from 3 on"):
        show_step(module(seed=4), 2, checkpoint=saved)


def test_a_checkpoint_at_the_end_of_a_restarted_epoch_places_that_epochs_steps(module, tmp_path):
    fit(module(), max_steps=3).save_checkpoint(tmp_path / "first.ckpt")
    trainer = fit(module(seed=4, on_changed_data="restart"), tmp_path / "first.ckpt", max_epochs=1)
    trainer.save_checkpoint(saved := tmp_path / "second.ckpt")
    assert listed(show_step(module(seed=4), 3, checkpoint=saved)) == trainer.logger.rows[3]
    with pytest.raises(UserError, match="from 3 on"):
        show_step(module(seed=4), 2, checkpoint=saved)


@pytest.mark.filterwarnings("ignore:The data has changed")
def test_every_step_since_a_change_is_shown_from_a_checkpoint_before_or_after_it(module, tmp_path):
    before, after = tmp_path / "before.ckpt", tmp_path / "after.ckpt"
    changed = dict(mixture="a", max_length=48, mixture_schedule=[{"step": 4, "mixture": "a#50+b*3"}])
    fit(module(), max_steps=5).save_checkpoint(before)
    trainer = fit(module(**changed, on_changed_data="continue"), before, max_epochs=2)
    trainer.save_checkpoint(after)
    trained = trainer.logger.rows
    assert min(trained) == 5 and {epoch for epoch, _ in trained.values()} == {0, 1}
    for checkpoint, policy in ((after, "continue"), (after, "raise"), (before, "continue")):
        data = module(**changed, on_changed_data=policy)
        shown = [show_step(data, step, checkpoint=checkpoint) for step in trained]
        assert {one.step: listed(one) for one in shown} == trained
        assert ("max_length was 40" in repr(shown[0])) == (checkpoint == before)
        with pytest.raises(UserError, match="steps from 5 on"):
            show_step(data, 4, checkpoint=checkpoint)
    with pytest.raises(UserError, match="max_length was 40"):
        show_step(module(**changed), 7, checkpoint=before)
    assert "give a checkpoint" in show_step(module(**changed, on_changed_data="continue"), 7).notes[0]


@pytest.mark.parametrize(("first", "second"), [("a+b*2", "b*3"), ({"a": 1, "b": 1}, {"a#20": 1})])
def test_a_checkpoint_within_a_schedule_tells_of_the_steps_on_both_sides(module, tmp_path, first, second):
    data = module(mixture=first, mixture_schedule=[{"step": 4, "mixture": second}, {"step": 9, "mixture": "a"}])
    fit(data, max_steps=6).save_checkpoint(saved := tmp_path / "run.ckpt")
    trained = fit(data, max_steps=12).logger.rows
    assert {step: listed(show_step(data, step, checkpoint=saved)) for step in trained} == trained


def test_rows_that_were_edited_since_the_checkpoint_are_refused(module, tmp_path):
    data = module()
    fit(data, max_steps=2).save_checkpoint(saved := tmp_path / "run.ckpt")
    (tmp_path / "b.jsonl").write_text((tmp_path / "b.jsonl").read_text().replace("[200,", "[999,"))
    with pytest.raises(UserError, match="'b' has other rows"):
        show_step(data, 1, checkpoint=saved)


def test_rows_whose_media_failed_in_the_run_are_told_apart(tmp_path, tiny_model):
    for name in "ab":
        write_image(tmp_path / f"{name}.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])  # the header is sound
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", "cat", [f"{name}.png"]) for name in "abc"])
    data = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=path, max_length=400, max_bad_fraction=1, num_workers=0)
    trainer = quiet_trainer(max_steps=1, callbacks=[batches := Batches()])
    trainer.fit(Plain("qwen2_vl"), datamodule=data)
    trainer.save_checkpoint(saved := tmp_path / "run.ckpt")
    step = show_step(data, 0, checkpoint=saved)
    assert [row.row for row in step.rows if not row.skipped] == [one.row for one in batches.seen[0][1].samples] == [1]
    assert [row.row for row in step.rows if row.skipped] == [2]
