"""A temporary folder that only this user can enter, and that does not outlive this process."""

import os
import subprocess
import tempfile
from pathlib import Path

# A Unix socket's path takes about 100 bytes at most, and vLLM names its own with 36.
_LONGEST_PARENT_OF_SOCKETS = 40


class PrivateFolder:
    """The folder `path`, with mode 0700. A sweeper removes it when its pipe closes, which SIGKILL does too.

    It is in the system's temporary folder. If it is `for_sockets` and that one's path is too long, it is in /tmp.
    """

    def __init__(self, prefix: str = "grpo-", for_sockets: bool = False) -> None:
        parent = tempfile.gettempdir()
        if for_sockets and len(os.fsencode(parent)) > _LONGEST_PARENT_OF_SOCKETS:
            parent = "/tmp"
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        sweep = ["/bin/sh", "-c", 'trap "" TERM; read _; rm -rf "$0"', str(self.path)]
        self._sweeper = subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True)

    def close(self) -> None:
        """Removes it, with all that is in it."""
        if self._sweeper.returncode is None:
            self._sweeper.communicate(b"\n")  # a forked child of ours may hold the pipe open
