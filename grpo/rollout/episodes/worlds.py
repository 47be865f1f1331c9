"""The two things that can answer a policy's turn: a text environment, or tools."""

import asyncio
import inspect
import json
import math
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from grpo.envs.config import EpisodesConfig
from grpo.envs.pool import EnvPool, Factory, Lease
from grpo.rollout.episodes.calls import ToolCall
from grpo.rollout.episodes.template import Message, Template, calling
from grpo.runtime.errors import UserError, brief
from grpo.runtime.event_loop import in_daemon_thread

MAX_CALLS_IN_A_TURN = 32


class Answer(NamedTuple):
    turn: Message  # the policy's
    replies: list[Message]  # none if the episode is over
    reward: float = 0.0


class Scene(NamedTuple):
    opening: str
    answer: Callable[[Sequence[int]], Awaitable[Answer]]  # given the ids of the policy's turn


class Crashed(Exception):
    """The environment failed, which is no fault of the policy's."""


class World(Protocol):
    def scene(self, seed: int, columns: Mapping[str, Any]) -> AbstractAsyncContextManager[Scene]:
        """One episode."""

    def close(self) -> None: ...


class TextWorld:
    def __init__(self, factory: Factory, config: EpisodesConfig, size: int, template: Template) -> None:
        self._config, self._template = config, template
        isolation: dict[str, Any] = {"processes": True, "call_timeout": config.timeout} if config.processes else {}
        try:
            self._pool = EnvPool(size, config.scenario, env_factory=factory, **isolation)
        except Exception as error:
            raise UserError(f"The environment cannot be made from a scenario and a seed. {brief(error)}") from None

    @asynccontextmanager
    async def scene(self, seed: int, columns: Mapping[str, Any]) -> AsyncIterator[Scene]:
        options = {name: columns[name] for name in self._config.columns if name != "seed"}
        seed = seed if columns.get("seed") in (None, "") else int(columns["seed"])
        lease = self._pool.lease(seed, self._config.timeout, **options)
        await self._guarded(lease, lease.__aenter__())
        failure = None
        try:
            opening = lease.observation[0] if isinstance(lease.observation, tuple) else lease.observation
            yield Scene(_text(opening or ""), partial(self._answer, lease))
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            with suppress(Crashed):  # a broken one may hang as it is closed
                await self._guarded(lease, lease.__aexit__(failure))

    def close(self) -> None:
        self._pool.shutdown()

    async def _answer(self, lease: Lease, ids: Sequence[int]) -> Answer:
        words = self._template.words(ids)
        result = await self._guarded(lease, lease.step(words))
        try:
            observation, reward, *ends, _ = result  # Gymnasium's has two ends
            if not ends or not math.isfinite(reward := float(reward)):
                raise ValueError
        except (TypeError, ValueError):
            raise Crashed(f"step must give (text, a finite reward, done, info), and gave {result!r:.200}") from None
        replies = [] if any(ends) else [{"role": "user", "content": _text(observation)}]
        return Answer({"role": "assistant", "content": words}, replies, reward)

    async def _guarded(self, lease: Lease, call: Awaitable[Any]) -> Any:
        """A process keeps its own time, and may take longer than a call to start."""
        try:
            async with asyncio.timeout(None if self._config.processes else self._config.timeout) as clock:
                return await call
        except Exception:
            if clock.expired():
                lease._write_off()
                raise Crashed(f"it took more than episodes.timeout = {self._config.timeout:g} s") from None
            raise Crashed(f"it raised:\n{traceback.format_exc().rstrip()}") from None


class ToolWorld:
    """A turn with no call is the last. Whatever goes wrong with a call is told to the policy."""

    def __init__(self, tools: Mapping[str, Callable[..., Any]], template: Template, timeout: float) -> None:
        self._tools, self._template, self._timeout = tools, template, timeout

    @asynccontextmanager
    async def scene(self, seed: int, columns: Mapping[str, Any]) -> AsyncIterator[Scene]:
        yield Scene("", self._answer)

    def close(self) -> None:
        """It holds nothing."""

    async def _answer(self, ids: Sequence[int]) -> Answer:
        try:
            words, calls = self._template.read_calls(ids)
            if len(calls) > (most := MAX_CALLS_IN_A_TURN if self._template.takes_several_calls else 1):
                raise ValueError(f"a turn may make {most} call{'s' * (most > 1)}")
        except ValueError as error:
            return Answer(calling(self._template.words(ids), []), [_reply(0, "unknown", f"Error: {error}.")])
        replies = [_reply(number, call.name, await self._call(call)) for number, call in enumerate(calls)]
        return Answer(calling(words, calls), replies)

    async def _call(self, call: ToolCall) -> str:
        if call.name not in self._tools:
            return f"Error: there is no such tool. There are: {', '.join(self._tools)}."
        try:
            async with asyncio.timeout(self._timeout) as clock:
                result = await asyncio.wrap_future(in_daemon_thread(partial(self._tools[call.name], **call.arguments)))
                return _text(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return "Error: the tool took too long." if clock.expired() else f"Error: {brief(error)}"


def _reply(number: int, name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05d}", "content": content}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
