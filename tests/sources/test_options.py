import pytest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.filters import parse_filters
from mm_datamodule.types.budgets import Limits
from tests.sources.rows import answers, chat, numbered, turns, write_jsonl


def test_source_and_target_choose_among_columns(parsed):
    row = chat("no", "no", en="Hello", de={"best": ["Hallo"]}, image="no.jpg", photo="a.jpg")
    conversation = parsed(row, columns={"source": "en", "target": "de.best.0", "images": "photo"})
    assert turns(conversation) == [["user", ("image", "a.jpg"), "Hello"], ["assistant", "Hallo"]]


def test_choosing_alpacas_instruction_keeps_its_input(parsed):
    row = {"instruction": "Add", "input": "1, 2", "sum": "3"}
    assert turns(parsed(row, columns={"source": "instruction", "target": "sum"}))[0] == ["user", "Add\n1, 2"]


def test_a_target_and_a_prefix_make_a_transcription_task(parsed):
    row = {"wav": "a.wav", "sentence": "A"}
    conversation = parsed(row, columns={"audio": "wav", "target": "sentence"}, prefix="Transcribe:\n<audio>")
    assert turns(conversation) == [["user", "Transcribe:", ("audio", "a.wav")], ["assistant", "A"]]


def test_roles_and_message_keys_are_renamed(parsed):
    row = {"dialog": [{"who": "Alice", "says": "Q"}, {"who": "bob", "says": "A"}]}
    options = {"roles": {"alice": "user", "Bob": "assistant"}, "message_keys": {"role": "who", "content": "says"}}
    assert turns(parsed(row, columns={"messages": "dialog"}, **options)) == [["user", "Q"], ["assistant", "A"]]


def test_prefix_and_suffix_wrap_the_first_questions_text(parsed):
    row = {"messages": chat("<image>\nQ")["messages"] + chat()["messages"], "image": "a.jpg"}
    first, _, second, _ = turns(parsed(row, prefix="P ", suffix=" S"))
    assert (first, second) == (["user", ("image", "a.jpg"), "P Q S"], ["user", "Q"])


def test_a_rows_own_system_prompt_wins(parsed):
    own_message = {"messages": [{"role": "system", "content": "own"}, *chat()["messages"]]}
    for row, expected in [
        (chat(), "ours"),
        (chat(system=""), "ours"),
        (chat(system="own"), "own"),
        (own_message, "own"),
    ]:
        assert turns(parsed(row, system_prompt="ours")) == [["system", expected], ["user", "Q"], ["assistant", "A"]]


def test_filters_leave_rows_out_before_they_can_be_bad(tmp_path, opened):
    rows = [chat(meta={"score": 0.9}), {"meta": {"score": 0.1}}, chat()]
    source = opened(write_jsonl(tmp_path / "a.jsonl", rows), filters=parse_filters({"meta.score": {"min": 0.5}}))
    assert [source.read(row) is not None for row in range(3)] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"image": "foto"}}, "no row has the column 'foto'"),
        ({"filters": parse_filters({"lnag": "en"})}, "no row has the column 'lnag'"),
        ({"columns": {"photo": "image"}}, "Keys are our names"),
        ({"media_dir": "/no/such/folder"}, "/no/such/folder is not a folder"),
    ],
)
def test_a_misspelt_option_fails_at_once(parsed, options, cause):
    with pytest.raises(ConfigError, match=f"Dataset 'data': .*{cause}"):
        parsed(chat(photo="a.jpg"), **options)


def test_a_column_that_one_late_row_has_is_no_typing_error(tmp_path, opened):
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(0, 302), chat(photo="a.jpg")])
    assert opened(path, columns={"image": "photo"}).read(302).media[0].source == str(tmp_path / "a.jpg")


def test_skip_and_limit_span_files_and_leave_later_ones_unread(tmp_path, opened):
    write_jsonl(tmp_path / "0.jsonl", numbered(0, 3))
    write_jsonl(tmp_path / "1.jsonl", numbered(3, 6))
    (tmp_path / "2.jsonl").write_text("[ cut short")
    source = opened(tmp_path / "*.jsonl", skip=2, limit=3)
    assert answers(source) == ["2", "3", "4"]
    assert source.locate(2) == (str(tmp_path / "1.jsonl"), 2)
    assert [row for row, _ in source.stream(1, 2)] == [1]
    with pytest.raises(IndexError):
        source.read(3)


def test_media_paths_start_at_each_files_folder_or_at_media_dir(tmp_path, opened):
    paths = [write_jsonl(tmp_path / name / "a.jsonl", [chat(image="./é/猫.jpg")]) for name in "xy"]
    assert [opened(paths).read(row).media[0].source for row in (0, 1)] == [f"{tmp_path}/{n}/é/猫.jpg" for n in "xy"]
    assert opened(paths, media_dir="s3://bucket/m/").read(0).media[0].source == "s3://bucket/m/é/猫.jpg"


@pytest.mark.parametrize("url", ["http://127.0.0.1/a.jpg", "s3://bucket/media2/a.jpg", "s3://bucket/media/a::s3://b/a"])
def test_a_url_in_a_row_needs_permission(parsed, url):
    for row in (chat(image=url), chat(video=[[url]]), chat([{"type": "image_url", "image_url": {"url": url}}])):
        with pytest.raises(BadSampleError, match="allow_urls"):
            parsed(row, media_dir="s3://bucket/media")
    assert parsed(chat(image=url), allow_urls=True).media[0].source == url


def test_a_url_under_media_dir_needs_none(parsed):
    url = "s3://bucket/media/a.jpg"
    assert parsed(chat(image=url), media_dir="s3://bucket/media").media[0].source == url


def test_a_mistyped_protocol_costs_only_its_row(parsed):
    with pytest.raises(BadSampleError, match="unknown protocol"):
        parsed(chat(image="htp://127.0.0.1/a.jpg"), allow_urls=True)


def test_the_key_covers_each_option_that_changes_rows(tmp_path, opened):
    path = write_jsonl(tmp_path / "a.jsonl", [chat(n=1)] * 3)
    changes = [
        {},
        {"skip": 1},
        {"limit": 1},
        {"prefix": "x"},
        {"suffix": "x"},
        {"system_prompt": "x"},
        {"allow_urls": True},
        {"is_video": True},
        {"media_dir": "/"},
        {"columns": {"target": "n"}},
        {"roles": {"a": "user"}},
        {"message_keys": {"role": "a"}},
        {"filters": parse_filters({"n": 1})},
        {"limits": Limits(max_nesting=9)},
        {"limits": Limits(max_row_bytes=9)},
    ]
    assert len({opened(path, **change).key for change in changes}) == len(changes)
    assert opened(path, subset="head", min_length=5).key == opened(path).key


def test_the_remedies_for_a_context_and_for_a_false_label_work(parsed):
    row = {"instruction": "Who?", "context": "Bob did it.", "response": "Bob"}
    assert turns(parsed(row, columns={"input": "context"})) == [["user", "Who?\nBob did it."], ["assistant", "Bob"]]
    both = parse_filters({"label": [True, False]})
    assert turns(parsed(chat(label=False), filters=both)) == [["user", "Q"], ["assistant", "A"]]


def test_kept_columns_are_carried_along_and_still_trained_on(parsed):
    row = {"question": "Q", "answer": "A", "patient": 7, "meta": {"ward": "B"}, "topic": "Hearts and lungs"}
    conversation = parsed(row, keep=("answer", "meta.ward", "topic"), group_by="patient")
    assert conversation.columns == {"answer": "A", "meta.ward": "B", "topic": "Hearts and lungs", "patient": 7}
    assert turns(conversation) == [["user", "Q"], ["assistant", "A"]]
    assert not conversation.notices
    assert parsed({"input_ids": [1, 2], "patient": 7}, group_by="patient").columns == {"patient": 7}


def test_a_csv_files_kept_columns_may_be_spelt_as_its_header_does(tmp_path, opened):
    (tmp_path / "rows.csv").write_text("Question,Answer,Patient ID\nQ,007,12\n")
    conversation = opened(tmp_path / "rows.csv", keep=("Answer",), group_by="Patient ID").read(0)
    assert conversation.columns == {"Answer": "007", "Patient ID": 12}
    assert turns(conversation) == [["user", "Q"], ["assistant", "007"]]


@pytest.mark.parametrize("options", [{"keep": ("patinet",)}, {"group_by": "patinet"}])
def test_a_kept_column_that_no_row_has_is_refused(parsed, options):
    with pytest.raises(ConfigError, match="no row has the column 'patinet'"):
        parsed(chat(patient=7), **options)


def test_a_row_needs_a_value_to_be_grouped_by_but_none_to_be_kept(parsed):
    assert parsed(chat(patient=None), keep=("patient",)).columns == {"patient": None}
    with pytest.raises(BadSampleError, match="no value in 'patient', which `group_by` names"):
        parsed(chat(patient=None), group_by="patient")
