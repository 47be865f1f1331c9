"""Opens a data file as text, whether or not it is gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

MAX_EXPANSION = 200  # text shrinks some 3 to 10 times, and under a long shared system prompt up to 100
FREE_BYTES = 20_000_000  # of which any expansion is allowed
_BYTES_TRIED = 2 * FREE_BYTES


def format_of(path: Path) -> str:
    """The suffix that names the format: `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_data(path: Path) -> Iterator[TextIO]:
    with open_text(path) as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        try:
            unpacked = _BoundedGzip(file.buffer, path)
            unpacked.try_start()
            yield io.TextIOWrapper(unpacked, encoding="utf-8-sig", newline="")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is not a whole gzip file: {error}.") from None


class _BoundedGzip(gzip.GzipFile):
    """Stops a small file from unpacking to more than memory holds."""

    def __init__(self, packed: BinaryIO, path: Path) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._packed = packed
        self._path = path

    def try_start(self) -> None:
        """Unpacking is far quicker than parsing, so a file that is past the limit early on is refused at once."""
        while self.tell() < _BYTES_TRIED and self.read1(2**20):
            pass
        self.seek(0)

    def read1(self, size: int = -1) -> bytes:
        if self.tell() > max(FREE_BYTES, MAX_EXPANSION * self._packed.tell()):
            raise UserError(
                f"{self._path}, unpacked, is longer than the limit of {MAX_EXPANSION} times its size. "
                "If it is meant to, unpack it first."
            )
        return super().read1(size)
