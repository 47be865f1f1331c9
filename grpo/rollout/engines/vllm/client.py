"""The HTTP client of one vLLM server."""

import asyncio
import base64
import io
import json
import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray

from grpo.records import Routing
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.replica import Link, Lost
from grpo.rollout.engines.vllm.connection import http_url, open_session
from grpo.runtime.errors import RunError, brief
from grpo.runtime.replies import read_reply
from grpo.runtime.seeds import derive_seed

GENERATE = "/inference/v1/generate"
COMPLETIONS = "/v1/completions"
MAX_REPLY_BYTES = 16_000_000
# Many responses are read at once, so each has a limit of its own: this much for each token, and for 100 more.
MAX_BYTES_PER_TOKEN = 1000
MAX_ROUTING_BYTES = 100  # more for each token, for each layer of a mixture of experts

_NOT_A_LOGPROB = -9999.0  # what vLLM sends for NaN and minus infinity
_HIGHEST_LOGPROB = 1e-3  # 0, but for rounding
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* .*$", re.MULTILINE)


class Refused(RunError):
    """A healthy server answered with an error, and would do so again."""

    status = 0  # the HTTP status


class OtherPrompt(RunError):
    """A server made other ids of a prompt with images than the learner has."""

    place = 0  # of the first that differs


class Client(Link):
    """Calls one vLLM server. A failed connection, a timeout or an unreadable reply marks the server as lost.

    Its `url` is http://HOST:PORT, or unix:///PATH for a Unix socket.
    """

    def __init__(self, config: VllmConfig, url: str = "") -> None:
        super().__init__(config)
        self.url = url
        self.model = ""  # the name to sample from: the base's, or an adapter's
        self.takes_seeds = True
        self.expert_layers: tuple[int, ...] = ()  # of the model, if its routing is wanted
        self.routed_layers = 0  # how many layers a reply may have routing for, wanted or not
        self._session: aiohttp.ClientSession | None = None  # made at the first call, once the URL is known

    async def aclose(self) -> None:
        self.lose("it was closed")
        if self._session:
            await self._session.close()

    async def is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError, Lost):
            status, _ = await asyncio.wait_for(self._exchange("GET", "/health"), min(self.config.timeout, 10))
            return status == 200
        return False

    async def get(self, route: str) -> str:
        return await self._call("GET", route)

    async def post(self, route: str, **body: Any) -> str:
        return await self._call("POST", route, body)

    async def call_workers(self, name: str, /, **arguments: str) -> None:
        """Runs a method on each of the server's workers. The call has no timeout of its own."""
        await self._call("POST", "/collective_rpc", {"method": name, "kwargs": arguments}, is_timed=False)

    async def in_time(self, reply: Awaitable[object], what: str) -> None:
        """Awaits the server's answer to `what`, which comes by another way than HTTP."""
        await self._unless_lost(reply, what)

    async def sample(self, request: Request, label: str, version: int, **fields: Any) -> Generation:
        """Samples a response, and checks that it is from the weights of `version`, which the server calls `label`.

        `fields` go in the request's body, and replace those of the same name.
        """
        context = [*request.prompt_ids.tolist(), *request.generated]
        tokens_left = request.sampling.max_tokens - len(request.generated)
        parameters = self._parameters(request, tokens_left)
        body = {"model": self.model, "token_ids": context, "sampling_params": parameters, **fields}
        if request.images:
            body["return_token_ids"] = True
        bytes_per_token = MAX_BYTES_PER_TOKEN + MAX_ROUTING_BYTES * self.routed_layers
        limit = bytes_per_token * (len(context) + tokens_left + 100)
        try:
            reply = json.loads(await self._call("POST", GENERATE, body, is_timed=False, limit=limit))
            (choice,) = reply["choices"]
            ids = choice["token_ids"] or []
            if ids and request.images:
                self._check_prompt(context, reply["prompt_token_ids"])
            reason = choice["finish_reason"]
            tokens = choice["logprobs"]["content"] if ids else []
            logprobs = np.array([token["logprob"] for token in tokens], np.float32)
            labels = {span["version"] for span in choice.get("weight_versions") or []}
            routing = self._routing(choice.get("routed_experts"), request, len(ids))
        except Refused as refusal:
            if refusal.status == 404:  # our adapter is gone
                raise self.lose(str(refusal)) from None
            raise
        except (ValueError, LookupError, TypeError, EOFError, RecursionError) as error:
            raise self.lose(f"its reply to {GENERATE} cannot be read ({brief(error)})") from None
        if ids and labels != {label}:
            raise self.lose(f"it sampled from the weights {sorted(labels)}, not {label!r}; it restarted, or is shared")
        if len(logprobs) != len(ids) or not (logprobs > _NOT_A_LOGPROB).all():
            raise self.lose("it gave log-probs that are missing or not finite")
        if reason == "length" and len(ids) < tokens_left:
            raise RunError(f"The vLLM server at {self.url} cut a response short. Raise its --max-model-len.")
        return Generation(
            ids=np.array(ids, np.int32),
            logprobs=logprobs,
            versions=np.full(len(ids), version, np.int32),
            finish_reason=reason,
            routing=routing,
        )

    async def prompt_logprobs(self, ids: list[int]) -> NDArray[np.float32]:
        """The log-prob of each id but the first, at a temperature of 1. The call has no timeout of its own."""
        body = {"model": self.model, "prompt": ids, "prompt_logprobs": 0, "max_tokens": 1, "temperature": 0}
        limit = MAX_BYTES_PER_TOKEN * (len(ids) + 100)
        try:
            (choice,) = json.loads(await self._call("POST", COMPLETIONS, body, is_timed=False, limit=limit))["choices"]
            places = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
            logprobs = np.array([entries[str(token)]["logprob"] for token, entries in places], np.float32)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self.lose(f"its reply to {COMPLETIONS} cannot be read ({brief(error)})") from None
        if not (logprobs > _NOT_A_LOGPROB).all():
            raise self.lose("it gave log-probs that are missing or not finite")
        if (logprobs > _HIGHEST_LOGPROB).any():
            raise self.lose("it gave logits and not log-probs, so start it without --logprobs-mode")
        return logprobs

    async def token_counters(self) -> list[str]:
        """The lines of the server's metrics that count the tokens it has read and written."""
        return _TOKEN_COUNTERS.findall(await self.get("/metrics"))

    def _check_prompt(self, ours: list[int], theirs: list[int]) -> None:
        if theirs == ours:
            return
        shared = min(len(ours), len(theirs))
        place = next((place for place in range(shared) if ours[place] != theirs[place]), shared)
        error = OtherPrompt(
            f"The vLLM server at {self.url} made {len(theirs)} tokens of a prompt with images, which differ from the "
            f"learner's {len(ours)} at token {place}. It needs the same processor, with the same settings. "
            "The other choice is --rollout.engine local."
        )
        error.place = place
        raise error

    def _routing(self, encoded: str | None, request: Request, new_tokens: int) -> Routing | None:
        """The experts in a reply. vLLM sends a NumPy file with a column for every layer, the dense ones too."""
        if not (encoded and new_tokens and self.expert_layers):
            return None
        sent = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        skipped = _routed_before(request)
        read = len(request.prompt_ids) + len(request.generated) + new_tokens - 1
        if sent.ndim != 3 or skipped + len(sent) != read:
            raise ValueError(f"the routed experts have the shape {sent.shape}, for {read - skipped} tokens")
        routing = sent[:, list(self.expert_layers)].astype(np.int16)
        return np.pad(routing, [(skipped, 0), (0, 0), (0, 0)], constant_values=-1)

    def _parameters(self, request: Request, max_tokens: int) -> dict[str, Any]:
        """vLLM's sampling parameters. They name every setting that could otherwise take the model's own default."""
        sampling = request.sampling
        return {
            "max_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "repetition_penalty": 1,
            # The same seed would give the rest of a response the random numbers that its start had.
            "seed": derive_seed(request.seed, len(request.generated)) if self.takes_seeds else None,
            "logprobs": 0,
            "routed_experts_prompt_start": _routed_before(request) if self.expert_layers else 0,
            "ignore_eos": True,  # so that only our stop tokens count
            "stop_token_ids": sorted(sampling.stop_token_ids),
            "stop": sampling.stop_strings,
            "detokenize": bool(sampling.stop_strings),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    async def _call(
        self, method: str, route: str, body: Any = None, is_timed: bool = True, limit: int = MAX_REPLY_BYTES
    ) -> str:
        """The text of a successful reply. Raises `Lost` if the server is at fault, and otherwise `Refused`."""
        try:
            status, reply = await self._unless_lost(self._exchange(method, route, body, limit), route, is_timed)
        except aiohttp.ClientError as error:
            raise self.lose(f"its connection failed ({brief(error)})") from None
        if status == 200:
            return reply
        answer = f"answered {route} with {status}: {' '.join(reply.split())[:600]}"
        if status >= 500:  # `/health` can stay 200 after a worker has run out of memory
            raise self.lose(f"it {answer}")
        refusal = Refused(f"The vLLM server at {self.url} {answer}")
        refusal.status = status
        raise refusal

    async def _exchange(
        self, method: str, route: str, body: Any = None, limit: int = MAX_REPLY_BYTES
    ) -> tuple[int, str]:
        """One HTTP request. Returns the reply's status and text."""
        self._session = self._session or open_session(self.url)
        async with self._session.request(
            method, http_url(self.url) + route, json=body, allow_redirects=False
        ) as response:
            reply = await read_reply(response, limit)
            if reply is None:
                raise self.lose(f"it answered {route} with more than the limit of {limit:,} bytes")
            return response.status, reply.decode(errors="replace")


def _routed_before(request: Request) -> int:
    """How many tokens' routing the caller has, from the response that it goes on with or from earlier turns."""
    return len(request.prompt_ids) + len(request.generated) - 1 if request.generated else request.routed_tokens
