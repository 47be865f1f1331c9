"""A tool, what a call of it gives, and a process that runs tools on its main thread, where signals work."""

import asyncio
import copy
import inspect
import pickle
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from grpo.rewards.importing import UserFunction
from grpo.rewards.text import as_json
from grpo.rollout.agents.images import copied_around_images, with_images_copied
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.runtime.errors import RunError, brief
from grpo.runtime.user_code import call_guarded
from grpo.runtime.workers import Worker

_SECONDS_TO_START = 600


class Tool(UserFunction):
    """A function that the policy may call."""

    setting = "episodes.tools"


class ToolResult(NamedTuple):
    """What came of a call."""

    value: Any  # what the tool returned, or the words in which the policy is told of a failure
    is_failure: bool = False
    cause: str = ""  # for the user, if the tool itself failed


def call_tool(function: Callable[..., Any], arguments: Mapping[str, Any]) -> ToolResult:
    """Calls a tool, and makes a result of what it raises. An `async` tool's value has yet to go to `await_tool`."""
    try:
        value = function(**copy.deepcopy(arguments))  # the episode's messages hold them too
        return ToolResult(value if inspect.isawaitable(value) else _snapshot(value))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # libraries raise their own kinds from an alarm's handler
        return _failed(error)


async def await_tool(value: Awaitable[Any]) -> ToolResult:
    try:
        return ToolResult(_snapshot(await value))
    except (Exception, SystemExit) as error:
        return _failed(error)


def _failed(error: BaseException) -> ToolResult:
    return ToolResult(f"Error: {brief(error)}", is_failure=True, cause=f"it raised:\n{traceback.format_exc().rstrip()}")


def _snapshot(value: Any) -> Any:
    """A copy, since the tool may change the object before the episode is scored."""
    value = with_images_copied(value)
    as_json(value)  # one that has no text, such as an integer of 5,000 digits, fails this call and not the run
    try:
        return copied_around_images(value)
    except Exception:  # it holds a lock or a connection
        return value


class ToolProcess:
    """A process that takes tool calls one at a time. It starts with the first, and again after a crash or a timeout."""

    def __init__(self, pickled_tools: Mapping[str, bytes]) -> None:
        self._pickled_tools = pickled_tools
        self._caller = ThreadPoolExecutor(1, "grpo-tool")
        self._lock = threading.Lock()
        self._process: Worker | None = None
        self._is_closed = False

    async def call(self, call: ToolCall, timeout: float) -> ToolResult:
        """Raises `TimeoutError`, having killed the process."""
        return await asyncio.wrap_future(self._caller.submit(self._ask, call, timeout))

    def close(self) -> None:
        self._caller.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.child.kill()

    def _ask(self, call: ToolCall, timeout: float) -> ToolResult:
        process = self._process or self._start()
        try:
            result, pickled = process.ask(call, timeout)
        except TimeoutError:
            self._process = None
            raise
        except ChildProcessError as error:
            self._process = None
            return ToolResult("Error: the tool crashed.", is_failure=True, cause=str(error))
        with suppress(Exception):  # an object that cannot travel stays in JSON's types
            result = result._replace(value=pickle.loads(pickled))
        return result

    def _start(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise RunError("The run is ending.")
            process = Worker(__name__, "serve")
            self._process = process
        try:
            failure = process.ask(self._pickled_tools, _SECONDS_TO_START)
        except (TimeoutError, ChildProcessError) as error:
            failure = str(error)
        if failure:
            self._process = None
            process.child.kill()
            raise RunError(
                f"A worker process could not load the tools. {failure}\nTo run them here, set scoring.workers to 0."
            )
        return process


def serve(connection: Connection) -> None:
    """The program of a `ToolProcess`.

    It gets the tools, and answers with why they do not load, or None. It then answers each call with the result in
    JSON's types, and beside it the value pickled, where that can be done.
    """
    pickled_tools = connection.recv()
    try:
        functions = {name: pickle.loads(pickled).function for name, pickled in pickled_tools.items()}
    except Exception as error:
        connection.send(brief(error))
        return
    connection.send(None)
    loop = asyncio.new_event_loop()
    while True:
        call = connection.recv()
        result = call_guarded(partial(call_tool, functions[call.name], call.arguments))
        if inspect.isawaitable(result.value):
            result = loop.run_until_complete(await_tool(result.value))
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(result.value)
        sys.stdout.flush()
        connection.send((result._replace(value=as_json(result.value)), pickled))
