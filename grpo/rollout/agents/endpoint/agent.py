"""The agent that runs a user's own program against the endpoint."""

import asyncio
from typing import Any

import numpy as np

from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.envs.config import EpisodesConfig
from grpo.models.special_tokens import ResponseDecoder
from grpo.records import FinishReason, Task, TokenSequence, Trajectory
from grpo.rollout.agents.endpoint.arguments import Arguments
from grpo.rollout.agents.endpoint.chat import Chat
from grpo.rollout.agents.endpoint.episode import Episode
from grpo.rollout.agents.endpoint.programs import (
    Execution,
    Outcome,
    ProcessRunner,
    Program,
    ProgramRunner,
    ThreadRunner,
)
from grpo.rollout.agents.endpoint.responses import MODEL
from grpo.rollout.agents.endpoint.server import EndpointServer
from grpo.rollout.agents.interface import AgentContext, AgentResult, Attempt, Failure
from grpo.rollout.agents.multi_turn import episode_metrics
from grpo.runtime.console import warn

_MAX_WARNINGS = 20


class EndpointAgent:
    """An `Agent` whose trajectory is all the calls that a user's program makes in an episode.

    Calls go to the engine as they come, so no episode waits for another's program. An episode saves no draft: one in
    flight at a checkpoint or on a lost worker starts again.
    """

    def __init__(
        self,
        context: AgentContext,
        config: EpisodesConfig,
        program: Program,
        encoder: Encoder,
        data: DataConfig,
        max_context: int,
        needs_number: bool = False,
    ) -> None:
        """With `needs_number`, the number that the program returns is a reward, so an episode without one has none."""
        self._needs_number = needs_number
        self._config = config
        self._max_context = max_context
        self._arguments = Arguments(program.function)
        self._chat = Chat(context.tokenizer, context.stop_ids, encoder, data)
        self._decoder = ResponseDecoder(context.tokenizer)
        self._slots = asyncio.Semaphore(config.episodes_at_once)
        self._runner: ProgramRunner = ProcessRunner(program) if config.processes else ThreadRunner(program)
        self._server = EndpointServer()
        self._warnings: set[str] = set()

    async def run(self, attempt: Attempt) -> AgentResult:
        async with self._slots, self._runner.execution() as execution:
            episode = Episode(attempt, self._chat, self._config, self._max_context, self._warn_once)
            with self._server.opened(episode) as access:
                arguments = self._arguments.of(attempt.task, access._asdict() | {"model": MODEL})
                outcome = await self._play(episode, execution, arguments)
        end, failure = self._judge(episode, outcome)
        trajectory = self._trajectory(attempt.task, episode, None if failure else outcome.reward, end)
        metrics = [*episode_metrics(len(episode.history.calls), end), ("episodes/branches", len(trajectory.sequences))]
        return AgentResult(trajectory, metrics, Failure("The agent", failure) if failure else None)

    def close(self) -> None:
        self._runner.close()
        self._server.close()

    async def _play(self, episode: Episode, execution: Execution, arguments: dict[str, Any]) -> Outcome:
        """Runs the program until it ends or hangs. Raises what the engine raised."""
        patience = min(self._config.timeout, self._config.max_seconds or self._config.timeout)
        program = asyncio.create_task(execution.run(arguments))
        hang = asyncio.create_task(episode.quiet_for(patience))
        try:
            ends: list[asyncio.Future[Any]] = [program, hang, episode.broken]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if episode.broken.done():
                episode.broken.result()
            if program.done():
                return program.result()
            setting = "timeout" if patience == self._config.timeout else "max_seconds"
            cause = f"it made no call for episodes.{setting} = {patience:g} s, and did not return"
            return Outcome(failure=f"{cause}\n{await execution.position()}".rstrip())
        finally:
            program.cancel()
            hang.cancel()

    def _judge(self, episode: Episode, outcome: Outcome) -> tuple[str, str]:
        """How the episode ended, and why it cannot be scored, if it cannot.

        A program that lets a refusal at a limit through has not crashed: the policy took too long.
        """
        was_refused = outcome.was_refused and bool(episode.last_refusal)
        if not episode.history.calls:
            return "crash", outcome.failure or _why_no_call(episode)
        if outcome.failure and not was_refused:
            return "crash", outcome.failure
        end = episode.limit or ("tokens" if was_refused else "done")
        return end, _why_no_number(episode, outcome) if self._needs_number else ""

    def _trajectory(self, task: Task, episode: Episode, reward: float | None, end: str) -> Trajectory:
        history = episode.history
        sequences = history.sequences() or (_empty_sequence(task),)
        extras: dict[str, Any] = {"env_reward": reward, "end": end}
        completion_prefix = self._chat.completion_prefix(history.calls[-1].context) if history.calls else ""
        if completion_prefix:
            extras["completion_prefix"] = completion_prefix
        finish_reason: FinishReason = "abort" if end == "crash" else "length"
        if end == "done":
            finish_reason = history.calls[-1].reply.finish_reason
        return Trajectory(
            prompt=history.prompt or task.prompt,
            sequences=sequences,
            finish_reason=finish_reason,
            text="\n\n".join(self._decoder.decode(sequence.ids.tolist()) for sequence in sequences),
            messages=history.messages,
            extras=extras,
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            warn(message)


def _why_no_number(episode: Episode, outcome: Outcome) -> str:
    """Empty if the program returned one."""
    if outcome.reward is not None:
        return ""
    if outcome.was_refused:
        return (
            f"it raised at a limit, and returned no number. {episode.last_refusal} "
            "To give such an episode a reward, catch openai.BadRequestError and return one."
        )
    return f"it returned a {outcome.returned}, and the reward episode_return needs a number."


def _why_no_call(episode: Episode) -> str:
    if episode.last_refusal:
        return f"none of its calls was answered. {episode.last_refusal}"
    return "it made no call. Its client must be made in each episode, from that episode's base_url and api_key."


def _empty_sequence(task: Task) -> TokenSequence:
    return TokenSequence(
        prompt_ids=task.prompt_ids,
        ids=np.empty(0, np.int32),
        logprobs=np.empty(0, np.float32),
        versions=np.empty(0, np.int32),
        loss_mask=np.empty(0, np.bool_),
        images=task.images,
    )
