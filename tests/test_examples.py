import copy
import math
import runpy
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch

from mm_datamodule import MultimodalDataModule, PreferenceTuner
from tests import tiny
from tests.lightning_parts import Plain, quiet_trainer, weights
from tests.rows import chat, pair_rows, rated_rows, write_questions, write_rows

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    example("draw_shapes")(folder := tmp_path_factory.mktemp("shapes"))
    return folder


def test_every_example_is_run_by_a_test():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {
        "draw_shapes",
        "own_model",
        "own_module",
        "own_dpo",
        "offline_grpo",
        "distillation",
        "manual_optimization",
        "plain_loop",
    }


def test_a_users_own_module_trains_and_logs(shapes, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = example("own_module")(tiny_model("idefics3"), str(shapes / "pictures.jsonl"))
    assert trainer.global_step == 4
    assert trainer.callback_metrics["val_loss"].isfinite()
    assert trainer.callback_metrics["data/packing_efficiency"] > 0.5


def test_manual_optimization_ends_with_the_weights_of_automatic_accumulation(shapes, tiny_model):
    folder, rows = tiny_model("llama"), str(shapes / "chats.jsonl")
    manual, automatic = example("manual_optimization")(folder, rows), Plain("llama")
    start = weights(automatic)
    automatic.configure_optimizers = lambda: torch.optim.SGD(automatic.parameters(), lr=1e-2)
    data = MultimodalDataModule(folder, mixture=rows, max_length=256, num_workers=0)
    quiet_trainer(max_steps=3, accumulate_grad_batches=4).fit(automatic, datamodule=data)
    assert (weights(manual) - weights(automatic)).norm() < 1e-4 * (weights(automatic) - start).norm()


def test_a_model_in_plain_torch_is_verified_and_learns(shapes, tiny_model):
    assert len((EXAMPLES / "own_model.py").read_text().splitlines()) < 100
    torch.manual_seed(0)
    trainer = example("own_model")(tiny_model("llama"), str(shapes / "pictures.jsonl"))
    chance = math.log(len(trainer.datamodule.processor))
    assert trainer.global_step == 30
    assert trainer.callback_metrics["loss"] < chance / 2


def test_the_plain_loop_learns(shapes, tiny_model):
    first, second = example("plain_loop")(tiny_model("llama"), str(shapes / "chats.jsonl"))
    assert second < first


def alone(folder, rows):
    """Return a stock batch of each row, in the rows' order."""
    data = MultimodalDataModule(folder, mixture=rows, max_length=2048, batching="pad", shuffle=False, num_workers=0)
    return [{name: batch[name] for name in batch if name != "num_items_in_batch"} for batch in data.train_dataloader()]


def assert_is_one_step_from(model, loss, trained):
    start = weights(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    assert (weights(trained) - weights(model)).norm() < 1e-2 * (weights(model) - start).norm()


def test_offline_grpo_ends_with_the_weights_of_a_plain_step_on_each_answer_alone(tiny_model, tmp_path):
    folder, rows, model = tiny_model("idefics3"), rated_rows(tmp_path, 5), tiny.build("idefics3")[0]
    trained = example("offline_grpo")(folder, write_rows(tmp_path / "rated.jsonl", rows))
    apart = [chat(row["prompt"], answer, row["images"]) for row in rows for answer in row["completions"]]
    advantages = [
        (reward - mean(row["rewards"])) / (stdev(row["rewards"]) + 1e-4) if row["rewards"][1:] else 0
        for row in rows
        for reward in row["rewards"]
    ]
    batches = alone(folder, write_rows(tmp_path / "apart.jsonl", apart))
    losses = [advantage * model(**batch).loss for advantage, batch in zip(advantages, batches, strict=True)]
    assert_is_one_step_from(model, sum(losses) / len(losses), trained)


def test_distillation_ends_with_the_weights_of_a_plain_step_on_each_row_alone(tiny_model, tmp_path):
    folder, rows = tiny_model("idefics3"), write_questions(tmp_path / "rows.jsonl", images=2, questions=3)
    student, teacher = tiny.build("idefics3")[0], copy.deepcopy(tiny.build("idefics3")[0]).requires_grad_(False)
    teacher.lm_head.weight.mul_(3)
    teacher.save_pretrained(tmp_path / "teacher")
    trained = example("distillation")(folder, tmp_path / "teacher", rows)
    divergences = []
    for batch in alone(folder, rows):
        is_label = batch["labels"][0, 1:] != -100
        own, wanted = (model(**batch).logits[0, :-1][is_label].softmax(-1) for model in (student, teacher))
        divergences.append((wanted * (wanted / own).log()).sum(-1))
    assert_is_one_step_from(student, torch.cat(divergences).mean(), trained.student)


def test_a_users_own_dpo_step_ends_with_the_weights_of_preference_tuners(tiny_model, tmp_path):
    class WithSgd(PreferenceTuner):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    folder, rows = tiny_model("idefics3"), write_rows(tmp_path / "pairs.jsonl", pair_rows(tmp_path, 12))
    own, bundled = example("own_dpo")(folder, rows), WithSgd(folder)
    start = weights(bundled)
    data = MultimodalDataModule(folder, mixture=rows, objective="preference", max_length=2048, global_batch_size=2)
    quiet_trainer(max_steps=3, gradient_clip_val=0).fit(bundled, datamodule=data)
    assert (weights(own.model) - weights(bundled)).norm() < 1e-2 * (weights(bundled) - start).norm()
