import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects import chat as chat_dialect
from mm_datamodule.sources.parsing import rows
from tests.sources.rows import chat, listed, parse, remedy, said, turns

A, B = ("image", "a.jpg"), ("image", "b.jpg")
PUBLISHED = {
    "image": [
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|vision_start|><|image_pad|><|image_pad|><|image_pad|><|vision_end|>",
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<|image_pad|>",
        "<|image|>",
        "<|image_1|>",
        "<start_of_image>",
        "<start_of_image><image_soft_token><image_soft_token><end_of_image>",
        "<|begin_of_image|><|image|><|end_of_image|>",
        "<|media_start|>image<|media_content|><|media_pad|><|media_end|>",
        "<|fim_prefix|><|img|><|fim_suffix|>",
        "<fake_token_around_image><image><fake_token_around_image>",
        "<|START_OF_IMG|><|IMG_PATCH|><|END_OF_IMG|>",
        "<im_start><im_patch><im_patch><im_end>",
        "<img><IMG_CONTEXT><IMG_CONTEXT></img>",
        "<Img><ImageHere></Img>",
        "(<image>./</image>)",
        "<img></img>",
        "<image_placeholder>",
        "<__media__>",
        "<IMAGE>",
        "<image 1>",
        "<image_00>",
        "[IMG]",
        "[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]",
    ],
    "video": ["<|vision_start|><|video_pad|><|vision_end|>", "<|VIDEO|>", "<|video|>", "(<video>./</video>)"],
    "audio": [
        "<|audio_bos|><|AUDIO|><|audio_eos|>",
        "<|audio|>",
        "<|audio_1|>",
        "<start_of_audio>",
        "<audio_soft_token>",
    ],
}
SPELLINGS = [(kind, spelling) for kind, spellings in PUBLISHED.items() for spelling in spellings]


@pytest.mark.parametrize(("kind", "spelling"), SPELLINGS)
def test_a_published_placeholder_takes_the_item_or_makes_a_bad_row(kind, spelling):
    conversation = parse(chat(f"Look: {spelling}What is it?", **{kind: "a"}))
    assert turns(conversation)[0] == ["user", "Look: ", (kind, "a"), "What is it?"]
    assert not listed(conversation, "warning")
    row = chat(f"Look: {spelling}What is it?")
    with pytest.raises(BadSampleError, match=f"the row lists no {kind}") as error:
        parse(row)
    assert turns(parse(row, **remedy(error, "ignore")))[0] == ["user", f"Look: {spelling}What is it?"]


@pytest.mark.parametrize("question", ["Is <image> like <image> at all?", "{image}\nQ", "Q\n[image]", "<pic> Q"])
def test_any_placeholder_with_no_item_makes_a_bad_row(question):
    with pytest.raises(BadSampleError, match="the row lists no image"):
        parse(chat(question))


@pytest.mark.parametrize(
    "question",
    [
        "Why does this <img> break?",
        "What is the <image> token for?",
        "Explain `<|image_pad|>` and\n```\n![](a.png)\n```",
        "Return a List<Image>",
        "Run fetch <video_id> for me.",
        "Is <audio>no support</audio> valid?",
        'Why does f"{image}" fail?',
    ],
)
def test_a_question_with_no_media_may_talk_about_placeholders(question):
    assert turns(parse(chat(question)))[0] == ["user", question]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat("Picture 1: <img>a.jpg</img>\nQ"), ["Picture 1: ", A, "Q"]),
        (chat("<img>a.jpg</img> or <img> b.jpg </img>", images=["a.jpg", "b.jpg"]), [A, " or ", B]),
        (chat("<audio>a.wav</audio>Q"), [("audio", "a.wav"), "Q"]),
        (chat("<|image_2|> or <|image_1|>", images=["a.jpg", "b.jpg"]), [B, " or ", A]),
        (chat("<image> or <|image_pad|>", images=["a.jpg", "b.jpg"]), [A, " or ", B]),
        (chat("<image 2> or <image 1>", image_2="b.jpg", image_1="a.jpg", image_3=None), [B, " or ", A]),
        (chat(image10="b.jpg", image9="a.jpg"), [A, B, "Q"]),
        (chat("<image_01>\nor <image_00>", image={"<image_00>": "a.jpg", "<image_01>": "b.jpg"}), [B, "or ", A]),
        (chat("<new> or <old>", images={"<old>": "a.jpg", "<new>": "b.jpg", "<x>": None}), [B, " or ", A]),
        (chat(image={"<image_00>": "a.jpg"}), [A, "Q"]),
        (chat([{"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "Q"}]), [A, "Q"]),
        (chat([{"type": "image", "source": {"type": "url", "url": "a.jpg"}}, "Q"]), [A, "Q"]),
        ({"messages": [said("user", "Q <image>", images=["a.jpg"]), said("assistant", "A")]}, ["Q ", A]),
        ({"messages": [said("user", "Q", images=["a.jpg"]), said("assistant", "A")]}, [A, "Q"]),
    ],
)
def test_media_go_where_other_spellings_say(row, expected):
    conversation = parse(row)
    assert turns(conversation)[0] == ["user", *expected]
    assert not listed(conversation, "warning") | listed(conversation, "unread")


@pytest.mark.parametrize(
    ("question", "spelling"),
    [
        ("<image>What does <|image_pad|> mean?", "<|image_pad|>"),
        ("<image>What is in <image 1>?", "<image N>"),
        ("Why does this <img> tag break?", "<img>"),
        ("Write a function that returns List<Image>", "<Image>"),
        ("Lay this out with an <Image> component.", "<Image>"),
        ("<|vision_start|>Q", "<|vision_start|>"),
        ("<|some_new_image_slot|>Q", "<|some_new_image_slot|>"),
        ("<image>What is <video> for?", "<video>"),
    ],
)
def test_what_stays_text_is_reported_until_ignore_names_it(question, spelling):
    conversation = parse(chat(question, image="a.jpg"))
    assert turns(conversation)[0] == ["user", A, question.removeprefix("<image>")]
    [warning] = listed(conversation, "warning")
    assert f'`ignore: ["{spelling}"]`' in warning
    assert not listed(parse(chat(question, image="a.jpg"), ignore=(spelling,)), "warning")


@pytest.mark.parametrize("question", ["What is ![](a.jpg)?", '<img src="a.jpg">What is it?'])
def test_a_linked_image_makes_a_bad_row_if_the_row_lists_none(question):
    with pytest.raises(BadSampleError, match="links to an image") as error:
        parse(chat(question))
    assert not parse(chat(question), **remedy(error, "ignore")).notices + parse(chat(question, image="a.jpg")).notices


@pytest.mark.parametrize("question", ["x[img] < 3 > y", "![image](a.png)", "<div>an image</div>", "List<ImageView>"])
def test_code_is_no_placeholder(question):
    conversation = parse(chat(question, image="a.jpg"))
    assert (turns(conversation)[0], conversation.notices) == (["user", A, question], ())


@pytest.mark.parametrize(
    "row",
    [
        chat("<|image|><|image|>Q", image="a.jpg"),
        chat("<|image_3|>Q", image="a.jpg"),
        chat("<a>Q", image={"<a>": "a.jpg", "<b>": "b.jpg"}),
    ],
)
def test_placeholders_must_agree_with_the_items(row):
    with pytest.raises(BadSampleError, match="but the row lists"):
        parse(row)


def test_special_tokens_none_keeps_the_spellings_as_text():
    question = "<|image_pad|><img>b.jpg</img>"
    assert turns(parse(chat(question, image="a.jpg"), special_tokens="none"))[0] == ["user", A, question]


def test_an_answer_and_a_tools_result_cannot_name_a_file():
    text = "<img>a.jpg</img>"
    assert not parse({"messages": [said("user", "Q"), said("tool", text), said("assistant", text)]}).media


@given(
    st.lists(st.sampled_from([*PUBLISHED["image"], "<image>", "<img>", "</img>", "a.jpg", "\n", "Q", "<"]), max_size=5)
)
def test_no_mix_of_spellings_loses_a_listed_image(pieces):
    try:
        conversation = parse(chat("".join(pieces), images=["x.jpg", "y.jpg"]))
    except BadSampleError:
        return
    assert {item.source for item in conversation.media} == {"/data/x.jpg", "/data/y.jpg"}


TEXTS = st.lists(st.sampled_from(["<image>\n", "<image>", "Q", "\n", " ", "[IMG]"]), max_size=2).map("".join)
CONTENTS = TEXTS | st.lists(TEXTS | st.sampled_from([{"type": "image"}, {"image": "a"}]), max_size=2)
MESSAGES = st.lists(st.builds(said, st.sampled_from(["system", "user", "assistant"]), CONTENTS), min_size=1, max_size=3)


@given(MESSAGES, st.sampled_from([{}, {"image": "a"}, {"video": "a"}, {"image": ["a", "b"], "audio": "c"}]))
def test_the_quick_ways_for_usual_rows_give_what_the_general_ones_give(messages, media):
    def result():
        try:
            conversation = parse({"messages": messages} | media)
        except BadSampleError as error:
            return str(error)
        return conversation, conversation.notices

    quick = result()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "usual_messages", lambda *_: None)
        patch.setattr(chat_dialect, "_usual_turn", lambda *_: None)
        assert result() == quick


@pytest.mark.parametrize("spelling", ["{image}", "{ IMG }", "{video}", "<pic>", "<|picture|>", "<figure>", "[photo]"])
def test_a_made_up_placeholder_beside_media_is_reported(spelling):
    question = f"What is in {spelling} here?"
    in_parts = chat([{"type": "image", "image": "a.jpg"}, {"type": "text", "text": question}])
    for row in (chat(question, image="a.jpg"), chat(f"<image>\n{question}", image="a.jpg"), in_parts):
        assert turns(parse(row))[0] == ["user", A, question]
        [warning] = listed(parse(row), "warning")
        assert f"has {spelling}, " in warning
        assert not parse(row, ignore=(spelling,)).notices
    assert not parse(chat(question)).notices
    assert not parse(chat(r"\begin{figure} \frac{a}{b} \end{figure}", image="a.jpg")).notices
