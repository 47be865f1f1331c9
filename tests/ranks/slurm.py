"""A real Slurm of one node, in namespaces of its own: its only network is a loopback that nothing else can reach."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.runs import wait_for

PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin", "/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip", "hostname")
NAMESPACES = ("--net", "--uts", "--pid", "--mount")
# Slurm resolves no address on a machine whose only one is 127.0.0.1. The shell stays until our pipe closes.
FIRST_PROCESS = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo && read"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """Runs commands inside the cluster's namespaces."""

    def __init__(self, first_process, folder):
        self._enter = ["nsenter", f"--target={first_process}", *NAMESPACES]
        self._environment = os.environ | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        self._folder = folder

    def start(self, *command):
        with (self._folder / "daemons.log").open("a") as log:
            return subprocess.Popen([*self._enter, *command], env=self._environment, stdout=log, stderr=log)

    def run(self, *command, cwd="/", check=True, **variables):
        """Returns its output."""
        command = [*self._enter, f"--wdns={cwd}", *map(str, command)]
        result = subprocess.run(command, env=self._environment | variables, capture_output=True, text=True, timeout=60)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def job(self, number):
        """The fields of `scontrol show job`."""
        time.sleep(0.3)  # tests ask in a loop
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))


@contextmanager
def private_slurm():
    """Skips the test where Slurm is absent or cannot start. Its daemons and jobs all end with the block."""
    missing = [program for program in PROGRAMS if not shutil.which(program, path=PATH)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)} (Debian's slurmctld, slurmd, slurm-client, munge and iproute2)")
    if os.geteuid():
        pytest.skip("needs root, to start slurmd")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="slurm-")))  # a socket's path must be short
        slurm = Slurm(stack.enter_context(_namespaces()), folder)
        _start_daemons(slurm, folder)
        yield slurm


@contextmanager
def _namespaces():
    """Gives the id of their first process. When that is killed, the kernel kills every other process in them."""
    command = ["unshare", *NAMESPACES, "--mount-proc", "--kill-child", "bash", "-c", FIRST_PROCESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env={"PATH": PATH}, text=True, **pipes) as unshare:
        if not unshare.stdout.readline():
            pytest.skip(f"cannot make namespaces: {unshare.stderr.read()}")
        (first,) = psutil.Process(unshare.pid).children()
        try:
            yield first.pid
        finally:
            first.kill()


def _start_daemons(slurm, folder):
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, cpus=os.cpu_count()))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "state").mkdir()
    (folder / "spool").mkdir()
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    # --force, since only this user can enter the folder of its socket.
    daemons = [slurm.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]

    def one_has_ended():
        return any(daemon.poll() is not None for daemon in daemons)

    wait_for(lambda: one_has_ended() or (folder / "munge.socket").exists())
    daemons += [slurm.start("slurmctld", "-D"), slurm.start("slurmd", "-D")]
    wait_for(lambda: one_has_ended() or slurm.run("sinfo", "--noheader", "--format=%T", check=False) == "idle")
    if one_has_ended():
        pytest.skip(f"Slurm cannot start here: {(folder / 'daemons.log').read_text()[-1000:]}")
