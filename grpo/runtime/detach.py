"""Takes a run out of the launcher's reach, so that a save can take as long as it needs.

After a signal, `accelerate launch` gives its descendants five seconds and then kills them; with several ranks it gives
their process groups thirty. So the process that it started stays behind as a proxy, and the run goes on in a fork
whose parent, the monitor, is no descendant of the launcher:

    launcher -> proxy  <== socket ==>  monitor -> run

The proxy passes signals on, and exits as the run does. If the proxy is lost, the monitor asks the run to stop.
"""

import os
import select
import signal
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import NoReturn

from grpo.runtime.console import say
from grpo.runtime.interrupts import stop_signals

_PING = signal.SIGURG  # a process with no handler ignores it
_SECONDS_OF_SILENCE = 300  # a run that executes no Python for this long is stuck, as in a collective with a lost rank
_SECONDS_BETWEEN_CHECKS = 0.5
_MESSAGE = struct.Struct("i")

launcher_pid = os.getppid()


def detach_from_launcher() -> None:
    """Forks, and returns in the process that is to do the run. Call it before any thread starts or torch loads."""
    proxy_end, monitor_end = socket.socketpair()
    intermediate = os.fork()
    if intermediate:
        monitor_end.close()
        os.waitpid(intermediate, 0)
        _be_proxy(proxy_end)
    proxy_end.close()
    if os.fork():
        os._exit(0)  # which orphans the monitor
    if "TORCHELASTIC_RUN_ID" in os.environ:  # otherwise the run stays in the terminal's job, for Ctrl-Z and debuggers
        os.setpgid(0, 0)
    answers, answers_end = os.pipe()
    run = os.fork()
    if run:
        _be_monitor(run, monitor_end, answers)
    monitor_end.close()
    signal.signal(_PING, lambda *_: _answer_ping(answers_end))
    threading.Thread(target=_stop_with_parent, args=(os.getppid(),), name="grpo-parent", daemon=True).start()


def _stop_with_parent(parent: int) -> None:
    """Stops the run if the monitor dies: nothing would pass a signal on, and the run would keep the GPU."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os.kill(os.getpid(), signal.SIGTERM)


def _answer_ping(answers: int) -> None:
    """Tells the monitor that the run still executes Python."""
    os.dup2(1, 2)  # standard error was a pipe to the launcher, which is gone
    os.write(answers, b".")


def _be_proxy(monitor: socket.socket) -> NoReturn:
    """Passes stop signals on to the run, and ends as the run does."""
    run = _receive(monitor)
    for number in stop_signals():
        signal.signal(number, lambda number, _: _send_signal(run, number))
    while not select.select([monitor], [], [], _SECONDS_BETWEEN_CHECKS)[0]:
        if os.getppid() != launcher_pid:  # it was killed, and so passed no signal on
            os._exit(1)
    status = _receive(monitor)
    if status >= 0:
        os._exit(status)
    if status != -signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    os._exit(1)


def _be_monitor(run: int, proxy: socket.socket, answers: int) -> NoReturn:
    """Reports the run's process id and its exit status to the proxy. Stops the run if the proxy is lost."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    has_ended = threading.Event()

    def watch_proxy() -> None:
        with suppress(ConnectionError):
            proxy.recv(1)  # the proxy sends nothing, so this returns when it ends
        if not has_ended.is_set():
            _stop(run, answers)

    _send(proxy, run)
    threading.Thread(target=watch_proxy, daemon=True).start()
    _, status = os.waitpid(run, 0)
    has_ended.set()
    _send(proxy, os.waitstatus_to_exitcode(status))
    os._exit(0)


def _stop(run: int, answers: int) -> None:
    """Asks the run to save and stop, and kills it only if it falls silent."""
    _send_signal(run, signal.SIGTERM)
    if os.environ.get("RANK", "0") == "0":
        say(f"The launcher is not waiting. Process {run} goes on until it has saved and stopped.")
    last_answer = time.monotonic()
    while time.monotonic() - last_answer < _SECONDS_OF_SILENCE:
        _send_signal(run, _PING)
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        if select.select([answers], [], [], 0)[0]:
            os.read(answers, 1024)
            last_answer = time.monotonic()
    _send_signal(run, signal.SIGKILL)


def _send(proxy: socket.socket, number: int) -> None:
    with suppress(ConnectionError):
        proxy.sendall(_MESSAGE.pack(number))


def _receive(monitor: socket.socket) -> int:
    """The run's process id, and then its exit status. The monitor's own death counts as a failure."""
    message = monitor.recv(_MESSAGE.size, socket.MSG_WAITALL)
    if not message:
        os._exit(1)
    return _MESSAGE.unpack(message)[0]


def _send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
