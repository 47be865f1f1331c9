"""Environments and tools on the workers of a real Ray."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

from grpo.rollout.remote.handle import RemoteWorker
from grpo.runtime import cluster
from grpo.runtime.errors import UserError
from tests import tiny
from tests.envs.toys import Chatter
from tests.rollout.agents.test_episodes import RETURN, settings
from tests.rollout.agents.test_placement import train_calling
from tests.rollout.agents.test_tool_environments import TALLY
from tests.runs import ROOT, is_alive, make_trainer, metrics, rollouts, train, wait_for
from tests.versions import Versions, assert_every_group_is_accounted_for

# The episodes of row 2 wait, after one turn, for the next weights. The first episode of row 6 kills its worker.
HELD = """
import os, pathlib, time

class Held:
    def __init__(self, folder, seed):
        self.folder = pathlib.Path(folder)

    def reset(self, seed=None, answer=""):
        self.row, self.turn = int(answer), 0
        return "Hello"

    def step(self, reply):
        self.turn += 1
        if (self.row, self.turn) == (2, 1):  # of the second batch, which starts under version 0
            (self.folder / "waiting").touch()
            while not (self.folder / "delivered").exists():
                time.sleep(0.01)
        if (self.row, self.turn) == (6, 2) and not (self.folder / "died").exists():
            (self.folder / "died").touch()
            os.kill(os.getpid(), 9)
        return "And?", sum(reply.encode()) % 7, self.turn == 3, {}

    def close(self):
        pass
"""


@pytest.fixture(scope="module")
def one_ray():
    ray = cluster.connect(cpus=2)
    yield
    ray.shutdown()


def on_workers(count, **more):
    return {"engine": "local", "max_staleness": 0, "ray": {"workers": count, "gpus": 0}, **more}


def assert_same_episodes(folder, other):
    ours = rollouts(folder)
    theirs = rollouts(other)
    assert len(ours) == len(theirs) > 0
    for our, their in zip(ours, theirs, strict=True):
        assert our.pop("logprobs") == pytest.approx(their.pop("logprobs"), abs=1e-4)
        assert our == their
    for our, their in zip(metrics(folder), metrics(other), strict=True):
        names = [name for name in their if name.removeprefix("eval/").startswith(("episodes/", "tools/", "reward"))]
        assert names
        assert {name: our[name] for name in names} == pytest.approx({name: their[name] for name in names})


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
def test_an_environment_gives_the_run_of_one_process_with_its_crashes(tiny_model, tmp_path):
    for name, workers in (("alone", 0), ("ray", 2)):
        options = settings(on_workers(workers), env=f"{ROOT}/tests/envs/toys.py:Echo", scenario="raise")
        train(tiny_model, tmp_path / name, RETURN, data={"eval_size": 2}, **options)
    assert {row["extras"]["end"] for row in rollouts(tmp_path / "ray")} == {"done", "crash"}
    assert_same_episodes(tmp_path / "ray", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
def test_tools_from_python_give_the_run_of_one_process_and_may_use_signals(tmp_path):
    class Found(dict):
        pass

    def look() -> dict:
        """Gives an object of a class that cannot be imported."""
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return Found(answer=42)

    async def divide() -> float:
        """Fails."""
        return 1 / 0

    def found(completions, **_):
        return [one[1]["content"]["answer"] + (type(one[1]["content"]).__name__ == "Found") for one in completions]

    for name, workers in (("alone", 0), ("ray", 1)):
        rollout = on_workers(workers, max_completion_length=400, group_size=2, prompts_per_step=1)
        train_calling(tmp_path / name, ["look", "divide"], found, [look, divide], rollout=rollout)
    assert [row["reward"] for row in rollouts(tmp_path / "ray/run")] == [43, 43]
    assert metrics(tmp_path / "ray/run")[0]["tools/failure_frequency"] == 0.5
    assert_same_episodes(tmp_path / "ray/run", tmp_path / "alone/run")


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
def test_rewards_read_environments_that_cannot_leave_their_thread(tmp_path):
    episodes = {"environment_factory": f"{TALLY}:Tally", "pool_size": 1}
    for name, workers in (("alone", 0), ("ray", 1)):
        rollout = on_workers(workers, max_completion_length=400, group_size=2, prompts_per_step=2)
        train_calling(tmp_path / name, ["add", "greet", "add"], f"{TALLY}:totals", episodes=episodes, rollout=rollout)
    assert [row["rewards"] for row in rollouts(tmp_path / "ray/run")] == [{"totals": 6, "Tally": 3}] * 4
    assert_same_episodes(tmp_path / "ray/run", tmp_path / "alone/run")


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
def test_an_environment_from_python_has_signals_in_a_process_and_is_closed(tiny_model, tmp_path):
    class Alarmed(Chatter):
        def step(self, reply):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            return "", os.getpid(), True, {}

        def close(self):
            (tmp_path / f"closed-{os.getpid()}").touch()

    options = settings(on_workers(1), env=None, pool_size=2)
    train(tiny_model, tmp_path / "run", RETURN, arguments={"env_factory": Alarmed}, max_steps=1, **options)
    processes = {int(row["reward"]) for row in rollouts(tmp_path / "run")}
    assert len(processes) == 2
    assert {path.name for path in tmp_path.glob("closed-*")} == {f"closed-{process}" for process in processes}
    wait_for(lambda: not any(map(is_alive, processes)), 20)


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
def test_an_episode_spans_new_weights_and_starts_again_if_its_worker_is_lost(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "held.py").write_text(HELD)
    versions = Versions()
    versions.on_step_end = lambda *_, **__: wait_for((tmp_path / "waiting").exists)
    open_gate = RemoteWorker.open

    async def noted(worker):
        await open_gate(worker)
        if worker.version == 1:
            (tmp_path / "delivered").touch()

    monkeypatch.setattr(RemoteWorker, "open", noted)
    env = {"env": f"{tmp_path}/held.py:Held", "scenario": str(tmp_path), "columns": ["answer"]}
    options = settings(on_workers(1, max_staleness=1), **env) | {"data": {"shuffle_dataset": False}}
    folder = tmp_path / "run"
    train(tiny_model, folder, RETURN, arguments={"callbacks": [versions]}, max_steps=5, **options)

    assert_every_group_is_accounted_for(folder)
    assert metrics(folder)[-1]["ray/restarts"] == 1
    assert max(row["staleness/max"] for row in metrics(folder)) == 1
    rows = rollouts(folder)
    assert [sorted(set(row["versions"])) for row in rows if row["group_id"] == 2] == [[0, 1]] * 4
    for row in rows:
        turns = row["extras"]["messages"][::2]
        assert (len(turns), row["extras"]["end"]) == (3, "done")
        assert row["reward"] == sum(sum(turn["content"].encode()) % 7 for turn in turns)
        for version in set(row["versions"]):
            with torch.no_grad():
                expected = tiny.plain_logprobs(versions.models[version], row["prompt_ids"], row["completion_ids"], 0.7)
            sampled = (np.array(row["versions"]) == version) & np.array(row["loss_mask"], bool)
            assert np.array(row["logprobs"])[sampled] == pytest.approx(expected.numpy()[sampled], abs=1e-3)


@pytest.mark.usefixtures("no_weights")
def test_an_environment_or_a_tool_that_cannot_be_sent_is_refused_early_with_the_cause(tiny_model, tmp_path):
    lock = threading.Lock()

    def guarded() -> bool:
        """Holds what does not pickle."""
        return lock.locked()

    for name, given in {"environment": {"env_factory": guarded}, "tool guarded": {"tools": [guarded]}}.items():
        with pytest.raises(UserError, match=f"The {name} cannot be sent to a Ray worker.*cannot pickle '_thread.lock'"):
            make_trainer(tiny_model, tmp_path, arguments=given, rollout=on_workers(1))
