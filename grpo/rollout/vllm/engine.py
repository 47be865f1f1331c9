"""Keeps servers alive and on the learner's version, and sends requests to them."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, nullcontext, suppress

import torch

from grpo.rollout.engine import NOTHING, Generation, Request, cut_at_stop_string
from grpo.rollout.vllm.client import Server, ServerLost
from grpo.rollout.vllm.delivery import LABEL_PREFIX, Delivery
from grpo.rollout.vllm.hosts import Host
from grpo.rollout.vllm.inspection import inspect_server
from grpo.rollout.vllm.plan import Plan
from grpo.rollout.vllm.probe import Probe
from grpo.rollout.vllm.router import Router
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError

_SECONDS_BETWEEN_REPORTS = 15


class VllmEngine:
    """An `Engine`. A server gets requests only while it holds checked weights, and is drained before they change.

    So each reply is of one version, and the caller goes on with it under the next. A lost server's requests
    return empty, and are sent again the same way. Weights are read only between `update` and `release`.
    The servers end when the event loop cancels its tasks.
    """

    def __init__(
        self,
        plan: Plan,
        hosts: Sequence[Host],
        delivery: Delivery,
        probe: Probe,
        decode: Callable[[list[int]], str],
        compute: Executor,
    ) -> None:
        self.library_versions: dict[str, str] = {}
        self._plan, self._hosts, self._delivery, self._probe = plan, hosts, delivery, probe
        self._decode, self._compute = decode, compute
        self._servers: list[Server] = []
        self._router = Router(self._servers, plan.config.max_requests)
        self._supervisors: list[asyncio.Task[None]] = []
        self._yet_to_serve = set(hosts)
        self._version, self._staged, self._run = -1, "", uuid.uuid4().hex[:8]
        self._may_read_weights = False
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._failure: Exception | None = None
        self._restarts = 0
        self._metrics: dict[str, float] = {}

    async def generate(self, request: Request) -> Generation:
        if len(request.generated) >= request.sampling.max_tokens:
            return NOTHING.cut(0, "length")
        with suppress(ServerLost):
            async with self._router.place(request.group) as server:
                return cut_at_stop_string(request, await server.generate(request), self._decode)
        return NOTHING

    async def interrupt(self) -> None:
        async with self._turn:
            serving = [server for server in self._servers if server.is_open]
            await _on_each(serving, Server.drain)
            self._open(serving)

    async def update(self, version: int) -> None:
        self._supervisors = self._supervisors or [asyncio.create_task(self._supervise(host)) for host in self._hosts]
        async with self._turn:
            self._version, self._may_read_weights = version, True
            self._changed.set()
            await self._deliver()
        await self._until(lambda: not self._yet_to_serve and any(server.is_open for server in self._servers))

    async def release(self) -> None:
        async with self._turn:
            self._may_read_weights = False
            if self._plan.shares_gpu:
                await _on_each(self._servers, self._sleep)
                await self._until(lambda: all(server.is_asleep for server in self._servers))  # or has been ended

    def take_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return {**metrics, "vllm/restarts": self._restarts}

    async def _deliver(self) -> None:
        behind = [server for server in self._servers if not server.is_open and not server.lost.done()]
        behind += [server for server in self._servers if server.is_open and server.version != self._version]
        if not behind:
            return
        began, label = time.perf_counter(), f"{LABEL_PREFIX}{self._run}-{self._version}"
        await asyncio.wrap_future(self._compute.submit(self._stage, label))
        await _on_each(behind, lambda server: self._deliver_to(server, label))
        self._router.forget_homes()
        self._open(behind)
        self._metrics["time/delivery"] = self._metrics.get("time/delivery", 0) + time.perf_counter() - began

    def _stage(self, label: str) -> None:
        if label != self._staged:
            self._probe.check_learner()
            self._delivery.stage(label)
            self._staged = label
        self._free_shared_gpu()

    async def _deliver_to(self, server: Server, label: str) -> None:
        """If sending fails the server stays paused: generating from half-loaded weights would kill it."""
        await server.drain()
        if server.is_asleep:  # the cache's memory wakes last, which leaves room to load
            await server.post("/wake_up?tags=weights")
        await server.post("/pause?mode=abort&clear_cache=true")
        await self._delivery.send(server, label)
        await server.post("/update_weight_version", new_version=label)
        if server.is_asleep:
            await server.post("/wake_up")
        await server.post("/resume")
        server.version, server.label, server.is_asleep = self._version, label, False
        gap = await self._probe.check(server)
        self._metrics["sampling/probe_gap"] = max(gap, self._metrics.get("sampling/probe_gap", 0))
        server.deliveries += 1

    async def _sleep(self, server: Server) -> None:
        await server.drain()
        await server.post(f"/sleep?level={2 if self._delivery.replaces_all_weights else 1}")  # 2 drops the weights
        server.is_asleep = True

    def _free_shared_gpu(self) -> None:
        if self._plan.shares_gpu:
            torch.cuda.empty_cache()

    def _open(self, servers: Sequence[Server]) -> None:
        """All at once, or the first would take every request."""
        for server in servers:
            server.is_open = not server.lost.done()
        self._router.dispatch()
        self._changed.set()

    async def _supervise(self, host: Host) -> None:
        failures = 0
        try:
            while True:
                cause, deliveries = await self._serve(host)
                failures = 1 if deliveries > 1 else failures + 1  # one that served a whole version starts afresh
                if host in self._yet_to_serve:
                    kind = UserError if cause.endswith("status 2") else RunError  # how it rejects its arguments
                    raise kind(f"{host.name} did not start: {cause}. {host.post_mortem()}")
                if failures > (limit := self._plan.config.max_restarts):
                    raise RunError(
                        f"{host.name} is lost, after {limit} restarts in a row: {cause}. {host.post_mortem()}"
                    )
                self._restarts += 1
                warn(f"{host.name} is lost: {cause}. Its requests will be sent again. Restart {failures} of {limit}.")
        except Exception as error:
            self._failure = self._failure or error
            self._router.fail(self._failure)
            self._changed.set()

    async def _serve(self, host: Host) -> tuple[str, int]:
        """One life of a server. Returns why it ended, and how many deliveries it saw."""
        server, watch = Server("", self._plan.config.timeout), None
        try:
            async with self._learner_waiting() if self._plan.shares_gpu else nullcontext():
                self._free_shared_gpu()
                server.url = host.start()
                await self._wait_for_start(host, server)
                self.library_versions["vllm"] = await inspect_server(server, self._plan)
                self._servers.append(server)
            watch = asyncio.create_task(server.watch())
            async with self._learner_waiting():
                await self._deliver()
            if server.deliveries:
                say(f"{host.name} is ready, with version {server.version} of the weights.")
                self._yet_to_serve.discard(host)
                self._changed.set()
            return await asyncio.shield(server.lost), server.deliveries
        except ServerLost as error:
            return str(error), 0
        finally:
            if watch:
                watch.cancel()
            await self._end(host, server)

    async def _end(self, host: Host, server: Server) -> None:
        try:
            with suppress(ServerLost, RunError, TimeoutError):
                if server in self._servers:
                    await asyncio.wait_for(self._delivery.leave(server), 6)
            await server.aclose()
        finally:
            await asyncio.to_thread(host.stop)
        with suppress(ValueError):
            self._servers.remove(server)
        self._changed.set()

    async def _wait_for_start(self, host: Host, server: Server) -> None:
        config = self._plan.config
        limit = config.timeout if config.urls else config.start_timeout
        began, reports = time.monotonic(), 0
        while not await server.is_healthy():
            waited = time.monotonic() - began
            if (status := host.exit_status()) is not None:
                raise ServerLost(f"it exited with status {status}")
            if waited > limit:
                raise ServerLost(
                    f"it did not answer in {limit:g} s (rollout.vllm.{'' if config.urls else 'start_'}timeout)"
                )
            if waited >= reports * _SECONDS_BETWEEN_REPORTS:
                reports += 1
                say(f"{host.name} is starting ({waited:.0f} s). {''.join(host.log()[-1:])[:140]}", "dim")
            await asyncio.sleep(0.5)

    @asynccontextmanager
    async def _learner_waiting(self) -> AsyncIterator[None]:
        """Inside, the learner's weights are those of `_version`, and it does not use its GPU."""
        while True:
            await self._until(lambda: self._may_read_weights)
            async with self._turn:
                if self._may_read_weights:
                    yield
                    return

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure


async def _on_each(servers: Sequence[Server], action: Callable[[Server], Awaitable[None]]) -> None:
    """A server lost on the way is its supervisor's concern."""
    for outcome in await asyncio.gather(*map(action, servers), return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, ServerLost):
            raise outcome
