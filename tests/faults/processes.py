"""Real `grpo` processes that start at once, since each is forked from one that has done the imports."""

import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import patch

from torch.optim.optimizer import register_optimizer_step_pre_hook

from grpo.cli import main
from grpo.trainer.grpo_method import GRPOMethod
from tests.runs import wait_for

_FORKS = multiprocessing.get_context("forkserver")
_OURS = [__name__, "grpo.trainer.trainer", "grpo.control.gym_run", "grpo.control.gym_env"]
_IMPORTED_LATE = ["bitsandbytes", "deepspeed", "onnxscript", "torch.onnx", "transformers.models.llama.modeling_llama"]
_FORKS.set_forkserver_preload(["pytest", *_OURS, *_IMPORTED_LATE])
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


class Process:
    """Runs a command in `folder`, after calling `fault`. It prints to a pipe, which no file limit touches."""

    def __init__(self, folder, words, fault=None, environment=()):
        self.output, theirs = _FORKS.Pipe(duplex=False)
        arguments = folder, list(map(str, words)), fault, dict(environment), theirs
        self._process = _FORKS.Process(target=_run, args=arguments, daemon=True)  # so it ends with the tests
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # a GPU's sums vary, and CUDA does not survive a fork
            self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def end(self):
        """Waits for it. Returns its exit status, and what it printed, on one line."""
        printed = b""
        try:
            while not self.output.closed and self.output.poll(300) and (more := os.read(self.output.fileno(), 2**16)):
                printed += more
            self._process.join(60)
        finally:
            self._process.kill()
            self.output.close()
        return self._process.exitcode, " ".join(printed.decode().split())


def _run(folder, words, fault, environment, output):
    os.chdir(folder)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    output.close()
    if fault:
        fault()
    sys.exit(main(words))


def _on_each_event(hear):
    """`hear` gets lines such as "os.mkdir run/checkpoints", "update" and GRPO's "collect", just before each."""

    def audit(event, arguments):
        if event in _FILE_EVENTS and not isinstance(path := arguments[0], int):
            path = os.fsdecode(path)
            if "run/" in path or event in ("os.remove", "os.rmdir"):  # rmtree gives names, not paths
                hear(f"{event} {path}" + (f" {arguments[1]}" if event == "open" else ""))

    sys.addaudithook(audit)
    register_optimizer_step_pre_hook(lambda *_: hear("update"))
    collect = GRPOMethod.collect
    GRPOMethod.collect = lambda method: hear("collect") or collect(method)


@dataclass
class Kill:
    """SIGKILL, so many file operations or else function calls after the `nth` event that matches `after`.

    A moment is counted and not timed, so that it is the same one on a busy machine. It is counted in the main
    thread, or `in_background` in those that write a checkpoint, which the training's pace does not hold up.
    """

    after: str
    nth: int = 1
    file_operations: int | None = None
    calls: int | None = None
    in_background: bool = False

    def __call__(self):
        matches, operations, calls = 0, count(), count()

        def hear(event):
            nonlocal matches
            matches += bool(re.search(self.after, event))
            if (threading.current_thread() is threading.main_thread()) == self.in_background:
                return
            if matches >= self.nth and self.calls is not None:
                sys.setprofile(lambda *_: next(calls) == self.calls and _die())
            elif matches >= self.nth and next(operations) == self.file_operations:
                _die()

        _on_each_event(hear)


def _die():
    stack = (f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}" for frame, _ in traceback.walk_stack(None))
    os.write(2, f"\nKilled in {' '.join(stack)}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Pause:
    """Holds the process at the `nth` event that matches `at`, for as long as the file `paused` exists."""

    at: str
    nth: int = 1

    def __call__(self):
        matches, flag = count(1), Path("paused")

        def hear(event):
            if re.search(self.at, event) and next(matches) == self.nth:
                flag.touch()
                wait_for(lambda: not flag.exists())

        _on_each_event(hear)


@dataclass
class NoRoom:
    """From the first event that matches `at`, the kernel lets no file grow past `size` bytes."""

    at: str
    size: int

    def __call__(self):
        _on_each_event(lambda event: re.search(self.at, event) and limit_files(self.size))


def limit_files(size):
    sys.dont_write_bytecode = True  # Python would keep a .pyc file that the limit had cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def terminate(processes):
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)
