"""The three places where an environment's code can run: threads, a process of its own, or the calling thread."""

import asyncio
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol

from grpo.envs.pool import EnvPool, Lease
from grpo.rollout.agents.images import holds_image, with_images_copied
from grpo.rollout.agents.sessions import EnvironmentCrashed
from grpo.runtime.console import warn
from grpo.runtime.event_loop import in_daemon_thread, on_calling_thread
from grpo.runtime.user_code import reported_if_longer


class EnvRunner(Protocol):
    """Calls environments off the event loop. Whatever goes wrong in one is raised as `EnvironmentCrashed`."""

    async def grow(self, pool: EnvPool) -> None:
        """Makes one more environment, however long that takes."""

    def entered(self, lease: Lease) -> AbstractAsyncContextManager[None]:
        """Inside, the lease has an environment that was reset. If the block raises, that environment is replaced."""

    async def step(self, lease: Lease, text: str) -> Any: ...

    def close(self) -> None: ...


class EnvThreadRunner:
    """Calls each environment in threads of its own. A call that overruns `timeout` is a crash, and keeps its thread."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._growing = asyncio.Lock()

    async def grow(self, pool: EnvPool) -> None:
        async with self._growing:  # a factory need not be thread-safe
            await _grow_in_thread(pool)

    @asynccontextmanager
    async def entered(self, lease: Lease) -> AsyncIterator[None]:
        await self._guarded(lease, lease.__aenter__())
        failure = None
        try:
            lease.observation = await self._copied(lease, lease.observation)
            yield
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            with suppress(EnvironmentCrashed):  # a broken one may hang as it is closed
                await self._guarded(lease, lease.__aexit__(failure))

    async def step(self, lease: Lease, text: str) -> Any:
        return await self._copied(lease, await self._guarded(lease, lease.step(text)))

    def close(self) -> None:
        pass

    async def _copied(self, lease: Lease, value: Any) -> Any:
        if not holds_image(value):
            return value
        return await self._guarded(lease, asyncio.to_thread(with_images_copied, value))

    async def _guarded(self, lease: Lease, call: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as clock:
                return await call
        except Exception:
            if clock.expired():
                lease._write_off()
                raise EnvironmentCrashed(f"it took more than episodes.timeout = {self._timeout:g} s") from None
            raise crash_with_traceback() from None


class EnvProcessRunner(EnvThreadRunner):
    """For a pool whose environments are processes. They start side by side, and each keeps its own time."""

    def __init__(self) -> None:
        super().__init__(timeout=None)

    async def grow(self, pool: EnvPool) -> None:
        await _grow_in_thread(pool)


class CallingThreadRunner:
    """Makes, calls and closes environments on the thread that called `train()`, as TRL does.

    An episode does not wait for that thread to release its environment, since a run that is ending serves no calls.
    The next episode releases it, or `close` does.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pending_releases: deque[Callable[[], None]] = deque()
        self._has_reported_overrun = False

    async def grow(self, pool: EnvPool) -> None:
        try:
            await on_calling_thread(pool.grow)
        except Exception:
            raise crash_with_traceback() from None

    @asynccontextmanager
    async def entered(self, lease: Lease) -> AsyncIterator[None]:
        def enter() -> None:
            self._release_pending()
            lease.__enter__()
            lease.observation = with_images_copied(lease.observation)

        failure = None
        try:
            await self._call(enter)
            yield
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            self._pending_releases.append(partial(lease.__exit__, failure))

    async def step(self, lease: Lease, text: str) -> Any:
        return await self._call(lambda: with_images_copied(lease.env.step(text)))

    def close(self) -> None:
        self._release_pending()

    def _release_pending(self) -> None:
        while self._pending_releases:
            release = self._pending_releases.popleft()
            release()

    async def _call(self, work: Callable[[], Any]) -> Any:
        def timed() -> Any:
            with reported_if_longer(self._timeout, self._report_overrun):
                return work()

        try:
            return await on_calling_thread(timed)
        except Exception:
            raise crash_with_traceback() from None

    def _report_overrun(self) -> None:
        if not self._has_reported_overrun:
            self._has_reported_overrun = True
            warn(
                f"The environment has taken more than episodes.timeout = {self._timeout:g} s. "
                "It runs in this process, and cannot be stopped: for that, set episodes.processes."
            )


async def _grow_in_thread(pool: EnvPool) -> None:
    try:
        await asyncio.wrap_future(in_daemon_thread(pool.grow))
    except Exception:
        raise crash_with_traceback() from None


def crash_with_traceback() -> EnvironmentCrashed:
    """The crash for the exception that is being handled."""
    return EnvironmentCrashed(f"it raised:\n{traceback.format_exc().rstrip()}")
