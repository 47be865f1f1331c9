"""The forms in which a cell or a message gives an image, each brought to one that is read only when it is needed."""

import base64
import binascii
import os
import re
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from PIL import Image

from grpo.data.rows import BadRow

MAX_FILE_BYTES = 256_000_000
_BYTES_IN_MEMORY = 64_000_000  # of a table's embedded images; more than that go to a temporary file
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# Also formats that are not read: a column of those is meant for the model all the same.
_IMAGE_SUFFIX = re.compile(
    r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|p[bgp]m|svg|dcm)$", re.IGNORECASE
)
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/]{20}")  # how PNG, JPEG, WebP and GIF files begin
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ImageCell:
    """An image that has not been read. Its repr, which goes into a row's digest, is the same in every process."""

    name: str  # for errors
    read: Callable[[], bytes | Image.Image] = field(repr=False)
    restore: Callable[[Any], Any] = field(repr=False)  # given `read`, returns the value that the row had
    is_embedded: bool = False  # whether `read` holds a file's bytes in memory
    is_from_python: bool = False  # whether `read` gives a PIL image

    def as_written(self) -> Any:
        """The value that the row had."""
        return self.restore(self.read)


class Spool:
    """Holds the image files that are embedded in a data file, on disk if they are many. It lasts while a cell does."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, cell: ImageCell) -> ImageCell:
        """The cell with its bytes moved here."""
        if not cell.is_embedded:
            return cell
        data = cell.read()
        assert isinstance(data, bytes)
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            try:
                self._file.write(data)
            except OSError as error:
                raise BadRow(
                    f"cannot keep its image in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR"
                ) from None
        return replace(cell, read=partial(self._read, start, len(data)), is_embedded=False)

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def image_cell(value: Any, folder: Path) -> ImageCell | None:
    """The image that a value gives, or None if no image has that form. A relative path starts from `folder`."""
    if isinstance(value, ImageCell):
        return value
    if isinstance(value, Image.Image):
        return ImageCell("given from Python", read=lambda: value, restore=lambda _: value, is_from_python=True)
    if is_array(value):
        return ImageCell("given from Python", read=partial(_from_array, value), restore=lambda _: value)
    if isinstance(value, bytes | bytearray):
        return embedded(bytes(value), restore=lambda read: read())
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        others = value | {"bytes": None}
        return embedded(value["bytes"], restore=lambda read: others | {"bytes": read()})
    location = location_in(value)
    if location is None:
        return None
    if _DATA_URL.match(location):
        return _from_data_url(location)
    return ImageCell(f"{location!r:.100}", read=partial(read_file, location, folder), restore=lambda _: value)


def location_in(value: Any) -> str | None:
    """The path or URL that a value is, or has under `path` or `url`. None if it has the image itself, or neither."""
    if isinstance(value, dict) and not isinstance(value.get("bytes"), bytes):
        value = value.get("path") or value.get("url")
    return str(value).strip() if isinstance(value, str | Path) else None


def embedded(data: bytes, restore: Callable[[Any], Any]) -> ImageCell:
    return ImageCell("in the data", read=lambda: data, restore=restore, is_embedded=True)


def unusable(value: Any) -> ImageCell:
    """A cell for a value that has none of an image's forms, which is refused when it is read."""

    def refuse() -> bytes:
        raise BadRow("it must be a path, a data: URL, bytes, an array or a PIL image")

    return ImageCell(f"{value!r:.60}", read=refuse, restore=lambda _: value)


def looks_like_an_image(value: Any) -> bool:
    """Whether a value's form alone shows that it is meant as an image. `python:3` or `7` may be other data."""
    location = location_in(value)
    if location is None:
        content = value.get("bytes") if isinstance(value, dict) else value
        return isinstance(content, ImageCell | Image.Image | bytes | bytearray) or is_array(value)
    is_url = location.lower().startswith(("http://", "https://", "data:"))
    return is_url or bool(_IMAGE_SUFFIX.search(location[-8:]) or _BARE_BASE64.match(location))


def read_file(location: str, folder: Path) -> bytes:
    """The bytes at a path or a `file:` URL."""
    if location.lower().startswith("file://"):
        location = unquote(urlsplit(location).path)
    elif _BARE_BASE64.match(location):
        raise BadRow("it looks like base64, which needs `data:;base64,` before it")
    elif _URL.match(location):
        raise BadRow("it is a URL, and nothing is fetched from the network. Download it, and give its path")
    try:
        paths = (folder / Path(spelling).expanduser() for spelling in _spellings(location))
        path = next((path for path in paths if path.is_file()), None)
        if not path:
            raise BadRow(f"there is no such file (looked from {folder})")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadRow(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise BadRow(f"it cannot be read ({error.strerror})") from None
    except RuntimeError:  # for `~` and a user who does not exist
        raise BadRow("there is no such file") from None


def _spellings(location: str) -> list[str]:
    """A path as it is, and as it may be meant if it was written on Windows, or with macOS's form of accents."""
    with_slashes = location.replace("\\", "/")
    return [location, unicodedata.normalize("NFC", with_slashes), unicodedata.normalize("NFD", with_slashes)]


def _from_data_url(url: str) -> ImageCell:
    header, _, text = url.partition(",")
    try:
        data = base64.b64decode(text)
    except (binascii.Error, ValueError):
        data = b""  # which is then refused as any broken image is
    return embedded(data, restore=lambda read: f"{header},{base64.b64encode(read()).decode()}")


def is_array(value: Any) -> bool:
    """Whether a value is an array or a tensor of pixels. One with a single axis is a list."""
    return getattr(value, "ndim", 0) >= 2


def _from_array(array: Any) -> Image.Image:
    pixels = np.asarray(array)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise BadRow(
            f"it is an array of {pixels.dtype} with the shape {pixels.shape}, and must be of uint8, "
            "as height x width, or height x width x 3 or 4"
        )
    return Image.fromarray(pixels)
