"""A file's sound: counting its samples, and decoding them. Sample 0 is the first that the track plays."""

import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mm_datamodule.errors import MediaError
from mm_datamodule.media.access import name_of
from mm_datamodule.media.clips import check_length, is_format, open_container, truncated, use_stream
from mm_datamodule.types.budgets import Limits

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

# Containers in which a seek lands on a known sample, or in Matroska on a known millisecond.
_SEEKS_EXACTLY = ("wav", "w64", "aiff", "flac", "mp3", "mov", "ogg", "matroska")
_WARM_UP_SECONDS = 1.0  # lossy decoders need some packets before their output is right
_LOSS_SECONDS = 0.1  # tags and padding at a file's ends may pass for this much sound


@contextmanager
def open_track(source: Any, limits: Limits) -> Iterator["AudioTrack"]:
    with open_container(source, limits) as container:
        yield AudioTrack(container, source, limits)


class AudioTrack:
    """One pass over a file's first sound track: call `count`, `first_time` or `pieces`, once."""

    def __init__(self, container: "InputContainer", source: Any, limits: Limits) -> None:
        if not container.streams.audio:
            raise MediaError(f"{name_of(source)} has no sound track")
        self._container, self._source, self._limits = container, source, limits
        self._stream = container.streams.audio[0]
        use_stream(container, self._stream, source)
        self.rate: int = self._stream.codec_context.sample_rate
        if self.rate <= 0:
            raise MediaError(f"{name_of(source)} has no sound that can be decoded")

    @property
    def has_exact_header(self) -> bool:
        codec = self._stream.codec_context.codec.canonical_name
        is_lossless = codec == "flac" or codec.startswith("pcm_")
        return is_lossless and bool(self._stream.duration) and is_format(self._container, "wav", "w64", "aiff", "flac")

    def count(self) -> int | None:
        """The whole track's samples, or None if only decoding can tell. Durations in lossy files are not trusted."""
        if self.has_exact_header:
            return self._promised_samples()
        codec = self._stream.codec_context.codec.canonical_name
        if codec in ("mp3", "aac") and is_format(self._container, "mp3", "aac", "mov"):
            return self._count_packets()
        return None

    def first_time(self) -> float:
        """When sample 0 plays, on the file's clock."""
        frame = next(self._decode(), None)
        return (frame.time or 0.0) if frame else 0.0

    def pieces(self, start: float, end: float) -> Iterator[tuple["AudioFrame", int, int]]:
        """The frames between two times, each with the range of its samples that lies between them."""
        first, last = round(start * self.rate), math.inf if end == math.inf else round(end * self.rate)
        for position, frame in self._frames_from(start):
            if position >= last:
                return
            if position + frame.samples > first:
                stop = int(min(frame.samples, last - position))
                check_length((position + stop - first) / self.rate, self._source, self._limits)
                yield frame, max(0, first - position), stop

    def check_decoded(self, decoded: int, counted: int) -> None:
        """Refuse a track whose sound is not as long as it was counted to be."""
        if not counted - _LOSS_SECONDS * self.rate <= decoded <= counted:
            raise truncated(self._source, decoded, counted, "samples")

    def _promised_samples(self) -> int:
        return round((self._stream.duration or 0) * (self._stream.time_base or 0) * self.rate)

    def _count_packets(self) -> int | None:
        """Packets of these codecs all hold as many samples, less what the container says to trim."""
        size = self._stream.codec_context.frame_size
        if not size or "HE" in (self._stream.codec_context.profile or ""):
            return None
        total = to_skip = 0
        for packet in self._container.demux(self._stream):
            if not packet.size:
                continue
            padding = 0
            if packet.has_sidedata("skip_samples"):
                skip, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
                to_skip = skip or to_skip
            skipped = min(to_skip, size)
            to_skip -= skipped
            if not packet.is_discard:
                total += size - skipped - (padding if padding <= size - skipped else 0)
            check_length(total / self.rate, self._source, self._limits)
        # Only an MP3 with a true header has an encoder delay.
        if is_format(self._container, "mp3") and self._stream.start_time and total < 0.9 * self._promised_samples():
            self.check_decoded(total, self._promised_samples())
        return total

    def _frames_from(self, start: float) -> Iterator[tuple[int, "AudioFrame"]]:
        """Frames with the number of their first sample, from `start` or earlier."""
        frames = self._decode()
        position = 0
        if start > 2 * _WARM_UP_SECONDS and is_format(self._container, *_SEEKS_EXACTLY):
            position, frames = self._seek(start - _WARM_UP_SECONDS, frames)
        for frame in frames:
            yield position, frame
            position += frame.samples

    def _seek(self, time: float, frames: Iterator["AudioFrame"]) -> tuple[int, Iterator["AudioFrame"]]:
        import av

        head = next(frames, None)
        if head is None or head.pts is None or not self._stream.time_base:
            return 0, itertools.chain([head] if head else [], frames)
        try:
            self._container.seek(head.pts + int(time / self._stream.time_base), stream=self._stream)
        except av.FFmpegError:
            return 0, iter(())  # the time lies past the end
        frames = self._decode()
        landed = next(frames, None)
        if landed is None:
            return 0, iter(())
        reached = math.inf if landed.pts is None else (landed.pts - head.pts) * self._stream.time_base
        if reached > time + _WARM_UP_SECONDS:
            raise MediaError(f"{name_of(self._source)} is damaged: seeking in it fails")
        return round(reached * self.rate), itertools.chain([landed], frames)

    def _decode(self) -> Iterator["AudioFrame"]:
        import av

        lost = 0
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                lost += 1  # a tag inside an MP3 comes as a packet
                if lost > 2:
                    raise
                continue
            for frame in frames:
                if frame.sample_rate != self.rate:
                    raise MediaError(
                        f"{name_of(self._source)} changes its rate from {self.rate} to {frame.sample_rate} Hz. "
                        "Resample it to one rate."
                    )
                yield frame
