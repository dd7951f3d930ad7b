"""Sounds, as files or as arrays: the duration, and the samples in mono at a model's rate."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import MediaError
from mm_datamodule.media.access import name_of
from mm_datamodule.media.audio_track import AudioTrack, open_track
from mm_datamodule.media.clips import check_length, clip_span, requested_span
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.conversation import MediaItem

if TYPE_CHECKING:
    from av import AudioFrame

Samples = NDArray[np.float32]

_BLOCK = 2**16  # samples resampled at a time


@dataclass(frozen=True, slots=True)
class AudioHeader:
    """A sound once it is cut to the row's start and end."""

    duration: float  # seconds

    def samples_at(self, rate: int) -> int:
        """How many samples `load_audio` gives at this rate."""
        return math.ceil(self.duration * rate - 1e-6)


def probe_audio(item: MediaItem, limits: Limits) -> AudioHeader:
    """The duration, to the sample: from the header, from a count of packets, or else by decoding."""
    if isinstance(item.source, Mapping):
        samples, rate = _read_array(item, limits)
        return _header(len(samples), rate, item, limits)
    count = _count_without_decoding(item, limits)
    if count is not None:
        return _header(*count, item, limits)
    with open_track(item.source, limits) as track:
        total = sum(stop - begin for _, begin, stop in track.pieces(*requested_span(item)))
        return _header(total, track.rate, item, limits)


def load_audio(item: MediaItem, limits: Limits, rate: int) -> Samples:
    """The mean of the channels at `rate`, with full scale at 1."""
    if isinstance(item.source, Mapping):
        samples, source_rate = _read_array(item, limits)
        resampled, total = _resample([samples], source_rate, rate)
    else:
        with open_track(item.source, limits) as track:
            source_rate = track.rate
            # Counting packets would use up this track, but reading a header does not.
            count = _count_without_decoding(item, limits, track if track.has_exact_header else None)
            if count is not None:
                _header(*count, item, limits)
            pieces = (_mono(frame)[begin:stop] for frame, begin, stop in track.pieces(*requested_span(item)))
            resampled, total = _resample(pieces, source_rate, rate)
            if count is not None:
                track.check_decoded(total, count[0])
                total = count[0]
    if not np.isfinite(resampled).all():
        raise MediaError(f"{name_of(item.source)} has samples that are NaN or infinite")
    fitted = np.zeros(_header(total, source_rate, item, limits).samples_at(rate), np.float32)
    fitted[: len(resampled)] = resampled[: len(fitted)]  # the resampler's own rounding may differ by a sample
    return fitted


def _header(samples: int, rate: int, item: MediaItem, limits: Limits) -> AudioHeader:
    if samples == 0:
        where = f" from start={item.start:g} on" if item.start else ""
        raise MediaError(f"{name_of(item.source)} has no sound{where}")
    check_length(samples / rate, item.source, limits)
    return AudioHeader(samples / rate)


def _count_without_decoding(
    item: MediaItem, limits: Limits, opened: AudioTrack | None = None
) -> tuple[int, int] | None:
    """A whole file's samples and rate. For a part of a file, decoding that part is cheaper than counting them all."""
    if requested_span(item) != (0, math.inf):
        return None
    with nullcontext(opened) if opened else open_track(item.source, limits) as track:
        count = track.count()
        return None if count is None else (count, track.rate)


def _read_array(item: MediaItem, limits: Limits) -> tuple[Samples, int]:
    rate = item.source.get("sampling_rate")
    if not (is_number(rate) and 1 <= rate < 2**31 and rate % 1 == 0):
        raise MediaError(f"the sound's sampling_rate must be a positive whole number, not {rate!r}")
    rate = int(rate)
    try:
        array = np.asarray(item.source.get("array"))
    except ValueError as error:
        raise MediaError("the channels of the sound's array differ in length") from error
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or not array.size:
        raise MediaError(
            "the sound's array must hold numbers, in one list or in a list for each channel, but it is "
            f"{array.dtype} of shape {array.shape}"
        )
    if array.dtype == np.int64:  # from JSON, which names no width
        if np.abs(array).max() > 2**15:
            raise MediaError(
                "the sound's array holds integers beyond 16 bits, so its full scale is unknown. Store it as floats "
                "from -1 to 1."
            )
        array = array.astype(np.int16) if np.abs(array).max() > 1 else array.astype(np.float32)
    channels = np.atleast_2d(array)
    samples = _mix(channels if len(channels) <= channels.shape[1] else channels.T)
    start, end = clip_span(item, len(samples) / rate, limits)
    return samples[round(start * rate) : round(end * rate)], rate


def _mono(frame: "AudioFrame") -> Samples:
    array = frame.to_ndarray()
    return _mix(array if frame.format.is_planar else array.reshape(frame.samples, -1).T)


def _mix(channels: NDArray[Any]) -> Samples:
    total: Samples = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    if len(channels) > 1:
        total /= len(channels)
    if channels.dtype.kind != "f":
        total /= 2 ** (8 * channels.itemsize - 1)
    if channels.dtype.kind == "u":
        total -= 1
    return total


def _resample(pieces: Iterable[Samples], source_rate: int, rate: int) -> tuple[Samples, int]:
    """Join the pieces at a new rate, never holding them all at the old one. Also counts the samples that came in."""
    import av

    resampler = av.AudioResampler("flt", "mono", rate, threads=1)
    output, total = [np.zeros(0, np.float32)], 0
    for block in _blocks(pieces):
        total += len(block)
        if source_rate == rate:
            output.append(block)
        else:
            frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
            frame.sample_rate = source_rate
            output += [done.to_ndarray()[0] for done in resampler.resample(frame)]
    output += [done.to_ndarray()[0] for done in resampler.resample(None)]
    return np.concatenate(output), total


def _blocks(pieces: Iterable[Samples]) -> Iterator[Samples]:
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size >= _BLOCK:
            yield np.concatenate(waiting)
            waiting, size = [], 0
    if size:
        yield np.concatenate(waiting)
