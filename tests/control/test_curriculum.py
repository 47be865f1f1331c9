"""A curriculum that sets each episode's parameters."""

import json
import os
import signal
from collections import Counter

import pytest
import torch

from grpo.cli import main
from grpo.control import OffPolicyRunner
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.control.envs import SMALL, Clock, Paid, replay_rows
from tests.control.test_command import QUICK, saved
from tests.ranks.launching import launcher, run
from tests.runs import ROOT, metrics, read_lines

PAY = {"pay": {"min_value": 1, "max_value": 3}}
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


@pytest.mark.slow
def test_each_rank_draws_its_own_tasks_and_all_are_saved(tmp_path):
    for total in (12, 24):
        arguments = flags("run", "tests.control.envs:PaidToy-v0", f"--resume --total_steps {total}")
        run([*launcher("ddp"), "-m", "grpo", *arguments], tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    states = Checkpoints(tmp_path / "run/checkpoints").load(24)["loop"]["curricula"]
    assert [len(state["behavior"]["waiting"]) for state in states] == [4, 4]
    assert len(set(chosen(tmp_path / "run"))) == 8
