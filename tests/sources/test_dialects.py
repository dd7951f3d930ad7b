import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.parsing.rows import RowParser
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaItem
from tests.sources.rows import chat, listed, parse, said, turns

IMAGE = ("image", "a.jpg")


def llava(question, answer="A", roles=("human", "gpt"), **columns):
    return {"conversations": [{"from": roles[0], "value": question}, {"from": roles[1], "value": answer}], **columns}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "row",
    [
        llava("<image>\nQ", image="a.jpg"),
        llava("<image>\r\nQ", image=["a.jpg"], video=None, audio="", videos=[]),
        llava("Q", roles=("Human", " GPT"), images="a.jpg", id=7, video=float("nan")),
        llava("<image-1>Q", images=["a.jpg", None], image="a.jpg"),
        chat("<image>Q", images=[{"bytes": None, "path": "a.jpg"}], conversations=None, source="coco"),
        chat([{"type": "image"}, text("Q")], [text("A")], images=["a.jpg"]),
        chat([{"type": "image", "index": 0, "text": None}, text("Q")], images=["a.jpg"]),
        chat([{"type": "image", "image": "file:///data/a.jpg"}, text("Q")]),
        chat([{"type": "image_url", "image_url": {"url": "a.jpg", "detail": "low"}}, text("Q")], images=["a.jpg"]),
        chat([{"type": "input_image", "image_url": "a.jpg"}, {"type": "input_text", "text": "Q"}]),
        chat([{"image": "photos\\a.jpg"}, {"text": "Q"}]),
        chat([{"type": "image", "path": "a.jpg"}, "Q"]),
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}, "image": "a.jpg"},
        {"messages": json.dumps(chat()["messages"]), "image": "a.jpg"},
        {"images": ["a.jpg"], "texts": [{"user": "Q", "assistant": "A", "source": "x"}]},
        {"instruction": "<image>Q", "input": "", "output": "A", "images": ["a.jpg"], "text": "### Instruction"},
        {"problem": "Q", "solution": "A", "answer": "1", "image": "a.jpg"},
        {"problem": "Q", "answer": "A", "image": "a.jpg"},
        {"question": "Q", "solution": "A", "image": "a.jpg"},
        {"question": "Q", "answers": ["B", "A", "C", "A"], "image": "a.jpg"},
        {"question": "Q", "answer": ["B", "A", "A"], "image": "a.jpg"},
        {"question": "Q", "answers": [{"answer": one, "answer_id": 1} for one in "BAA"], "image": "a.jpg"},
        {"question": "Q", "answers": {"text": ["A", "B"], "answer_start": [0, 1]}, "image": "a.jpg"},
        {"query": "Q", "response": "A", "images": ["a.jpg"], "history": []},
        {"question": "Q", "answer": ["A"], "image": "a.jpg"},
        {"prompt": chat()["messages"][:1], "completion": chat()["messages"][1:], "image": "a.jpg"},
    ],
)
def test_every_spelling_gives_the_same_conversation(parsed, row):
    assert turns(parsed(row)) == [["user", IMAGE, "Q"], ["assistant", "A"]]


@pytest.mark.parametrize(
    ("question", "columns", "expected"),
    [
        ("Q\n<image>", {"image": "a.jpg"}, ["Q", IMAGE]),
        ("is <image> like <image>?", {"image": ["a.jpg", "b"]}, ["is ", IMAGE, " like ", ("image", "b"), "?"]),
        ("<sound-2>, <sound-1>", {"sound": ["a", "b"]}, [("audio", "b"), ", ", ("audio", "a")]),
        ("<sound>\nQ", {"audios": ["a"]}, [("audio", "a"), "Q"]),
        ("Q<audio>", {"audio": "a", "image": "a.jpg"}, [IMAGE, "Q", ("audio", "a")]),
        ("<image>\nQ", {"video": "a.mp4"}, [("video", "a.mp4"), "Q"]),
        ("<video>Q", {"video": ["1.jpg", "2.PNG"]}, [("video", ["1.jpg", "2.PNG"]), "Q"]),
        ("<video><video>", {"videos": [["1.jpg"], "b.mp4"]}, [("video", ["1.jpg"]), ("video", "b.mp4")]),
        ("Q", {"video": ["a.gif", "b.gif"]}, [("video", "a.gif"), ("video", "b.gif"), "Q"]),
        ("What is the <video> tag for?", {}, ["What is the <video> tag for?"]),
        ("<video>x</video>", {}, ["<video>x</video>"]),
        ("<image>Is <audio> used here?", {"image": "a.jpg"}, [IMAGE, "Is <audio> used here?"]),
        ([{"type": "image"}, text("<image> is SVG")], {"image": "a.jpg"}, [IMAGE, "<image> is SVG"]),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}], {}, [("image", b"hi")]),
        ([{"type": "input_audio", "input_audio": {"data": "aGk", "format": "wav"}}], {}, [("audio", b"hi")]),
    ],
)
def test_media_go_where_the_tags_say(parsed, question, columns, expected):
    assert turns(parsed(chat(question, **columns)))[0] == ["user", *expected]


def test_a_tag_in_an_answer_stays_text(parsed):
    row = chat("<image>Q", "<image>\nUse <video>", image="a.jpg")
    assert turns(parsed(row)) == [["user", IMAGE, "Q"], ["assistant", "<image>\nUse <video>"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image><image>Q", image="a.jpg"), "the text has 2 <image> tags but the row lists 1 image."),
        (chat("<image>Q", image=["a", "b"]), "the text has 1 <image> tag but the row lists 2 images."),
        (chat([{"type": "image"}]), "1 empty image part but the row lists 0 images"),
        (chat("<sound-2>", sound=["a", "b"]), "numbered [2] but the row lists 2 sounds"),
        (chat("<sound-1><sound>", sound=["a", "b"]), "with and without a number"),
        (chat("<image>\nQ", image=None), "the tag <image> but the row lists no image"),
        (chat("Q\n<video> "), "the tag <video> but the row lists no video"),
        (chat("<video><audio>Q", video="a.mp4"), "the tag <audio> but the row lists no audio"),
        (chat([{"image": "a.jpg"}], image="b.jpg"), "lists another with no place"),
        (chat(image="a.jpg", images=["b.jpg"]), "different image items"),
        ({"texts": ["T", None], "images": ["a.jpg"]}, "images must be a list of the same length"),
        (chat(image_path="a.jpg"), "columns: {image: image_path}"),
        (chat(image=5), "the image is the int 5"),
        (chat(image={"file": "a.jpg"}), "no 'path', 'url' or 'bytes'"),
        (chat(image="data:image/png;base64,a"), "not valid base64"),
        (chat(video="a.mp4", start=5, end=2), "ends at 2 s, which is not after its start at 5 s"),
        (chat(video="a.mp4", start="n/a"), "start is the str 'n/a'"),
        (chat([{"type": "file", "file": "a.pdf"}]), "no text, image, video or audio part"),
        (chat(None), "no question"),
        (chat(answer=True), "the bool True, not text"),
        (llava("Q", roles=("alice", "gpt")), "message 1 has the unknown role 'alice'"),
        ({"messages": [{"role": "user", "text": "Q"}]}, "no 'content' or 'value', only ['text']"),
        ({"messages": chat(answer=" ")["messages"] + chat()["messages"]}, "the answer in message 2 is empty"),
        ({"messages": []}, "'messages' is empty"),
        ({"riddle": "Q", "answer": "A", "image": "a.jpg"}, "an answer but no question"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 3}, "neither one of its choices nor the number of one"),
        ({"prompt": "Q", "completion": "A", "label": False}, "its label is false"),
        (chat(kto_tag=False), "its kto_tag is false"),
        ({"question": "Q", "answer": ["x", "y"]}, "the answer is a list of 2"),
        ({"caption": "A", "url": "somewhere"}, "no question and no media"),
        ({"text": "See <image> here", "image": "a.jpg"}, "cannot be placed within plain text"),
        ({"input_ids": "1 2 3"}, "not a list of integers"),
        ({"title": "x"}, "none of the row's columns ['title']"),
        (5, "the row is the int 5"),
    ],
)
def test_a_bad_row_names_its_cause(parsed, row, cause):
    with pytest.raises(BadSampleError, match=re.escape(cause)):
        parsed(row)


@pytest.mark.parametrize(
    ("row", "tag"),
    [
        (
            {"messages": [said("assistant", "<image>a pup, <image>a cat")], "images": ["a.jpg", "b.jpg"]},
            "<image>",
        ),
        ({"messages": [said("assistant", "<audio>is rain")], "audios": ["a.wav"]}, "<audio>"),
        (chat("Draw an apple.", "<image>", images=["a.jpg"]), "<image>"),
        (chat("<image>What next?", "This: <video>", image="a.jpg", video="a.mp4"), "<video>"),
    ],
)
def test_media_that_only_an_answer_has_a_tag_for_do_not_go_into_the_question_unasked(row, tag):
    with pytest.raises(BadSampleError, match=f"only an answer has the tag {tag}") as refused:
        parse(row)
    assert f'`ignore: ["{tag}"]`' in str(refused.value)
    question, answer = turns(parse(row, ignore=(tag,)))
    assert any(isinstance(part, tuple) and part[0] in tag for part in question)
    assert answer == ["assistant", row["messages"][-1]["content"]]


@pytest.mark.parametrize(("question", "answer"), [("<image>\nQ", "Use <image>."), ("Q", "<image>a.svg</image>")])
def test_an_answer_may_talk_about_a_tag(question, answer):
    expected = [["user", ("image", "a.jpg"), "Q"], ["assistant", answer]]
    assert turns(parse(chat(question, answer, image="a.jpg"))) == expected


def test_one_entry_may_hold_a_question_and_its_answer():
    exchanges = [{"human": "<image>Q", "assistant": "A"}, {"human": "R", "assistant": 2, "hint": "even"}]
    row = parse({"system": "S", "conversation": exchanges, "images": ["a.jpg"]})
    expected = [["system", "S"], ["user", ("image", "a.jpg"), "Q"], ["assistant", "A"], ["user", "R"]]
    assert turns(row) == [*expected, ["assistant", "2"]]
    assert listed(row, "unread") == {"hint"}


@pytest.mark.parametrize("answer", ["", None])
def test_an_empty_last_answer_leaves_a_prompt(parsed, answer):
    assert turns(parsed(chat(answer=answer))) == [["user", "Q"]]


@pytest.mark.parametrize("answer", [0, 12, 1.5])
def test_a_number_is_an_answer(parsed, answer):
    for row in (chat(answer=answer), {"question": "Q", "answer": answer}):
        assert turns(parsed(row))[1] == ["assistant", str(answer)]


def test_alpaca_has_a_system_prompt_a_history_and_an_input(parsed):
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Add", "input": "1, 2", "output": "3"}
    expected = [["system", "S"], ["user", "q"], ["assistant", "a"], ["user", "Add\n1, 2"], ["assistant", "3"]]
    assert turns(parsed(row)) == expected


@pytest.mark.parametrize("column", ["caption", "text"])
def test_a_caption_answers_its_media(parsed, column):
    assert turns(parsed({"image": "a.jpg", column: "A"})) == [["user", IMAGE], ["assistant", "A"]]


def test_text_alone_is_plain(parsed):
    conversation = parsed({"text": "<image> is a tag"})
    assert conversation.plain
    assert turns(conversation) == [["assistant", "<image> is a tag"]]


@pytest.mark.parametrize(
    "row",
    [
        {"images": [None, "a.jpg", None], "texts": ["First", None, "Then"]},
        {"images": ["", "a.jpg"], "texts": ["First", "Then"]},
        {"text_list": ["First", "Then"], "image_info": [{"image_name": "a.jpg", "matched_text_index": 1}]},
        {"content": [text("First"), {"type": "image", "image": "a.jpg"}, text("Then")]},
    ],
)
def test_an_interleaved_document_is_plain_text_with_its_media_in_order(row):
    assert parse(row).plain
    assert turns(parse(row)) == [["assistant", "First", IMAGE, "Then"]]


def test_tokenised_rows_pass_through(parsed):
    assert parsed({"input_ids": [1, 2], "labels": None, "id": 3}) == EncodedRow({"input_ids": [1, 2], "id": 3})


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss": "False"}, {"loss": 0}, {"weight": 0}])
def test_a_message_can_be_kept_out_of_the_loss(parsed, flag):
    first = chat()["messages"]
    conversation = parsed({"messages": [first[0], first[1] | flag, first[0], first[1] | {"loss": None}]})
    assert [message.loss for message in conversation.messages] == [True, False, True, True]


SCHEMA = {"name": "add", "parameters": {"type": "object"}}
CALLS = [{"name": "add", "arguments": {"x": 1}}, {"name": "add", "arguments": {"x": 2}}]
OPENAI_CALLS = [{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in CALLS]


@pytest.mark.parametrize(
    ("calls", "result", "tools"),
    [
        (
            [{"from": "function_call", "value": json.dumps(CALLS)}],
            {"from": "observation", "value": '{"sum": 3}'},
            json.dumps([SCHEMA]),
        ),
        (
            [{"role": "tool_call", "content": json.dumps(call)} for call in CALLS],
            {"role": "tool_response", "content": {"sum": 3}},
            [json.dumps(SCHEMA)],
        ),
        (
            [{"role": "assistant", "content": None, "tool_calls": OPENAI_CALLS}],
            {"role": "tool", "content": [text('{"sum": 3}')]},
            [{"type": "function", "function": SCHEMA}],
        ),
    ],
    ids=["sharegpt", "ms-swift", "openai"],
)
def test_tool_use_gets_the_spelling_of_chat_templates(parsed, calls, result, tools):
    question, answer = chat()["messages"]
    conversation = parsed({"messages": [question, *calls, result, answer], "tools": tools})
    assert turns(conversation) == [["user", "Q"], ["assistant"], ["tool", '{"sum": 3}'], ["assistant", "A"]]
    assert conversation.messages[1].extras == {"tool_calls": [{"type": "function", "function": c} for c in CALLS]}
    assert conversation.tools == ({"type": "function", "function": SCHEMA},)


@pytest.mark.parametrize(
    "row",
    [
        chat(video="/a.mp4", start=0, end=62.5),
        chat(video="/a.mp4", video_start="0", video_end="01:02.5", fps=30),
        chat(video={"path": "/a.mp4", "start": 0, "end": 62.5}, start=9),
        chat([{"type": "video", "video": "/a.mp4", "video_start": 0, "video_end": 62.5}]),
    ],
)
def test_a_clip_has_a_start_and_an_end(parsed, row):
    assert parsed(row).media == [MediaItem("video", "/a.mp4", start=0, end=62.5)]


def test_frames_have_a_rate(parsed):
    expected = [MediaItem("video", ("/1.jpg", "/2.jpg"), fps=4)]
    assert parsed(chat(video=["/1.jpg", "/2.jpg"], fps=4)).media == expected
    assert parsed(chat("<video>Q", image=["/1.jpg", "/2.jpg"], fps=4), is_video=True).media == expected


def test_llama_factorys_demo_rows_keep_their_text_and_media(demo_data, opened):
    for path in demo_data.glob("*.json"):
        source = opened(path)
        rows = json.loads(path.read_text())
        assert len(source) == len(rows)
        for number, row in enumerate(rows):
            conversation = source.read(number)
            spelt = [
                "".join(p if isinstance(p, str) else f"<{p.kind}>" for p in m.parts) for m in conversation.messages
            ]
            assert spelt == [message["content"] for message in row["messages"]]
            listed = [str(demo_data / name) for key in ("images", "videos", "audios") for name in row.get(key, [])]
            assert [item.source for item in conversation.media] == listed


WORDS = st.sampled_from(
    [
        "messages",
        "conversations",
        "role",
        "from",
        "content",
        "value",
        "type",
        "text",
        "image",
        "images",
        "video",
        "audio",
        "path",
        "bytes",
        "url",
        "data",
        "index",
        "tools",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "loss",
        "start",
        "end",
        "fps",
        "texts",
        "user",
        "assistant",
        "system",
        "tool",
        "function_call",
        "instruction",
        "input",
        "output",
        "history",
        "caption",
        "prompt",
        "input_ids",
        "image_path",
        *("answers", "problem", "thinking", "max_pixels", "offset", "duration", "image_1", "loss_weight", "text_list"),
        *("image_info", "timestamps", "chat_template_kwargs", "audio_filepath", "<|image|>", "<img>a.jpg</img>"),
        *("question", "answer", "choices", "A", "B", "context", "label", "reasoning", "split", "train", "weight"),
        *("contents", "parts", "request", "response", "tool_use", "tool_result", "toolResult", "functionCall"),
        *("inlineData", "source", "reasoningContent", "toolSpec", "input_schema", "<tool_call>{}", "<tools>[]</tools>"),
        "<image>",
        "<sound-1>",
        "a.jpg",
        "{}",
        "[]",
        "data:,a",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.just("") | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
MESSAGES = st.builds(
    lambda role, content, more: more | {"role": role, "content": content},
    st.sampled_from(["system", "user", "assistant", "tool", "function_call"]),
    VALUES,
    st.dictionaries(WORDS, VALUES, max_size=1),
)


@given(st.dictionaries(WORDS, VALUES, max_size=3), st.lists(MESSAGES, max_size=2))
@example({"texts": {}}, [])
def test_any_json_is_a_sound_conversation_or_is_refused(columns, messages):
    parser = RowParser(DatasetSpec(name="data", path="/data/rows.jsonl"), "/data")
    try:
        row = parser.parse({"messages": messages} | columns)
    except (BadSampleError, AmbiguousRowError):
        return
    if isinstance(row, Conversation):
        assert row.messages
        assert all(part and isinstance(part, str | MediaItem) for message in row.messages for part in message.parts)
