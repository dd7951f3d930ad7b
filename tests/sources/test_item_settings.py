import pytest

from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import ItemSettings, MediaItem
from tests.sources.rows import chat, listed, parse, turns


def part(kind, **keys):
    return chat([{"type": kind, kind: "/a", **keys}, "Q"])


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (part("image", max_pixels=50176, min_pixels=None), {"max_pixels": 50176}),
        (part("image", resized_width=56, resized_height="28"), {"resized_width": 56, "resized_height": 28}),
        (chat([{"type": "image_url", "image_url": {"url": "a", "max_pixels": 9}}]), {"max_pixels": 9}),
        (
            chat([{"type": "image_url", "image_url": {"url": "a", "detail": "auto"}, "min_pixels": 9}]),
            {"min_pixels": 9},
        ),
        (chat([{"type": "image", "max_pixels": 9}], images=["a"]), {"max_pixels": 9}),
        (chat(images=[{"path": "a", "max_pixels": 9}]), {"max_pixels": 9}),
        (chat(image="a", image_max_pixels=9), {"max_pixels": 9}),
        (chat(image="a", chat_template_kwargs={"max_pixels": 9}), {"max_pixels": 9}),
        (part("image", max_pixels=9) | {"max_pixels": 99, "min_pixels": 4}, {"max_pixels": 9, "min_pixels": 4}),
        (part("video", nframes=4), {"nframes": 4}),
        (part("video", num_frames=4), {"nframes": 4}),
        (part("video", fps=0.5, max_frames=8, total_pixels=99), {"fps": 0.5, "max_frames": 8, "total_pixels": 99}),
        (part("video", timestamps=[0, "0:01.5"]), {"timestamps": (0, 1.5)}),
        (chat([{"type": "video_url", "video_url": {"url": "a", "fps": 4}}]), {"fps": 4}),
        (chat(video="a", mm_processor_kwargs={"fps": 4}, video_maxlen=8), {"fps": 4, "max_frames": 8}),
        (chat([{"type": "video", "video": ["1.jpg", "2.jpg"], "timestamps": [0, 3]}]), {"timestamps": (0, 3)}),
    ],
)
def test_an_items_own_settings_are_read(row, settings):
    conversation = parse(row)
    assert [item.settings for item in conversation.media] == [ItemSettings(**settings)]
    assert not listed(conversation, "unread")


@pytest.mark.parametrize("key", ["fps", "sample_fps"])
def test_the_rate_of_a_list_of_frames_is_no_request(key):
    row = chat([{"type": "video", "video": ["/1.jpg", "/2.jpg"], key: 4}])
    assert parse(row).media == [MediaItem("video", ("/1.jpg", "/2.jpg"), fps=4)]


@pytest.mark.parametrize(
    "row",
    [
        {"audio_filepath": "/a", "offset": 12.0, "duration": 3.5, "text": "A"},
        chat(audio="/a", offset="12", duration=3.5),
        chat(audio="/a", start=12, duration=3.5),
        chat(audio="/a", audio_start=12, audio_end=15.5),
        chat([{"type": "audio", "start": 12, "end": 15.5}], audio="/a"),
        chat([{"type": "audio_url", "audio_url": {"url": "/a", "start_time": 12, "end_time": 15.5}}]),
        part("audio", audio_start=12, audio_end=15.5),
        part("audio", offset=12, duration=3.5) | {"start": 1, "end": 2},
        part("video", video_metadata={"start_offset": "12s", "end_offset": "15.5s"}),
    ],
)
def test_a_clip_range_has_many_spellings(row):
    assert [(item.source, item.start, item.end) for item in parse(row).media] == [("/a", 12, 15.5)]


def test_a_speech_manifest_needs_no_columns():
    row = {"audio_filepath": "call.wav", "offset": 12.0, "duration": 3.5, "text": "good morning"}
    assert turns(parse(row)) == [["user", ("audio", "call.wav")], ["assistant", "good morning"]]
    assert parse(row) == parse(row, columns={"audio": "audio_filepath"})
    assert parse(row | {"offset": None}).media[0].end == 3.5


def test_a_manifests_column_beside_messages_with_audio_is_only_its_origin():
    assert parse(part("audio") | {"audio_filepath": "old.wav"}) == parse(part("audio"))


def test_columns_that_may_be_a_range_or_an_origin_must_be_confirmed():
    row = chat(video="/a", start_time=1, end_time=2)
    with pytest.raises(BadSampleError, match="start: start_time, end: end_time"):
        parse(row)
    assert parse(row, columns={"start": "start_time", "end": "end_time"}).media == [MediaItem("video", "/a", 1, 2)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (part("image", max_pixels="many"), "max_pixels must be"),
        (part("video", timestamps=[2, 1]), "timestamps must be"),
        (part("video", frame_indices=[0, 5]), "Give `timestamps`"),
        (part("video", start_frame=0, end_frame=5), "start_frame. Give `start` and `end` in seconds"),
        (chat(audio="a", start_ms=0, end_ms=500), "Give `start` and `end` in seconds"),
        (chat(audio="a", begin_time=1, end_time=2), "start: begin_time, end: end_time"),
        (chat(audio="a", begin=1, end=2), "{start: begin}"),
        (chat(audio="a", offset=-1), "start is the int -1"),
    ],
)
def test_a_setting_that_cannot_be_applied_makes_a_bad_row(row, cause):
    with pytest.raises(BadSampleError, match=cause):
        parse(row)
