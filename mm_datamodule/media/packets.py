"""A digest of the packets from which some seconds of a video or a sound are decoded. It decodes none of them."""

from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64

from mm_datamodule.media.clips import is_format, open_container, use_stream
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaKind

_MARGIN = 1.0  # seconds; frames are stored out of order, and a decoder of sound needs some packets to warm up
_LEAST_JUMP = 5.0  # seconds; a shorter seek would often land on the keyframe that was just read


def packets_digest(source: Any, kind: MediaKind, spans: Sequence[tuple[float, float]], limits: Limits) -> int | None:
    """Return 64 bits for these rising spans of seconds, or None if a seek cannot be trusted to find all they need."""
    import av

    with open_container(source, limits) as container:
        streams = container.streams.video if kind == "video" else container.streams.audio
        if len(streams) == 0 or (kind == "video" and len(streams) > 1) or is_format(container, "gif", "apng"):
            return None
        stream = streams[0]
        use_stream(container, stream, source)
        hasher, tick, origin = (
            xxh3_64(stream.codec_context.extradata or b""),
            stream.time_base or 1,
            stream.start_time or 0,
        )
        for start, end in _joined(spans):
            if start > 0:
                try:
                    container.seek(origin + int(start / tick), stream=stream)
                except av.FFmpegError:
                    return None
            for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
                stamp = packet.pts if packet.dts is None else packet.dts
                if stamp is None:
                    return None
                time = (stamp - origin) * tick
                if number == 0 and start > 0 and not (packet.is_keyframe and time <= start + _MARGIN / 2):
                    return None
                hasher.update(repr(packet.pts).encode() + bytes(packet))
                if time > end:
                    break
        return hasher.intdigest()


def _joined(spans: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Widen the spans by the margin, and join those that lie close together."""
    joined: list[tuple[float, float]] = []
    for start, end in spans:
        first = joined.pop()[0] if joined and start - joined[-1][1] < _LEAST_JUMP else start - _MARGIN
        joined.append((first, end + _MARGIN))
    return joined
