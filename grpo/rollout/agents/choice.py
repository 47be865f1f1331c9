"""Chooses a run's agent from the `episodes` settings."""

from collections.abc import Sequence
from typing import Any

from grpo.envs.config import EpisodesConfig
from grpo.rollout.agents.environment_plan import EnvironmentPlan
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.agents.tool_environment_plan import ToolEnvironmentPlan
from grpo.rollout.agents.tool_plan import ToolPlan
from grpo.runtime.errors import UserError


def plan_agent(
    config: EpisodesConfig, env_factory: Any = None, tools: Sequence[Any] | None = None, environment_factory: Any = None
) -> AgentPlan:
    """The plan for whatever replies to the policy. The other arguments are from Python, in place of their settings."""
    tools = tools or config.tools
    env_factory = env_factory or config.env
    if environment_factory is None:
        environment_factory = config.environment_factory
    if environment_factory is not None:
        if env_factory:
            raise UserError("Give either an environment with `step` (env) or one in TRL's form (environment_factory).")
        return ToolEnvironmentPlan(config, tools, environment_factory)
    if env_factory:
        return EnvironmentPlan(config, tools, env_factory)
    if tools:
        return ToolPlan(config, tools)
    if config != EpisodesConfig():
        raise UserError("The settings under `episodes` need episodes.env or episodes.tools, or an environment_factory.")
    return AgentPlan(config)
