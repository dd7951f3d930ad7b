"""`predict` and `test` account for every row."""

import pytest
import torch

from mm_datamodule import FineTuner, MultimodalDataModule
from tests.lightning_parts import quiet_trainer
from tests.media_files import write_image
from tests.processes import on_ranks, rank_count
from tests.rows import chat, write_rows


@pytest.fixture
def rows(tmp_path):
    """Row 2 is bad, row 4 too long, and row 6 fails only once its image is decoded."""
    write_image(image := tmp_path / "cut.png", 64, 64)
    image.write_bytes(image.read_bytes()[:100])
    found = [chat("what " * (number + 1), "cat") for number in range(7)]
    found[1], found[3] = chat("what", "cat", ["gone.png"]), chat("the " * 300, "cat")
    found[5] = chat("what", "cat", ["cut.png"])
    return write_rows(tmp_path / "rows.jsonl", found)


def _predict_and_test(model, rows, overlong):
    settings = dict(max_length=100, num_workers=0, max_bad_fraction=1.0, overlong=overlong)
    data = MultimodalDataModule(model, test_mixture=rows, predict_mixture=rows, **settings)
    module = FineTuner(model, generate_kwargs={"max_new_tokens": 2})
    trainer = quiet_trainer(devices=rank_count(), strategy="ddp" if rank_count() > 1 else "auto")
    return [line for batch in trainer.predict(module, data) for line in batch], trainer.test(
        module, data, verbose=False
    )


@pytest.mark.parametrize(("overlong", "ranks"), [("truncate", 1), pytest.param("drop", 2, marks=pytest.mark.slow)])
def test_every_row_has_one_prediction_or_its_cause_and_a_test_counts_its_rows(rows, tiny_model, overlong, ranks):
    arguments = tiny_model("qwen2_vl"), rows, overlong
    results = on_ranks(_predict_and_test, *arguments) if ranks > 1 else [_predict_and_test(*arguments)]
    lines = sorted((line for own, _ in results for line in own), key=lambda line: line["row"])
    assert [line["row"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
    assert [line["prediction"] is None for line in lines] == [line["error"] is not None for line in lines]
    for line, cause in zip(lines[1::2], ("gone.png", "tokens", "cut.png"), strict=True):
        assert cause in line["error"]
    for _, [figures] in results:
        assert (figures["test_rows"], figures["test_rows/rows.jsonl"], figures["test_skipped_rows"]) == (4, 4, 3)


def test_an_answer_is_marked_if_the_limit_ended_it_and_not_if_it_ends_just_there(tmp_path, tiny_model):
    def end_the_first_at_its_third_token(ids, scores):
        lengths.append(ids.shape[1])
        scores[:, end] = -torch.inf
        scores[0, end] = torch.inf if len(lengths) == 3 else -torch.inf
        return scores

    model, lengths = tiny_model("llama"), []
    rows = write_rows(tmp_path / "rows.jsonl", [chat("what", "cat"), chat("which", "dog")])
    data = MultimodalDataModule(model, predict_mixture=rows, max_length=64, micro_batch_size=2, num_workers=0)
    end = data.processor.eos_token_id
    options = {"max_new_tokens": 3, "logits_processor": [end_the_first_at_its_third_token]}
    module = FineTuner(model, generate_kwargs=options)
    [lines] = quiet_trainer().predict(module, data)
    assert [line["cut_off"] for line in lines] == [False, True]
