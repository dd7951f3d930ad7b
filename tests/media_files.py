"""Small images, videos and sounds for tests. Each writer returns the path as text; the extension picks the format."""

import wave
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

_VIDEO_CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".mpg": "mpeg2video", ".gif": "gif"}
_AUDIO_CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".ogg": "libopus", ".webm": "libopus"}
_BITS = 8  # stripes in a numbered frame


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def write_image(path, width=64, height=48, *, seed=0, orientation=None, **save_options):
    """Seeded noise. With an EXIF `orientation`, the size given is the stored one."""
    if orientation is not None:
        save_options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    Image.fromarray(noise(width, height, seed)).save(_prepared(path), **save_options)
    return str(path)


def numbered_frame(number, width=64, height=48):
    """Black and white stripes that spell a number below 256, which survives compression and scaling."""
    stripes = 255 * (number >> (np.arange(width) * _BITS // width) & 1)
    return np.broadcast_to(stripes[None, :, None], (height, width, 3)).astype(np.uint8)


def frame_number(pixels):
    height, width, _ = pixels.shape
    return sum(int(pixels[height // 2, int((bit + 0.5) * width / _BITS), 1] > 127) << bit for bit in range(_BITS))


def write_video(
    path,
    frames=20,
    fps=10,
    width=64,
    height=48,
    *,
    times=None,
    picture=numbered_frame,
    rotation=0,
    mirrored=False,
    keyframe_every=10,
    sound_seconds=0,
    sound_start=0,
    codec=None,
    container_options=None,
):
    """Numbered frames at `fps`, or at the given `times` in seconds. `sound_seconds` adds a 440 Hz track."""
    import av

    codec = codec or _VIDEO_CODECS.get(Path(path).suffix.lower(), "libx264")
    tick = Fraction(1, 1000) if times else 1 / Fraction(fps)
    with av.open(_prepared(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=fps, width=width, height=height, time_base=tick)
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        stream.codec_context.gop_size, stream.codec_context.thread_count = keyframe_every, 1
        if codec == "libx264":
            stream.options = {"preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0:bframes=2"}
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        sound = _add_sound(container, _AUDIO_CODECS.get(Path(path).suffix, "aac"), 16000, 1) if sound_seconds else None
        for number, time in enumerate(times or [number * tick for number in range(frames)]):
            frame = av.VideoFrame.from_ndarray(picture(number % 2**_BITS, width, height), format="rgb24")
            frame = frame.reformat(format=stream.pix_fmt, threads=1)
            frame.pts, frame.time_base = round(time / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            _encode_sound(container, sound, tone(sound_seconds)[None], sound_start)
    return str(path)


def copy_cut(source, target, seconds):
    """Cut off the start without encoding again, which in MP4 leaves earlier packets behind an edit list."""
    import av

    with av.open(source) as original, av.open(_prepared(target), "w") as copy:
        stream = copy.add_stream_from_template(original.streams[0])
        for packet in original.demux(original.streams[0]):
            if packet.size:
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                copy.mux(packet)
    return str(target)


def tone(seconds, rate=16000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_audio(
    path, seconds=1.0, rate=16000, channels=1, *, samples=None, codec=None, options=None, container_options=None
):
    """A 440 Hz tone in every channel, or float `samples` of shape [channels, n] or [n]."""
    samples = np.tile(tone(seconds, rate), (channels, 1)) if samples is None else np.atleast_2d(samples)
    suffix = Path(path).suffix.lower()
    if suffix == ".wav" and codec is None:
        with wave.open(_prepared(path), "wb") as file:
            file.setparams((len(samples), 2, rate, 0, "NONE", ""))
            file.writeframes(np.rint(samples.T * 32767).astype("<i2").tobytes())
        return str(path)

    import av

    with av.open(_prepared(path), "w", container_options=container_options or {}) as container:
        stream = _add_sound(container, codec or _AUDIO_CODECS.get(suffix, "aac"), rate, len(samples))
        stream.options = options or {}
        _encode_sound(container, stream, samples)
    return str(path)


def _add_sound(container, codec, rate, channels):
    return container.add_stream(codec, rate=rate, layout={1: "mono", 2: "stereo", 6: "5.1"}[channels])


def _encode_sound(container, stream, samples, start=0):
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", stream.layout.name)
    frame.sample_rate, frame.pts, frame.time_base = stream.rate, round(start * stream.rate), Fraction(1, stream.rate)
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def _prepared(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)
