"""`grpo sac`, on real Gymnasium."""

import math
import signal
import subprocess
import sys

import gymnasium
import onnxruntime
import pytest
import torch

from grpo.cli import main
from grpo.control.gym_env import GymEnv, evaluate
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.run_folder import RunFolder
from tests.control.envs import Toy, assert_same_state, replay_rows
from tests.runs import metrics, wait_for

QUICK = "--eval_episodes 2 --algorithm.learning_starts 4 --algorithm.batch_size 8 --algorithm.n_steps 1"


def sac(folder, flags):
    return main(["sac", "--output_dir", str(folder), *QUICK.split(), *flags.split()])


def saved(folder, step):
    return Checkpoints(folder / "checkpoints").load(step)["loop"]["algorithm"]


def test_a_run_logs_evaluates_saves_and_resumes(tmp_path, capsys):
    flags = "--env Toy-v0 --num_envs 2 --logging_steps 5 --eval_steps 8 --save_steps 6 --algorithm.gamma 0.5"
    assert sac(tmp_path, f"{flags} --total_steps 13") == 0
    rows = metrics(tmp_path)
    assert [(row["step"], row.get("eval/return")) for row in rows] == [(0, 6), (6, None), (8, 6), (10, None), (14, 6)]
    assert Checkpoints(tmp_path / "checkpoints").steps() == [12, 14]
    stored = replay_rows(saved(tmp_path, 14))
    assert [[row[0], *row[5:]] for row in stored[:8:2]] == [
        [0, 2, 0.5, 1],
        [1, 2, 0.5, 2],
        [2, 2, 0.5, 3],
        [0, 2, 0.5, 1],
    ]

    for more, message in [
        ("--total_steps 20", "already holds a run"),
        ("--total_steps 10 --resume", "already at step 14"),
        ("--total_steps 20 --resume --seed 1", "seed = 1, but the run being resumed has 0"),
        ("--total_steps 20 --resume --algorithm.actor_hidden_dims 7", "must be those of the saved run"),
    ]:
        assert sac(tmp_path, f"{flags} {more}") == 2
        assert message in capsys.readouterr().err

    assert main(["sac", "--config", str(tmp_path / "config.yaml"), "--resume", "--total_steps", "18"]) == 0
    assert metrics(tmp_path)[:5] == rows
    assert [(row["step"], row["iteration"]) for row in metrics(tmp_path)[5:]] == [(16, 8), (18, 9)]
    resumed = saved(tmp_path, 18)
    assert replay_rows(resumed)[:14] == stored
    assert resumed["optimizers"]["critics"]["0"]["step"] == 8


def test_a_seed_repeats_a_mujoco_run(tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        assert sac(tmp_path / name, f"--env Hopper-v5 --total_steps 20 --seed {seed}") == 0
    assert_same_state(saved(tmp_path / "first", 20), saved(tmp_path / "again", 20))
    assert replay_rows(saved(tmp_path / "first", 20))[0] != replay_rows(saved(tmp_path / "other", 20))[0]


def test_arrays_of_one_and_a_joint_with_equal_bounds_are_ordinary(tmp_path):
    assert sac(tmp_path, "--env Boxed-v0 --num_envs 3 --total_steps 18") == 0
    assert [(row["eval/return"], row["eval/episode_length"]) for row in metrics(tmp_path)] == [(4, 2), (4, 2)]
    assert metrics(tmp_path)[-1]["Train/mean_reward"] == 4
    session = onnxruntime.InferenceSession(tmp_path / "final/policy.onnx")
    (actions,) = session.run(None, {"obs": torch.tensor([[0.0], [1]]).numpy()})
    assert actions[:, 1].tolist() == [torch.tensor(0.3).item()] * 2
    assert ((actions[:, 2] > 2) & (actions[:, 2] < 4)).all()


def test_a_terminal_step_at_the_time_limit_is_terminal():
    env = GymEnv("Toy-v0", {"ends_at": 3}, 1, seed=0)
    *_, (obs, _, dones, extras) = [env.step(torch.full([1, 4], 0.3)) for _ in range(3)]
    assert (dones.item(), extras["time_outs"].item()) == (True, False)
    assert (obs["policy"].item(), extras["final_observation"]["policy"].item()) == (0, 3)


def test_an_evaluation_counts_one_episode_of_each_environment():
    lengths = iter([1, 3])
    gymnasium.register("Uneven-v0", lambda: Toy(ends_at=next(lengths)))
    figures = evaluate(lambda _: torch.zeros(2, 4), GymEnv("Uneven-v0", {}, 2, seed=0), seed=0)
    assert figures == {"eval/return": 4, "eval/return_std": 2, "eval/episode_length": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name a Gymnasium task"),
        ("--env CartPole-v1", "needs continuous actions, in a Box of floats, and CartPole-v1 has Discrete(2)"),
        ("--env Pendulm-v1", "Did you mean: `Pendulum`"),
        ("--env Toy-v0 --env_kwargs {wings:2}", "unexpected keyword"),
        ('--env Toy-v0 --env_kwargs {"nan_at":2}', "observation holds NaN"),
        ('--env Toy-v0 --env_kwargs {"limit":.inf}', "unbounded at joints [0, 1, 2, 3]"),
        ('--env Boxed-v0 --env_kwargs {"rewards":2}', "reward must be one number, and has shape [2]"),
        ("--env Toy-v0 --gamma 0.9", "Did you mean algorithm.gamma?"),
    ],
)
def test_a_mistake_gets_one_message(flags, message, tmp_path, capsys):
    assert sac(tmp_path, flags) == 2
    assert message in capsys.readouterr().err


def test_a_language_models_run_is_not_resumed(tmp_path, capsys):
    RunFolder(tmp_path).describe({}, {})
    assert sac(tmp_path, "--env Toy-v0 --resume") == 2
    assert "holds a GRPO run" in capsys.readouterr().err


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert sac(tmp_path, "--env Toy-v0") == 2
    assert "needs onnxscript. Run pip install 'grpo[control]'" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    printed = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "grpo", "sac", "--help"], capture_output=True, text=True
    )
    assert "--algorithm.n_steps" in printed.stdout
    assert "torch" not in printed.stderr and "gymnasium" not in printed.stderr


@pytest.mark.slow
def test_pendulum_is_solved_across_an_interrupt_and_its_onnx_policy_swings_up(tmp_path):
    flags = ["sac", "--env", "Pendulum-v1", "--total_steps", "5000", "--output_dir", str(tmp_path), "--resume"]
    with subprocess.Popen([sys.executable, "-m", "grpo", *flags]) as process:
        try:
            wait_for(lambda: len(RunFolder(tmp_path).read_metrics()) > 2)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert 2000 <= Checkpoints(tmp_path / "checkpoints").steps()[0] < 5000
    assert main(flags) == 0
    assert [row["step"] for row in metrics(tmp_path)] == list(range(0, 6000, 1000))
    assert metrics(tmp_path)[-1]["eval/return"] > -250

    session, env = onnxruntime.InferenceSession(tmp_path / "final/policy.onnx"), gymnasium.make("Pendulum-v1")
    obs, _ = env.reset(seed=3)
    for _ in range(200):
        obs, *_ = env.step(session.run(None, {"obs": obs[None]})[0][0])
    assert obs[0] > math.cos(0.3)
