"""Text environments, with `reset` and `step`, as the other side of an episode."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import numpy as np

from grpo.envs.config import EpisodesConfig
from grpo.envs.pool import EnvPool, Factory, Lease
from grpo.rewards.images import columns_with_images, opened
from grpo.rewards.text import reply_text
from grpo.rollout.agents.env_runners import CallingThreadRunner, EnvProcessRunner, EnvRunner, EnvThreadRunner
from grpo.rollout.agents.images import holds_image, is_content_part
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.sessions import EnvironmentCrashed, Session, Step
from grpo.rollout.agents.template import Template
from grpo.runtime.errors import UserError, brief
from grpo.runtime.seeds import derive_seed


class TextEnvironments:
    """A `Responder` that gives each episode an environment from a pool, whose observations reply as the user.

    The pool starts with one environment, which shows that the factory works, and grows only when more episodes are
    holding one than ever before. One that `is_read_by_rewards` is held until its group has been scored.
    """

    def __init__(
        self,
        context: AgentContext,
        template: Template,
        observations: ObservationEncoder,
        config: EpisodesConfig,
        factory: Factory,
        needs_main_thread: bool,
        is_read_by_rewards: bool = False,
    ) -> None:
        """An environment that `needs_main_thread` gets the calling thread, or where there is none, a process."""
        if needs_main_thread and not context.has_calling_thread:
            config = config.model_copy(update={"processes": True})
        self._config = config
        self._template = template
        self._observations = observations
        self._is_read_by_rewards = is_read_by_rewards
        try:
            self._pool = EnvPool(
                size=1,
                scenario_path=config.scenario,
                env_factory=factory,
                processes=config.processes,
                call_timeout=config.timeout if config.processes else None,
            )
        except Exception as error:
            raise UserError(f"The environment cannot be made from a scenario and a seed. {brief(error)}") from None
        self._runner: EnvRunner
        if config.processes:
            self._runner = EnvProcessRunner()
        elif needs_main_thread:
            self._runner = CallingThreadRunner(config.timeout)
        else:
            self._runner = EnvThreadRunner(config.timeout)
        self._envs_held = 0
        self._envs_ordered = 1  # made, or being made

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        async with AsyncExitStack() as loan:
            lease = await loan.enter_async_context(self._leased(attempt))
            first = _first_reply(lease.observation)
            opening = await self._observations.opening(self._template, attempt.task, first, gap="\n\n")
            opening = opening._replace(tokens_spent=len(opening.ids) - len(attempt.task.prompt_ids))
            environment = lease.env if self._is_read_by_rewards else None
            yield Session(self._template, opening, partial(self._step, lease), environment=environment)
            if self._is_read_by_rewards:
                attempt.until_scored.push_async_exit(loan.pop_all())

    @asynccontextmanager
    async def _leased(self, attempt: Attempt) -> AsyncIterator[Lease]:
        columns = columns_with_images(attempt.task.columns, attempt.task.images)
        options = {name: opened(columns[name]) for name in self._config.columns if name != "seed"}
        lease = self._pool.lease(_reset_seed(attempt), timeout=None, **options)
        self._envs_held += 1
        try:
            if self._envs_held > self._envs_ordered:
                self._envs_ordered += 1
                await self._runner.grow(self._pool)
            async with self._runner.entered(lease):
                yield lease
        finally:
            self._envs_held -= 1

    def close(self) -> None:
        self._runner.close()
        self._pool.shutdown()

    async def _step(self, lease: Lease, ids: Sequence[int]) -> Step:
        text = self._template.words(ids)
        observation, reward, is_over = _checked(await self._runner.step(lease, text))
        replies = [] if is_over else [{"role": "user", "content": _as_reply(observation)}]
        return Step({"role": "assistant", "content": text}, replies, reward)


def _first_reply(observation: Any) -> Any:
    """What `reset` gave, less the info that comes with Gymnasium's."""
    if isinstance(observation, tuple) and _ends_with_info(observation):
        observation = observation[0]
    return _as_reply(observation) if isinstance(observation, np.ndarray) or observation else ""


def _ends_with_info(result: tuple[Any, ...]) -> bool:
    """Whether a tuple is Gymnasium's observation and info, and not the parts of a message."""
    if is_content_part(result[-1]):
        return False
    return isinstance(result[-1], Mapping | None) or not holds_image(result)


def _as_reply(observation: Any) -> Any:
    return observation if holds_image(observation) else reply_text(observation)


def _reset_seed(attempt: Attempt) -> int:
    """The seed that all of a group's episodes start from: the row's, or else one drawn for the group."""
    seed = attempt.task.columns.get("seed")
    if seed is None or seed == "":
        return derive_seed(attempt.group_seed, "environment") % 2**31
    return int(seed)


def _checked(result: Any) -> tuple[Any, float, bool]:
    """The observation and reward that an environment's `step` gave, and whether the episode is over."""
    try:
        observation, reward, *ends, _info = result  # Gymnasium's has two ends: terminated and truncated
        is_valid = bool(ends) and math.isfinite(float(reward))
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise EnvironmentCrashed(f"step must give (text, a finite reward, done, info), and gave {result!r:.200}")
    return observation, float(reward), any(ends)
