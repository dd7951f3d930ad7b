import pytest

from mm_datamodule.errors import DataError
from mm_datamodule.mixture.paths import short_names
from mm_datamodule.types.text import redacted, redacted_settings, unsigned


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host:80/a.jsonl", "https://host:80/a.jsonl"),
        ("https://TOKEN@host/a", "https://host/a"),
        ("s3://AKIA:ab/c+d@bucket/a@2x.png", "s3://bucket/a@2x.png"),
        ("https://h/a?X-Amz-Date=20270101T0Z&X-Amz-Credential=A%2Fb&X-Amz-Signature=f00, row 3", "https://h/a, row 3"),
        ("url='https://h/my file?sv=2022-11-02&se=2027-01-01T00:00:00Z&sig=a+b/c%3D'", "url='https://h/my file'"),
        ("https://h/a?part=2&t=hunter2&download=true.", "https://h/a?part=2&t=REDACTED&download=true."),
        ("https://h/a?sig=x*2+chat#10+https://h/b?Signature=a+b&Expires=1+c", "https://h/a*2+chat#10+https://h/b+c"),
        *((same, same) for same in ["abfs://box@account/a", "hf://datasets/a/b@main/c", "http://h:80/a@2x.png"]),
        *((same, same) for same in ["s3://b/a?.tar", "http://[::1]:80/a@2x.png", "Is it? a=b, mailto:me@host"]),
    ],
)
def test_only_the_secrets_of_a_url_are_taken_out(text, expected):
    assert redacted(text) == redacted(expected) == str(DataError(text)) == expected


def test_a_renewed_signature_is_the_same_url_and_another_query_is_not():
    assert unsigned("https://a:1@h/get?id=cat&sig=1") == unsigned("https://b:2@h/get?sig=2&id=cat")
    assert unsigned("https://h/get?id=cat&sig=1") != unsigned("https://h/get?id=dog&sig=1")


def test_settings_lose_their_secrets_and_keep_their_text():
    signed, prefix = "https://h/a?sig=1", "See https://h/?page=one"
    settings = {"mixture": {signed: 0.5}, "datasets": {"a": {"path": [signed], "prefix": prefix, "limit": 3}}}
    assert redacted_settings(settings) == {
        "mixture": {"https://h/a": 0.5},
        "datasets": {"a": {"path": ["https://h/a"], "prefix": prefix, "limit": 3}},
    }


def test_names_of_urls_hold_no_secret_outlast_a_signature_and_tell_the_data_apart():
    def names(secret):
        urls = [f"https://me:{secret}@{host}/a.jsonl?id={key}&sig={secret}" for host, key in ("xa", "xb", "ya")]
        return list(map(short_names(set(urls), []).get, urls))

    assert names("SECRET") == names("RENEWED")
    assert len(set(names("SECRET"))) == 3


def test_an_error_cannot_steer_the_terminal():
    assert str(DataError("a\x1b[2J.jsonl is empty.\nMend it.")) == "a\\x1b[2J.jsonl is empty.\nMend it."
