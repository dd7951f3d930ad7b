"""A stream goes on from its saved progress. The oracle is the uninterrupted run."""

import json
import random
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks import workloads
from mm_datamodule import MultimodalDataModule
from mm_datamodule.batching.buffer import PackBuffer
from mm_datamodule.errors import DataError
from mm_datamodule.loading import streamed_steps
from mm_datamodule.run.stream_progress import RankProgress, WorkerProgress
from mm_datamodule.sources.source import Source
from tests.lightning_parts import Toy, quiet_trainer, weights
from tests.processes import on_ranks
from tests.rows import chat, ids_in, numbered_rows, sentence, write_numbered, write_rows


def small_buffers(patch=setattr):
    patch(streamed_steps, "_BUFFER_SIZE", 8)
    patch(streamed_steps, "_SHARE_PROGRESS_EVERY", 3)


def loader_of(settings, state=None):
    usual = dict(max_length=32, num_workers=0, batching="stream")
    loader = MultimodalDataModule(**usual | settings).train_dataloader()
    loader.load_state_dict(json.loads(json.dumps(state or {})))
    return loader


def with_states(loader):
    return [(batch["input_ids"].tolist(), loader.state_dict()) for batch in loader]


def assert_resumes(settings, every=1):
    """The resumed run must also save the same states, so that it resumes in its turn."""
    whole = with_states(loader := loader_of(settings))
    for done in range(loader.accumulation, len(whole) + 1, every * loader.accumulation):
        assert with_states(loader_of(settings, whole[done - 1][1])) == whole[done:], done
    return whole


@pytest.fixture
def reads(monkeypatch):
    read, rows = Source.read, []
    monkeypatch.setattr(Source, "read", lambda source, row: rows.append(row) or read(source, row))
    return rows


@pytest.mark.parametrize(("workers", "every"), [(0, 1), pytest.param(3, 3, marks=pytest.mark.slow)])
def test_a_resume_at_any_step_goes_on_with_the_same_packs(tmp_path, monkeypatch, workers, every):
    small_buffers(monkeypatch.setattr)
    # In this order the first of three workers has the longest rows, and the others end long before it.
    rows = [numbered_rows([n], longest=9 if n % 3 else 30)[0] for n in range(110)]
    rows[50] = {"input_ids": [1, 2], "labels": [1]}
    settings = dict(mixture=write_rows(tmp_path / "a.jsonl", rows), shuffle=False, max_bad_fraction=0.1)
    whole = assert_resumes(settings | {"num_workers": workers, "global_batch_size": 2}, every)
    assert whole[-1][1]["progress"]["step"] > 10


def test_a_row_whose_answers_went_into_several_packs_is_resumed_in_part(tmp_path, tiny_model, monkeypatch):
    small_buffers(monkeypatch.setattr)
    rng = random.Random(0)
    turns = [chat(sentence(rng, 1, 3), sentence(rng, 1, 3))["messages"] for _ in range(36)]
    for _, answer in turns:
        answer["content"] = f"<think>\nred\n</think>\n\n{answer['content']}"
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [*chain(*turns[n::12])]} for n in range(12)])
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')"
        "[-1] }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = dict(model_name_or_path=tiny_model("qwen2"), mixture=path, max_length=160, chat_template=template)
    whole = assert_resumes(settings | {"train_on": "each_answer"}, every=3)
    [position] = RankProgress.from_text(whole[3][1]["progress"]["ranks"][0]).workers
    assert any(part and (place, 0) not in position.waiting for place, part in position.waiting)


def test_a_late_resume_reads_the_buffer_and_a_few_steps_again(tmp_path, reads):
    settings = dict(mixture=write_numbered(tmp_path / "a.jsonl", range(1500)))
    batches = iter(loader := loader_of(settings))
    trained = ids_in(list(islice(batches, 500)))
    state, following = loader.state_dict(), ids_in(next(batches))
    reads.clear()
    assert ids_in(next(iter(loader_of(settings, state)))) == following
    assert len(reads) < 300
    assert len(set(reads) & set(trained)) < 100 < 1000 < len(trained)


def test_a_waiting_row_that_has_become_bad_costs_no_other_row(tmp_path):
    rows = numbered_rows(range(400))
    settings = dict(mixture=write_rows(tmp_path / "a.jsonl", rows))
    batches = iter(loader := loader_of(settings))
    list(islice(batches, 33))
    state, rest = loader.state_dict(), ids_in(list(batches))
    rows[rest[20]]["labels"] = [1]
    write_rows(tmp_path / "a.jsonl", rows)
    assert sorted(ids_in(list(loader_of(settings, state)))) == sorted(set(rest) - {rest[20]})


def test_a_trainer_that_reads_ahead_saves_progress_that_it_has_passed(tmp_path, monkeypatch, reads):
    small_buffers(monkeypatch.setattr)
    settings = dict(mixture=write_numbered(tmp_path / "a.jsonl", range(40)), max_length=32, num_workers=0)

    def fit(checkpoint=None, **flags):
        data = MultimodalDataModule(**settings, batching="stream", global_batch_size=3)
        quiet_trainer(max_epochs=2, **flags).fit(module := Toy(), data, ckpt_path=checkpoint, weights_only=True)
        return module

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(callbacks=[saver], enable_checkpointing=True)
    at_setup = len(reads) - 2 * 40
    for done in range(2, len(whole.steps), 3):
        reads.clear()
        resumed = fit(tmp_path / f"step={done}.ckpt")
        assert resumed.steps == {step: ids for step, ids in whole.steps.items() if step >= done}
        assert torch.equal(weights(resumed), weights(whole))
        assert len(reads) <= at_setup + sum(map(len, resumed.steps.values())) + 12  # and those of one completed step


def _resume_on_ranks(path, tensor_parallel):
    dist.init_process_group("gloo")
    small_buffers()
    settings = dict(mixture=path, shuffle=False, global_batch_size=4)
    whole = assert_resumes(settings | {"data_parallel": (0, 1)} if tensor_parallel else settings, every=2)
    return [state for _, state in whole]


@pytest.mark.slow
@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_ranks_that_end_apart_save_one_state_and_resume_from_it(tmp_path, tensor_parallel):
    rows = [numbered_rows([n], longest=9 if n % 2 else 30)[0] for n in range(80)]
    first, second = on_ranks(_resume_on_ranks, write_rows(tmp_path / "a.jsonl", rows), tensor_parallel)
    assert first == second
    assert len(first[-1]["progress"]["ranks"]) == (1 if tensor_parallel else 2)


@pytest.mark.parametrize("case", ["an iterable", "ranks that cannot be asked"])
def test_a_stream_that_can_have_no_progress_replays(tmp_path, monkeypatch, case):
    small_buffers(monkeypatch.setattr)
    registry = {"datasets": {"file": write_numbered(tmp_path / "a.jsonl", range(40)), "own": {"dataset": Rows()}}}
    changes = {"mixture": "file+own"} if case == "an iterable" else {"mixture": "file", "data_parallel": (1, 2)}
    assert assert_resumes({"registry": registry} | changes, every=4)[-1][1]["progress"] is None


class Rows:
    def __iter__(self):
        return iter(numbered_rows(range(900, 930)))


def test_the_progress_of_a_worker_takes_about_200_bytes():
    workers = []
    for seed in range(8):
        lengths = workloads.make("chat", 2000, seed).lengths.tolist()
        packs = islice(PackBuffer(4096, 200).packs(places := iter(range(2000)), lengths.__getitem__), 150)
        packed, next_place = {place for pack in packs for place in pack}, next(places)
        workers.append(WorkerProgress(next_place, tuple((n, 0) for n in range(next_place) if n not in packed)))
    text = RankProgress(workers, 3).to_text()
    assert RankProgress.from_text(text) == RankProgress(workers, 3)
    assert len(text) < 8 * 210


def test_a_restart_leaves_the_progress_behind(tmp_path):
    settings = dict(mixture=write_numbered(tmp_path / "a.jsonl", range(300)))
    state = with_states(loader_of(settings))[40][1] | {"mixture": "another"}
    with pytest.raises(DataError, match="The mixture differs"):
        loader_of(settings, state)
    with pytest.warns(UserWarning, match="starts afresh"):
        restarted = loader_of(settings | {"on_changed_data": "restart"}, state)
    assert restarted.state_dict()["progress"] is None
    assert ids_in(list(restarted)) == ids_in(list(loader_of(settings)))
