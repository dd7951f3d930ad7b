"""What video and audio share: FFmpeg's containers, and a row's start and end."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mm_datamodule.errors import MediaError
from mm_datamodule.media.access import name_of, open_media
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.conversation import MediaItem

if TYPE_CHECKING:
    from av.container import InputContainer

# Told by content, never by extension. Playlists, which name other files and URLs, are not among them.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,mxf,rm,wav,w64,flac,mp3,aac,ac3,aiff,caf,au,amr,nistsphere"
)
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # programs that write to a pipe claim this size or more


@contextmanager
def open_container(source: Any, limits: Limits) -> Iterator["InputContainer"]:
    """Open a video or a sound. FFmpeg's errors inside the block become `MediaError`."""
    import av

    with open_media(source) as file:
        head, size = file.read(12), file.seek(0, os.SEEK_END)
        file.seek(0)
        _check_riff_size(head, size, source)
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        if head.endswith(b"WAVE"):
            options["max_probe_packets"] = "1"  # or FFmpeg spends 70 ms searching the samples for another codec
        try:
            container = av.open(
                file,
                "r",
                options={"threads": "1", "max_pixels": str(min(limits.max_image_pixels, 2**31 - 1))},
                container_options=options,
                metadata_errors="replace",
            )
        except av.FFmpegError as error:
            raise MediaError(f"{name_of(source)} is damaged, or is not a video or sound file") from error
        try:
            with container:
                if is_format(container, "mov"):
                    _check_index(container, size, source)
                yield container
        except av.FFmpegError as error:
            raise MediaError(f"{name_of(source)} is damaged: {error.strerror}") from error


def is_format(container: "InputContainer", *names: str) -> bool:
    return container.format.name.split(",")[0] in names


def use_stream(container: "InputContainer", stream: Any, source: Any) -> None:
    """Decode this stream on one thread, and do not read the others."""
    from av.stream import Discard

    if stream.codec_context is None:
        raise MediaError(f"{name_of(source)} holds {stream.type} in a codec that FFmpeg cannot decode")
    stream.codec_context.thread_count = 1
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all


def requested_span(item: MediaItem) -> tuple[float, float]:
    """The row's start and end in seconds. No end is infinity."""
    start, end = 0.0 if item.start is None else item.start, math.inf if item.end is None else item.end
    if not (is_number(start) and is_number(end) and 0 <= start < end):
        raise MediaError(
            f"{name_of(item.source)} has start={item.start!r} and end={item.end!r}, "
            "but these must be seconds, with 0 <= start < end"
        )
    return float(start), float(end)


def clip_span(item: MediaItem, duration: float, limits: Limits) -> tuple[float, float]:
    """The row's start and end within a recording of this duration. An end past the recording's is its end."""
    start, end = requested_span(item)
    if start >= duration:
        raise MediaError(f"{name_of(item.source)} lasts {duration:g} s, so it has nothing from start={start:g} on")
    end = min(end, duration)
    check_length(end - start, item.source, limits)
    return start, end


def check_length(seconds: float, source: Any, limits: Limits) -> None:
    if seconds > limits.max_clip_seconds:
        raise MediaError(
            f"{name_of(source)} lasts {seconds:g} s or more, and the dataset's limits.max_clip_seconds "
            f"is {limits.max_clip_seconds:g}. Give the row a `start` and an `end`, or raise that limit."
        )


def truncated(source: Any, found: float, promised: float, unit: str) -> MediaError:
    return MediaError(
        f"{name_of(source)} is truncated or damaged: it has {found:.10g} of the {promised:.10g} {unit} "
        "that its header promises"
    )


def _check_riff_size(head: bytes, size: int, source: Any) -> None:
    """FFmpeg plays a cut WAV or AVI file as a shorter one."""
    promised = int.from_bytes(head[4:8], "little") + 8
    # Careless writers count their own header twice.
    if head.startswith(b"RIFF") and size + 64 < promised < _UNKNOWN_RIFF_SIZE:
        raise truncated(source, size, promised, "bytes")


def _check_index(container: "InputContainer", size: int, source: Any) -> None:
    for stream in container.streams:
        if count := len(stream.index_entries):
            last = stream.index_entries[count - 1]
            if last.pos + last.size > size:
                raise truncated(source, size, last.pos + last.size, "bytes")
