"""Chooses a run's agent from the `episodes` settings, and checks them before any weights load."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from grpo.data.chat_template import set_chat_template
from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.data.prompts import make_tasks
from grpo.data.tables import Table, is_prefilled
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rewards.digests import packages_imported
from grpo.rewards.importing import call_imported, find_function
from grpo.rollout.agents.environment import EnvironmentAgent
from grpo.rollout.agents.interface import Agent, AgentContext, AgentFactory
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_process import Tool
from grpo.rollout.agents.tools import ToolAgent
from grpo.runtime.errors import UserError, brief

# Their timeouts raise on any thread but the main one, which inside a `try` would pass for a wrong answer.
_USERS_OF_SIGNALS = {"signal", "math_verify", "timeout_decorator"}


class AgentPlan:
    """Which agent a run has, by what replies to its policy: an environment, tools, or nothing.

    `env_factory` and `tools` are given from Python, in place of the settings.
    """

    def __init__(self, config: EpisodesConfig, env_factory: Any = None, tools: Sequence[Any] | None = None) -> None:
        self._config = config
        self._env_factory = env_factory
        self._env_needs_main_thread = bool(env_factory)  # as in TRL
        if config.env and not env_factory:
            factory, code = find_function(config.env, "episodes.env")
            self._env_factory = partial(call_imported, config.env, code)
            self._env_needs_main_thread = not _USERS_OF_SIGNALS.isdisjoint(packages_imported(factory, config.env))

        found = [_find_tool(given) for given in tools or config.tools]
        self.schemas = [_schema(tool.function) for tool in found]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, found, strict=True)}
        self._results_as_text = False

        self._prepared_tokenizer: Any = None
        self._template_variables: dict[str, Any] = {}

        if len(self._tools) < len(found):
            raise UserError("Two tools have the same name, so the policy could call only one.")
        if self._env_factory and self._tools:
            raise UserError("Give either an environment or tools.")
        if not self.is_multi_turn and config != EpisodesConfig():
            raise UserError("The settings under `episodes` need episodes.env or episodes.tools.")

    @property
    def is_multi_turn(self) -> bool:
        return bool(self._env_factory or self._tools)

    def agent_factory(self) -> AgentFactory:
        """What makes the run's agent, in this process or on a Ray worker. Call it after `make_tasks`."""
        if self._env_factory:
            return partial(
                EnvironmentAgent,
                config=self._config,
                factory=self._env_factory,
                needs_main_thread=self._env_needs_main_thread,
                template_variables=self._template_variables,
            )
        if self._tools:
            return partial(
                ToolAgent,
                config=self._config,
                tools=self._tools,
                schemas=self.schemas,
                template_variables=self._template_variables,
                results_as_text=self._results_as_text,
            )
        return _make_single_turn_agent

    @property
    def user_code(self) -> dict[str, Any]:
        """What the agent holds of the user's, each under the words that an error calls it by."""
        if self._env_factory:
            return {"The environment": self._env_factory}
        return {f"The tool {name}": tool for name, tool in self._tools.items()}

    @property
    def code_sources(self) -> list[str | None]:
        """The settings' names for the user's code that it runs. A resume notices if that code has changed."""
        return [self._config.env, *self._config.tools]

    @property
    def columns_wanted(self) -> list[str]:
        """The data columns that the agent reads."""
        return [*self._config.columns, "seed"] if self._env_factory else []

    @property
    def columns_added(self) -> list[str]:
        """What rewards get beside the data's columns."""
        return ["env_reward"] if self._env_factory else []

    def state_dict(self) -> dict[str, bool]:
        return {"results_as_text": self._results_as_text}

    def load_state_dict(self, state: dict[str, bool] | None) -> None:
        """A checkpoint without one is of a run whose rewards got tools' results as text, and they go on doing so."""
        self._results_as_text = state["results_as_text"] if state else True

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        """A table's rows as tasks, with the tools in their prompts. Also gives the tokenizer `data.chat_template`."""
        if tokenizer is not self._prepared_tokenizer:  # a stream comes here with each row
            self._prepare(tokenizer, data)
        for name in self._config.columns:
            if name not in table.columns:
                raise UserError(f"episodes.columns: {table.name} has no {name!r}. It has: {', '.join(table.columns)}.")
        tasks = make_tasks(table, data, tokenizer, limit, self.schemas, encoder)
        if self.is_multi_turn:
            _check_prompts(tasks, table)
        if self._env_factory:
            _check_seeds(tasks, table)
        return tasks

    def _prepare(self, tokenizer: Any, data: DataConfig) -> None:
        set_chat_template(tokenizer, data)
        if self.is_multi_turn:  # making one refuses a template that cannot serve
            Template(tokenizer, stop_ids=(), tools=self.schemas, variables=data.chat_template_kwargs)
        self._prepared_tokenizer = tokenizer
        self._template_variables = data.chat_template_kwargs


def _make_single_turn_agent(context: AgentContext) -> Agent:
    return SingleTurnAgent(context.tokenizer)


def _check_prompts(tasks: Sequence[Task], table: Table) -> None:
    if any(isinstance(task.prompt, str) for task in tasks):
        raise UserError("Episodes of several turns go through the chat template, so data.chat cannot be false.")
    if any(is_prefilled(task.prompt) for task in tasks):
        raise UserError(
            "Episodes of several turns cannot start from a prefilled turn. "
            f"Leave out data.prefill, and end no prompt in {table.name} with the assistant's turn."
        )


def _check_seeds(tasks: Sequence[Task], table: Table) -> None:
    for task in tasks:
        seed = task.columns.get("seed")
        if seed not in (None, "") and not str(seed).strip().isdecimal():
            raise UserError(f"{table.place(task.prompt_id)}: the seed {seed!r:.40} is no whole number.")


def _find_tool(given: Any) -> Tool:
    if callable(given):
        return Tool(given)
    function, code = find_function(given, "episodes.tools")
    return Tool(function, source=given, code=code)


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # its own two kinds, and whatever an odd callable causes
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)} needs type hints, and a docstring with a line for each "
            f"argument under `Args:`. {brief(error)}"
        ) from None
