"""The settings of a run that trains a language model. Imports nothing heavy, so that `--help` is instant."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from grpo.algorithms.config import LossConfig
from grpo.curriculum.config import FIXED_ON_RESUME, PromptCurriculumConfig
from grpo.data.config import DataConfig
from grpo.envs.config import EpisodesConfig, without_default_reward
from grpo.learner.config import OptimConfig
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rollout.config import RolloutConfig
from grpo.runtime.config import Section, Trackers, explained, validate

_MAX_RESPONSES_PER_STEP = 1_000_000
# For each setting in steps: the setting that can stand in its place, and the value that turns that one off.
IN_PLACE_OF_STEPS = {
    "max_steps": ("num_train_epochs", None),
    "save_steps": ("save_strategy", "steps"),
    "eval_steps": ("eval_strategy", "steps"),
}


class TrainingConfig(Section):
    """The settings that `grpo train`, `grpo sft` and `grpo train-reward` share."""

    # With one of these changed, a checkpoint's weights or its place in the data would mean something else.
    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        *("model", "seed", "loading.", "lora."),
        *("optim.optimizer", "data.shuffle_dataset"),
    )

    model: str | None = None
    """A Hub id, a folder, or a PEFT adapter's folder."""
    output_dir: str = Field(default="runs/grpo", min_length=1)
    """The run folder. One that holds a run is never overwritten."""
    seed: NonNegativeInt = 0
    """Decides the order of prompts, the responses and a new adapter's weights."""
    max_steps: PositiveInt = 100
    """Steps to train for. A step is one batch, however many updates it takes."""
    num_train_epochs: PositiveFloat | None = None
    """In place of `max_steps`: passes over the training data."""
    save_strategy: Literal["steps", "epoch", "best"] = "steps"
    """`epoch` sets `save_steps` to the steps in one. `best` saves each new best in place of `save_steps`."""
    save_steps: NonNegativeInt = 20
    """Steps between checkpoints. The last step is always saved; 0: only that."""
    save_total_limit: PositiveInt | None = None
    """How many of the newest checkpoints to keep, beside any best one. Default: all."""
    eval_strategy: Literal["steps", "epoch"] = "steps"
    """`epoch` sets `eval_steps` to the steps in one."""
    eval_steps: NonNegativeInt = 0
    """Steps between held-out evaluations, beside those before and after training; 0: only those."""
    metric_for_best_model: str = Field(default="reward", min_length=1)
    """The held-out metric that decides the best step, and when to stop early. Of a named set: NAME/METRIC."""
    greater_is_better: bool | None = None
    """Whether the best value of that metric is the highest. Default: unless its name ends in loss or kl."""
    load_best_model_at_end: bool = False
    """Keeps the checkpoint of the best evaluation during training, and makes it `final/`."""
    early_stopping_patience: PositiveInt | None = None
    """Stops after this many evaluations in a row that do not beat the best."""
    early_stopping_threshold: NonNegativeFloat = 0.0
    """By how much an evaluation must beat the best to count as better for that."""
    resume: bool = False
    """Goes on from the newest checkpoint in `output_dir`, or starts if there is none."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the policy, over fp32 master weights. `auto`: the launcher's, else bf16 where native, else fp16 on a GPU."""
    cpu_threads: PositiveInt | None = None
    """Threads for training, or an offloaded Adam, on a CPU. Default: the cores, shared out among the ranks."""
    ddp_timeout: PositiveFloat = 1800.0
    """Seconds that ranks wait for each other within an update. Generation, evaluation and saving do not count."""
    report_to: Trackers = Field(default_factory=list)
    """Trackers to log to."""
    run_name: str | None = None
    """The run's name in wandb. Default: the name of `output_dir`."""
    push_to_hub: bool = False
    """Uploads `final/` to the Hugging Face Hub when training ends."""
    hub_model_id: str | None = None
    """The repository to push to. Default: the name of `output_dir`, under your account."""
    hub_private_repo: bool | None = None
    """Whether a new repository is private. Default: as the Hub has it for that account."""
    profile_steps: list[PositiveInt] = Field(default_factory=list)
    """Steps of which PyTorch's profiler writes a trace, to `profiles/` in the run folder."""
    optim: OptimConfig = Field(default_factory=OptimConfig)
    """The update."""
    loading: LoadingConfig = Field(default_factory=LoadingConfig)
    """How the model is loaded."""
    lora: LoraConfig = Field(default_factory=LoraConfig)
    """Training an adapter instead of all weights."""

    @property
    def keeps_best(self) -> bool:
        """Whether the best step's checkpoint is written, and never pruned."""
        return self.load_best_model_at_end or self.save_strategy == "best"

    @property
    def save_interval(self) -> int:
        """The steps between the checkpoints that are saved whatever their score; 0: only the last is."""
        return 0 if self.save_strategy == "best" else self.save_steps

    @property
    def best_is_highest(self) -> bool:
        """`greater_is_better`, or its default."""
        if self.greater_is_better is None:
            return not self.metric_for_best_model.endswith(("loss", "kl"))
        return self.greater_is_better

    def checked_copy(self) -> Self:
        """A deep copy, validated again, since an assignment is not."""
        return validate(type(self), self.model_dump(warnings=False))

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning a number of steps clears the setting that stood in its place."""
        if name in IN_PLACE_OF_STEPS:
            alternative, cleared = IN_PLACE_OF_STEPS[name]
            super().__setattr__(alternative, cleared)
        super().__setattr__(name, value)

    @field_validator("metric_for_best_model")
    @classmethod
    def _spell_as_transformers(cls, name: str) -> str:
        """The log has `eval/reward`, and transformers' callbacks look for `reward` or `eval_reward`."""
        return re.sub("^eval/", "eval_", name)

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_names(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Gives a script that calls the class the same suggestions for a misspelt setting as a command gives."""
        try:
            return handler(given)
        except ValidationError as error:
            if any(problem["type"] == "extra_forbidden" for problem in error.errors()):
                raise explained(cls, error) from None
            raise


class RunConfig(TrainingConfig):
    """Trains a language model with GRPO. A section can be given as a dict."""

    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        *TrainingConfig.fixed_on_resume,
        "rollout.group_size",
        *FIXED_ON_RESUME,
    )

    num_completions_to_print: NonNegativeInt = 2
    """Sample responses to show at the first step, every tenth and the last."""
    max_logged_tokens: NonNegativeInt = 500_000
    """Tokens of each step, prompts included, that `rollouts/` keeps. Past that it keeps a sample of the groups."""
    rewards: list[RewardConfig] = Field(default_factory=lambda: [RewardConfig(function="grpo.rewards:math_answer")])
    """Functions, reward models and judges, each a string or a mapping. Default: `grpo.rewards:math_answer`."""
    reward_weights: list[float] = Field(default_factory=list)
    """A factor for each reward, in order; the way to weight functions given from Python."""
    data: DataConfig = Field(default_factory=DataConfig)
    """The prompts."""
    curriculum: PromptCurriculumConfig = Field(default_factory=PromptCurriculumConfig)
    """Which prompts come next."""
    scoring: ScoringConfig = Field(default_factory=ScoringConfig)
    """Where rewards run."""
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    """Generation."""
    episodes: EpisodesConfig = Field(default_factory=EpisodesConfig)
    """Responses of several turns, with an environment or tools."""
    loss: LossConfig = Field(default_factory=LossConfig)
    """The objective."""

    @model_validator(mode="before")
    @classmethod
    def _default_rewards(cls, given: Any) -> Any:
        return without_default_reward(given)

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.rollout.group_size * self.rollout.prompts_per_step > _MAX_RESPONSES_PER_STEP:
            raise ValueError(f"rollout.group_size x prompts_per_step is over {_MAX_RESPONSES_PER_STEP:,} responses")
        if self.optim.num_mini_batches > self.rollout.prompts_per_step:
            raise ValueError("optim.num_mini_batches is more than rollout.prompts_per_step, and groups are not split")
        return self
