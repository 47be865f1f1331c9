"""The settings of episodes: their environment, tools or agent, and their limits."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from grpo.runtime.config import Section


class EpisodesConfig(Section):
    env: str | None = None
    """What makes a text environment from a scenario and a seed, as `module:name` or `file.py:name`."""
    environment_factory: str | dict[str, str] | None = None
    """In place of `env`: a class in TRL's form, whose methods are tools. Or several, by each row's `environment`."""
    tools: list[str] = Field(default_factory=list)
    """Functions that the policy may call, each as `module:function` or `file.py:function`."""
    agent: str | None = None
    """A program of yours that calls the policy through an OpenAI client, as `module:function` or `file.py:function`."""
    scenario: str = ""
    """Given to `env`."""
    columns: list[str] = Field(default_factory=list)
    """Data columns to give the environment's `reset` as keywords."""
    images: bool | None = None
    """Loads the vision tower even if no row has an image. Default: with `agent` or `environment_factory`."""
    max_turns: PositiveInt = 8
    """The most turns that the policy gets, or calls that `agent` may make."""
    max_turn_length: PositiveInt | None = None
    """The most tokens in one of them. `rollout.max_completion_length` bounds the whole episode."""
    max_context_length: PositiveInt | None = None
    """The most tokens in a call of `agent`, with its reply. Default: the model's context, up to 32,768."""
    max_seconds: PositiveFloat | None = None
    """An episode that has run this long gets no further turn."""
    timeout: PositiveFloat = Field(default=60.0, le=1e6)
    """Seconds for one call of a tool or of the environment, or between two calls of `agent`."""
    pool_size: PositiveInt | None = None
    """Episodes that run at once, on each Ray worker if there are any. Default: 256, or with `processes` 8."""
    processes: bool = False
    """Gives each environment or agent a process of its own, which can crash, or be killed at `timeout`."""

    @property
    def episodes_at_once(self) -> int:
        return self.pool_size or (8 if self.processes else 256)

    @property
    def may_score_itself(self) -> bool:
        """Whether an episode can have a reward though `rewards` lists none."""
        return bool(self.agent or self.environment_factory)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.env and self.environment_factory:
            raise ValueError("give either env or environment_factory")
        return self


def without_default_reward(settings: Any) -> Any:
    """A command's settings as given. An agent or an `environment_factory` may score itself, so `rewards` is []."""
    episodes = settings.get("episodes") if isinstance(settings, dict) else None
    given = dict(episodes) if isinstance(episodes, dict | EpisodesConfig) else {}
    return {"rewards": [], **settings} if given.get("environment_factory") or given.get("agent") else settings
