"""The settings of a curriculum: the `curriculum` section of GRPO and of SAC, and a behaviour of the `TaskManager`."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from grpo.runtime.config import Section

# With one of these changed, a checkpoint's results would be about other tasks.
FIXED_ON_RESUME = ("curriculum.sampler", "curriculum.parameters", "curriculum.generator")


class ParameterRange(Section):
    """The values that one parameter of a task can take."""

    min_value: float = Field(ge=-1e15, le=1e15)
    """The lowest value."""
    max_value: float = Field(ge=-1e15, le=1e15)
    """The highest value."""
    integer: bool = False
    """Whether it takes only whole numbers."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.min_value > self.max_value:
            raise ValueError(f"min_value {self.min_value:g} is above max_value {self.max_value:g}")
        if self.integer and not (self.min_value.is_integer() and self.max_value.is_integer()):
            raise ValueError("an integer's min_value and max_value must be whole numbers")
        return self


class ActiveLearningSettings(Section):
    """The settings of the active sampler."""

    warmup_steps: NonNegativeInt = 5
    """Rounds of uniform tasks before the model is used."""
    capacity: int = Field(default=256, ge=2, le=4096)
    """How many of the newest tasks the model is fitted to. The time of a fit grows with its cube."""
    num_mc: PositiveInt = 128
    """Samples from the model that score a batch."""
    beta: NonNegativeFloat = 1.0
    """The weight of an uncertain gain, as in an upper confidence bound."""
    raw_samples: PositiveInt = 64
    """Random batches that are scored first."""
    num_restarts: PositiveInt = 2
    """How many of those are then improved."""

    @model_validator(mode="after")
    def _check_restarts(self) -> Self:
        if self.num_restarts > self.raw_samples:
            raise ValueError("num_restarts is more than raw_samples, from which they are taken")
        return self


class LearnabilitySettings(Section):
    """The settings of the learnability sampler."""

    capacity: int = Field(default=64, ge=1, le=4096)
    """How many of the newest tasks a success rate is estimated from."""
    bandwidth: PositiveFloat = 0.1
    """How far a result counts for other tasks, as a share of each parameter's range."""


class TaskSettings(Section):
    """The parameters of one family of tasks, and how its tasks are chosen."""

    sampler: Literal["uniform", "learnability", "active"] = "uniform"
    """How tasks are chosen. If it is left out, a section `active_learning` or `learnability` chooses its own."""
    parameters: dict[str, ParameterRange] = Field(default_factory=dict)
    """Each parameter's name, with its `min_value` and `max_value`."""
    num_batch: PositiveInt = 1
    """Tasks in a round, after which the sampler learns from their results."""
    num_repeat: PositiveInt = 1
    """How often each task is given. Its results are averaged."""
    exploration: float = Field(default=0.2, ge=0, le=1)
    """The share of tasks that are uniform, whatever the sampler prefers."""
    active_learning: ActiveLearningSettings = Field(default_factory=ActiveLearningSettings)
    """For the active sampler."""
    learnability: LearnabilitySettings = Field(default_factory=LearnabilitySettings)
    """For the learnability sampler."""

    @model_validator(mode="before")
    @classmethod
    def _sampler_from_section(cls, given: Any) -> Any:
        """Where no `sampler` is named, takes the one whose section is given."""
        if not isinstance(given, Mapping):
            return given
        stated = {str(key).strip().lower().replace("-", "_") for key, value in given.items() if value is not None}
        samplers = [name for name in ("active_learning", "learnability") if name in stated]
        if "sampler" in stated or not samplers:
            return given
        if len(samplers) > 1:
            raise ValueError("with both active_learning and learnability, say which is the sampler")
        return {**given, "sampler": samplers[0].removesuffix("_learning")}

    @model_validator(mode="after")
    def _check_capacity(self) -> Self:
        if self.sampler == "active" and self.active_learning.capacity < 2 * self.num_batch:
            raise ValueError("active_learning.capacity must hold two rounds of num_batch tasks, to see a gain")
        return self


class CurriculumConfig(TaskSettings):
    """What the `curriculum` sections of GRPO and of SAC share."""

    num_batch: PositiveInt = 8
    """Tasks in a round, after which the sampler learns from their results."""


class PromptCurriculumConfig(CurriculumConfig):
    """How GRPO chooses its prompts."""

    parameters: dict[str, ParameterRange] = Field(default_factory=dict)
    """Numeric columns of the data, or the generator's keywords, each with its `min_value` and `max_value`."""
    generator: str | None = None
    """In place of `data.path`: makes a row from `seed` and the parameters; `module:function` or `file.py:function`."""

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.generator and not self.parameters:
            raise ValueError("a generator needs parameters")
        if self.sampler == "active" and not self.parameters:
            raise ValueError("the active sampler needs parameters")
        if self.generator and "seed" in self.parameters:
            raise ValueError("a generator is given its own seed, so no parameter can have that name")
        return self


class ControlCurriculumConfig(CurriculumConfig):
    """How SAC chooses the task of each episode."""

    parameters: dict[str, ParameterRange] = Field(default_factory=dict)
    """What is set on an environment at each reset, each with its `min_value` and `max_value`."""
    fit_steps: PositiveInt = 200
    """Iterations for which training goes on while the active sampler is fitted. It then waits, if it must."""

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if not self.parameters and self.sampler != "uniform":
            raise ValueError(f"the {self.sampler} sampler needs parameters")
        return self
