"""Tools for a config to name. A worker imports this file, so it needs no library."""

import os
import signal
import time
from dataclasses import dataclass


@dataclass
class Place:
    process: int


def locate() -> Place:
    """Tells where it runs, having set a signal's handler."""
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGALRM, earlier)
    return Place(os.getpid())


def hang() -> None:
    """Never returns."""
    time.sleep(600)


def crash() -> None:
    """Ends its process."""
    os.kill(os.getpid(), 9)
