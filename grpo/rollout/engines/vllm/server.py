"""A vLLM server as a fleet's replica: its start, the calls around a delivery, its sleep and its end."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from grpo.rollout.engines.interface import NOTHING, Generation, Request, SamplingParams, cut_at_stop_string
from grpo.rollout.engines.replica import Facts, Replica
from grpo.rollout.engines.vllm.client import Client, OtherPrompt, Refused
from grpo.rollout.engines.vllm.hosts import Host
from grpo.rollout.engines.vllm.images import image_part, with_markers
from grpo.rollout.engines.vllm.inspection import BASE_UNCHANGED, inspect_server
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError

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
        self._sent_images: set[str] = set()  # the digests of those that it has had since its caches were cleared
        self._senders: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)  # by a prompt's digests
        if plan.architecture.expert_layers:
            self.routed_layers = plan.architecture.layers
        if plan.replays_routing:
            self.expert_layers = plan.architecture.expert_layers

    async def start(self) -> Facts:
        self.url = self._host.start()
        await self._wait_until_healthy()
        facts = await inspect_server(self, self._plan)
        self.is_asleep = json.loads(await self.get("/is_sleeping"))["is_sleeping"]
        return facts

    async def generate(self, request: Request) -> Generation:
        if len(request.generated) >= request.sampling.max_tokens:
            return NOTHING.cut(0, "length")
        if request.images:
            generation = await self._sample_with_images(request)
        else:
            generation = await self._sample(request)
        return cut_at_stop_string(request, generation, self._decode)

    async def abort(self) -> None:
        await self.post("/abort_requests")

    async def pause(self) -> None:
        if self.is_asleep:  # the cache's memory wakes last, which leaves room to load
            await self.post("/wake_up?tags=weights")
        await self.post("/pause?mode=abort&clear_cache=true")
        self._sent_images.clear()
        self._senders.clear()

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

    async def _sample(self, request: Request, **fields: Any) -> Generation:
        if self._plan.architecture.is_hybrid:
            # Its cache has blocks longer than the probe, which so would not show a state left from other weights.
            fields["cache_salt"] = self._label
        return await self.sample(request, self._label, self.version, **fields)

    async def _sample_with_images(self, request: Request) -> Generation:
        """Samples a response, naming its images and not sending them, unless the server has dropped one."""
        try:
            await self._send_images(request)
            try:
                return await self._sample_showing(request, with_data=False)
            except Refused:
                return await self._sample_showing(request, with_data=True)
        except OtherPrompt as error:
            has_sampled_text = bool(request.generated) or request.conversation is not None
            first, *later = request.images  # an agent may show more, after turns that were sampled
            is_in_later = any(image.places[0] <= error.place <= image.places[-1] + 1 for image in later)
            if not has_sampled_text or error.place <= first.places[-1] + 1 or is_in_later:
                raise
            # As vLLM expands an image for Gemma, it joins runs of newlines anywhere in the context.
            warn(f"{self.name} changed the tokens of a response that it was to go on with, so that one ends there.")
            return NOTHING.cut(0, "length")

    async def _send_images(self, request: Request) -> None:
        """Has the server read a prompt whose images are new to it, while the rest of the prompt's group waits."""
        digests = tuple(image.digest for image in request.images)
        async with self._senders[digests]:
            if not self._sent_images.issuperset(digests):
                only_reading = replace(request, sampling=SamplingParams(max_tokens=1), generated=())
                await self._sample_showing(only_reading, with_data=True)
                self._sent_images.update(digests)

    async def _sample_showing(self, request: Request, with_data: bool) -> Generation:
        """Samples with the request's images, or with their names alone."""
        processor = self._plan.processor
        if not processor:
            raise RunError(f"{self.name} was started for prompts without images, and this one has some.")
        ids = [*with_markers(request.prompt_ids.tolist(), request.images, processor), *request.generated]
        parts = [image_part(image, self._label, with_data) for image in request.images]
        return await self._sample(request, token_ids=ids, content_parts=parts)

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
