from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from grpo.runtime.config import Section


class LossConfig(Section):
    type: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """The objective."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL term towards the starting policy."""
    epsilon: PositiveFloat = 0.2
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: PositiveFloat | None = None
    """The ratio is clipped above at 1 + epsilon_high. Default: `epsilon`."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    scale_rewards: Literal["group", "none"] = "group"
    """Whether advantages are divided by the group's standard deviation."""
    reward_std: Literal["population", "sample"] = "population"
    """That deviation: `population` (n, + 1e-8), or TRL's `sample` (n - 1, + 1e-4)."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The most that the weight old / sampler can be."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"true": "group", "false": "none", "none": "none"}.get(str(given).lower(), given)
