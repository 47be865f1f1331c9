"""The trainer's end of one life of a Ray worker."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray

from grpo.rollout.config import RayConfig
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.replica import Facts, Lost, Replica
from grpo.rollout.remote.actor import GroupJob, RolloutActor, Setup, list_files
from grpo.runtime.console import say
from grpo.runtime.errors import RunError, UserError, brief

_BYTES_PER_PIECE = 2**26
_SECONDS_BETWEEN_REPORTS = 30
_SECONDS_TO_END = 12
_VARIABLES = {
    # Ray would kill a worker's children first, among them the watchdogs that end its server and clear its files.
    "RAY_kill_child_processes_on_worker_exit": "false",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # the buffer is called on a thread, not on the event loop
}


class RemoteWorker(Replica):
    """Starts a `RolloutActor`, gives it groups, and stands for its sampler in a `Fleet`.

    `get` and `post` reach its vLLM server, so the deliveries treat it as they do one of the trainer's own.
    """

    def __init__(
        self,
        number: int,
        config: RayConfig,
        gpus: int,
        setup: Setup,
        logs: Path,
        start_engine: Callable[["RemoteWorker"], Awaitable[Facts]],
    ) -> None:
        super().__init__(config)
        self.name = f"Ray worker {number}"
        self.url = ""  # known once its process runs
        self._log = logs / f"worker-{number}.log"
        self._start_engine = start_engine
        self._may_share_folders = config.delivery == "auto"
        self._jobs: dict[int, GroupJob] = {}  # by ticket
        self._counts = Counter[str]()  # the engine's, not yet passed on
        self._needs = {"num_cpus": config.cpus, "num_gpus": gpus, "resources": config.resources}
        actor_class: Any = ray.remote(RolloutActor)
        options = {**self._needs, "max_concurrency": 100_000, "runtime_env": {"env_vars": _VARIABLES}}
        self._actor = actor_class.options(**options).remote(setup)

    async def start(self) -> Facts:
        reports = asyncio.create_task(self._report_waiting())
        limit = self.config.start_timeout
        try:
            async with asyncio.timeout(limit):
                address, process = await self.ask("prepare", is_timed=False)
                reports.cancel()
                self.name = f"{self.name} (process {process} on {address})"
                self.url = f"http://{address}"
                facts = await self._start_engine(self)
        except TimeoutError:
            raise self.lose(f"it was not ready in {limit:g} s (rollout.ray.start_timeout)") from None
        finally:
            reports.cancel()
        return facts._replace(library_versions={**facts.library_versions, "ray": ray.__version__})

    async def ask(self, method: str, /, *arguments: Any, is_timed: bool = True, **options: Any) -> Any:
        """Calls a method of the actor. Any failure but the user's or the run's own loses the worker."""
        what = arguments[0] if method == "sampler" else method
        try:
            reply = getattr(self._actor, method).remote(*arguments, **options)
            return await self._unless_lost(reply, what, is_timed)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, RunError | UserError):
                raise error.cause from None
            raise self.lose(str(error.cause) if isinstance(error.cause, Lost) else f"it raised {error}") from None
        except ray.exceptions.RayError as error:
            raise self.lose(f"its process is gone ({brief(error)})") from None

    async def run(self, job: GroupJob) -> dict[str, float]:
        """Returns once the group is in the detached buffer, with the engine's counts since the last that did."""
        self._jobs[job.ticket] = job
        try:
            counts = await self.ask("run", job, is_timed=False)
        finally:
            del self._jobs[job.ticket]
        self._counts.update(counts)
        counts = dict(self._counts)
        self._counts.clear()
        return counts

    async def drain(self) -> None:
        """Has it stop generating, and brings the trainer's drafts up to date. Its groups stay with it."""
        self.is_open = False
        drafts, counts = await self.ask("drain")
        self._counts.update(counts)
        for ticket in drafts.keys() & self._jobs.keys():
            self._jobs[ticket].drafts[:] = drafts[ticket]

    async def open(self) -> None:
        await self.ask("open", self.version)

    async def generate(self, request: Request) -> Generation:
        """For the check of a delivery. A group's requests start in the actor."""
        return await self.ask("sampler", "generate", request, is_timed=False)

    async def abort(self) -> None:
        await self.ask("sampler", "abort")

    async def pause(self) -> None:
        await self.ask("sampler", "pause")

    async def resume(self, label: str, version: int) -> None:
        await self.ask("sampler", "resume", label, version)

    async def progress(self) -> object:
        return await self.ask("progress")

    async def get(self, route: str) -> str:
        return await self.ask("sampler", "get", route)

    async def post(self, route: str, **body: Any) -> str:
        return await self.ask("sampler", "post", route, **body)

    async def mirror(self, folder: Path, is_version: bool = True) -> str:
        """Where it can read a folder of ours: at the same path if it sees that, or else in a copy that we send."""
        listing = list_files(folder)
        if self._may_share_folders:
            if await self.ask("sees", str(folder), listing):
                return str(folder)
            self._may_share_folders = False
            say(f"{self.name} does not see {folder}, so weights reach it through Ray's object store.")
        theirs = await self.ask("new_folder", folder.name if is_version else None)
        for name, (size, _) in listing.items():
            for offset in range(0, max(size, 1), _BYTES_PER_PIECE):
                piece = await asyncio.to_thread(_put, folder / name, offset)
                await self.ask("append", f"{theirs}/{name}", piece)
        return theirs

    async def end(self) -> str:
        self.lose("it was closed")
        try:
            post_mortem = await asyncio.wait_for(self._actor.end.remote(), _SECONDS_TO_END if self.url else 0)
        except (ray.exceptions.RayError, TimeoutError):
            return ""
        finally:
            ray.kill(self._actor)
        if post_mortem:  # its server's log ends with it
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a", encoding="utf-8") as log:
                print(f"{self.name}: {self.lost.result()}.", post_mortem, file=log)
        return post_mortem

    async def _report_waiting(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_REPORTS)
            say(f"{self.name} is starting, or waiting for a machine with {self._needs}.", "dim")


def _put(path: Path, offset: int) -> Any:
    """Puts one piece of a file in Ray's object store."""
    size = min(_BYTES_PER_PIECE, path.stat().st_size - offset)
    return ray.put(np.fromfile(path, np.uint8, size, offset=offset))
