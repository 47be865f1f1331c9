"""The two things that can answer a policy's turn: a text environment, or tools."""

import asyncio
import math
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from grpo.envs.config import EpisodesConfig
from grpo.envs.pool import EnvPool, Factory, Lease
from grpo.rewards.text import reply_text
from grpo.rollout.agents.calls import ToolCall
from grpo.rollout.agents.template import Message, Template, calling
from grpo.rollout.agents.tool_worker import Result
from grpo.rollout.agents.tools import ToolRunner
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.event_loop import on_calling_thread
from grpo.runtime.user_code import reported_if_longer

MAX_CALLS_IN_A_TURN = 32


class Answer(NamedTuple):
    turn: Message  # the policy's
    replies: list[Message]  # none if the episode is over
    reward: float = 0.0
    failures: Sequence[bool] = ()  # for each tool call, whether it failed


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
    """Each environment runs in threads of its own, or with `processes` in a process."""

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
        async with self._entered(lease):
            opening = lease.observation[0] if isinstance(lease.observation, tuple) else lease.observation
            yield Scene(reply_text(opening or ""), partial(self._answer, lease))

    def close(self) -> None:
        self._pool.shutdown()

    @asynccontextmanager
    async def _entered(self, lease: Lease) -> AsyncIterator[None]:
        await self._guarded(lease, lease.__aenter__())
        failure = None
        try:
            yield
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            with suppress(Crashed):  # a broken one may hang as it is closed
                await self._guarded(lease, lease.__aexit__(failure))

    async def _step(self, lease: Lease, words: str) -> Any:
        return await self._guarded(lease, lease.step(words))

    async def _answer(self, lease: Lease, ids: Sequence[int]) -> Answer:
        words = self._template.words(ids)
        result = await self._step(lease, words)
        try:
            observation, reward, *ends, _ = result  # Gymnasium's has two ends
            if not ends or not math.isfinite(reward := float(reward)):
                raise ValueError
        except (TypeError, ValueError):
            raise Crashed(f"step must give (text, a finite reward, done, info), and gave {result!r:.200}") from None
        replies = [] if any(ends) else [{"role": "user", "content": reply_text(observation)}]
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


class InThreadTextWorld(TextWorld):
    """Environments are made, called and closed on the thread that called `train()`, as TRL does it.

    An episode does not wait for that thread to release its environment, since a run that is ending serves no calls.
    The next episode releases it, or `close` does.
    """

    def __init__(self, factory: Factory, config: EpisodesConfig, size: int, template: Template) -> None:
        super().__init__(factory, config, size, template)
        self._releases: deque[Callable[[], None]] = deque()
        self._has_overrun = False

    def close(self) -> None:
        self._release_ended()
        super().close()

    @asynccontextmanager
    async def _entered(self, lease: Lease) -> AsyncIterator[None]:
        def enter() -> None:
            self._release_ended()
            lease.__enter__()

        failure = None
        try:
            await self._call(enter)
            yield
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            self._releases.append(partial(lease.__exit__, failure))

    def _release_ended(self) -> None:
        while self._releases:
            self._releases.popleft()()

    async def _step(self, lease: Lease, words: str) -> Any:
        return await self._call(lambda: lease.env.step(words))

    async def _call(self, work: Callable[[], Any]) -> Any:
        def timed() -> Any:
            with reported_if_longer(self._config.timeout, self._report_overrun):
                return work()

        try:
            return await on_calling_thread(timed)
        except Exception:
            raise Crashed(f"it raised:\n{traceback.format_exc().rstrip()}") from None

    def _report_overrun(self) -> None:
        if not self._has_overrun:
            self._has_overrun = True
            warn(
                f"The environment has taken more than episodes.timeout = {self._config.timeout:g} s. "
                "It runs in this process, and cannot be stopped: for that, set episodes.processes."
            )


class ToolWorld:
    """A turn with no call is the last. Whatever goes wrong with a call is told to the policy."""

    def __init__(self, runner: ToolRunner, template: Template, results_as_text: bool = False) -> None:
        self._results_as_text = results_as_text
        self._runner = runner
        self._template = template

    @asynccontextmanager
    async def scene(self, seed: int, columns: Mapping[str, Any]) -> AsyncIterator[Scene]:
        yield Scene("", partial(self._answer, self._runner.for_episode()))

    def close(self) -> None:
        self._runner.close()

    async def _answer(self, run: Callable[[ToolCall], Awaitable[Result]], ids: Sequence[int]) -> Answer:
        try:
            words, calls = self._template.read_calls(ids)
            if len(calls) > (most := MAX_CALLS_IN_A_TURN if self._template.takes_several_calls else 1):
                raise ValueError(f"a turn may make {most} call{'s' * (most > 1)}")
        except ValueError as error:
            reply = _reply(0, "unknown", f"Error: {error}.")
            return Answer(calling(self._template.words(ids), []), [reply], failures=[True])
        results = [await run(call) for call in calls]
        contents = [reply_text(result.value) if self._results_as_text else result.value for result in results]
        replies = [_reply(number, call.name, contents[number]) for number, call in enumerate(calls)]
        return Answer(calling(words, calls), replies, failures=[result.is_failure for result in results])


def _reply(number: int, name: str, content: Any) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05d}", "content": content}
