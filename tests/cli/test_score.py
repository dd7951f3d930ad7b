"""`score`, against the stock model's loss on one row at a time."""

import json
import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from mm_datamodule import FineTuner, MultimodalDataModule
from mm_datamodule.cli.main import main
from mm_datamodule.trainer import scoring
from tests import tiny
from tests.processes import on_ranks
from tests.rows import chat_rows, write_chats, write_rows

SCORE = "score --config run.yaml --output scores.jsonl"


@pytest.fixture
def expected(command, tiny_model, tmp_path):
    """Write a config for rows of two samples each, and return each row's labels and mean loss."""
    halves = chat_rows(tmp_path, 12, image_every=3), chat_rows(tmp_path, 12, seed=1)
    rows = [one | {"messages": one["messages"] + two["messages"]} for one, two in zip(*halves, strict=True)]
    path = write_rows(tmp_path / "chats.jsonl", [row | {"name": f"n{number}"} for number, row in enumerate(rows, 1)])
    data = {"max_length": 200, "num_workers": 0, "train_on": "each_answer"}
    registry = {"datasets": {"chats": {"path": path, "keep": ["name"]}}}
    config = {
        "model": {"model_name_or_path": tiny_model("qwen2_vl")},
        "data": data | {"registry": registry, "mixture": "chats*2", "global_batch_size": 3},
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    alone = MultimodalDataModule(tiny_model("qwen2_vl"), mixture=path, batching="pad", **data)
    model, sums = tiny.build("qwen2_vl")[0], defaultdict(lambda: torch.zeros(2))
    for number, batch in enumerate(alone.train_dataloader()):
        del batch["num_items_in_batch"]
        labels = (batch["labels"][0, 1:] != -100).sum()
        sums[alone.batch_info(number).samples[0].row] += torch.stack([labels, labels * model(**batch).loss.detach()])
    return {row: (int(labels), pytest.approx(float(loss / labels), rel=1e-4)) for row, (labels, loss) in sums.items()}


def read_scores():
    lines = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    assert len({line["row"] for line in lines}) == len(lines)
    return lines, {line["row"]: (line["labels"], line["loss"]) for line in lines}


def interrupt_after(command, micro_batches):
    def forward(*arguments):
        if passes.call_count > micro_batches:
            raise OSError("interrupted")
        return real(*arguments)

    real = scoring.log_probs_of
    with mock.patch.object(scoring, "log_probs_of", side_effect=forward) as passes, pytest.raises(OSError):
        command(SCORE)
    assert not Path("scores.jsonl").exists()
    with Path("scores.jsonl.unfinished").open("a") as file:
        file.write('{"id": "half a li')


def test_each_row_has_its_mean_loss_and_the_worst_can_be_shown(command, expected):
    outcome = command(f"{SCORE} --data.share_prefixes true")
    lines, found = read_scores()
    assert found == expected
    assert [line["loss"] for line in lines] == sorted((line["loss"] for line in lines), reverse=True)
    assert [line["columns"] for line in lines] == [{"name": f"n{line['row']}"} for line in lines]
    assert list(lines[0]) == ["id", "dataset", "file", "row", "labels", "loss", "columns"]
    assert f"id {lines[0]['id']}" in command(re.search("mm-datamodule (show .*)", outcome.out)[1]).out
    assert not Path("lightning_logs").exists() and not Path("scores.jsonl.unfinished").exists()


def test_an_interrupted_pass_goes_on_unless_the_weights_differ(command, expected, tmp_path):
    def samples_scored(line):
        with mock.patch.object(scoring, "log_probs_of", wraps=scoring.log_probs_of) as passes:
            assert command(line).status == 0
        return sum(len(call.args[2].samples) for call in passes.call_args_list)

    interrupt_after(command, 6)
    unfinished = Path("scores.jsonl.unfinished").read_bytes()
    assert 0 < samples_scored(SCORE) < 20
    assert read_scores()[1] == expected
    Path("scores.jsonl.unfinished").write_bytes(unfinished)
    with mock.patch.object(scoring, "weights_digest", return_value="others"):
        assert samples_scored(SCORE) == 24


def test_the_output_may_not_be_the_data(command, expected):
    outcome = command("score --config run.yaml --output chats.jsonl")
    assert outcome.status == 1 and "a file that a dataset reads" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ModelParallelStrategy"])
def test_two_ranks_finish_what_one_began(command, expected, strategy):
    interrupt_after(command, 3)
    flags = ["--trainer.devices", "2", "--trainer.strategy", strategy]
    if strategy != "ddp":
        flags += ["--trainer.strategy.data_parallel_size", "2", "--trainer.strategy.tensor_parallel_size", "1"]
        flags += ["--data.context_parallel", "2"]
    assert on_ranks(main, SCORE.split() + flags, timeout=50) == [0, 0]
    assert read_scores()[1] == expected


def test_a_run_is_stopped_scored_and_goes_on_without_its_worst_rows_and_repeats_none(command, tiny_model, tmp_path):
    def rows_trained(*flags):
        with mock.patch.object(FineTuner, "_watch", autospec=True) as watch:
            assert command(" ".join(["fit --config run.yaml --ckpt_path last", *flags])).status == 0
        return [sample.row for call in watch.call_args_list for sample in call.args[-1].samples]

    write_chats(tmp_path / "chats.jsonl", 24)
    Path("datasets.yaml").write_text("datasets: {chats: {path: chats.jsonl}}")
    data = {"registry": "datasets.yaml", "mixture": "chats", "max_length": 128, "num_workers": 0}
    model = {"model_name_or_path": tiny_model("llama"), "learning_rate": 0.01}
    Path("run.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": {"accelerator": "cpu"}}))
    before = rows_trained("--trainer.max_steps 2")
    command(SCORE)
    untrained = read_scores()[0]
    assert command(f"{SCORE} --ckpt_path last").status == 0
    lines, _ = read_scores()
    assert sum(line["loss"] for line in lines) < sum(line["loss"] for line in untrained)
    Path("hurting.jsonl").write_text("".join(Path("scores.jsonl").read_text().splitlines(keepends=True)[:6]))
    Path("datasets.yaml").write_text("datasets: {chats: {path: chats.jsonl, exclude: hurting.jsonl}}")
    after = rows_trained("--data.on_changed_data continue")
    assert sorted(after) == sorted({line["row"] for line in lines[6:]} - set(before))
