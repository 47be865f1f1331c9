"""A Gymnasium task as a `VecEnv`, and the evaluation of a policy on it."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from statistics import fmean, pstdev
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import Tensor

from grpo.control.observations import is_finite
from grpo.control.policy import SACPolicy
from grpo.runtime.errors import UserError, brief
from grpo.runtime.seeds import derive_seed

_LONGEST_EVALUATION = 10_000  # steps of an episode, where the task sets no limit


class GymEnv:
    """The part of rsl_rl's interface that training uses. Observations of any space are flattened to one group."""

    device = "cpu"

    def __init__(self, name: str, keywords: Mapping[str, Any], num_envs: int, seed: int) -> None:
        makers = [partial(_make, name, keywords)] * num_envs
        self._envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        space: Any = self._envs.single_action_space
        self.single_action_space = space
        self.num_envs = num_envs
        self.num_actions = space.low.size
        spec = self._envs.envs[0].spec
        self.max_episode_length = spec.max_episode_steps if spec else None
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._obs = self._envs.reset(seed=[derive_seed(seed, index) % 2**31 for index in range(self.num_envs)])[0]

    def get_observations(self) -> dict[str, Tensor]:
        return {"policy": torch.from_numpy(self._obs)}

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        space = self.single_action_space
        shaped = actions.numpy().reshape(-1, *space.shape).astype(space.dtype)
        # Scaling can round an action to just past its bound, which some tasks refuse.
        self._obs, rewards, terminated, truncated, info = self._envs.step(shaped.clip(space.low, space.high))
        dones = terminated | truncated
        extras: dict[str, Any] = {"time_outs": torch.from_numpy(truncated & ~terminated)}
        if dones.any():
            final = [info["final_obs"][index] if done else self._obs[index] for index, done in enumerate(dones)]
            extras["final_observation"] = {"policy": torch.from_numpy(np.stack(final))}
        return self.get_observations(), torch.from_numpy(rewards), torch.from_numpy(dones), extras

    def set_tasks(self, env_ids: Tensor, parameters: Mapping[str, Tensor]) -> None:
        """Sets those environments' tasks and resets them, since a first observation may depend on the task."""
        for row, index in enumerate(env_ids.tolist()):
            task = {name: values[row].item() for name, values in parameters.items()}
            try:
                _set_task(self._envs.envs[index], task)
            except Exception as error:  # the user's code
                raise UserError(f"curriculum.parameters: cannot set {task}. {brief(error)}") from error
        self._obs = self._envs.reset(options={"reset_mask": np.isin(range(self.num_envs), env_ids.tolist())})[0]

    def close(self) -> None:
        self._envs.close()


def evaluate(policy: SACPolicy, env: GymEnv, seed: int) -> dict[str, float]:
    """Plays one episode in each environment. One seed always gives the same starts."""
    env.reset(seed)
    obs = env.get_observations()
    playing = torch.ones(env.num_envs, dtype=torch.bool)
    returns = torch.zeros(env.num_envs, dtype=torch.float64)
    lengths = torch.zeros_like(returns)
    for _ in range(env.max_episode_length or _LONGEST_EVALUATION):
        if not is_finite(obs["policy"]):
            raise UserError("The observation holds NaN or infinity, in an evaluation.")
        obs, rewards, dones, _ = env.step(policy(obs))
        returns += rewards.where(playing, 0)
        lengths += playing
        playing &= ~dones
        if not playing.any():
            break
    if not is_finite(returns):
        raise UserError("The reward is NaN or infinite, in an evaluation.")
    return {
        "eval/return": fmean(returns.tolist()),
        "eval/return_std": pstdev(returns.tolist()),
        "eval/episode_length": fmean(lengths.tolist()),
    }


def _set_task(env: gymnasium.Env, task: Mapping[str, float]) -> None:
    """Calls the environment's `set_task`, or else sets its attributes of those names."""
    if env.has_wrapper_attr("set_task"):
        env.get_wrapper_attr("set_task")(task)
        return
    for name, value in task.items():
        if not env.has_wrapper_attr(name) or not isinstance(env.get_wrapper_attr(name), Real):
            numbers = [key for key, held in vars(env.unwrapped).items() if isinstance(held, Real) and key[0] != "_"]
            raise AttributeError(f"no method set_task, and no number {name!r}. It has: {', '.join(numbers)}.")
        env.set_wrapper_attr(name, value)


def _make(name: str, keywords: Mapping[str, Any]) -> gymnasium.Env:
    """One environment with flat observations. Refuses a task that SAC cannot train on."""
    try:
        # Its checker would only warn of what is an error here.
        env = gymnasium.make(name, **{"disable_env_checker": True, **keywords})
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"env: cannot make {name}. {brief(error)}") from None
    space = env.action_space
    if not isinstance(space, gymnasium.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise UserError(f"env: SAC needs continuous actions, in a Box of floats, and {name} has {space}.")
    if not env.observation_space.is_np_flattenable:
        raise UserError(f"env: the observations of {name} have no fixed size: {env.observation_space}.")
    is_flat = isinstance(env.observation_space, gymnasium.spaces.Box) and len(env.observation_space.shape) == 1
    return _PlainAnswers(env if is_flat else gymnasium.wrappers.FlattenObservation(env))


class _PlainAnswers(gymnasium.Wrapper):
    """Answers in the form that a vector environment can stack.

    The reward and the flags become Python's numbers, from arrays or tensors of one. The infos, which training does not
    read and whose shapes may vary, are left out.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        is_terminated = bool(_number("terminated", terminated))
        is_truncated = bool(_number("truncated", truncated))
        return obs, _number("reward", reward), is_terminated, is_truncated, {}


def _number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1:
        raise UserError(f"env: a step's {name} must be one number, and has shape {list(array.shape)}.")
    return float(array.item())
