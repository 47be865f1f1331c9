"""The settings of `grpo train-reward`. Imports nothing heavy, so that `--help` is instant."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from grpo.data.config import PreferenceColumns
from grpo.trainer.supervised.config import SupervisedConfig, SupervisedDataConfig, SupervisedOptimConfig

_MOST_HELD_OUT = 500


class RewardOptimConfig(SupervisedOptimConfig):
    """The update, with the learning rates of a reward model."""

    default_rates = (1e-5, 1e-4)

    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Default: 1e-5 for all weights, 1e-4 for an adapter."""


class RewardDataConfig(PreferenceColumns, SupervisedDataConfig):
    """The preference data, in any form that `grpo eval-reward` reads."""

    prompt_column: str = "prompt"
    """The column with a string or chat messages. With no `prompt`: question, instruction, input or conversations."""
    eval_size: NonNegativeInt | None = None
    """Prompts to hold out, or the most examples of a separate set. Default: a tenth, up to 500, or all of that set."""

    def default_eval_size(self, prompts: int) -> int:
        return min(prompts // 10, _MOST_HELD_OUT)


class RewardTrainingConfig(SupervisedConfig):
    """Trains a Bradley-Terry reward model on preference data."""

    model: str | None = None
    """A language model, an encoder, or a reward model to go on from: a Hub id, a folder, or a PEFT adapter's folder."""
    output_dir: str = Field(default="runs/reward", min_length=1)
    """The run folder. One that holds a run is never overwritten."""
    center_rewards_coefficient: NonNegativeFloat = 0.0
    """Adds this times the square of the sum of a pair's scores to its loss, which keeps scores around 0. Try 0.01."""
    optim: RewardOptimConfig = Field(default_factory=RewardOptimConfig)
    """The update."""
    data: RewardDataConfig = Field(default_factory=RewardDataConfig)
    """The preferences."""
