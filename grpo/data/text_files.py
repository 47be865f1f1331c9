"""Opens a data file as text, gzipped or not, with bounds on the memory that reading it can take."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from grpo.data.rows import MAX_ROW_CHARACTERS, too_long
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
            unpacked.check_start()
            yield io.TextIOWrapper(unpacked, encoding="utf-8-sig", newline="")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is not a whole gzip file: {error}.") from None


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """The file's lines. One that is longer than a row may be is refused before all of it is read."""
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {number}")
        yield line


class _BoundedGzip(gzip.GzipFile):
    """A gzip reader that stops a small file from unpacking to more than memory holds."""

    def __init__(self, packed: BinaryIO, path: Path) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._packed = packed
        self._path = path

    def check_start(self) -> None:
        """Refuses at once a file that is past the limit early on. Unpacking is far quicker than parsing."""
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
