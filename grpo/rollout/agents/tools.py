"""The agent whose policy may call tools."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from grpo.envs.config import EpisodesConfig
from grpo.records import Trajectory
from grpo.rewards.text import reply_text
from grpo.rollout.agents.interface import AgentContext, AgentResult, Attempt
from grpo.rollout.agents.multi_turn import Episode, MultiTurnAgent, Session, Step
from grpo.rollout.agents.template import Template, assistant_message, tool_message
from grpo.rollout.agents.tool_calls import Schemas, ToolCall
from grpo.rollout.agents.tool_process import Tool, ToolResult
from grpo.rollout.agents.tool_runner import DEFAULT_PROCESSES, ToolRunner
from grpo.rollout.agents.transcript import Transcript

MAX_CALLS_IN_A_TURN = 32


class ToolAgent(MultiTurnAgent):
    """Replies to each turn with the results of its tool calls. A turn with no call is the last.

    Whatever goes wrong with a call is told to the policy, so an episode never fails.
    """

    def __init__(
        self,
        context: AgentContext,
        config: EpisodesConfig,
        tools: Mapping[str, Tool],
        schemas: Schemas,
        template_variables: Mapping[str, Any],
        results_as_text: bool = False,
    ) -> None:
        """With `results_as_text`, rewards get what the policy read of a result, and not the tool's own object."""
        super().__init__(context, config, Template(context.tokenizer, context.stop_ids, schemas, template_variables))
        self._tools = tools
        self._results_as_text = results_as_text
        processes = context.processes
        if not context.has_calling_thread:  # a tool may use signals, which work only on a main thread
            processes = processes or DEFAULT_PROCESSES
        self._runner = ToolRunner(tools, processes, config.timeout)

    async def run(self, attempt: Attempt) -> AgentResult:
        """Also stops a turn at the end of its calls, or the policy would go on to write their results."""
        stop_ids = attempt.sampling.stop_token_ids | self._template.stop_ids
        return await super().run(replace(attempt, sampling=replace(attempt.sampling, stop_token_ids=stop_ids)))

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        call_tool = self._runner.for_episode()
        turns = count()

        async def step(ids: Sequence[int]) -> Step:
            return await self._step(call_tool, ids, follows_result=next(turns) > 0)

        yield Session(first_observation="", step=step)

    def close(self) -> None:
        self._runner.close()

    async def _step(
        self, call_tool: Callable[[ToolCall], Awaitable[ToolResult]], ids: Sequence[int], follows_result: bool
    ) -> Step:
        try:
            words, calls = self._template.read_calls(ids, follows_result=follows_result)
            self._check_count(calls)
        except ValueError as error:
            turn = assistant_message(self._template.words(ids), calls=[])
            reply = tool_message(ToolCall("unknown", {}), number=0, content=f"Error: {error}.")
            return Step(turn, [reply], call_failures=[True])
        replies = []
        failures = []
        for number, call in enumerate(calls):
            result = await call_tool(call)
            content = reply_text(result.value) if self._results_as_text else result.value
            replies.append(tool_message(call, number, content))
            failures.append(result.is_failure)
        return Step(assistant_message(words, calls), replies, call_failures=failures)

    def _check_count(self, calls: Sequence[ToolCall]) -> None:
        if len(calls) > 1 and not self._template.takes_several_calls:
            raise ValueError("a turn may make 1 call")
        if len(calls) > MAX_CALLS_IN_A_TURN:
            raise ValueError(f"a turn may make {MAX_CALLS_IN_A_TURN} calls")

    def _trajectory(self, episode: Episode) -> Trajectory:
        return replace(super()._trajectory(episode), messages=Transcript(episode.messages, self._tools.values()))

    def _metrics(self, episode: Episode) -> list[tuple[str, float]]:
        """Adds two whose means are TRL's: calls for each episode, and the share of calls that failed."""
        failures = [("tools/failure_frequency", float(failed)) for failed in episode.call_failures]
        return [*super()._metrics(episode), ("tools/call_frequency", len(failures)), *failures]
