"""Child processes that never outlive the one that started them."""

import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def is_launched() -> bool:
    """Whether `accelerate launch` started us, by itself or through torchrun."""
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def allow_more_sockets() -> None:
    """Raises the limit on open files, which is usually 1,024: each request in flight has a socket."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Child:
    """Runs a command in a process group of its own, beside a watchdog that reads a pipe from us.

    The pipe closes on `kill()` or when we die, by SIGKILL too, and the watchdog then kills the whole group.
    The child need not cooperate, and whatever it started goes with it. With `grace`, the group first gets
    SIGTERM and that many seconds, in which to give back shared memory and the like.
    """

    def __init__(self, command: Sequence[str], grace: int = 0, **options: Any) -> None:
        ask_to_end = f"kill 0; sleep {grace}; " if grace else ""
        watch = f"trap '' TERM; read _; {ask_to_end}kill -9 0"
        self._grace = grace
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", watch], stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **options)

    def exit_status(self) -> int | None:
        return self._process.poll()

    def kill(self) -> int:
        """Ends the child and all that it started. Returns its exit status."""
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        if self._grace and self._watchdog.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._grace)
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._process.kill()
        self._watchdog.wait()
        return self._process.wait()
