"""Turns the settings that are given in epochs, or as a share of the run, into steps."""

import math

from grpo.runtime.errors import UserError
from grpo.trainer.config import RunConfig, TrainingConfig


def resolve_schedule(config: RunConfig, prompts: int | None) -> None:
    """For GRPO. As in TRL, an epoch is whole steps, and the prompts left over start the next."""
    count_in_steps(config, None if prompts is None else max(1, prompts // config.rollout.prompts_per_step))


def count_in_steps(config: TrainingConfig, steps_per_epoch: int | None) -> None:
    """Assigning the steps clears what stood in their place. `steps_per_epoch` is None for data with no end."""

    def steps_in(epochs: float, setting: str) -> int:
        if steps_per_epoch is None:
            raise UserError(f"{setting} counts epochs, which streamed or generated prompts do not have. Give steps.")
        return math.ceil(epochs * steps_per_epoch)

    if config.num_train_epochs:
        config.max_steps = steps_in(config.num_train_epochs, "num_train_epochs")
    if config.save_strategy == "epoch":
        config.save_steps = steps_in(1, "save_strategy")
    if config.eval_strategy == "epoch":
        config.eval_steps = steps_in(1, "eval_strategy")
    config.optim.warmup_steps = config.optim.warmup_length(config.max_steps)
