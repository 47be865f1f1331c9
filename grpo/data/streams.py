"""Rows that are read as they are needed, and may never end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from grpo.data.rows import Row
from grpo.data.sources import Placed, tidied
from grpo.runtime.errors import UserError, brief


@dataclass(frozen=True)
class Stream:
    """Each pass calls `read` anew, and gives (number, (place, row)) from the number `start` on."""

    name: str
    read: Callable[[], Placed]
    start: int = 0

    def __iter__(self) -> Iterator[tuple[int, tuple[str, Row]]]:
        try:
            yield from islice(enumerate(tidied(self.name, self.read(), ())), self.start, None)
        except UserError:
            raise
        except Exception as error:  # the user's generator, or the network
            raise UserError(f"Cannot read on in {self.name}. {brief(error.__cause__ or error)}") from error

    def first(self, count: int) -> list[tuple[str, Row]]:
        return [placed for _, placed in islice(self, count)]
