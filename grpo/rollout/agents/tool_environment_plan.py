"""The plan for episodes with environments in TRL's form, which `environment_factory` makes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from grpo.data.builtin import BLANK
from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.data.prompts import make_tasks
from grpo.data.tables import Table
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rewards.basic import episode_return, return_where
from grpo.rewards.functions import Reward
from grpo.rewards.importing import call_imported, find_function
from grpo.rollout.agents.environment_plan import check_readers_use_no_signals, uses_signals
from grpo.rollout.agents.interface import Agent, AgentContext, AgentFactory
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.plan import DEFAULT_MAX_CONTEXT, Data
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_environment import (
    KIND_COLUMN,
    EnvironmentKind,
    ToolEnvironments,
    kind_of,
    tool_methods,
)
from grpo.rollout.agents.tool_plan import ToolPlan, check_prompts, schema_of
from grpo.rollout.agents.tool_process import Tool
from grpo.rollout.agents.tool_runner import ToolRunner
from grpo.rollout.agents.tools import ToolAgent
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief

_ONLY_FOR_ENV = ("scenario", "columns", "processes")


class ToolEnvironmentPlan(ToolPlan):
    """Episodes in which the policy calls the methods of an object, and any other `tools`.

    `factories` is a callable or a setting's name for one, or a dict of those among which each row chooses. One object
    of each is made here, to show its methods, and later plays episodes too.
    """

    shows_images_by_default = True

    def __init__(self, config: EpisodesConfig, tools: Sequence[Any], factories: Any) -> None:
        super().__init__(config, tools)
        for setting in _ONLY_FOR_ENV:
            if getattr(config, setting):
                raise UserError(f"episodes.{setting} is for episodes.env, and does not apply to environment_factory.")
        self._has_several = isinstance(factories, Mapping)
        self._given: dict[str | None, Any] = dict(factories) if self._has_several else {None: factories}
        self.kind_column = KIND_COLUMN if self._has_several else None
        if not self._given:
            raise UserError("environment_factory is an empty dict. Give it a factory for each environment's name.")
        self._kinds = {name: self._make_kind(given) for name, given in self._given.items()}
        self._classes = {name: type(kind.idle[0]) for name, kind in self._kinds.items()}
        self._reset_parameters = {name: _named_parameters(kind.idle[0].reset) for name, kind in self._kinds.items()}
        self._max_prompt_length: int | None = None

    def longest_sequence(self, prompt: int, response: int) -> int:
        """`reset` may add to a row's prompt."""
        return max(prompt, self._max_prompt_length or 0) + response

    def agent_factory(self) -> AgentFactory:
        return partial(
            _make_agent,
            config=self._config,
            kinds=self._kinds,
            tools=self._tools,
            observations=self._observations,
            template_variables=self._template_variables,
            max_prompt_length=self._max_prompt_length,
        )

    @property
    def user_code(self) -> dict[str, Any]:
        factories = {f"The environment {self._classes[name].__name__}": kind for name, kind in self._kinds.items()}
        return factories | super().user_code

    @property
    def code_sources(self) -> Sequence[str | Callable[..., Any] | None]:
        own = [given if isinstance(given, str) else self._classes[name] for name, given in self._given.items()]
        return [*own, *super().code_sources]

    @property
    def columns_wanted(self) -> list[str]:
        """`seed` is among them since, without one, copies of a row may make different episodes."""
        named = [name for parameters in self._reset_parameters.values() for name in parameters if name != "prompt"]
        return list(dict.fromkeys([*named, "seed", *([KIND_COLUMN] if self._has_several else [])]))

    @property
    def columns_added(self) -> list[str]:
        return ["env_reward", "environments"]

    def settle_rewards(self, rewards: Sequence[Reward]) -> list[Reward]:
        """Each class with `get_reward` adds a reward of its name and of weight 1, as in TRL."""
        settled = list(rewards)
        for owner in dict.fromkeys(self._classes.values()):
            if not hasattr(owner, "get_reward"):
                if self._has_several and not rewards:
                    warn(f"{owner.__name__} has no get_reward and `rewards` is empty, so its episodes teach nothing.")
                continue
            if any(reward.name == owner.__name__ for reward in settled):
                raise UserError(f"Two rewards would be named {owner.__name__}, as that class's get_reward is.")
            names = tuple(name for name, one in self._classes.items() if one is owner)
            function = partial(return_where, names=names) if self._has_several else episode_return
            settled.append(Reward(owner.__name__, function))
        return settled

    def rewards_for(self, rewards: Sequence[Reward], table: Table) -> list[Reward]:
        return [replace(reward, gets_environments=reward.can_take_environments) for reward in rewards]

    def settle_data(self, data: Data, has_rows: bool) -> Data:
        """`reset` may give the whole prompt, so a row needs none, and one factory needs no rows at all."""
        if has_rows:
            return data.model_copy(update={"prompt_optional": True})
        if self._has_several:
            raise UserError(f"A dict of environment factories needs data, whose column {KIND_COLUMN!r} chooses one.")
        return data.model_copy(update={"prompt_optional": True, "path": BLANK})

    def check_runs_on_ray(self, rewards: Sequence[Reward]) -> None:
        for name, given in self._given.items():
            if uses_signals(self._classes[name], given if isinstance(given, str) else None):
                raise UserError(
                    f"The environment {self._classes[name].__name__} uses signals. On a Ray worker it would run on a "
                    "thread that has none. Set rollout.ray.workers to 0."
                )
        check_readers_use_no_signals(rewards)

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        """Each prompt presents the tools of its row's kind. A task's columns have the row's prompt too, for `reset`."""
        self._prepare(tokenizer, data)
        if limit:
            self._max_prompt_length = min(limit, data.max_prompt_length or DEFAULT_MAX_CONTEXT)
        tasks = []
        for name, numbers in self._rows_by_kind(table).items():
            self._check_reset(name, table)
            tasks += make_tasks(table.subset(numbers), data, tokenizer, limit, self._kinds[name].schemas, encoder)
        check_prompts(tasks, table)
        return [
            replace(task, columns={"prompt": table.rows[task.prompt_id][table.prompt_column], **task.columns})
            for task in sorted(tasks, key=lambda task: task.prompt_id)
        ]

    def _make_kind(self, given: Any) -> EnvironmentKind:
        factory = given
        if isinstance(given, str):
            _, code = find_function(given, "episodes.environment_factory")
            factory = partial(call_imported, given, code)
        try:
            environment = factory()
        except Exception as error:
            raise UserError(f"environment_factory must make an environment from no arguments. {brief(error)}") from None
        title = type(environment).__name__
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"The environment {title} has no method `reset`.")
        methods = tool_methods(environment)
        for name in methods.keys() & self._tools.keys():
            raise UserError(f"A tool and a method of {title} are both named {name}, so the policy could call only one.")
        try:
            schemas = [schema_of(method) for method in methods.values()]
        except UserError as error:
            raise UserError(
                f"{error} Each method of {title} is a tool, but for reset, get_reward and those that start with `_`."
            ) from None
        return EnvironmentKind(factory, [*self.schemas, *schemas], idle=[environment])

    def _rows_by_kind(self, table: Table) -> dict[str | None, list[int]]:
        if self._has_several and KIND_COLUMN not in table.columns:
            raise UserError(
                f"With a dict of environment factories, each row names one in the column {KIND_COLUMN!r}. "
                f"{table.name} has only: {', '.join(table.columns):.1000}."
            )
        numbers: dict[str | None, list[int]] = {}
        for number, row in table.rows.items():
            name = kind_of(row, self._kinds)
            if name not in list(self._kinds):  # a list, since the cell may have no hash
                raise UserError(
                    f"{table.place(number)}: {KIND_COLUMN!r} is {name!r:.40}, and must name one of the environments: "
                    f"{', '.join(map(str, self._kinds))}."
                )
            numbers.setdefault(name, []).append(number)
        return numbers

    def _check_reset(self, name: str | None, table: Table) -> None:
        given = {"prompt", *table.columns} - ({KIND_COLUMN} if self._has_several else set())
        for parameter, is_required in self._reset_parameters[name].items():
            if is_required and parameter not in given:
                raise UserError(
                    f"{self._classes[name].__name__}.reset needs {parameter!r}, and from {table.name} it can get "
                    f"only: {', '.join(sorted(given))}."
                )

    def _check_template(self, tokenizer: Any) -> None:
        for kind in self._kinds.values():
            Template(tokenizer, stop_ids=(), tools=kind.schemas, variables=self._template_variables)


def _make_agent(
    context: AgentContext,
    config: EpisodesConfig,
    kinds: Mapping[str | None, EnvironmentKind],
    tools: Mapping[str, Tool],
    observations: ObservationEncoder,
    template_variables: Mapping[str, Any],
    max_prompt_length: int | None,
) -> Agent:
    runner = ToolRunner(context, tools, config.timeout)
    responder = ToolEnvironments(context, config, kinds, runner, observations, template_variables, max_prompt_length)
    return ToolAgent(context, config, responder, observations, tools.values())


def _named_parameters(method: Callable[..., Any]) -> dict[str, bool]:
    """Each with whether it is required."""
    parameters = inspect.signature(method).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    return {one.name: one.default is one.empty for one in named}
