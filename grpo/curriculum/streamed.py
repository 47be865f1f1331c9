"""A source of tasks from rows that are read as they are needed (`data.streaming`)."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

from grpo.data.rows import PlacedRow
from grpo.data.sources import RowStream
from grpo.records import Task
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed

MAX_TOO_LONG_IN_A_ROW = 10_000
MAX_HELD_OUT_IN_A_ROW = 1_000_000
SHUFFLE_BUFFER = 1000
_ROWS_REMEMBERED = 4096

_NumberedRow = tuple[int, PlacedRow]


class _Position(NamedTuple):
    """How far a stream has been read. Later positions compare as greater."""

    epoch: int
    rows_taken: int  # in that epoch


_START = _Position(epoch=0, rows_taken=0)


class StreamedTasks:
    """A `TaskSource` over a stream, which starts again when it ends.

    `make` turns a row's number and the row into a task, or gives None if its prompt is too long.

    A resume reads up to its position again, without tokenizing: the state that `datasets` saves loses a shuffle's
    buffer.
    """

    def __init__(
        self,
        stream: RowStream,
        make: Callable[[int, PlacedRow], Task | None],
        is_held_out: Callable[[PlacedRow], bool],
        seed: int,
        shuffle: bool,
    ) -> None:
        self._stream = stream
        self._make = make
        self._is_held_out = is_held_out
        self._seed = seed
        self._shuffle = shuffle
        self.too_long = 0  # how many prompts have been left out for their length
        self._position = _START
        self._rows: Iterator[tuple[_Position, _NumberedRow]] | None = None  # None until read up to the position
        self._recent: deque[_NumberedRow] = deque(maxlen=_ROWS_REMEMBERED)  # among them, the rows in flight

    @property
    def epoch(self) -> float:
        """The number of whole passes, since a stream's length is not known."""
        return float(self._position.epoch)

    def next(self) -> Task:
        for _ in range(MAX_TOO_LONG_IN_A_ROW):
            number, row = self._next_to_train_on()
            task = self._make(number, row)
            if task:
                return task
            self.too_long += 1
            is_power_of_ten = str(self.too_long).rstrip("0") == "1"
            if is_power_of_ten:
                warn(f"Prompts in {self._stream.name} left out so far as too long: {self.too_long}.")
        raise UserError(
            f"{MAX_TOO_LONG_IN_A_ROW:,} prompts in a row in {self._stream.name} were too long. "
            "Raise data.max_prompt_length, or lower rollout.max_completion_length."
        )

    def get(self, prompt_id: Any) -> Task:
        if not self._recent:
            self._rows = self._seek()
        row = next((row for number, row in chain(self._recent, self._stream) if number == prompt_id), None)
        task = self._make(prompt_id, row) if row and not self._is_held_out(row) else None
        if not task:
            raise UserError(
                f"The checkpoint was generating for row {prompt_id + 1}, which is gone or held out. Use the same data."
            )
        return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._position.epoch,
            "place": self._position.rows_taken,
            "start": self._stream.start,
            "too_long": self.too_long,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("start") != self._stream.start:
            raise UserError(
                "The checkpoint was not made with this stream and data.eval_size. Use the same, or a new output_dir."
            )
        position = _Position(epoch=state["epoch"], rows_taken=state["place"])
        if position != self._position:
            self._position = position
            self._rows = None
        self.too_long = state["too_long"]

    def _next_to_train_on(self) -> _NumberedRow:
        rows = self._rows or self._seek()
        self._rows = None  # until it has given a row, since a generator that raises cannot go on
        for position, (number, row) in islice(rows, MAX_HELD_OUT_IN_A_ROW):
            self._position = position
            if not self._is_held_out(row):
                self._rows = rows
                return number, row
        raise UserError(f"{MAX_HELD_OUT_IN_A_ROW:,} prompts in a row in {self._stream.name} were held out.")

    def _seek(self) -> Iterator[tuple[_Position, _NumberedRow]]:
        """Opens the stream anew, and reads it up to the position."""
        first_epoch = self._position.epoch
        if first_epoch > 0 and self._position.rows_taken < _ROWS_REMEMBERED:
            first_epoch -= 1  # rows of that epoch may still be in flight
        rows = self._rows_from(first_epoch)
        reached = _START
        while reached < self._position:
            reached, _ = next(rows)
        if reached != self._position:
            raise UserError(f"{self._stream.name} ends before the checkpoint's place in it. Use the same data.")
        return rows

    def _rows_from(self, first_epoch: int) -> Iterator[tuple[_Position, _NumberedRow]]:
        """The rows of one epoch after another, each with the position once it is taken."""
        for epoch in count(first_epoch):
            seed = derive_seed(self._seed, "epoch", epoch)
            rows = _shuffled(self._stream, seed) if self._shuffle else self._stream
            rows_taken = 0
            for rows_taken, row in enumerate(rows, 1):
                self._recent.append(row)
                yield _Position(epoch, rows_taken), row
            if not rows_taken:
                raise UserError(f"{self._stream.name} has no rows when it is read again. Each pass must start anew.")


def _shuffled(rows: Iterable[_NumberedRow], seed: int) -> Iterator[_NumberedRow]:
    """The rows, shuffled as far as a buffer of `SHUFFLE_BUFFER` of them allows."""
    generator = random.Random(seed)
    buffer = []
    for row in rows:
        buffer.append(row)
        if len(buffer) == SHUFFLE_BUFFER:
            yield buffer.pop(generator.randrange(SHUFFLE_BUFFER))
    generator.shuffle(buffer)
    yield from buffer
