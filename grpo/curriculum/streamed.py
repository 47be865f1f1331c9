"""A source of prompts from rows that are read as they are needed."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

from grpo.data.rows import Row
from grpo.data.streams import Stream
from grpo.records import Task
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed

MAX_TOO_LONG_IN_A_ROW = 10_000
MAX_HELD_OUT_IN_A_ROW = 1_000_000
SHUFFLE_BUFFER = 1000
_ROWS_REMEMBERED = 4096

_Numbered = tuple[int, tuple[str, Row]]


class StreamedTasks:
    """A stream that ends starts again. `make` gives None for a row whose prompt is too long.

    A resume reads up to its place again, without tokenizing: the state that `datasets` saves loses a shuffle's buffer.
    """

    def __init__(
        self,
        stream: Stream,
        make: Callable[[int, tuple[str, Row]], Task | None],
        is_held_out: Callable[[tuple[str, Row]], bool],
        seed: int,
        shuffle: bool,
    ) -> None:
        self._is_held_out = is_held_out
        self._stream, self._make, self._seed, self._shuffle = stream, make, seed, shuffle
        self._epoch = self._place = self.too_long = 0
        self._rows: Iterator[tuple[int, int, _Numbered]] | None = None  # None until it has been read up to the place
        self._recent: deque[_Numbered] = deque(maxlen=_ROWS_REMEMBERED)  # among them, the rows in flight

    @property
    def epoch(self) -> float:
        """Whole passes, since a stream's length is not known."""
        return float(self._epoch)

    def next(self) -> Task:
        for _ in range(MAX_TOO_LONG_IN_A_ROW):
            if task := self._make(*self._next_to_train_on()):
                return task
            self.too_long += 1
            if str(self.too_long).rstrip("0") == "1":
                warn(f"Prompts in {self._stream.name} left out so far as too long: {self.too_long}.")
        raise UserError(
            f"{MAX_TOO_LONG_IN_A_ROW:,} prompts in a row in {self._stream.name} were too long. "
            "Raise data.max_prompt_length, or lower rollout.max_completion_length."
        )

    def get(self, prompt_id: Any) -> Task:
        if not self._recent:
            self._rows = self._seek()
        found = (row for rows in (self._recent, self._stream) for number, row in rows if number == prompt_id)
        row = next(found, None)
        task = self._make(prompt_id, row) if row and not self._is_held_out(row) else None
        if not task:
            raise UserError(
                f"The checkpoint was generating for row {prompt_id + 1}, which is gone or held out. Use the same data."
            )
        return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "place": self._place, "start": self._stream.start, "too_long": self.too_long}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("start") != self._stream.start:
            raise UserError(
                "The checkpoint was not made with this stream and data.eval_size. Use the same, or a new output_dir."
            )
        if (state["epoch"], state["place"]) != (self._epoch, self._place):
            self._rows = None
        self._epoch, self._place, self.too_long = state["epoch"], state["place"], state["too_long"]

    def _next_to_train_on(self) -> _Numbered:
        rows = self._rows or self._seek()
        self._rows = None  # one that raises cannot go on
        for epoch, place, (number, placed) in islice(rows, MAX_HELD_OUT_IN_A_ROW):
            self._epoch = epoch
            self._place = place
            if not self._is_held_out(placed):
                self._rows = rows
                return number, placed
        raise UserError(f"{MAX_HELD_OUT_IN_A_ROW:,} prompts in a row in {self._stream.name} were held out.")

    def _seek(self) -> Iterator[tuple[int, int, _Numbered]]:
        """Early in an epoch, rows of the one before may still be in flight."""
        wanted, reached = (self._epoch, self._place), (0, 0)
        rows = self._rows_from(self._epoch - (self._epoch > 0 and self._place < _ROWS_REMEMBERED))
        while reached < wanted:
            reached = next(rows)[:2]
        if reached != wanted:
            raise UserError(f"{self._stream.name} ends before the checkpoint's place in it. Use the same data.")
        return rows

    def _rows_from(self, first_epoch: int) -> Iterator[tuple[int, int, _Numbered]]:
        """Each with its epoch, and how many of that epoch have then been taken."""
        for epoch in count(first_epoch):
            seed, place = derive_seed(self._seed, "epoch", epoch), 0
            for place, row in enumerate(_shuffled(self._stream, seed) if self._shuffle else self._stream, 1):
                self._recent.append(row)
                yield epoch, place, row
            if not place:
                raise UserError(f"{self._stream.name} has no rows when it is read again. Each pass must start anew.")


def _shuffled(rows: Iterable[_Numbered], seed: int) -> Iterator[_Numbered]:
    generator, held = random.Random(seed), list[_Numbered]()
    for row in rows:
        held.append(row)
        if len(held) == SHUFFLE_BUFFER:
            yield held.pop(generator.randrange(SHUFFLE_BUFFER))
    generator.shuffle(held)
    yield from held
