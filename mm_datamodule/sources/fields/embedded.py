"""Media that a row holds as base64 text."""

import base64
import re
from typing import cast

from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import MediaKind

_BASE64 = re.compile(r"[\w+/\s-]{32,}+={0,2}", re.ASCII)
# How the files begin. Images: JPEG, PNG, GIF, TIFF, BMP, WebP, AVIF. Sounds: WAV, FLAC, Ogg, MP3, M4A. Video: the rest.
_MEDIA_FILE = re.compile(
    rb"(?P<image>\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftypavi)"
    rb"|(?P<audio>RIFF.{4}WAVE|fLaC|OggS|ID3|.{4}ftypM4A)|(?P<video>RIFF|.{4}ftyp|\x1aE\xdf\xa3)",
    re.DOTALL,
)
_LONGEST_PATH = 4096


def decode_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode("".join(text.split()) + "==")  # reads both alphabets; padding is often left off
    except ValueError as error:
        raise BadSampleError(f"the embedded media is not valid base64 ({error}).") from None


def is_bare_base64(text: str) -> bool:
    """Tell base64 with no `data:` in front from a path. A JPEG's starts with /9j/, as an absolute path might."""
    if "." in text or not _BASE64.fullmatch(text):
        return False
    return len(text) > _LONGEST_PATH or bool(
        _MEDIA_FILE.match(decode_base64("".join(text[:64].split())[:16].ljust(16, "A")))
    )


def kind_of_content(content: bytes) -> MediaKind | None:
    """Return the kind of media that a file holds, judging by its first bytes."""
    found = _MEDIA_FILE.match(content)
    return cast(MediaKind, found.lastgroup) if found else None
