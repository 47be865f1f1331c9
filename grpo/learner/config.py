"""The settings of the optimizer. Imports nothing heavy, so that `--help` is instant."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from grpo.runtime.config import Section

FULL_LEARNING_RATE = 1e-6
LORA_LEARNING_RATE = 1e-5


class OptimConfig(Section):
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
