"""What wandb and TensorBoard show after a resume, by their real clients."""

import shutil
import sys

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo.control import OffPolicyRunner
from grpo.runtime.secrets import MASK
from grpo.runtime.tracking import tracking
from tests.control.envs import Clock
from tests.control.test_command import sac
from tests.control.test_runner import SMALL
from tests.runs import metrics, train
from tests.runtime.wandb_files import wandb_runs

BOTH = ["wandb", "tensorboard"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


def rows(steps, reward):
    return [{"step": step, "reward": reward} for step in steps]


def session(folder, history, new, names=("wandb",)):
    with tracking(names, folder, "id", "name", {}, history) as log:
        for row in new:
            log(row)
    # Offline, two sessions of one run in the same second would share a file.
    for number, path in enumerate(sorted(folder.glob("wandb/offline-run-*"))):
        path.rename(path.with_name(f"offline-run-0{number}"))


def in_wandb(folder, name="reward"):
    return [{step: row[name] for step, row in run.items() if name in row} for run in wandb_runs(folder).values()]


def in_tensorboard(folder, name="reward"):
    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)]


def test_repeated_steps_replace_those_that_were_lost(tmp_path):
    session(tmp_path, [], rows([1, 2, 3, 4, 5], 1), BOTH)
    session(tmp_path, rows([1, 2], 1), rows([3], 2), BOTH)
    session(tmp_path, rows([1, 2], 1) + rows([3], 2), rows([4], 3), BOTH)
    assert in_wandb(tmp_path) == [dict.fromkeys([1, 2, 3, 4, 5], 1), {1: 1, 2: 1, 3: 2, 4: 3}]
    assert in_tensorboard(tmp_path) == [(1, 1), (2, 1), (3, 2), (4, 3)]


@pytest.mark.slow
def test_a_step_whose_evaluation_is_made_up_gets_it(tmp_path):
    session(tmp_path, [], rows([1], 1))
    session(tmp_path, rows([1, 2], 1), [{"step": 2, "eval": 7}])  # interrupted before step 2 was sent
    assert (in_wandb(tmp_path), in_wandb(tmp_path, "eval")) == ([{1: 1, 2: 1}], [{2: 7}])
    session(tmp_path, [*rows([1, 2], 1), {"step": 2, "eval": 7}], [*rows([3], 1), {"step": 3, "eval": 8}])
    assert (in_wandb(tmp_path)[-1], in_wandb(tmp_path, "eval")[-1]) == ({1: 1, 2: 1, 3: 1}, {2: 7, 3: 8})


@pytest.mark.slow
@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_steps_that_were_repeated_unseen_are_replaced_too(tmp_path, is_from_an_earlier_release):
    session(tmp_path, [], rows([1, 2], 1))
    if is_from_an_earlier_release:
        (tmp_path / "wandb/position.json").unlink()
    session(tmp_path, rows([1], 1) + rows([2, 3], 2), rows([4], 2))
    assert in_wandb(tmp_path) == [{1: 1, 2: 1}, {1: 1, 2: 2, 3: 2, 4: 2}]


def test_wandb_gets_the_command_line_without_its_keys(tmp_path, monkeypatch):
    typed = ["grpo", "sac", "--env_kwargs", "{api_key: made-up-key-1, size: 3}"]
    monkeypatch.setattr(sys, "argv", list(typed))
    session(tmp_path, [], rows([1], 1))
    wandb.teardown()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert f"{{api_key: {MASK}, size: 3}}".encode() in stored and b"made-up-key-1" not in stored
    assert sys.argv == typed


def assert_trackers_match_the_log(folder, name, step="step"):
    logged = {row[step]: row[name] for row in metrics(folder) if row.get(name) is not None}
    lost, resumed = in_wandb(folder, name)
    assert resumed == logged != lost
    assert in_tensorboard(folder, name) == [(step, pytest.approx(value)) for step, value in logged.items()]


@pytest.mark.slow
def test_a_resumed_grpo_run(tiny_model, tmp_path):
    train(tiny_model, tmp_path, max_steps=4, save_steps=2, report_to=BOTH)
    shutil.rmtree(tmp_path / "checkpoints/step-4")  # as after a kill
    train(tiny_model, tmp_path, max_steps=3, resume=True, report_to=BOTH)
    assert_trackers_match_the_log(tmp_path, "step_time")


@pytest.mark.slow
def test_a_resumed_sac_run(tmp_path):
    flags = "--env Toy-v0 --logging_steps 2 --save_steps 6 --report_to wandb tensorboard --resume true"
    assert sac(tmp_path, f"{flags} --total_steps 12") == 0
    shutil.rmtree(tmp_path / "checkpoints/step-12")
    assert sac(tmp_path, f"{flags} --total_steps 10") == 0
    assert_trackers_match_the_log(tmp_path, "train_time")


@pytest.mark.slow
def test_a_resumed_runner(tmp_path):
    settings = {"algorithm": SMALL, "logger": "wandb", "log_interval": 1, "save_interval": 2}
    OffPolicyRunner(Clock(), settings, tmp_path).learn(4)
    runner = OffPolicyRunner(Clock(), settings, tmp_path)
    runner.load(tmp_path / "model_2.pt")
    runner.learn(1)
    logged = {row["iteration"]: row["Perf/collection_time"] for row in metrics(tmp_path)}
    assert list(logged) == [1, 2, 3]
    assert in_wandb(tmp_path, "Perf/collection_time")[-1] == logged
