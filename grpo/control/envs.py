"""Steps an rsl_rl `VecEnv`, and turns what it answers into transitions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.control.config import RunnerConfig, SACConfig
from grpo.control.observations import is_finite, joined
from grpo.control.sac import SAC
from grpo.control.tasks import Tasks
from grpo.curriculum.stream import Outcome
from grpo.runtime.errors import UserError

_UNBOUNDED = 1e30  # some spaces write infinity as the largest float
_RANDOM_EPISODES, _MOST_RANDOM_STEPS = 5, 5000


@dataclass(frozen=True)
class Layout:
    """What a learner must know of its environments."""

    num_envs: int
    n_act: int
    actor_obs_dim: int
    critic_obs_dim: int | None
    options: dict[str, Any]  # those of SAC's that follow from the environment unless they are set


@dataclass(frozen=True)
class Step:
    """One step of every environment."""

    transitions: dict[str, Tensor]  # the arguments of `SAC.store_transition`
    version: int  # of the policy that acted
    logged: list[tuple[str, Tensor]]  # what the environment asked to have logged
    outcomes: list[Outcome]  # of the episodes that ended, under a curriculum


class Envs:
    """Environments that this process steps."""

    def __init__(self, env: Any, config: RunnerConfig, device: torch.device, seed: int) -> None:
        groups, options = config.obs_groups, config.algorithm
        if not hasattr(env, "get_observations"):
            raise UserError(
                f"env must be an rsl_rl VecEnv, not a {type(env).__name__}. A Gymnasium task goes to `grpo sac`, "
                "and a function that makes environments needs collectors.count."
            )
        self._env, self._device = env, device
        self._sets = {"obs": groups.policy}
        if groups.critic not in ([], groups.policy):
            self._sets["critic_obs"] = groups.critic
        self._tasks = Tasks(env, config.curriculum, seed) if config.curriculum.parameters else None
        self._obs = self._flat(env.get_observations())
        dims = {name: obs.shape[1] for name, obs in self._obs.items()}
        derived = {**_bounds(env, options), "random_steps": _random_steps(env, options)}
        self.layout = Layout(env.num_envs, env.num_actions, dims["obs"], dims.get("critic_obs"), derived)

    def begin(self, at_random_lengths: bool = False) -> None:
        """Random lengths keep the environments from all reaching their time limit together."""
        env = self._env
        if self._tasks:
            self._tasks.begin(at_random_lengths)
        if at_random_lengths:
            lengths = env.episode_length_buf
            env.episode_length_buf = (torch.rand_like(lengths, dtype=torch.float) * env.max_episode_length).to(lengths)
        self._obs = self._flat(env.get_observations())

    def collect(self, learner: SAC, version: int) -> Step:
        return self.step(learner.act, version)

    @torch.no_grad()
    def step(self, act: Callable[[Tensor], Tensor], version: int) -> Step:
        actions = act(self._obs["obs"])
        obs, rewards, dones, extras = self._env.step(actions.to(self._env.device, copy=True))
        rewards, dones = self._column(rewards, torch.float32), self._column(dones, torch.bool)
        if not is_finite(rewards):
            raise UserError(f"The reward is NaN or infinite in {_where(~rewards.isfinite())}.")
        time_outs = extras.get("time_outs")
        truncations = dones & (False if time_outs is None else self._column(time_outs, torch.bool))
        transitions = {**self._obs, "actions": actions, "rewards": rewards, "dones": dones, "truncations": truncations}
        self._obs = last = self._flat(obs)
        if truncations.any():  # `obs` is then from after the reset
            final = extras.get("final_observation", extras.get("final_obs"))
            if final is None:
                transitions["usable"] = ~truncations
            else:
                final = self._flat(final, truncations, "final_observation")
                last = {name: final[name].where(truncations[:, None], last[name]) for name in last}
        transitions |= {f"next_{name}": values for name, values in last.items()}
        logs = (_numbers(extras[key]) for key in ("episode", "log") if extras.get(key) is not None)
        logged, outcomes = next(filter(None, logs), []), []
        if self._tasks and (ended := self._tasks.count(rewards, dones)):
            outcomes = self._tasks.replace(ended)
            self._obs = self._flat(self._env.get_observations())
        return Step(transitions, version, logged, outcomes)

    def curriculum_states(self) -> list[dict[str, Any]]:
        return [self._tasks.state_dict()] if self._tasks else []

    def load_curriculum(self, states: Sequence[Mapping[str, Any]], number: int) -> None:
        """Takes those of all ranks or collectors, of which this is that `number`."""
        if self._tasks and states:
            self._tasks.load_state_dict(states[number % len(states)])

    def discard(self) -> None:
        """Nothing is collected ahead."""

    def close(self) -> None:
        """The environment is its owner's to close."""

    def _flat(self, obs: Mapping[str, Any], rows: Tensor | slice = slice(None), where: str = "") -> dict[str, Tensor]:
        """Only `rows` need be finite."""
        flat = {name: joined(obs, groups, self._device, where) for name, groups in self._sets.items()}
        for name, values in flat.items():
            if not is_finite(values[rows]):
                for group in self._sets[name]:
                    faulty = torch.zeros(len(values), dtype=torch.bool, device=self._device)
                    faulty[rows] = ~joined(obs, [group], self._device)[rows].isfinite().all(1)
                    if faulty.any():
                        raise UserError(f"The observation {group!r} holds NaN or infinity in {_where(faulty)}.")
        return flat

    def _column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(values).to(self._device, dtype, copy=True).reshape(-1)


def _bounds(env: Any, options: SACConfig) -> dict[str, list[float]]:
    """Those that are set, else the action space's. With neither, SAC's own."""
    space = getattr(env, "single_action_space", None) or getattr(env, "action_space", None)
    bounds = {"action_low": options.action_low, "action_high": options.action_high}
    for name in bounds:
        if not bounds[name] and (limits := getattr(space, name.removeprefix("action_"), None)) is not None:
            bounds[name] = np.reshape(limits, (-1, env.num_actions))[0].tolist()
            if unbounded := [joint for joint, limit in enumerate(bounds[name]) if abs(limit) > _UNBOUNDED]:
                raise UserError(
                    f"The action space is unbounded at joints {unbounded}, and SAC squashes actions into a range. "
                    "Set algorithm.action_low and algorithm.action_high, each to one number or one for each joint."
                )
    return bounds


def _random_steps(env: Any, options: SACConfig) -> int:
    """A policy that takes over too early falls over, and then learns mostly how to move on its back."""
    if options.random_steps is not None:
        return options.random_steps
    limit = 0 if env.max_episode_length is None else int(torch.as_tensor(env.max_episode_length).max())
    return max(options.learning_starts, min(_RANDOM_EPISODES * limit, _MOST_RANDOM_STEPS))


def _numbers(logged: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """As in rsl_rl, a name with no slash goes under `Episode/`."""
    return [
        (name if "/" in name else f"Episode/{name}", torch.as_tensor(value).to(torch.float32, copy=True).reshape(-1))
        for name, value in logged.items()
        if isinstance(value, Real | Tensor | np.ndarray)
    ]


def _where(faulty: Tensor) -> str:
    first, *others = faulty.nonzero().flatten().tolist()
    return f"environment {first}" + (f" and {len(others)} more" if others else "")
