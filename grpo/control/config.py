"""The settings of SAC and of `grpo sac`. Imports nothing heavy, so that `--help` is instant."""

from collections.abc import Mapping
from typing import Any, Literal, Self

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
    networks: Literal["normalized", "plain"] | None = None
    """`normalized`: batch-normalised networks, and critics that give a distribution. `plain`: ReLU networks with target
    critics. Default: those of a state that is loaded; else `plain` if `tau` is set, and `normalized` if not."""
    learning_rate: NonNegativeFloat = 1e-3
    """Adam's rate for the actor, the critics and the temperature."""
    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount."""
    tau: float | None = Field(default=None, gt=0, le=1)
    """How far the target critics of `plain` networks move towards the critics at each update. Default: 0.01."""
    n_steps: PositiveInt | None = None
    """Rewards in a target before it bootstraps. Default: 1, or 3 where a rank has 64 environments or more."""
    pessimism: float = Field(default=0.5, ge=0, le=1)
    """How the twin critics are combined: from 0, their mean, to 1, their minimum."""
    batch_size: PositiveInt | None = None
    """Transitions in an update, on each rank. Default: half its environments, from 128 to 2,048."""
    gradient_steps: PositiveInt | None = None
    """Updates after each step of all the environments. Default: the square root of a rank's number, up to 16."""
    policy_delay: PositiveInt = 2
    """Updates of the critics for each one of the actor and the temperature."""
    buffer_size: PositiveInt | None = None
    """Transitions that each rank keeps. Default: 1,000 for each environment, up to 4 GB, and at least 1,000,000."""
    learning_starts: NonNegativeInt | None = None
    """Transitions that each rank collects before the first update. Default: 10 for each environment, and at least
    1,000."""
    random_steps: NonNegativeInt | None = None
    """Transitions that each rank collects with uniform actions. Default: five time limits' worth, up to 5,000, and
    at least `learning_starts`."""
    initial_alpha: PositiveFloat | None = None
    """The temperature at the start. Default: 0.001, beside scaled rewards; with `plain` networks 0.1."""
    target_entropy: float | None = None
    """What the temperature steers the entropy to, in nats, for actions scaled to [-1, 1]. Default: -0.5 a joint; with
    `plain` networks -1."""
    actor_hidden_dims: list[PositiveInt] = Field(default_factory=list)
    """The widths of the actor's layers. Default: those of a state that is loaded, else 128 128."""
    critic_hidden_dims: list[PositiveInt] = Field(default_factory=list)
    """The widths of each critic's layers. Default: those of a state that is loaded, else 160 160 160; with `plain`
    networks 256 256."""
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

    @model_validator(mode="after")
    def _fits_the_networks(self) -> Self:
        if self.networks == "normalized" and self.tau is not None:
            raise ValueError("normalized networks have no target critics, so tau does not apply")
        if self.batch_size == 1 and not self.is_plain:
            raise ValueError("normalized networks need a batch_size of 2 or more")
        return self

    @property
    def is_plain(self) -> bool:
        return self.networks == "plain" or self.tau is not None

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
    """How many of the newest checkpoints to keep; null: all. Only the newest two hold the replay buffer."""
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
