"""The settings of `grpo eval` and `grpo eval-reward`. Imports nothing heavy, so that `--help` is instant."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from grpo.data.config import EvalDataConfig, PreferenceConfig
from grpo.envs.config import EpisodesConfig, without_default_reward
from grpo.rewards.config import ClassifierConfig, RewardConfig, ScoringConfig
from grpo.rollout.config import GenerationConfig, RolloutConfig
from grpo.runtime.config import Section


class SamplingConfig(GenerationConfig):
    """How the policy that is measured writes its responses."""

    temperature: NonNegativeFloat = 1.0
    """Divides the logits; 0 is greedy."""
    group_size: PositiveInt = 8
    """Responses per prompt."""

    def as_in_training(self) -> RolloutConfig:
        """These settings as training's, from which vLLM is set up. Its check of the weights needs a temperature."""
        shared = {name: getattr(self, name) for name in GenerationConfig.model_fields}
        return RolloutConfig.model_validate(shared | {"temperature": self.temperature or 1.0})


class Evaluation(Section):
    """The settings that `grpo eval` and `grpo eval-reward` share."""

    output_dir: str = Field(default="runs/eval", min_length=1)
    """Where the results go. A folder that holds another evaluation, or a run, is refused."""
    resume: bool = True
    """Goes on with this same evaluation, if `output_dir` holds part of it. With false, such a folder is refused."""
    seed: NonNegativeInt = 0
    """Decides the sampled responses."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """For policies and reward models. `auto` takes bf16 where the hardware has it, else fp16 on a GPU."""
    trust_remote_code: bool = False
    """Runs the Python code that a policy or its tokenizer comes with, whatever its run's own settings say."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings for a policy's image processor. Default: its run's `loading.processor_kwargs`, for a baseline too."""
    scoring: ScoringConfig = Field(default_factory=ScoringConfig)
    """Where reward functions run."""
    rollout: SamplingConfig = Field(default_factory=SamplingConfig)
    """How a policy is sampled."""


class EvalConfig(Evaluation):
    """Measures a policy's mean reward and pass@k. --config also takes the settings of a training run."""

    model: str
    """A Hub id, a model's or adapter's folder, a checkpoint such as RUN/checkpoints/step-20, or a run folder."""
    baseline: str | None = None
    """A second policy, to compare with on the same prompts."""
    run: str | None = None
    """The training run whose held-out rows are measured, where `data` is that run's. Default: the run of `model`."""
    rewards: list[RewardConfig] = Field(default_factory=lambda: [RewardConfig(function="grpo.rewards:math_answer")])
    """As in training. Default: `grpo.rewards:math_answer`."""
    reward_weights: list[float] = Field(default_factory=list)
    """A factor for each reward, in order."""
    k: list[PositiveInt] = Field(default_factory=list)
    """The k of each pass@k. Default: powers of two, and `rollout.group_size`."""
    pass_threshold: float = 1.0
    """The least reward that passes."""
    pass_reward: str | None = None
    """The name of the reward whose unweighted score decides a pass. Default: the total."""
    episodes: EpisodesConfig = Field(default_factory=EpisodesConfig)
    """Responses of several turns, with an environment or tools."""
    data: EvalDataConfig = Field(default_factory=EvalDataConfig)
    """The prompts."""

    @model_validator(mode="before")
    @classmethod
    def _default_rewards(cls, given: Any) -> Any:
        return without_default_reward(given)

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if not self.rewards and not self.episodes.may_score_itself:
            raise ValueError(
                "rewards: List should have at least 1 item, unless an agent or environment_factory gives one"
            )
        return self

    @model_validator(mode="after")
    def _check_k(self) -> Self:
        if max(self.k, default=1) > self.rollout.group_size:
            raise ValueError(f"pass@{max(self.k)} needs that many responses to a prompt: raise rollout.group_size")
        return self


class EvalRewardConfig(Evaluation):
    """Measures how well a reward ranks responses: against preference data, or against a trusted reward."""

    output_dir: str = Field(default="runs/eval-reward", min_length=1)
    """Where the results go. A folder that holds another evaluation, or a run, is refused."""
    model: str | None = None
    """The reward model to measure: short for `classifier.model`."""
    rewards: list[RewardConfig] = Field(default_factory=list)
    """In place of `model`: any reward, as in training. Of several, the weighted sum is measured, and each alone."""
    compare: list[RewardConfig] = Field(default_factory=list)
    """Other rewards to measure on the same examples, such as `grpo.rewards:length`."""
    trusted: list[RewardConfig] = Field(default_factory=list)
    """With `rollouts` or `policy`: the rewards whose weighted sum is taken as the truth."""
    rollouts: str | None = None
    """The folder of a training run or of `grpo eval`, whose groups are ranked. `data` defaults to that run's."""
    policy: str | None = None
    """A policy whose responses to the prompts in `data` are ranked."""
    tokenizer: str | None = None
    """Makes `completion_ids` of preference data, for a function that reads them."""
    classifier: ClassifierConfig = Field(default_factory=ClassifierConfig)
    """How `model` scores."""
    data: PreferenceConfig = Field(default_factory=PreferenceConfig)
    """The preferences, or the prompts for `policy`."""

    @property
    def measured(self) -> list[RewardConfig]:
        """The rewards whose weighted sum is measured: `rewards`, or else the one reward model."""
        model = self.model or self.classifier.model
        return self.rewards or [RewardConfig(classifier=self.classifier.model_copy(update={"model": model}))]

    @model_validator(mode="after")
    def _check_what_is_measured(self) -> Self:
        given = [one for one in (self.model, self.classifier.model, self.rewards) if one]
        if len(given) != 1:
            raise ValueError("give the reward to measure in either `model` or `rewards`, and any others in `compare`")
        if self.rewards and self.classifier != ClassifierConfig():
            raise ValueError("`classifier` is for `model`. In `rewards`, each reward has its own")
        if self.rollouts and self.policy:
            raise ValueError("give either `rollouts` or `policy`")
        if bool(self.trusted) != bool(self.rollouts or self.policy):
            raise ValueError("groups from `rollouts` or `policy` are ranked against a `trusted` reward: give both")
        if self.policy and self.rollout.group_size < 2:
            raise ValueError("a group of one has no ranking: raise rollout.group_size")
        if not self.policy and (self.rollout != SamplingConfig() or self.data.max_prompt_length):
            raise ValueError("`rollout` and data.max_prompt_length are for sampling a `policy`")
        return self
