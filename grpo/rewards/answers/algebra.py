"""Calls the SymPy functions of `symbolic` under a time limit, from any thread.

They run in a child process, because a signal reaches only the main thread and a thread cannot be stopped. The child
starts with the first answer that is more than a plain number, and ends with its parent.
"""

import os
import threading
from functools import lru_cache
from typing import Any

from grpo.runtime.workers import Worker

SECONDS_PER_COMPARISON = 5.0
_SECONDS_TO_START = 600


class _SymPyProcess:
    """The child process, which is started when it is needed, and again after a timeout or a fork."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    def ask(self, function: str, formulas: tuple[str, ...]) -> Any:
        with self._lock:
            worker = self._worker
            self._worker = None  # until it has answered: one that fails is killed
            if worker is None or worker.child.exit_status() is not None:
                worker = Worker("grpo.rewards.answers.symbolic", "serve")
                worker.ask(None, _SECONDS_TO_START)
            result = worker.ask((function, formulas), SECONDS_PER_COMPARISON)
            self._worker = worker
            return result


_PROCESS = _SymPyProcess()


@lru_cache(maxsize=4096)
def ask(function: str, *formulas: str) -> Any:
    """The result of a function of `symbolic`, or None if it cannot read a formula. Raises `TimeoutError`."""
    return _PROCESS.ask(function, formulas)
