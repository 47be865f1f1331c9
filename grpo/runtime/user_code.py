"""Guards for a user's function that runs on the trainer's own thread."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def call_guarded(call: Callable[[], T]) -> T:
    """Calls a user's function, and leaves the signals as they were.

    It raises only a KeyboardInterrupt, or an Exception that asyncio can carry.
    """
    try:
        if threading.current_thread() is not threading.main_thread():
            return call()
        with _interrupts_raised_again(), _alarm_cancelled():
            return call()
    except SystemExit as exit:
        raise RuntimeError(f"it called exit({exit.code!r})") from exit
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        raise RuntimeError(f"it raised {type(error).__name__}") from error


@contextmanager
def reported_if_longer(seconds: float, report: Callable[[], None]) -> Iterator[None]:
    """Calls `report` once if the block overruns: at that moment, so that a block that hangs is reported too."""
    unreported = threading.Lock()

    def report_once() -> None:
        if unreported.acquire(blocking=False):
            report()

    timer = threading.Timer(seconds, report_once)
    timer.daemon = True
    began = time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if time.monotonic() - began > seconds:  # the block may have held the GIL throughout
            report_once()


@contextmanager
def _interrupts_raised_again() -> Iterator[None]:
    """Raises a Ctrl-C that a bare `except:` in the block has swallowed, whose fallback would pass for a result."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    raised: list[BaseException] = []

    def handle(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
        if raised:
            raise raised[0]

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if raised:
            raise raised[0]


@contextmanager
def _alarm_cancelled() -> Iterator[None]:
    """Cancels an alarm that the block has left set, which would otherwise go off in the learner."""
    was_set = any(signal.getitimer(signal.ITIMER_REAL))
    try:
        yield
    finally:
        if not was_set:
            signal.alarm(0)
