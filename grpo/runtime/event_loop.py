"""An event loop beside the caller's thread, which may be running one of its own, as Jupyter's does."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import cache, partial
from itertools import count
from queue import Empty, PriorityQueue
from types import FrameType
from typing import Any, TypeVar

from grpo.runtime.user_code import call_guarded

T = TypeVar("T")
OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]  # runs a call on one particular thread

_FIRST = 0
_LAST = 1
# Of two signals that come together, another thread may take both. Python's handlers then wait for this one to wake.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2
_this_thread = threading.local()  # on a BackgroundLoop's own thread, `owner` is that BackgroundLoop


class BackgroundLoop(Executor):
    """An event loop on a thread of its own. Work that its coroutines `submit` runs on the thread waiting in `run`.

    So all tensor work stays on one thread, with one pool of compute threads. An engine that shares the
    learner's weights can never run during an update, and Ctrl-C reaches it at once.
    """

    def __init__(self) -> None:
        self._jobs: PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._numbers = count()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._serve, name="grpo-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        _this_thread.owner = self
        with self._runner:  # leaving it cancels the tasks that remain
            self._loop.run_forever()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a coroutine on the loop, and does not wait for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the loop's thread, between two steps of the coroutines."""

        async def on_loop() -> T:
            return function()

        return self.start(on_loop()).result()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Waits for a coroutine, and meanwhile does the work that is submitted."""
        result = self.start(coroutine)
        result.add_done_callback(lambda _: self.submit(lambda: None))  # to end the wait for a job
        while not result.done():
            try:
                *_, future, work = self._jobs.get(timeout=_SECONDS_BETWEEN_SIGNAL_CHECKS)
            except Empty:
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
        return result.result()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._enqueue(_FIRST, partial(fn, *args, **kwargs))

    def submit_last(self, work: Callable[[], T]) -> Future[T]:
        """As `submit`, but behind its jobs, so that a queue of slow rewards does not hold up a delivery of weights."""
        return self._enqueue(_LAST, work)

    def _enqueue(self, priority: int, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((priority, next(self._numbers), future, work))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        if wait:
            self._thread.join()


async def on_calling_thread(call: Callable[[], T]) -> T:
    """Runs a user's code on the thread that drives this event loop, which in training is the one that called `train`.

    Signals work there, and so does whatever the user's script has bound to its thread, such as a SQLite connection.
    """
    owner: BackgroundLoop | None = getattr(_this_thread, "owner", None)
    if owner is None:
        return call_guarded(call)
    return await asyncio.wrap_future(owner.submit_last(partial(call_guarded, call)))


async def on_users_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Awaits a user's coroutine on a loop apart from ours, which it could block."""
    return await asyncio.wrap_future(_users_loop().start(coroutine))


async def blocker_of_users_loop() -> FrameType | None:
    """The frame of the code that keeps the loop for users' coroutines from running any other, if some does."""
    loop = _users_loop()
    answered, _ = await asyncio.wait([asyncio.wrap_future(loop.start(asyncio.sleep(0)))], timeout=1)
    return None if answered else sys._current_frames().get(loop._thread.ident or 0)


@cache
def _users_loop() -> BackgroundLoop:
    """The one loop for users' coroutines, since an API client or a semaphore stays bound to the first that it saw."""
    return BackgroundLoop()


def in_daemon_thread(call: Callable[[], T], after: Future[Any] | None = None) -> Future[T]:
    """Runs a user's code on a thread of its own, once `after` is done. It cannot be cancelled.

    The code may hang, and Python waits for an executor's threads at exit.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        if after:
            after.exception()
        try:
            result.set_result(call())
        except SystemExit as exit:
            result.set_exception(RuntimeError(f"it called exit({exit.code!r})"))
        except StopIteration:  # asyncio refuses to carry one
            result.set_exception(RuntimeError("it raised StopIteration"))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="grpo-call", daemon=True).start()
    return result
