"""A run under `accelerate launch` is stopped while its disk is slower than the launcher is patient."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder
from tests.ranks.launching import ACCELERATE, REWARD, launcher, make_project
from tests.runs import kill_ranks, processes_in, wait_for

# The fourth step's reward waits for the signal, and a checkpoint is then held up for as long as the file `slow` exists.
SLOW_DISK = (
    REWARD
    + """
import pathlib, sys, time

def waits(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 3:
        pathlib.Path("waiting").touch()
        time.sleep(600)
    return low_ids(completion_ids)

def hold_up(event, arguments):
    if event == "os.mkdir" and ".step-3" in str(arguments[0]):
        pathlib.Path("saving").touch()
        while pathlib.Path("slow").exists():
            time.sleep(0.05)

sys.addaudithook(hold_up)
"""
)
ONE_PROCESS = [ACCELERATE, "launch", "--num_processes=1"]


@pytest.fixture
def project(tiny_model, tmp_path):
    settings = {"max_steps": 9, "rewards": ["reward.py:waits"], "scoring": {"workers": 1, "timeout": 900}}
    yield list(map(str, make_project(tmp_path, tiny_model, SLOW_DISK, **settings)))
    kill_ranks(tmp_path)


def with_default_signals():
    for number in (signal.SIGINT, signal.SIGHUP):  # a background job ignores them
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.slow
@pytest.mark.parametrize("command", [ONE_PROCESS, launcher("zero3")], ids=["one process", "zero3"])
def test_the_save_after_ctrl_c_outlives_the_launcher_and_holds_the_lock(project, tmp_path, command):
    (tmp_path / "slow").touch()
    folder = RunFolder(tmp_path / "run")
    with subprocess.Popen(
        [*command, *project], cwd=tmp_path, start_new_session=True, preexec_fn=with_default_signals
    ) as process:
        try:
            wait_for(lambda: (tmp_path / "waiting").exists() or process.poll(), 400)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
    wait_for((tmp_path / "saving").exists)
    assert folder.checkpoints.steps() == []
    with pytest.raises(UserError, match="Another process is using"):
        folder.check(resume=True)
    (tmp_path / "slow").unlink()
    wait_for(lambda: not processes_in(tmp_path))
    assert folder.checkpoints.newest_whole().step == 3


@pytest.mark.slow
def test_a_users_own_script_saves_for_longer_than_the_launcher_waits(project, tmp_path):
    (tmp_path / "slow").touch()
    (tmp_path / "script.py").write_text("""
import yaml
from grpo import GRPOConfig, GRPOTrainer
GRPOTrainer(args=GRPOConfig(**yaml.safe_load(open("c.yaml")))).train()
""")
    with subprocess.Popen(
        [*ONE_PROCESS, "script.py"], cwd=tmp_path, start_new_session=True, preexec_fn=with_default_signals
    ) as process:
        try:
            wait_for(lambda: (tmp_path / "waiting").exists() or process.poll(), 400)
            os.killpg(process.pid, signal.SIGINT)
            wait_for((tmp_path / "saving").exists)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(8)
            (tmp_path / "slow").unlink()
            assert process.wait(120) == 130
        finally:
            process.kill()
    wait_for(lambda: not processes_in(tmp_path))
    assert RunFolder(tmp_path / "run").checkpoints.newest_whole().step == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", [ONE_PROCESS, [sys.executable]], ids=["launched", "plain"])
def test_closing_the_terminal_saves_the_last_step(project, tmp_path, command):
    def take_terminal():
        with_default_signals()
        os.login_tty(terminal)

    window, terminal = pty.openpty()
    os.set_blocking(window, False)

    def is_waiting():
        with suppress(BlockingIOError):
            os.read(window, 2**16)
        return (tmp_path / "waiting").exists()

    with subprocess.Popen([*command, *project], cwd=tmp_path, pass_fds=[terminal], preexec_fn=take_terminal) as process:
        try:
            wait_for(is_waiting, 400)
            os.close(terminal)
            os.close(window)
            process.wait(120)
        finally:
            process.kill()
    wait_for(lambda: not processes_in(tmp_path))
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [3]


def detached(folder, work, **options):
    script = f"""
import os, pathlib, signal, sys
from grpo.runtime import detach
detach._SECONDS_OF_SILENCE = 1
detach.detach_from_launcher()
{work}
"""
    return subprocess.Popen([sys.executable, "-c", script], cwd=folder, **options)


@pytest.mark.parametrize(("work", "status"), [("sys.exit(2)", 2), ("signal.raise_signal(9)", -9), ("pass", 0)])
def test_the_launcher_gets_the_runs_exit_status(tmp_path, work, status):
    with detached(tmp_path, work, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b""
    assert process.returncode == status


def test_a_run_that_is_stuck_does_not_outlive_the_launcher_for_ever(tmp_path):
    stuck = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); signal.signal(15, signal.SIG_IGN)"
    with detached(tmp_path, f"{stuck}; print(flush=True); sum(range(10**15))", stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    wait_for(lambda: not processes_in(tmp_path))


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path):
    work = """
from grpo.runtime.interrupts import Interrupts
with (interrupts := Interrupts()).caught(), interrupts.allowed():
    os.killpg(0, signal.SIGHUP)
"""
    with detached(
        tmp_path, work, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ) as process:
        assert process.wait() == 0
