"""Columns are read by their meaning. One that may belong in the sample stops setup, with remedies that work."""

import pytest

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import AmbiguousRowError, BadSampleError, DataError
from mm_datamodule.mixture.filters import parse_filters
from mm_datamodule.types.notices import WEIGHTED
from tests.sources.rows import answers, chat, listed, parse, remedy, said, turns, write_jsonl

PASSAGE, PROSE = "Lima lies on the coast.", "It was founded in 1535."
QA = {"question": "Capital?", "answer": "Lima"}
IMAGE = ("image", "a.jpg")


def question_of(row, **options):
    return turns(parse(row, **options))[0][1:]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Be brief.", "question": "Capital?", "output": "Lima"}, ["Be brief.\n\nCapital?"]),
        (QA | {"instruction": "Be brief.", "hint": "Peru"}, ["Be brief.\n\nPeru\n\nCapital?"]),
        ({"instruction": "Capital?", "context": PASSAGE, "response": "Lima"}, [f"{PASSAGE}\n\nCapital?"]),
        ({"Question": "Capital?", "Passage": PASSAGE, "Answer": "Lima"}, [f"{PASSAGE}\n\nCapital?"]),
        (QA | {"contexts": [PASSAGE, PROSE], "hint": None}, [f"{PASSAGE}\n\n{PROSE}\n\nCapital?"]),
        (chat("Capital?", PASSAGE, context=PASSAGE), [f"{PASSAGE}\n\nCapital?"]),
        (chat("<image>\nCapital?", hint=PASSAGE, image="a.jpg"), [IMAGE, f"{PASSAGE}\n\nCapital?"]),
        (chat([{"image": "a.jpg"}, {"text": "Capital?"}], hint=PASSAGE), [IMAGE, f"{PASSAGE}\n\nCapital?"]),
        (chat("Lima lies\non the coast. Capital?", context=PASSAGE), ["Lima lies\non the coast. Capital?"]),
        (QA | {"context": 4096}, ["Capital?"]),
    ],
)
def test_an_instruction_and_passages_come_once_before_the_question(row, expected):
    assert question_of(row) == expected


def test_both_sides_of_a_pair_get_the_passage_and_the_choices():
    row = {"question": "Capital?", "context": PASSAGE, "choices": ["Lima", "Cusco"], "chosen": "A", "rejected": "B"}
    pair = parse(row, reads="pairs")
    assert turns(pair)[0] == turns(pair.others[0])[0] == ["user", f"{PASSAGE}\n\nCapital?\nA. Lima\nB. Cusco"]


def test_naming_one_passage_leaves_the_others_out():
    assert question_of(QA | {"passages": [PASSAGE, PROSE]}, columns={"context": "passages.1"}) == [
        f"{PROSE}\n\nCapital?"
    ]


@pytest.mark.parametrize("row", [QA, chat("Capital?", "Lima")])
def test_a_system_message_and_reasoning_are_read_from_columns(row):
    conversation = parse(row | {"system_message": "Be brief.", "reasoning": PROSE})
    assert turns(conversation) == [["system", "Be brief."], ["user", "Capital?"], ["assistant", "Lima"]]
    assert conversation.messages[-1].extras == {"reasoning_content": PROSE}


def test_reasoning_that_the_answer_holds_is_not_written_again():
    assert not parse(QA | {"answer": f"<think>{PROSE}</think>Lima", "reasoning": PROSE}).messages[-1].extras


def test_a_caption_may_have_a_system_prompt():
    assert turns(parse({"image": "a.jpg", "text": "A", "system": "S"}))[:2] == [["system", "S"], ["user", IMAGE]]


def test_a_reasoning_effort_is_no_reasoning():
    row = {"input": [said("user", "Q")], "output": "A", "reasoning": "off", "system_prompt": "S"}
    assert parse(row) == parse(chat(system="S"))


def test_a_true_or_false_answer_is_text():
    assert turns(parse({"question": "Is it?", "passage": PASSAGE, "answer": False}))[1] == ["assistant", "false"]


@pytest.mark.parametrize(
    "columns",
    [
        {"A": "Mars", "B": "Sun", "answer": "A"},
        {"option_a": "Mars", "option_b": "Sun", "option_c": None, "correct_answer": "A"},
        {"opa": "Mars", "opb": "Sun", "cop": 0},
        {"choice1": "Mars", "choice2": "Sun", "label": 0},
        {"choices": ["Mars", "Sun"], "answer": 0.0},
        {"choices": ["(A) Mars", "(B) Sun"], "answer": "0"},
        {"options": "['Mars', 'Sun']", "answer": "A"},
        {"options": {"A": "Mars", "B": "Sun"}, "answer_idx": "A"},
        {"choices": {"text": ["Mars", "Sun"], "label": ["A", "B"]}, "answerKey": "A"},
        {"options": [{"key": "A", "value": "Mars"}, {"key": "B", "value": "Sun"}], "answer": "A"},
        {"question": "Planet?\nA. Mars\nB. Sun", "choices": ["Mars", "Sun"], "answer": [0]},
    ],
)
def test_choices_become_lettered_lines(columns):
    conversation = parse({"question": "Planet?"} | columns)
    assert turns(conversation) == [["user", "Planet?\nA. Mars\nB. Sun"], ["assistant", "A"]]
    assert not listed(conversation, "unread")


def test_choices_in_a_csv_file_stay_as_they_were_typed(tmp_path, opened):
    (tmp_path / "rows.csv").write_text("Question,A,B,C,Answer\nWhich?,1.50,TRUE,[1],B\n")
    assert turns(opened(tmp_path / "rows.csv").read(0))[0] == ["user", "Which?\nA. 1.50\nB. TRUE\nC. [1]"]


def test_a_question_that_only_mentions_the_choices_gets_their_letters():
    row = {"question": "Mars or Sun?", "choices": ["Mars", "Sun"], "answer": 2}
    assert turns(parse(row)) == [["user", "Mars or Sun?\nA. Mars\nB. Sun"], ["assistant", "B"]]


def floats(answer, choices=("granite", "iron", "cork")):
    return {"question": "Which floats?", "choices": list(choices), "answer": answer}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([floats(2), floats(1), floats(0)], ["C", "B", "A"]),
        ([floats(2), floats(1), floats(3)], ["B", "A", "C"]),
        ([floats("2", "124"), floats("cork")], ["2", "cork"]),
        ([floats(2, (1, 2, 4)), floats(0)], ["C", "A"]),
        ([floats(2)] * 301 + [floats(0)], ["C"] * 301 + ["A"]),
    ],
)
def test_the_whole_dataset_shows_how_answers_count(tmp_path, opened, rows, expected):
    assert answers(opened(write_jsonl(tmp_path / "rows.jsonl", rows))) == expected


def test_answers_that_do_not_show_how_they_count_stop_setup(tmp_path, opened):
    path = write_jsonl(tmp_path / "rows.jsonl", [floats(2, (4, 8, 2)), floats(1, (1, 3, 5))])
    with pytest.raises(DataError, match=r"rows\.jsonl, row 1: its answer is 2") as error:
        opened(path).read(0)
    followed = [answers(opened(path, **remedy(error, "columns", number))) for number in range(3)]
    assert followed == [["C", "B"], ["B", "A"], ["2", "1"]]


def test_answers_that_count_in_both_ways_stop_setup(tmp_path, opened):
    with pytest.raises(DataError, match="row 2: its answer is 3"):
        answers(opened(write_jsonl(tmp_path / "rows.jsonl", [floats(0), floats(3)])))


def test_a_letter_that_no_choice_has_is_a_bad_row():
    with pytest.raises(BadSampleError, match="its answer is D, and its choices are only A, B, C"):
        parse(floats("D"))


def test_an_answer_of_minus_one_is_no_answer():
    assert [message.role for message in parse(floats(-1)).messages] == ["user"]


@pytest.mark.parametrize("stored", ["parquet", "saved", "object", "stream"])
def test_a_class_label_is_trained_on_by_its_name(tmp_path, opened, stored):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([{"question": "Which?", "answer": number} for number in (1, 0)])
    dataset = dataset.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    dataset.to_parquet(tmp_path / "parquet.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    paths = {"parquet": {"path": tmp_path / "parquet.parquet"}, "saved": {"path": tmp_path / "saved"}}
    origin = (paths | {"object": {"dataset": dataset}, "stream": {"dataset": dataset.to_iterable_dataset()}})[stored]
    for wanted in (1, "dog"):
        source = opened(**origin, filters=parse_filters({"answer": wanted}), keep=("answer",))
        [row] = [row for _, row in source.stream(0, 1) if row]
        assert (turns(row)[1], row.columns) == (["assistant", "dog"], {"answer": "dog"})


@pytest.mark.parametrize("names", [["A", "B", "C"], ["1", "2", "3"], ["first", "second", "third"]])
def test_a_class_label_picks_one_of_the_choices(opened, names):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([floats(1)]).cast_column("answer", datasets.ClassLabel(names=names))
    assert answers(opened(dataset=dataset)) == ["B"]


@pytest.mark.parametrize("value", [PROSE, "Short.", "利马建于一五三五年", [{"title": "Lima", "text": PROSE}]])
@pytest.mark.parametrize("row", [QA, {"text": "T"}, {"image": "a.jpg", "caption": "C"}])
def test_an_unread_column_of_prose_stops_setup_until_it_is_ignored_or_kept(row, value):
    with pytest.raises(AmbiguousRowError, match=r"'extra' is not read.*It holds .*`columns: ") as error:
        parse(row | {"extra": value})
    assert repr(value) in str(error.value)
    assert parse(row | {"extra": value}, **remedy(error, "ignore")) == parse(row)
    assert parse(row | {"extra": value}, keep=("extra",)) == parse(row)


def test_each_way_to_read_an_ambiguous_column_works():
    row = QA | {"context": PASSAGE, "Lecture notes": PROSE}
    with pytest.raises(AmbiguousRowError) as error:
        parse(row)
    before, answer, reasoning = (parse(row, **remedy(error, "columns", number)) for number in range(3))
    assert turns(before)[0] == ["user", f"{PASSAGE}\n\n{PROSE}\n\nCapital?"]
    assert turns(answer) == [["user", f"{PASSAGE}\n\nCapital?"], ["assistant", PROSE]]
    assert (turns(reasoning)[1], reasoning.messages[1].extras) == (["assistant", "Lima"], {"reasoning_content": PROSE})


def test_a_text_with_a_summary_is_read_either_way_round():
    with pytest.raises(AmbiguousRowError) as error:
        parse(row := {"text": "Long article.", "summary": "Short."})
    forth, back = (turns(parse(row, **remedy(error, "columns", number))) for number in range(2))
    assert forth == [["user", "Long article."], ["assistant", "Short."]]
    assert back == [["user", "Short."], ["assistant", "Long article."]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"query": "Peru"}, "Peru\n\nCapital?"),
        ({"instruction": "Lima"}, "Lima\n\nCapital?"),
        ({"document": PASSAGE}, f"{PASSAGE}\n\nCapital?"),
        ({"context": {"title": ["Lima"], "sentences": [[PASSAGE]]}}, f"Lima\n\n{PASSAGE}\n\nCapital?"),
        ({"options": [1, 2]}, "Capital?\nA. 1\nB. 2"),
        ({"A": "Lima", "B": "Cusco"}, "Capital?\nA. Lima\nB. Cusco"),
    ],
)
def test_an_input_that_the_messages_lack_stops_setup(parsed, columns, expected):
    row = chat("Capital?", "Lima", **columns)
    with pytest.raises(DataError, match="may belong in the sample") as error:
        parsed(row)
    assert turns(parsed(row, **remedy(error, "columns"))) == [["user", expected], ["assistant", "Lima"]]
    assert turns(parsed(row, **remedy(error, "ignore"))) == [["user", "Capital?"], ["assistant", "Lima"]]


def test_an_input_beside_a_named_question_stops_setup():
    row, named = {"ask": "Add", "input": "1, 2", "answer": "3"}, {"source": "ask"}
    with pytest.raises(AmbiguousRowError) as error:
        parse(row, columns=named)
    assert question_of(row, columns=named | remedy(error, "columns")["columns"]) == ["Add\n1, 2"]


@pytest.mark.parametrize(
    "row",
    [
        QA | {"category": "capitals of the world", "title": "All about Peru.", "meta": {"note": PROSE}},
        QA | {"grade": "grade 5", "verified": "yes", "created": "2024-05-01 10:00", "score": 0.5},
        QA | {"answer": f"{PROSE} Lima", "explanation": PROSE},
        chat("Capital?", "Lima", critique=PROSE, prompt=[said("user", "Capital?")], query="<image>Capital?"),
    ],
)
def test_bookkeeping_and_what_the_sample_holds_stop_nothing(row):
    assert question_of(row) == ["Capital?"]


@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [
        ("label", 0, 1),
        ("label", "false", "true"),
        ("label", "0", "1"),
        ("is_correct", 0.0, 1.0),
        ("label", "bad", "ok"),
    ],
)
def test_an_answer_to_avoid_is_a_bad_row(column, bad, good):
    avoided, wanted = ({"prompt": "Hi", "completion": "Go away.", column: rating} for rating in (bad, good))
    with pytest.raises(BadSampleError, match="marks an answer to avoid") as error:
        parse(avoided)
    assert parse(avoided, **remedy(error, "filters")) is None
    assert parse(wanted, **remedy(error, "filters")) == parse(avoided, **remedy(error, "ignore")) == parse(wanted)


def test_a_label_of_0_among_other_classes_is_no_verdict(tmp_path, opened):
    rows = [{"image": "a.jpg", "caption": name, "label": number} for number, name in enumerate(["cat", "dog", "eel"])]
    assert answers(opened(write_jsonl(tmp_path / "rows.jsonl", rows))) == ["cat", "dog", "eel"]


def test_a_list_of_weights_in_a_tokenised_row_is_asked_about():
    with pytest.raises(AmbiguousRowError) as error:
        parse(row := {"input_ids": [1, 2], "weights": [0.5, 2]})
    assert parse(row, **remedy(error, "columns")).fields["loss_weight"] == [0.5, 2]
    assert parse(row, **remedy(error, "ignore")).passed_on == ("weights",)


@pytest.mark.parametrize("row", [QA, chat(), {"input_ids": [1, 2]}])
def test_a_weight_is_a_loss_weight_only_if_columns_says_so(row):
    with pytest.raises(AmbiguousRowError, match="its weight is 70") as error:
        parse(row | {"weight": 70})
    assert [parse(row | {"weight": 70}, **remedy(error, name)).weight for name in ("columns", "ignore")] == [70, 1]


@pytest.mark.parametrize("column", ["loss_weight", "sample_weight", "loss_scale"])
def test_a_tokenised_rows_weight_is_applied(column):
    row = parse({"input_ids": [1, 2], column: 0.1})
    assert (row.weight, row.notices) == (0.1, (WEIGHTED,))
    with pytest.raises(BadSampleError, match="no token to train on") as error:
        parse({"input_ids": [1, 2], column: 0})
    ignored = parse({"input_ids": [1, 2], column: 0}, **remedy(error, "ignore"))
    assert (ignored.weight, ignored.fields[column]) == (1, 0)


@pytest.mark.parametrize(("column", "train", "held_out"), [("split", "train", "test"), ("Set", "train2014", "val2014")])
def test_one_held_out_row_among_training_rows_stops_setup(tmp_path, opened, column, train, held_out):
    rows = [chat(answer=str(number), **{column: held_out if number == 151 else train}) for number in range(200)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(DataError, match=f"row 152: its {column} is '{held_out}'") as error:
        opened(path).read(151)
    source = opened(path, **remedy(error, "filters"))
    assert [number for number in range(200) if source.read(number) is None] == [151]
    assert len(answers(opened(path, **remedy(error, "ignore")))) == 200
    assert answers(opened(path, skip=151, limit=1)) == ["151"]


@pytest.mark.parametrize("options", [{}, {"prefix": "Be brief. "}])
def test_an_empty_question_is_a_bad_row(tmp_path, opened, options):
    (tmp_path / "rows.csv").write_text("image,question,answer\nb.png,,Yes\na.png,Is it?,No\n")
    empty = [chat(content, image="a.jpg") for content in ("", None, [], [{"type": "image"}, {"text": " "}])]
    empty += [{"messages": chat()["messages"] + chat("")["messages"]}]
    source = opened(write_jsonl(tmp_path / "rows.jsonl", [*empty, chat(), chat("<image>", image="a.jpg")]), **options)
    for one, number in [(opened(tmp_path / "rows.csv", **options), 0), *((source, n) for n in range(len(empty)))]:
        with pytest.raises(BadSampleError, match="the row has no question"):
            one.read(number)
    assert turns(source.read(len(source) - 1))[0][1] == IMAGE


def test_where_no_row_has_a_question_the_media_are_the_question(parsed):
    assert turns(parsed(chat("", image="a.jpg"))) == [["user", IMAGE], ["assistant", "A"]]


@pytest.mark.parametrize("batching", ["pack", "stream"])
def test_one_ambiguous_row_stops_a_run_that_skips_bad_rows(tmp_path, tiny_model, batching):
    rows = [QA | {"lecture": PROSE if number == 77 else None} for number in range(200)]
    settings = {"mixture": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "max_length": 512, "num_workers": 0}
    data = MultimodalDataModule(tiny_model("llama"), on_bad_sample="skip", batching=batching, **settings)
    with pytest.raises(DataError, match=r"rows\.jsonl, row 78: the column 'lecture' is not read"):
        list(data.train_dataloader())


@pytest.mark.parametrize("media", [{}, {"image": "a.jpg"}])
@pytest.mark.parametrize("label", [{"label": 1}, {"sentiment": "positive"}, {"Target": "good"}])
def test_a_text_with_a_label_stops_and_both_remedies_work(media, label):
    row = {"text": PASSAGE, **media, **label}
    with pytest.raises(AmbiguousRowError) as error:
        parse(row)
    asked, answered = turns(parse(row, **remedy(error, "columns")))
    assert (asked[-1], answered[-1]) == (PASSAGE, *map(str, label.values()))
    assert turns(parse(row, **remedy(error, "ignore")))[-1] == ["assistant", PASSAGE]
    assert parse(row | {"label_text": "fine"}, **remedy(error, "columns"))


@pytest.mark.parametrize(("column", "answer"), [("candidates", "B"), ("choice_list", 0), ("cities", "B")])
def test_options_under_an_unknown_name_stop_and_the_remedy_reads_them(parsed, column, answer):
    row = QA | {column: ["Cusco", "Lima"], "answer": answer}
    with pytest.raises(DataError, match=column) as error:
        parsed(row)
    assert turns(parsed(row, **remedy(error, "columns")))[0] == ["user", "Capital?\nA. Cusco\nB. Lima"]


def test_a_list_stops_nothing_unless_the_answer_may_pick_from_it():
    assert question_of(QA | {"cities": ["Cusco", "Lima"], "answer": 2}) == ["Capital?"]
    assert question_of(QA | {"tags": ["maps", "peru"], "answer": "B"}) == ["Capital?"]
    assert question_of(QA | {"a0": "Cusco", "a1": "Lima", "answer": "B"}) == ["Capital?\nA. Cusco\nB. Lima"]


@pytest.mark.parametrize("rating", [{"label": -1}, {"is_correct": "no"}, {"reward": -1.0}, {"reward": 0}])
def test_other_ways_to_mark_an_answer_to_avoid(rating):
    with pytest.raises(BadSampleError, match="answer to avoid") as error:
        parse(QA | rating)
    assert parse(QA | rating, **remedy(error, "filters")) is None
    assert parse(QA | dict.fromkeys(rating, 0.5), **remedy(error, "filters"))


def test_a_messages_keys_are_read_by_their_meaning():
    call = {"name": "tide_at", "arguments": {}}
    answer = said("assistant", "Lima", Reasoning_Trace=PROSE, toolCalls=[call])
    extras = parse({"messages": [said("user", "Capital?"), answer]}).messages[-1].extras
    assert extras == {"reasoning_content": PROSE, "tool_calls": [{"type": "function", "function": call}]}
    row = {"messages": [said("user", "Capital?", context=PASSAGE), said("assistant", "Lima")]}
    with pytest.raises(BadSampleError, match="has context") as error:
        parse(row)
    assert question_of(row, **remedy(error, "ignore")) == ["Capital?"]
    with pytest.raises(AmbiguousRowError, match="retrieved_context"):
        parse(chat(retrieved_context=PASSAGE))


def test_a_subset_or_a_fold_may_name_the_split(tmp_path, opened):
    path = write_jsonl(tmp_path / "rows.jsonl", [chat(fold="train"), chat(fold="held-out")])
    with pytest.raises(DataError, match="fold: train"):
        answers(opened(path))


@pytest.mark.parametrize("batching", ["pack", "stream"])
@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"is_answer": [0] * 5 + [1] * 5}, "'is_answer' may say"),
        ({"prompt_length": 5}, "'prompt_length' may say"),
        ({"labels": [-1] * 5 + [*range(5, 10)]}, "labels hold -1"),
        ({"labels": [*range(1, 11)]}, "would shift them again"),
        ({"seq_lengths": [4, 6]}, "already packed"),
    ],
)
def test_a_tokenised_row_that_means_other_labels_is_named(tmp_path, batching, columns, cause):
    plain = {"input_ids": list(range(10))}
    path = write_jsonl(tmp_path / "rows.jsonl", [plain, plain | columns, plain])
    data = MultimodalDataModule(
        mixture=str(path), max_length=16, batching=batching, num_workers=0, on_bad_sample="raise"
    )
    with pytest.raises(DataError, match=f"row 2: .*{cause}"):
        list(data.train_dataloader())
