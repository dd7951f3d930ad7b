import pytest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture import DatasetSpec
from mm_datamodule.types.budgets import ImageBudget, Limits, VideoBudget


def test_each_option_reaches_its_field(write, spec_of):
    registry = write("""
        datasets:
          a:
            hub: owner/name
            hub_config: "2024"
            media_dir: /media
            split: test
            skip: 0
            limit: 7
            subset: Head
            columns: {source: q, target: answers.0}
            roles: {Bot: assistant}
            message_keys: {role: speaker}
            prefix: "Look: "
            suffix: "\\nBe brief."
            system_prompt: ~
            min_length: 4
            max_length: 400
            allow_urls: On
            is_video: false
            image: {max_pixels: 1024}
            video: {fps: 0.5, max_frames: 8, max_tokens: null}
            limits: {max_clip_seconds: 1.5}
    """)
    assert spec_of(registry) == DatasetSpec(
        name="a",
        hub="owner/name",
        hub_config="2024",
        media_dir="/media",
        split="test",
        limit=7,
        subset="head",
        columns={"source": "q", "target": "answers.0"},
        roles={"Bot": "assistant"},
        message_keys={"role": "speaker"},
        prefix="Look: ",
        suffix="\nBe brief.",
        min_length=4,
        max_length=400,
        allow_urls=True,
        image=ImageBudget(max_pixels=1024),
        video=VideoBudget(fps=0.5, max_frames=8),
        limits=Limits(max_clip_seconds=1.5),
    )


def test_a_class_gets_its_arguments_with_their_types(write, spec_of):
    registry = write("""
        datasets:
          a:
            class_path: my.data.Charts
            init_args: {size: 8, rate: 1e-3, crop: no, id: 007, code: "12", tags: [1, x, null]}
    """)
    expected = {"size": 8, "rate": 0.001, "crop": False, "id": "007", "code": "12", "tags": [1, "x", None]}
    assert repr(spec_of(registry).init_args) == repr(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hub": "x/y"}, "has path and hub"),
        ({"path": []}, "path must be text"),
        ({"path": " "}, "path cannot be ' '"),
        ({"path": None, "dataset": "x/y"}, "`hub` for a Hugging Face name"),
        ({"path": None, "class_path": "Charts"}, "a module and a class"),
        ({"init_args": {}}, "no effect without class_path"),
        ({"name": "b"}, "unknown key 'name'"),
        *[({"limit": value}, "limit must be") for value in (0, 1.5, True, "10k", "10.000", "1,000", float("inf"))],
        ({"skip": -1}, "skip must be a whole number of at least 0"),
        ({"subset": "heads"}, "Did you mean 'head'"),
        ({"allow_urls": "maybe"}, "true or false"),
        ({"prefix": [["a"]]}, "prefix must be text"),
        ({"columns": ["a"]}, "columns must be a mapping"),
        ({"roles": {"assistant": "bot"}}, "roles.assistant cannot be 'bot'"),
        ({"message_keys": {"roles": "r"}}, "Did you mean 'role'"),
        ({"min_length": 9, "max_length": 8}, "no row is left"),
        ({"image": {"max_pixel": 1}}, "Did you mean 'max_pixels'"),
        ({"video": {"fps": "fast"}}, "fps must be a positive number"),
        ({"video": {"max_frames": 2.5}}, "video.max_frames must be a whole number"),
        ({"filters": "score > 3"}, "filters must be a mapping"),
        ({"filters": {"score": {"above": 3}}}, "no test 'above'"),
        ({"filters": {"score": {"min": "high"}}}, "must be a number"),
        ({"filters": {"score": {}}}, "is empty"),
    ],
)
def test_a_wrong_option_is_refused_by_name(spec_of, options, message):
    with pytest.raises(ConfigError, match=f"dataset 'a': .*{message}"):
        spec_of({"datasets": {"a": {"path": "x", **options}}})


@pytest.mark.parametrize(
    ("written", "kept", "left_out"),
    [
        ("no", ["no", False], ["en", True, None, ["no"]]),
        ("true", [True], [False, None]),
        ("2024", [2024, 2024.0, "2024"], [2023, "x"]),
        ("[en, null]", ["en", None], ["de"]),
        ("{not_in: [en, 3]}", ["de", None], ["en", 3]),
        ("{min: 3, max: 1e1}", [3, 4.5, 10], [2.9, 11, None, float("nan")]),
    ],
)
def test_a_filter_keeps_the_values_that_it_names(write, spec_of, written, kept, left_out):
    filters = spec_of(write(f"datasets: {{a: {{path: x, filters: {{c: {written}}}}}}}")).filters
    assert {one.column for one in filters} == {"c"}
    assert [value for value in kept + left_out if all(one.matches(value) for one in filters)] == kept


def test_text_under_a_numeric_filter_is_a_bad_row_and_not_a_silent_loss(spec_of):
    (at_least,) = spec_of({"a": {"path": "x", "filters": {"score": {"min": 3}}}}).filters
    with pytest.raises(BadSampleError, match="number in column 'score', not 'high'"):
        at_least.matches("high")
