"""Chooses a run's agent from the `episodes` settings."""

from collections.abc import Sequence
from typing import Any

from grpo.envs.config import EpisodesConfig
from grpo.rollout.agents.endpoint.plan import EndpointPlan
from grpo.rollout.agents.environment_plan import EnvironmentPlan
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.agents.tool_environment_plan import ToolEnvironmentPlan
from grpo.rollout.agents.tool_plan import ToolPlan
from grpo.runtime.errors import UserError


def plan_agent(
    config: EpisodesConfig,
    env_factory: Any = None,
    tools: Sequence[Any] | None = None,
    environment_factory: Any = None,
    agent: Any = None,
) -> AgentPlan:
    """The plan for whatever replies to the policy. The other arguments are from Python, in place of their settings."""
    tools = tools or config.tools
    env_factory = env_factory or config.env
    if environment_factory is None:
        environment_factory = config.environment_factory
    agent = config.agent if agent is None else agent
    if agent is not None:
        if tools or env_factory or environment_factory is not None or config.scenario or config.columns:
            raise UserError(
                "An agent brings its own environment and tools, and gets the columns that it names. "
                "Leave out episodes.env, environment_factory, tools, scenario and columns."
            )
        return EndpointPlan(config, agent)
    if config.max_context_length:
        raise UserError("episodes.max_context_length is for episodes.agent. Set rollout.max_completion_length.")
    if environment_factory is not None:
        if env_factory:
            raise UserError("Give either an environment with `step` (env) or one in TRL's form (environment_factory).")
        return ToolEnvironmentPlan(config, tools, environment_factory)
    if env_factory:
        return EnvironmentPlan(config, tools, env_factory)
    if tools:
        return ToolPlan(config, tools)
    if config != EpisodesConfig():
        raise UserError(
            "The settings under `episodes` need episodes.env or episodes.tools, an environment_factory or an agent."
        )
    return AgentPlan(config)
