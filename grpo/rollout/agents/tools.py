"""The agent whose policy may call tools."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from grpo.envs.config import EpisodesConfig
from grpo.records import Message, Trajectory
from grpo.rewards.text import reply_text
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.agents.multi_turn import Episode, MultiTurnAgent, Session, Step
from grpo.rollout.agents.template import Template, assistant_message, call_id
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

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        yield Session(first_observation="", step=partial(self._step, self._runner.for_episode()))

    def close(self) -> None:
        self._runner.close()

    async def _step(self, call_tool: Callable[[ToolCall], Awaitable[ToolResult]], ids: Sequence[int]) -> Step:
        try:
            words, calls = self._template.read_calls(ids)
            self._check_count(calls)
        except ValueError as error:
            turn = assistant_message(self._template.words(ids), calls=[])
            return Step(turn, [_tool_message(0, "unknown", f"Error: {error}.")], call_failures=[True])
        replies = []
        failures = []
        for number, call in enumerate(calls):
            result = await call_tool(call)
            content = reply_text(result.value) if self._results_as_text else result.value
            replies.append(_tool_message(number, call.name, content))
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


def _tool_message(number: int, name: str, content: Any) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": call_id(number), "content": content}
