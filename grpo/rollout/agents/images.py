"""The images in what a tool or an environment returns."""

import copy
import io
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import PIL.Image

from grpo.data.image_cells import image_cell, is_array, location_in, unusable
from grpo.data.image_files import Size, check_pixels, checked_size, plain_file
from grpo.data.rows import BadRow
from grpo.runtime.errors import UserError, brief

Part = dict[str, Any]

_DEPTH_SEARCHED = 4  # of lists and dicts in a reply, which may also hold itself
_LOADING = threading.Lock()  # episodes may share a PIL image, which two threads must not load at once


class Parts(list[Part]):
    """A message's content, with a mark for each image. A tool's result that only looks so is shown as JSON."""


@dataclass(frozen=True)
class ImageFile:
    """A PNG or JPEG file, upright and in RGB, as an `ImageSource`."""

    data: bytes

    @classmethod
    def checked(cls, source: bytes | PIL.Image.Image, max_pixels: int) -> Self:
        """The file for a picture from outside the data. One that is too large is refused before it is decoded."""
        if isinstance(source, bytes):
            checked_size(source, max_pixels)
        else:
            check_pixels(source.size, max_pixels)
        return cls(plain_file(source))

    @property
    def size(self) -> Size:
        return PIL.Image.open(io.BytesIO(self.data)).size

    def load(self) -> bytes:
        return self.data


def holds_image(value: Any, depth: int = _DEPTH_SEARCHED) -> bool:
    """Whether there is an image anywhere in a value, of which its text would show only a `repr`."""
    if _is_image(value):
        return True
    items = list(value.values()) if isinstance(value, Mapping) else value
    return depth > 0 and isinstance(items, list | tuple) and any(holds_image(item, depth - 1) for item in items)


def is_content_part(value: Any) -> bool:
    """Whether it is a part of a message's content, with text or an image."""
    if not isinstance(value, Mapping):
        return False
    return _is_image(value) or (value.get("type") == "text" and "text" in value)


def with_images_copied(value: Any, depth: int = _DEPTH_SEARCHED) -> Any:
    """A value as it is now, since the code that gave it may draw on its images again. Raises if one does not load."""
    if not holds_image(value, depth):
        return value
    if isinstance(value, list | tuple):
        items = [with_images_copied(item, depth - 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping) and _is_image(value):
        return {**value, value["type"]: _copy(value[value["type"]])}
    return _copy(value)


def copied_around_images(value: Any) -> Any:
    """A deep copy of what `with_images_copied` gave, which shares its images, since they are copies already."""
    items = value if isinstance(value, list | tuple) else [value]
    images = [item[item["type"]] if isinstance(item, Mapping) else item for item in items if _is_image(item)]
    return copy.deepcopy(value, memo={id(image): image for image in images if isinstance(image, PIL.Image.Image)})


def parts_and_files(value: Any, giver: str, max_pixels: int) -> tuple[Parts, list[ImageFile]]:
    """A value that holds images, as a message's content with a mark for each, and their files.

    Raises `BadRow` for an image that is broken or too large. `giver` begins the sentence of any other error.
    """
    parts = Parts()
    files = []
    for item in value if isinstance(value, list | tuple) else [value]:
        text = item.get("text") if isinstance(item, Mapping) and item.get("type") == "text" else item
        if isinstance(text, str):
            parts.append({"type": "text", "text": text})
        elif _is_image(item):
            parts.append({"type": "image"})
            files.append(_file(item[item["type"]] if isinstance(item, Mapping) else item, giver, max_pixels))
        else:
            raise UserError(
                f"{giver} gave an image inside or beside {item!r:.80}. "
                "Give the image alone, or a list of strings, images and content parts."
            )
    return parts, files


def _is_image(value: Any) -> bool:
    """Whether it is a PIL image, or a part of a message that holds an image."""
    if not isinstance(value, Mapping):
        return isinstance(value, PIL.Image.Image)
    kind = value.get("type")
    return isinstance(kind, str) and kind in ("image", "image_url") and kind in value


def _copy(image: Any) -> Any:
    """A PIL image of its own for an array, a tensor or a PIL image. Anything else stays."""
    if is_array(image) and (cell := image_cell(image, Path())):
        image = cell.read()
    if not isinstance(image, PIL.Image.Image):
        return image
    with _LOADING:
        return image.copy()


def _file(image: Any, giver: str, max_pixels: int) -> ImageFile:
    """No path is opened, since the policy may have chosen it."""
    cell = image_cell(image, Path()) or unusable(image)
    if location_in(image) is not None and not cell.is_embedded:
        raise UserError(
            f"{giver} gave an image as the path or address {cell.name}. Give a PIL image, bytes or a data: URL. "
            "If it is meant as text, give a string."
        )
    try:
        return ImageFile.checked(cell.read(), max_pixels)
    except BadRow:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadRow(f"it is broken ({brief(error)})") from None
