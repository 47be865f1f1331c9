"""A full disk, damage, a rival, changed settings and Slurm's signal, each done to `grpo train` and to `grpo sac`."""

import json
import os
import shutil
import signal
from functools import partial

import psutil
import pytest

from tests.faults.jobs import GRPO, SAC
from tests.faults.processes import Kill, NoRoom, Pause, terminate
from tests.runs import is_alive, metrics, wait_for

pytestmark = pytest.mark.slow

SAVING_6 = r"os\.mkdir run/checkpoints/\.step-6"


@pytest.fixture(params=["grpo", "sac"])
def job(request, tiny_model, tmp_path):
    return GRPO(tmp_path, tiny_model, 8) if request.param == "grpo" else SAC(tmp_path, 8)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_full_disk_stops_the_run_with_one_message_wherever_it_is_met(job):
    # GRPO tries once more as it stops, and then fails at the tokenizer's temporary files.
    checkpoint = "run or a temporary file" if isinstance(job, GRPO) else "run/checkpoints/step-6"
    log = checkpoint if isinstance(job, GRPO) else "run/metrics.jsonl"
    for fault, unwritten, saved in [
        (NoRoom(r"run/\.run\.json", 0), "run/run.json", []),
        (NoRoom(SAVING_6, 1000), checkpoint, [4]),
        (NoRoom(r"open run/metrics\.jsonl a", 10), log, [4]),
        (NoRoom(r"run/\.final", 1000), "run/final", [8]),
    ]:
        status, printed = job.attempt("--save_total_limit", 1, fault=fault)
        assert status == 1 and "Traceback" not in printed, printed
        assert f"error: No room to write {unwritten}" in printed and "File too large" in printed
        assert job.checkpoints.steps() == saved
        assert not list(job.run.rglob("*.partial"))
    job.finish()
    job.assert_nothing_is_lost()


def test_a_damaged_newest_checkpoint_is_kept_aside_and_the_one_before_is_used(job):
    job.attempt(fault=Kill(SAVING_6, file_operations=0))
    tensors = job.checkpoints.path(4) / "tensors.safetensors"
    flipped = bytearray(tensors.read_bytes())
    flipped[-1] ^= 1
    tensors.write_bytes(flipped)
    printed = job.finish()
    assert printed.count("step-4 is damaged (ValueError: tensors.safetensors has changed") == 1
    assert "Resuming from run/checkpoints/step-2" in printed and "to damaged-step-4" in printed
    assert (job.checkpoints.root / "damaged-step-4/tensors.safetensors").read_bytes() == flipped
    job.assert_nothing_is_lost()


def test_a_second_process_is_refused_before_it_loads_and_the_first_goes_on(job):
    (first,) = job.start(fault=Pause(SAVING_6))
    wait_for((job.folder / "paused").exists)
    before = contents(job.run)
    for resume in ("true", "false"):
        status, printed = job.attempt("--resume", resume)
        assert status == 2
        assert printed == f"{job.start_up} error: Another process is using run. Wait, or choose another output_dir."
    assert contents(job.run) == before
    (job.folder / "paused").unlink()
    assert first.end()[0] == 0
    job.assert_nothing_is_lost()


def test_a_changed_setting_is_refused_or_else_said_and_recorded(job):
    rate = "optim.learning_rate" if isinstance(job, GRPO) else "algorithm.learning_rate"
    job.attempt(f"--{rate}", 0.01, fault=Kill(SAVING_6, file_operations=0))
    before = contents(job.run)
    status, printed = job.attempt("--seed", 1)
    assert status == 2
    assert printed == f"{job.start_up} error: seed = 1, but the run being resumed has 0. It cannot change."
    assert contents(job.run) == before

    job.attempt(f"--{rate}", 0.03, fault=Kill(SAVING_6, file_operations=0))  # none of its steps is kept
    assert f"After step 4, {rate} changes from 0.01 to 0.02." in job.finish(f"--{rate}", 0.02)
    assert "changes" not in job.finish(f"--{rate}", 0.02)
    changes = json.loads((job.run / "run.json").read_text())["changes"]
    assert changes == [{"step": 4, "setting": rate, "from": 0.01, "to": 0.02}]


@pytest.mark.parametrize("is_heard", [True, False], ids=["to a log", "through a tee that ends too"])
def test_slurms_sigterm_reaches_every_process_and_the_last_step_is_saved(job, is_heard):
    flags = ["--scoring.workers", 1] if isinstance(job, GRPO) else []
    appends = 5  # steps 0 to 4
    (process,) = job.start(*flags, "--save_steps", 0, fault=Pause(r"open run/metrics\.jsonl a", appends))
    wait_for((job.folder / "paused").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    if not is_heard:
        process.output.close()
    terminate([*children, process])
    (job.folder / "paused").unlink()
    status, printed = process.end()
    assert status == 128 + signal.SIGTERM
    assert ("Stopping: saving step 4." in printed) == is_heard
    assert job.checkpoints.steps()[-1] == metrics(job.run)[-1]["step"] == 4
    wait_for(lambda: not any(is_alive(child.pid) for child in children))
    job.finish()
    job.assert_nothing_is_lost()


def test_slurms_sigterm_reaches_both_ranks_and_the_last_step_is_saved(tiny_model, tmp_path):
    job = GRPO(tmp_path, tiny_model, 5, ranks=2)
    ranks = job.start("--save_steps", 0, fault=Pause(r"open run/rollouts/\.step-000003"))
    wait_for((tmp_path / "paused").exists)
    terminate(ranks)
    (tmp_path / "paused").unlink()
    assert [process.end()[0] for process in ranks] == [128 + signal.SIGTERM] * 2
    assert job.checkpoints.steps() == [3]
    job.finish()
    job.assert_nothing_is_lost()


def test_a_disk_that_fills_under_another_rank_leaves_no_checkpoint_and_one_message(tiny_model, tmp_path):
    job = GRPO(tmp_path, tiny_model, 7, ranks=2, strategy="zero3")
    fault = NoRoom(r"\.step-4\.partial/part-1", 1000)
    (status, printed), (other_status, _) = (
        process.end() for process in job.start("--save_total_limit", 1, fault=fault, victim=1)
    )
    assert (status, other_status) == (1, 1) and "Traceback" not in printed, printed
    assert "error: No room to write run/checkpoints/step-" in printed and "File too large" in printed
    assert [path.name for path in job.checkpoints.root.iterdir()] == ["step-2"]

    part = job.checkpoints.path(2) / "part-1-0.safetensors"
    whole = part.read_bytes()
    part.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    status, printed = job.attempt()
    assert status == 2 and "part-1-0.safetensors has changed" in printed
    part.write_bytes(whole)
    job.finish()
    job.assert_nothing_is_lost()


def test_ranks_that_do_not_share_the_run_folder_are_refused_before_the_weights_load(tiny_model, tmp_path):
    job = GRPO(tmp_path, tiny_model, 2, ranks=2)
    (tmp_path / "other machine").mkdir()
    shutil.copy(tmp_path / "c.yaml", tmp_path / "other machine")
    own_disk = "/proc/self/cwd/run"  # one path, and another folder for each rank
    ranks = job.start("--output_dir", own_disk, fault=partial(os.chdir, "other machine"), victim=1)
    (status, printed), _ = (process.end() for process in ranks)
    assert status == 2 and f"Rank 1 does not share {own_disk} with rank 0" in printed
    assert "Loading the weights" not in printed
    assert not list(tmp_path.rglob("run")) and not list(tmp_path.glob(".*"))


def print_to_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_console_log_on_a_full_disk_does_not_end_the_run(job):
    assert job.attempt(fault=print_to_a_full_disk) == (0, "")
    job.assert_nothing_is_lost()
