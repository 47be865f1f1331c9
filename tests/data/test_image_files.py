"""Whatever the file, the model gets the pixels that a person sees."""

import struct
import time
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from grpo.data.image_files import checked_size, plain_file
from grpo.data.rows import BadRow

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))
WHITE = [255, 255, 255]


def file_of(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(source):
    image = Image.open(BytesIO(plain_file(source)))
    assert image.mode == "RGB"
    assert not image.getexif().get(0x0112)
    assert not image.has_transparency_data
    return np.asarray(image)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_plain_file_is_kept(kind):
    file = file_of(NOISE, kind)
    assert plain_file(file) is file


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    stored = np.asarray(Image.open(BytesIO(file_of(NOISE, kind))))
    file = file_of(NOISE, kind, exif=exif)
    assert checked_size(file, 10_000) == (40, 60)
    error = np.abs(pixels(file).astype(int) - np.rot90(stored, -1))
    assert error.mean() < 3 if kind == "JPEG" else not error.any()
    assert Image.open(BytesIO(plain_file(file))).format == ("JPEG" if kind == "JPEG" else "PNG")


def test_what_is_transparent_is_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [255, 0, 0, 255], [0, 0, 0, 102]]], np.uint8))
    assert pixels(file_of(rgba)).tolist() == [[WHITE, [255, 0, 0], [153, 153, 153]]]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 0, 0, 200])
    for kind in ("PNG", "GIF"):
        assert pixels(file_of(palette, kind, transparency=0)).tolist() == [[WHITE, [0, 0, 200]]]
    assert pixels(file_of(Image.new("RGB", (1, 1)), transparency=(0, 0, 0))).tolist() == [[WHITE]]


@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        (np.array([0, 51, 255], np.uint8), "PNG"),
        (np.array([0, 13_107, 65_535], np.uint16), "PNG"),
        (np.array([0, 13_107, 65_535], np.int32), "TIFF"),
        (np.array([0, 0.2, 1], np.float32), "TIFF"),
    ],
)
def test_greys_keep_their_shade(levels, kind):
    image = Image.fromarray(levels[None])
    for source in (image, file_of(image, kind)):
        assert pixels(source).tolist() == [[[0] * 3, [51] * 3, WHITE]]


def test_cmyk_becomes_rgb():
    assert pixels(file_of(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF")).tolist() == [[[0, 255, 255]]]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = file_of(NOISE, kind)
    with pytest.raises(BadRow, match="broken"):
        checked_size(file[: len(file) * 3 // 4], 10_000)


def test_postscript_is_not_opened():
    with pytest.raises(BadRow, match="not an image in any of the formats"):
        checked_size(file_of(NOISE, "EPS"), 10_000)


@pytest.mark.parametrize("side", [8_000, 12_000, 100_000])
def test_a_bomb_is_refused_from_its_header(side):
    file = file_of(NOISE)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    bomb = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    began = time.process_time()
    with pytest.raises(BadRow, match="max_image_pixels = 50,000,000"):
        checked_size(bomb, 50_000_000)
    assert time.process_time() - began < 0.5
