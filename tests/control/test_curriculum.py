"""A curriculum that sets each episode's parameters."""

import json
import os
import signal
from collections import Counter

import psutil
import pytest
import torch
from torch._subclasses import FakeTensorMode

from grpo.cli import main
from grpo.control import Dock, OffPolicyRunner
from grpo.control.tasks import BLOCK_STEPS, LOGGED_ENVS, EpisodeTasks
from grpo.curriculum.config import ControlCurriculumConfig
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.control.envs import SMALL, Clock, Paid, replay_rows
from tests.control.test_command import QUICK, saved
from tests.ranks.launching import launcher, run
from tests.runs import ROOT, metrics, read_lines

PAY = {"pay": {"min_value": 1, "max_value": 3}}
DISTANCE = {"distance": {"min_value": 1, "max_value": 3}}
CURRICULUM = {"sampler": "learnability", "num_batch": 2, "parameters": PAY}


def flags(folder, env, more, parameters=PAY):
    words = f"sac --env {env} --output_dir {folder} {QUICK} --curriculum.sampler learnability {more}"
    return [*words.split(), "--curriculum.parameters", json.dumps(parameters)]


def runner(env, folder, **more):
    torch.manual_seed(0)
    return OffPolicyRunner(env, {"algorithm": SMALL, "curriculum": CURRICULUM, "logger": None, **more}, folder)


def chosen(folder):
    return [(row["parameters"]["pay"], row["performance"]) for row in read_lines(folder / "curriculum.jsonl")]


@pytest.mark.parametrize(("env", "factor"), [("PaidToy-v0", 1), ("DoublingToy-v0", 2)])
def test_each_episode_is_played_under_the_task_that_is_logged(env, factor, tmp_path):
    assert main(flags(tmp_path, env, "--num_envs 2 --total_steps 24")) == 0
    pays, returns = zip(*chosen(tmp_path), strict=True)
    assert len(set(pays)) == 8 and returns == pytest.approx([3 * factor * pay for pay in pays])
    stored = replay_rows(saved(tmp_path, 24))
    assert [row[0] for row in stored[::6]] == pytest.approx([factor * pay for pay in pays[::2]])
    assert [row[-1] for row in stored[4::6]] == [3] * 4  # a time limit still has its true last observation
    first, last = metrics(tmp_path)
    assert (first["eval/return"], first["eval/return_std"]) == (6 * factor, 1.5 * factor)  # pays of 1.5 and 2.5
    assert (last["curriculum/pay/min"], last["curriculum/pay/max"]) == (min(pays), max(pays))


def test_a_resume_keeps_the_results_and_draws_new_tasks(tmp_path, capsys):
    for total in (12, 24):
        assert main(flags(tmp_path, "PaidToy-v0", f"--resume --curriculum.num_batch 1 --total_steps {total}")) == 0
    (state,) = Checkpoints(tmp_path / "checkpoints").load(24)["loop"]["curricula"]
    assert [result[-1] for result in state["behavior"]["results"]] == [total for _, total in chosen(tmp_path)]
    assert len(set(chosen(tmp_path))) == 8
    assert main(flags(tmp_path, "PaidToy-v0", "--resume", {"pay": {"min_value": 0, "max_value": 3}})) == 2
    assert "curriculum.parameters.pay.min_value = 0.0, but the run being resumed has 1.0" in capsys.readouterr().err


def test_a_parameter_that_the_environment_lacks_is_named(tmp_path, capsys):
    assert main(flags(tmp_path, "Pendulum-v1", "")) == 2
    assert "no number 'pay'. It has: max_speed, max_torque, dt, g, m, l" in capsys.readouterr().err
    with pytest.raises(UserError, match="set_tasks"):
        runner(Clock(), None)


def test_the_runner_sets_only_environments_that_reset_and_reports_only_whole_episodes(tmp_path):
    runner(Paid(), tmp_path / "whole").learn(6)
    assert [total / pay for pay, total in chosen(tmp_path / "whole")] == pytest.approx([2, 3, 2, 2, 3])
    env = Paid(32)
    runner(env, tmp_path / "cut").learn(6, init_at_random_ep_len=True)
    assert Counter(round(total / pay) for pay, total in chosen(tmp_path / "cut"))[3] == 31


def test_an_interrupt_loses_no_line_of_the_log_and_other_parameters_are_refused(tmp_path):
    env = Paid()
    first, step = runner(env, tmp_path, log_interval=100), env.step
    env.step = lambda actions: signal.raise_signal(signal.SIGINT) if len(env.actions) == 6 else step(actions)
    with pytest.raises(KeyboardInterrupt):
        first.learn(50)
    assert len(chosen(tmp_path)) == 5
    other = runner(Paid(), None, curriculum={"parameters": {"pay": {"min_value": 10, "max_value": 30}}})
    with pytest.raises(UserError, match="The saved curriculum has the parameters"):
        other.load(tmp_path / "model_6.pt")


class PaidDock(Dock):
    """Earns the distance at which its episode began at each step, and never docks."""

    max_episode_length = 5  # so that several episodes end between two reads

    def step(self, actions):
        distances = self.get_observations()["policy"].norm(dim=1)
        obs, _, dones, extras = super().step(torch.zeros_like(actions))
        return obs, distances, dones, extras


def test_tasks_set_ahead_are_credited_with_their_own_episodes_and_only_some_environments_are_logged(tmp_path):
    env = PaidDock(200)
    curriculum = {"sampler": "learnability", "parameters": DISTANCE}
    runner(env, tmp_path, curriculum=curriculum).learn(3 * BLOCK_STEPS)
    lines = read_lines(tmp_path / "curriculum.jsonl")
    assert len(lines) == LOGGED_ENVS * (3 * BLOCK_STEPS // 5)
    distances = [line["parameters"]["distance"] for line in lines]
    assert [line["performance"] for line in lines] == pytest.approx([5 * distance for distance in distances], rel=1e-5)
    assert len(set(distances)) > 3 * LOGGED_ENVS
    (state,) = torch.load(tmp_path / f"model_{3 * BLOCK_STEPS}.pt")["curricula"]
    assert state["behavior"]["rounds"] == 200 * (3 * BLOCK_STEPS // 5) // 8


def test_an_episode_cut_by_a_random_length_is_left_out_though_it_is_read_later(tmp_path):
    trainer = runner(PaidDock(32), tmp_path, curriculum={"parameters": DISTANCE})
    trainer.learn(7)
    trainer.learn(BLOCK_STEPS, init_at_random_ep_len=True)
    lines = read_lines(tmp_path / "curriculum.jsonl")
    assert len(lines) > 32
    assert all(line["performance"] == pytest.approx(5 * line["parameters"]["distance"]) for line in lines)


def test_with_tasks_set_ahead_only_the_last_step_of_a_block_reads_the_device():
    tasks = EpisodeTasks(Dock(4), ControlCurriculumConfig(parameters=DISTANCE), seed=0)
    tasks.begin(at_random_lengths=False)
    with FakeTensorMode():  # its tensors have no values, so whatever would wait for a GPU raises
        for _ in range(BLOCK_STEPS - 1):
            assert tasks.count(torch.ones(4), torch.ones(4, dtype=torch.bool)) == []
        with pytest.raises(RuntimeError):
            tasks.count(torch.ones(4), torch.ones(4, dtype=torch.bool))


def test_pooled_episodes_take_their_tasks_ahead_and_close_ends_the_process_that_fits():
    others = set(psutil.Process().children())
    env = Dock(64)
    set_ahead = []
    env.set_next_tasks = set_ahead.append
    trainer = runner(env, None, curriculum={"sampler": "active", "num_repeat": 4, "parameters": DISTANCE})
    started = set(psutil.Process().children()) - others
    trainer.learn(0)
    trainer.close()
    assert [len(tasks["distance"].unique()) for tasks in set_ahead] == [64]
    assert started and not any(child.is_running() for child in started)


@pytest.mark.slow
def test_each_rank_draws_its_own_tasks_and_all_are_saved(tmp_path):
    for total in (12, 24):
        arguments = flags("run", "tests.control.envs:PaidToy-v0", f"--resume --total_steps {total}")
        run([*launcher("ddp"), "-m", "grpo", *arguments], tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    states = Checkpoints(tmp_path / "run/checkpoints").load(24)["loop"]["curricula"]
    assert [len(state["behavior"]["waiting"]) for state in states] == [4, 4]
    assert len(set(chosen(tmp_path / "run"))) == 8
