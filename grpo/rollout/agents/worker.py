"""Plays a group's episodes, and scores them as one response each."""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from grpo.envs.config import EpisodesConfig
from grpo.models.special_tokens import ResponseDecoder
from grpo.records import FinishReason, Response, Task
from grpo.rewards.scorer import Scorer, Tally
from grpo.rewards.text import as_logged
from grpo.rollout.agents.rounds import Rounds
from grpo.rollout.agents.template import Message, Template
from grpo.rollout.agents.tool_worker import Tool
from grpo.rollout.agents.transcript import Transcript
from grpo.rollout.agents.worlds import Crashed, Scene, World
from grpo.rollout.engines.interface import NOTHING, Engine, Generation, Request, Sampling
from grpo.rollout.worker import as_response
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError
from grpo.runtime.seeds import derive_seed

MAX_CRASHED_GROUPS_IN_A_ROW = 16


@dataclass
class _Episode:
    """Ids are only ever appended: text decoded and tokenized again could differ from what was sampled."""

    task: Task
    written: Generation = NOTHING
    loss_mask: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0
    turns: int = 0
    call_failures: list[bool] = field(default_factory=list)  # an entry for each tool call
    completion_prefix: str = ""  # of its last turn, which is the one that rewards check
    end: str = ""  # done, turns, tokens, time or crash

    def append(self, tokens: Generation, is_policys: bool) -> None:
        self.written = self.written.followed_by(tokens)
        self.loss_mask += [is_policys] * len(tokens.ids)

    def append_reply(self, ids: list[int]) -> None:
        """Nothing sampled them. They take the version before them, which leaves the group's staleness as it is."""
        versions = np.full(len(ids), self.written.versions[-1], np.int32)
        self.append(Generation(np.array(ids, np.int32), np.zeros(len(ids), np.float32), versions, "stop"), False)


class EpisodeWorker:
    """`Rollouts`. An environment's state cannot be saved, so an episode in flight at a checkpoint starts again."""

    def __init__(
        self,
        engine: Engine,
        scorer: Scorer,
        tokenizer: Any,
        world: World,
        template: Template,
        rounds: Rounds,
        config: EpisodesConfig,
        tools: Collection[Tool],
    ) -> None:
        self._tools = tools
        self.engine, self._scorer, self._world = engine, scorer, world
        self._decoder = ResponseDecoder(tokenizer)
        self._template, self._rounds, self._config = template, rounds, config
        self._groups, self._crashed_in_a_row, self._last_crash = count(), 0, ""

    @property
    def tally(self) -> Tally:
        return self._scorer.tally

    async def run(
        self,
        task: Task,
        sampling: Sampling,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Response]:
        group, episodes = next(self._groups), [_Episode(task) for _ in seeds]
        world_seed = derive_seed(seeds[0], "environment") % 2**31

        async def play(episode: _Episode, seed: int) -> None:
            try:
                async with self._rounds.place(), self._world.scene(world_seed, task.columns) as scene:
                    await self._play(episode, scene, sampling, seed, group)
            except Crashed as crash:
                if not self._last_crash:
                    warn(f"The environment failed, so that episode has no reward, and is counted. The cause: {crash}")
                episode.end, self._last_crash = "crash", str(crash)

        await asyncio.gather(*map(play, episodes, seeds))
        self._take_note(episodes, split)
        responses = list(map(self._as_response, episodes))
        whole = [index for index, episode in enumerate(episodes) if episode.end != "crash"]
        if whole:
            unscored = [responses[index] for index in whole]
            scored = await self._scorer.score(episodes[whole[0]].task, unscored, trainer_state, split)
            for index, response in zip(whole, scored, strict=True):
                responses[index] = response
        return [  # rewards got the tools' own objects, which logs and checkpoints cannot hold
            replace(response, extras=response.extras | {"messages": as_logged(episode.messages)})
            for response, episode in zip(responses, episodes, strict=True)
        ]

    async def _play(self, episode: _Episode, scene: Scene, sampling: Sampling, seed: int, group: int) -> None:
        config, task, began = self._config, episode.task, time.monotonic()
        if scene.opening:
            assert not isinstance(task.prompt, str)
            prompt, ids = self._template.opening(task.prompt, scene.opening)
            episode.task = replace(task, prompt=prompt, prompt_ids=np.array(ids, np.int32))
        if (budget := sampling.max_tokens - len(episode.task.prompt_ids) + len(task.prompt_ids)) < 1:
            raise Crashed(f"its first words take all of rollout.max_completion_length = {sampling.max_tokens}")
        while not episode.end:
            length = min(config.max_turn_length or budget, budget - len(episode.written.ids))
            context = np.concatenate([episode.task.prompt_ids, episode.written.ids])
            turn_seed = derive_seed(seed, episode.turns)
            request = Request(context, replace(sampling, max_tokens=length), turn_seed, group=group, conversation=seed)
            episode.completion_prefix = self._template.completion_prefix(context)
            await self._rounds.next_round((group, seed))
            episode.append(turn := await self._generate(request), is_policys=True)
            answer = await scene.answer(turn.ids.tolist())
            episode.turns, episode.reward = episode.turns + 1, episode.reward + answer.reward
            episode.messages.append(answer.turn)
            episode.call_failures += answer.failures
            if not answer.replies:
                episode.end = (
                    "tokens" if turn.finish_reason == "length" and len(episode.loss_mask) == budget else "done"
                )
            elif episode.turns == config.max_turns:
                episode.end = "turns"
            elif config.max_seconds and time.monotonic() - began > config.max_seconds:
                episode.end = "time"
            elif len(ids := self._template.between_turns(answer.replies, turn.ids[-1])) >= budget - len(
                episode.loss_mask
            ):
                episode.end = "tokens"
            else:
                episode.append_reply(ids)
                episode.messages += answer.replies

    async def _generate(self, request: Request) -> Generation:
        turn = NOTHING
        while turn.finish_reason == "abort":
            turn = turn.followed_by(await self.engine.generate(replace(request, generated=tuple(turn.ids.tolist()))))
        return turn

    def _take_note(self, episodes: Sequence[_Episode], split: str) -> None:
        for episode in episodes:
            ends = [(f"episodes/end/{end}", float(episode.end == end)) for end in ("turns", "tokens", "time", "crash")]
            self.tally.add(split, {}, [("episodes/turns", episode.turns), *ends])
            if self._tools:  # their means are TRL's: calls for each response, and the share of calls that failed
                failures = [("tools/failure_frequency", float(failed)) for failed in episode.call_failures]
                self.tally.add(split, {}, [("tools/call_frequency", len(failures)), *failures])
        self._crashed_in_a_row = self._crashed_in_a_row + 1 if all(one.end == "crash" for one in episodes) else 0
        if self._crashed_in_a_row >= MAX_CRASHED_GROUPS_IN_A_ROW:
            raise RunError(f"The environment failed in {self._crashed_in_a_row} groups in a row: {self._last_crash}")

    def _as_response(self, episode: _Episode) -> Response:
        response = as_response(episode.task, episode.written, self._decoder)
        ended: FinishReason = "abort" if episode.end == "crash" else "length"
        extras = {
            "messages": Transcript(episode.messages, self._tools),
            "env_reward": episode.reward,
            "end": episode.end,
        }
        if episode.completion_prefix:
            extras["completion_prefix"] = episode.completion_prefix
        return replace(
            response,
            loss_mask=np.array(episode.loss_mask, np.bool_),
            finish_reason=response.finish_reason if episode.end == "done" else ended,
            scores=dict.fromkeys(self._scorer.names),
            extras=extras,
        )
