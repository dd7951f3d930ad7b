"""Other tools' preference rows, as their documentation writes them."""

import csv
import json

import pytest

from mm_datamodule import MultimodalDataModule, show_sample
from mm_datamodule.errors import AmbiguousRowError, BadSampleError, ConfigError
from tests.sources.rows import chat, listed, parse, said, turns, write_jsonl

Q, GOOD, BAD = said("user", "Q"), said("assistant", "good"), said("assistant", "bad")
EARLIER = [said("user", "Hi"), said("assistant", "Hello")]


def sides(row, **options):
    chosen = parse(row, reads="pairs", **options)
    return chosen, chosen.others[0]


def trained(conversation):
    return [message.parts[0] for message in conversation.messages if message.role == "assistant" and message.loss]


def shared_gpt(role, text):
    return {"from": role, "value": text}


def typed(message):
    parts = [{"type": "text", "value": message["content"]}]
    return said(message["role"], parts, loss_weight=float(message["role"] == "assistant"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"prompt": [Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "images": None},
        {"messages": [Q, GOOD], "chosen": [GOOD], "rejected": [BAD]},
        {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
        {"system": "", "input": "Q", "chosen": "good", "rejected": "bad"},
        {"question": "Q", "response_chosen": "good", "response_rejected": "bad"},
        {
            "conversations": [shared_gpt("human", "Q")],
            "chosen": shared_gpt("gpt", "good"),
            "rejected": shared_gpt("gpt", "bad"),
        },
        {"chosen_messages": [typed(Q), typed(GOOD)], "rejected_messages": [typed(Q), typed(BAD)]},
        {"messages": [Q, GOOD], "rejected_response": "bad"},
        {"messages": [Q, GOOD], "rejected_response": [BAD], "rejected_messages": None},
        {"messages": [Q, GOOD], "rejected_messages": [Q, BAD]},
        {"query": "Q", "response": "good", "rejected_response": "bad"},
        {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_every_layout_gives_the_same_pair(row):
    before = json.dumps(row)
    chosen, rejected = sides(row)
    assert [turns(chosen), turns(rejected)] == [[["user", "Q"], ["assistant", text]] for text in ("good", "bad")]
    assert (trained(chosen), trained(rejected)) == (["good"], ["bad"])
    assert not listed(chosen, "unread") and json.dumps(row) == before


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [*EARLIER, Q], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": EARLIER, "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"chosen": [*EARLIER, Q, GOOD], "rejected": [*EARLIER, Q, BAD]},
        {"instruction": "Q", "history": [["Hi", "Hello"]], "chosen": "good", "rejected": "bad"},
        {"messages": [*EARLIER, Q, GOOD], "rejected_response": "bad"},
        {"messages": [*EARLIER, Q, GOOD], "rejected_messages": [*EARLIER, Q, BAD]},
    ],
)
def test_answers_within_the_prompt_are_not_trained_on(row):
    for side, text in zip(sides(row | {"system": "Be brief."}), ("good", "bad"), strict=True):
        assert [part for _, part in turns(side)] == ["Be brief.", "Hi", "Hello", "Q", text]
        assert trained(side) == [text]


def test_all_answers_are_trained_on_once_the_sides_have_parted():
    chosen, rejected = sides({"chosen": [Q, GOOD, *EARLIER], "rejected": [Q, BAD, *EARLIER]})
    assert (trained(chosen), trained(rejected)) == (["good", "Hello"], ["bad", "Hello"])


@pytest.mark.parametrize(("kind", "ending"), [("image", "png"), ("video", "mp4"), ("audio", "wav")])
def test_the_rejected_side_has_the_same_media_or_its_own(kind, ending):
    row = {"messages": [said("user", f"<{kind}>Hi"), EARLIER[1], Q, GOOD], kind: f"a.{ending}"}
    own = {f"rejected_{kind}s": [f"b.{ending}"]}
    for columns, name, text in (({"rejected_response": "bad"}, "a", "bad"), (own, "b", "good")):
        chosen, rejected = sides(row | columns)
        assert turns(chosen)[0] == ["user", (kind, f"a.{ending}"), "Hi"] and trained(chosen) == ["good"]
        assert turns(rejected)[0] == ["user", (kind, f"{name}.{ending}"), "Hi"] and trained(rejected) == [text]


def test_empty_image_parts_are_filled_on_both_sides():
    question = said("user", [{"type": "image", "text": None}, {"type": "text", "text": "Q"}])
    for side in sides({"prompt": [question], "chosen": [GOOD], "rejected": [BAD], "images": ["a.png"]}):
        assert turns(side)[0] == ["user", ("image", "a.png"), "Q"]


def test_two_captions_answer_their_image():
    chosen, _ = sides({"image": "a.png", "chosen": "a cat", "rejected": "a dog"})
    assert turns(chosen) == [["user", ("image", "a.png")], ["assistant", "a cat"]]


def test_what_is_no_part_of_the_pair_is_listed_or_refused():
    row = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
    assert listed(sides(row | {"answer": "42", "margin": 0.5})[0], "unread") == {"answer", "margin"}
    with pytest.raises(AmbiguousRowError, match="'prompt' is not read"):
        sides({"prompt": "other", "chosen": [Q, GOOD], "rejected": [Q, BAD]})
    with pytest.raises(BadSampleError, match="'imgs' holds an image"):
        sides(row | {"imgs": ["a.png"]})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(), 'objective="preference" needs'),
        ({"text": "words"}, 'objective="preference" needs'),
        ({"input_ids": [1, 2]}, 'objective="preference" needs'),
        ({"prompt": "Q", "completion": "A", "label": False}, 'objective="preference" needs'),
        ({"prompt": "Q", "chosen": "good", "rejected": " "}, "no rejected answer"),
        ({"prompt": "Q", "chosen": None, "rejected": "bad"}, "no chosen answer"),
        ({"messages": [Q], "rejected_response": "bad"}, "no chosen answer|chosen side has no answer"),
        ({"chosen": [Q, GOOD], "rejected": [Q]}, "rejected side has no answer"),
        ({"ask": "Q", "chosen": "good", "rejected": "bad"}, "no prompt"),
        ({"prompt": [Q, said("assistant", "other")], "chosen": [GOOD], "rejected": [BAD]}, "ends with an answer"),
        ({"prompt": [Q], "chosen": [GOOD | {"weight": 2}], "rejected": [BAD]}, "whole pair"),
        (chat("<image>Q", images=["a.png"], rejected_images=["a.png", "b.png"]), "on its rejected side, the text has"),
    ],
)
def test_a_row_that_is_no_pair_is_bad(row, cause):
    with pytest.raises(BadSampleError, match=cause):
        sides(row)


def test_llama_factorys_registry_names_its_pairs_in_json_and_in_csv(tmp_path, tiny_model):
    row = {
        "talk": [shared_gpt("human", "a cat")],
        "chosen": shared_gpt("gpt", "red"),
        "lose": shared_gpt("gpt", "blue"),
    }
    write_jsonl(tmp_path / "talk.jsonl", [row])
    write_jsonl(tmp_path / "alpaca.jsonl", [{"q": "a cat", "chosen": "red", "lose": "blue"}])
    with (tmp_path / "talk.csv").open("w") as file:
        csv.writer(file).writerows([row, row.values()])
    columns = {"chosen": "chosen", "rejected": "lose"}
    talk = {"ranking": True, "formatting": "sharegpt", "columns": columns | {"messages": "talk"}}
    registry = {
        "jsonl": talk | {"file_name": "talk.jsonl"},
        "csv": talk | {"file_name": "talk.csv"},
        "alpaca": {"file_name": "alpaca.jsonl", "ranking": True, "columns": columns | {"prompt": "q"}},
    }
    (path := tmp_path / "dataset_info.json").write_text(json.dumps(registry))
    settings = {"mixture": "jsonl+csv+alpaca", "registry": path, "max_length": 64}
    data = MultimodalDataModule(tiny_model("qwen2_vl"), objective="preference", **settings)
    for name in registry:
        shown = show_sample(data, dataset=name)
        answers = [next(one.text for one in side.stretches if one.labelled) for side in (shown, *shown.later)]
        assert answers == ["red", "blue"]
    with pytest.raises(ConfigError, match=r'`ranking`.*objective="preference"'):
        MultimodalDataModule(tiny_model("qwen2_vl"), **settings).train_dataloader()


def test_two_answers_in_one_list_get_a_remedy_that_works():
    row = {"instruction": "Q", "output": ["good", "bad"]}
    with pytest.raises(BadSampleError, match=r"chosen: output\.0, rejected: output\.1"):
        parse(row, reads="pairs")
    pair = parse(row, reads="pairs", columns={"chosen": "output.0", "rejected": "output.1"})
    assert [turns(side)[-1] for side in (pair, pair.others[0])] == [["assistant", "good"], ["assistant", "bad"]]
