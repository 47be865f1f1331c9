"""Keeps the launcher from killing a user's own script in the middle of its last save.

The commands leave the launcher's reach instead (see `detach`). A script cannot: by the time that it calls us it has
threads and perhaps a CUDA context, which do not survive a fork.
"""

import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import psutil

from grpo.runtime.console import say

_SECONDS_BEFORE_PAUSING = 1.0  # of the launcher's five


@contextmanager
def launcher_pause() -> Iterator[Callable[[], None]]:
    """Gives a function for a signal handler. From a second after its first call, the launcher waits for this block."""
    requests = SimpleQueue[None]()  # unlike an event, it is safe in a handler that interrupts another
    is_over = threading.Event()

    def pause() -> None:
        requests.get()
        parent = os.getppid()
        if is_over.wait(_SECONDS_BEFORE_PAUSING) or not _is_launcher(parent):
            return
        script = f"trap '' INT TERM HUP; kill -STOP {parent}; read _; kill -CONT {parent}"  # also if we die
        with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True):
            say("The launcher is suspended until this run has saved and stopped.")
            is_over.wait()

    thread = threading.Thread(target=pause, name="grpo-launcher", daemon=True)
    thread.start()
    try:
        yield lambda: requests.put(None)
    finally:
        is_over.set()
        requests.put(None)
        thread.join()


def _is_launcher(pid: int) -> bool:
    with suppress(psutil.Error):
        names = {Path(word).name for word in psutil.Process(pid).cmdline()[:3]}
        return {"accelerate", "launch"} <= names or bool(names & {"accelerate-launch", "accelerate.commands.launch"})
    return False
