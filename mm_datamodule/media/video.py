"""Videos, as files or as lists of frames: the size and duration, and the frames at given times."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_datamodule.errors import MediaError
from mm_datamodule.media.audio_track import AudioTrack
from mm_datamodule.media.clips import clip_span, open_container
from mm_datamodule.media.image import load_image, probe_image
from mm_datamodule.media.video_track import VideoTrack, open_track
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.conversation import MediaItem

_ROUNDING = 0.0006  # seconds; Matroska rounds a frame's time to the millisecond
_CODEC_DELAY = 0.025  # seconds; encoders shift a sound by less than this, which is less than a token too


@dataclass(frozen=True, slots=True)
class VideoHeader:
    """A clip once it is upright, and cut to the row's start and end."""

    width: int
    height: int
    duration: float  # seconds
    frame_count: int  # at least 1; for a large file, or a part of one, it follows from the mean frame rate


@dataclass(frozen=True, slots=True)
class Frames:
    """Decoded frames, one for each time asked for."""

    pixels: NDArray[np.uint8]  # [frames, height, width, 3]
    timestamps: list[float]  # when each frame comes on show, in seconds from the clip's start


def probe_video(item: MediaItem, limits: Limits) -> VideoHeader:
    """Describe the clip. Of a file, this decodes the first frame, which alone tells the rotation."""
    with _open(item, limits) as track:
        start, end = clip_span(item, track.duration, limits)
        rate = track.frame_count / track.duration
        count = math.ceil(round(end * rate, 2)) - math.floor(round(start * rate, 2))
        if isinstance(track, _FrameList):
            track.check_frames()
        return VideoHeader(*track.size, round(end - start, 6), max(1, count))


def sound_delay(item: MediaItem, limits: Limits) -> float | None:
    """The seconds from a video's first frame to the start of its sound, which may come first. None if it has none."""
    if isinstance(item.source, tuple):
        return None
    with open_container(item.source, limits) as container:
        if not container.streams.audio:
            return None
        sound_start = AudioTrack(container, item.source, limits).first_time()
    with open_track(item.source, limits) as track:
        delay = sound_start - track.first_time
    return delay if abs(delay) >= _CODEC_DELAY else 0.0


def load_video(item: MediaItem, limits: Limits, times: Sequence[float], size: tuple[int, int] | None = None) -> Frames:
    """The frame on show at each time, scaled to `size` (width, height). Times outside the clip give its ends."""
    with _open(item, limits) as track:
        start, end = clip_span(item, track.duration, limits)
        width, height = size or track.size
        frames = Frames(np.empty((len(times), height, width, 3), np.uint8), [0.0] * len(times))
        last_time, pixels = None, frames.pixels
        wanted = [max(start, min(start + time, end - 2 * _ROUNDING)) + _ROUNDING for time in times]
        if isinstance(track, VideoTrack):
            track.expect(sorted(wanted))
        for position in sorted(range(len(times)), key=times.__getitem__):
            time, frame = track.frame_at(wanted[position])
            if time != last_time:
                last_time, pixels = time, _scaled(track.upright_pixels(frame), width, height)
            frames.pixels[position] = pixels
            frames.timestamps[position] = max(0.0, round(time - start, 6))
        return frames


class _FrameList:
    """Image files as a video, with the interface of `VideoTrack`. All take the size of the first."""

    def __init__(self, item: MediaItem, limits: Limits) -> None:
        fps = 1.0 if item.fps is None else item.fps
        if not (is_number(fps) and 0 < fps < math.inf):
            raise MediaError(f"the fps of a list of frames must be a positive number, not {fps!r}")
        if not item.source:
            raise MediaError("the video's list of frames is empty")
        self._sources, self._limits, self._fps = item.source, limits, float(fps)
        first = probe_image(MediaItem("image", item.source[0]), limits)
        self.size = first.width, first.height
        self.frame_count = len(item.source)
        self.duration = self.frame_count / self._fps

    def check_frames(self) -> None:
        for source in self._sources[1:]:
            probe_image(MediaItem("image", source), self._limits)

    def frame_at(self, time: float) -> tuple[float, Any]:
        number = min(int(time * self._fps), self.frame_count - 1)
        return number / self._fps, self._sources[number]

    def upright_pixels(self, frame: Any) -> NDArray[np.uint8]:
        return np.asarray(load_image(MediaItem("image", frame), self._limits))


@contextmanager
def _open(item: MediaItem, limits: Limits) -> Iterator[VideoTrack | _FrameList]:
    if isinstance(item.source, tuple | list):
        yield _FrameList(item, limits)
    else:
        with open_track(item.source, limits) as track:
            yield track


def _scaled(pixels: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
