"""Child processes that cannot outlive us."""

import subprocess
from collections.abc import Sequence
from typing import Any


class Child:
    """Runs a command in a process group of its own, beside a watchdog that reads a pipe from us.

    The pipe closes on `kill()` or when we die, by SIGKILL too, and the watchdog then kills the whole group.
    The child need not cooperate, and whatever it started goes with it.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        watch = "trap '' TERM; read _; kill -9 0"
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", watch], stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **options)

    def kill(self) -> int:
        """Returns the child's exit status."""
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        self._process.kill()
        self._watchdog.wait()
        return self._process.wait()
