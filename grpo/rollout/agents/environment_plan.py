"""The plan for episodes with a text environment."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.data.tables import Table
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rewards.digests import packages_imported
from grpo.rewards.functions import Reward
from grpo.rewards.importing import call_imported, find_function
from grpo.rollout.agents.environment import TextEnvironments
from grpo.rollout.agents.tool_plan import ResponderFactory, ToolPlan
from grpo.runtime.errors import UserError

# Their timeouts raise on any thread but the main one, which inside a `try` would pass for a wrong answer.
_USERS_OF_SIGNALS = {"signal", "math_verify", "timeout_decorator", "verifiers"}


class EnvironmentPlan(ToolPlan):
    """Episodes in which an environment's `step` gets each turn that calls no tool. `factory` may be its name."""

    def __init__(self, config: EpisodesConfig, tools: Sequence[Any], factory: Any) -> None:
        super().__init__(config, tools)
        self._factory = factory
        self._needs_main_thread = True  # as in TRL
        if isinstance(factory, str):
            function, code = find_function(factory, "episodes.env")
            self._factory = partial(call_imported, factory, code)
            self._needs_main_thread = uses_signals(function, factory)
        self._reader: str | None = None  # a reward that gets `environments`

    @property
    def user_code(self) -> dict[str, Any]:
        return {"The environment": self._factory} | super().user_code

    @property
    def columns_wanted(self) -> list[str]:
        return [*self._config.columns, "seed"]

    @property
    def columns_added(self) -> list[str]:
        return ["env_reward", "environments"] if self._reader else ["env_reward"]

    def rewards_for(self, rewards: Sequence[Reward], table: Table) -> list[Reward]:
        """A function gets `environments` only if it has no other value for them, since each then waits for a group."""
        is_column = "environments" in table.columns
        readers = [reward.name for reward in rewards if _needs_environments(reward) and not is_column]
        self._reader = next(iter(readers), None)
        if self._reader and self._config.processes:
            raise UserError(
                f"The reward {self._reader} asks for `environments`, which episodes.processes puts in other processes. "
                "Leave that setting out, or have `step` give the reward."
            )
        return [replace(reward, gets_environments=reward.name in readers) for reward in rewards]

    def check_runs_on_ray(self, rewards: Sequence[Reward]) -> None:
        if self._reader and self._needs_main_thread:
            raise UserError(
                f"The reward {self._reader} asks for `environments`, which a Ray worker runs in other processes if "
                "they are given from Python or use signals. Name the environment in episodes.env, or have `step` "
                "give the reward."
            )
        check_readers_use_no_signals(rewards)

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        tasks = super().make_tasks(table, data, tokenizer, limit, encoder)
        for task in tasks:
            seed = task.columns.get("seed")
            if seed not in (None, "") and not str(seed).strip().isdecimal():
                raise UserError(f"{table.place(task.prompt_id)}: the seed {seed!r:.40} is no whole number.")
        return tasks

    def _environment_behind_tools(self) -> ResponderFactory:
        return partial(
            TextEnvironments,
            config=self._config,
            factory=self._factory,
            needs_main_thread=self._needs_main_thread,
            is_read_by_rewards=bool(self._reader),
        )


def _needs_environments(reward: Reward) -> bool:
    is_required = reward.can_take_environments and reward.parameters.get("environments", False)
    return is_required and "environments" not in reward.options


def uses_signals(function: Any, source: str | None) -> bool:
    """Whether the user's code imports a package that works only on a process's main thread."""
    return not _USERS_OF_SIGNALS.isdisjoint(packages_imported(function, source))


def check_readers_use_no_signals(rewards: Sequence[Reward]) -> None:
    """For a Ray worker, where a reward that gets `environments` runs beside them, off the main thread."""
    for reward in rewards:
        if reward.gets_environments and uses_signals(reward.function, reward.source):
            raise UserError(
                f"The reward {reward.name} takes `environments` and uses signals. On a Ray worker it would run beside "
                "them, on a thread that has no signals. Give it neither `environments` nor **kwargs, or use no Ray."
            )
