"""The two places where a reward function runs: the caller's own process, and worker processes."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import cloudpickle

from grpo.rewards.calls import Called, Caller
from grpo.rewards.functions import Reward
from grpo.rewards.service import Arguments, Outcome
from grpo.runtime.console import warn
from grpo.runtime.errors import brief
from grpo.runtime.event_loop import on_users_loop
from grpo.runtime.user_code import reported_if_longer
from grpo.runtime.workers import Worker

OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]  # runs a call on one particular thread

_SECONDS_TO_START = 600
_ASYNC_CALLS_AT_ONCE = 32


class Runner(Protocol):
    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> Outcome: ...


class LocalRunner:
    """Runs functions in this process: plain ones in turn on one thread, and `async` ones side by side.

    A coroutine is cancelled at its timeout. Nothing can stop a plain function, so its overrun is only reported.
    """

    def __init__(self, rewards: Sequence[Reward], on_thread: OnThread) -> None:
        self._callers = {reward.name: Caller(reward) for reward in rewards}
        self._on_thread = on_thread
        # Without a bound, calls would spend their time in the queue of the user's own client.
        self._async_places = asyncio.Semaphore(_ASYNC_CALLS_AT_ONCE)
        self._overran: set[str] = set()

    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> Outcome:
        if inspect.iscoroutinefunction(reward.function):
            async with self._async_places:
                return await _finished(self._callers[reward.name](_own_copy(arguments)), timeout)
        called = await self._on_thread(partial(self._call, reward, arguments, timeout))
        if isinstance(called, Outcome):
            return called
        async with self._async_places:
            return await _finished(called, timeout)

    def _call(self, reward: Reward, arguments: Arguments, timeout: float) -> Called:
        with reported_if_longer(timeout, partial(self._report_overrun, reward.name, timeout)):
            return self._callers[reward.name](_own_copy(arguments))

    def _report_overrun(self, name: str, timeout: float) -> None:
        if name not in self._overran:
            self._overran.add(name)
            warn(
                f"The reward {name} has run for longer than scoring.timeout = {timeout:g} s over one group. "
                "It runs in this process, so the run waits for its scores. To enforce the limit, set scoring.workers."
            )


async def _finished(called: Called, timeout: float) -> Outcome:
    if isinstance(called, Outcome):
        return called
    try:
        return await asyncio.wait_for(on_users_loop(called), timeout)
    except TimeoutError:
        return _timed_out(timeout)


def _own_copy(arguments: Arguments) -> Arguments:
    """A function may change what it is given. A tool's result, and whatever cannot be copied, is the object itself."""
    episodes = (one for one in arguments["completions"] if isinstance(one, list))
    results = [turn.get("content") for episode in episodes for turn in episode if turn.get("role") == "tool"]
    own = dict(arguments)
    for name, value in arguments.items():
        with suppress(Exception):
            own[name] = deepcopy(value, {id(result): result for result in results})
    return own


class ProcessRunner:
    """A process for each concurrent call, kept for the next. One that times out is killed, which frees its CPU.

    `refused` names the rewards that cannot be sent to another process, each with the reason.
    """

    def __init__(self, rewards: Sequence[Reward], processes: int = 1) -> None:
        self.refused: dict[str, str] = {}
        self._rewards: dict[str, bytes] = {}
        for reward in rewards:
            try:
                self._rewards[reward.name] = cloudpickle.dumps(reward.portable())
            except Exception as error:
                self.refused[reward.name] = brief(error)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._started: set[_Worker] = set()
        self._closed = False
        self._threads = ThreadPoolExecutor(processes, "grpo-reward")
        # All at once: one started on demand would keep the first step waiting for its imports.
        with ThreadPoolExecutor(processes) as starters:
            self._idle.extend(starters.map(lambda _: self._start(), range(processes)))
        for worker in self._idle:
            self.refused |= worker.refused

    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> Outcome:
        return await asyncio.wrap_future(self._threads.submit(self.call, reward, arguments, timeout))

    def call(self, reward: Reward, arguments: Arguments, timeout: float) -> Outcome:
        try:
            pickled = cloudpickle.dumps(arguments)
        except Exception as error:
            return Outcome(
                failure=f"its arguments cannot be sent to a worker (set scoring.workers to 0). {brief(error)}"
            )
        with self._lock:
            worker = self._idle.pop() if self._idle else None
        try:
            worker = worker or self._start()
            if reward.name in worker.refused:
                worker.child.kill()
                raise ChildProcessError(
                    f"one more process could not load it (lower scoring.workers?). {worker.refused[reward.name]}"
                )
            outcome = worker.ask((reward.name, pickled), timeout)
        except (TimeoutError, ChildProcessError) as error:
            with self._lock:
                self._started.discard(worker)
            return _timed_out(timeout) if isinstance(error, TimeoutError) else Outcome(failure=str(error))
        with self._lock:
            self._idle.append(worker)
        return outcome

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.child.kill()

    def _start(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise ChildProcessError("the run is ending")
            self._started.add(worker := _Worker())
        worker.refused = worker.ask(self._rewards, _SECONDS_TO_START)
        return worker


class _Worker(Worker):
    def __init__(self) -> None:
        super().__init__("grpo.rewards.worker", "serve")
        self.refused: dict[str, str] = {}


def _timed_out(timeout: float) -> Outcome:
    return Outcome(failure=f"it took more than scoring.timeout = {timeout:g} s")
