"""Each answer is trained once, behind the prompt that inference gives. The oracle is `apply_chat_template`."""

import copy
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import tokenizers
import transformers

from mm_datamodule.encoding.encoder import EncodeOptions, load_encoder
from mm_datamodule.encoding.text.template import Template
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, Message
from tests.encoding.oracle import chat, data_of, encoder_of, labelled_texts, published_template
from tests.encoding.test_labels import chatml

SHARED = Path(__file__).parents[3] / "shared" / "data"
FILES = sorted([*SHARED.glob("chat-templates/*.jinja"), *SHARED.glob("published-configs/*/chat_template.*")])
NAMES = [path.stem if path.parent.name == "chat-templates" else path.parent.name for path in FILES]
TRAIN = EncodeOptions()
CALL = {"tool_calls": [{"type": "function", "id": "c0", "function": {"name": "look", "arguments": {"at": "cat"}}}]}
QUESTIONS = chat("one", "a cat", "two", "a dog", "three", "a cow", "four", "a hen", system="see")
AGENT = Conversation(
    (
        Message("user", ("one",)),
        Message("assistant", ("",), extras=CALL),
        Message("tool", ("red",), extras={"tool_call_id": "c0"}),
        Message("assistant", ("a cat",)),
    )
)
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"


def reasoned(row):
    """Give each answer a reasoning of its own."""
    messages = [
        replace(m, extras={**m.extras, "reasoning_content": f"idea {n}"}) if m.role == "assistant" else m
        for n, m in enumerate(row.messages)
    ]
    return replace(row, messages=tuple(messages))


def source_of(name):
    if name == "larger Gemma4":
        if "Gemma4" not in NAMES:
            pytest.skip("The published chat templates are not beside the checkout")
        start, opening, end = source_of("Gemma4").rpartition("{{- '<|turn>model\\n' -}}")
        return start + opening + "{%- if not enable_thinking -%}{{- " + repr(EMPTY_THOUGHT) + " -}}{%- endif -%}" + end
    path = FILES[NAMES.index(name)]
    return json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()


@cache
def encoder_for(source, train_on="assistant"):
    """Its tokenizer has the template's tokens, and merges two line breaks as the published ones do."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer({token: n for n, token in enumerate([*letters, "ĊĊ"])}, [("Ċ", "Ċ")])
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>", source))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = source.replace('strftime_now("%Y-%m-%d")', '"today"').replace("strftime_now", "no_date")
    return load_encoder(None, processor=tokenizer, train_on=train_on)


def samples_of(encoder, row, options=TRAIN):
    parts = encoder.parts(row, options)
    samples = [encoder.encode(part, options) for part in parts]
    assert encoder.measure(parts, options) == [sample.layout() for sample in samples]
    return samples


def trained(encoder, row):
    """Return each run of labels as the ids before it, and its text."""
    runs = []
    for sample in samples_of(encoder, row):
        ids = sample.tokens["input_ids"].tolist()
        runs += [(ids[:start], encoder.tokenizer.decode(ids[start:end])) for start, end in sample.layout().label_spans]
    return runs


def stock_prompt(tokenizer, messages, **variables):
    for content in (lambda text: text, lambda text: [{"type": "text", "text": text}]):
        turns = [{"role": m.role, "content": content(m.parts[0]), **m.extras} for m in messages]
        turns = [
            turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn for turn in turns
        ]
        try:
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **variables)
        except Exception:  # the template takes only lists of parts
            continue
        if messages[-1].parts[0] in text:
            return text
    raise AssertionError("The template takes neither form.")


@pytest.mark.parametrize("name", [*NAMES, "larger Gemma4"])
def test_the_tokens_before_each_answer_are_the_prompt_that_inference_gives(name):
    encoder, apart = encoder_for(source_of(name)), encoder_for(source_of(name), "each_answer")
    tokenizer, longer = encoder.tokenizer, replace(AGENT, messages=AGENT.messages + QUESTIONS.messages[3:5])
    calls_reason = replace(longer, messages=reasoned(longer).messages[:2] + longer.messages[2:])
    for row in (QUESTIONS, reasoned(QUESTIONS), AGENT, reasoned(AGENT), longer, reasoned(longer), calls_reason):
        try:
            expected = trained(apart, row)
        except BadSampleError:  # the template has no way to write reasoning, or tool calls
            assert row is not QUESTIONS
            with pytest.raises(BadSampleError, match=r"leaves out|rejects"):
                trained(encoder, row)
            continue
        places = [place for place, message in enumerate(row.messages) if message.role == "assistant"]
        for place, (ids, words), (_, alone) in zip(places, trained(encoder, row), expected, strict=True):
            thought = row.messages[place].extras.get("reasoning_content")
            modes = [{}, {"enable_thinking": True}] if row in (calls_reason, reasoned(row)) else [{}]
            prompts = [stock_prompt(tokenizer, row.messages[:place], **mode) for mode in modes]
            if name == "glm4moe":  # this stand-in does not stop at the next turn, so it gets an end added
                ids = [number for number in ids if number != tokenizer.eos_token_id]
            assert ids in [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
            assert words == alone
            assert (thought or "") in words
            assert row.messages[place].parts[0] in words


@pytest.mark.parametrize(
    ("name", "row", "count"),
    [
        ("qwen3", reasoned(QUESTIONS), 4),
        ("qwen3", reasoned(AGENT), 1),
        ("qwen3_5_nothink", reasoned(AGENT), 1),
        ("qwen2_5", QUESTIONS, 1),
        ("glm4moe", QUESTIONS, 1),
        ("phi3_5", QUESTIONS, 1),
    ],
)
def test_a_row_stays_one_sample_where_both_ways_of_writing_agree(name, row, count):
    assert len(samples_of(encoder_for(published_template(name)), row)) == count


def test_a_thought_that_the_prompt_opens_is_closed_once():
    encoder = encoder_for(chatml().replace("assistant\\n'", "assistant\\n<think>\\n'"))
    runs = trained(encoder, chat("one", "a cat", "two", "<think>red</think> a dog"))
    assert [words for _, words in runs] == ["\n</think>\n\na cat<|im_end|>", "red</think> a dog<|im_end|>"]
    assert all(encoder.tokenizer.decode(ids).endswith("assistant\n<think>\n") for ids, _ in runs)


@pytest.mark.parametrize("settings", [{}, {"share_prefixes": True}, {"batching": "stream", "samples_per_epoch": 1}])
def test_by_default_every_answer_is_trained_with_its_reasoning(tmp_path, caplog, settings):
    turns = [{"role": m.role, "content": m.parts[0], **m.extras} for m in reasoned(QUESTIONS).messages]
    tokenizer = encoder_of("qwen2").processor
    labels = [
        label
        for batch in data_of(tmp_path, tokenizer, [{"messages": turns}], settings=settings).train_dataloader()
        for label in batch["labels"].flatten().tolist()
        if label != -100
    ]
    assert sorted(re.findall(r"idea (\d)", tokenizer.decode(labels))) == ["2", "4", "6", "8"]
    assert "reasoning" not in caplog.text


def test_what_cannot_be_split_is_refused_rather_than_trained_without_its_reasoning():
    row, tokenizer = reasoned(QUESTIONS), encoder_of("qwen2").processor
    with pytest.raises(BadSampleError, match="Leave train_on out"):
        load_encoder(None, processor=tokenizer, train_on="all").encode(row, TRAIN)
    with pytest.raises(BadSampleError, match="last_answer"):
        encoder_of("qwen2").parts(replace(row, others=(QUESTIONS,)), TRAIN)
    last = load_encoder(None, processor=tokenizer, train_on="last_answer")
    chosen, _ = samples_of(last, replace(row, others=(QUESTIONS,)))
    assert labelled_texts(tokenizer, chosen) == ["<think>\nidea 8\n</think>\n\na hen<|im_end|>"]


def test_a_row_that_stays_whole_is_rendered_once(monkeypatch):
    encoder, renders, render = encoder_of("gemma3"), [], Template.render
    encoder.measure([QUESTIONS], TRAIN)
    monkeypatch.setattr(Template, "render", lambda *args, **kwargs: renders.append(1) or render(*args, **kwargs))
    encoder.measure(encoder.parts(copy.copy(QUESTIONS), TRAIN), TRAIN)
    assert len(renders) == 1


def test_turns_that_are_cut_away_are_not_rendered_for_each_answer(monkeypatch):
    encoder, rendered, render = encoder_of("qwen2"), [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda *args, **kwargs: rendered.append(len(args[1])) or render(*args, **kwargs)
    )
    options, costs = EncodeOptions(max_length=200), []
    for turns in (200, 400):
        encoder.measure(encoder.parts(reasoned(chat(*["a question", "an answer"] * turns)), options), options)
        costs.append(sum(rendered) - sum(costs))
    assert costs[1] < 2 * costs[0]


def test_an_answer_that_fits_once_earlier_reasoning_is_dropped_is_not_taken_for_cut_away():
    step = replace(AGENT.messages[1], extras={**CALL, "reasoning_content": "hm " * 200}), AGENT.messages[2]
    messages = AGENT.messages[0], *step * 4, AGENT.messages[3], *chat(*["a question", "an answer"] * 30).messages
    encoder, options = encoder_of("qwen2"), EncodeOptions(max_length=400)
    parts = encoder.parts(Conversation(messages), options)
    fitting = [
        [layout if layout.label_spans[0][0] < 400 else None for layout in layouts]
        for layouts in (encoder.measure(parts, options), [encoder.encode(part, TRAIN).layout() for part in parts])
    ]
    assert fitting[0] == fitting[1]
    assert [bool(fitting[0][place]) for place in (0, 4, 5, -1)] == [True, False, True, False]


@pytest.mark.parametrize("settings", [{}, {"share_prefixes": True}])
def test_a_longer_max_length_trains_the_answers_that_a_shorter_one_cut_away(tmp_path, settings):
    tokenizer, long = encoder_of("qwen2").processor, reasoned(chat(*["one", "a cat"] * 30))
    rows = [{"messages": [{"role": m.role, "content": m.parts[0], **m.extras} for m in long.messages]}]
    counts = []
    for max_length in (100, 2000):
        data = data_of(tmp_path, tokenizer, rows, max_length, settings | {"overlong": "drop", "cache_dir": tmp_path})
        labels = [batch["labels"][batch["labels"] != -100].tolist() for batch in data.train_dataloader()]
        counts.append(sum(tokenizer.decode(ids).count("idea") for ids in labels))
    assert 0 < counts[0] < counts[1] == 30


def test_a_final_answer_follows_the_reasoning_of_the_calls_that_the_template_then_drops():
    encoder = encoder_for(published_template("gptoss"))
    (_, call), (ids, answer) = trained(encoder, reasoned(AGENT))
    assert "idea 1" in call
    assert "idea 1" in encoder.tokenizer.decode(ids)
    assert answer.endswith("idea 3<|end|><|start|>assistant<|channel|>final<|message|>a cat<|return|>")
