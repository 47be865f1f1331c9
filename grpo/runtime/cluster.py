"""Connects to Ray: the user's cluster, or one of our own on loopback that talks to nothing outside."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.runtime.errors import UserError, brief
from grpo.runtime.extras import require
from grpo.runtime.interrupts import signals_handled

LOOPBACK = "127.0.0.1"

_ALLOWS_NETWORK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0 Ray stays on loopback, on Linux too
_CONNECTING = threading.Lock()
_IS_FORKED = threading.Event()


def _note_fork() -> None:
    if is_connected():
        _IS_FORKED.set()


os.register_at_fork(after_in_child=_note_fork)


def check_not_forked() -> None:
    """Refuses to use Ray in a fork of a process that was connected to it."""
    if _IS_FORKED.is_set():
        raise RuntimeError(
            "This process was forked from one connected to Ray, and its calls would hang. "
            "Start it with multiprocessing.get_context('spawn'), or as a Ray task."
        )


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def connect(address: str | None = None, cpus: int = 1, gpus: Sequence[str] = ()) -> Any:
    """Returns the `ray` module. A connection that this process already has is kept. `cpus` and `gpus` size our own."""
    require("ray")
    check_not_forked()
    import ray

    with _CONNECTING:
        if not ray.is_initialized():
            _initialize(ray, address, cpus, gpus)
    return ray


def credentials() -> dict[str, str]:
    """What another process needs in order to `join` the Ray that this one is connected to."""
    needed = {"address": connect().get_runtime_context().gcs_address}
    if "RAY_AUTH_TOKEN" in os.environ:
        needed["RAY_AUTH_TOKEN"] = os.environ["RAY_AUTH_TOKEN"]
    return needed


def join(given: Mapping[str, str]) -> Any:
    """Connects to the Ray whose `credentials` another process has given."""
    if "RAY_AUTH_TOKEN" in given and not is_connected():
        os.environ["RAY_AUTH_TOKEN"] = given["RAY_AUTH_TOKEN"]
    return connect(given["address"])


def _initialize(ray: Any, address: str | None, cpus: int, gpus: Sequence[str]) -> None:
    address = address or os.environ.get("RAY_ADDRESS")
    is_ours = address in (None, "", "local")
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    if is_ours or str(address).startswith((f"{LOOPBACK}:", "localhost:")):
        # Otherwise Ray finds its address by pointing a socket at a public DNS server, and listens there.
        environment[_ALLOWS_NETWORK] = "0"
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # read at import
    options: dict[str, Any] = {"address": address, "logging_level": logging.ERROR}
    if is_ours:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # its own would be hidden in the private home
        options |= _own_ray(cpus, len(gpus))
        environment |= {"HOME": _private_home(), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    with _environment(environment), signals_handled(signal.default_int_handler):  # Ray would keep SIGTERM
        try:
            ray.init(**options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            attempt = "start Ray" if is_ours else f"reach Ray at {address}"
            raise UserError(f"Cannot {attempt}. {brief(error)}") from None


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(earlier)


def _own_ray(cpus: int, gpus: int) -> dict[str, Any]:
    """The options of `ray.init` for a Ray on this machine alone."""
    return {
        "address": "local",
        "_node_ip_address": LOOPBACK,
        "include_dashboard": False,
        "num_cpus": max(cpus, os.cpu_count() or 1),
        "num_gpus": gpus,
        "resources": {"TPU": 0},  # a node with TPUs asks Google's metadata service about them
        "runtime_env": {"env_vars": {"HOME": str(Path.home())}},
    }


def _private_home() -> str:
    """A home for our own Ray, with a file that keeps it from asking three clouds' metadata services where it is.

    Ray does so even with reports off. The folder is never deleted, since Ray reads it a while after its start.
    """
    home = Path(tempfile.mkdtemp(prefix="grpo-ray-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return str(home)
