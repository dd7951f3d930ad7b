"""A video file's frames by time. Time 0 is the first frame's."""

import math
import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import MediaError
from mm_datamodule.media.access import name_of
from mm_datamodule.media.clips import is_format, open_container, truncated, use_stream
from mm_datamodule.media.image import check_pixels
from mm_datamodule.types.budgets import Limits

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_REORDERED = 8  # packets are stored about this far from their order of display, at most
_SMALL_FILE_BYTES = 2**20  # all packets of such a file are counted; of a larger one, only the last few seconds


@contextmanager
def open_track(source: Any, limits: Limits) -> Iterator["VideoTrack"]:
    with ExitStack() as resources:
        yield VideoTrack(source, limits, resources)


class VideoTrack:
    """Gives the frame on show at each of a rising series of times, seeking where that saves decoding."""

    def __init__(self, source: Any, limits: Limits, resources: ExitStack) -> None:
        from av.video.reformatter import VideoReformatter

        self._source, self._limits, self._resources = source, limits, resources
        self._to_rgb = VideoReformatter()  # a frame's own would be set up anew for each
        self._targets: list[float] | None = None
        self._open()
        first = next(self._decode(), None)
        if first is None:
            raise MediaError(f"{name_of(source)} has no video frame that can be decoded")
        self._origin, frame = first
        self.first_time = 0.0 if self._lacks_display_times else self._origin  # on the file's clock
        self._transposed, self._x_step, self._y_step = _read_turn(frame)
        self.size = (frame.height, frame.width) if self._transposed else (frame.width, frame.height)
        check_pixels(*self.size, source, limits)
        duration, self.frame_count = self._measure()
        self.duration = max(round(duration, 6), 1e-6)
        self._shown: tuple[float, VideoFrame] | None = None
        self._next: tuple[float, VideoFrame] | None = None
        self._frames: Iterator[tuple[float, VideoFrame]] = iter(())
        self._least_jump = 0.0  # seeks over less than this have proved useless

    def expect(self, times: Sequence[float]) -> None:
        """Say at which rising times `frame_at` will be asked, so that frames which nothing needs can be passed over."""
        # In other codecs, a frame that is marked as no reference may still be one for a higher temporal layer.
        if self._stream.codec_context.name == "h264" and is_format(self._container, "mov", "matroska"):
            self._targets = [self._origin + time for time in times]

    def frame_at(self, time: float) -> tuple[float, "VideoFrame"]:
        """The last frame that starts at or before `time`, with its own time."""
        target = self._origin + time
        if self._shown is None or self._should_seek(target):
            self._shown = self._seek(target)
            self._next = next(self._frames, None)
        while self._next is not None and self._next[0] <= target:
            self._shown, self._next = self._next, next(self._frames, None)
        return self._shown[0] - self._origin, self._shown[1]

    def upright_pixels(self, frame: "VideoFrame") -> NDArray[np.uint8]:
        pixels = np.asarray(self._to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray(), dtype=np.uint8)
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._y_step, :: self._x_step]

    def _open(self) -> None:
        from av.stream import Disposition

        self._resources.close()
        self._container = self._resources.enter_context(open_container(self._source, self._limits))
        # A sound's cover picture is a video stream too.
        streams = [one for one in self._container.streams.video if not one.disposition & Disposition.attached_pic]
        if not streams:
            raise MediaError(f"{name_of(self._source)} has no video track")
        self._stream = streams[0]
        use_stream(self._container, self._stream, self._source)
        context = self._stream.codec_context
        if context.width:
            check_pixels(context.width, context.height, self._source, self._limits)
        context.options = {"max_pixels": str(min(self._limits.max_image_pixels, 2**31 - 1))}
        self._tick = float(self._stream.time_base or 1)
        self._period = 1 / float(self._stream.guessed_rate or 25)
        self._lacks_display_times = is_format(self._container, "avi")
        # Animations draw each frame over the last, and after a seek an MPEG program stream only guesses at times.
        self._seekable = not is_format(self._container, "gif", "apng", "mpeg")

    def _decode(self) -> Iterator[tuple[float, "VideoFrame"]]:
        """Frames from the next keyframe on, in the stream's own time."""
        time, started = None, False
        for packet in self._packets():
            started = started or packet.is_keyframe
            if not started:
                continue
            for frame in packet.decode():
                stamp = frame.dts if self._lacks_display_times else frame.pts
                if stamp is not None:
                    time = stamp * self._tick
                elif time is not None:
                    time += self._period
                else:
                    time = (frame.pts or 0) * self._tick
                yield time, frame

    def _packets(self) -> Iterator["Packet[Any]"]:
        """Yield the packets, and have the decoder drop each that is neither a reference nor on show at a target."""
        packets, targets = self._container.demux(self._stream), self._targets
        if targets is None:
            yield from packets
            return
        coming, nearby = deque["Packet[Any]"](), deque[float](maxlen=2 * _REORDERED)
        for ahead in chain(packets, [None] * _REORDERED):
            if ahead is not None:
                coming.append(ahead)
                if ahead.pts is not None and not ahead.is_discard:
                    nearby.append(ahead.pts * self._tick)
            if coming and (ahead is None or len(coming) > _REORDERED):
                packet = coming.popleft()
                is_unseen = packet.pts is not None and _is_replaced(packet.pts * self._tick, nearby, targets)
                self._stream.codec_context.skip_frame = "NONREF" if is_unseen else "DEFAULT"
                yield packet

    def _measure(self) -> tuple[float, int]:
        """The duration, from the last packets since headers may give the sound's or none, and the frame count."""
        promised = (self._container.duration or 0) / 1e6
        counted, end = 0, 0.0
        lead = 1.0
        if (self._container.size or 0) > _SMALL_FILE_BYTES:
            while not counted and lead < promised and self._jump(self._origin + promised - lead):
                counted, begin, end = self._scan()
                lead *= 4
        if counted:
            # Only MP4 states a true mean rate.
            stated = self._stream.average_rate if is_format(self._container, "mov") else None
            rate = float(stated or counted / (end - begin))
            return end - self._origin, max(1, round((end - self._origin) * rate))
        self._open()
        counted, begin, end = self._scan()
        return end - (begin if self._lacks_display_times else self._origin), counted

    def _scan(self) -> tuple[int, float, float]:
        """Count the remaining frames without decoding them, and find when they begin and end."""
        count, begin, latest, last_duration = 0, np.inf, self._origin - self._period, 0.0
        for packet in self._container.demux(self._stream):
            stamp = packet.dts if self._lacks_display_times or packet.pts is None else packet.pts
            if packet.size and not packet.is_discard:
                time = latest + self._period if stamp is None else stamp * self._tick
                count, begin, latest = count + 1, min(begin, time), max(latest, time) if count else time
                # Earlier packets' durations may belong to other frames, where frames are stored out of order.
                last_duration = (packet.duration or 0) * self._tick
        if self._lacks_display_times and count > 1:
            last_duration = (latest - begin) / (count - 1)  # AVI may pad its frame rate with empty frames
        end = latest + (last_duration or self._period)
        promised = _tagged_end(self._stream)
        if count and end < promised - max(0.25, 2 * self._period):
            raise truncated(self._source, round(end, 2), round(promised, 2), "seconds")
        return count, begin, end

    def _should_seek(self, target: float) -> bool:
        if not self._seekable or self._next is None or target - self._next[0] <= self._least_jump:
            return False
        index = self._stream.index_entries
        found = index.search_timestamp(int(target / self._tick))
        if found < 0 or not is_format(self._container, "mov", "matroska", "avi"):
            return target - self._next[0] > 2  # there is no full list of keyframes to ask
        return index[found].timestamp * self._tick > self._next[0]

    def _seek(self, target: float) -> tuple[float, "VideoFrame"]:
        """Start decoding at or before `target`. Containers may land after it, so then aim earlier."""
        lead = 0.0
        first = None
        while first is None or first[0] > target:
            if self._jump(max(target - lead, self._origin)):
                # Frames that come out before the keyframe refer to pictures that were skipped.
                self._frames = self._decode()
                first = next((found for found in self._frames if found[1].key_frame), None)
                if (first is not None and first[0] <= target) or target - lead > self._origin:
                    lead = 2 * lead or 0.5
                    continue
            self._open()
            self._frames = self._decode()
            first = next(self._frames)
            break
        if self._next is not None and first[0] <= self._next[0]:
            self._least_jump = target - first[0]
        return first

    def _jump(self, time: float) -> bool:
        import av

        if not self._seekable:
            return False
        try:
            self._container.seek(int(time / self._tick), stream=self._stream)
        except av.FFmpegError:
            return False
        return True


def _is_replaced(time: float, others: Iterable[float], targets: Sequence[float]) -> bool:
    """Whether one of the other frames takes this one's place before the next target."""
    place = bisect_left(targets, time)
    target = targets[place] if place < len(targets) else math.inf
    return any(time < other <= target for other in others)


def _tagged_end(stream: Any) -> float:
    """When a Matroska track says that it ends, or 0."""
    try:
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "").split(":"))
    except ValueError:
        return 0.0
    return 3600 * hours + 60 * minutes + seconds


def _read_turn(frame: "VideoFrame") -> tuple[bool, int, int]:
    """Whether to swap the axes, and then the direction of x and of y. PyAV's `rotation` leaves out mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    x, y = (c, b) if transposed else (a, d)
    return transposed, -1 if x < 0 else 1, -1 if y < 0 else 1
