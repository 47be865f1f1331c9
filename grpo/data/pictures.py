"""A row's pictures: finds them in its columns and messages, checks each, and gives them their places in the prompt.

A table is read before the model is known, and a column called `image` may be meant for a reward alone. So a picture's
problem is only recorded here. `sight` refuses it, if a model is to see it.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from grpo.data.config import DataConfig
from grpo.data.image_cells import ImageCell, Spool, image_cell, location_in, looks_like_an_image, unusable
from grpo.data.image_files import Size, check_pixels, checked_size, plain_file, upright_size
from grpo.data.messages import image_parts, parsed, role_of
from grpo.data.rows import BadRow, Row, column_key, is_blank
from grpo.records import Message, Prompt
from grpo.runtime.errors import brief

_MAX_THREADS = 16
_PICTURES_PER_JOB = 32


@dataclass(eq=False)
class Picture:
    """One image of a row. It holds no pixels, and reads them again for each task."""

    cell: ImageCell
    column: str | None = None  # None if a message holds it
    is_asked_for: bool = False  # whether a reward or an environment names its column, and so has a use for it unseen
    looks_like_one: bool = True  # if not, it may be other data, such as the name of a Docker image
    # What `check_pictures` finds:
    size: Size = (0, 0)
    key: str = ""  # a hash of its content
    problem: str | None = None

    def load(self) -> bytes:
        """A PNG or JPEG file of it, upright and in RGB."""
        try:
            source = self.cell.read()
            if _key_of(source) != self.key:
                raise BadRow("it has changed since the run began")
            return plain_file(source)
        except BadRow as error:
            raise BadRow(f"the image {self.cell.name}: {error}") from None
        except Exception as error:  # each of Pillow's decoders has errors of its own
            raise BadRow(f"the image {self.cell.name}: it is broken ({brief(error)})") from None


class PictureFinder:
    """Takes the pictures out of one table's rows. `wanted` columns are asked for by name, and `text` ones are text."""

    def __init__(self, config: DataConfig, wanted: Collection[str], text: Collection[str]) -> None:
        text_keys = set(map(column_key, text))
        self._keys = [key for key in dict.fromkeys(map(column_key, config.image_columns)) if key not in text_keys]
        self._wanted = set(map(column_key, wanted))
        self._spool = Spool()

    def in_columns(self, row: Row, folder: Path) -> list[Picture]:
        """The pictures of a row's image columns. A cell that holds their bytes or pixels is left with `ImageCell`s."""
        pictures = []
        columns = {column_key(str(column)): column for column in row}
        for key in self._keys:
            if key in columns:
                pictures += self._in_column(row, columns[key], folder)
        return pictures

    def in_messages(self, prompt: Prompt, folder: Path) -> list[Picture | None]:
        """For each image part of standardized messages, the picture that is taken out of it. None if it holds none."""
        pictures: list[Picture | None] = []
        for part in image_parts(prompt):
            value = part.pop("image", None)
            if value is None:
                pictures.append(None)
                continue
            cell = image_cell(value, folder)
            if not cell:
                raise BadRow(f"a message's image must be a path, a data: URL, bytes or a PIL image, not {value!r:.60}")
            pictures.append(Picture(self._spool.keep(cell)))
        return pictures

    def _in_column(self, row: Row, column: str, folder: Path) -> list[Picture]:
        is_asked_for = column_key(column) in self._wanted
        pictures = []
        kept = []  # what the row keeps of each value
        for value in values_in(row[column]):
            cell = self._spool.keep(image_cell(value, folder) or unusable(value))
            pictures.append(Picture(cell, column, is_asked_for, looks_like_an_image(value)))
            kept.append(cell if _holds_its_image(value) else value)
        if any(isinstance(value, ImageCell) for value in kept):
            row[column] = kept if _is_list(row[column]) or len(kept) > 1 else kept[0]
        return pictures


def check_pictures(pictures: Sequence[Picture], max_pixels: int) -> None:
    """Reads each picture once, and records its size and key, or its problem."""
    check = partial(_check_each, max_pixels=max_pixels)
    if len(pictures) <= _PICTURES_PER_JOB:
        check(pictures)
        return
    # Rows may share a PIL image, which two threads must not load at once.
    from_python = [picture for picture in pictures if picture.cell.is_from_python]
    files = [picture for picture in pictures if not picture.cell.is_from_python]
    check(from_python)
    jobs = [files[start : start + _PICTURES_PER_JOB] for start in range(0, len(files), _PICTURES_PER_JOB)]
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(check, jobs))


def columns_of_images(pictures: Iterable[Picture]) -> set[str]:
    """The columns in which any checked value is an image. All their values must then be, and others hold other data."""
    return {one.column for one in pictures if one.column and (one.looks_like_one or not one.problem)}


def in_order(of_messages: Sequence[Picture | None], of_columns: Sequence[Picture]) -> tuple[Picture, ...]:
    """A row's pictures as the model meets them. Those of its columns fill the image parts that hold none."""
    if not of_messages:
        return tuple(of_columns)
    given = list(of_columns)
    empty_parts = of_messages.count(None)
    if empty_parts == len(given):
        return tuple(picture or given.pop(0) for picture in of_messages)
    keys = [picture.key for picture in of_messages if picture]
    if not empty_parts and sorted(keys) == sorted(picture.key for picture in given):  # the columns repeat the messages
        return tuple(given.pop([picture.key for picture in given].index(key)) for key in keys)
    raise BadRow(
        f"its messages have {empty_parts} image parts to fill, and its columns have {len(given)} images. "
        "The columns that are looked in are data.image_columns: with [], only the messages' own images are shown"
    )


def with_image_parts(prompt: Prompt, count: int) -> list[Message]:
    """Messages with `count` image parts. Unless they have them, these go before the first words of the user."""
    turns: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if image_parts(turns):
        return turns
    for index, turn in enumerate(turns):
        if role_of(turn) == "user":
            images = [{"type": "image"} for _ in range(count)]
            turns[index] = turn | {"content": [*images, {"type": "text", "text": turn["content"]}]}
            return turns
    raise BadRow("it has images, and no message from the user to put them in")


def as_written(cell: Any) -> Any:
    """The value that a row had where it now has an `ImageCell`, or a list of them."""
    if isinstance(cell, ImageCell):
        return cell.as_written()
    if isinstance(cell, list) and any(isinstance(item, ImageCell) for item in cell):
        return [as_written(item) for item in cell]
    return cell


def with_digests(row: Row, digests: Mapping[Picture, str]) -> Row:
    """A row in which each cell that gave pictures has their digests. Those of its messages are in `images`."""
    cells: dict[str, list[str]] = {}
    for picture, digest in digests.items():
        if picture.column:
            cells.setdefault(picture.column, []).append(digest)
    row = dict(row)
    for column, own in cells.items():
        is_list = column_key(column) == "images" or isinstance(row[column], list) or len(own) > 1
        row[column] = own if is_list else own[0]
    has_own_images = "images" in cells or not is_blank(row.get("images"))
    if not has_own_images and not all(picture.column for picture in digests):
        row["images"] = list(digests.values())
    return row


def values_in(cell: Any) -> list[Any]:
    """A cell's items that are not blank. CSV has a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        listed = parsed(cell.strip())
        cell = listed if isinstance(listed, list) else cell
    values = cell if _is_list(cell) else [cell]
    return [value for value in values if not is_blank(value)]


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)  # as pandas has them


def _holds_its_image(value: Any) -> bool:
    """Whether a value has an image's bytes or pixels, and does not only say where those are."""
    location = location_in(value)
    return location.startswith("data:") if location is not None else looks_like_an_image(value)


def _check_each(pictures: Sequence[Picture], max_pixels: int) -> None:
    for picture in pictures:
        try:
            source = picture.cell.read()
            if isinstance(source, bytes):
                picture.size = checked_size(source, max_pixels)
            else:
                check_pixels(source.size, max_pixels)
                picture.size = upright_size(source)
            picture.key = _key_of(source)
        except BadRow as error:
            picture.problem = str(error)
        except Exception as error:  # a PIL image reads its file only now, which may be broken or closed
            picture.problem = f"it is broken ({brief(error)})"


def _key_of(source: Any) -> str:
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    hasher = xxhash.xxh3_128(source.tobytes())
    hasher.update(repr((source.mode, source.size, source.getpalette())).encode())
    return hasher.hexdigest()
