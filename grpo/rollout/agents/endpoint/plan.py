"""The plan of a run whose agent is a user's program, checked before any weights load."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import cloudpickle

from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.data.tables import Table
from grpo.envs.config import EpisodesConfig
from grpo.models.source import ModelSource
from grpo.records import Task
from grpo.rewards.basic import episode_return
from grpo.rewards.functions import Reward
from grpo.rollout.agents.endpoint.agent import EndpointAgent
from grpo.rollout.agents.endpoint.arguments import Arguments
from grpo.rollout.agents.endpoint.programs import Program
from grpo.rollout.agents.environment_plan import uses_signals
from grpo.rollout.agents.interface import AgentFactory
from grpo.rollout.agents.plan import DEFAULT_MAX_CONTEXT, AgentPlan, Data
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_plan import check_prompts
from grpo.rollout.encoders import encoder_of
from grpo.runtime.errors import UserError, brief


class EndpointPlan(AgentPlan):
    """Episodes that `agent` plays through the endpoint. It is a function, or a setting's name for one."""

    shows_images_by_default = True
    _encoder: Encoder  # these two are set by `for_model`
    _max_context: int
    _data: DataConfig  # by `make_tasks`
    _needs_number = False  # by `settle_rewards`

    def __init__(self, config: EpisodesConfig, agent: Callable[..., Any] | str) -> None:
        super().__init__(config)
        if not callable(agent) and not isinstance(agent, str):
            raise UserError(f"agent must be a function that plays one episode, not a {type(agent).__name__}.")
        self._program = Program.find(agent)
        self._arguments = Arguments(self._program.function)
        source = self._program.source
        if source and uses_signals(self._program.function, source):
            self._config = config.model_copy(update={"processes": True})
        if self._config.processes:
            _check_pickles(self._program)

    def for_model(self, source: ModelSource) -> Self:
        asked = self._config.max_context_length
        if asked and source.context_length and asked > source.context_length:
            raise UserError(f"episodes.max_context_length = {asked}, and the model takes {source.context_length}.")
        plan = copy(self)
        plan._encoder = encoder_of(source)
        plan._max_context = asked or min(source.context_length or DEFAULT_MAX_CONTEXT, DEFAULT_MAX_CONTEXT)
        return plan

    def longest_sequence(self, prompt: int, response: int) -> int:
        return self._max_context

    def agent_factory(self) -> AgentFactory:
        return partial(
            EndpointAgent,
            config=self._config,
            program=self._program,
            encoder=self._encoder,
            data=self._data,
            max_context=self._max_context,
            needs_number=self._needs_number,
        )

    @property
    def user_code(self) -> dict[str, Any]:
        return {"The agent": self._program}

    @property
    def code_sources(self) -> Sequence[str | Callable[..., Any]]:
        return [self._program.source or self._program.function]

    @property
    def columns_wanted(self) -> list[str]:
        return self._arguments.columns

    @property
    def columns_added(self) -> list[str]:
        return ["env_reward"]

    def settle_rewards(self, rewards: Sequence[Reward]) -> list[Reward]:
        """With none, the number that the agent returns is the reward."""
        settled = list(rewards) or [Reward("episode_return", episode_return)]
        self._needs_number = any(reward.function is episode_return for reward in settled)
        return settled

    def settle_data(self, data: Data, has_rows: bool) -> Data:
        """A row needs no prompt if the agent does not ask for it."""
        return data if self._arguments.wants_prompt else data.model_copy(update={"prompt_optional": True})

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        self._arguments.check(table.columns, table.name)
        self._data = data
        tasks = super().make_tasks(table, data, tokenizer, limit, encoder)
        check_prompts(tasks, table)
        return tasks

    def _check_template(self, tokenizer: Any) -> None:
        Template(tokenizer, stop_ids=(), variables=self._template_variables)


def _check_pickles(program: Program) -> None:
    try:
        cloudpickle.dumps(program)
    except Exception as error:
        raise UserError(f"The agent cannot be sent to a process; give it as file.py:function. {brief(error)}") from None
