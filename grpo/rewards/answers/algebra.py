"""Asks `symbolic` under a time limit, from any thread.

It runs in a process of its own, because a signal reaches only the main thread and a thread cannot be stopped. The
process starts with the first answer that is more than a plain number, and ends with this one.
"""

import os
import threading
from functools import lru_cache
from typing import Any

from grpo.runtime.workers import Worker

SECONDS_PER_COMPARISON = 5.0
_SECONDS_TO_START = 600


class _Algebra:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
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


_ALGEBRA = _Algebra()


@lru_cache(maxsize=4096)
def ask(function: str, *formulas: str) -> Any:
    """The result of a function of `symbolic`, or None if it cannot read a formula. Raises `TimeoutError`."""
    return _ALGEBRA.ask(function, formulas)
