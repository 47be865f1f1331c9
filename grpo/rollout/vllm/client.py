"""One server over HTTP, from when it answers until it is lost."""

import asyncio
import json
import os
import re
import time
from contextlib import suppress
from typing import Any

import aiohttp
import numpy as np

from grpo.rollout.engine import Generation, Request
from grpo.runtime.errors import RunError, brief
from grpo.runtime.seeds import derive_seed

GENERATE = "/inference/v1/generate"

_NOT_A_LOGPROB = -9999.0  # what vLLM sends for NaN and minus infinity
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* .*$", re.MULTILINE)


class ServerLost(Exception):
    """It died, hung or stopped serving our weights. A replacement may do better."""


class Refused(RunError):
    """A healthy server said no, and would again."""

    def __init__(self, url: str, route: str, status: int, reply: str) -> None:
        super().__init__(f"The vLLM server at {url} answered {route} with {status}: {' '.join(reply.split())[:600]}")
        self.status = status


class Server:
    """Once it is lost, every call raises `ServerLost`, those under way too."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # gives the cause
        self.model = ""  # the name to sample from: the base's, or an adapter's
        self.dtype, self.is_on_gpu = "", False
        self.takes_seeds = True
        self.version, self.label = -1, ""  # of the weights it holds
        self.is_open = False  # to rollouts, which it is only with checked weights
        self.is_asleep = False
        self.load = 0  # requests given to it and not yet back
        self.deliveries = 0
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            # The server drops idle connections, and one dropped just as it is reused would look like a crash.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    def lose(self, cause: str) -> ServerLost:
        self.is_open = False
        if not self.lost.done():
            self.lost.set_result(cause)
        return ServerLost(self.lost.result())

    async def aclose(self) -> None:
        self.lose("it was closed")
        await self._session.close()

    async def is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            return (await self._exchange("GET", "/health", None, min(self._timeout, 10)))[0] == 200
        return False

    async def get(self, route: str) -> str:
        return await self._call("GET", route, None, self._timeout)

    async def post(self, route: str, **body: Any) -> str:
        return await self._call("POST", route, body, self._timeout)

    async def generate(self, request: Request) -> Generation:
        sampling, label, version = request.sampling, self.label, self.version
        allowance = sampling.max_tokens - len(request.generated)
        parameters = {
            "max_tokens": allowance,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "repetition_penalty": 1,
            # The same seed would give the rest of a response the random numbers that its start had.
            "seed": derive_seed(request.seed, len(request.generated)) if self.takes_seeds else None,
            "logprobs": 0,
            "ignore_eos": True,  # so that only our stop tokens count
            "stop_token_ids": sorted(sampling.stop_token_ids),
            "stop": sampling.stop_strings,
            "detokenize": bool(sampling.stop_strings),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        ids = [*request.prompt_ids.tolist(), *request.generated]
        body = {"model": self.model, "token_ids": ids, "sampling_params": parameters}
        try:
            (choice,) = json.loads(await self._call("POST", GENERATE, body, None))["choices"]
        except Refused as refusal:
            if refusal.status == 404 or refusal.status >= 500:  # our adapter is gone, or somebody paused it
                raise self.lose(str(refusal)) from None
            raise
        ids = choice["token_ids"] or []
        logprobs = np.array([entry["logprob"] for entry in choice["logprobs"]["content"]] if ids else [], np.float32)
        labels = {span["version"] for span in choice.get("weight_versions") or []}
        if ids and labels != {label}:
            raise self.lose(f"it sampled from the weights {sorted(labels)}, not {label!r}; it restarted, or is shared")
        if len(logprobs) != len(ids) or not (logprobs > _NOT_A_LOGPROB).all():
            raise self.lose("it gave log-probs that are missing or not finite")
        if choice["finish_reason"] == "length" and len(ids) < allowance:
            raise RunError(f"The vLLM server at {self.url} cut a response short. Raise its --max-model-len.")
        return Generation(
            np.array(ids, np.int32), logprobs, np.full(len(ids), version, np.int32), choice["finish_reason"]
        )

    async def drain(self) -> None:
        """Closes it to rollouts, and has those in flight return what they have."""
        self.is_open = False
        deadline = time.monotonic() + self._timeout
        while self.load:  # a request still on its way misses an abort
            if time.monotonic() > deadline:
                raise self.lose(f"it did not give its requests back in {self._timeout:g} s")
            await self.post("/abort_requests")
            await asyncio.sleep(0.02)

    async def token_counters(self) -> list[str]:
        return _TOKEN_COUNTERS.findall(await self.get("/metrics"))

    async def watch(self) -> None:
        """Loses a server that dies or hangs. `/health` stays 200 over a stuck engine, so progress is what counts."""
        counters, moved = [""], time.monotonic()
        while not self.lost.done():
            await asyncio.sleep(min(5, self._timeout / 4))
            try:
                latest = await self.token_counters()
            except (ServerLost, Refused) as error:
                self.lose(str(error))
                return
            if latest != counters or not self.load:
                counters, moved = latest, time.monotonic()
            elif time.monotonic() - moved > self._timeout:
                self.lose(f"it had requests and wrote no token for {self._timeout:g} s (rollout.vllm.timeout)")

    async def _call(self, method: str, route: str, body: Any, timeout: float | None) -> str:
        if self.lost.done():
            raise ServerLost(self.lost.result())
        exchange = asyncio.ensure_future(self._exchange(method, route, body, timeout))
        try:
            outcomes: list[asyncio.Future[Any]] = [exchange, self.lost]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not exchange.done():
                raise ServerLost(self.lost.result())
            status, reply = exchange.result()
        except TimeoutError:
            raise self.lose(f"it did not answer {route} in {timeout:g} s (rollout.vllm.timeout)") from None
        except aiohttp.ClientError as error:
            raise self.lose(f"its connection failed ({brief(error)})") from None
        finally:
            exchange.cancel()
        if status >= 500 and not await self.is_healthy():
            raise self.lose(f"its engine failed ({' '.join(reply.split())[:300]})")
        if status != 200:
            raise Refused(self.url, route, status, reply)
        return reply

    async def _exchange(self, method: str, route: str, body: Any, timeout: float | None) -> tuple[int, str]:
        async with (
            asyncio.timeout(timeout),
            self._session.request(method, self.url + route, json=body, allow_redirects=False) as response,
        ):
            return response.status, await response.text(errors="replace")
