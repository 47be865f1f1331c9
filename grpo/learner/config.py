"""The settings that a learner reads. Imports nothing heavy, so that `--help` is instant."""

import math
from typing import Any, ClassVar, Literal, Protocol

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from grpo.models.config import LoadingConfig, LoraConfig
from grpo.rollout.config import RolloutConfig
from grpo.runtime.config import Section
from grpo.runtime.errors import UserError


class OptimConfig(Section):
    default_rates: ClassVar[tuple[float, float]] = (1e-6, 1e-5)  # for all weights, and for an adapter

    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps the moments in 8 bits, through bitsandbytes."""
    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Default: 1e-6 for all weights, 1e-5 for an adapter."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up, reaching 0 at `max_steps`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0."""
    warmup_ratio: float | None = Field(default=None, ge=0, le=1)
    """In place of `warmup_steps`: their share of `max_steps`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, applied to matrices only."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """AdamW's decay of the mean gradient."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's guard against division by zero."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is scaled down to this norm; 0: never."""
    num_iterations: PositiveInt = 1
    """Passes over each step's batch."""
    num_mini_batches: PositiveInt = 1
    """Updates in each pass, each on its share of the groups."""
    tokens_per_micro_batch: Literal["auto"] | PositiveInt = "auto"
    """Tokens in one forward pass, a shared prefix counted once. It changes memory and speed, not the gradient."""
    activation_checkpointing: bool = False
    """Recomputes each layer in the backward pass, to save memory."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "warmup_steps":  # the last word wins
            self.warmup_ratio = None
        super().__setattr__(name, value)

    def peak_rate(self, is_adapter: bool) -> float:
        """`learning_rate`, or its default."""
        if self.learning_rate is not None:
            return self.learning_rate
        for_all_weights, for_adapter = self.default_rates
        return for_adapter if is_adapter else for_all_weights

    def warmup_length(self, max_steps: int) -> int:
        """In steps, however it was given."""
        if self.warmup_ratio is None:
            return self.warmup_steps
        return math.ceil(self.warmup_ratio * max_steps)

    def rate_factor(self, steps_done: int, max_steps: int) -> float:
        """The share of the peak rate that the schedule gives the next step."""
        warmup = self.warmup_length(max_steps)
        if steps_done < warmup:
            return steps_done / warmup
        if self.lr_scheduler_type == "constant":
            return 1.0
        if steps_done >= max_steps:
            raise UserError(
                f"The {self.lr_scheduler_type} schedule has reached a rate of 0. Raise max_steps = {max_steps}."
            )
        progress = (steps_done - warmup) / (max_steps - warmup)
        if self.lr_scheduler_type == "linear":
            return 1 - progress
        return (1 + math.cos(math.pi * progress)) / 2


class LearnerSettings(Protocol):
    """The part of a run's settings that a learner reads. Every training command's config has it."""

    seed: int
    max_steps: int
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    cpu_threads: int | None
    ddp_timeout: float
    loading: LoadingConfig
    lora: LoraConfig

    @property
    def optim(self) -> OptimConfig: ...

    @property
    def rollout(self) -> RolloutConfig:
        """The temperature of its log-probs, and how it samples."""

    @property
    def data(self) -> Section:
        """A `DataConfig` says how a prompt to sample from becomes ids. With another, the defaults of that do."""

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...
