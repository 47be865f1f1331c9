"""Calls the policy's tools: on the thread that waits for the rollouts, in worker processes, or on an event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import cycle

import cloudpickle

from grpo.rollout.agents.calls import ToolCall
from grpo.rollout.agents.tool_worker import Result, Tool, ToolWorker, awaited, called
from grpo.runtime.console import warn
from grpo.runtime.errors import brief
from grpo.runtime.event_loop import on_calling_thread, on_users_loop
from grpo.runtime.user_code import reported_if_longer

_WORKERS = 8
_TOO_LONG = Result("Error: the tool took too long.", is_failure=True)


class ToolRunner:
    """An `async` tool runs on an event loop. For the others, `workers` is as `scoring.workers` is for rewards.

    None: a tool named in a config runs in a worker, and one given from Python on the calling thread, as in TRL.
    """

    def __init__(self, tools: Mapping[str, Tool], workers: int | None, timeout: float) -> None:
        self._tools = tools
        self._timeout = timeout
        self._reported: set[str] = set()
        self._in_workers: dict[str, bytes] = {}
        for name, tool in tools.items():
            wants_worker = bool(tool.source if workers is None else workers)
            if wants_worker and not inspect.iscoroutinefunction(tool.function):
                try:
                    self._in_workers[name] = cloudpickle.dumps(tool.portable())
                except Exception as error:
                    warn(f"The tool {name} runs in this process, where a timeout cannot stop it. {brief(error)}")
        self._workers = [ToolWorker(self._in_workers) for _ in range(workers or _WORKERS)]
        self._next_worker = cycle(self._workers)

    def for_episode(self) -> Callable[[ToolCall], Awaitable[Result]]:
        """An episode keeps to one worker, so that a call finds what the one before it left."""
        return partial(self._call, next(self._next_worker))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    async def _call(self, worker: ToolWorker, call: ToolCall) -> Result:
        if call.name not in self._tools:
            return Result(f"Error: there is no such tool. There are: {', '.join(self._tools)}.", is_failure=True)
        signature = inspect.signature(self._tools[call.name].function, follow_wrapped=False)
        try:
            signature.bind_partial(**call.arguments)  # names a misspelt argument, and not the one that it stood for
            signature.bind(**call.arguments)
        except TypeError as error:  # the policy's mistake, which must not be printed in place of the tool's own
            return Result(f"Error: {brief(error)}", is_failure=True)
        try:
            if call.name in self._in_workers:
                result = await worker.call(call, self._timeout)
            else:
                result = await self._call_here(call)
        except TimeoutError:
            self._warn_once(
                f"The tool {call.name} took more than episodes.timeout = {self._timeout:g} s, and was stopped."
            )
            return _TOO_LONG
        if result.cause:
            self._warn_once(f"The tool {call.name} failed. The policy is told, and failures are counted.", result.cause)
        return result

    async def _call_here(self, call: ToolCall) -> Result:
        function = self._tools[call.name].function
        if inspect.iscoroutinefunction(function):
            result = called(function, call.arguments)
        else:
            result = await on_calling_thread(partial(self._call_timed, call))
        if inspect.isawaitable(result.value):
            return await asyncio.wait_for(on_users_loop(awaited(result.value)), self._timeout)
        return result

    def _call_timed(self, call: ToolCall) -> Result:
        overrun = (
            f"The tool {call.name} has run for longer than episodes.timeout = {self._timeout:g} s. "
            "It runs in this process, so the run waits for it. To enforce the limit, set scoring.workers."
        )
        with reported_if_longer(self._timeout, partial(self._warn_once, overrun)):
            return called(self._tools[call.name].function, call.arguments)

    def _warn_once(self, message: str, cause: str = "") -> None:
        if message not in self._reported:
            self._reported.add(message)
            warn(f"{message} The cause: {cause}" if cause else message)
