"""A process that samples from a copy of the learner's weights, from its start until it is lost."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from grpo.models.hardware import Precision
from grpo.rollout.config import FleetConfig
from grpo.rollout.engines.interface import Generation, Request
from grpo.runtime.errors import RunError

T = TypeVar("T")


class Lost(Exception):
    """A replica died, hung or stopped serving our weights. A replacement may do better."""


class Facts(NamedTuple):
    """What is known of a replica once it has started."""

    precision: Precision
    is_on_gpu: bool
    library_versions: dict[str, str]


class Link:
    """A connection to another process. Once it is lost, every call raises `Lost`, those under way too."""

    def __init__(self, config: FleetConfig) -> None:
        self.config = config
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # gives the cause

    def lose(self, cause: str) -> Lost:
        """Marks it as lost. Returns the error to raise, which names the first cause."""
        if not self.lost.done():
            self.lost.set_result(cause)
        return Lost(self.lost.result())

    async def _unless_lost(self, reply: Awaitable[T], what: str, is_timed: bool = True) -> T:
        """Awaits a reply, until the link is lost or, if it `is_timed`, the timeout passes. `what` names the call."""
        call = asyncio.ensure_future(reply)
        limit = self.config.timeout if is_timed else None
        try:
            if not self.lost.done():
                outcomes: list[asyncio.Future[Any]] = [call, self.lost]
                await asyncio.wait(outcomes, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise self.lose(f"it did not answer {what} in {self.config.timeout:g} s ({self.config.key}.timeout)")
            return call.result()
        finally:
            call.cancel()


class Replica(Link, ABC):
    """A vLLM server, or a rollout worker on Ray."""

    name: str

    def __init__(self, config: FleetConfig) -> None:
        super().__init__(config)
        self.facts = Facts(precision="bf16", is_on_gpu=False, library_versions={})  # known once it has started
        self.version = -1  # of the weights it holds
        self.is_open = False  # to rollouts, which it is only with checked weights
        self.is_asleep = False
        self.load = 0  # the requests that it was given and has not given back
        self.deliveries = 0  # of weights that passed the check

    @abstractmethod
    async def start(self) -> Facts:
        """Starts the process or connects to it, and returns once it can take weights."""

    @abstractmethod
    async def generate(self, request: Request) -> Generation:
        """Samples one response, or as much of it as is written before an `abort`."""

    @abstractmethod
    async def abort(self) -> None:
        """Has the requests that have reached it return what they have."""

    @abstractmethod
    async def pause(self) -> None:
        """Stops generating, so that new weights can be loaded."""

    @abstractmethod
    async def resume(self, label: str, version: int) -> None:
        """Goes on generating, from the weights that were delivered under `label`."""

    @abstractmethod
    async def progress(self) -> object:
        """Something that changes whenever it reads or writes tokens."""

    @abstractmethod
    async def end(self) -> str:
        """Ends the process, and returns what helps to tell why it was lost, such as the end of its log."""

    async def open(self) -> None:
        """Called when it may serve rollouts again, after a delivery's check or an interrupt."""

    async def sleep(self) -> None:
        """Leaves its GPU to the learner, until the next delivery."""
        self.is_asleep = True

    async def mirror(self, folder: Path) -> str:
        """The path at which it can read a folder of ours."""
        return str(folder)

    def lose(self, cause: str) -> Lost:
        self.is_open = False
        return super().lose(cause)

    async def drain(self) -> None:
        """Closes it to rollouts, and has those in flight return what they have."""
        self.is_open = False
        deadline = time.monotonic() + self.config.timeout
        while self.load:  # a request still on its way misses an abort
            if time.monotonic() > deadline:
                raise self.lose(f"it did not give its requests back in {self.config.timeout:g} s")
            await self.abort()
            await asyncio.sleep(0.02)

    async def watch(self) -> None:
        """Marks it as lost once it dies or hangs. A stuck engine still answers, so progress is what counts."""
        timeout = self.config.timeout
        last_progress = None
        last_moved = time.monotonic()
        while not self.lost.done():
            await asyncio.sleep(min(5, timeout / 4))
            try:
                progress = await self.progress()
            except (Lost, RunError) as error:
                self.lose(str(error))
                return
            if progress != last_progress or not self.load:
                last_progress = progress
                last_moved = time.monotonic()
            elif time.monotonic() - last_moved > timeout:
                self.lose(f"it had requests and wrote no token for {timeout:g} s ({self.config.key}.timeout)")
