from pathlib import Path

import av
import numpy as np
import pytest

from mm_datamodule.errors import MediaError
from mm_datamodule.media.audio import load_audio, probe_audio
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from tests.media_files import copy_cut, tone, write_audio, write_video


def probe(source, **row):
    return probe_audio(MediaItem("audio", source, **row), Limits())


def load(source, rate=16000, **row):
    samples = load_audio(MediaItem("audio", source, **row), Limits(), rate)
    assert (samples.dtype, samples.shape) == (np.float32, (probe(source, **row).samples_at(rate),))
    return samples


def decoded_length(path):
    with av.open(path) as container:
        return sum(frame.samples for frame in container.decode(audio=0))


def sweep(seconds, rate):
    """A rising tone, in which no two moments are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (100 + 40 * time) * time)).astype(np.float32)


FORMATS = {
    "a.wav": (44100, {}),
    "24-bit.wav": (48000, {"codec": "pcm_s24le"}),
    "8-bit.wav": (8000, {"codec": "pcm_u8"}),
    "float.wav": (22050, {"codec": "pcm_f32le"}),
    "a.flac": (11025, {}),
    "a.mp3": (44100, {}),
    "low.mp3": (8000, {}),
    "opus.ogg": (48000, {}),
    "vorbis.ogg": (22050, {"codec": "vorbis", "options": {"strict": "experimental"}}),
    "a.m4a": (16000, {}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_sound_at_the_models_rate(tmp_path, name):
    rate, options = FORMATS[name]
    path = write_audio(tmp_path / name, rate=rate, samples=[sweep(3.3, rate)] * 2, **options)
    assert probe(path).samples_at(rate) == decoded_length(path)
    whole, expected = load(path), sweep(3.3, 16000)
    assert np.abs(whole[: len(expected)] - expected).mean() < 0.025
    part = load(path, start=2.4, end=3.1)
    assert len(part) == pytest.approx(11200, abs=2)
    assert np.abs(part[:11200] - expected[38400:49600]).mean() < 0.025


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.m4a", "a.aac", "a.webm"])
@pytest.mark.parametrize("length", [47, 1153, 5000])
def test_the_count_is_exact_for_very_short_sounds(tmp_path, name, length):
    path = write_audio(tmp_path / name, length / 48000, 48000)
    assert len(load(path, 48000)) == decoded_length(path)
    assert len(load(path)) == -(-decoded_length(path) // 3)


def test_an_mp3_whose_duration_is_a_wrong_guess_is_counted_and_loaded_whole(tmp_path):
    def part(name, seconds, bit_rate):
        bare = {"write_xing": "0", "id3v2_version": "0"}
        return Path(write_audio(tmp_path / name, seconds, options={"b": bit_rate}, container_options=bare)).read_bytes()

    path = tmp_path / "varying.mp3"
    path.write_bytes(part("rich.mp3", 6, "128k") + part("lean.mp3", 6, "8k"))
    with av.open(path) as container:
        assert container.duration / 1e6 < 9
    samples = load(path)
    assert len(samples) == decoded_length(path) >= 12 * 16000
    assert samples[-8000:].std() > 0.25


def test_sound_that_an_edit_list_hides_is_neither_counted_nor_loaded(tmp_path):
    path = copy_cut(write_audio(tmp_path / "a.m4a", samples=sweep(3, 16000)), tmp_path / "cut.m4a", 1.3)
    samples = load(path)
    assert len(samples) == decoded_length(path)
    assert np.abs(samples[:16000] - sweep(3, 16000)[20800:36800]).mean() < 0.025


def test_an_mp3_behind_a_long_tag_is_recognised_without_its_name(tmp_path):
    content = Path(write_audio(tmp_path / "a.mp3", container_options={"id3v2_version": "0"})).read_bytes()
    assert len(load(b"ID3\3\0\0" + b"\1\0\0\0" + bytes(2**21) + content)) == 16000


def test_mp3_files_joined_with_their_tags_load_whole(tmp_path):
    content = Path(write_audio(tmp_path / "a.mp3", 1)).read_bytes()
    samples = load(content * 2 + b"TAG" + bytes(125))
    assert len(samples) == pytest.approx(32000, abs=3000)
    assert samples[24000:30000].std() > 0.25


@pytest.mark.parametrize("claimed", [b"\xff\xff\xff\xff", b"\0\0\0\0"])
def test_a_wav_written_to_a_pipe_loads_whole(tmp_path, claimed):
    content = Path(write_audio(tmp_path / "a.wav", 1)).read_bytes()
    samples = load(content[:4] + claimed + content[8:40] + claimed + content[44:])
    np.testing.assert_allclose(samples, tone(1), atol=1e-4)


@pytest.mark.parametrize("channels", [1, 2, 3, 6, 12])
def test_mono_is_the_mean_of_the_channels(tmp_path, channels):
    samples = np.random.default_rng(0).uniform(-1, 1, (channels, 2000))
    np.testing.assert_allclose(load(write_audio(tmp_path / "a.wav", samples=samples)), samples.mean(0), atol=1e-4)


def test_tones_above_the_new_rates_range_do_not_fold_back(tmp_path):
    path = write_audio(tmp_path / "a.wav", rate=48000, samples=tone(1, 48000, hertz=12000))
    assert np.abs(load(path)[100:-100]).max() < 0.001


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.ts"])
def test_a_videos_track_is_a_sound(tmp_path, name):
    path = write_video(tmp_path / name, 10, sound_seconds=4)
    assert probe(path).duration == pytest.approx(4, abs=0.13)
    assert np.abs(np.fft.rfft(load(path, start=2.5, end=3.5), 16000)).argmax() == 440


def test_a_silent_film_is_refused(tmp_path):
    with pytest.raises(MediaError, match="no sound track"):
        probe(write_video(tmp_path / "a.mp4", 2))


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.m4a", "a.ogg"])
def test_an_end_past_the_file_is_its_end_but_such_a_start_is_refused(tmp_path, name):
    path = write_audio(tmp_path / name, 4)
    assert len(load(path, start=3, end=60)) == pytest.approx(16000, abs=1024)
    for start in (4.5, 60):
        with pytest.raises(MediaError, match=f"no sound from start={start}"):
            probe(path, start=start)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.m4a"])
def test_a_truncated_file_is_refused(tmp_path, name):
    content = Path(write_audio(tmp_path / name, 3)).read_bytes()
    with pytest.raises(MediaError, match="damaged"):
        load(content[: len(content) * 2 // 3])


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.ogg"])
def test_a_clip_past_the_limit_is_refused(tmp_path, name):
    path, limits = write_audio(tmp_path / name, 3), Limits(max_clip_seconds=2)
    assert probe_audio(MediaItem("audio", path, end=2), limits).duration == 2
    with pytest.raises(MediaError, match="max_clip_seconds"):
        probe_audio(MediaItem("audio", path), limits)
    with pytest.raises(MediaError, match="max_clip_seconds"):
        load_audio(MediaItem("audio", path), limits, 16000)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.tolist(),
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x, x], axis=1),
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**15).astype(int).tolist(),
    ],
)
def test_an_array_is_a_sound(form):
    samples = load({"array": form(sweep(1, 22050)), "sampling_rate": 22050}, start=0.2, end=0.8)
    np.testing.assert_allclose(samples[50:-50], sweep(1, 16000)[3250:12750], atol=1e-3)


@pytest.mark.parametrize(
    ("array", "rate", "message"),
    [
        ([0.1], None, "sampling_rate"),
        ([], 8000, "shape"),
        (["a"], 8000, "numbers"),
        ([[0.1], [0.1, 0.2]], 8000, "differ in length"),
        ([10**6], 8000, "full scale"),
        ([0.1, np.nan], 16000, "NaN"),
    ],
)
def test_a_wrong_array_is_refused(array, rate, message):
    with pytest.raises(MediaError, match=message):
        load({"array": array, "sampling_rate": rate})


@pytest.mark.parametrize("name", ["1.mp3", "2.wav", "3.flac", "4.mp3"])
def test_real_sounds_are_counted_to_the_sample(demo_data, name):
    path = str(demo_data / "mllm_demo_data" / name)
    with av.open(path) as container:
        assert len(load(path, container.streams.audio[0].rate)) == decoded_length(path)
