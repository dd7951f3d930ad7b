"""Which files and URLs a row may name."""

import json

import fsspec
import pytest

from mm_datamodule.errors import BadSampleError
from tests.sources.rows import chat, parse


@pytest.fixture
def image_of(tmp_path, opened):
    """`image_of(name, **options)` is the image of a row that lies on a server, in the folder `pub`."""

    def read(name, **options):
        path = f"memory://{tmp_path.name}/pub/rows.jsonl"
        fsspec.filesystem("memory").pipe(path, json.dumps(chat(image=name.replace("HERE", tmp_path.name))).encode())
        return opened(path, **options).read(0).media[0].source.replace(tmp_path.name, "HERE")

    return read


@pytest.mark.parametrize("start", ["", "memory://HERE/pub/"])
@pytest.mark.parametrize("name", ["../priv/a.jpg", "x/../../a.jpg", "%2e%2E/a.jpg", "..%2fa.jpg", "..\\a.jpg", "a::b"])
def test_a_row_cannot_leave_a_remote_media_dir(image_of, start, name):
    assert image_of(start + "x/..a.jpg") == "memory://HERE/pub/x/..a.jpg"
    with pytest.raises(BadSampleError, match="not under media_dir"):
        image_of(start + name)


@pytest.mark.parametrize("name", ["{}/a.jpg", "file://{}/a.jpg", "local://{}/a.jpg", "zip://a.jpg::{}/a.zip"])
def test_a_remote_row_names_no_local_file_even_if_it_may_name_urls(image_of, tmp_path, name):
    assert image_of("https://host.invalid/a.jpg", allow_urls=True) == "https://host.invalid/a.jpg"
    with pytest.raises(BadSampleError, match="comes from a remote source"):
        image_of(name.format(tmp_path), allow_urls=True)


def test_a_remote_row_names_local_files_under_media_dir_and_a_local_row_any(image_of, tmp_path):
    for name in ("a.jpg", f"{tmp_path}/a.jpg"):
        assert image_of(name, media_dir=str(tmp_path)) == f"{tmp_path.parent}/HERE/a.jpg"
    with pytest.raises(BadSampleError, match="comes from a remote source"):
        image_of("../a.jpg", media_dir=str(tmp_path))
    assert parse(chat(image="../a.jpg")).media[0].source == "/data/../a.jpg"


def test_a_row_of_the_hub_names_only_what_was_downloaded(opened, monkeypatch):
    datasets = pytest.importorskip("datasets")
    downloaded = f"{datasets.config.EXTRACTED_DATASETS_PATH}/a.jpg"
    rows = datasets.Dataset.from_list([chat(image=name) for name in (downloaded, "a.jpg", "/home/me/a.jpg")])
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments, split: rows)
    source = opened(hub="someone/set")
    assert source.read(0).media[0].source == downloaded
    for row in (1, 2):
        with pytest.raises(BadSampleError, match="comes from a remote source"):
            source.read(row)


def test_the_signature_of_a_media_dir_goes_after_each_files_name(image_of):
    assert image_of("a.jpg", media_dir="https://host.invalid/box?sig=1") == "https://host.invalid/box/a.jpg?sig=1"
