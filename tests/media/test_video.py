import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from mm_datamodule.errors import MediaError, MissingMediaError
from mm_datamodule.media import access
from mm_datamodule.media.video import VideoHeader, load_video, probe_video
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from tests.media_files import copy_cut, frame_number, noise, numbered_frame, write_audio, write_image, write_video


def probe(source, **row):
    return probe_video(MediaItem("video", source, **row), Limits())


def load(source, times, size=None, **row):
    return load_video(MediaItem("video", source, **row), Limits(), times, size)


def numbers(frames):
    return [frame_number(pixels) for pixels in frames.pixels]


CONTAINERS = {
    "a.mp4": {},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "no-duration.mkv": {"container_options": {"live": "1"}},
    "longer-sound.mkv": {"sound_seconds": 9},
    "a.webm": {},
    "a.avi": {},
    "reordered.avi": {"codec": "libx264"},
    "a.ts": {},
    "a.mpg": {},
    "a.flv": {},
    "a.gif": {},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_time_gives_the_frame_on_show(tmp_path, name):
    path = write_video(tmp_path / name, 150, 25, **CONTAINERS[name])
    assert probe(path) == VideoHeader(64, 48, 6.0, 150)
    wanted = [149, 0, 1, 9, 10, 10, 11, 78, 139, 140]
    for delay in (0, 0.03):
        frames = load(path, [number / 25 + delay for number in wanted])
        assert numbers(frames) == wanted
        assert frames.timestamps == pytest.approx([number / 25 for number in wanted])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.gif"])
def test_a_one_frame_clip_shows_that_frame_at_any_time(tmp_path, name):
    path = write_video(tmp_path / name, 1, picture=lambda _, width, height: numbered_frame(77, width, height))
    assert probe(path) == VideoHeader(64, 48, 0.1, 1)
    frames = load(path, [0, 0.05, 60])
    assert (numbers(frames), frames.timestamps) == ([77] * 3, [0] * 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_is_followed_from_the_first_frame(tmp_path, name):
    times = [0, 0.04, 0.08, 1.5, 1.52, 1.6, 4, 4.1, 4.2]
    path = write_video(tmp_path / name, times=[time + 2 for time in times], keyframe_every=3)
    assert probe(path).frame_count == 9
    assert probe(path).duration == pytest.approx(4.3, abs=0.1)
    frames = load(path, [0.05, 1.49, 1.5, 3.9, 4.2])
    assert (numbers(frames), frames.timestamps) == ([1, 2, 3, 5, 8], pytest.approx([0.04, 0.08, 1.5, 1.6, 4.2]))


def test_frames_that_an_edit_list_hides_are_not_in_the_video(tmp_path):
    path = copy_cut(write_video(tmp_path / "a.mp4", 40), tmp_path / "cut.mp4", 1.4)
    assert probe(path) == VideoHeader(64, 48, 2.6, 26)
    assert numbers(load(path, [0, 0.3, 2.5])) == [14, 17, 39]


def test_a_recording_that_starts_between_keyframes_starts_at_the_next(tmp_path):
    content = Path(write_video(tmp_path / "a.ts", 40)).read_bytes()[188 * 14 :]
    assert probe(content).duration == 3
    assert numbers(load(content, [0, 2.9])) == [10, 39]


def test_times_rounded_to_milliseconds_do_not_shift_a_frame(tmp_path):
    path = write_video(tmp_path / "a.mkv", 30, 30)
    assert numbers(load(path, np.arange(30) / 30)) == list(range(30))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation_turns_the_size_and_the_pixels(tmp_path, rotation, mirrored):
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[:16, :32] = 255
    path = write_video(tmp_path / "a.mp4", 3, picture=lambda *_: picture, rotation=rotation, mirrored=mirrored)
    expected = np.rot90(picture, rotation // 90)[:, :: -1 if mirrored else 1]
    assert (probe(path).height, probe(path).width) == expected.shape[:2]
    np.testing.assert_array_equal(load(path, [0.2]).pixels[0] > 127, expected > 127)
    assert load(path, [0], size=(20, 30)).pixels.shape == (1, 30, 20, 3)


@pytest.fixture(scope="module")
def five_seconds(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", 50)


def test_start_and_end_make_a_clip_with_its_own_time(five_seconds):
    assert probe(five_seconds, start=1.25, end=3) == VideoHeader(64, 48, 1.75, 18)
    frames = load(five_seconds, [-1, 0, 0.05, 1, 1.75, 9], size=(32, 20), start=1.25, end=3)
    assert numbers(frames) == [12, 12, 13, 22, 29, 29]
    assert frames.timestamps == pytest.approx([0, 0, 0.05, 0.95, 1.65, 1.65])
    assert probe(five_seconds, start=4, end=99) == VideoHeader(64, 48, 1, 10)


@pytest.mark.parametrize("row", [{"start": 5}, {"start": -1}, {"start": 2, "end": 2}, {"end": float("nan")}])
def test_a_clip_outside_the_file_is_refused(five_seconds, row):
    with pytest.raises(MediaError, match="start="):
        probe(five_seconds, **row)


def test_the_limits_count_the_clip_and_not_its_file(five_seconds):
    limits = Limits(max_clip_seconds=2)
    assert probe_video(MediaItem("video", five_seconds, start=3), limits).duration == 2
    with pytest.raises(MediaError, match="max_clip_seconds"):
        probe_video(MediaItem("video", five_seconds), limits)
    with pytest.raises(MediaError, match="max_image_pixels"):
        probe_video(MediaItem("video", five_seconds), Limits(max_image_pixels=1000))


def noisy_frame(number, width, height):
    picture = numbered_frame(number, width, height).copy()
    picture[: height // 4] = noise(width, height // 4, number)
    return picture


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_few_frames_of_a_long_file_cost_a_part_of_it(tmp_path, name, monkeypatch):
    packet_bytes = 4000
    short = write_video(tmp_path / f"short-{name}", 250, 25, 64, 48, codec="mpeg4", keyframe_every=10)
    with av.open(short) as source, av.open(tmp_path / name, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for number in range(4000):
            content, is_keyframe = packets[number % 250]
            packet = av.Packet(content.ljust(packet_bytes, b"\0"))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), is_keyframe
            packet.pts, packet.dts, packet.duration = number, number, 1
            target.mux(packet)

    class Counting(io.FileIO):
        total = 0

        def read(self, size):
            Counting.total += len(content := super().read(size))
            return content

    monkeypatch.setattr(access, "open_binary", Counting)
    wanted = [3, 1207, 2555, 3999]
    assert numbers(load(tmp_path / name, [number / 25 for number in wanted])) == [number % 250 for number in wanted]
    assert Counting.total < 0.4 * 4000 * packet_bytes
    assert probe(tmp_path / name) == VideoHeader(64, 48, 160, 4000)


@pytest.mark.parametrize("name", ["a.mp4", "index-first.mp4", "a.mkv", "a.avi"])
def test_a_truncated_file_is_refused_from_its_header(tmp_path, name):
    options = {"movflags": "faststart"} if name == "index-first.mp4" else {}
    content = Path(write_video(tmp_path / name, 40, picture=noisy_frame, container_options=options)).read_bytes()
    with pytest.raises(MediaError, match="damaged"):
        probe(content[: len(content) * 2 // 3])


def test_a_sound_is_not_a_video(tmp_path):
    with pytest.raises(MediaError, match="no video track"):
        probe(write_audio(tmp_path / "a.mp3"))


def test_a_list_of_images_is_a_video_of_the_first_ones_size(tmp_path):
    files = tuple(write_image(tmp_path / f"{n}.png", 30 + (n == 4), 20, seed=n) for n in range(6))
    assert probe(files) == VideoHeader(30, 20, 6, 6)
    assert probe(files, fps=2, start=0.5, end=2.5) == VideoHeader(30, 20, 2, 4)
    frames = load(files, [0, 0.7, 1.5], fps=2, start=0.5, end=2.5)
    assert frames.timestamps == [0, 0.5, 1.5]
    np.testing.assert_array_equal(frames.pixels[:2], [noise(30, 20, 1), noise(30, 20, 2)])
    with pytest.raises(MissingMediaError, match=r"gone\.png"):
        probe((*files, str(tmp_path / "gone.png")))
    with pytest.raises(MediaError, match="fps"):
        probe(files, fps=0)
    with pytest.raises(MediaError, match="empty"):
        probe(())


@pytest.mark.parametrize("name", ["2.avi", "3.mp4", "4.mp4"])
def test_real_videos_give_the_frames_of_a_plain_decode(demo_data, name):
    path = str(demo_data / "mllm_demo_data" / name)
    with av.open(path) as container:
        decoded = list(container.decode(video=0))
    header = probe(path)
    assert header.frame_count == len(decoded)
    wanted = [0, len(decoded) // 2, len(decoded) - 1]
    frames = load(path, [(number + 0.5) * header.duration / len(decoded) for number in wanted])
    np.testing.assert_array_equal(frames.pixels, [decoded[number].to_ndarray(format="rgb24") for number in wanted])


@pytest.mark.parametrize("seed", range(4))
def test_passing_over_unneeded_frames_changes_none_that_is_taken(tmp_path, seed):
    import av

    rng, path = np.random.default_rng(seed), str(tmp_path / f"a.{['mp4', 'mkv'][seed % 2]}")
    shown_at = np.append(0, rng.choice([0.01, 0.04, 0.3], 59, p=[0.2, 0.7, 0.1]).cumsum().round(3)).tolist()
    write_video(path, times=shown_at, keyframe_every=25)
    with av.open(path) as container:
        every_frame = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    numbers = sorted(rng.integers(0, 59, 12).tolist())
    frames = load_video(MediaItem("video", path), Limits(), [shown_at[number] + 0.004 for number in numbers])
    assert np.array_equal(frames.pixels, [every_frame[number] for number in numbers])
