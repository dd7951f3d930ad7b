import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from mm_datamodule.errors import MediaError
from mm_datamodule.media.image import load_image, probe_image
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem
from tests.media_files import noise, write_image


def probe(source, **limits):
    header = probe_image(MediaItem("image", source), Limits(**limits))
    return header.width, header.height


def load(source, **limits):
    image = load_image(MediaItem("image", source), Limits(**limits))
    assert (image.mode, image.size) == ("RGB", probe(source, **limits))
    return image


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def upright_by_pillow(content):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = endian, "a camera", orientation
    return tags.tobytes()


PICTURE = Image.fromarray(noise(24, 16))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"])
def test_the_format_is_told_by_content(tmp_path, format):
    path = write_image(tmp_path / "phötö.JPG", format=format)
    with Image.open(path) as expected:
        np.testing.assert_array_equal(load(path), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(
    ("format", "endian"), [("JPEG", ">"), ("JPEG", "<"), ("PNG", ">"), ("WEBP", "<"), ("TIFF", "<")]
)
def test_exif_orientation_is_applied_once(format, endian, orientation):
    content = saved(PICTURE, format, exif=exif(orientation if format != "TIFF" else orientation % 8 + 1, endian))
    expected = upright_by_pillow(content)
    for source in (content, Image.open(io.BytesIO(content))):
        image = load(source)
        np.testing.assert_array_equal(image, expected)
        np.testing.assert_array_equal(ImageOps.exif_transpose(image), expected)


def unusual_files():
    png, jpeg = saved(PICTURE, "PNG"), saved(PICTURE, "JPEG", exif=exif(6))
    thumbnail = saved(Image.new("RGB", (3, 3)), "JPEG")
    return {
        "exif after the pixels": png[:-12] + png_chunk(b"eXIf", exif(6)[6:]) + png[-12:],
        "xmp": saved(PICTURE, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
        "progressive": saved(PICTURE, "JPEG", exif=exif(6), progressive=True),
        "long profile": saved(PICTURE, "JPEG", exif=exif(6), icc_profile=bytes(200_000)),
        "thumbnail": saved(PICTURE, "JPEG", exif=exif(6) + thumbnail),
        "fill bytes": jpeg[:2] + b"\xff\xff" + jpeg[2:],
        "two pictures": saved(PICTURE, "MPO", exif=exif(6), save_all=True, append_images=[PICTURE.resize((5, 5))]),
    }


@pytest.mark.parametrize("case", unusual_files())
def test_unusual_headers_give_the_upright_size_without_decoding(case, monkeypatch):
    content = unusual_files()[case]
    np.testing.assert_array_equal(load(content), upright_by_pillow(content))
    np.testing.assert_array_equal(load(Image.open(io.BytesIO(content))), upright_by_pillow(content))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("pixels were decoded"))
    assert probe(content) == (16, 24)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(6)[:18]])
def test_broken_exif_does_not_cost_the_image(format, tags):
    assert load(saved(PICTURE, format, exif=tags)).size == (24, 16)


@pytest.mark.parametrize("add", ["add_text", "add_itxt"])
def test_megabytes_of_text_in_a_png_do_not_cost_the_image(add):
    notes = PngImagePlugin.PngInfo()
    getattr(notes, add)("workflow", "x" * 2 * 2**20, zip=True)
    np.testing.assert_array_equal(load(saved(PICTURE, "PNG", pnginfo=notes)), PICTURE)
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_an_ordinary_jpeg_is_probed_without_parsing_its_tables(monkeypatch):
    content = saved(PICTURE, "JPEG", exif=exif(6))
    monkeypatch.setattr(Image, "open", None)
    assert probe(content) == (16, 24)


def palette():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255])
    return image


def row(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype))


WHITE, RED, BLUE = [255, 255, 255], [255, 0, 0], [0, 0, 255]
GREYS = [[0] * 3, [100] * 3, WHITE]


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (row([[9, 9, 9, 0], [*RED, 255], [0, 0, 0, 155]]), "PNG", {}, [WHITE, RED, [100] * 3]),
        (row([[0, 255], [0, 155], [7, 0]]), "PNG", {}, GREYS),
        (row([[1, 2, 3], RED]), "PNG", {"transparency": (1, 2, 3)}, [WHITE, RED]),
        (palette(), "PNG", {}, [[0] * 3, RED, BLUE]),
        (palette(), "PNG", {"transparency": bytes([155, 255, 0])}, [[100] * 3, RED, WHITE]),
        (palette(), "GIF", {"transparency": 0}, [WHITE, RED, BLUE]),
        (row([0, 100, 255]), "PNG", {}, GREYS),
        (row([False, True], bool), "PNG", {}, [[0] * 3, WHITE]),
        (row([0, 25700, 65535], np.uint16), "PNG", {}, GREYS),
        (row([0, 25700, 5], np.uint16), "PNG", {"transparency": 5}, GREYS),
        (row([0, 25700, 65535], ">u2"), "TIFF", {}, GREYS),
        (row([0, 255], np.uint16), "PPM", {}, [[0] * 3, [1] * 3]),
        (row([0, 25700, 65535], np.int32), "TIFF", {}, GREYS),
        (row([0, 100 / 255, 1], np.float32), "TIFF", {}, GREYS),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", {"quality": 100}, [RED]),
    ],
)
def test_every_mode_becomes_what_a_viewer_shows(image, format, options, expected):
    assert np.asarray(load(saved(image, format, **options)))[0].tolist() == expected


def test_values_with_no_white_level_are_refused():
    with pytest.raises(MediaError, match="from -5 to 9"):
        load(row([-5, 9], np.int32))


@pytest.mark.parametrize("size", [(1, 1), (3000, 10), (3, 3000)])
def test_extreme_shapes_keep_their_size(tmp_path, size):
    assert load(write_image(tmp_path / "a.jpg", *size)).size == size


def test_a_users_image_is_not_changed():
    image = Image.open(io.BytesIO(saved(PICTURE, "JPEG", exif=exif(1))))
    assert load(image) is not image
    assert "exif" in image.info


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_truncated_file_is_refused_even_if_pillow_was_told_to_pad(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = saved(Image.fromarray(noise(64, 64)), format)
    with pytest.raises(MediaError, match="damaged"):
        load(content[: len(content) * 2 // 3])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def png_claiming(width, height):
    png = saved(PICTURE, "PNG")
    return png[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]


@pytest.mark.filterwarnings("error")
def test_our_pixel_limit_stands_in_for_pillows():
    assert probe(png_claiming(20_000, 10_000)) == (20_000, 10_000)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("read", [probe_image, load_image])
@pytest.mark.parametrize(
    ("source", "limit"),
    [(png_claiming(10**6, 10**6), 10**8), (png_claiming(20, 20), 399), (saved(PICTURE, "JPEG"), 383), (PICTURE, 383)],
    ids=["terapixel", "png", "jpeg", "object"],
)
def test_too_many_pixels_are_refused_before_decoding(read, source, limit):
    with pytest.raises(MediaError, match=r"limits\.max_image_pixels"):
        read(MediaItem("image", source), Limits(max_image_pixels=limit))


def test_a_tiff_of_several_pages_is_refused_but_one_with_a_thumbnail_is_not():
    page = Image.fromarray(noise(40, 30))
    with pytest.raises(MediaError, match="several pages"):
        probe(saved(page, "TIFF", save_all=True, append_images=[page] * 4))
    thumbnail = page.resize((8, 6))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert load(saved(page, "TIFF", save_all=True, append_images=[thumbnail])).tobytes() == page.tobytes()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_no_image(format):
    first, second = (Image.fromarray(noise(40, 30, seed)) for seed in (0, 1))
    with pytest.raises(MediaError, match="is an animation"):
        probe(saved(first, format, save_all=True, append_images=[second]))
