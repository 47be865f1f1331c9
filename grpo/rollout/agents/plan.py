"""What a run needs to know of its agent before any weights load."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from grpo.data.chat_template import set_chat_template
from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.data.prompts import make_tasks
from grpo.data.tables import Table
from grpo.envs.config import EpisodesConfig
from grpo.models.source import ModelSource
from grpo.records import Task
from grpo.rewards.functions import Reward
from grpo.rollout.agents.interface import Agent, AgentContext, AgentFactory
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.agents.tool_calls import Schemas

Data = TypeVar("Data", bound=DataConfig)

# Where the data does not tell how long a context gets. A server needs memory for one sequence of the longest.
DEFAULT_MAX_CONTEXT = 32_768


class AgentPlan:
    """The plan for single responses. Each other kind of agent has a subclass, and `choice.plan_agent` picks one."""

    schemas: Schemas = ()  # of the tools that every prompt presents
    shows_images_by_default = False
    kind_column: str | None = None  # the column in which each row chooses one of several environments

    def __init__(self, config: EpisodesConfig) -> None:
        self._config = config
        self._results_as_text = False
        self._prepared_tokenizer: Any = None
        self._template_variables: dict[str, Any] = {}

    @property
    def may_show_images(self) -> bool:
        """Whether the policy may be shown images that are not the data's."""
        return self.shows_images_by_default if self._config.images is None else self._config.images

    def for_model(self, source: ModelSource) -> Self:
        """The plan for this policy, which is the one to make tasks and an agent with."""
        return self

    def longest_sequence(self, prompt: int, response: int) -> int:
        """The most tokens in a sequence, given those in a row's prompt and a response. Call it after `make_tasks`."""
        return prompt + response

    def agent_factory(self) -> AgentFactory:
        """What makes the run's agent, in this process or on a Ray worker. Call it after `make_tasks`."""
        return _make_single_turn_agent

    @property
    def user_code(self) -> dict[str, Any]:
        """What the agent holds of the user's, each under the words that an error calls it by."""
        return {}

    @property
    def code_sources(self) -> Sequence[str | Callable[..., Any] | None]:
        """The user's code that it runs, by the settings' names or as it was given. A resume notices a change."""
        return [self._config.env, *self._config.tools]

    @property
    def columns_wanted(self) -> list[str]:
        """The data columns that the agent reads."""
        return []

    @property
    def columns_added(self) -> list[str]:
        """What rewards get beside the data's columns."""
        return []

    def settle_rewards(self, rewards: Sequence[Reward]) -> list[Reward]:
        """The run's rewards: the user's, and then any of the agent's own."""
        return list(rewards)

    def rewards_for(self, rewards: Sequence[Reward], table: Table) -> list[Reward]:
        """The settled rewards as they are called on this data, with those that get `environments` marked."""
        return list(rewards)

    def check_columns(self, rewards: Sequence[Reward], table: Table) -> None:
        """Refuses data that lacks a column which a reward needs, or has one which it could not be given."""
        for reward in rewards:
            reward.check([*table.columns, *self.columns_added], table.name, table.prompt_column)

    def settle_data(self, data: Data, has_rows: bool) -> Data:
        """The settings by which the data is read. `has_rows` says whether the user gave any data."""
        return data

    def check_runs_on_ray(self, rewards: Sequence[Reward]) -> None:
        """Refuses what the agent could not do on a Ray worker, other than that `user_code` does not pickle."""

    def state_dict(self) -> dict[str, bool]:
        return {"results_as_text": self._results_as_text}

    def load_state_dict(self, state: dict[str, bool] | None) -> None:
        """A checkpoint without one is of a run whose rewards got tools' results as text, and they go on doing so."""
        self._results_as_text = state["results_as_text"] if state else True

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        """A table's rows as tasks, with the tools in their prompts. Also gives the tokenizer `data.chat_template`."""
        self._prepare(tokenizer, data)
        return make_tasks(table, data, tokenizer, limit, self.schemas, encoder)

    def _prepare(self, tokenizer: Any, data: DataConfig) -> None:
        if tokenizer is self._prepared_tokenizer:  # a stream comes here with each row
            return
        set_chat_template(tokenizer, data)
        self._template_variables = data.chat_template_kwargs
        self._check_template(tokenizer)
        self._prepared_tokenizer = tokenizer

    def _check_template(self, tokenizer: Any) -> None:
        """Refuses a chat template that cannot serve the agent."""


def _make_single_turn_agent(context: AgentContext) -> Agent:
    return SingleTurnAgent(context.tokenizer)
