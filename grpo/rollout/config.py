from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from grpo.runtime.config import Section


class RolloutConfig(Section):
    engine: Literal["auto", "local"] = "auto"
    """What generates responses. `local`, the built-in engine, is the only one, and `auto` takes it."""
    group_size: int = Field(default=8, ge=2)
    """Responses per prompt (G)."""
    prompts_per_step: PositiveInt = 4
    """Groups in each step's batch."""
    max_completion_length: PositiveInt = 512
    """The most tokens in a response."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in sampling and in training alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Samples from the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Samples from this many of the likeliest tokens; 0: from all."""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Tokens that end a response, beside the model's own."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Text that ends a response. It stays in the response."""
    max_staleness: Literal["auto"] | NonNegativeInt = "auto"
    """The most versions by which a group may lag the learner. The local engine never lags, and `auto` is 0."""
    memory_gb: PositiveFloat | None = None
    """GiB for the local engine's cache and logits. Default: 1 on a CPU, half of what is free on a GPU."""
    num_generations_eval: PositiveInt = 1
    """Responses per held-out prompt."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature for held-out prompts; 0 is greedy. Default: `temperature`."""
