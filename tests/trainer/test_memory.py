"""The trial of the heaviest micro-batches, and the note on an out-of-memory error."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner
from mm_datamodule.trainer import memory
from tests.lightning_parts import FsdpOnCpu, Plain, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import chat, chat_rows, pair_rows, write_questions, write_rows


def as_on_a_gpu(patch):
    patch.setattr(memory, "_DEVICES", ("cpu",))
    patch.setattr(memory, "_LEAST_MICRO_BATCHES", 1)


def fit(module, folder, rows, strategy="auto", steps=3, **settings):
    """Returns the tokens of each call of the model."""
    data = MultimodalDataModule(folder, mixture=rows, max_length=160, num_workers=0, shuffle=False, **settings)
    calls = []
    module.model.register_forward_pre_hook(lambda _, __, batch: calls.append(batch["input_ids"]), with_kwargs=True)
    quiet_trainer(max_steps=steps, devices=rank_count(), strategy=strategy).fit(module, datamodule=data)
    return calls


def count_call(model, *_):
    """As batch normalisation does."""
    model.calls.add_(1)


def with_and_without(kind, folder, rows, strategy="auto", **settings):
    """Returns whether the trial has changed anything, and how many calls of the model it has added."""
    found = []
    for is_tried in (False, True):
        with pytest.MonkeyPatch.context() as patch:
            if is_tried:
                as_on_a_gpu(patch)
            torch.manual_seed(0)
            module = kind(folder, learning_rate=0.01, lora={"r": 2, "lora_dropout": 0.5})
            module.model.register_buffer("calls", torch.zeros(()))
            module.model.register_forward_hook(count_call)
            made = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, lambda: strategy)()
            calls = fit(module, folder, rows, made, **settings)
            found.append((len(calls), weights(module), torch.get_rng_state(), module.model.calls, *calls[-3:]))
    (fewer, *plain), (more, *tried) = found
    return all(map(torch.equal, plain, tried)), more - fewer


def _on_two(folder, rows):
    return [
        with_and_without(FineTuner, folder, rows, "ddp"),
        with_and_without(FineTuner, folder, rows, "fsdp"),
        with_and_without(FineTuner, folder, rows, "fsdp2", context_parallel=2),
    ]


@pytest.mark.slow
def test_the_trial_leaves_no_trace_in_the_weights_the_random_state_or_the_data(tiny_model, tmp_path):
    folder, rows = tiny_model("qwen2_vl"), write_rows(tmp_path / "rows.jsonl", chat_rows(tmp_path, 20, image_every=7))
    pairs = write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 8))
    simpo = lambda *args, **kwargs: PreferenceTuner(*args, loss="simpo", **kwargs)  # noqa: E731
    found = [with_and_without(FineTuner, folder, rows), with_and_without(simpo, folder, pairs, objective="preference")]
    found += [one for rank in on_ranks(_on_two, folder, rows) for one in rank]
    assert all(is_same and added in (1, 2) for is_same, added in found), found


def test_a_late_micro_batch_that_does_not_fit_stops_the_run_before_its_first_step(tiny_model, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a", "a")] * 30 + [chat("a", "a cat " * 50)])
    module = FineTuner(tiny_model("llama"))

    def small_device(model, args, batch):
        if batch["input_ids"].numel() > 90:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    module.model.register_forward_pre_hook(small_device, with_kwargs=True)
    with pytest.raises(torch.OutOfMemoryError) as error:
        fit(module, tiny_model("llama"), rows, steps=1000, batching="pad")
    [note] = error.value.__notes__
    assert (module.global_step, "rows.jsonl, row 31." in note, "gradient_checkpointing" in note) == (0, True, True)


def test_a_resumed_run_tries_a_later_mixtures_rows_but_none_past_its_end(tiny_model, tmp_path, monkeypatch):
    short, long, unreached = (
        write_rows(tmp_path / f"{words}.jsonl", [chat("a", "a " * words)] * 4) for words in (1, 30, 60)
    )
    schedule = [{"step": 6, "mixture": long}, {"step": 9, "mixture": unreached}]

    def lengths(steps, checkpoint=None):
        module, calls = FineTuner(tiny_model("llama")), []
        data = MultimodalDataModule(
            tiny_model("llama"), mixture=short, mixture_schedule=schedule, max_length=160, batching="pad", num_workers=0
        )
        module.model.register_forward_pre_hook(lambda _, __, batch: calls.append(batch["input_ids"]), with_kwargs=True)
        (trainer := quiet_trainer(max_steps=steps)).fit(module, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        return [ids.numel() for ids in calls]

    lengths(3)
    as_on_a_gpu(monkeypatch)
    tried, *trained = lengths(8, tmp_path / "saved.ckpt")
    assert (len(trained), tried) == (5, trained[-1]) and tried > trained[0]


def test_an_error_in_a_module_of_ones_own_names_the_rows_and_only_settings_that_would_help(tiny_model, tmp_path):
    class Failing(Plain):
        def training_step(self, batch):
            if self.global_step == 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(batch)

    rows = write_rows(tmp_path / "rows.jsonl", chat_rows(tmp_path, 9))
    with pytest.raises(torch.OutOfMemoryError) as error:
        fit(Failing("llama"), tiny_model("llama"), rows, batching="pad", micro_batch_size=2)
    [note] = error.value.__notes__
    assert f"{rows}, row 5; {rows}, row 6." in note
    assert "micro_batch_size below 2" in note and "media" not in note


@pytest.mark.parametrize("settings", [{}, {"share_prefixes": True}, {"batching": "bucket", "micro_batch_size": 2}])
def test_max_media_tokens_bounds_the_patches_of_every_batch(tiny_model, tmp_path, settings):
    rows = write_questions(tmp_path / "rows.jsonl", images=9, questions=2, prompt_words=3)  # 16 patches an image

    def patches(**limit):
        data = MultimodalDataModule(
            tiny_model("qwen2_vl"), mixture=rows, max_length=300, num_workers=0, **settings, **limit
        )
        return [len(batch["pixel_values"]) for batch in data.train_dataloader()]

    limited, free = patches(max_media_tokens=13), patches()
    assert max(limited) == 32 < max(free)
    assert sum(limited) == sum(free)
