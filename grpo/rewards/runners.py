"""The two places where a reward function runs: the caller's own process, and worker processes."""

import asyncio
import inspect
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Protocol

import cloudpickle

from grpo.rewards.calls import Called, Caller
from grpo.rewards.functions import Reward
from grpo.rewards.service import Arguments, CallOutcome
from grpo.runtime.console import warn
from grpo.runtime.errors import brief
from grpo.runtime.event_loop import OnThread, on_users_loop
from grpo.runtime.user_code import reported_if_longer
from grpo.runtime.workers import Worker

_SECONDS_TO_START = 600
_ASYNC_CALLS_AT_ONCE = 32


class Runner(Protocol):
    """A place where reward functions run."""

    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> CallOutcome: ...


class LocalRunner:
    """Runs functions in this process: plain ones in turn on one thread, and `async` ones side by side.

    A coroutine is cancelled at its timeout. Nothing can stop a plain function, so its overrun is only reported.
    """

    def __init__(self, rewards: Sequence[Reward], on_thread: OnThread) -> None:
        self._callers = {reward.name: Caller(reward) for reward in rewards}
        self._on_thread = on_thread
        # Without a bound, calls would spend their time in the queue of the user's own client.
        self._async_slots = asyncio.Semaphore(_ASYNC_CALLS_AT_ONCE)
        self._overran: set[str] = set()

    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> CallOutcome:
        if inspect.iscoroutinefunction(reward.function):
            async with self._async_slots:
                return await _finished(self._callers[reward.name](_own_copy(arguments)), timeout)
        called = await self._on_thread(partial(self._call, reward, arguments, timeout))
        if isinstance(called, CallOutcome):
            return called
        async with self._async_slots:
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


async def _finished(called: Called, timeout: float) -> CallOutcome:
    """The outcome of a call, awaited for up to `timeout` seconds if the function is asynchronous."""
    if isinstance(called, CallOutcome):
        return called
    try:
        return await asyncio.wait_for(on_users_loop(called), timeout)
    except TimeoutError:
        return _timed_out(timeout)


def _own_copy(arguments: Arguments) -> Arguments:
    """A copy that a function is free to change. A tool's result, an environment and what has no copy are shared."""
    episodes = (one for one in arguments["completions"] if isinstance(one, list))
    results = [turn.get("content") for episode in episodes for turn in episode if turn.get("role") == "tool"]
    shared = [*results, *arguments.get("environments", ())]
    own = dict(arguments)
    for name, value in arguments.items():
        with suppress(Exception):
            own[name] = deepcopy(value, memo={id(one): one for one in shared})
    return own


class ProcessRunner:
    """Runs functions in other processes: one for each concurrent call, kept for the next.

    A process that times out is killed, which frees its CPU. `refused` names the rewards that cannot be sent to another
    process, each with the reason.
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
        self._idle: list[_RewardProcess] = []
        self._started: set[_RewardProcess] = set()
        self._closed = False
        self._threads = ThreadPoolExecutor(processes, "grpo-reward")
        # All at once: one started on demand would keep the first step waiting for its imports.
        with ThreadPoolExecutor(processes) as starters:
            self._idle.extend(starters.map(lambda _: self._start(), range(processes)))
        for process in self._idle:
            self.refused |= process.refused

    async def score(self, reward: Reward, arguments: Arguments, timeout: float) -> CallOutcome:
        return await asyncio.wrap_future(self._threads.submit(self.call, reward, arguments, timeout))

    def call(self, reward: Reward, arguments: Arguments, timeout: float) -> CallOutcome:
        try:
            pickled = cloudpickle.dumps(arguments)
        except Exception as error:
            return CallOutcome(
                failure=f"its arguments cannot be sent to a worker (set scoring.workers to 0). {brief(error)}"
            )
        with self._lock:
            process = self._idle.pop() if self._idle else None
        try:
            process = process or self._start()
            if reward.name in process.refused:
                process.child.kill()
                raise ChildProcessError(
                    f"one more process could not load it (lower scoring.workers?). {process.refused[reward.name]}"
                )
            outcome = process.ask((reward.name, pickled), timeout)
        except (TimeoutError, ChildProcessError) as error:
            with self._lock:
                self._started.discard(process)
            return _timed_out(timeout) if isinstance(error, TimeoutError) else CallOutcome(failure=str(error))
        with self._lock:
            self._idle.append(process)
        return outcome

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for process in self._started:
                process.child.kill()

    def _start(self) -> "_RewardProcess":
        with self._lock:
            if self._closed:
                raise ChildProcessError("the run is ending")
            process = _RewardProcess()
            self._started.add(process)
        process.refused = process.ask(self._rewards, _SECONDS_TO_START)
        return process


class _RewardProcess(Worker):
    """A process that runs `grpo.rewards.process`. `refused` names the rewards that it could not load, and why."""

    def __init__(self) -> None:
        super().__init__("grpo.rewards.process", "serve")
        self.refused: dict[str, str] = {}


def _timed_out(timeout: float) -> CallOutcome:
    return CallOutcome(failure=f"it took more than scoring.timeout = {timeout:g} s")
