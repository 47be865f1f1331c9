"""A Python process that answers our messages, one at a time."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from grpo.runtime.processes import Child


class Worker:
    """Runs `module.function(connection)` as a program: multiprocessing would rerun your script, or fork threads."""

    def __init__(self, module: str, function: str) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", __name__, module, function, str(theirs.fileno())]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        with theirs:
            self.child = Child(command, pass_fds=[theirs.fileno()], env=environment)

    def ask(self, message: Any, timeout: float | None) -> Any:
        """Sends a message and returns the reply. With none in time it is killed: a late one would pass for the next."""
        try:
            self._connection.send(message)
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            raise ChildProcessError(f"its process ended with status {self.child.kill()}") from None
        except KeyboardInterrupt:
            self.child.kill()
            raise
        self.child.kill()
        raise TimeoutError(f"its process did not answer in {timeout} s, and was killed")


if __name__ == "__main__":
    _, module_name, function_name, descriptor = sys.argv
    with suppress(EOFError, ConnectionError):
        getattr(import_module(module_name), function_name)(Connection(int(descriptor)))
