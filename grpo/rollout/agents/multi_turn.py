"""The loop of an episode: the policy takes a turn, something replies, and so on until either or a limit ends it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.envs.config import EpisodesConfig
from grpo.models.special_tokens import ResponseDecoder
from grpo.records import FinishReason, Ids, Image, Message, Prompt, Routing, TokenSequence, Trajectory
from grpo.rollout.agents.images import check_no_image, opening_with_images
from grpo.rollout.agents.interface import AgentContext, AgentResult, Attempt, Failure, generate_to_end
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.turn_batcher import TurnBatcher
from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.runtime.seeds import derive_seed


class Step(NamedTuple):
    """What came of one turn of the policy's."""

    turn: Message  # that turn, as a message
    replies: list[Message]  # none if the episode is over
    reward: float = 0.0
    call_failures: Sequence[bool] = ()  # for each tool call, whether it failed


class Session(NamedTuple):
    """The other side of one episode."""

    first_observation: str  # added to the prompt, unless it is empty
    step: Callable[[Sequence[int]], Awaitable[Step]]  # takes the ids of the policy's turn


class EnvironmentCrashed(Exception):
    """The other side of an episode failed, which is no fault of the policy's."""


@dataclass
class Episode:
    """An episode so far. Ids are only ever appended: text decoded and tokenized again could differ from the sample."""

    prompt: Prompt
    prompt_ids: Ids
    images: tuple[Image, ...]  # of the prompt; a reply has none
    tokens: Generation = NOTHING  # all that followed the prompt
    loss_mask: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0
    turns: int = 0
    call_failures: list[bool] = field(default_factory=list)
    completion_prefix: str = ""  # of its last turn, which is the one that rewards check
    end: str = ""  # done, turns, tokens, time or crash

    def add_turn(self, turn: Generation) -> None:
        self.tokens = self.tokens.followed_by(turn)
        self.loss_mask += [True] * len(turn.ids)

    def add_step(self, step: Step) -> None:
        self.turns += 1
        self.reward += step.reward
        self.messages.append(step.turn)
        self.call_failures += step.call_failures

    def add_replies(self, replies: list[Message], ids: list[int]) -> None:
        """Adds tokens that nothing sampled. They take the version before them, which leaves staleness as it is."""
        logprobs = np.zeros(len(ids), np.float32)
        versions = np.full(len(ids), self.tokens.versions[-1], np.int32)
        self.tokens = self.tokens.followed_by(Generation(np.array(ids, np.int32), logprobs, versions, "stop"))
        self.loss_mask += [False] * len(ids)
        self.messages += replies

    @property
    def finish_reason(self) -> FinishReason:
        if self.end == "done":
            return self.tokens.finish_reason
        return "abort" if self.end == "crash" else "length"


class MultiTurnAgent(ABC):
    """An `Agent` whose trajectory is an episode, as one sequence. A subclass says what replies to the policy.

    An episode goes on across new weights. It saves no draft, since the other side's state cannot be saved, so one in
    flight at a checkpoint or on a lost worker starts again.
    """

    def __init__(self, context: AgentContext, config: EpisodesConfig, template: Template) -> None:
        self._config = config
        self._template = template
        self._decoder = ResponseDecoder(context.tokenizer)
        self._batcher = TurnBatcher(config.episodes_at_once, lockstep=context.engine_is_local)

    @abstractmethod
    def session(self, attempt: Attempt) -> AbstractAsyncContextManager[Session]:
        """Opens the other side of an episode. It and its steps may raise `EnvironmentCrashed`."""

    @abstractmethod
    def close(self) -> None: ...

    async def run(self, attempt: Attempt) -> AgentResult:
        episode = Episode(attempt.task.prompt, attempt.task.prompt_ids, attempt.task.images)
        failure = None
        try:
            async with self._batcher.slot(), self.session(attempt) as session:
                await self._play(episode, session, attempt)
        except EnvironmentCrashed as crash:
            episode.end = "crash"
            failure = Failure("The environment", str(crash))
        return AgentResult(self._trajectory(episode), self._metrics(episode), failure)

    async def _play(self, episode: Episode, session: Session, attempt: Attempt) -> None:
        began = time.monotonic()
        if session.first_observation and episode.images:
            opening = opening_with_images(self._template, attempt.task, session.first_observation)
            episode.prompt, episode.prompt_ids = opening
        elif session.first_observation:
            assert not isinstance(episode.prompt, str)
            episode.prompt, ids = self._template.opening(episode.prompt, session.first_observation)
            episode.prompt_ids = np.array(ids, np.int32)
        max_tokens = attempt.sampling.max_tokens
        tokens_left = max_tokens - (len(episode.prompt_ids) - len(attempt.task.prompt_ids))
        if tokens_left < 1:
            raise EnvironmentCrashed(f"its first words take all of rollout.max_completion_length = {max_tokens}")

        while not episode.end:
            turn = await self._take_turn(episode, attempt, tokens_left)
            episode.add_turn(turn)
            tokens_left -= len(turn.ids)
            step = await session.step(turn.ids.tolist())
            for reply in step.replies:
                if reply["role"] == "tool":
                    check_no_image(reply["content"], giver=f"The tool {reply['name']}")
            episode.add_step(step)
            if not step.replies:
                is_cut_off = turn.finish_reason == "length" and tokens_left == 0
                episode.end = "tokens" if is_cut_off else "done"
            elif episode.turns == self._config.max_turns:
                episode.end = "turns"
            elif self._config.max_seconds and time.monotonic() - began > self._config.max_seconds:
                episode.end = "time"
            else:
                reply_ids = self._template.between_turns(step.replies, last_id=turn.ids[-1])
                tokens_left -= len(reply_ids)
                if tokens_left < 1:
                    episode.end = "tokens"
                else:
                    episode.add_replies(step.replies, reply_ids)

    async def _take_turn(self, episode: Episode, attempt: Attempt, tokens_left: int) -> Generation:
        context = np.concatenate([episode.prompt_ids, episode.tokens.ids])
        episode.completion_prefix = self._template.completion_prefix(context)
        max_tokens = min(self._config.max_turn_length or tokens_left, tokens_left)
        request = Request(
            prompt_ids=context,
            sampling=replace(attempt.sampling, max_tokens=max_tokens),
            seed=derive_seed(attempt.seed, episode.turns),
            group=attempt.group,
            conversation=attempt.seed,
            images=episode.images,
            routed_tokens=_known_rows(episode.tokens.routing),
        )
        await self._batcher.wait_for_batch(order=(attempt.group, attempt.seed))
        return await generate_to_end(attempt.engine, request)

    def _trajectory(self, episode: Episode) -> Trajectory:
        sequence = TokenSequence(
            prompt_ids=episode.prompt_ids,
            ids=episode.tokens.ids,
            logprobs=episode.tokens.logprobs,
            versions=episode.tokens.versions,
            loss_mask=np.array(episode.loss_mask, np.bool_),
            images=episode.images,
            routing=episode.tokens.routing,
        )
        extras: dict[str, Any] = {"env_reward": episode.reward, "end": episode.end}
        if episode.completion_prefix:
            extras["completion_prefix"] = episode.completion_prefix
        return Trajectory(
            prompt=episode.prompt,
            sequences=(sequence,),
            finish_reason=episode.finish_reason,
            text=self._decoder.decode(episode.tokens.ids.tolist()),
            messages=episode.messages,
            extras=extras,
        )

    def _metrics(self, episode: Episode) -> list[tuple[str, float]]:
        ends = [(f"episodes/end/{end}", float(episode.end == end)) for end in ("turns", "tokens", "time", "crash")]
        return [("episodes/turns", episode.turns), *ends]


def _known_rows(routing: Routing | None) -> int:
    """How many tokens come before the first whose experts are not known."""
    if routing is None:
        return 0
    return int(np.flatnonzero(routing[:, 0, 0] < 0).min(initial=len(routing)))
