"""A vLLM server as a fleet's replica: its start, the calls around a delivery, its sleep and its end."""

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
    """The `Replica` that is one vLLM server. `decode` turns ids into text, to find stop strings."""

    def __init__(self, host: Host, plan: VllmPlan, decode: Callable[[list[int]], str]) -> None:
        super().__init__(plan.config)
        self.name = host.name
        self._host = host
        self._plan = plan
        self._decode = decode
        self._label = ""

    async def start(self) -> Facts:
        self.url = self._host.start()
        await self._wait_until_healthy()
        facts = await inspect_server(self, self._plan)
        self.is_asleep = json.loads(await self.get("/is_sleeping"))["is_sleeping"]
        return facts

    async def generate(self, request: Request) -> Generation:
        if len(request.generated) >= request.sampling.max_tokens:
            return NOTHING.cut(0, "length")
        generation = await self.sample(request, self._label, self.version)
        return cut_at_stop_string(request, generation, self._decode)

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
        level = 1 if self._plan.delivery == "lora" else 2  # 2 drops the weights, and an adapter still needs its base
        await self.post(f"/sleep?level={level}")
        self.is_asleep = True

    async def progress(self) -> object:
        return await self.token_counters()

    async def end(self) -> str:
        try:
            await self.aclose()
        finally:
            await asyncio.to_thread(self._host.stop)
        return self._host.post_mortem()

    async def _wait_until_healthy(self) -> None:
        """Waits for the server to answer. A start can take minutes, so its log's last line is shown now and then."""
        config = self._plan.config
        setting = "timeout" if config.urls else "start_timeout"
        limit = getattr(config, setting)
        began = time.monotonic()
        reports = 0
        while not await self.is_healthy():
            waited = time.monotonic() - began
            status = self._host.exit_status()
            if status is not None:
                raise self.lose(f"it exited with status {status}")
            if waited > limit:
                raise self.lose(f"it did not answer in {limit:g} s ({config.key}.{setting})")
            if waited >= reports * _SECONDS_BETWEEN_REPORTS:
                reports += 1
                last_line = "".join(self._host.log()[-1:])
                say(f"{self.name} is starting ({waited:.0f} s). {last_line[:140]}", "dim")
            await asyncio.sleep(0.5)
