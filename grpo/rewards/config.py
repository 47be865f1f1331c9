from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from grpo.runtime.config import Section


class RewardConfig(Section):
    function: str
    """`module:function` or `file.py:function`. A reward with no other setting can be just this string."""
    weight: float = 1.0
    """Its factor in the total reward."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further keywords to call it with."""
    name: str | None = None
    """Its name in the logs. Default: the function's."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given


class ScoringConfig(Section):
    timeout: PositiveFloat = Field(default=60.0, le=1e6)
    """Seconds that one function may take over one group. Past that, the group's rewards are missing."""
    workers: NonNegativeInt | None = None
    """Processes that run rewards. Default: one per core, up to 8. 0: threads of the trainer's own process."""
