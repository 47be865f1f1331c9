"""The settings of SAC and of `grpo sac`. Imports nothing heavy, so that `--help` is instant."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from grpo.curriculum.config import ControlCurriculumConfig
from grpo.runtime.config import Section, Trackers


class SACConfig(Section):
    learning_rate: NonNegativeFloat = 1e-3
    """Adam's rate for the actor, the critics and the temperature."""
    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount."""
    tau: float = Field(default=0.01, gt=0, le=1)
    """How far the target critics move towards the critics at each update."""
    n_steps: PositiveInt = 1
    """Rewards in a target before it bootstraps."""
    pessimism: float = Field(default=0.5, ge=0, le=1)
    """How the twin critics are combined: from 0, their mean, to 1, their minimum."""
    batch_size: PositiveInt = 128
    """Transitions in an update, on each rank."""
    gradient_steps: PositiveInt = 1
    """Updates after each step of all the environments."""
    policy_delay: PositiveInt = 2
    """Updates of the critics for each one of the actor and the temperature."""
    buffer_size: PositiveInt = 1_000_000
    """Transitions that each rank keeps."""
    learning_starts: NonNegativeInt = 1000
    """Transitions that each rank collects before the first update."""
    random_steps: NonNegativeInt | None = None
    """Transitions that each rank collects with uniform actions. Default: five time limits' worth, up to 5,000, and
    at least `learning_starts`."""
    initial_alpha: PositiveFloat = 0.1
    """The temperature at the start."""
    target_entropy: float | None = None
    """What the temperature steers the entropy to, in nats, for actions scaled to [-1, 1]. Default: -1 a joint."""
    actor_hidden_dims: list[PositiveInt] = Field(default_factory=lambda: [128, 128], min_length=1)
    """The widths of the actor's layers. Default: 128 128."""
    critic_hidden_dims: list[PositiveInt] = Field(default_factory=lambda: [256, 256], min_length=1)
    """The widths of each critic's layers. Default: 256 256."""
    normalize_observations: bool = True
    """Standardises observations by their running mean and deviation."""
    action_low: list[float] = Field(default_factory=list)
    """The lowest action: one number, or one for each joint. Default: the action space's, or with none -1."""
    action_high: list[float] = Field(default_factory=list)
    """The highest action, likewise."""

    @model_validator(mode="before")
    @classmethod
    def _without_class_name(cls, given: Any) -> Any:
        """rsl_rl's configs name their algorithm."""
        if not isinstance(given, Mapping):
            return given
        return {key: given[key] for key in given if key != "class_name"}

    @field_validator("action_low", "action_high", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        given = given.tolist() if hasattr(given, "tolist") else given
        return [given] if isinstance(given, int | float) else given


class CollectorsConfig(Section):
    count: NonNegativeInt = 0
    """Ray actors that step environments while the learner updates; 0: the learner steps them itself."""
    max_staleness: NonNegativeInt = 63
    """Iterations by which the policy that chose an action may trail the learner that receives it."""
    address: str | None = None
    """A Ray cluster to join. Default: $RAY_ADDRESS, or one of our own on loopback."""
    cpus: PositiveInt = 1
    """Cores for each collector."""
    gpus: NonNegativeFloat = 0
    """GPUs for each collector; a fraction shares one."""
    max_restarts: NonNegativeInt = 3
    """Times in a row that a lost collector is replaced before the run saves and stops."""


class GymConfig(Section):
    """Trains SAC on a Gymnasium task. A step is one transition, counted over all environments."""

    env: str = Field(default="", min_length=1)
    """A Gymnasium id, such as Pendulum-v1, or `module:Id` for one that a module of yours registers."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keywords for `gymnasium.make`, as a mapping."""
    num_envs: PositiveInt = 1
    """Environments on each rank or collector."""
    output_dir: str = Field(default="runs/sac", min_length=1)
    """The run folder. One that holds a run is never overwritten."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the episodes, the actions and the batches."""
    total_steps: PositiveInt = 100_000
    """Steps to train for."""
    logging_steps: PositiveInt = 1000
    """Steps between rows of metrics."""
    eval_steps: NonNegativeInt = 5000
    """Steps between evaluations, beside those before and after training; 0: only those."""
    eval_episodes: PositiveInt = 10
    """Episodes in an evaluation, played without exploration."""
    save_steps: NonNegativeInt = 10_000
    """Steps between checkpoints. The last step is always saved; 0: only that."""
    save_total_limit: PositiveInt | None = 2
    """How many of the newest checkpoints to keep; null: all. Only the newest holds the replay buffer."""
    resume: bool = False
    """Goes on from the newest checkpoint in `output_dir`, or starts if there is none."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the networks and the replay buffer are; `auto` takes a GPU if there is one."""
    cpu_threads: PositiveInt = 1
    """Threads for the networks on a CPU. Only wide layers or large batches gain from more."""
    report_to: Trackers = Field(default_factory=list)
    """Trackers to log to."""
    run_name: str | None = None
    """The run's name in wandb. Default: the name of `output_dir`."""
    algorithm: SACConfig = Field(default_factory=SACConfig)
    """SAC's options."""
    collectors: CollectorsConfig = Field(default_factory=CollectorsConfig)
    """Collecting on Ray."""
    curriculum: ControlCurriculumConfig = Field(default_factory=ControlCurriculumConfig)
    """Varies the task from one episode to the next."""
