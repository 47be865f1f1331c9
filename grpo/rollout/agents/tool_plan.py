"""The plan for episodes with tools."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

from transformers.utils import get_json_schema

from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder, TextEncoder
from grpo.data.tables import Table, is_prefilled
from grpo.envs.config import EpisodesConfig
from grpo.models.source import ModelSource
from grpo.records import Task
from grpo.rollout.agents.interface import Agent, AgentContext, AgentFactory
from grpo.rollout.agents.multi_turn import MultiTurnAgent
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.agents.sessions import Responder
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_calls import Schemas
from grpo.rollout.agents.tool_process import Tool
from grpo.rollout.agents.tool_runner import ToolRunner
from grpo.rollout.agents.tools import Chain, ToolAgent, Tools
from grpo.rollout.encoders import encoder_of
from grpo.runtime.errors import UserError, brief

ResponderFactory = Callable[[AgentContext, Template, ObservationEncoder], Responder]


class ToolPlan(AgentPlan):
    """Episodes that go through the chat template, with `tools`: functions, or the settings' names for them.

    A subclass puts an environment behind the tools, of which there may then be none.
    """

    def __init__(self, config: EpisodesConfig, tools: Sequence[Any]) -> None:
        super().__init__(config)
        found = [Tool.find(given) for given in tools]
        self.schemas = [schema_of(tool.function) for tool in found]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, found, strict=True)}
        if len(self._tools) < len(found):
            raise UserError("Two tools have the same name, so the policy could call only one.")
        self._encoder: Encoder = TextEncoder(tokenizer=None)  # until `for_model`
        self._max_image_pixels = DataConfig().max_image_pixels  # until `make_tasks`

    def for_model(self, source: ModelSource) -> Self:
        plan = copy(self)
        plan._encoder = encoder_of(source)
        return plan

    def agent_factory(self) -> AgentFactory:
        return partial(
            _make_agent,
            config=self._config,
            tools=self._tools,
            schemas=self.schemas,
            template_variables=self._template_variables,
            observations=self._observations,
            results_as_text=self._results_as_text,
            make_environment=self._environment_behind_tools(),
        )

    @property
    def user_code(self) -> dict[str, Any]:
        return {f"The tool {name}": tool for name, tool in self._tools.items()}

    def make_tasks(
        self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None, encoder: Encoder | None = None
    ) -> list[Task]:
        for name in self._config.columns:
            if name not in table.columns:
                raise UserError(f"episodes.columns: {table.name} has no {name!r}. It has: {', '.join(table.columns)}.")
        tasks = super().make_tasks(table, data, tokenizer, limit, encoder)
        check_prompts(tasks, table)
        return tasks

    @property
    def _observations(self) -> ObservationEncoder:
        return ObservationEncoder(self._encoder, self._max_image_pixels)

    def _prepare(self, tokenizer: Any, data: DataConfig) -> None:
        super()._prepare(tokenizer, data)
        self._max_image_pixels = data.max_image_pixels

    def _environment_behind_tools(self) -> ResponderFactory | None:
        return None

    def _check_template(self, tokenizer: Any) -> None:
        Template(tokenizer, stop_ids=(), tools=self.schemas, variables=self._template_variables)


def _make_agent(
    context: AgentContext,
    config: EpisodesConfig,
    tools: Mapping[str, Tool],
    schemas: Schemas,
    template_variables: Mapping[str, Any],
    observations: ObservationEncoder,
    results_as_text: bool,
    make_environment: ResponderFactory | None,
) -> Agent:
    template = Template(context.tokenizer, context.stop_ids, schemas, template_variables)
    environment = make_environment(context, template, observations) if make_environment else None
    if environment and not tools:
        return MultiTurnAgent(context, config, environment, observations)
    calls = Tools(template, ToolRunner(context, tools, config.timeout, results_as_text))
    responder: Responder = Chain(calls, environment) if environment else calls
    return ToolAgent(context, config, responder, observations, tools.values())


def check_prompts(tasks: Sequence[Task], table: Table) -> None:
    """Refuses prompts from which no episode of several turns can start."""
    if any(isinstance(task.prompt, str) for task in tasks):
        raise UserError("Episodes of several turns go through the chat template, so data.chat cannot be false.")
    if any(is_prefilled(task.prompt) for task in tasks):
        raise UserError(
            "Episodes of several turns cannot start from a prefilled turn. "
            f"Leave out data.prefill, and end no prompt in {table.name} with the assistant's turn."
        )


def schema_of(tool: Callable[..., Any]) -> dict[str, Any]:
    """The JSON schema by which a chat template presents a tool."""
    try:
        return get_json_schema(tool)
    except Exception as error:  # its own two kinds, and whatever an odd callable causes
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)} needs type hints, and a docstring with a line for each "
            f"argument under `Args:`. {brief(error)}"
        ) from None
