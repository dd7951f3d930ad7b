"""Long conversations and long texts cost no more than what is kept of them, and come out exactly."""

import copy
import random
from dataclasses import replace

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from mm_datamodule.encoding.encoder import EncodeOptions, load_encoder
from mm_datamodule.encoding.media import items as media
from mm_datamodule.encoding.text import answers
from mm_datamodule.encoding.text.template import Template
from mm_datamodule.encoding.text.tokens import TextTokenizer
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import Conversation, Message
from tests import rows, tiny
from tests.encoding.oracle import (
    chat,
    data_of,
    encoder_of,
    first_batch,
    image,
    labelled_texts,
    published_template,
    stock_fields,
    video,
)
from tests.media_files import write_image

TRAIN = EncodeOptions()
CALL = {"tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}]}


def long_conversation(kind, turns):
    messages = []
    for n in range(turns):
        if kind == "agent" and n % 5:
            messages.append(Message("tool", (f"red {n}",)))
        else:
            messages.append(Message("user", (f"question {n}",), loss=kind != "unlabelled questions"))
        if kind == "agent" and n % 5 < 4:
            messages.append(Message("assistant", (), extras=CALL | {"reasoning_content": f"see {n}"}))
        else:
            messages.append(Message("assistant", (f"<think>see {n}</think>" * (kind == "thinking") + f"answer {n}",)))
    return Conversation(tuple(messages))


def spy(monkeypatch, owner, name, size):
    sizes, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **more: sizes.append(size(*args)) or original(*args, **more))
    return sizes


@pytest.mark.parametrize("kind", ["plain", "thinking", "agent", "unlabelled questions"])
def test_rendering_grows_linearly_with_the_turns(monkeypatch, kind):
    train_on = "all" if kind == "unlabelled questions" else "assistant"
    encoder = load_encoder(None, processor=encoder_of("qwen2").processor, train_on=train_on)
    rendered = spy(monkeypatch, Template, "render", lambda _, messages, prompt: len(messages))
    work = []
    for turns in (50, 200):
        rendered.clear()
        sample = encoder.encode(long_conversation(kind, turns), TRAIN)
        work.append(sum(rendered))
    assert work[1] < 4.5 * work[0]
    labelled = labelled_texts(encoder.tokenizer, sample)
    if train_on == "all":
        assert labelled[1:-1] == [
            f"<|im_end|>\n<|im_start|>assistant\nanswer {n}<|im_end|>\n<|im_start|>user\n" for n in range(199)
        ]
    else:
        assert (len(labelled), labelled[4:190:5]) == (200, [f"answer {n}<|im_end|>" for n in range(4, 190, 5)])


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen3", "thinking"), ("qwen3", "agent"), ("gptoss", "agent"), ("llama3_1", "plain"), ("gemma3", "plain")],
)
def test_excerpts_find_the_answers_that_whole_prefixes_find(monkeypatch, name, kind):
    tokenizer = copy.deepcopy(encoder_of("llama").processor)
    markers = "<|im_start|> <|im_end|> <|start|> <|end|> <|message|> <|channel|> <|call|> <|return|> <end_of_turn>"
    tokenizer.add_tokens(markers.split(), special_tokens=True)
    row, layouts = long_conversation(kind, 35), []
    monkeypatch.setattr(answers, "_MOST_ANSWERS_WITHOUT_EXCERPTS", 30)
    for _ in range(2):
        encoder = load_encoder(None, processor=tokenizer, chat_template=published_template(name))
        layouts.append(encoder.encode(row, TRAIN).layout())
        monkeypatch.undo()
        monkeypatch.setattr(answers, "_EXCERPT", 1000)
    assert layouts[0] == layouts[1]


def test_a_template_that_numbers_its_turns_is_labelled_up_to_a_limit():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    encoder = load_encoder(None, processor=encoder_of("qwen2").processor, chat_template=template)
    labelled = labelled_texts(encoder.tokenizer, encoder.encode(long_conversation("plain", 30), TRAIN))
    assert [text.partition("answer ")[2] for text in labelled] == [f"{n}<|im_end|>" for n in range(30)]
    with pytest.raises(BadSampleError, match="at most 500 can be labelled"):
        encoder.encode(long_conversation("plain", 501), TRAIN)


def test_a_dropped_tool_call_is_found_among_many():
    template = tiny.REASONING_TEMPLATE.replace(
        "message.tool_calls or []", "(loop.index != 14 and message.tool_calls) or []"
    )
    encoder = load_encoder(None, processor=encoder_of("qwen2").processor, chat_template=template)
    with pytest.raises(BadSampleError, match="tool_calls of message 14"):
        encoder.encode(long_conversation("agent", 10), TRAIN)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "smolvlm", "gemma3"])
def test_encoding_with_a_cut_equals_cutting_the_whole(family):
    encoder, clip = encoder_of(family), [video(64, 64, fps=0.7)] * ("video" in tiny.KINDS[family])
    row = chat([image(40, 50), "one"], "a cat", [image(60, 30), "two"], "a dog", [*clip, image(33, 33)], "yes")
    options = replace(TRAIN, video=replace(TRAIN.video, max_frames=2))
    whole = encoder.encode(row, options)
    for length in sorted(
        {1, len(whole), *(edge + step for m in whole.media for edge in (m.start, m.end) for step in (-1, 1))}
    ):
        cut, expected = encoder.encode(row, options, length), whole.cut(length)
        assert cut.layout() == expected.layout()
        assert all(values.equal(expected.tokens[name]) for name, values in cut.tokens.items())
        for ours, theirs in zip(cut.media, expected.media, strict=True):
            assert all(ours.tensors[name].equal(values) for name, values in theirs.tensors.items())


def test_media_that_the_cut_removes_are_not_decoded(tmp_path, monkeypatch):
    write_image(tmp_path / "a.png", 112, 112)
    turn = rows.chat("what?", "a cat", ["a.png"])
    data = data_of(
        tmp_path,
        tiny.build("qwen2_vl")[1],
        [{key: value * 100 for key, value in turn.items()}],
        100,
        {"max_bad_fraction": 1},
    )
    decoded = spy(monkeypatch, media, "load_image", lambda *_: 1)
    assert len(first_batch(data)["image_grid_thw"]) == len(decoded) == 2


def words(count):
    return " ".join(random.Random(0).choices([*tiny.WORDS.split(), "猫🐈", "<|im_start|>", "1234", "\n\n"], k=count))


def test_a_huge_row_is_tokenised_only_as_far_as_needed(tmp_path, monkeypatch):
    tokenizer, text = encoder_of("qwen2").processor, words(1000) * 1000
    read = spy(monkeypatch, TextTokenizer, "encode", lambda _, texts: sum(map(len, texts)))
    batch = first_batch(data_of(tmp_path, tokenizer, [{"text": text}], 500, {"overlong": "truncate"}))
    assert max(read) < len(text) / 10
    assert batch["input_ids"][0].tolist() == tokenizer(text[:9000], split_special_tokens=True).input_ids[:500]


def test_a_long_rows_layout_is_exact_up_to_a_point_and_estimated_past_it():
    encoder, text = encoder_of("qwen2_vl"), words(9000).replace("<|im_start|>", "")
    row = chat([image(60, 60), text], text, [text, image(30, 30)], text)
    exact = encoder.encode(row, TRAIN)
    assert exact.tokens["input_ids"].equal(stock_fields(encoder.processor, row)["input_ids"][0])
    kept = exact.layout().label_spans[0][0] + 50
    [layout] = encoder.measure([row], replace(TRAIN, exact_tokens=kept))
    assert (layout.label_spans[0][0], layout.media_spans[0]) == (kept - 50, exact.layout().media_spans[0])
    assert layout != exact.layout()
    assert layout.length == pytest.approx(len(exact), rel=0.05)
    assert all(
        values.equal(exact.cut(kept).tokens[name]) for name, values in encoder.encode(row, TRAIN, kept).tokens.items()
    )


def test_a_word_that_is_split_as_a_whole_is_read_to_its_end_or_refused():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("a", -9.0), ("aaa", -1.0), ("b", -1.0)], 0))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="<unk>")
    encoder, text = load_encoder(None, processor=tokenizer), "a" * 70_002 + " b" * 50_000
    row = Conversation((Message("assistant", (text,)),), plain=True)
    assert encoder.encode(row, TRAIN, 10).tokens["input_ids"].tolist() == tokenizer(text).input_ids[:10]
    with pytest.raises(BadSampleError, match=r"limits\.max_tokenised_characters is 68,000"):
        encoder.encode(row, replace(TRAIN, limits=Limits(max_tokenised_characters=68_000)), 10)
