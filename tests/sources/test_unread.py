"""Nothing in a row is silently ignored: it is applied, it makes the row bad, or it is listed."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.mixture.filters import parse_filters
from tests.sources.rows import chat, listed, parse, remedy, said, tar_bytes, turns

PNG = io.BytesIO()
Image.new("RGB", (4, 4)).save(PNG, "PNG")
PNG = PNG.getvalue()


def answered(**keys):
    return {"messages": [said("user", "Q"), said("assistant", "A", **keys)]}


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        (chat(mood="calm", notes=None, tags=[]), {"mood"}),
        (chat(text="Some other words", start=3), {"text", "start"}),
        (chat(video="a.mp4", fps=30, num_frames=900, duration=30), {"fps", "num_frames", "duration"}),
        (chat(image="a.jpg", objects={"ref": ["kite"]}), {"objects"}),
        (chat(remark="I think that the best of all of these is a.jpg"), {"remark"}),
        (chat(rejected=False, rejected_reason="none"), {"rejected", "rejected_reason"}),
        ({"instruction": "Q", "output": "A", "answer": "B"}, {"answer"}),
        ({"problem": "Q", "solution": "S", "answer": "1"}, {"answer"}),
        ({"text": "T", "title": "The life of cats"}, {"title"}),
        (chat(weight="72.5 kg"), {"weight"}),
        ({"texts": [{"user": "Q", "assistant": "A", "rating": 3}]}, {"rating"}),
        ({"input_ids": [1, 2], "topic": "x"}, {"topic"}),
        (answered(mood="calm", refusal=None), {"mood"}),
        (chat([{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}]), {"cache_control"}),
        (chat([{"type": "image", "image": "a.jpg", "crop": [0, 0, 2, 2], "nframes": 2}]), {"crop", "nframes"}),
        (chat([{"type": "image_url", "image_url": {"url": "a.jpg", "detail": "low"}}]), {"detail"}),
        (chat([{"type": "image", "angle": 90}], image="a.jpg"), {"angle"}),
        (chat(image={"path": "a.jpg", "angle": 90}), {"angle"}),
        (chat(image="a.jpg", chat_template_kwargs={"max_pixels": 900, "enable_thinking": False}), {"enable_thinking"}),
    ],
)
def test_what_is_unread_is_listed_until_ignore_names_it(row, unread):
    assert listed(parse(row), "unread") == unread
    assert not listed(parse(row, ignore=tuple(unread)), "unread")


@pytest.mark.parametrize("name", ["id", "question_id", "imageId", "uuid", "idx", "source", "license", "Unnamed: 0"])
def test_bookkeeping_is_listed_quietly(name):
    conversation = parse(chat(image="a.jpg", **{name: "7"}))
    assert (listed(conversation, "harmless"), listed(conversation, "unread")) == ({name}, set())


def test_columns_that_the_options_use_are_read_and_those_that_they_replace_are_listed():
    row = {"q": "Q", "a": {"best": "A"}, "score": 1, "source": "web", "image": "b.jpg", "photo": "a.jpg"}
    options = {"columns": {"source": "q", "target": "a.best", "image": "photo"}, "filters": parse_filters({"score": 1})}
    assert listed(parse(row, **options), "unread") == {"source", "image"}
    conversation = parse(row, **options, ignore=("source", "image"))
    assert (turns(conversation), conversation.notices) == ([["user", ("image", "a.jpg"), "Q"], ["assistant", "A"]], ())


def test_ignoring_a_column_leaves_the_keys_that_make_up_messages_and_parts():
    question = [{"type": "image", "url": "a.jpg"}, {"type": "text", "text": "Q", "x": 1}]
    row = chat(question, type="vqa", url="u", text="t", content="c", role="r")
    conversation = parse(row, ignore=("type", "url", "text", "content", "role"))
    assert turns(conversation) == [["user", ("image", "a.jpg"), "Q"], ["assistant", "A"]]


def test_a_name_that_is_read_elsewhere_is_ignored_by_its_place():
    row = answered(weight=0) | {"weight": 72.5}
    with pytest.raises(AmbiguousRowError) as error:
        parse(row)
    assert not parse(row, **remedy(error, "ignore")).messages[1].loss


@pytest.mark.parametrize(
    "value",
    [
        "a.JPG",
        "my holiday photo 1.jpeg",
        "https://host/a.png?size=2",
        ["a.jpg", "b.jpg"],
        [None, ["a.mp4"]],
        {"left": "a.jpg"},
        [{"file": "a.wav", "speaker": 1}],
        json.dumps(["a.jpg"]),
        PNG,
        [{"bytes": PNG, "path": None}],
        base64.b64encode(PNG).decode(),
        "data:image/png;base64,aGk=",
        Image.new("RGB", (4, 4)),
        Path("a.flac"),
        {"array": [0.0], "sampling_rate": 16000},
    ],
    ids=lambda value: type(value).__name__,
)
def test_media_in_any_unread_column_are_lost(value):
    for row in (chat(), chat(image="other.jpg"), {"text": "T"}, {"question": "Q", "answer": "A"}):
        with pytest.raises(BadSampleError, match=r"the column 'attachment' holds .*`columns: ") as error:
            parse(row | {"attachment": value})
        assert turns(parse(row | {"attachment": value}, **remedy(error, "ignore"))) == turns(parse(row))


@pytest.mark.parametrize(
    "row",
    [
        chat("<image><image>Q", imgs=["a.jpg", "b.jpg"]),
        chat(left="a.jpg", right="b.jpg"),
        chat(image="a.jpg", mask_path="b.jpg"),
        chat(image="a.jpg", image_2="b.jpg"),
        chat(image="a.jpg", source_image="b.jpg"),
    ],
)
def test_the_remedy_for_lost_media_reads_them(row):
    with pytest.raises(BadSampleError) as error:
        parse(row)
    assert turns(parse(row, **remedy(error, "columns")))[0] == ["user", ("image", "a.jpg"), ("image", "b.jpg"), "Q"]


@pytest.mark.parametrize(
    "row",
    [
        chat(image="images/1.png", mask="masks/1.png"),
        chat(image="a.jpg", audio_url="https://host/a.wav"),
        chat(url="https://host/a.jpg"),
        answered(attachment="a.jpg"),
        chat([{"text": "Q", "image": "a.jpg"}]),
    ],
)
def test_media_that_are_no_provenance_are_lost(row):
    with pytest.raises(BadSampleError, match="holds"):
        parse(row)


@pytest.mark.parametrize(
    "columns",
    [
        {"source": "https://host/x.jpg"},
        {"url": "https://host/x.png?w=1"},
        {"coco_url": "http://host/x.jpg", "flickr_url": "http://host/y.jpg", "file_name": "x.jpg"},
        {"id": "x.jpg", "original_path": "/old/x.tif"},
        {"source_video": "x.mp4"},
        {"metadata": {"src": "https://host/x.jpg"}},
        {"picture": "a.jpg"},
    ],
)
def test_where_the_media_came_from_is_only_listed(columns):
    conversation = parse(chat(image="images/a.jpg", **columns))
    assert len(conversation.media) == 1
    assert listed(conversation, "unread") | listed(conversation, "harmless") == set(columns)


def test_a_webdataset_rows_members_are_not_unread(tmp_path, opened):
    described = json.dumps({"caption": "A", "url": "https://host/x.jpg"}).encode()
    (tmp_path / "a.tar").write_bytes(tar_bytes([("1.png", PNG), ("1.txt", b"A"), ("1.json", described)]))
    assert not listed(opened(tmp_path / "a.tar").read(0), "unread")


@pytest.mark.parametrize(
    "columns",
    [
        {"rejected_response": "No idea."},
        {"rejected_messages": chat()["messages"]},
        {"chosen": "A", "rejected": {"from": "gpt", "value": "B"}},
        {"rejected_images": ["b.jpg"]},
        {"response_rejected": "B"},
    ],
)
def test_a_rejected_answer_makes_a_bad_row(columns):
    with pytest.raises(BadSampleError, match='objective="preference"') as error:
        parse(chat(**columns))
    assert parse(chat(**columns), **remedy(error, "ignore")) == parse(chat())
    with pytest.raises(BadSampleError, match='objective="preference"'):
        parse({"prompt": "Q"} | columns)


@pytest.mark.parametrize(
    "row",
    [
        chat(loss_weight=-0.5),
        chat(sample_weight=float("nan")),
        chat(loss_scale="last_round"),
        answered(weight=float("nan")),
        answered(loss_scale=[2.0]),
        answered(weight=float("inf")),
        answered(loss=0.5),
        answered(loss_weight=-1),
        answered(mask=True),
        answered(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]),
        chat(answer=[{"type": "text", "text": "A", "train": False}]),
    ],
)
def test_a_weight_that_cannot_be_applied_makes_a_bad_row(row):
    with pytest.raises(BadSampleError) as error:
        parse(row)
    assert parse(row, **remedy(error, "ignore")) == parse(chat())


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        ("loss_weight", 0, 1),
        ("loss_scale", 0.0, 1.0),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("train", False, True),
        ("training", "false", "true"),
        ("trainable", False, True),
        ("label", False, True),
        ("masked", True, False),
    ],
)
def test_do_not_train_on_this_has_many_spellings(key, no, yes):
    assert [parse(answered(**{key: value})).messages[1].loss for value in (no, yes, None)] == [False, True, True]
    assert parse(answered(**{key: no}), ignore=(key,)).messages[1].loss


def test_a_messages_label_counts_only_as_true_or_false():
    assert not parse(answered(label=False)).messages[1].loss
    for label in (0, "positive"):
        row = parse(answered(label=label))
        assert (row.messages[1].loss, listed(row, "unread")) == (True, {"label"})


def test_a_row_of_weight_0_has_no_loss():
    assert [parse(chat(loss_weight=weight)).messages[1].loss for weight in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    "row",
    [
        answered(thinking="R"),
        answered(reasoning="R"),
        answered(reasoning="R", reasoning_content="R"),
        answered(thought="R"),
        chat(answer=[{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]),
        chat(answer=[{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
        chat(answer=[{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, "A"]),
        {"question": "Q", "answer": "A", "reasoning_content": "R"},
    ],
)
def test_reasoning_has_many_spellings(row):
    assert parse(row) == parse(answered(reasoning_content="R"))
    assert parse(row).messages[1].extras == {"reasoning_content": "R"}
    assert not listed(parse(row), "unread")
    assert parse(row, ignore=("thinking", "reasoning", "thought", "reasoning_content")) == parse(chat())
