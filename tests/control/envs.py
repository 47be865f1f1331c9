"""Environments for the tests."""

import os
import time

import gymnasium
import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

SMALL = {
    "actor_hidden_dims": [16],
    "critic_hidden_dims": [16],
    "batch_size": 16,
    "gradient_steps": 1,
    "learning_starts": 8,
    "n_steps": 1,
}


class Buffers(VecEnv):
    """Like a simulator, it writes each step's answers over the last one's."""

    def __init__(self, num_envs, num_actions, max_episode_length, device="cpu", **widths):
        self.num_envs, self.num_actions, self.max_episode_length = num_envs, num_actions, max_episode_length
        self.device, self.cfg = device, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        groups = {name: torch.zeros(num_envs, width) for name, width in widths.items()}
        self.obs = TensorDict(groups, [num_envs]).to(device)

    def get_observations(self):
        return self.obs


class Clock(Buffers):
    """Sees the step of its episode, and earns `pay` a step. Environment 0 is terminal after 2 steps, and the others
    meet a time limit after 3."""

    def __init__(self, num_envs=2, final="final_observation", log="log", pay=1.0):
        super().__init__(num_envs, 1, 3, policy=1, secret=2)
        self.final, self.log, self.pay, self.actions = final, log, pay, []

    def step(self, actions):
        self.actions.append(actions.clone())
        actions *= 100
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= 3
        dones = time_outs | ((self.episode_length_buf == 2) & (torch.arange(self.num_envs) == 0))
        extras = {"time_outs": time_outs, self.log: {"tick": len(self.actions), "Joints/heat": torch.tensor([1.0, 2])}}
        if self.final:
            extras[self.final] = self._observe().clone()
        self.episode_length_buf[dones] = 0
        return self._observe(), torch.full([self.num_envs], self.pay), dones.long(), extras

    def _observe(self):
        self.obs["policy"][:] = self.episode_length_buf[:, None]
        self.obs["secret"][:] = -self.episode_length_buf[:, None]
        return self.obs


class Reach(Buffers):
    """A point on a line earns minus its distance from 50, so an action pays only in later steps. It is pushed by the
    first joint, less 3, and by the second. Only the group `wind` tells what else moves it."""

    def __init__(self, num_envs=16, seed=0, device="cpu"):
        super().__init__(num_envs, 2, 10, device, policy=1, wind=1)
        self.action_space = gymnasium.spaces.Box(
            np.float32([[2.5, -0.1]] * num_envs), np.float32([[3.5, 0.1]] * num_envs)
        )
        self._random = torch.Generator(device).manual_seed(seed)
        self.obs["policy"].uniform_(48, 52, generator=self._random)

    def step(self, actions):
        place = self.obs["policy"]
        rewards = -(place[:, 0] - 50).abs()
        place += actions.sum(1, keepdim=True) - 3 + self.obs["wind"]
        self.obs["wind"].uniform_(-0.05, 0.05, generator=self._random)
        self.episode_length_buf += 1
        dones, final = self.episode_length_buf >= self.max_episode_length, self.obs.clone()
        place[dones] = torch.empty_like(place).uniform_(48, 52, generator=self._random)[dones]
        self.episode_length_buf[dones] = 0
        return self.obs, rewards, dones, {"time_outs": dones, "final_observation": final}


def reach_return(policy, device="cpu"):
    """Standing still earns -10, and the best policy about -1.8."""
    env = Reach(256, seed=99, device=device)
    return sum(env.step(policy(env.get_observations()))[1] for _ in range(10)).mean().item()


class Faulty(Clock):
    """Calls `fault` on the answer to its step number `at`."""

    def __init__(self, at, fault, **options):
        super().__init__(**options)
        self.at, self.fault = at, fault

    def step(self, actions):
        answer = super().step(actions)
        if len(self.actions) == self.at:
            self.fault(*answer)
        return answer


def uneven_clock(number):
    """For collectors: each pays its own amount, and the first is slow to start."""
    return Faulty(1, lambda *_: time.sleep(0.5 * (number == 0)), pay=number + 1.0)


def crashing_clock(_number):
    return Faulty(3, lambda *_: os._exit(1))


class Toy(gymnasium.Env):
    """Sees the step of its episode, in a dict. Its action is a matrix."""

    observation_space = gymnasium.spaces.Dict({"time": gymnasium.spaces.Box(-np.inf, np.inf, (1,))})

    def __init__(self, limit=0.3, ends_at=None, nan_at=None):
        self.action_space = gymnasium.spaces.Box(-limit, limit, (2, 2), np.float64)
        self.ends_at, self.nan_at = ends_at, nan_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"time": np.float32([0])}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        obs = np.float32([np.nan if self.time == self.nan_at else self.time])
        return {"time": obs}, 2.0, self.time == self.ends_at, False, {}


gymnasium.register("Toy-v0", Toy, max_episode_steps=3)


class Boxed(Toy):
    """Answers with arrays of one, and with infos that cannot be stacked. Its second joint cannot move."""

    def __init__(self, rewards=1):
        super().__init__()
        self.action_space = gymnasium.spaces.Box(np.float32([-1, 0.3, 2]), np.float32([1, 0.3, 4]))
        self.rewards = rewards

    def step(self, action):
        obs, reward, *_ = super().step(action)
        info = {"contacts": np.zeros(self.np_random.integers(2, 9))}
        return obs, np.full(self.rewards, reward), np.array([self.time == 2]), torch.tensor([False]), info


gymnasium.register("Boxed-v0", Boxed, max_episode_steps=3)


def replay_rows(state):
    """Each is the observations, the actions, the reward, the discount and the next observations."""
    return state["replay"]["rows"].tolist()


def saved_replays(folder):
    """The rows of each rank's buffer, in a runner's folder."""
    (path,) = folder.glob("replay_buffer_*.pt")
    return [replay_rows({"replay": replay}) for replay in torch.load(path)["replays"]]


def assert_same_state(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


class Paid(Clock):
    """Each environment earns its task's `pay` a step, and sees it added to the time."""

    def __init__(self, num_envs=2):
        super().__init__(num_envs)
        self.pays = torch.zeros(num_envs)

    def set_tasks(self, env_ids, parameters):
        self.pays[env_ids] = parameters["pay"]
        self._observe()

    def step(self, actions):
        obs, _, dones, extras = super().step(actions)
        return obs, self.pays, dones, extras

    def _observe(self):
        super()._observe()["policy"].add_(self.pays[:, None])
        return self.obs


def paid(_number):
    return Paid()


class PaidToy(Toy):
    """Starts its clock at `pay`, which it also earns a step."""

    pay = 0.0

    def reset(self, *, seed=None, options=None):
        return {"time": super().reset(seed=seed)[0]["time"] + self.pay}, {}

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay, *rest


class DoublingToy(PaidToy):
    def set_task(self, task):
        self.pay = 2 * task["pay"]


gymnasium.register("PaidToy-v0", PaidToy, max_episode_steps=3)
gymnasium.register("DoublingToy-v0", DoublingToy, max_episode_steps=3)
