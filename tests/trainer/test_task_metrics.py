"""Task metrics, against what the stock model generates for one row at a time."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torchmetrics import MeanMetric
from torchmetrics.text import CharErrorRate

from mm_datamodule import FineTuner, MultimodalDataModule, show_sample
from mm_datamodule.errors import ConfigError
from mm_datamodule.trainer.answer_scores import best_score
from tests import tiny
from tests.lightning_parts import FsdpOnCpu, quiet_trainer
from tests.media_files import write_image
from tests.processes import on_ranks
from tests.rows import chat, chat_rows, write_chats, write_rows

SHORT = {"max_new_tokens": 3, "min_new_tokens": 3}


@pytest.mark.parametrize(
    ("name", "prediction", "accepted", "expected"),
    [
        ("exact_match", "A  Cat.", ["dog", "a cat"], (1, 1)),
        ("exact_match", "35", ["3.5"], (0, 1)),
        ("anls", "Kitten", ["sitting", "dog"], (1 - 3 / 7, 1)),
        ("anls", "", ["dog"], (0, 1)),
        ("wer", "a red cat", ["the dog", "a big red dog"], (2 / 4, 4)),
        ("cer", "cut", ["cats"], (2 / 4, 4)),
        ("rouge_l", "The cat sat, down", ["the big cat sat"], (3 / 4, 1)),
        ("rouge_l", "红色的猫", ["红猫"], (2 / 3, 1)),
        ("iou", "cat 2(0,0),(10,10)", ["cat 2(5,0),(15,10)"], (1 / 3, 1)),
        ("iou", '{"bbox_2d": [0, 0, 0.5, 1]}', ["[[0.6, 0, 1, 1], [0, 0, 0.5, 1]]"], (1 / 2, 1)),
        ("iou", "nothing", ["[0, 0, 5, 5]"], (0, 1)),
        ("iou", "a cat", ["a cat"], (0, 0)),
    ],
)
def test_a_named_metric_takes_the_best_of_the_accepted_answers(name, prediction, accepted, expected):
    assert best_score(name, prediction, accepted) == pytest.approx(expected)


@pytest.fixture
def registry(tmp_path, tiny_model):
    """Two datasets. The model's own answer is accepted in 2 of the first's 5 rows, and in 1 of the second's 2."""
    model, processor = tiny.build("qwen2_vl")
    rows = chat_rows(tmp_path, 7, image_every=3)
    path = write_rows(tmp_path / "prompts.jsonl", rows)
    data = MultimodalDataModule(
        tiny_model("qwen2_vl"), predict_mixture=path, max_length=128, batching="pad", num_workers=0
    )
    generated = [model.generate(**batch, **SHORT, do_sample=False)[0, -3:] for batch in data.predict_dataloader()]
    asked = []
    for number, (row, own) in enumerate(
        zip(rows, processor.batch_decode(generated, skip_special_tokens=True), strict=True)
    ):
        answers = ["no", "no", own.strip() if number in (0, 3, 5) else "never"]
        asked.append({"question": row["messages"][0]["content"], "images": row["images"], "answers": answers})
    paths = (
        write_rows(tmp_path / "a.jsonl", [*asked[:5], {"text": "no question"}]),
        write_rows(tmp_path / "b.jsonl", asked[5:]),
    )
    return {"datasets": {name: {"path": path} for name, path in zip("ab", paths, strict=True)}}


class Among(MeanMetric):
    def update(self, preds: list[str], target: list[list[str]]):
        super().update(torch.tensor([float(one in accepted[1:]) for one, accepted in zip(preds, target, strict=True)]))


class Same(MeanMetric):
    def update(self, preds, target):
        super().update(torch.tensor([float(one == answer) for one, answer in zip(preds, target, strict=True)]))


def _tested(model, registry, strategy="auto"):
    data = MultimodalDataModule(model, registry=registry, test_mixture="a*2+b", max_length=128, num_workers=0)
    module = FineTuner(model, metrics=["exact_match", Among, Same()], generate_kwargs=SHORT)
    made = {"fsdp": FsdpOnCpu, "fsdp2": lambda: ModelParallelStrategy(2, 1)}.get(strategy, lambda: strategy)()
    return quiet_trainer(devices=1 if strategy == "auto" else 2, strategy=made).test(module, data, verbose=False)[0]


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(one, marks=pytest.mark.slow) for one in ("fsdp", "fsdp2"))]
)
def test_each_row_counts_once_in_all_and_by_dataset_on_any_number_of_ranks(registry, tiny_model, strategy):
    arguments = tiny_model("qwen2_vl"), registry, strategy
    for figures in [_tested(*arguments)] if strategy == "auto" else on_ranks(_tested, *arguments, timeout=50):
        matches = [figures[f"test_exact_match{suffix}"] for suffix in ("", "/a", "/b")]
        assert matches == pytest.approx([3 / 7, 2 / 5, 1 / 2])
        assert [figures[f"test_{name}"] for name in ("among", "among/b", "same")] == pytest.approx(
            [3 / 7, 1 / 2, 3 / 7]
        )


def test_a_metric_of_held_out_rows_is_monitored_and_leaves_training_as_it_was(tmp_path, tiny_model):
    class Seen(CharErrorRate):
        def update(self, preds, target):
            targets.append(sorted(target))
            super().update(preds, target)

    def fit(callbacks=(), **options):
        data = MultimodalDataModule(model, mixture=path, val_fraction=0.25, max_length=128, num_workers=0)
        module = FineTuner(model, learning_rate=0.01, generate_kwargs=SHORT, **options)
        flags = {"enable_checkpointing": bool(callbacks), "callbacks": list(callbacks), "num_sanity_val_steps": 1}
        quiet_trainer(max_epochs=2, **flags).fit(module, data)
        return module, data

    model, targets, rows = tiny_model("llama"), [], chat_rows(tmp_path, 16)
    path = write_rows(tmp_path / "rows.jsonl", rows)
    saver = ModelCheckpoint(tmp_path, monitor="val_wer")
    module, data = fit([saver, EarlyStopping("val_seen")], metrics=["wer", Seen()])
    held_out = [one.index for number, _ in enumerate(data.val_dataloader()) for one in data.batch_info(number).samples]
    assert targets[-1] == sorted(rows[number]["messages"][1]["content"] for number in held_out)
    assert torch.load(saver.best_model_path, weights_only=True)["hyper_parameters"]["metrics"] == ["wer"]
    torch.testing.assert_close(module.state_dict(), fit()[0].state_dict())


def test_a_row_whose_prompt_is_too_long_counts_as_a_wrong_answer(tmp_path, tiny_model, caplog):
    long = {"messages": chat("a cat", "sits")["messages"] + chat("the " * 200, "dog")["messages"]}
    path = write_rows(tmp_path / "rows.jsonl", [long, chat("a cat", "sits")])
    data = MultimodalDataModule(
        tiny_model("llama"), val_mixture=path, max_length=96, num_workers=0, overlong="truncate"
    )
    module = FineTuner(tiny_model("llama"), metrics=["exact_match"], generate_kwargs=SHORT)
    quiet_trainer().validate(module, data, verbose=False)
    assert "an empty answer for 1 row" in caplog.text


def test_mistakes_are_named(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match=r"'accuracy'.*exact_match, anls"):
        FineTuner(tiny_model("llama"), metrics=["accuracy"])
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a cat sits"}])
    data = MultimodalDataModule(tiny_model("llama"), val_mixture=path, max_length=64, num_workers=0)
    with pytest.raises(ConfigError, match="end with an answer"):
        quiet_trainer().validate(FineTuner(tiny_model("llama"), metrics=["wer"]), data)


def test_prompts_of_like_length_share_a_batch_within_the_budget(tmp_path, tiny_model):
    path = write_chats(tmp_path / "rows.jsonl", 12, image_every=4)
    data = MultimodalDataModule(tiny_model("qwen2_vl"), predict_mixture=path, max_length=200, num_workers=0)
    batches = [batch["input_ids"] for batch in data.predict_dataloader()]
    assert sum(map(len, batches)) == 12 and len(batches) <= 4
    assert max(batch.numel() for batch in batches) <= 200


def test_a_prediction_has_its_rows_id_its_kept_columns_and_its_reference_with_boxes_written(tmp_path, tiny_model):
    write_image(tmp_path / "a.png", 100, 50)
    row = chat("Find it.", "<bbox>", ["a.png"]) | {"objects": {"ref": [], "bbox": [[10, 10, 50, 25]]}, "id": 7}
    registry = {"datasets": {"boxes": {"path": write_rows(tmp_path / "rows.jsonl", [row]), "keep": ["id"]}}}
    model = tiny_model("qwen2_vl")
    data = MultimodalDataModule(
        model, registry=registry, mixture="boxes", predict_mixture="boxes", max_length=128, num_workers=0
    )
    [[line]] = quiet_trainer().predict(FineTuner(model, generate_kwargs=SHORT), data)
    assert "(100,200),(500,500)" in line["reference"] and line["accepted"] == [line["reference"]]
    assert (line["id"], line["columns"]) == (show_sample(data).id, {"id": 7})
