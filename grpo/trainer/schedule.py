"""Turns the settings that are given in epochs, or as a share of the run, into steps."""

import math

from grpo.runtime.errors import UserError
from grpo.trainer.config import GRPOConfig


def resolve_schedule(config: GRPOConfig, prompts: int | None) -> None:
    """Afterwards `config` states steps alone. `prompts` is None for data with no end."""

    def steps_in(epochs: float, setting: str) -> int:
        if prompts is None:
            raise UserError(f"{setting} counts epochs, which streamed or generated prompts do not have. Give steps.")
        # As in TRL, an epoch is whole steps. The prompts left over start the next.
        return math.ceil(epochs * max(1, prompts // config.rollout.prompts_per_step))

    if config.num_train_epochs:
        config.max_steps, config.num_train_epochs = steps_in(config.num_train_epochs, "num_train_epochs"), None
    if config.save_strategy == "epoch":
        config.save_steps, config.save_strategy = steps_in(1, "save_strategy"), "steps"
    if config.eval_strategy == "epoch":
        config.eval_steps, config.eval_strategy = steps_in(1, "eval_strategy"), "steps"
    if (optim := config.optim).warmup_ratio is not None:
        optim.warmup_steps, optim.warmup_ratio = math.ceil(optim.warmup_ratio * config.max_steps), None
