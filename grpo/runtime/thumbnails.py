"""The small copies of a run's pictures, in its `thumbnails/`. Logs name a picture by its digest, as its file does."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import PIL.Image

from grpo.records import Image
from grpo.runtime.files import written_aside

THUMBNAILS = "thumbnails"
_SIDE = 256  # in pixels
_QUALITY = 80
_MAX_BYTES = 200_000  # more than any of ours has


def write_thumbnails(folder: Path, images: Iterable[Image]) -> None:
    """Adds those that the folder of a run or an evaluation does not have yet."""
    for image in images:
        path = _path(folder, image.digest)
        if path.exists():
            continue
        picture = PIL.Image.open(io.BytesIO(image.data))
        picture.thumbnail((_SIDE, _SIDE))
        with written_aside(path) as draft:
            picture.convert("RGB").save(draft, "JPEG", quality=_QUALITY)


def read_thumbnail(folder: Path, digest: str) -> bytes | None:
    """A thumbnail's JPEG file, or None if the folder has none. `digest` is from a log, and so may be any text."""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        return None
    path = _path(folder, digest)
    try:
        data = path.read_bytes() if path.is_file() and path.stat().st_size <= _MAX_BYTES else b""
    except OSError:
        return None
    return data if data.startswith(b"\xff\xd8") else None


def logged_images(images: Iterable[Image]) -> dict[str, list[str]]:
    """The field of a log's row that names its pictures. A row with none has no such field."""
    digests = [image.digest for image in images]
    return {"images": digests} if digests else {}


def _path(folder: Path, digest: str) -> Path:
    return folder / THUMBNAILS / f"{digest}.jpg"
