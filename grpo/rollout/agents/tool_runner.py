"""Calls the policy's tools: on the thread that waits for the rollouts, in worker processes, or on an event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import cloudpickle

from grpo.rewards.text import reply_text
from grpo.rollout.agents.interface import AgentContext
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.rollout.agents.tool_process import Tool, ToolProcess, ToolResult, await_tool, call_tool
from grpo.runtime.console import warn
from grpo.runtime.errors import brief
from grpo.runtime.event_loop import on_users_loop
from grpo.runtime.user_code import reported_if_longer

DEFAULT_PROCESSES = 8

Functions = Mapping[str, Callable[..., Any]]

_TOO_LONG = ToolResult("Error: the tool took too long.", is_failure=True)


class ToolRunner:
    """Runs each tool in its place, and turns whatever goes wrong with a call into words for the policy.

    An `async` tool runs on an event loop. The others run in `context.processes`, or with 0 on the calling thread.
    With None, a tool named in a config runs in a process, and one given from Python on the calling thread, as in TRL.
    """

    def __init__(
        self, context: AgentContext, tools: Mapping[str, Tool], timeout: float, results_as_text: bool = False
    ) -> None:
        """With `results_as_text`, a result is what the policy reads of it, and not the tool's own object."""
        processes = context.processes
        if not context.has_calling_thread:  # a tool may use signals, which work only on a main thread
            processes = processes or DEFAULT_PROCESSES
        self._on_thread = context.on_thread
        self._functions = {name: tool.function for name, tool in tools.items()}
        self._results_as_text = results_as_text
        self._timeout = timeout
        self._reported: set[str] = set()
        self._in_processes: dict[str, bytes] = {}
        for name, tool in tools.items():
            wants_process = bool(tool.source) if processes is None else processes > 0
            if wants_process and not inspect.iscoroutinefunction(tool.function):
                try:
                    self._in_processes[name] = cloudpickle.dumps(tool)
                except Exception as error:
                    warn(f"The tool {name} runs in this process, where a timeout cannot stop it. {brief(error)}")
        self._processes = [ToolProcess(self._in_processes) for _ in range(processes or DEFAULT_PROCESSES)]
        self._next_process = cycle(self._processes)

    def for_episode(self, methods: Functions | None = None) -> Callable[[ToolCall], Awaitable[ToolResult]]:
        """What makes one episode's calls. They keep to one process, so that each finds what the last one left.

        `methods` are further tools, of this episode alone. They run in this process, where their object is.
        """
        return partial(self._call, next(self._next_process), {**self._functions, **(methods or {})})

    def close(self) -> None:
        for process in self._processes:
            process.close()

    async def _call(self, process: ToolProcess, functions: Functions, call: ToolCall) -> ToolResult:
        if call.name not in functions:
            return ToolResult(f"Error: there is no such tool. There are: {', '.join(functions)}.", is_failure=True)
        signature = inspect.signature(functions[call.name], follow_wrapped=False)
        try:
            signature.bind_partial(**call.arguments)  # names a misspelt argument, and not the one that it stood for
            signature.bind(**call.arguments)
        except TypeError as error:  # the policy's mistake, which must not be printed in place of the tool's own
            return ToolResult(f"Error: {brief(error)}", is_failure=True)
        try:
            if call.name in self._in_processes:
                result = await process.call(call, self._timeout)
            else:
                result = await self._call_here(functions[call.name], call)
        except TimeoutError:
            self._warn_once(
                f"The tool {call.name} took more than episodes.timeout = {self._timeout:g} s, and was stopped."
            )
            return _TOO_LONG
        if result.cause:
            self._warn_once(f"The tool {call.name} failed. The policy is told, and failures are counted.", result.cause)
        return result._replace(value=reply_text(result.value)) if self._results_as_text else result

    async def _call_here(self, function: Callable[..., Any], call: ToolCall) -> ToolResult:
        if inspect.iscoroutinefunction(function):
            result = call_tool(function, call.arguments)
        else:
            result = await self._on_thread(partial(self._call_timed, function, call))
        if inspect.isawaitable(result.value):
            return await asyncio.wait_for(on_users_loop(await_tool(result.value)), self._timeout)
        return result

    def _call_timed(self, function: Callable[..., Any], call: ToolCall) -> ToolResult:
        remedy = "set scoring.workers" if call.name in self._functions else "make it `async`"
        overrun = (
            f"The tool {call.name} has run for longer than episodes.timeout = {self._timeout:g} s. "
            f"It runs in this process, so the run waits for it. To enforce the limit, {remedy}."
        )
        with reported_if_longer(self._timeout, partial(self._warn_once, overrun)):
            return call_tool(function, call.arguments)

    def _warn_once(self, message: str, cause: str = "") -> None:
        if message not in self._reported:
            self._reported.add(message)
            warn(f"{message} The cause: {cause}" if cause else message)
