import math
import signal

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo.control import OffPolicyRunner
from grpo.runtime.errors import UserError
from tests.control.envs import SMALL, Clock, Faulty, Reach, assert_same_state, reach_return, replay_rows
from tests.runs import metrics

PRIVILEGED = {"policy": ["policy"], "critic": ["policy", "secret"]}


def make(env, folder=None, algorithm=None, **settings):
    torch.manual_seed(0)
    return OffPolicyRunner(env, {"algorithm": SMALL | (algorithm or {}), "logger": None, **settings}, folder)


def saved(folder):
    return sorted(int(path.stem.removeprefix("model_")) for path in folder.glob("model_*.pt"))


def test_it_trains_an_rsl_rl_environment(device):
    torch.manual_seed(0)
    algorithm = {"class_name": "SAC", "gamma": 0.8, "learning_starts": 200, "critic_hidden_dims": [64, 64]}
    config = {"algorithm": algorithm, "obs_groups": {"critic": ["policy", "wind"]}, "log_interval": 1000}
    runner = OffPolicyRunner(Reach(device=device), config, device=device)
    assert reach_return(runner.get_inference_policy(), device) < -7
    runner.learn(500, init_at_random_ep_len=True)
    assert reach_return(runner.get_inference_policy(), device) > -3


@pytest.mark.parametrize("final", ["final_observation", "final_obs", None])
def test_a_time_limit_bootstraps_from_the_true_last_observation_or_is_left_out(final):
    runner = make(env := Clock(final=final), algorithm={"gamma": 0.5}, obs_groups=PRIVILEGED)
    runner.learn(3)
    rows = replay_rows(runner.alg.state_dict())
    # The actor's time, the critics' time and secrets, the reward, the discount, and then the same four again.
    assert [row[:4] + row[5:] for row in rows] == [
        [0, 0, 0, 0, 1, 0.5, 1, 1, -1, -1],
        [0, 0, 0, 0, 1, 0.5, 1, 1, -1, -1],
        [1, 1, -1, -1, 1, 0, 0, 0, 0, 0],
        [1, 1, -1, -1, 1, 0.5, 2, 2, -2, -2],
        [0, 0, 0, 0, 1, 0.5, 1, 1, -1, -1],
        *([[2, 2, -2, -2, 1, 0.5, 3, 3, -3, -3]] if final else []),
    ]
    assert [row[4] for row in rows] == torch.cat(env.actions).flatten().tolist()[: len(rows)]


@pytest.mark.parametrize(("log_interval", "logged"), [(1, list(range(1, 8))), (3, [3, 6, 7]), (50, [7])])
def test_steps_and_speed_count_every_iteration(log_interval, logged, tmp_path, capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("grpo.control.training.time", type("Time", (), {"perf_counter": lambda: clock[0]}))

    class Slow(Clock):
        def step(self, actions):
            clock[0] += 2
            return super().step(actions)

    make(Slow(4), tmp_path, log_interval=log_interval).learn(7)
    rows, lines = metrics(tmp_path), [line for line in capsys.readouterr().out.splitlines() if line]
    assert [(row["iteration"], row["step"], row["Perf/total_fps"]) for row in rows] == [(i, 4 * i, 2) for i in logged]
    assert [line.split()[1] for line in lines] == [f"{4 * i}/28" for i in logged]
    assert all(line.endswith(f"ETA 0:00:{2 * (7 - i):02}") for line, i in zip(lines, logged[:-1], strict=False))
    assert all(part in lines[-1] for part in ("2 steps/s", "critic loss", "return 2.7", "length 3"))


@pytest.mark.parametrize("log", ["log", "episode"])
def test_tensorboard_gets_rsl_rls_names(log, tmp_path):
    OffPolicyRunner(Clock(log=log, pay=2.0), {"algorithm": SMALL, "log_interval": 3}, str(tmp_path)).learn(6)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    assert {"Loss/critic", "Loss/actor", "Perf/total_fps", "Perf/collection_time", "Perf/learning_time"} <= set(last)
    # Three episodes of 2 steps and two of 3 have ended, and the last row is about ticks 4, 5 and 6.
    expected = {"Train/mean_reward": 4.8, "Train/mean_episode_length": 2.4, "Episode/tick": 5, "Joints/heat": 1.5}
    assert {tag: last[tag].value for tag in expected} == pytest.approx(expected)
    assert {event.step for event in last.values()} == {6}


def test_wandb_gets_the_rows(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    make(Clock(), tmp_path, logger="wandb", wandb_project="our-walkers").learn(6)
    wandb.teardown()
    logged = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"Train/mean_reward" in logged and b"our-walkers" in logged


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"save_interval": 3}, [3, 6, 7]),
        ({"save_interval": 0}, [7]),
        ({"save_interval": 1, "save_total_limit": 2}, [6, 7]),
    ],
)
def test_checkpoints_come_at_each_interval_and_at_the_end(settings, expected, tmp_path):
    make(Clock(), tmp_path, **settings).learn(7)
    assert saved(tmp_path) == expected


def test_a_resumed_run_goes_on_at_the_next_iteration_with_its_buffer(tmp_path):
    unbroken = make(Clock(), tmp_path / "unbroken", save_interval=6)
    unbroken.learn(10)
    make(Clock(), tmp_path / "stopped").learn(6)
    torch.manual_seed(1)  # after 6 steps the environments are as new
    resumed = OffPolicyRunner(Clock(), {"algorithm": SMALL, "log_interval": 1, "logger": None}, tmp_path / "resumed")
    assert resumed.load(tmp_path / "stopped/model_6.pt")["iter"] == resumed.current_learning_iteration == 6
    resumed.learn(4)
    assert [(row["iteration"], row["step"]) for row in metrics(tmp_path / "resumed")] == [
        (i, 2 * i) for i in (7, 8, 9, 10)
    ]
    assert_same_state(resumed.alg.state_dict(), unbroken.alg.state_dict())


def test_the_optimizer_is_left_alone_when_asked(tmp_path):
    (trained := make(Clock(), tmp_path)).learn(6)
    (fresh := make(Clock(), tmp_path)).load(tmp_path / "model_6.pt", load_optimizer=False)
    assert trained.alg.actor_optimizer.state
    assert_same_state(fresh.alg.state_dict(), trained.alg.state_dict() | {"optimizers": {"actor": {}, "critics": {}}})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_last_whole_iteration(number, tmp_path):
    runner = make(Faulty(6, lambda *_: signal.raise_signal(number)), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        runner.learn(20)
    assert saved(tmp_path) == [5]
    assert len(replay_rows(runner.load(tmp_path / "model_5.pt")["algorithm"])) == 10


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_that_is_not_ours_is_refused_without_being_run(tmp_path):
    runner = make(Clock())
    runner.save(path := tmp_path / "model.pt")
    state, whole = runner.load(path), path.read_bytes()
    for content, message in [
        (state | {"infos": Trap(tmp_path / "ran")}, "not safe to load"),
        ({"iter": 3}, "not written by grpo"),
        (state | {"format_version": 99}, "Upgrade grpo"),
        (whole[:500], "Cannot read"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(UserError, match=message):
            runner.load(path)
    assert not (tmp_path / "ran").exists()


def test_episodes_can_start_at_random_lengths():
    env = Reach(500)
    env.max_episode_length = 1000
    make(env).learn(0, init_at_random_ep_len=True)
    assert env.episode_length_buf.dtype == torch.long
    assert env.episode_length_buf.min() < 50 and 950 < env.episode_length_buf.max() < 1000


def test_a_joint_with_equal_bounds_is_held_and_the_others_learn_as_without_it(tmp_path):
    class WithHeldJoint(Reach):
        def step(self, actions):
            assert (actions[:, 1] == 7).all()
            return super().step(actions[:, [0, 2]])

    env = WithHeldJoint()
    env.num_actions = 3
    held = make(env, tmp_path, {"action_low": [2.5, 7, -1], "action_high": [3.5, 7, 1]})
    held.learn(10)
    plain = make(Reach(), algorithm={"action_low": [2.5, -1], "action_high": [3.5, 1]})
    plain.learn(10)
    obs = torch.linspace(48, 52, 5)[:, None]
    expected = plain.get_inference_policy()(obs)
    assert_same_state(
        held.get_inference_policy()(obs), torch.column_stack([expected[:, 0], torch.full([5], 7), expected[:, 1]])
    )

    other = make(env, algorithm={"action_low": [2.5, 6, 1], "action_high": [3.5, 7, 1]})
    with pytest.raises(UserError, match=r"moves the joints \[0, 2\]"):
        other.load(tmp_path / "model_10.pt")


def test_rewards_and_flags_may_be_columns():
    class Columns(Clock):
        def step(self, actions):
            obs, rewards, dones, extras = super().step(actions)
            return obs, rewards[:, None], dones[:, None], extras | {"time_outs": extras["time_outs"][:, None]}

    runners = [make(Columns()), make(Clock())]
    for runner in runners:
        runner.learn(7)
    assert_same_state(*(runner.alg.state_dict() for runner in runners))

    one_flag_for_all = Faulty(1, lambda *answer: answer[3].update(time_outs=torch.tensor([True])))
    with pytest.raises(UserError, match=r"time_outs have shape \[1\], for 2 environments"):
        make(one_flag_for_all).learn(1)


def test_an_unbounded_action_space_needs_bounds_which_then_hold():
    env = Clock(200)
    env.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (200, 1))
    with pytest.raises(UserError, match=r"unbounded at joints \[0\].*action_low"):
        make(env)
    make(env, algorithm={"action_low": 4, "action_high": 6}).learn(2)
    assert (torch.cat(env.actions).min(), torch.cat(env.actions).max()) == pytest.approx((4, 6), abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"obs_groups": {"policy": ["policy"], "critic": ["secrte"]}}, "no observation group 'secrte'.*policy, secret"),
        ({"obs_groups": {"actor": ["secret"], "policy": ["policy"]}}, "two names for the actor's groups"),
        ({"algorithm": {"clip_param": 0.2}}, "algorithm.clip_param: no such setting"),
        ({"logger": "neptune"}, "'tensorboard' or 'wandb'"),
        ({"collectors": {"count": 1}}, "env must be a function"),
    ],
)
def test_a_mistake_in_the_config_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        make(Clock(), **settings)


def test_keys_that_it_does_not_read_are_listed(capsys):
    make(Clock(), experiment_name="walk", actor={"activation": "elu"}, save_intervall=5, num_steps_per_env=24)
    printed = capsys.readouterr().out
    assert "ignoring actor, save_intervall." in printed and "ignoring num_steps_per_env = 24" in printed


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda obs, *_: obs["secret"], "observation 'secret' holds NaN or infinity in environment 1"),
        (lambda *answer: answer[3]["final_observation"]["policy"], "observation 'policy' holds NaN"),
        (lambda _, rewards, *__: rewards, "reward is NaN or infinite in environment 1"),
    ],
)
def test_nan_from_the_environment_is_traced(spoiled, message):
    runner = make(Faulty(3, lambda *answer: spoiled(*answer)[1:].fill_(math.nan)), obs_groups=PRIVILEGED)
    with pytest.raises(UserError, match=message):
        runner.learn(5)


def test_final_observations_of_episodes_that_go_on_are_not_read():
    runner = make(Faulty(3, lambda *answer: answer[3]["final_observation"]["policy"][0].fill_(math.nan)))
    runner.learn(3)
    assert [row[-1] for row in replay_rows(runner.alg.state_dict())[4:]] == [1, 3]


def test_the_policy_takes_groups_or_a_tensor_and_its_onnx_file_gives_the_same_actions(tmp_path):
    runner = make(env := Reach(), obs_groups={"policy": ["wind", "policy"]})
    runner.learn(20)
    policy, obs = runner.get_inference_policy("cpu"), env.get_observations()
    flat = torch.cat([obs["wind"], obs["policy"]], 1)
    runner.alg.eval()
    expected = runner.alg.act(flat)
    assert expected.std(0).min() > 1e-3
    for given in (obs, obs.to_dict(), flat, flat.double()):
        torch.testing.assert_close(policy(given), expected)
    torch.testing.assert_close(policy(flat[0]), expected[0])

    runner.export_policy_to_onnx(tmp_path / "exported")
    session = onnxruntime.InferenceSession((tmp_path / "exported/policy.onnx").read_bytes())
    for rows in (1, 16):
        (actions,) = session.run(["actions"], {"obs": flat[:rows].numpy()})
        torch.testing.assert_close(torch.from_numpy(actions), expected[:rows])


@pytest.mark.parametrize(
    ("limit", "options", "uniform"),
    [(200, {}, 1000), (torch.tensor([10, 400]), {}, 2000), (10**6, {}, 5000), (200, {"random_steps": 3000}, 3000)],
)
def test_actions_are_uniform_for_five_time_limits_while_updates_have_begun(limit, options, uniform):
    env = Clock(500)
    env.max_episode_length = limit
    runner = make(env, algorithm=options)
    runner.learn(uniform // 500 - 1)
    assert runner.alg.is_warming_up and runner.alg.actor_optimizer.state
    runner.learn(1)
    assert not runner.alg.is_warming_up


def test_saving_to_a_folder_is_refused_and_destroys_nothing(tmp_path):
    (runner := make(Clock(), tmp_path / "log")).learn(2)
    with pytest.raises(UserError, match="is a folder"):
        runner.save(tmp_path / "log")
    assert (saved(tmp_path / "log"), [path.name for path in tmp_path.iterdir()]) == ([2], ["log"])


def test_a_resume_from_an_older_file_logs_each_iteration_once(tmp_path):
    make(Clock(), tmp_path, log_interval=1, save_interval=2).learn(5)
    (runner := make(Clock(), tmp_path, log_interval=1)).load(tmp_path / "model_2.pt")
    runner.learn(2)
    assert [row["iteration"] for row in metrics(tmp_path)] == [1, 2, 3, 4]


def test_inputs_that_would_be_scrambled_are_refused(tmp_path, capsys):
    (runner := make(env := Clock(), obs_groups={"policy": ["policy", "secret"]})).save(path := tmp_path / "model.pt")
    with pytest.raises(UserError, match="was trained on the groups"):
        make(env, obs_groups={"policy": ["secret", "policy"]}).load(path)
    make(env, algorithm={"action_low": -0.1, "action_high": 0.1}, obs_groups={"policy": ["policy", "secret"]}).load(
        path
    )
    assert "bounds are the saved policy's" in capsys.readouterr().out
    with pytest.raises(UserError, match="got the shape"):
        runner.get_inference_policy()(torch.zeros(5, 1))
    with pytest.raises(UserError, match="both critic_obs and next_critic_obs"):
        runner.alg.store_transition(*[torch.zeros(2, 1)] * 7)


def test_a_signal_in_the_last_update_is_not_lost(monkeypatch):
    runner = make(Clock())
    monkeypatch.setattr(runner.alg, "start_update", lambda: signal.raise_signal(signal.SIGTERM) or {})
    with pytest.raises(KeyboardInterrupt):
        runner.learn(1)
    assert runner.current_learning_iteration == 1
