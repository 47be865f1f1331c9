from pydantic import Field, NonNegativeInt, PositiveInt

from grpo.runtime.config import Section


class LoadingConfig(Section):
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """The rank of a new adapter; 0 trains all weights. A `model` that is an adapter goes on training as it is."""
    alpha: PositiveInt | None = None
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    target_modules: list[str] = Field(default_factory=list)
    """The modules to adapt. Default: every linear layer but the head."""
