"""train_on="each_answer", against the usual cure: one copy of the conversation for each answer, with "last_answer"."""

import copy
import random
import re
from collections import Counter

import pytest

from mm_datamodule import MultimodalDataModule, inspect_data, show_sample, show_step
from mm_datamodule.errors import DataError
from tests import tiny
from tests.encoding.oracle import published_template
from tests.media_files import write_image
from tests.rows import sentence, write_rows


def conversation(rng, turns, reasoning=None):
    messages = []
    for _ in range(turns):
        answer = {"role": "assistant", "content": sentence(rng, 2, 6)}
        if reasoning == "inline":
            answer["content"] = f"<think>\n{sentence(rng, 5, 12)}\n</think>\n\n{answer['content']}"
        elif reasoning:
            answer["reasoning_content"] = sentence(rng, 5, 12)
        messages += [{"role": "user", "content": sentence(rng, 2, 6)}, answer]
    return {"messages": messages}


def one_row_an_answer(rows):
    return [
        {"messages": row["messages"][: place + 1]}
        for row in rows
        for place, message in enumerate(row["messages"])
        if message["role"] == "assistant" and message.get("loss", True)
    ]


@pytest.fixture
def data_of(tmp_path, tiny_model):
    def build(rows, family="qwen2", **settings):
        usual = {"max_length": 2048, "num_workers": 0, "train_on": "each_answer", "max_bad_fraction": 1} | settings
        usual.setdefault("mixture", write_rows(tmp_path / f"{usual['train_on']}.jsonl", rows))
        return MultimodalDataModule(tiny_model(family), **usual)

    return build


def samples_in(data, loader=None):
    """Each sample's info, tokens and labels. A tree's samples are put together again."""
    samples = []
    for number, batch in enumerate(loader or data.train_dataloader()):
        start, ids = 0, []
        for place, info in enumerate(data.batch_info(number).samples):
            own = info.tokens - info.shared_tokens
            row, start = (0, start) if "position_ids" in batch else (place, 0)
            ids = ids[: info.shared_tokens] + batch["input_ids"][row, start : start + own].tolist()
            labels = [-100] * info.shared_tokens + batch["labels"][row, start : start + own].tolist()
            samples.append((info, tuple(ids), tuple(labels)))
            start += own
    return samples


def trained(data):
    return Counter(sample[1:] for sample in samples_in(data))


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [
        ("qwen3", "inline"),
        ("qwen3", "field"),
        ("qwen3_5_think", "field"),
        ("qwen3_6", "field"),
        ("glm4moe", "field"),
        ("lfm2", None),
        ("gptoss", None),
        ("qwen2_5", None),
        ("llama3_1", None),
        ("phi3_5", None),
    ],
)
def test_it_equals_a_last_answer_row_for_each_answer_and_computes_the_history_once(
    data_of, caplog, template, reasoning
):
    rng = random.Random(0)
    rows = [conversation(rng, turns, reasoning) for turns in (1, 2, 5)]
    source = re.sub(r"strftime_now\(.*?\)", '"today"', published_template(template))
    tokenizer = copy.deepcopy(tiny.build("qwen2")[1])
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<\|\w+\|>", source))), special_tokens=True
    )  # as its own model has them
    settings = {"chat_template": source, "processor": tokenizer, "max_length": 8192}
    expected = trained(data_of(rows, **settings))
    end = tokenizer.eos_token if template == "glm4moe" else ""  # its template ends no answer, so the encoder does
    written = [
        tokenizer.apply_chat_template(row["messages"], chat_template=source, tokenize=False) + end
        for row in one_row_an_answer(rows)
    ]
    written = [re.sub(r"(?<!<sop>)(?=<\|user\|>)", end, text) for text in written]
    assert sorted(tokenizer.decode(ids) for ids, _ in expected.elements()) == sorted(written)
    copied = trained(data_of(one_row_an_answer(rows), train_on="last_answer", **settings))
    assert copied == expected
    labelled = [tokenizer.decode([label for label in labels if label >= 0]) for _, labels in expected]
    for answer in (row["messages"][-1] for row in one_row_an_answer(rows)):
        thought = answer.get("reasoning_content", "")
        assert any(thought in text and answer["content"] in text for text in labelled)
    samples = samples_in(data_of(rows, share_prefixes=True, **settings))
    assert Counter(sample[1:] for sample in samples) == expected
    distinct = {(info.index, ids[:end]) for info, ids, _ in samples for end in range(1, len(ids) + 1)}
    assert sum(info.tokens - info.shared_tokens for info, _, _ in samples) <= len(distinct) + len(samples)
    assert "drops the reasoning" not in caplog.text


@pytest.mark.parametrize("batching", ["pad", "bucket", "stream"])
def test_every_batching_gives_the_trained_answers_and_no_others(data_of, batching):
    rng = random.Random(0)
    rows = [conversation(rng, turns, "inline") for turns in (3, 4)]
    rows[0]["messages"][3]["loss"] = False
    rows[1]["messages"].append({"role": "user", "content": "and then"})
    expected = trained(data_of(one_row_an_answer(rows), train_on="last_answer"))
    assert trained(data_of(rows, batching=batching, micro_batch_size=2)) == expected and expected.total() == 6


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_answers_past_max_length_are_lost_as_in_a_cut_and_a_bad_turn_costs_the_row(data_of, batching):
    rng = random.Random(0)
    rows = [conversation(rng, 12), conversation(rng, 2), conversation(rng, 2)]
    rows[2]["messages"][2]["content"] = [{"type": "image", "image": "missing.png"}]
    expected = trained(data_of(one_row_an_answer(rows[:2]), "qwen2_vl", train_on="last_answer", max_length=100))
    data = data_of(rows, "qwen2_vl", max_length=100, batching=batching)
    assert 3 < expected.total() < 14 and len(samples_in(data)) == expected.total()
    if batching == "pack":
        [figures] = inspect_data(data).datasets
        assert (figures.rows, figures.cut, figures.bad, figures.samples) == (3, 1, 1, expected.total())
    with pytest.raises(DataError, match="row 1: the sample has"):
        samples_in(data_of(rows, "qwen2_vl", max_length=100, batching=batching, overlong="raise"))


def test_an_image_that_comes_in_a_later_turn_leaves_the_first_one_shared(tmp_path, data_of):
    row = conversation(random.Random(0), 3) | {"images": ["0.png", "2.png"]}
    for place in (0, 2):
        write_image(tmp_path / f"{place}.png", seed=place)
        row["messages"][place]["content"] += "<image>"
    [batch] = data_of([row], "qwen2_vl", share_prefixes=True).train_dataloader()
    assert len(batch["image_grid_thw"]) == 2


def test_a_conversation_is_wholly_in_training_or_in_validation(data_of):
    rng = random.Random(0)
    data = data_of([conversation(rng, 3) for _ in range(20)], val_fraction=0.3)
    train, val = (Counter(info.index for info, _, _ in samples_in(data, one)) for one in (None, data.val_dataloader()))
    assert 3 <= len(val) <= 9 and not train & val and train + val == dict.fromkeys(range(20), 3)


def test_weights_share_out_answers(tmp_path, data_of):
    rng = random.Random(0)
    turns = {"long": 4, "short": 1}
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", [conversation(rng, n)] * 10) for name, n in turns.items()}
    registry = {"datasets": {name: {"path": path} for name, path in paths.items()}}
    data = data_of([], registry=registry, mixture={"long": 1, "short": 1})
    assert Counter(info.dataset for info, _, _ in samples_in(data)) == {"long": 25, "short": 25}
    assert [figures.repeats for figures in inspect_data(data).datasets] == [25 / 40, 25 / 10]


def test_show_gives_every_sample_of_a_row_and_a_step_says_which_it_has(data_of):
    data = data_of([conversation(random.Random(0), 3, "inline")])
    shown = show_sample(data, 1)
    assert [one.tokens for one in (shown, *shown.later)] == sorted(len(ids) for _, ids, _ in samples_in(data))
    assert str(shown).count("<think>") == 3 and "sample 3 of 3" in str(shown)
    step = show_step(data, 0, pack=0)
    assert [(row.part, row.tokens) for row in step.rows] == [(one.part, one.tokens) for one in step.samples]
    assert sorted(row.part for row in step.rows) == [0, 1, 2]
