"""Lets Ctrl-C, SIGTERM and a closed terminal land only where the state can still be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo.runtime.launcher_pause import launcher_pause


class Interrupted(KeyboardInterrupt):
    """A stop signal as an exception. A command that it ends exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return Interrupted, (self.signal_number,)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a run to stop. Under `nohup`, a closed terminal does not."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@contextmanager
def signals_handled(handler: Any) -> Iterator[None]:
    """Gives the stop signals to `handler`. Afterwards all is as before, even if a library has set its own meanwhile."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if on_main_thread else []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Holds the stop signals back until the block ends.

    If the block fails they are dropped: its error is the cause, and a launcher's signal only a result.
    """
    received: list[int] = []
    with signals_handled(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


class Interrupts:
    """Decides where a stop signal may land.

    While `caught`, a signal raises `Interrupted` inside `allowed`, and elsewhere waits for the next such block.
    Work is abandoned rather than finished, because a job scheduler follows its signal with a kill.
    """

    def __init__(self) -> None:
        self._waiting: int | None = None
        self._allowed = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Catches the stop signals. One that is still waiting at the end is raised then, so the caller stops too."""
        self._waiting = None
        with launcher_pause() as self._pause_launcher, signals_handled(self._receive):
            yield
        if self._waiting:
            raise Interrupted(self._waiting)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """A block that a signal may cut short. One that has been waiting does so at once."""
        self._allowed = True
        try:
            if self._waiting:
                self._receive(self._waiting)
            yield
        finally:
            self.hold()

    def hold(self) -> None:
        """Ends the enclosing `allowed` block's permission early."""
        self._allowed = False

    def _receive(self, number: int, _frame: Any = None) -> None:
        self._waiting = number
        self._pause_launcher()
        if self._allowed:
            self.hold()
            raise Interrupted(number)
