"""Steps an rsl_rl `VecEnv`, and turns what it answers into transitions."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from grpo.control.config import SACConfig
from grpo.control.nan_watch import NanWatch
from grpo.control.observations import group_names, joined
from grpo.control.runner_config import RunnerConfig
from grpo.control.sac import SAC
from grpo.control.tasks import EpisodeTasks
from grpo.curriculum.stream import Outcome
from grpo.runtime.errors import UserError

_UNBOUNDED = 1e30  # some spaces write infinity as the largest float


@dataclass(frozen=True)
class EnvSpec:
    """What a learner must know of its environments."""

    num_envs: int
    n_act: int
    actor_obs_dim: int
    critic_obs_dim: int | None
    obs_groups: list[list[str]]  # the actor's, and the critics'
    offered_groups: list[str]
    time_limit: int  # the steps of the longest episode, or 0
    bounds: dict[str, list[float]]  # SAC's `action_low` and `action_high`


@dataclass(frozen=True)
class EnvStep:
    """One step of every environment."""

    transitions: dict[str, Tensor]  # the arguments of `SAC.store_transition`
    version: int  # of the policy that acted
    logged: list[tuple[str, Tensor]]  # what the environment asked to have logged
    outcomes: list[Outcome]  # of the episodes that ended, under a curriculum
    new_envs: Sequence[int] = ()  # the environments that were made anew since the step before


class StepSource(Protocol):
    """Where a learner's steps come from: environments in its own process, or collectors on Ray."""

    spec: EnvSpec

    def begin(self, at_random_lengths: bool) -> None:
        """Readies the environments. Random lengths keep them from all reaching their time limit together."""

    def collect(self, learner: SAC, version: int) -> EnvStep:
        """The next step of every environment. `version` is that of the learner's policy."""

    def check(self) -> None:
        """Raises if a step since the last call held NaN or infinity. That step and all later ones were not `usable`."""

    def metrics(self) -> dict[str, float]:
        """What it adds to a row of metrics."""

    def curriculum_states(self) -> list[dict[str, Any]]:
        """The state of each curriculum that it follows."""

    def load_curriculum(self, states: Sequence[Mapping[str, Any]], number: int) -> None:
        """Loads its own from the states of all ranks or collectors, among which it has this `number`."""

    def discard(self) -> None:
        """Forgets what was collected ahead, when the learner has been loaded or its iteration set."""

    def close(self) -> None:
        """Ends the processes that it started."""


class LocalEnvs:
    """A `StepSource` that steps the environments in this process. Its steps never wait for the device."""

    def __init__(self, env: Any, config: RunnerConfig, device: torch.device, curriculum_seed: int) -> None:
        if not hasattr(env, "get_observations"):
            raise UserError(
                f"env must be an rsl_rl VecEnv, not a {type(env).__name__}. A Gymnasium task goes to `grpo sac`, "
                "and a function that makes environments needs collectors.count."
            )
        self._env = env
        self._device = device
        self._tasks = EpisodeTasks(env, config.curriculum, curriculum_seed) if config.curriculum.parameters else None
        first_obs = env.get_observations()
        offered_groups = group_names(first_obs)
        actor_groups, critic_groups = config.obs_groups.resolved(offered_groups)
        self._groups = {"obs": actor_groups}  # for each observation that `store_transition` takes
        if critic_groups != actor_groups:
            self._groups["critic_obs"] = critic_groups
        self._watch = NanWatch(device)
        self._messages = {name: _nan_messages(first_obs, groups, device) for name, groups in self._groups.items()}
        self._obs = self._flat(first_obs)

        dims = {name: obs.shape[1] for name, obs in self._obs.items()}
        self.spec = EnvSpec(
            num_envs=env.num_envs,
            n_act=env.num_actions,
            actor_obs_dim=dims["obs"],
            critic_obs_dim=dims.get("critic_obs"),
            obs_groups=[actor_groups, critic_groups],
            offered_groups=offered_groups,
            time_limit=0 if env.max_episode_length is None else int(torch.as_tensor(env.max_episode_length).max()),
            bounds=_action_bounds(env, config.algorithm),
        )

    def begin(self, at_random_lengths: bool) -> None:
        env = self._env
        if self._tasks:
            self._tasks.begin(at_random_lengths)
        if at_random_lengths:
            lengths = env.episode_length_buf
            env.episode_length_buf = (torch.rand_like(lengths, dtype=torch.float) * env.max_episode_length).to(lengths)
        self._obs = self._watched(self._flat(env.get_observations()))
        self.check()

    def collect(self, learner: SAC, version: int) -> EnvStep:
        return self.step(learner.act, version)

    @torch.no_grad()
    def step(self, act: Callable[[Tensor], Tensor], version: int) -> EnvStep:
        """Steps every environment with the actions that `act` gives."""
        actions = act(self._obs["obs"])
        obs, rewards, dones, extras = self._env.step(actions.to(self._env.device, copy=True))
        rewards = self._column("rewards", rewards, torch.float32)
        dones = self._column("dones", dones, torch.bool)
        time_outs = extras.get("time_outs")
        truncations = dones & (False if time_outs is None else self._column("time_outs", time_outs, torch.bool))
        self._watch.note("rewards", rewards[:, None], {"The reward is NaN or infinite": 1})

        new_obs = self._watched(self._flat(obs))
        final = extras.get("final_observation", extras.get("final_obs"))
        if final is None or not len(final):
            next_obs = new_obs
            usable = ~truncations  # `obs` is there from after the reset
        else:
            final = self._flat(final, where="final_observation")
            next_obs = self._watched({name: final[name].where(truncations[:, None], new_obs[name]) for name in final})
            usable = torch.ones_like(truncations)

        rewards = rewards.where(self._watch.is_clean, 0)
        transitions = {**self._obs, "actions": actions, "rewards": rewards, "dones": dones, "truncations": truncations}
        transitions |= {f"next_{name}": values for name, values in next_obs.items()}
        transitions["usable"] = usable & self._watch.is_clean
        self._move_to(new_obs)

        logged = _logged_numbers(extras.get("episode")) or _logged_numbers(extras.get("log"))
        outcomes = []
        if self._tasks:
            ended = self._tasks.count(rewards, dones)
            if ended:
                outcomes = self._tasks.replace(ended)
                self._move_to(self._watched(self._flat(self._env.get_observations())))
        return EnvStep(transitions, version, logged, outcomes)

    def check(self) -> None:
        self._watch.check()

    def metrics(self) -> dict[str, float]:
        return {}

    def curriculum_states(self) -> list[dict[str, Any]]:
        return [self._tasks.state_dict()] if self._tasks else []

    def load_curriculum(self, states: Sequence[Mapping[str, Any]], number: int) -> None:
        if self._tasks and states:
            self._tasks.load_state_dict(states[number % len(states)])

    def discard(self) -> None:
        """Nothing is collected ahead."""

    def close(self) -> None:
        """The environment is its owner's to close."""
        if self._tasks:
            self._tasks.close()

    def _flat(self, obs: Mapping[str, Any], where: str = "") -> dict[str, Tensor]:
        """The actor's and the critics' observations, each as [environments, features]."""
        return {name: joined(obs, groups, self._device, where) for name, groups in self._groups.items()}

    def _watched(self, flat: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, values in flat.items():
            self._watch.note(name, values, self._messages[name])
        return flat

    def _move_to(self, flat: Mapping[str, Tensor]) -> None:
        """Takes new observations. After a NaN the last clean ones stay, for the actions and the normalisers."""
        self._obs = {name: values.where(self._watch.is_clean, self._obs[name]) for name, values in flat.items()}

    def _column(self, name: str, values: Any, dtype: torch.dtype) -> Tensor:
        """A copy with one entry for each environment, since a simulator may reuse its tensors."""
        column = torch.as_tensor(values)
        if column.numel() != self.spec.num_envs:
            raise UserError(
                f"The step's {name} have shape {list(column.shape)}, for {self.spec.num_envs} environments. "
                "There must be one number for each."
            )
        return column.to(self._device, dtype, copy=True).reshape(-1)


def _action_bounds(env: Any, options: SACConfig) -> dict[str, list[float]]:
    """The bounds that are set, else the action space's. With neither they stay empty, and SAC takes its own."""
    space = getattr(env, "single_action_space", None) or getattr(env, "action_space", None)
    bounds = {"action_low": options.action_low, "action_high": options.action_high}
    for name in bounds:
        limits = getattr(space, name.removeprefix("action_"), None)
        if not bounds[name] and limits is not None:
            bounds[name] = np.reshape(limits, (-1, env.num_actions))[0].tolist()
            unbounded = [joint for joint, limit in enumerate(bounds[name]) if abs(limit) > _UNBOUNDED]
            if unbounded:
                raise UserError(
                    f"The action space is unbounded at joints {unbounded}, and SAC squashes actions into a range. "
                    "Set algorithm.action_low and algorithm.action_high, each to one number or one for each joint."
                )
    return bounds


def _nan_messages(obs: Mapping[str, Any], groups: Sequence[str], device: torch.device) -> dict[str, int]:
    """For each group, what to say if it is not finite, and its width."""
    widths: Counter[str] = Counter()
    for group in groups:
        widths[f"The observation {group!r} holds NaN or infinity"] += joined(obs, [group], device).shape[1]
    return widths


def _logged_numbers(logged: Mapping[str, Any] | None) -> list[tuple[str, Tensor]]:
    """The numbers among what an environment logs. As in rsl_rl, a name with no slash goes under `Episode/`."""
    if logged is None:
        return []
    return [
        (name if "/" in name else f"Episode/{name}", torch.as_tensor(value).to(torch.float32, copy=True).reshape(-1))
        for name, value in logged.items()
        if isinstance(value, Real | Tensor | np.ndarray)
    ]
