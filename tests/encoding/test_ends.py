"""Answers get an end where the chat template writes none."""

from dataclasses import replace

import pytest

from mm_datamodule.encoding.encoder import EncodeOptions, load_encoder
from mm_datamodule.encoding.pretrained import load_model
from mm_datamodule.types.conversation import Conversation
from tests.encoding.oracle import chat, encoder_of, image, published_template
from tests.encoding.test_labels import TWO_TURNS, WITH_TOOL, chatml, encoder_with, labels_of, text_of, without_loss


@pytest.mark.parametrize(
    ("train_on", "row", "text", "labels"),
    [
        ("assistant", TWO_TURNS, "a cat</s> USER: two ASSISTANT: a dog</s> ", [" a cat</s>", " a dog</s>"]),
        ("last_answer", TWO_TURNS, "a cat</s> USER: two ASSISTANT: a dog</s> ", [" a dog</s>"]),
        ("each_answer", TWO_TURNS, "a cat</s> USER: two ASSISTANT: a dog</s> ", [" a dog</s>"]),
        ("assistant", without_loss(TWO_TURNS, 3), "a cat</s> USER: two ASSISTANT: a dog</s> ", [" a cat</s>"]),
        ("assistant", chat("one", "a cat</s>"), "a cat</s> ", [" a cat</s>"]),
        ("all", chat("one", "a cat"), "a cat</s> ", ["USER: one ASSISTANT: a cat</s> "]),
    ],
)
def test_llava_gets_one_eos_after_each_answer(train_on, row, text, labels):
    encoder = encoder_with("llava", train_on=train_on)
    assert text_of(encoder, row) == "<s>USER: one ASSISTANT: " + text
    assert labels_of(encoder, row) == labels


def test_the_end_stays_in_place_after_media_and_spelt_tokens():
    row = chat([image(9, 9), "is <s> here?"], "no <s>", [image(9, 9)], "yes")
    for special_tokens in ("auto", "all", "none"):
        assert labels_of(encoder_of("llava"), row, EncodeOptions(special_tokens=special_tokens)) == [
            " no <s></s>",
            " yes</s>",
        ]


def test_a_turns_opening_is_no_end_unless_generation_stops_there():
    assert labels_of(encoder_with(chat_template=chatml(end="")), TWO_TURNS) == ["a cat<|im_end|>", "a dog<|im_end|>"]


def test_without_the_added_end_there_is_a_warning():
    with pytest.warns(UserWarning, match="will not learn to stop"):
        labels = labels_of(encoder_with(chat_template=chatml(end="")), TWO_TURNS, EncodeOptions(end_token="none"))
    assert labels == ["a cat", "a dog"]


def test_glm_stops_by_opening_the_turn_of_the_user_or_of_a_tool():
    encoder = load_encoder(None, processor=encoder_of("glm4v").processor, chat_template=published_template("glm4moe"))
    thinking = replace(WITH_TOOL.messages[1], extras={**WITH_TOOL.messages[1].extras, "reasoning_content": "hm"})
    messages = (WITH_TOOL.messages[0], thinking, *WITH_TOOL.messages[2:], *chat("two", "a dog").messages)
    call, *answers = labels_of(encoder, Conversation(messages, tools=WITH_TOOL.tools))
    assert call.endswith("</tool_call><|observation|>")
    assert answers == ["\n<think></think>\na red cat<|user|>", "\n<think></think>\na dog<|user|>"]
    [last_call] = labels_of(encoder, replace(WITH_TOOL, messages=WITH_TOOL.messages[:2]))
    assert last_call == call


def test_a_model_that_is_published_with_no_end_for_generate_gets_its_tokenizers(tiny_model):
    model, tokenizer = load_model(tiny_model("qwen2_5_omni")), encoder_of("qwen2_5_omni").tokenizer
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, ids.new([end]), 99.0))
    ids, end = tokenizer("hello", return_tensors="pt").input_ids, tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert model.generate(input_ids=ids, max_new_tokens=5)[0, ids.shape[1] :].tolist() == [end]


@pytest.mark.parametrize("train_on", ["assistant", "last_answer", "each_answer", "all"])
@pytest.mark.parametrize("end_token", ["auto", "none"])
@pytest.mark.filterwarnings("ignore:.*will not learn to stop")
def test_a_prompt_has_the_tokens_that_come_before_the_last_answer_in_training(train_on, end_token):
    encoder = encoder_with("llava", train_on=train_on)
    three_turns = chat([image(9, 9), "one"], "a cat", "two", "a dog</s>", "three", "a cow")
    for row in (three_turns, without_loss(three_turns, 1)):
        options = EncodeOptions(end_token=end_token, prompt_only=True)
        prompt, [layout] = encoder.encode(row, options), encoder.measure([row], options)
        trained = encoder.encode(row, replace(options, prompt_only=False)).tokens["input_ids"]
        assert prompt.tokens["input_ids"].equal(trained[: len(prompt)])
        assert encoder.tokenizer.decode(trained[len(prompt) :]).startswith(" a cow")
        assert (layout.length, layout.label_spans) == (len(prompt), ())


def test_a_prompt_is_unchanged_where_the_next_turn_ends_each_answer():
    encoder, options = encoder_of("glm4v"), EncodeOptions(prompt_only=True)
    assert text_of(encoder, TWO_TURNS, options) == text_of(encoder, TWO_TURNS, replace(options, end_token="none"))
