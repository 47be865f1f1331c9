"""The tasks in torch: their physics, their resets, and that they never wait for their device."""

import mujoco
import pytest
import torch
from rsl_rl.runners import OnPolicyRunner
from torch._subclasses import FakeTensorMode

from benchmarks.sac_parallel import ppo_config
from benchmarks.torch_runs import evaluate, kept_curve
from grpo.control import Dock, Reach
from grpo.runtime.errors import UserError

ARM = """
<mujoco>
  <option timestep="0.05" gravity="0 0 0"><flag eulerdamp="disable"/></option>
  <default><joint axis="0 0 1" armature="0.1" damping="1"/></default>
  <worldbody>
    <body>
      <joint name="shoulder"/><inertial pos="0.5 0 0" mass="1" diaginertia="1e-9 1e-9 1e-9"/>
      <body pos="0.5 0 0">
        <joint name="elbow"/><inertial pos="0.5 0 0" mass="1" diaginertia="1e-9 1e-9 1e-9"/><site pos="0.5 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" gear="5" ctrlrange="-1 1"/><motor joint="elbow" gear="5" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
"""


def distances(obs):
    return obs["policy"][:, :2].norm(dim=1).tolist()


def test_the_arm_moves_as_mujoco_says_and_pays_its_distance():
    env = Reach(1, seed=3)
    first = env.get_observations()["policy"][0].double()
    model = mujoco.MjModel.from_xml_string(ARM)
    data = mujoco.MjData(model)
    data.qpos = first[2:4].atan2(first[:2]).numpy()
    for action in 2 * torch.randn(8, 2, generator=torch.Generator().manual_seed(0)).repeat_interleave(5, 0):
        obs, rewards, _, _ = env.step(action[None])
        data.ctrl = action.numpy()
        mujoco.mj_step(model, data)
        mujoco.mj_forward(model, data)
        way = first[6:8] - torch.from_numpy(data.site_xpos[0, :2])
        assert obs["policy"][0, 4:].tolist() == pytest.approx(
            [*data.qvel, *first[6:8].tolist(), *way.tolist()], abs=1e-3
        )
        cost = way.norm() + 0.01 * action.clamp(-1, 1).square().sum()
        assert rewards.item() == pytest.approx(-cost.item(), abs=1e-3)


@pytest.mark.parametrize("task", [Reach, Dock])
def test_a_time_limit_restarts_only_its_environment_and_gives_the_last_observation(task):
    env = task(2)
    unlimited = task(2)
    env.episode_length_buf = torch.tensor([env.max_episode_length - 1, 0])
    before = env.get_observations()
    copy = before.clone()
    obs, _, dones, extras = env.step(torch.ones(2, 2))
    going_on = unlimited.step(torch.ones(2, 2))[0]["policy"]
    assert dones.tolist() == extras["time_outs"].tolist() == [True, False]
    assert env.episode_length_buf.tolist() == [0, 1]
    assert extras["final_observation"]["policy"].equal(going_on)
    assert (obs["policy"] == going_on).all(1).tolist() == [False, True]
    assert before["policy"].equal(copy["policy"])


def test_docking_is_terminal_even_at_the_time_limit():
    env = Dock(2)
    env.set_tasks(torch.arange(2), {"distance": torch.tensor([0.09, 0.11])})
    env.episode_length_buf += env.max_episode_length - 1
    _, rewards, dones, extras = env.step(torch.zeros(2, 2))
    assert rewards.tolist() == [1, 0] and dones.tolist() == [1, 1] and extras["time_outs"].tolist() == [False, True]


def test_a_task_takes_effect_at_once_and_a_next_task_at_the_next_start():
    env = Dock(3)
    env.set_tasks(torch.tensor([2, 0]), {"distance": torch.tensor([1, 2])})
    env.set_next_tasks({"distance": torch.tensor([0.5, 0.6, 0.7])})
    assert distances(env.get_observations()) == pytest.approx([2, (0.15 + 3) / 2, 1])
    env.episode_length_buf = torch.tensor([0, env.max_episode_length - 1, 0])
    assert distances(env.step(torch.zeros(3, 2))[0]) == pytest.approx([2, 0.6, 1])


def test_every_dock_can_be_reached_and_the_far_ones_not_by_chance():
    def steer(obs):
        place, velocity = obs["policy"].chunk(2, 1)
        wanted = -place.sign() * (1.5 * place.abs()).sqrt().minimum(3 * place.abs())
        return 10 * (wanted - velocity)

    assert evaluate(steer, Dock) == 1
    env = Dock(4096)
    generator = torch.Generator().manual_seed(0)
    steps = [env.step(2 * torch.rand(4096, 2, generator=generator) - 1) for _ in range(env.max_episode_length)]
    successes = sum(rewards for _, rewards, _, _ in steps)
    assert successes[:400].sum() > 10 and successes[2048:].sum() <= 1


@pytest.mark.parametrize("task", [Reach, Dock])
def test_a_step_reads_no_value_on_the_host(task):
    with FakeTensorMode():  # its tensors have no values, so whatever would wait for a GPU raises
        obs, rewards, _, _ = task(4).step(torch.zeros(4, 2))
        assert len(obs["policy"]) == len(rewards) == 4
        with pytest.raises(RuntimeError):
            rewards.nonzero()


def test_rsl_rls_own_runner_learns_to_reach():
    torch.manual_seed(0)
    runner = OnPolicyRunner(Reach(128), ppo_config())
    before = evaluate(runner.get_inference_policy(), Reach)
    runner.learn(8, init_at_random_ep_len=True)
    assert evaluate(runner.get_inference_policy(), Reach) > before + 3


def test_mistakes_are_named():
    with pytest.raises(UserError, match="at least 1"):
        Dock(0)
    with pytest.raises(UserError, match=r"the shape \[3, 2\], not \[2\]"):
        Reach(3).step(torch.zeros(2))
    with pytest.raises(UserError, match="one parameter, distance, and was given: mass"):
        Dock(1).set_tasks(torch.arange(1), {"mass": torch.ones(1)})


def test_a_benchmarks_run_is_reused_only_with_the_same_settings(tmp_path, capsys):
    def last_return(settings, if_trained):
        curve = kept_curve(tmp_path, settings, 5, lambda: [{"step": 1, "iteration": 5, "eval/return": if_trained}])
        return curve[-1]["eval/return"], "Reusing" in capsys.readouterr().out

    assert last_return({"gamma": 0.9}, if_trained=1) == (1, False)
    assert last_return({"gamma": 0.9}, if_trained=2) == (1, True)
    assert last_return({"gamma": 0.8}, if_trained=3) == (3, False)
