"""What is a bad file, and what is a failing machine."""

import errno
import io
import random
import subprocess
import sys
from pathlib import Path

import av
import fsspec
import numpy as np
import pytest

from mm_datamodule.errors import DataError, MediaError, MissingMediaError
from mm_datamodule.media import access
from mm_datamodule.media.audio import load_audio, probe_audio
from mm_datamodule.media.image import load_image, probe_image
from mm_datamodule.media.video import load_video, probe_video
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from tests.media_files import write_audio, write_image, write_video

LIMITS = Limits(max_image_pixels=10**6, max_clip_seconds=60)
FILES = {
    "image": ["jpg", "png", "tiff", "webp"],
    "video": ["mp4", "mkv", "avi"],
    "audio": ["wav", "mp3", "flac", "ogg"],
}
each_kind = pytest.mark.parametrize("kind", FILES)
each_file = pytest.mark.parametrize(("kind", "suffix"), [(kind, suffix) for kind in FILES for suffix in FILES[kind]])


def write(folder, kind, suffix):
    return {"image": write_image, "video": write_video, "audio": write_audio}[kind](folder / f"a.{suffix}")


def read(kind, source):
    """Probe and load, and check that the two agree."""
    item = MediaItem(kind, source)
    if kind == "audio":
        header, samples = probe_audio(item, LIMITS), load_audio(item, LIMITS, 8000)
        assert len(samples) == header.samples_at(8000)
        return samples
    if kind == "image":
        header, pixels = probe_image(item, LIMITS), np.asarray(load_image(item, LIMITS))
    else:
        header, pixels = probe_video(item, LIMITS), load_video(item, LIMITS, [0, 1.5]).pixels
    assert pixels.shape[-3:] == (header.height, header.width, 3)
    return pixels


@each_kind
def test_a_path_bytes_and_a_url_give_the_same(tmp_path, kind):
    path = write(tmp_path, kind, FILES[kind][0])
    content, url = Path(path).read_bytes(), f"memory://{tmp_path.name}/a"
    fsspec.filesystem("memory").pipe(url, content)
    for source in (content, url):
        np.testing.assert_array_equal(read(kind, source), read(kind, path))


@each_kind
def test_a_missing_file_shows_the_path_tried(tmp_path, kind):
    with pytest.raises(MissingMediaError, match=f"{tmp_path}/gone.bin does not exist"):
        read(kind, f"{tmp_path}/gone.bin")


@each_kind
@pytest.mark.parametrize("source", [b"", b"<html>Not found</html>", "/", "a\0b", "x" * 5000, 7], ids=range(6))
def test_what_is_not_media_is_a_bad_sample(kind, source):
    with pytest.raises(MediaError):
        read(kind, source)


@each_kind
def test_too_many_open_files_stops_the_run(monkeypatch, kind):
    def refuse(location):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(access, "open_binary", refuse)
    with pytest.raises(DataError, match="Too many open files"):
        read(kind, "a")


@each_file
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "it broke"), DataError("it broke")], ids=["disk", "server"])
def test_a_read_that_fails_midway_stops_the_run(tmp_path, monkeypatch, kind, suffix, failure):
    content = Path(write(tmp_path, kind, suffix)).read_bytes()

    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() + size > len(content) * 0.8:
                raise failure
            return super().read(size)

    monkeypatch.setattr(access, "open_binary", lambda location: Failing(content))
    with pytest.raises(DataError, match="it broke"):
        read(kind, "a")


@each_file
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_loads_as_probed_or_is_a_bad_sample(tmp_path, kind, suffix):
    content, refused = Path(write(tmp_path, kind, suffix)).read_bytes(), 0
    for seed in range(20):
        draw, damaged = random.Random(seed), bytearray(content)
        for _ in range(6):
            damaged[draw.randrange(draw.choice([100, len(content)]))] = draw.choice([0, 255, draw.randrange(256)])
        try:
            read(kind, bytes(damaged[: draw.choice([None, None, draw.randrange(len(content))])]))
        except MediaError:
            refused += 1
    assert refused


@pytest.mark.parametrize("kind", ["video", "audio"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch, kind, name, text):
    monkeypatch.chdir(tmp_path)
    write_video("other.ts", sound_seconds=2)
    Path(name).write_text(text)
    with av.open(name) as unguarded:
        assert unguarded.streams.video and unguarded.streams.audio
    with pytest.raises(MediaError, match="not a video or sound file"):
        read(kind, name)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_ffmpeg_is_imported_on_first_use_and_starts_no_thread(tmp_path):
    script = """if True:
        import os, sys
        from mm_datamodule.types.budgets import Limits
        from mm_datamodule.media import audio, image, video
        assert "av" not in sys.modules
        import av
        before = len(os.listdir("/proc/self/task"))
        with video.open_track(sys.argv[1], Limits()) as track:
            track.upright_pixels(track.frame_at(1)[1])
            assert len(os.listdir("/proc/self/task")) == before
    """
    subprocess.run([sys.executable, "-c", script, write_video(tmp_path / "a.mp4")], check=True, timeout=120)
