"""The loop of an episode: the policy takes a turn, something replies, and so on until either or a limit ends it."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grpo.envs.config import EpisodesConfig
from grpo.models.special_tokens import ResponseDecoder
from grpo.records import FinishReason, Ids, Image, Message, Prompt, Routing, TokenSequence, Trajectory
from grpo.rollout.agents.interface import AgentContext, AgentResult, Attempt, Failure, generate_to_end
from grpo.rollout.agents.observations import ObservationEncoder, Replies
from grpo.rollout.agents.sessions import EnvironmentCrashed, Responder, Session, Step
from grpo.rollout.agents.turn_batcher import TurnBatcher
from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.runtime.seeds import derive_seed


@dataclass
class Episode:
    """An episode so far. Ids are only ever appended: text decoded and tokenized again could differ from the sample."""

    prompt: Prompt
    prompt_ids: Ids
    images: tuple[Image, ...]  # of the prompt, and then of the replies
    tokens: Generation = NOTHING  # all that followed the prompt
    loss_mask: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0  # the sum of the steps'
    env_reward: float | None = None  # what rewards get, once it has ended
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

    def add_replies(self, replies: Replies) -> None:
        """Adds tokens that nothing sampled. They take the version before them, which leaves staleness as it is."""
        ids = replies.ids
        start = len(self.prompt_ids) + len(self.tokens.ids)
        self.images += tuple(replace(image, places=image.places + start) for image in replies.images)
        logprobs = np.zeros(len(ids), np.float32)
        versions = np.full(len(ids), self.tokens.versions[-1], np.int32)
        self.tokens = self.tokens.followed_by(Generation(np.array(ids, np.int32), logprobs, versions, "stop"))
        self.loss_mask += [False] * len(ids)
        self.messages += replies.messages

    @property
    def finish_reason(self) -> FinishReason:
        if self.end == "done":
            return self.tokens.finish_reason
        return "abort" if self.end == "crash" else "length"


class MultiTurnAgent:
    """An `Agent` whose trajectory is an episode, as one sequence. Its `responder` replies to the policy.

    An episode goes on across new weights. It saves no draft, since the other side's state cannot be saved, so one in
    flight at a checkpoint or on a lost worker starts again.
    """

    def __init__(
        self, context: AgentContext, config: EpisodesConfig, responder: Responder, observations: ObservationEncoder
    ) -> None:
        self._config = config
        self._responder = responder
        self._observations = observations
        self._decoder = ResponseDecoder(context.tokenizer)
        self._batcher = TurnBatcher(config.episodes_at_once, lockstep=context.engine_is_local)

    def close(self) -> None:
        self._responder.close()

    async def run(self, attempt: Attempt) -> AgentResult:
        episode = Episode(attempt.task.prompt, attempt.task.prompt_ids, attempt.task.images)
        try:
            async with self._batcher.slot(), self._responder.session(attempt) as session:
                await self._play(episode, session, attempt)
                episode.env_reward = await session.final_reward(episode.reward)
        except EnvironmentCrashed as crash:
            episode.end = "crash"
            episode.env_reward = episode.reward
            failure = Failure("The environment", str(crash))
            return AgentResult(self._trajectory(episode), self._metrics(episode), failure)
        return AgentResult(self._trajectory(episode), self._metrics(episode), environment=session.environment)

    async def _play(self, episode: Episode, session: Session, attempt: Attempt) -> None:
        began = time.monotonic()
        episode.prompt = session.opening.prompt
        episode.prompt_ids = session.opening.ids
        episode.images = session.opening.images
        max_tokens = attempt.sampling.max_tokens
        tokens_left = max_tokens - session.opening.tokens_spent
        if tokens_left < 1:
            raise EnvironmentCrashed(f"its first words take all of rollout.max_completion_length = {max_tokens}")

        while not episode.end:
            turn = await self._take_turn(episode, session, attempt, tokens_left)
            episode.add_turn(turn)
            tokens_left -= len(turn.ids)
            step = await session.step(turn.ids.tolist())
            episode.add_step(step)
            if not step.replies:
                is_cut_off = turn.finish_reason == "length" and tokens_left == 0
                episode.end = "tokens" if is_cut_off else "done"
            elif episode.turns == self._config.max_turns:
                episode.end = "turns"
            elif self._config.max_seconds and time.monotonic() - began > self._config.max_seconds:
                episode.end = "time"
            else:
                replies = await self._observations.replies(session.template, step.replies, last_id=turn.ids[-1])
                tokens_left -= len(replies.ids)
                if tokens_left < 1:
                    episode.end = "tokens"
                else:
                    episode.add_replies(replies)

    async def _take_turn(self, episode: Episode, session: Session, attempt: Attempt, tokens_left: int) -> Generation:
        context = np.concatenate([episode.prompt_ids, episode.tokens.ids])
        episode.completion_prefix = session.template.completion_prefix(context)
        max_tokens = min(self._config.max_turn_length or tokens_left, tokens_left)
        stop_ids = attempt.sampling.stop_token_ids | session.stop_ids  # or the policy would write its calls' results
        request = Request(
            prompt_ids=context,
            sampling=replace(attempt.sampling, max_tokens=max_tokens, stop_token_ids=stop_ids),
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
        extras: dict[str, Any] = {"env_reward": episode.env_reward, "end": episode.end}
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
        return episode_metrics(episode.turns, episode.end)


def episode_metrics(turns: int, end: str) -> list[tuple[str, float]]:
    ends = [(f"episodes/end/{one}", float(one == end)) for one in ("turns", "tokens", "time", "crash")]
    return [("episodes/turns", turns), *ends]


def _known_rows(routing: Routing | None) -> int:
    """How many tokens come before the first whose experts are not known."""
    if routing is None:
        return 0
    return int(np.flatnonzero(routing[:, 0, 0] < 0).min(initial=len(routing)))
