"""Rated answers in batches, against each answer on its own as a supervised row."""

import math
from functools import partial

import pytest
import torch

from mm_datamodule import (
    batch_loss,
    inspect_data,
    sample_log_probs,
    show_sample,
    use_packed_attention,
)
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.errors import ConfigError
from tests import tiny
from tests.rows import chat, rated_rows, write_rows

ASKED = [{"role": "user", "content": "a cat"}]
GOOD = {"prompt": "a cat", "completions": ["sits", "runs"], "rewards": [1, -0.5]}


@pytest.fixture
def data_of(lenient_data):
    return partial(lenient_data, objective="rated")


def epoch_of(data):
    return [(batch, data.batch_info(number)) for number, batch in enumerate(data.train_dataloader())]


def samples_of(data):
    return sorted((one for _, info in epoch_of(data) for one in info.samples), key=lambda one: (one.index, one.part))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2_vl", {}), ("qwen2_vl", {"share_prefixes": True}), ("qwen2_vl", {"batching": "bucket"}), ("gemma3", {})],
)
@torch.no_grad()
def test_each_answer_has_its_reward_and_the_log_probability_that_it_has_alone(data_of, tmp_path, family, settings):
    rows, model = rated_rows(tmp_path, 7), tiny.build(family)[0].eval()
    apart = [chat(row["prompt"], answer, row["images"]) for row in rows for answer in row["completions"]]
    alone = {}
    for batch, info in epoch_of(data_of(apart, family, objective="sft", batching="pad")):
        del batch["num_items_in_batch"]
        alone[info.samples[0].index] = -float(model(**batch).loss) * info.label_tokens
    use_packed_attention(model)
    found = {}
    for batch, info in epoch_of(data_of(rows, family, **settings)):
        numbers = list(dict.fromkeys(sample.index for sample in info.samples))
        expected = [(group, reward) for group, number in enumerate(numbers) for reward in rows[number]["rewards"]]
        assert [(sample.group, sample.reward) for sample in info.samples] == expected
        for sample, value in zip(info.samples, sample_log_probs(model, batch, info), strict=True):
            found[sample.index, sample.part] = float(value)
    assert [found[key] for key in sorted(found)] == pytest.approx([alone[key] for key in sorted(alone)], rel=1e-4)


def test_a_rows_prompt_and_image_are_in_the_batch_once(data_of, tmp_path):
    [row] = rated_rows(tmp_path, 1)
    [(batch, info)] = epoch_of(data_of([row | {"completions": ["red", "blue"] * 4, "rewards": [1, 0] * 4}]))
    assert len(info.samples) == 8
    assert len(batch["image_grid_thw"]) == 1
    assert [sample.tokens - sample.shared_tokens - sample.label_tokens for sample in info.samples[1:]] == [2] * 7


def test_a_row_that_comes_twice_in_a_micro_batch_is_two_groups(data_of, tmp_path):
    [(_, info)] = epoch_of(data_of(write_rows(tmp_path / "one.jsonl", [GOOD]) + "*2"))
    assert [sample.group for sample in info.samples] == [0, 0, 1, 1]


def test_the_divisor_counts_the_answers_of_the_whole_step_on_any_number_of_ranks(data_of, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", rated_rows(tmp_path, 14))
    ranks = [epoch_of(data_of(path, max_length=128, global_batch_size=4, data_parallel=(rank, 2))) for rank in (0, 1)]
    assert len(ranks[0]) > 2
    for start in range(0, len(ranks[0]), 2):
        infos = [info for own in ranks for _, info in own[start : start + 2]]
        assert {info.divisor for info in infos} == {sum(len(info.samples) for info in infos) / 4}


def test_unpaired_rows_have_rewards_of_1_and_0_and_only_their_last_answer_is_labelled(data_of, tmp_path):
    answer, earlier = [{"role": "assistant", "content": "sits"}], chat("a dog", "runs under a tree")["messages"]
    rows = [
        {"prompt": "a cat", "completion": "sits", "label": True},
        {"prompt": ASKED, "completion": answer, "label": False},
        {"messages": earlier + ASKED + answer, "label": 0},
        {"instruction": "a cat", "output": "sits", "kto_tag": "true"},
        {"prompt": ASKED, "completions": [answer], "rewards": ["-2.5"], "label": "made up"},
    ]
    samples = samples_of(data_of(rows))
    assert [sample.reward for sample in samples] == [1, 0, 0, 1, -2.5]
    assert len({sample.label_tokens for sample in samples}) == 1


def test_llama_factorys_kto_tag_is_the_reward_and_is_refused_as_supervised_data(data_of, tmp_path):
    path = write_rows(tmp_path / "kto.jsonl", [chat("a cat", "sits") | {"liked": liked} for liked in (False, True)])
    entry = {"file_name": path, "formatting": "sharegpt", "columns": {"messages": "messages", "kto_tag": "liked"}}
    assert [sample.reward for sample in samples_of(data_of("kto", registry={"kto": entry}))] == [0, 1]
    with pytest.raises(ConfigError, match=r'objective="rated".*filters: \{liked: true\}'):
        data_of("kto", registry={"kto": entry}, objective="sft").setup()


def test_a_row_whose_rewards_do_not_fit_is_bad(data_of):
    faults = {
        "has no reward": {"rewards": None},
        "has null, and a reward must be a finite number": {"rewards": [1, None]},
        "'inf', and a reward must be a finite number": {"rewards": [1, str(math.inf)]},
        "2 answers and 3 rewards": {"rewards": [1, 2, 3]},
        "its answer 2 is empty": {"completions": ["sits", ""]},
        "no prompt": {"prompt": chat("a cat", "sits")["messages"]},
        "not true or false": {"rewards": None, "label": 3},
        "9 answers take": {"completions": ["a big red dog " * 8] * 9, "rewards": [0] * 9},
    }
    data = data_of([GOOD, *(GOOD | change for change in faults.values())], max_length=128)
    rows = imagined_run(data).split("train").index.bad_rows()
    assert [row.cause for text, row in zip(faults, rows, strict=True) if text not in row.cause] == []
    assert [sample.index for sample in samples_of(data)] == [0, 0]
    assert inspect_data(data).datasets[0].samples == 1


def test_a_rows_id_covers_its_answers_and_rewards_and_show_prints_it(data_of):
    changes = [{}, {"rewards": [1.0, -0.5], "note": 1}, {"rewards": [1, 0]}, {"completions": ["sits", "sits"]}]
    data = data_of([GOOD | change for change in changes])
    ids = [sample.id for sample in samples_of(data)[::2]]
    assert ids[0] == ids[1] and len(set(ids)) == 3
    shown = repr(show_sample(data, 3))
    assert f"id {ids[2]}" in shown and "Reward: 0." in shown


def test_a_loss_that_passes_over_the_rewards_or_the_weights_is_refused(data_of):
    data, model = data_of([GOOD | {"loss_weight": 2}]), tiny.build("qwen2_vl")[0]
    use_packed_attention(model)
    [(batch, info)] = epoch_of(data)
    with pytest.raises(ConfigError, match='objective="rated"'):
        batch_loss(model, batch, info)
    with pytest.raises(ConfigError, match='objective="rated"'):
        info.use.check()
    sample_log_probs(model, batch, info)
    with pytest.raises(ConfigError, match="sample_weights"):
        info.use.check()
    assert info.sample_weights().tolist() == [2, 2]
    info.use.check()


def test_any_rated_row_serves_as_a_prompt(data_of, tmp_path):
    rows = [GOOD, {"prompt": "a cat", "completion": "sits", "label": False}, {"prompt": "a cat"}]
    data = data_of([GOOD], predict_mixture=write_rows(tmp_path / "asked.jsonl", rows))
    prompts = [ids for batch in data.predict_dataloader() for ids in batch["input_ids"].tolist()]
    assert prompts == prompts[:1] * 3
