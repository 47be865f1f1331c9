"""Image files: checks one at little cost, and rewrites it so that every reader sees what a person sees."""

import warnings
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from grpo.data.rows import BadRow
from grpo.runtime.errors import brief

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow reads some others by running a program
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

Size = tuple[int, int]  # width and height

# `data.max_image_pixels` decides, and is at most Pillow's own threshold.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def checked_size(file: bytes, max_pixels: int) -> Size:
    """The upright size of an image file. Refuses one that is broken or too large, and decodes as little as it can."""
    try:
        image = _opened(file)
        check_pixels(image.size, max_pixels)
        if image.format == "PNG":
            image.verify()  # its checksums
            return upright_size(_opened(file)) if b"eXIf" in file else image.size
        size = upright_size(image)
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
        return size
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"it has more than data.max_image_pixels = {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"it is not an image in any of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadRow(f"it is broken ({brief(error)})") from None


def check_pixels(size: Size, max_pixels: int) -> None:
    width, height = size
    if not 0 < width * height <= max_pixels:
        raise BadRow(f"it has {width} x {height} pixels, and data.max_image_pixels = {max_pixels:,}")


def plain_file(source: bytes | Image.Image) -> bytes:
    """The picture as a PNG or JPEG file that is upright, opaque and in 8-bit RGB. One that is so already is kept."""
    image = _opened(source) if isinstance(source, bytes) else source
    if isinstance(source, bytes) and _is_plain(image):
        return source
    pixels = _in_rgb(ImageOps.exif_transpose(image))
    pixels.info = {}
    file = BytesIO()
    if isinstance(source, bytes) and image.format in ("JPEG", "MPO"):  # a photo is many times larger as a PNG
        pixels.save(file, "JPEG", quality=95, subsampling=0)
    else:
        pixels.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _opened(file: bytes) -> Image.Image:
    return Image.open(BytesIO(file), formats=_FORMATS)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image) -> Size:
    is_turned = image.format != "TIFF" and _orientation(image) in _QUARTER_TURNS  # Pillow turns a TIFF itself
    return (image.height, image.width) if is_turned else image.size


def _is_plain(image: Image.Image) -> bool:
    if image.format not in ("PNG", "JPEG") or image.mode != "RGB":
        return False
    return not image.has_transparency_data and not getattr(image, "is_animated", False) and _orientation(image) == 1


def _in_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep greys to white, and show whatever lies under transparent pixels."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """White is 65,535 in a 16-bit image. Wider types have no fixed white: it is the first usual one that fits."""
    levels = np.nan_to_num(np.asarray(grey, dtype=np.float32))
    brightest = float(levels.max())
    whites = (65_535,) if grey.mode.startswith("I;16") else (1, 255, 65_535)
    white = next((level for level in whites if brightest <= level), brightest)
    scaled = np.rint(levels.clip(min=0) / white * 255)
    if "transparency" in grey.info:
        scaled[levels == grey.info["transparency"]] = 255
    return Image.fromarray(scaled.astype(np.uint8))
