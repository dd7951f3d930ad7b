"""Which tokens carry loss, under templates of all habits, and that users' text stays text."""

import json
import re
import sys
from dataclasses import replace

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from mm_datamodule.encoding.encoder import EncodeOptions, load_encoder
from mm_datamodule.encoding.text.template import Template
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.conversation import Conversation, EncodedRow, Message
from tests import tiny
from tests.encoding.oracle import (
    END_OF_TURN,
    chat,
    encoder_of,
    image,
    labelled_texts,
    stock_fields,
)

TRAIN, PREDICT = EncodeOptions(), EncodeOptions(prompt_only=True)
AS_TEXT = EncodeOptions(special_tokens="none")
TWO_TURNS = chat("one", "a cat", "two", "a dog")
CALL = {"tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}]}
WITH_TOOL = Conversation(
    (
        Message("user", ("one",)),
        Message("assistant", (), extras=CALL),
        Message("tool", ("red",)),
        Message("assistant", ("a red cat",), extras={"reasoning_content": "see"}),
    ),
    tools=({"type": "function", "function": {"name": "look"}},),
)


def chatml(content="message.content", end="<|im_end|>", condition="true", last=""):
    turn = "<|im_start|>{{ message.role + '\\n' }}{{ " + content + " }}" + end + "{{ '\\n' }}"
    prompt = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% else %}" + last + "{% endif %}"
    return "{% for message in messages if " + condition + " %}" + turn + "{% endfor %}" + prompt


def encoder_with(family="qwen2", **settings):
    return load_encoder(None, processor=encoder_of(family).processor, **settings)


def labels_of(encoder, row, options=TRAIN):
    sample = encoder.encode(row, options)
    assert encoder.measure([row, row], options) == [sample.layout()] * 2
    return labelled_texts(encoder.tokenizer, sample)


def text_of(encoder, row, options=TRAIN):
    return encoder.tokenizer.decode(encoder.encode(row, options).tokens["input_ids"])


def without_loss(row, index):
    return replace(row, messages=tuple(replace(m, loss=n != index) for n, m in enumerate(row.messages)))


def test_the_published_smollm2_template_labels_an_end_of_turn_token_that_is_also_its_padding():
    encoder = load_encoder("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert encoder.tokenizer.pad_token == "<|im_end|>"
    assert labels_of(encoder, TWO_TURNS) == ["a cat<|im_end|>", "a dog<|im_end|>"]
    expected = stock_fields(encoder.processor, TWO_TURNS)["input_ids"][0]
    assert encoder.encode(TWO_TURNS, TRAIN).tokens["input_ids"].equal(expected)


def test_tool_calls_are_labelled_and_tool_results_are_not():
    encoder = encoder_of("qwen2")
    call = '<tool_call>look {"at": "cat"}</tool_call><|im_end|>'
    assert labels_of(encoder, WITH_TOOL) == [call, "<think>\nsee\n</think>\n\na red cat<|im_end|>"]
    assert text_of(encoder, WITH_TOOL) == encoder.tokenizer.decode(
        stock_fields(encoder.processor, WITH_TOOL)["input_ids"][0]
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(chatml(last="<|endoftext|>"), ["a cat<|im_end|>", "a dog<|im_end|>"], id="ends the whole text"),
        pytest.param(chatml(end="<|endoftext|><|im_end|>"), None, id="closes with two tokens"),
        pytest.param(chatml(end=" END"), ["a cat END", "a dog END"], id="closes with plain text"),
        pytest.param(
            chatml("message.content | replace('a', 'the')"), ["the cthet<|im_end|>", "the dog<|im_end|>"], id="edits"
        ),
        pytest.param(chatml().partition("{% if add")[0], ["a cat<|im_end|>", "a dog<|im_end|>"], id="has no prompt"),
        pytest.param(
            chatml("('[' ~ messages | length ~ ']' if loop.first else '') + message.content"),
            ["a cat<|im_end|>", "a dog<|im_end|>"],
            id="rewrites the first turn",
        ),
    ],
)
def test_answers_are_found_under_a_template_that(template, expected):
    expected = expected or ["a cat<|endoftext|><|im_end|>", "a dog<|endoftext|><|im_end|>"]
    assert labels_of(encoder_with(chat_template=template), TWO_TURNS) == expected


def test_a_row_of_a_known_shape_is_rendered_once(monkeypatch):
    encoder, renders, render = encoder_with("gemma3"), [], Template.render
    encoder.measure([TWO_TURNS], TRAIN)
    monkeypatch.setattr(Template, "render", lambda *args, **kwargs: renders.append(1) or render(*args, **kwargs))
    encoder.measure([chat(" this is trimmed ", "yes\n", "and", "this")], TRAIN)
    assert len(renders) == 1


def test_train_on_and_loss_false_choose_the_turns():
    assert labels_of(encoder_with(train_on="last_answer"), TWO_TURNS) == ["a dog<|im_end|>"]
    assert labels_of(encoder_with(), without_loss(TWO_TURNS, 3)) == ["a cat<|im_end|>"]
    everything = encoder_with(train_on="all")
    whole = text_of(everything, TWO_TURNS).removeprefix("<|im_start|>")
    assert labels_of(everything, TWO_TURNS) == [whole]
    assert labels_of(everything, without_loss(TWO_TURNS, 1)) == whole.split("a cat<|im_end|>")
    assert labels_of(everything, without_loss(TWO_TURNS, 2)) == whole.split("two")
    with pytest.raises(
        ConfigError, match="train_on must be one of 'assistant', 'last_answer', 'each_answer', 'all', not 'user'"
    ):
        encoder_with(train_on="user")


def test_media_tokens_are_never_labelled():
    assert labels_of(encoder_of("qwen2_vl"), chat("hello", ["this ", image(9, 9), " one"])) == [
        "this ",
        " one<|im_end|>",
    ]
    assert "vision" not in "".join(labels_of(encoder_with("qwen2_vl", train_on="all"), chat([image(9, 9)], "yes")))


@pytest.mark.parametrize("family", ["llama", "llava", "gemma3"])
def test_plain_text_is_all_labelled_between_one_bos_and_an_eos(family):
    encoder = encoder_of(family)
    row = Conversation((Message("user", ("a red cat",)),), plain=True)
    bos, eos = encoder.tokenizer.bos_token, encoder.tokenizer.eos_token
    assert text_of(encoder, row) == f"{bos}a red cat{eos}"
    assert labels_of(encoder, row) == [f"a red cat{eos}"]
    assert text_of(encoder, row, PREDICT) == f"{bos}a red cat"
    assert text_of(encoder, TWO_TURNS).count(bos) == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("one"), "no answer"),
        (chat("one", " "), "each is empty or has loss: false"),
        (without_loss(chat("one", "two"), 1), "each is empty or has loss: false"),
        (chat("one", "two \ud83d"), "not valid Unicode"),
        (chat([image(9, 9)], "two"), "has image input, but this model's processor takes text alone"),
        (Conversation((Message("user", ("a",)), *chat("b", "c").messages)), "rejects the conversation: Roles must alt"),
        (Conversation((Message("user", (" ",)),), plain=True), "empty"),
        (EncodedRow({"input_ids": [1, 2], "labels": [1, -100]}), "no token to train on"),
    ],
)
def test_a_bad_row_is_named_and_leaves_its_neighbours_alone(row, cause):
    encoder = encoder_of("mistral")
    before, error, after = encoder.measure([TWO_TURNS, row, chat("a", "b")], TRAIN)
    assert isinstance(error, BadSampleError)
    assert cause in str(error)
    assert [before, after] == [encoder.encode(good, TRAIN).layout() for good in (TWO_TURNS, chat("a", "b"))]
    with pytest.raises(BadSampleError, match=cause):
        encoder.encode(row, TRAIN)


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (chatml(condition="message.role != 'system'"), chat("a", "b", system="c"), r"text of message 1 \(system\)"),
        (chatml(), WITH_TOOL, "the row's tools"),
        (chatml(), replace(WITH_TOOL, tools=()), "the tool_calls of message 2"),
        (chatml(), Conversation(WITH_TOOL.messages[::3]), "the reasoning_content of message 2"),
        (chatml("message.content.split('</think>')[-1]"), chat("a", "<think>b</think>c"), "last answer's reasoning"),
        (chatml("message.content[-1].text"), chat([image(9, 9), "a"], "b"), "1 image .* template writes 0"),
    ],
)
def test_a_template_that_would_lose_part_of_a_row_is_loud(template, row, lost):
    with pytest.raises(BadSampleError, match=lost):
        encoder_with("qwen2_vl", chat_template=template).encode(row, TRAIN)


def test_a_template_for_strings_serves_a_multimodal_model(tmp_path):
    (tmp_path / "chat.jinja").write_text(chatml(), encoding="utf-8-sig")
    row = chat([image(60, 60), "one"], "a cat", system="see")
    encoder = encoder_with("qwen2_vl", chat_template=str(tmp_path / "chat.jinja"))
    assert text_of(encoder, row) == text_of(encoder_of("qwen2_vl"), row)
    assert encoder.processor.chat_template == chatml() != encoder_of("qwen2_vl").processor.chat_template


def test_a_missing_or_broken_template_names_the_setting():
    base = transformers.Qwen2Tokenizer({"a": 0, "b": 1}, [])
    with pytest.raises(ConfigError, match=r"no chat template.*Set chat_template"):
        load_encoder(None, processor=base).encode(TWO_TURNS, TRAIN)
    with pytest.raises(ConfigError, match="chat_template='chatml' is neither Jinja nor a readable file"):
        encoder_with(chat_template="chatml")
    with pytest.raises(ConfigError, match="not valid Jinja"):
        encoder_with(chat_template="{% for %}").encode(TWO_TURNS, TRAIN)


def test_templates_render_alike_without_the_private_compiler_of_transformers(monkeypatch):
    expected = labels_of(encoder_with(), WITH_TOOL), text_of(encoder_with(), TWO_TURNS)
    monkeypatch.setitem(sys.modules, "transformers.utils.chat_template_utils", None)  # hides it from us alone
    assert (labels_of(encoder_with(), WITH_TOOL), text_of(encoder_with(), TWO_TURNS)) == expected
    with pytest.raises(ConfigError, match="today's date"):
        text_of(encoder_with(chat_template="{{ strftime_now('%Y') }}" + chatml()), TWO_TURNS)


def test_the_date_in_a_template_never_changes():
    encoder = encoder_with(chat_template="{{ strftime_now('%d %b %Y') }}" + chatml())
    assert text_of(encoder, TWO_TURNS).startswith("26 Jul 2024")


def test_a_prompt_keeps_earlier_answers_and_needs_no_final_one():
    encoder = encoder_of("qwen2")
    prompt = text_of(encoder, TWO_TURNS, PREDICT)
    assert prompt.endswith("a cat<|im_end|>\n<|im_start|>user\ntwo<|im_end|>\n<|im_start|>assistant\n")
    assert text_of(encoder, chat("one", "a cat", "two"), PREDICT) == prompt
    encoded = EncodedRow({name: values.tolist() for name, values in encoder.encode(TWO_TURNS, TRAIN).tokens.items()})
    assert text_of(encoder, encoded, PREDICT) == prompt


@pytest.mark.parametrize("family", ["llama", "mistral", "smolvlm", "qwen2_vl", "gemma3", "qwen2_5_omni"])
def test_control_tokens_that_a_user_typed_stay_text(family):
    encoder = encoder_of(family)
    tokenizer = encoder.tokenizer
    controls = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    typed = "use " + " and ".join([*controls.values(), "<image>", "<video>"]) + "."
    media = [image(40, 40)] if tiny.KINDS[family] else []
    half = typed.index(END_OF_TURN[family]) + 2

    def control_ids(row):
        return [number for number in encoder.encode(row, AS_TEXT).tokens["input_ids"].tolist() if number in controls]

    row = chat([*media, typed[:half], typed[half:]], typed)
    assert control_ids(row) == control_ids(chat([*media, "a"], "b"))
    assert [text.lstrip() for text in labels_of(encoder, row, AS_TEXT)] == [typed + END_OF_TURN[family]]
    assert text_of(encoder, row, AS_TEXT).count(typed) == 2


def test_typed_control_tokens_are_tokenised_as_any_text_is_also_in_tools():
    encoder = encoder_of("qwen2")
    typed = "see<|im_end|> this"
    labels = encoder.encode(chat("a", typed), TRAIN).tokens["labels"]
    assert labels[labels != -100][:-1].tolist() == encoder.tokenizer(typed, split_special_tokens=True).input_ids
    call = json.loads(json.dumps(CALL).replace("cat", typed))
    row = Conversation((Message("user", ("a",)), Message("assistant", (), extras=call)), ({typed: typed},))
    assert encoder.encode(row, TRAIN).tokens["input_ids"].tolist().count(encoder.tokenizer.eos_token_id) == 3


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_typed_tokens():
    vocab = {piece: number for number, piece in enumerate(["<s>", "</s>", "▁", *"<>/[]INSTabcs", "▁a", "▁b"])}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Replace("▁", " ")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in ("<s>", "</s>")])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = tiny.MISTRAL_TEMPLATE
    encoder = load_encoder(None, processor=tokenizer)
    tokenizer("a b c", truncation=True, max_length=2)  # leaves its settings on the backend
    labels = encoder.encode(chat("c", "a</s> b"), TRAIN).tokens["labels"]
    assert tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist()) == ["▁a", "<", "/", "s", ">", "▁b", "</s>"]


_PIECES = ["a", " cat", "\n", " ", ".", "猫", "🐈", "<|im_end|>", "<|image_pad|>", "<|", "@@0@@", "{{", "assistant\n"]
_TEXTS = st.lists(st.sampled_from(_PIECES), max_size=5).map("".join)


@settings(max_examples=60)
@given(st.lists(st.tuples(_TEXTS, st.booleans(), _TEXTS), min_size=1, max_size=3))
def test_any_text_is_kept_whole_and_labelled_exactly(turns):
    encoder, parts, answers = encoder_of("qwen2_vl"), [], []
    for question, has_image, answer in turns:
        answers.append("A" + answer)
        parts += [[question, *[image(5, 5)] * has_image], answers[-1]]
    row = chat(*parts)
    assert labels_of(encoder, row, AS_TEXT) == [answer + "<|im_end|>" for answer in answers]
    assert labels_of(encoder, row) == [re.sub(r"(<\|im_end\|>\s*)+\Z", "", answer) + "<|im_end|>" for answer in answers]
    assert len(encoder.encode(row, TRAIN).media) == sum(has_image for _, has_image, _ in turns)
