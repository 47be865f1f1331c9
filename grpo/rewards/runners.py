"""Two places to call a reward under a timeout. Both block their caller, a thread of the scorer's."""

import asyncio
import copy
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import cloudpickle

from grpo.rewards.functions import Reward
from grpo.rewards.service import Outcome
from grpo.runtime.errors import brief
from grpo.runtime.event_loop import BackgroundLoop, in_daemon_thread
from grpo.runtime.workers import Worker

_SECONDS_TO_START = 600


class Runner(Protocol):
    def call(self, reward: Reward, arguments: Mapping[str, Any], timeout: float) -> Outcome: ...

    def close(self) -> None: ...


class ThreadRunner:
    """Shares the trainer's objects. A call that times out is abandoned, but goes on using the CPU."""

    def __init__(self) -> None:
        self._loop = BackgroundLoop()

    def call(self, reward: Reward, arguments: Mapping[str, Any], timeout: float) -> Outcome:
        def wait(coroutine: Any) -> Any:
            return self._loop.start(asyncio.wait_for(coroutine, timeout)).result()

        own = copy.deepcopy(arguments)  # a function may change what it is given
        try:
            return in_daemon_thread(lambda: reward.call(own, wait)).result(timeout)
        except TimeoutError:
            return _timed_out(timeout)

    def close(self) -> None:
        self._loop.shutdown(wait=False)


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
        # All at once: one started on demand would keep the first step waiting for its imports.
        with ThreadPoolExecutor(processes) as starters:
            self._idle.extend(starters.map(lambda _: self._start(), range(processes)))
        for worker in self._idle:
            self.refused |= worker.refused

    def call(self, reward: Reward, arguments: Mapping[str, Any], timeout: float) -> Outcome:
        with self._lock:
            worker = self._idle.pop() if self._idle else None
        try:
            worker = worker or self._start()
            if reward.name in worker.refused:
                worker.child.kill()
                raise ChildProcessError(
                    f"one more process could not load it (lower scoring.workers?). {worker.refused[reward.name]}"
                )
            outcome = worker.ask((reward.name, arguments), timeout)
        except (TimeoutError, ChildProcessError) as error:
            with self._lock:
                self._started.discard(worker)
            return _timed_out(timeout) if isinstance(error, TimeoutError) else Outcome(failure=str(error))
        with self._lock:
            self._idle.append(worker)
        return outcome

    def close(self) -> None:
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
