import base64
import gzip
import pickle
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

from mm_datamodule.errors import ConfigError, DataError, MediaError, MissingMediaError
from mm_datamodule.media.audio import load_audio
from mm_datamodule.media.image import load_image
from mm_datamodule.media.video import load_video
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from tests.media_files import write_audio, write_image, write_video
from tests.sources.rows import chat, tar_bytes, zip_bytes

ARCHIVES = {
    "deflated.zip": zip_bytes,
    "stored.ZIP": lambda members: zip_bytes(members, zipfile.ZIP_STORED),
    "a.tar": lambda members: tar_bytes([(f"./{name}", content) for name, content in members]),
    "a.tar.gz": lambda members: gzip.compress(tar_bytes(members)),
}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    paths = write_image(folder / "a.jpg"), write_video(folder / "a.mp4"), write_audio(folder / "a.wav")
    return {kind: Path(path).read_bytes() for kind, path in zip(("image", "video", "audio"), paths, strict=True)}


def content_of(item):
    if item.kind == "video":
        return load_video(item, Limits(), [0, 1]).pixels
    return load_image(item, Limits()) if item.kind == "image" else load_audio(item, Limits(), 8000)


@pytest.mark.parametrize(
    ("name", "remote"), [*((name, False) for name in ARCHIVES), ("a.tar", True), ("deflated.zip", True)]
)
def test_members_load_as_the_files_do(tmp_path, parsed, media, name, remote):
    names = {"image": "x/é.jpg", "video": "long" * 40 + ".mp4", "audio": "a.wav"}
    location = f"memory://{tmp_path.name}/{name}" if remote else str(tmp_path / name)
    with fsspec.open(location, "wb") as file:
        file.write(ARCHIVES[name]([(f"top/{names[kind]}", content) for kind, content in media.items()]))
    row = pickle.loads(
        pickle.dumps(parsed(chat(**names | {"image": ".\\x\\e\u0301.jpg"}), media_dir=f"{location}/top"))
    )
    assert len(row.media) == 3
    for item in row.media:
        np.testing.assert_array_equal(content_of(item), content_of(MediaItem(item.kind, media[item.kind])))
    with pytest.raises(MissingMediaError, match=f"{name} has no member a.wav.*add that to media_dir"):
        content_of(*parsed(chat(audio="a.wav"), media_dir=location).media)


def test_a_replaced_archive_is_indexed_again_and_a_cut_one_is_refused(tmp_path, opened):
    (rows := tmp_path / "a.txt").write_text("A")
    archive, keys = tmp_path / "a.zip", set()
    for content in (b"1", b"2"):
        archive.write_bytes(zip_bytes([("a.jpg", content)]))
        keys.add(opened(rows, media_dir=str(archive)).key)
    assert len(keys) == 2
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(DataError, match="cut short"):
        opened(rows, media_dir=str(archive))
    with pytest.raises(ConfigError, match="is not a folder"):
        opened(rows, media_dir=str(tmp_path / "b.zip"))


def test_a_member_that_unpacks_past_the_limit_is_a_bad_sample(tmp_path, parsed):
    (tmp_path / "a.zip").write_bytes(zip_bytes([("a.jpg", bytes(10**6))]))
    with pytest.raises(MediaError, match="max_row_bytes=1,000"):
        content_of(
            *parsed(chat(image="a.jpg"), media_dir=str(tmp_path / "a.zip"), limits=Limits(max_row_bytes=1000)).media
        )


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_bare_base64_is_the_files_content(tmp_path, parsed, media, encode):
    tiny = Path(write_image(tmp_path / "a.png", 1, 1)).read_bytes()
    for kind, content in [*media.items(), ("image", tiny)]:
        assert [item.source for item in parsed(chat(**{kind: encode(content).decode().rstrip("=")})).media] == [content]
    assert parsed(chat(video=[encode(tiny).decode()] * 2)).media[0].source == (tiny, tiny)


@pytest.mark.parametrize("path", ["/9j/a", "/9j/" + "a" * 40 + ".jpg", "/data/" + "0123456789abcdef" * 4])
def test_a_path_is_not_taken_for_base64(parsed, path):
    assert parsed(chat(image=path)).media[0].source == path
