"""Rollout workers on a real Ray."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from grpo.rollout.remote.handle import RemoteWorker
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.run_folder import RunFolder
from tests.ranks.launching import ACCELERATE, launcher, make_project, run
from tests.runs import is_alive, kill_ranks, low_ids, make_trainer, metrics, processes_in, rollouts, train, wait_for
from tests.servers import CPU_VLLM, TEMPERATURE
from tests.versions import (
    LONG_TAILED,
    Versions,
    assert_each_token_is_of_its_version,
    assert_every_group_is_accounted_for,
    models_by_version,
)

slow = pytest.mark.slow
ROLLOUT = {"engine": "local", "temperature": TEMPERATURE, **LONG_TAILED}
GENTLE = {"learning_rate": 1e-3}
# The first worker to score a group for step 3 dies there, with that group in its hands. An async reward runs in it.
DYING = """
import os, pathlib, time, ray
async def low_ids(completion_ids, trainer_state, log_extra, **_):
    if trainer_state.global_step == 2:
        try:
            os.mkdir({marker!r})
            os.kill(os.getpid(), 9)
        except FileExistsError:
            pass
    where = {{"address": ray.util.get_node_ip_address(), "process": os.getpid(), "sees": os.path.exists({seen!r})}}
    log_extra("where", [where] * len(completion_ids))
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]
"""


def processes_by_group(folder):
    return {one["group_id"]: one["extras"]["where"]["process"] for one in rollouts(folder)}


@slow
@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_two_workers_feed_the_learner_and_a_killed_one_is_replaced(served_model, tmp_path, monkeypatch, engine):
    served_model = str(shutil.copytree(served_model, tmp_path / "grpo-sft"))  # named as versions are
    (tmp_path / "dying.py").write_text(DYING.format(marker=str(tmp_path / "died"), seen=str(tmp_path)))
    versions, start, started, folder = Versions(), RemoteWorker.start, [], tmp_path / "run"

    async def counted(self):
        started.append(await start(self))
        return started[-1]

    def after_the_restart(args, state, control, **_):
        """Steps take far less time than a start."""
        if state.global_step == 5:
            wait_for(lambda: len(started) == 3, 400)

    monkeypatch.setattr(RemoteWorker, "start", counted)
    versions.on_step_end = after_the_restart
    ray = {"workers": 2, "gpus": 0, "delivery": "object_store" if engine == "vllm" else "auto"}
    rollout = {**ROLLOUT, "engine": engine, "vllm": {"executable": CPU_VLLM}, "ray": ray}
    reward, arguments = f"{tmp_path}/dying.py:low_ids", {"callbacks": [versions]}
    train(served_model, folder, reward, arguments=arguments, max_steps=14, rollout=rollout, optim=GENTLE)
    assert_every_group_is_accounted_for(folder)
    assert_each_token_is_of_its_version(folder, versions.models)
    steps, processes = metrics(folder), processes_by_group(folder)
    assert (steps[-1]["ray/restarts"], steps[-1]["groups/trained"]) == (1, 28)
    assert max(row["staleness/max"] for row in steps) in (1, 2)
    assert len(set(processes.values())) == 3
    assert len(list(folder.glob("logs/worker-*.log"))) == (2 if engine == "vllm" else 0)
    assert len({tuple(one["completion_ids"]) for one in rollouts(folder)}) > 100
    wait_for(lambda: not any(map(is_alive, processes.values())), 20)


@slow
def test_on_policy_workers_give_the_run_of_one_process(tiny_model, tmp_path):
    """With an adapter, a closure as the reward, and held-out prompts."""
    scale = 2

    def scaled(completion_ids, log_metric, **_):
        log_metric("calls", 1)
        return [-scale * sum(ids) / len(ids) for ids in completion_ids]

    for name, workers in (("alone", 0), ("ray", 2)):
        rollout = {"engine": "local", "max_staleness": 0, "ray": {"workers": workers, "gpus": 0}}
        settings = {"rollout": rollout, "lora": {"rank": 2}, "data": {"eval_size": 2}, "max_steps": 3}
        train(tiny_model, tmp_path / name, scaled, **settings)
    ours, theirs = (metrics(tmp_path / name) for name in ("ray", "alone"))
    assert all(row["rollout/tokens_computed"] > 8 * (row["completions/mean_length"] - 1) for row in ours[1:])
    for key in ("reward", "eval/reward", "grad_norm", "calls", "eval/calls"):
        expected = [row[key] for row in theirs if key in row]
        assert expected
        assert [row[key] for row in ours if key in row] == pytest.approx(expected, rel=1e-4)


@slow
def test_a_checkpoint_holds_what_a_worker_has_written_and_the_worker_goes_on_from_there(tiny_model, tmp_path):
    rollout = {**ROLLOUT, "ray": {"workers": 1, "gpus": 0}}
    train(tiny_model, tmp_path, rollout=rollout, optim=GENTLE, max_steps=8, save_steps=1, save_total_limit=8)
    checkpoints = RunFolder(tmp_path).checkpoints
    rows = rollouts(tmp_path)
    half_written = 0
    for step in checkpoints.steps():
        for group in checkpoints.load(step)["scheduler"]["unfinished"]:
            trained = [row for row in rows if row["group_id"] == group["group_id"]]
            for draft, row in zip(group["drafts"], trained, strict=True):
                assert row["completion_ids"][: len(draft["ids"])] == draft["ids"].tolist()
                half_written += 0 < len(draft["ids"]) < len(row["completion_ids"])
    assert half_written


@slow
def test_workers_that_keep_dying_stop_the_run_saved(tiny_model, tmp_path):
    async def fatal(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 1:
            os._exit(1)
        return [sum(ids) for ids in completion_ids]

    rollout = {"engine": "local", "max_staleness": 0, "ray": {"workers": 1, "gpus": 0, "max_restarts": 1}}
    with pytest.raises(RunError, match=r"Ray worker 0.* is lost, after 1 restarts in a row: its process is gone"):
        train(tiny_model, tmp_path, fatal, rollout=rollout)
    assert RunFolder(tmp_path).checkpoints.steps() == [1]


@pytest.fixture
def own_tmpdir(monkeypatch):
    """Apart from that of other tests' workers, and short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@slow
def test_zero3_with_workers_is_killed_leaves_nothing_and_resumes(tiny_model, tmp_path, own_tmpdir):
    rollout = {**ROLLOUT, "ray": {"workers": 2, "gpus": 0, "delivery": "object_store"}}
    settings = {"rollout": rollout, "optim": GENTLE, "scoring": {"workers": 1}, "save_steps": 1, "resume": True}
    command = [*launcher("zero3"), *make_project(tmp_path, tiny_model, **settings), "--max_steps"]
    folder, scratch = tmp_path / "run", lambda: set(own_tmpdir.glob("grpo-worker-*"))
    before = scratch()
    with subprocess.Popen(list(map(str, [*command, 1000])), cwd=tmp_path) as process:
        try:
            wait_for(lambda: (folder / "rollouts/step-000003.jsonl").exists() or process.poll(), 400)
            children = processes_in(tmp_path)
            assert len(scratch() - before) == 2
            kill_ranks(tmp_path)
        finally:
            process.kill()
    run([*command, RunFolder(folder).checkpoints.steps()[-1] + 4], tmp_path)
    assert_every_group_is_accounted_for(folder)
    assert_each_token_is_of_its_version(folder, models_by_version(tiny_model, folder))
    wait_for(lambda: not any(is_alive(child.pid) for child in children), 90)  # Ray's agents take a minute
    assert scratch() == before


@slow
def test_workers_on_another_machine_with_no_shared_folder(tiny_model, tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    veth = "ip link add near type veth peer name far"
    if not shutil.which("unshare") or subprocess.run([*isolated, "sh", "-c", veth]).returncode:
        pytest.skip("needs unshare, ip, and permission to make network namespaces")
    model, folder = str(shutil.copytree(tiny_model, tmp_path / "model")), tmp_path / "run"
    ray = {"workers": 2, "gpus": 0, "address": "10.77.0.1:6379", "resources": {"rollout": 1}}
    settings = {"rollout": {**ROLLOUT, "ray": ray}, "optim": GENTLE, "save_steps": 1, "max_steps": 14}
    arguments = make_project(tmp_path, model, DYING.format(marker="/dev/shm/died", seen=model), **settings)
    script = Path(__file__).with_name("two_machines.sh")
    printed = run([*isolated, "sh", script, sys.executable, ACCELERATE, "launch", *arguments], tmp_path)
    assert "through Ray's object store" in " ".join(printed.split())
    assert_every_group_is_accounted_for(folder)
    assert_each_token_is_of_its_version(folder, models_by_version(model, folder))
    places = [one["extras"]["where"] for one in rollouts(folder)]
    assert {(place["address"], place["sees"]) for place in places} == {("10.77.0.2", False)}
    assert metrics(folder)[-1]["ray/restarts"] == 1


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("ray", "cause"),
    [
        ({"address": "auto"}, "set ray.workers too"),
        ({"workers": 1, "resources": {"rollout": 1}}, "Set rollout.ray.address"),
        ({"workers": 99, "gpus": 2}, "99 Ray workers need 198 GPUs"),
    ],
)
def test_workers_that_could_never_start_are_refused_early(tiny_model, tmp_path, ray, cause):
    with pytest.raises(ValueError, match=cause):
        make_trainer(tiny_model, tmp_path, rollout={"ray": ray})


@pytest.mark.usefixtures("no_weights")
def test_a_reward_that_cannot_travel_is_refused_early(tiny_model, tmp_path):
    lock = threading.Lock()

    def guarded(completion_ids, **_):
        with lock:
            return low_ids(completion_ids)

    with pytest.raises(UserError, match="guarded cannot be sent to a Ray worker"):
        make_trainer(tiny_model, tmp_path, guarded, rollout={"ray": {"workers": 1}})
