"""A vLLM server as a sampler: its start, the calls around a delivery, its sleep and its end."""

import asyncio
import json
import time
from collections.abc import Callable

from grpo.rollout.engines.interface import NOTHING, Generation, Request, cut_at_stop_string
from grpo.rollout.engines.replica import Facts, Replica
from grpo.rollout.engines.vllm.client import Client
from grpo.rollout.engines.vllm.hosts import Host
from grpo.rollout.engines.vllm.inspection import BASE_UNCHANGED, inspect_server
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.runtime.console import say

_SECONDS_BETWEEN_REPORTS = 15


class Server(Client, Replica):
    def __init__(self, host: Host, plan: VllmPlan, decode: Callable[[list[int]], str]) -> None:
        super().__init__(plan.config)
        self.name = host.name
        self._host, self._plan, self._decode = host, plan, decode
        self._label = ""

    async def start(self) -> Facts:
        self.url, config = self._host.start(), self._plan.config
        limit, setting = (config.timeout, "timeout") if config.urls else (config.start_timeout, "start_timeout")
        began, reports = time.monotonic(), 0
        while not await self.is_healthy():
            waited = time.monotonic() - began
            if (status := self._host.exit_status()) is not None:
                raise self.lose(f"it exited with status {status}")
            if waited > limit:
                raise self.lose(f"it did not answer in {limit:g} s ({config.key}.{setting})")
            if waited >= reports * _SECONDS_BETWEEN_REPORTS:
                reports += 1
                say(f"{self.name} is starting ({waited:.0f} s). {''.join(self._host.log()[-1:])[:140]}", "dim")
            await asyncio.sleep(0.5)
        facts = await inspect_server(self, self._plan)
        self.is_asleep = json.loads(await self.get("/is_sleeping"))["is_sleeping"]
        return facts

    async def generate(self, request: Request) -> Generation:
        if len(request.generated) >= request.sampling.max_tokens:
            return NOTHING.cut(0, "length")
        return cut_at_stop_string(request, await self.sample(request, self._label, self.version), self._decode)

    async def abort(self) -> None:
        await self.post("/abort_requests")

    async def pause(self) -> None:
        if self.is_asleep:  # the cache's memory wakes last, which leaves room to load
            await self.post("/wake_up?tags=weights")
        await self.post("/pause?mode=abort&clear_cache=true")

    async def resume(self, label: str, version: int) -> None:
        is_adapter = self._plan.delivery == "lora"
        own_label = label + BASE_UNCHANGED if is_adapter else label
        await self.post("/update_weight_version", new_version=own_label)
        if self.is_asleep:
            await self.post("/wake_up")
        await self.post("/resume")
        self.version = version
        self._label = own_label
        self.is_asleep = False
        if is_adapter:
            self.model = label

    async def sleep(self) -> None:
        await self.drain()
        await self.post(f"/sleep?level={1 if self._plan.delivery == 'lora' else 2}")  # 2 drops the weights
        self.is_asleep = True

    async def progress(self) -> object:
        return await self.token_counters()

    async def end(self) -> str:
        try:
            await self.aclose()
        finally:
            await asyncio.to_thread(self._host.stop)
        return self._host.post_mortem()
