"""Tools as the other side of an episode, alone or in front of an environment."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from grpo.envs.config import EpisodesConfig
from grpo.records import Trajectory
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.agents.multi_turn import Episode, MultiTurnAgent
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.sessions import Opening, Responder, Session, Step
from grpo.rollout.agents.template import Template, assistant_message, tool_message
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.rollout.agents.tool_process import Tool, ToolResult
from grpo.rollout.agents.tool_runner import ToolRunner
from grpo.rollout.agents.transcript import Transcript

MAX_CALLS_IN_A_TURN = 32


class ToolAgent(MultiTurnAgent):
    """The agent of episodes with tool calls. It counts them, and its messages can carry the results of `tools`."""

    def __init__(
        self,
        context: AgentContext,
        config: EpisodesConfig,
        responder: Responder,
        observations: ObservationEncoder,
        tools: Collection[Tool],
    ) -> None:
        super().__init__(context, config, responder, observations)
        self._tools = tools

    def _trajectory(self, episode: Episode) -> Trajectory:
        return replace(super()._trajectory(episode), messages=Transcript(episode.messages, self._tools))

    def _metrics(self, episode: Episode) -> list[tuple[str, float]]:
        """Adds two whose means are TRL's: calls for each episode, and the share of calls that failed."""
        failures = [("tools/failure_frequency", float(failed)) for failed in episode.call_failures]
        return [*super()._metrics(episode), ("tools/call_frequency", len(failures)), *failures]


class Tools:
    """A `Responder` that replies to each turn with the results of its calls. A turn with no call is the last."""

    def __init__(self, template: Template, runner: ToolRunner) -> None:
        self._template = template
        self._runner = runner

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        calls = ToolTurns(self._template, self._runner.for_episode())
        opening = Opening(attempt.task.prompt, attempt.task.prompt_ids, attempt.task.images)
        yield Session(self._template, opening, calls.step, stop_ids=self._template.stop_ids)

    def close(self) -> None:
        self._runner.close()


class Chain:
    """A `Responder` that offers each turn to `first`, and gives `second` those that it has no reply to.

    `second` begins and ends the episode.
    """

    def __init__(self, first: Responder, second: Responder) -> None:
        self._first = first
        self._second = second

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        async with self._first.session(attempt) as first, self._second.session(attempt) as second:

            async def step(ids: Sequence[int]) -> Step:
                answered = await first.step(ids)
                return answered if answered.replies else await second.step(ids)

            yield second._replace(step=step, stop_ids=first.stop_ids | second.stop_ids)

    def close(self) -> None:
        self._first.close()
        self._second.close()


class ToolTurns:
    """Reads the calls in each turn of one episode, and makes them. Whatever goes wrong is told to the policy."""

    def __init__(self, template: Template, call_tool: Callable[[ToolCall], Awaitable[ToolResult]]) -> None:
        self._template = template
        self._call_tool = call_tool
        self._follows_result = False

    async def step(self, ids: Sequence[int]) -> Step:
        return await self._step(ids, self._call_tool)

    async def step_without_calling(self, ids: Sequence[int]) -> Step:
        """For a turn whose replies the policy will never read."""

        async def skip(call: ToolCall) -> ToolResult:
            return ToolResult("")

        return (await self._step(ids, skip))._replace(call_failures=())

    async def _step(self, ids: Sequence[int], call_tool: Callable[[ToolCall], Awaitable[ToolResult]]) -> Step:
        try:
            words, calls = self._template.read_calls(ids, follows_result=self._follows_result)
            self._check_count(calls)
        except ValueError as error:
            self._follows_result = True
            turn = assistant_message(self._template.words(ids), calls=[])
            reply = tool_message(ToolCall("unknown", {}), number=0, content=f"Error: {error}.")
            return Step(turn, [reply], call_failures=[True])
        self._follows_result = bool(calls)
        replies = []
        failures = []
        for number, call in enumerate(calls):
            result = await call_tool(call)
            replies.append(tool_message(call, number, result.value))
            failures.append(result.is_failure)
        return Step(assistant_message(words, calls), replies, call_failures=failures)

    def _check_count(self, calls: Sequence[ToolCall]) -> None:
        if len(calls) > 1 and not self._template.takes_several_calls:
            raise ValueError("a turn may make 1 call")
        if len(calls) > MAX_CALLS_IN_A_TURN:
            raise ValueError(f"a turn may make {MAX_CALLS_IN_A_TURN} calls")
