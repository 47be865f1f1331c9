"""The settings of `OffPolicyRunner`, and how they are read from a config that was written for rsl_rl."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from grpo.control.config import CollectorsConfig, SACConfig
from grpo.curriculum.config import ControlCurriculumConfig
from grpo.runtime.config import Section, validate

# What Isaac Lab's scripts read for themselves, and what asks for something that the runner always does.
_NOT_FOR_THE_RUNNER = (
    "check_for_nan",
    "class_name",
    "clip_actions",
    "device",
    "experiment_name",
    "load_checkpoint",
    "load_run",
    "max_iterations",
    "neptune_project",
    "resume",
    "run_name",
    "seed",
)
_LOG_WRITERS = {"WandbLogWriter": "wandb"}
_WIDEST_USEFUL_CLIP = 10


class ObsGroups(Section):
    actor: list[str] | None = Field(default=None, min_length=1)
    """The groups that the actor sees, joined in this order."""
    policy: list[str] = Field(default_factory=lambda: ["policy"], min_length=1)
    """The same, under the name that it had up to rsl_rl 3."""
    critic: list[str] = Field(default_factory=list)
    """The groups that the critics see. Default: the actor's, or beside `actor` a group named `critic`."""

    @model_validator(mode="after")
    def _one_set_for_the_actor(self) -> Self:
        if self.actor and "policy" in self.model_fields_set and self.actor != self.policy:
            raise ValueError("`actor` and `policy` are two names for the actor's groups, and differ. Keep one")
        return self

    def resolved(self, offered: Collection[str]) -> list[list[str]]:
        """The actor's groups and the critics', for an environment that offers these."""
        actor = self.actor or self.policy
        by_default = ["critic"] if self.actor and "critic" in offered else actor
        return [actor, self.critic or by_default]


class RunnerConfig(Section):
    """The `train_cfg` of `OffPolicyRunner`."""

    algorithm: SACConfig = Field(default_factory=SACConfig)
    obs_groups: ObsGroups = Field(default_factory=ObsGroups)
    collectors: CollectorsConfig = Field(default_factory=CollectorsConfig)
    curriculum: ControlCurriculumConfig = Field(default_factory=ControlCurriculumConfig)
    save_interval: NonNegativeInt = 500
    save_total_limit: PositiveInt | None = None
    log_interval: PositiveInt = 10
    logger: Literal["tensorboard", "wandb"] | None = "tensorboard"
    wandb_project: str | None = None


class LoadConfig(Section):
    """The `load_cfg` of `OffPolicyRunner.load`. As in rsl_rl, a part that is left out is not loaded."""

    actor: bool = False
    """The actor, with its normaliser and action bounds."""
    critic: bool = False
    """The critics and the temperature."""
    optimizer: bool = False
    """Adam's moments."""
    iteration: bool = False
    """The counts of iterations and steps, and the curriculum."""
    replay: bool | None = None
    """The replay buffer. Default: as `iteration`."""
    rnd: bool = False
    """A part of rsl_rl's PPO that SAC does not have."""

    def parts(self) -> set[str]:
        """The names of the parts to load."""
        wanted = self.model_dump(exclude={"rnd"})
        if self.replay is None:
            wanted["replay"] = self.iteration
        return {part for part in wanted if wanted[part]}


def read_train_cfg(train_cfg: Mapping[str, Any]) -> tuple[RunnerConfig, list[str]]:
    """The runner's settings, and warnings about what else the config holds."""
    known = RunnerConfig.model_fields
    given = {key: value for key, value in train_cfg.items() if not _is_missing(value)}
    if isinstance(given.get("logger"), Mapping):
        given |= _from_log_writer(given["logger"])
    config = validate(RunnerConfig, {key: given[key] for key in given if key in known})

    warnings = []
    steps = given.pop("num_steps_per_env", 1)
    if steps != 1:
        warnings.append(
            f"train_cfg: ignoring num_steps_per_env = {steps}. An iteration is one step of every environment, "
            "so max_iterations and save_interval count steps."
        )
    unused = [key for key in given if key not in (*known, *_NOT_FOR_THE_RUNNER) and given[key] is not None]
    if unused:
        warnings.append(f"train_cfg: ignoring {', '.join(unused)}. The runner reads {', '.join(known)}.")
    clip = given.get("clip_actions")
    if isinstance(clip, int | float) and clip > _WIDEST_USEFUL_CLIP and not config.algorithm.action_high:
        warnings.append(
            f"train_cfg: clip_actions = {clip} bounds the actions, and SAC explores that whole range. "
            "If useful actions are smaller, lower it, or set algorithm.action_low and algorithm.action_high."
        )
    return config, warnings


def _is_missing(value: Any) -> bool:
    """Whether a config class has left a field unset. Isaac Lab's `to_dict` turns `MISSING` into an empty dict."""
    return isinstance(value, type(MISSING)) or (isinstance(value, Mapping) and not value)


def _from_log_writer(writer: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for a logger that is given as rsl_rl's class and its arguments."""
    name = writer.get("class_name", "")
    return {"logger": _LOG_WRITERS.get(name, name), "wandb_project": writer.get("project_name")}
