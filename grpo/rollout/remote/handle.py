"""The trainer's end of one life of a Ray worker."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray

from grpo.rollout.config import RayConfig
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.replica import Facts, Lost, Replica
from grpo.rollout.remote.actor import RolloutActor, Setup, list_files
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
    """`get` and `post` reach its vLLM server, so the deliveries treat it as they do one of the trainer's own."""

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
        self.name, self.url = f"Ray worker {number}", ""
        self._log = logs / f"worker-{number}.log"
        self._start_engine, self._may_share_folders = start_engine, config.delivery == "auto"
        self._needs = {"num_cpus": config.cpus, "num_gpus": gpus, "resources": config.resources}
        actor_class: Any = ray.remote(RolloutActor)
        options = {**self._needs, "max_concurrency": 100_000, "runtime_env": {"env_vars": _VARIABLES}}
        self._actor = actor_class.options(**options).remote(setup)

    async def start(self) -> Facts:
        reports = asyncio.create_task(self._report_waiting())
        try:
            async with asyncio.timeout(limit := self.config.start_timeout):
                address, process = await self.ask("prepare", is_timed=False)
                reports.cancel()
                self.name, self.url = f"{self.name} (process {process} on {address})", f"http://{address}"
                facts = await self._start_engine(self)
        except TimeoutError:
            raise self.lose(f"it was not ready in {limit:g} s (rollout.ray.start_timeout)") from None
        finally:
            reports.cancel()
        return facts._replace(library_versions={**facts.library_versions, "ray": ray.__version__})

    async def ask(self, method: str, /, *arguments: Any, is_timed: bool = True, **options: Any) -> Any:
        try:
            reply = getattr(self._actor, method).remote(*arguments, **options)
            return await self._unless_lost(reply, arguments[0] if method == "sampler" else method, is_timed)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, RunError | UserError):
                raise error.cause from None
            raise self.lose(str(error.cause) if isinstance(error.cause, Lost) else f"it raised {error}") from None
        except ray.exceptions.RayError as error:
            raise self.lose(f"its process is gone ({brief(error)})") from None

    async def generate(self, request: Request) -> Generation:
        return await self.ask("sampler", "generate", request, is_timed=False)

    async def abort(self) -> None:
        await self.ask("sampler", "abort")

    async def pause(self) -> None:
        await self.ask("sampler", "pause")

    async def resume(self, label: str, version: int) -> None:
        await self.ask("sampler", "resume", label, version)

    async def progress(self) -> object:
        return await self.ask("sampler", "progress")

    async def get(self, route: str) -> str:
        return await self.ask("sampler", "get", route)

    async def post(self, route: str, **body: Any) -> str:
        return await self.ask("sampler", "post", route, **body)

    async def mirror(self, folder: Path, is_version: bool = True) -> str:
        listing = list_files(folder)
        if self._may_share_folders:
            if await self.ask("sees", str(folder), listing):
                return str(folder)
            self._may_share_folders = False
            say(f"{self.name} does not see {folder}, so weights reach it through Ray's object store.")
        theirs = await self.ask("new_folder", folder.name if is_version else None)
        for name, (size, _) in listing.items():
            for offset in range(0, max(size, 1), _BYTES_PER_PIECE):
                await self.ask("append", f"{theirs}/{name}", await asyncio.to_thread(_put, folder / name, offset))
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
    return ray.put(np.fromfile(path, np.uint8, min(_BYTES_PER_PIECE, path.stat().st_size - offset), offset=offset))
