"""`launch/slurm.sh` under a real Slurm."""

import pytest

from grpo.runtime.run_folder import RunFolder
from tests.ranks.launching import make_project
from tests.ranks.slurm import private_slurm
from tests.runs import ROOT, metrics, wait_for

# It holds an attempt up after two steps of two groups, and makes the save outlast the launcher.
REWARD = """
import itertools, os, pathlib, sys, time

attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
calls = itertools.count(1)
delays = [4]


def delay_the_save(event, arguments):
    if event == "os.rename" and "checkpoints" in str(arguments[1]) and delays:
        time.sleep(delays.pop())


def low_ids(completion_ids, **_):
    if next(calls) == 5 and attempt != "2":
        sys.addaudithook(delay_the_save)
        pathlib.Path(f"held-{attempt}").touch()
        time.sleep(600)
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]
"""


@pytest.mark.slow
def test_a_job_saves_before_its_time_limit_and_when_preempted_and_goes_on_each_time(tiny_model, tmp_path):
    _, *flags = make_project(tmp_path, tiny_model, REWARD, max_steps=5, save_steps=0)
    for name in ("launch", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    log = tmp_path / "log"
    checkpoints = RunFolder(tmp_path / "run").checkpoints
    variables = {"RANKS_PER_NODE": "2", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = ["--parsable", "--nodes=1", "--gpus-per-node=0", "--time=60", "--output=log"]

    with private_slurm() as slurm:
        job = slurm.run("sbatch", *options, "launch/slurm.sh", *flags, cwd=tmp_path, **variables)

        def wait_until(condition):
            def is_met():
                fields = slurm.job(job)
                assert fields["JobState"] != "FAILED", log.read_text()
                return condition(fields)

            wait_for(is_met, 300)

        wait_until(lambda _: (tmp_path / "held-0").exists())
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # so Slurm's own clock sends the signal
        wait_until(lambda fields: fields["Restarts"] == "1")
        assert checkpoints.steps() == [2], log.read_text()
        wait_until(lambda fields: fields["JobState"] == "PENDING")
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")

        wait_until(lambda _: (tmp_path / "held-1").exists())
        slurm.run("scontrol", "requeue", job)  # as a preemption does
        wait_until(lambda fields: fields["JobState"] == "PENDING")
        assert checkpoints.steps()[-1] == 4, log.read_text()

        wait_until(lambda fields: fields["JobState"] == "COMPLETED")
        assert slurm.job(job)["Restarts"] == "2"

    printed = log.read_text()
    assert printed.count("Requeueing job") == 1
    assert printed.index("The time limit is near") < printed.index("Saved.") < printed.index("Requeueing job")
    assert printed.count("Resuming from") == 2
    assert [row["step"] for row in metrics(tmp_path / "run") if row["step"]] == [1, 2, 3, 4, 5]
    assert (tmp_path / "run/final/config.json").exists()
