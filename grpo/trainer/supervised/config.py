"""The settings that `grpo sft` and `grpo train-reward` share. Imports nothing heavy, so that `--help` is instant."""

from typing import ClassVar, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from grpo.data.config import UNNAMED, HeldOutPaths
from grpo.learner.config import OptimConfig
from grpo.rollout.config import RolloutConfig
from grpo.runtime.config import Section
from grpo.trainer.config import TrainingConfig


class SupervisedOptimConfig(OptimConfig):
    """The update. A step on a fixed data set has only one."""

    default_rates = (2e-5, 1e-4)

    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Default: 2e-5 for all weights, 1e-4 for an adapter."""
    num_iterations: PositiveInt = 1
    """Always 1. For more passes, set `num_train_epochs`."""
    num_mini_batches: PositiveInt = 1
    """Always 1. For more updates, lower `batch_size`."""

    @field_validator("num_iterations", "num_mini_batches")
    @classmethod
    def _check_one_update(cls, given: int, info: ValidationInfo) -> int:
        if given != 1:
            raise ValueError(
                f"{info.field_name} is for GRPO. Here a step is one update: set num_train_epochs or batch_size"
            )
        return given


class SupervisedDataConfig(Section):
    """Where the rows are, and which are held out."""

    path: str | None = None
    """A Hub id; a JSONL, JSON, CSV, TSV or Parquet file; or a folder or glob of them."""
    subset: str | None = None
    """The subset (config name) of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set or a folder to train on."""
    max_length: PositiveInt | None = None
    """Longer examples, in tokens, are counted and left out. Default: the model's context."""
    shuffle_dataset: bool = True
    """Whether each epoch takes the examples in a new order."""
    eval_path: HeldOutPaths = None
    """The held-out set, in any form that `path` takes. Or several by name: `{easy: a.jsonl, hard: b.jsonl}`."""
    eval_split: str | None = None
    """The held-out split of the Hub data set or folder at `eval_path`, or else at `path`."""
    eval_size: NonNegativeInt | None = None
    """Prompts to hold out of the training data; with a separate held-out set, the most of its prompts. 0: none."""

    @property
    def held_out_sources(self) -> dict[str, tuple[str, str]]:
        """The path and split of each held-out set that is apart from the training data. A lone set has no name."""
        if not (self.eval_path or self.eval_split):
            return {}
        paths = self.eval_path if isinstance(self.eval_path, dict) else {UNNAMED: self.eval_path or self.path or ""}
        return {
            name: (path, self.eval_split or ("test" if path == self.path else "auto")) for name, path in paths.items()
        }

    def default_eval_size(self, prompts: int) -> int:
        """How many of the training data's prompts are held out where the settings do not say."""
        return 0


class SupervisedConfig(TrainingConfig):
    """The settings of a run on a fixed data set."""

    fixed_on_resume: ClassVar[tuple[str, ...]] = (*TrainingConfig.fixed_on_resume, "batch_size")

    max_steps: PositiveInt = 100
    """Steps to train for, in place of `num_train_epochs`. A step is one update."""
    num_train_epochs: PositiveFloat | None = None
    """Passes over the training examples. Default: one, unless `max_steps` is given."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all the ranks. Memory does not depend on it."""
    metric_for_best_model: str = Field(default="loss", min_length=1)
    """The held-out metric that decides the best step, and when to stop early. Of a named set: NAME/METRIC."""
    save_steps: NonNegativeInt = 500
    """Steps between checkpoints. The last step is always saved; 0: only that."""
    optim: SupervisedOptimConfig = Field(default_factory=SupervisedOptimConfig)
    """The update."""
    data: SupervisedDataConfig = Field(default_factory=SupervisedDataConfig)
    """The examples."""

    @property
    def rollout(self) -> RolloutConfig:
        """For the learner, whose log-probs are then at temperature 1."""
        return RolloutConfig()

    @model_validator(mode="after")
    def _one_epoch_by_default(self) -> Self:
        if self.model_fields_set.isdisjoint(("max_steps", "num_train_epochs")):
            self.num_train_epochs = 1
        return self
