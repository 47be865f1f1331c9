"""Runs a user's agent function, in this process or in one of its own, and says what came of it."""

import asyncio
import inspect
import math
import pickle
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import cloudpickle

from grpo.rewards.importing import UserFunction
from grpo.rollout.agents.endpoint.responses import AT_LIMIT, TOO_LONG
from grpo.runtime.errors import RunError, brief
from grpo.runtime.event_loop import blocker_of_users_loop, in_daemon_thread, on_users_loop
from grpo.runtime.workers import Worker

_SECONDS_TO_START = 600
_FRAMES_SHOWN = 12  # of an agent that hangs


class Program(UserFunction):
    """A user's agent function."""

    setting = "episodes.agent"


class Outcome(NamedTuple):
    """How a program ended."""

    reward: float | None = None  # the number that it returned
    failure: str = ""
    was_refused: bool = False  # whether the failure is the error of a call that met a limit
    returned: str = ""  # the type of what it returned


class Execution(Protocol):
    """The place of one episode's program."""

    async def run(self, arguments: Mapping[str, Any]) -> Outcome:
        """If it is cancelled, the program is stopped as far as that can be done."""

    async def position(self) -> str:
        """The lines that the program is at, if those are known."""


class ProgramRunner(Protocol):
    """Where programs run."""

    def execution(self) -> AbstractAsyncContextManager[Execution]: ...

    def close(self) -> None: ...


class ThreadRunner:
    """Calls the function on a thread of its own, and awaits a coroutine that it gives on the loop for users' code."""

    def __init__(self, program: Program) -> None:
        self._function = program.function

    @asynccontextmanager
    async def execution(self) -> AsyncIterator[Execution]:
        yield _InThread(self._function)

    def close(self) -> None:
        pass


class _InThread:
    """A coroutine can be cancelled, but a thread cannot: it goes on, with a key that no longer works."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._thread = 0
        self._coroutine: Any = None

    async def run(self, arguments: Mapping[str, Any]) -> Outcome:
        result = await asyncio.wrap_future(in_daemon_thread(partial(self._call, arguments)))
        if isinstance(result, Outcome):
            return result
        self._coroutine = result
        return await on_users_loop(_await(result))

    async def position(self) -> str:
        if self._coroutine is None:
            frame = sys._current_frames().get(self._thread)
            return "".join(traceback.format_stack(frame, _FRAMES_SHOWN)) if frame else ""
        blocker = await blocker_of_users_loop()
        if blocker:
            stack = "".join(traceback.format_stack(blocker, _FRAMES_SHOWN))
            return f"This blocks every `async` agent. Make it a plain function, or set episodes.processes.\n{stack}"
        frames = []
        awaited = self._coroutine
        while getattr(awaited, "cr_frame", None):
            frames.append((awaited.cr_frame, awaited.cr_frame.f_lineno))
            awaited = awaited.cr_await
        return "".join(traceback.StackSummary.extract(iter(frames), limit=_FRAMES_SHOWN).format())

    def _call(self, arguments: Mapping[str, Any]) -> Outcome | Awaitable[Any]:
        self._thread = threading.get_ident()
        return _call(self._function, arguments)


class ProcessRunner:
    """Runs the function on the main thread of a process, which takes one episode after another until it is killed."""

    def __init__(self, program: Program) -> None:
        self._pickled = cloudpickle.dumps(program)
        self._idle: list[Worker] = []
        self._all: set[Worker] = set()

    @asynccontextmanager
    async def execution(self) -> AsyncIterator[Execution]:
        execution = _InProcess(self._idle.pop() if self._idle else await self._start())
        try:
            yield execution
        finally:
            if execution.is_idle:
                self._idle.append(execution.worker)
            else:
                self._all.discard(execution.worker)
                execution.worker.child.kill()

    def close(self) -> None:
        while self._all:
            self._all.pop().child.kill()

    async def _start(self) -> Worker:
        worker = Worker(__name__, "serve")
        self._all.add(worker)
        try:
            failure = await asyncio.wrap_future(in_daemon_thread(partial(worker.ask, self._pickled, _SECONDS_TO_START)))
        except (TimeoutError, ChildProcessError) as error:
            failure = str(error)
        if failure:
            raise RunError(f"A process could not load the agent. {failure}")
        return worker


class _InProcess:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.is_idle = False

    async def run(self, arguments: Mapping[str, Any]) -> Outcome:
        try:
            outcome = await asyncio.wrap_future(in_daemon_thread(partial(self.worker.ask, arguments, None)))
        except ChildProcessError as error:
            return Outcome(failure=str(error))
        self.is_idle = True
        return outcome

    async def position(self) -> str:
        return ""


def serve(connection: Connection) -> None:
    """The program of a `ProcessRunner`'s process. It first answers with why the function does not load, or None."""
    pickled = connection.recv()
    try:
        function = pickle.loads(pickled).function
    except Exception as error:
        connection.send(brief(error))
        return
    connection.send(None)
    loop = asyncio.new_event_loop()
    while True:
        result = _call(function, connection.recv())
        outcome = result if isinstance(result, Outcome) else loop.run_until_complete(_await(result))
        sys.stdout.flush()
        connection.send(outcome)


def _call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Outcome | Awaitable[Any]:
    try:
        returned = function(**arguments)
        return returned if inspect.isawaitable(returned) else _returned(returned)
    except BaseException as error:  # it may call `exit`
        return _raised(error)


async def _await(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return _returned(await awaitable)
    except BaseException as error:  # a `SystemExit` would end the loop, and a cancellation pass for ours
        return _raised(error)


def _returned(value: Any) -> Outcome:
    """An agent may return anything, such as its answer. Only a number is a reward, and "42" is not one."""
    reward = None
    if hasattr(value, "__float__") and not isinstance(value, str):
        with suppress(TypeError, ValueError, RuntimeError):  # an array of several numbers
            reward = float(value)
    if reward is not None and not math.isfinite(reward):
        return Outcome(failure=f"it returned {reward}")
    return Outcome(reward, returned=type(value).__name__)


def _raised(error: BaseException) -> Outcome:
    return Outcome(failure=f"it raised:\n{traceback.format_exc().rstrip()}", was_refused=_is_refusal(error))


def _is_refusal(error: BaseException) -> bool:
    """Whether it is a refusal at a limit, or was raised from one. A fault in the code that handles one is neither."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_refusal, error.exceptions))
    if AT_LIMIT in str(error) or TOO_LONG in str(error):
        return True
    return error.__cause__ is not None and _is_refusal(error.__cause__)
