"""Serves requests from one decode loop."""

import asyncio
from collections import deque
from concurrent.futures import Executor
from typing import Any, Protocol

import numpy as np

from grpo.models.hardware import working_memory
from grpo.models.policy import Policy
from grpo.rollout.engine import Generation, Request
from grpo.rollout.local.plain import PlainDecoder
from grpo.rollout.local.sampling import Draft
from grpo.rollout.local.shared import SharedPrefixDecoder


class Decoder(Protocol):
    def step(self) -> bool:
        """Takes drafts from the queue and extends them. Returns False once it can do no more."""


class LocalEngine:
    """An `Engine`. A decoder, with its cache and its snapshot of the weights, never outlives a version."""

    def __init__(self, policy: Policy, tokenizer: Any, compute: Executor, memory: int | None = None) -> None:
        self._policy, self._tokenizer, self._compute, self._memory = policy, tokenizer, compute, memory
        self.library_versions: dict[str, str] = {}
        self._version = 0
        self._results: dict[Draft, asyncio.Future[Generation]] = {}
        self._arrived: list[Draft] = []
        self._pump: asyncio.Task[None] | None = None
        self._interrupted = False

    async def generate(self, request: Request) -> Generation:
        draft = Draft(request, self._tokenizer.decode)
        if draft.finish_reason:
            return self._generation(draft)
        self._results[draft] = result = asyncio.get_running_loop().create_future()
        self._arrived.append(draft)
        self._pump = self._pump or asyncio.create_task(self._serve())
        return await result

    async def interrupt(self) -> None:
        if self._pump:
            self._interrupted = True
            await asyncio.shield(self._pump)

    async def update(self, version: int) -> None:
        await self.interrupt()
        self._version = version

    async def release(self) -> None:
        await self.interrupt()

    def take_metrics(self) -> dict[str, float]:
        return {}

    async def _serve(self) -> None:
        waiting: deque[Draft] = deque()
        decoder: Decoder | None = None
        try:
            while self._results and not self._interrupted:
                # Only between steps, so that the queue has one user at a time.
                waiting.extend(self._arrived)
                self._arrived.clear()
                if decoder is None:
                    decoder = await asyncio.wrap_future(self._compute.submit(self._new_decoder, waiting))
                if not await asyncio.wrap_future(self._compute.submit(decoder.step)):
                    decoder = None
                self._deliver([draft for draft in self._results if draft.finish_reason])
            self._deliver(list(self._results))
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            self._results, self._arrived, self._pump, self._interrupted = {}, [], None, False

    def _new_decoder(self, waiting: deque[Draft]) -> Decoder:
        memory = self._memory or working_memory(self._policy.device)
        if self._policy.fast:
            return SharedPrefixDecoder(self._policy, waiting, memory)
        return PlainDecoder(self._policy, waiting, memory, lambda: self._interrupted)

    def _deliver(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if not (result := self._results.pop(draft)).done():
                result.set_result(self._generation(draft))

    def _generation(self, draft: Draft) -> Generation:
        ids, logprobs = np.array(draft.ids, np.int32), np.array(draft.logprobs, np.float32)
        return Generation(ids, logprobs, np.full(len(ids), self._version, np.int32), draft.finish_reason or "abort")
