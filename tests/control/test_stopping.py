"""SAC keeps what it has learned when its environment fails, and knows beforehand whether that will fit the disk."""

import math
import os
import signal

import pytest
import torch

from grpo.control import OffPolicyRunner, export, gym_env
from grpo.runtime.errors import RunError
from tests.control.envs import SMALL, Clock, Faulty, Toy, assert_same_state, replay_rows, saved_replays
from tests.control.test_command import sac, saved
from tests.ranks.launching import launcher, run
from tests.runs import ROOT, metrics

CONFIG = {"algorithm": SMALL, "logger": None}


def crash(*_):
    raise ZeroDivisionError("the simulator crashed")


def test_the_runner_saves_the_iteration_before_its_environment_raised(tmp_path):
    runner = OffPolicyRunner(Faulty(8, crash), CONFIG, tmp_path)
    with pytest.raises(ZeroDivisionError, match="the simulator crashed"):
        runner.learn(20)
    state = torch.load(tmp_path / "model_7.pt")["algorithm"]
    assert len(saved_replays(tmp_path)[0]) == 7 * 2
    assert_same_state(state["networks"], runner.alg.state_dict()["networks"])


def test_a_diverged_learner_is_not_saved(tmp_path):
    runner = OffPolicyRunner(Clock(pay=3e38), CONFIG, tmp_path)
    with pytest.raises(RunError, match="diverged"):
        runner.learn(20)
    assert not list(tmp_path.glob("model_*.pt"))


def test_weights_that_the_last_update_spoiled_do_not_replace_a_good_file(tmp_path):
    runner = OffPolicyRunner(Clock(), CONFIG | {"save_total_limit": 1}, tmp_path)
    runner.learn(5)

    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].fill_(math.nan)

    runner.alg.actor_optimizer.register_step_post_hook(spoil)
    with pytest.raises(RunError, match="weights are not finite"):
        runner.learn(1)
    assert [path.name for path in tmp_path.glob("model_*.pt")] == ["model_5.pt"]


def test_an_interrupted_evaluation_keeps_its_row_and_a_resume_completes_it(tmp_path, monkeypatch):
    def evaluate(*arguments, **options):
        evaluations.append(None)
        if len(evaluations) == 2:
            signal.raise_signal(signal.SIGTERM)
        return working(*arguments, **options)

    evaluations = []
    working = gym_env.evaluate
    monkeypatch.setattr(gym_env, "evaluate", evaluate)
    flags = "--env Toy-v0 --total_steps 12 --eval_steps 6 --resume"
    assert sac(tmp_path, flags) == 128 + signal.SIGTERM
    cut_short = metrics(tmp_path)[-1]
    assert cut_short["step"] == 6 and "eval/return" not in cut_short

    assert sac(tmp_path, flags) == 0
    assert [(row["step"], row["eval/return"]) for row in metrics(tmp_path)] == [(0, 6), (6, 6), (12, 6)]
    assert metrics(tmp_path)[1]["Loss/critic"] == cut_short["Loss/critic"]


def test_a_signal_after_the_last_step_lets_the_command_write_its_policy(tmp_path, monkeypatch):
    def export_onnx(*arguments):
        signal.raise_signal(signal.SIGTERM)
        working(*arguments)

    working = export.export_onnx
    monkeypatch.setattr(export, "export_onnx", export_onnx)
    assert sac(tmp_path, "--env Toy-v0 --total_steps 3") == 128 + signal.SIGTERM
    assert (tmp_path / "final/policy.onnx").exists()


def test_the_command_saves_when_its_environment_fails(tmp_path, monkeypatch):
    def step(self, action):
        self.calls = getattr(self, "calls", 0) + 1
        return crash() if self.calls == 10 else working(self, action)

    working = Toy.step
    monkeypatch.setattr(Toy, "step", step)
    with pytest.raises(ZeroDivisionError):
        sac(tmp_path, "--env Toy-v0 --total_steps 50")
    assert len(replay_rows(saved(tmp_path, 9))) == 9


@pytest.mark.slow
def test_every_ranks_buffer_is_saved_when_one_ranks_environment_raises(tmp_path):
    (tmp_path / "script.py").write_text("""
import os
from grpo.control import OffPolicyRunner
from tests.control.envs import Faulty
from tests.control.test_stopping import CONFIG, crash

OffPolicyRunner(Faulty(8 if os.environ["RANK"] == "1" else 0, crash), CONFIG, "run").learn(20)
""")
    printed = run([*launcher("ddp"), "script.py"], tmp_path, False, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "Rank 1 failed" in printed and "the simulator crashed" in printed
    assert torch.load(tmp_path / "run/model_7.pt")["iter"] == 7
    assert [len(rows) for rows in saved_replays(tmp_path / "run")] == [14, 14]
