"""Tokenized examples in a temporary file, so that memory does not grow with the data set."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo.runtime.files import needing_room
from grpo.trainer.supervised.objective import TrainingExample


class ExampleStore:
    """A list of examples that holds 8 bytes of each in memory. Its file has no name, so only this process reads it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, example: TrainingExample) -> None:
        with needing_room(f"the tokenized data, in {tempfile.gettempdir()} (set TMPDIR for another place)"):
            written = self._file.write(pickle.dumps(example))
            self._file.flush()
        self._ends.append(self._ends[-1] + written)

    def __getitem__(self, index: int) -> TrainingExample:
        start = self._ends[index]
        return pickle.loads(os.pread(self._file.fileno(), self._ends[index + 1] - start, start))


@dataclass(frozen=True)
class Examples:
    """Some of a store's examples, with the keys of their prompts."""

    store: ExampleStore
    indices: NDArray[np.int64]
    keys: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[TrainingExample]:
        return (self.store[index] for index in self.indices)

    def select(self, which: NDArray[np.bool_] | NDArray[np.int64]) -> "Examples":
        """By a mask, or by their places among these."""
        return Examples(self.store, self.indices[which], self.keys[which])
