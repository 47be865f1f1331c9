"""An event loop beside the caller's thread, which may be running one of its own, as Jupyter's does."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop(Executor):
    """Coroutines run on the loop's thread; work that they `submit` runs on the thread waiting in `run`.

    So all tensor work stays on one thread, with one pool of compute threads. An engine that shares the
    learner's weights can never run during an update, and Ctrl-C reaches it at once.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._serve, name="grpo-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with self._runner:  # leaving it cancels the tasks that remain
            self._loop.run_forever()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, function: Callable[[], T]) -> T:
        """Runs it on the loop's thread, between two steps of the coroutines."""

        async def on_loop() -> T:
            return function()

        return self.start(on_loop()).result()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        result = self.start(coroutine)
        result.add_done_callback(lambda _: self._jobs.put(None))
        while not result.done():
            if (job := self._jobs.get()) and job[0].set_running_or_notify_cancel():
                future, work = job
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
        return result.result()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        if wait:
            self._thread.join()


def in_daemon_thread(call: Callable[[], T], after: Future[Any] | None = None) -> Future[T]:
    """For a user's code, which may hang: Python waits for an executor's threads at exit. It cannot be cancelled."""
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
