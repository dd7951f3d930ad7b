"""Rows with the columns of well-known datasets are read, and the remedies that their messages give work as written."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_datamodule.errors import BadSampleError
from tests.sources.rows import chat, listed, parse, remedy, said, turns
from tests.sources.test_unread import PNG

ASKED, ANSWER, WORSE = "What is the date of the letter?", "The fifth of May.", "It has no date at all."
IMAGE = {"bytes": PNG, "path": None}
# The columns and their types are the published ones. The values are made up.
PUBLISHED = {
    "The Cauldron": {
        "images": [IMAGE],
        "texts": [{"user": ASKED, "assistant": ANSWER, "source": "Diagram Image to Text"}],
    },
    "DocVQA": {
        "questionId": "337",
        "question": ASKED,
        "question_types": ["handwritten", "form", "table or list of things"],
        "image": IMAGE,
        "docId": 279,
        "ucsf_document_id": "xnbl0037",
        "ucsf_document_page_no": "1",
        "answers": [ANSWER, "on the fifth of May"],
        "data_split": "val",
    },
    "DocVQA with OCR": {
        "image": IMAGE,
        "question": ASKED,
        "answers": [ANSWER],
        "question_id": 337,
        "ocr_results": {"page": 1, "lines": [{"text": "Dear Sir or Madam,", "bounding_box": [1, 2, 3, 4]}]},
        "other_metadata": {"ucsf_document_id": "xnbl0037", "doc_id": 279, "image": "documents/xnbl0037_1.png"},
    },
    "LLaVA-Video": {
        "id": "028CE",
        "conversations": [{"from": "human", "value": f"<image>\n{ASKED}"}, {"from": "gpt", "value": ANSWER}],
        "data_source": "0_30_s_academic_v0_1",
        "video": "academic_source/Charades/028CE.mp4",
    },
    "OpenR1-Math": {
        "problem": ASKED,
        "solution": "Count the days from the first of the month.",
        "answer": "5",
        "problem_type": "Logic and Puzzles",
        "question_type": "math-word-problem",
        "source": "olympiads",
        "uuid": "586fd646-76d6-5070-8c81-9993ab9d8559",
        "is_reasoning_complete": [True, True],
        "generations": [ANSWER, "<think>Let me try another way.</think> The sixth."],
        "correctness_math_verify": [True, False],
        "correctness_llama": None,
        "finish_reasons": None,
        "correctness_count": 1,
        **chat(ASKED, ANSWER),
    },
    "UltraFeedback": {
        "prompt": ASKED,
        "prompt_id": "086b3e24f29b8956a01059f79c56db35",
        "chosen": chat(ASKED, ANSWER)["messages"],
        "rejected": chat(ASKED, WORSE)["messages"],
        "score_chosen": 8.0,
        "score_rejected": 4.5,
        **chat(ASKED, ANSWER),
    },
    "RLAIF-V": {
        "ds_name": "RLAIF-V",
        "image": IMAGE,
        "question": ASKED,
        "chosen": ANSWER,
        "rejected": WORSE,
        "origin_dataset": "OK-VQA",
        "origin_split": '{"model": "OmniLMM-12B", "feedback_model": "OmniLMM-12B", "type": "question_answering"}',
        "idx": "OmniLMM-12B_OmniLMM-12B_1",
        "image_path": "coco2017/train2017/000000489773.jpg",
    },
    "Alpaca": {
        "instruction": ASKED,
        "input": "",
        "output": ANSWER,
        "text": f"Below is a task. Write a response to it.\n\n### Instruction:\n{ASKED}\n\n### Response:\n{ANSWER}",
        "prompt": f"### Instruction:\n{ASKED}\n\n### Output:\n{ANSWER}",
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_dataset_is_read_with_all_its_columns(name, tmp_path, opened):
    row = PUBLISHED[name]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    conversation = opened(tmp_path / "rows.parquet", reads="pairs" if "chosen" in row else "answers").read(0)
    assert [message.texts() for message in conversation.messages] == [[ASKED], [ANSWER]]
    assert len(conversation.media) == (not {"image", "images", "video"}.isdisjoint(row))
    assert not listed(conversation, "warning")
    if "chosen" in row:
        assert [message.texts() for message in conversation.others[0].messages] == [[ASKED], [WORSE]]


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        (chat(avatarUrl="https://host/a.png"), {"avatarUrl"}),
        (chat(image=PNG, flickr_300k_url="https://host/a.jpg"), {"flickr_300k_url"}),
        (chat(image=PNG, imgname="a.png"), {"imgname"}),
        (
            chat(audio=b"RIFF", begin_time=100.2, end_time=103.5, original_full_path="youtube/a.opus"),
            {"begin_time", "end_time", "original_full_path"},
        ),
    ],
    ids=["OpenHermes", "TextVQA", "ChartQA", "GigaSpeech"],
)
def test_columns_that_say_where_a_row_came_from_are_only_listed(row, unread):
    conversation = parse(row)
    assert listed(conversation, "unread") == unread
    assert all(item.start is item.end is None for item in conversation.media)


@pytest.mark.parametrize(("column", "kind"), [("image_id", "image"), ("imgName", "image"), ("video_id", "video")])
def test_a_question_with_an_items_id_and_no_item_is_a_bad_row(column, kind):
    with pytest.raises(BadSampleError, match=f"it has {column} but no {kind}") as error:
        parse(row := {"question": "Q", "answer": "A", column: "0017"})
    assert turns(parse(row, **remedy(error, "columns")))[0] == ["user", (kind, "0017"), "Q"]
    assert turns(parse(row, **remedy(error, "ignore")))[0] == ["user", "Q"]


def test_an_items_id_is_bookkeeping_beside_the_item_or_plain_text():
    assert listed(parse({"text": "A transcript.", "video_id": "v_01"}), "harmless") == {"video_id"}
    assert listed(parse(chat(video_id="v_01", video="a.mp4")), "harmless") == {"video_id"}


@pytest.mark.parametrize(
    "meta", [{"photos": ["a.jpg", "b.jpg"], "score": 1}, {"left": "a.jpg", "right": {"shot": "b.jpg"}}]
)
def test_the_remedy_for_media_inside_an_object_reads_them(meta):
    with pytest.raises(BadSampleError) as error:
        parse(row := chat(meta=meta))
    assert turns(parse(row, **remedy(error, "columns")))[0] == ["user", ("image", "a.jpg"), ("image", "b.jpg"), "Q"]


def test_objects_may_be_json_text():
    row, objects = chat("<ref-object>", "<bbox>", image="a.jpg"), {"ref": ["kite"], "bbox": [[1, 2, 3, 4]]}
    assert parse(row | {"objects": json.dumps(objects)}) == parse(row | {"objects": objects})


def test_the_remedy_for_a_list_of_captions_reads_the_first():
    with pytest.raises(BadSampleError) as error:
        parse(row := {"image": "a.jpg", "caption": ["A kite.", "A red kite."]})
    assert turns(parse(row, **remedy(error, "columns")))[1] == ["assistant", "A kite."]


def test_squads_answers_are_read_when_columns_names_them():
    row = {"question": "Q", "answers": {"text": ["b", "a", "a"], "answer_start": [1, 5, 5]}}
    assert turns(parse(row, columns={"target": "answers"}))[1] == ["assistant", "a"]


def test_a_call_that_joins_an_answer_brings_its_reasoning():
    call = said("tool_call", '{"name": "f", "arguments": {}}', reasoning_content="Then call.")
    messages = [said("user", "Q"), said("assistant", "A", reasoning_content="First say."), call]
    assert parse({"messages": messages}).messages[1].extras["reasoning_content"] == "First say.\nThen call."
