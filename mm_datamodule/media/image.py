"""Images: the size from the header, and the pixels as upright 8-bit RGB."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, cast

import numpy as np
from PIL import (
    AvifImagePlugin,
    ExifTags,
    Image,
    ImageFile,
    ImageOps,
    ImageSequence,
    PngImagePlugin,
    UnidentifiedImageError,
)

from mm_datamodule.errors import MediaError, UserError
from mm_datamodule.media.access import WatchedFile, name_of, open_media
from mm_datamodule.media.jpeg_header import read_jpeg_header
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem

# Told by content, never by extension. Pillow knows more, but would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_MAY_MOVE = ("GIF", "PNG", "WEBP", "AVIF")
_PNG_TAIL_BYTES = 80_000  # an EXIF block from a JPEG has at most 64 KiB
_COPY_OR_MASK = 0b101  # bits of a TIFF picture's NewSubfileType


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """An image's size once it is upright."""

    width: int
    height: int
    orientation: int = field(default=1, compare=False)  # the EXIF value that turns the stored pixels upright


def probe_image(item: MediaItem, limits: Limits) -> ImageHeader:
    """Return the size that `load_image` will give, without decoding a file's pixels."""
    with _file_of(item.source) as file:
        if file and (jpeg := read_jpeg_header(file)):
            check_pixels(jpeg.width, jpeg.height, item.source, limits)
            size, orientation = (jpeg.width, jpeg.height), _orientation_in(jpeg.exif) if jpeg.exif else 1
        else:
            image = _open(item.source, file, limits)
            size, orientation = image.size, _orientation(image)
    width, height = size[::-1] if orientation > 4 else size
    return ImageHeader(width, height, orientation)


def load_image(item: MediaItem, limits: Limits) -> Image.Image:
    """Return the image upright, in RGB and over white."""
    with _file_of(item.source) as file:
        image = _open(item.source, file, limits)
        orientation = _orientation(image)
        with _pillow(item.source, limits):
            image.load()
        image = _to_rgb(image, item.source)
    if image is item.source:
        image = image.copy()
    # Only the orientation that the probe saw is kept, and turning uses it up, so no processor turns the image again.
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def check_pixels(width: int, height: int, source: Any, limits: Limits) -> None:
    """Refuse an image or a frame that is empty, or too large to decode."""
    if width < 1 or height < 1:
        raise MediaError(f"{name_of(source)} has no pixels: its size is {width}×{height}")
    if width * height > limits.max_image_pixels:
        raise _too_large(source, limits, f"{width}×{height}")


def _too_large(source: Any, limits: Limits, pixels: str) -> MediaError:
    return MediaError(
        f"{name_of(source)} has {pixels} pixels, and the dataset's limits.max_image_pixels "
        f"is {limits.max_image_pixels:,}. Scale the file down, or raise that limit."
    )


def _file_of(source: Any) -> AbstractContextManager[WatchedFile | None]:
    return nullcontext() if isinstance(source, Image.Image) else open_media(source)


def _open(source: Any, file: WatchedFile | None, limits: Limits) -> Image.Image:
    """Open the file, or take the user's own image, far enough to know its size and its EXIF."""
    with _pillow(source, limits):
        image: Image.Image = source if file is None else Image.open(cast(IO[bytes], file), formats=_FORMATS)
        check_pixels(image.width, image.height, source, limits)
        if file and image.format == "TIFF" and _has_more_pages(image):
            raise MediaError(
                f"{name_of(source)} is a TIFF of several pages, and an image is one page. Save each page to a file of "
                "its own, and list them all in the row."
            )
        if file and image.format in _MAY_MOVE and getattr(image, "is_animated", False):
            raise MediaError(
                f"{name_of(source)} is an animation, and an image is one frame. List a GIF or a PNG as a video, or "
                "save the frame that is meant to a file of its own."
            )
        # Some tools write a PNG's EXIF after the pixels, where Pillow finds it only by decoding them.
        if image.format == "PNG" and "exif" not in image.info:
            if file is None:
                image.load()
            elif exif := _exif_at_end_of_png(file):
                image.info["exif"] = exif
    return image


def _has_more_pages(tiff: Any) -> bool:
    """Whether a TIFF holds a further picture that is not a smaller copy or a mask of the first."""
    for _ in islice(ImageSequence.Iterator(tiff), 1, None):  # it moves `tiff` to each picture
        if not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _COPY_OR_MASK:
            return True
    tiff.seek(0)
    return False


def _orientation_in(exif: bytes) -> int:
    holder = Image.Image()
    holder.info["exif"] = exif
    return _orientation(holder)


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 5 to 8 if turning swaps the width and the height."""
    if image.format == "TIFF":
        return 1  # Pillow turns these itself, and its size allows for that
    try:
        # A PNG's own getexif() would decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # broken metadata does not spoil the pixels
    return int(orientation) if orientation in range(1, 9) else 1


def _exif_at_end_of_png(file: WatchedFile) -> bytes | None:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _PNG_TAIL_BYTES))
    before, _, after = file.read().rpartition(b"eXIf")
    size = int.from_bytes(before[-4:])
    # The chunk's checksum tells it from a chance match in the pixels.
    return after[:size] if zlib.crc32(b"eXIf" + after[:size]).to_bytes(4) == after[size : size + 4] else None


def _to_rgb(image: Image.Image, source: Any) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, source)
    if image.has_transparency_data:
        overlay = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, source: Any) -> Image.Image:
    """Rescale deep greys, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    # 32-bit formats name no white level, so take the lowest usual one that holds the values.
    levels = [65535] if ";16" in image.mode or (image.format == "PPM" and image.mode == "I") else [1, 255, 65535]
    low, high = values.min(), values.max()
    white = next((level for level in levels if 0 <= low <= high <= level), None)
    if white is None:
        raise MediaError(
            f"{name_of(source)} holds values from {low} to {high}, so it is unclear which of them are black and white. "
            "Save it with 8 or 16 bits a channel."
        )
    greys = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        greys[values == image.info["transparency"]] = 255
    return Image.fromarray(greys)


@contextmanager
def _pillow(source: Any, limits: Limits) -> Iterator[None]:
    """Run Pillow under our limit, on one thread, and strictly: other libraries make it pad truncated files."""
    settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, AvifImagePlugin.DEFAULT_MAX_THREADS
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = limits.max_image_pixels, False
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    # Editors and image generators store megabytes of notes in a PNG. Pillow's limit on their total still holds.
    text_limit, PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(source, limits, f"over {2 * limits.max_image_pixels:,}") from error
    except UnidentifiedImageError as error:
        raise MediaError(f"{name_of(source)} is not an image in any of these formats: {', '.join(_FORMATS)}") from error
    except Exception as error:  # only Pillow runs in the block, and its parsers raise all kinds
        raise MediaError(f"{name_of(source)} is damaged: {error}") from error
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, AvifImagePlugin.DEFAULT_MAX_THREADS = settings
        PngImagePlugin.MAX_TEXT_CHUNK = text_limit
