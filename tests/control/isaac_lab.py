"""The calls that Isaac Lab's `train.py` and `play.py` make, on an environment that behaves as its wrapper does.

`python -m tests.control.isaac_lab` trains, resumes and plays in the current folder.
"""

import copy
import os
import re
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from grpo.control import OffPolicyRunner as OnPolicyRunner

LOGS = Path("logs/rsl_rl/cartpole_sac")
MANUAL = Path(__file__).parents[2] / "docs/isaac_lab.md"


class PPORunnerCfg:
    """Stands for a task's config of PPO. `{}` is what Isaac Lab's `to_dict` makes of MISSING."""

    class_name = "OnPolicyRunner"
    seed = 42
    device = "cpu"
    check_for_nan = True
    run_name = ""
    logger = "tensorboard"
    neptune_project = "isaaclab"
    wandb_project = "isaaclab"
    resume = False
    load_run = ".*"
    load_checkpoint = "model_.*.pt"

    def __init__(self):
        self.empirical_normalization = {}
        self.policy = {}
        self.actor = {"class_name": "MLPModel", "hidden_dims": [32, 32], "activation": "elu"}
        self.critic = {"class_name": "MLPModel", "hidden_dims": [32, 32], "activation": "elu"}


def to_dict(cfg):
    fields = {name: getattr(cfg, name) for name in dir(cfg) if not name.startswith("_")}
    return {name: to_dict(value) if hasattr(value, "__dict__") else value for name, value in fields.items()}


def agent_cfg(**changes):
    """The manual's config as a dict, for a short run."""
    (source,) = re.findall(r"^```py\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    names = {"configclass": lambda plain_class: plain_class, "CartpolePPORunnerCfg": PPORunnerCfg}
    exec(source, names)
    return to_dict(names["CartpoleSACRunnerCfg"]()) | {"max_iterations": 12, "save_interval": 5} | changes


class Wrapper(VecEnv):
    """Points that are pushed towards the origin.

    As in Isaac Lab, the action space is batched and is bounded only by `clip_actions`, every step returns the same
    `extras`, and no observation from before a reset is given.
    """

    def __init__(self, num_envs, clip_actions, seed=0):
        self.num_envs = num_envs
        self.num_actions = 2
        self.max_episode_length = 8
        self.device = "cpu"
        self.cfg = object()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self._limit = np.inf if clip_actions is None else clip_actions
        self._random = torch.Generator().manual_seed(seed)
        self._places = torch.randn(num_envs, 2, generator=self._random)
        self._extras = {"log": {}}

    @property
    def action_space(self):
        return gymnasium.vector.utils.batch_space(gymnasium.spaces.Box(-self._limit, self._limit, (2,)), self.num_envs)

    def get_observations(self):
        privileged = torch.column_stack([self._places, self.episode_length_buf])
        return TensorDict({"policy": self._places.clone(), "critic": privileged}, batch_size=[self.num_envs])

    def step(self, actions):
        assert actions.shape == (self.num_envs, 2) and actions.abs().max() <= self._limit
        self._places += actions
        self.episode_length_buf += 1
        distances = self._places.norm(dim=1)
        truncated = self.episode_length_buf >= self.max_episode_length
        dones = truncated | (distances > 3)
        self._places[dones] = torch.randn(int(dones.sum()), 2, generator=self._random)
        self.episode_length_buf[dones] = 0
        self._extras["log"] = {"Metrics/distance": distances.mean(), "Episode_Termination/time_out": int(dones.sum())}
        self._extras["time_outs"] = truncated
        return self.get_observations(), -distances, dones.long(), self._extras


def checkpoint_path(cfg):
    """The last matching file of the last matching run, with longer names after shorter ones."""
    run = max(path for path in LOGS.iterdir() if re.match(cfg["load_run"], path.name))
    names = [path.name for path in run.iterdir() if re.match(cfg["load_checkpoint"], path.name)]
    return str(run / max(names, key=lambda name: name.rjust(15, "0")))


def train(cfg, run_name, num_envs=512):
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(cfg["seed"] + rank)
    log_dir = LOGS / run_name
    resume_path = checkpoint_path(cfg) if cfg["resume"] else None
    env = Wrapper(num_envs, cfg["clip_actions"], seed=rank)
    runner = OnPolicyRunner(env, cfg, log_dir=str(log_dir), device=cfg["device"])
    runner.add_git_repo_to_log(__file__)
    if resume_path:
        runner.load(resume_path)
    (log_dir / "params").mkdir(parents=True, exist_ok=True)
    runner.learn(num_learning_iterations=cfg["max_iterations"], init_at_random_ep_len=True)
    return runner


def play(cfg, export, num_envs=3):
    """Returns the last observations, the actions for them, and the folder of the exported files."""
    resume_path = checkpoint_path(cfg)
    env = Wrapper(num_envs, cfg["clip_actions"])
    runner = OnPolicyRunner(env, cfg, log_dir=None, device=cfg["device"])
    runner.load(resume_path)
    policy = runner.get_inference_policy(device=env.device)
    folder = Path(resume_path).with_name("exported")
    to_reset = export(runner, str(folder)) or policy

    obs = env.get_observations()
    for _ in range(10):
        with torch.inference_mode():
            obs, _, dones, _ = env.step(policy(obs))
            to_reset.reset(dones)
    return obs["policy"], policy(obs), folder


def export_through_the_runner(runner, folder):
    """What `play.py` does where it finds rsl_rl 4 or later."""
    runner.export_policy_to_jit(path=folder, filename="policy.pt")
    runner.export_policy_to_onnx(path=folder, filename="policy.onnx")


def export_as_for_rsl_rl_3(runner, folder):
    """What it does otherwise, with Isaac Lab's own exporters. Returns the module that it then resets."""
    policy = runner.alg.policy
    assert not policy.is_recurrent and not hasattr(policy, "actor_obs_normalizer")
    Path(folder).mkdir(exist_ok=True)
    torch.jit.script(torch.nn.Sequential(copy.deepcopy(policy.actor))).save(f"{folder}/policy.pt")
    actor = torch.nn.Sequential(copy.deepcopy(policy.actor)).eval()
    names = {"input_names": ["obs"], "output_names": ["actions"]}
    # The exporter that torch 2.7 has by default.
    example = torch.zeros(1, policy.actor[0].in_features)
    torch.onnx.export(actor, example, f"{folder}/policy.onnx", opset_version=11, dynamo=False, **names)
    return policy


def check_exports(obs, actions, folder):
    torch.testing.assert_close(torch.jit.load(folder / "policy.pt")(obs), actions)
    (first,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(["actions"], {"obs": obs[:1].numpy()})
    torch.testing.assert_close(torch.from_numpy(first), actions[:1])


def train_resume_and_play():
    train(agent_cfg(), "1_first")
    resumed = train(agent_cfg(resume=True, max_iterations=3), "2_resumed")
    assert resumed.current_learning_iteration == 15
    for export in (export_as_for_rsl_rl_3, export_through_the_runner):
        obs, actions, folder = play(agent_cfg(), export)
        torch.testing.assert_close(actions, resumed.get_inference_policy()(obs))
        assert actions.std(0).min() > 0
        check_exports(obs, actions, folder)
    deployed = torch.jit.load(folder / "policy.pt")
    deployed.reset()
    assert "Device" not in str(deployed.inlined_graph)  # or it could not move to a robot's GPU


if __name__ == "__main__":
    train_resume_and_play()
    print(f"Passed with NumPy {np.__version__} and torch {torch.__version__}.")
