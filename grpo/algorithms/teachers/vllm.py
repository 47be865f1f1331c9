"""A teacher behind a stock `vllm serve`, which gives the log-probs of a prompt's own ids."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from grpo.algorithms.config import LossConfig
from grpo.algorithms.teachers.interface import HOW_TO_SHORTEN, Logprobs, Teacher
from grpo.algorithms.teachers.vocabulary import check_same_decoding, token_count
from grpo.models.source import ModelSource
from grpo.records import Sample
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.client import Client, Refused
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError, brief
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.ranks import Ranks

T = TypeVar("T")

_REQUESTS_AT_ONCE = 32
_SECONDS_BEFORE_RETRIES = (1, 10, 60)
_PROBE = "One, two, three, four, five, six, seven."


class VllmTeacher(Teacher):
    """Sends each sample's ids as a prompt. It holds no connection between calls."""

    def __init__(self, config: LossConfig, student: ModelSource, longest: int) -> None:
        """Refuses a server that could not score the student's sequences, of up to `longest` tokens."""
        assert config.teacher
        self.readable_ids = token_count(student)
        self._url = config.teacher
        self._name = config.teacher_name
        self._timeout = config.teacher_timeout
        try:
            self._with_server(partial(self._check, student, longest))
        except (Lost, Refused, json.JSONDecodeError, LookupError, TypeError) as error:
            if isinstance(error, Refused) and error.status == 401:
                raise UserError(
                    f"loss.teacher: the vLLM server at {self._url} wants its key: set VLLM_API_KEY."
                ) from None
            cause = error if isinstance(error, Lost | Refused) else f"its reply cannot be read ({brief(error)})"
            raise UserError(f"loss.teacher: no vLLM server that can be a teacher is at {self._url}: {cause}") from None

    def gpu_bytes(self) -> int:
        return 0

    def open(self, ranks: Ranks, device: torch.device) -> Teacher:
        """There is nothing to load."""
        return self

    def score(self, samples: Sequence[Sample]) -> list[Logprobs]:
        """A server that fails is asked again for what is missing. One that goes on failing ends the run."""
        scores: dict[int, Logprobs] = {}
        for pause in (0, *_SECONDS_BEFORE_RETRIES):
            try:
                self._with_server(partial(self._score_missing, samples, scores, pause))
                return [scores[index] for index in range(len(samples))]
            except Lost as lost:
                failure = f"loss.teacher: the vLLM server at {self._url} failed: {lost}."
                if not pause:
                    warn(f"{failure} It is asked again, up to {len(_SECONDS_BEFORE_RETRIES)} times.")
        raise RunError(failure)

    def _with_server(self, work: Callable[[Client], Awaitable[None]]) -> None:
        async def connected() -> None:
            async with aclosing(Client(VllmConfig(), self._url)) as server:
                await work(server)

        with BackgroundLoop() as loop:
            loop.run(connected())

    async def _in_time(self, reply: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(reply, self._timeout)
        except TimeoutError:
            raise Lost(f"it did not answer in {self._timeout:g} s (loss.teacher_timeout)") from None

    async def _score_missing(
        self, samples: Sequence[Sample], scores: dict[int, Logprobs], pause: float, server: Client
    ) -> None:
        """Adds to `scores`, which has the samples' results by index."""
        await asyncio.sleep(pause)
        server.model = self._name or ""
        missing = iter([index for index in range(len(samples)) if index not in scores])

        async def ask_in_turn() -> None:
            for index in missing:
                sample = samples[index]
                places = np.flatnonzero(sample.loss_mask)
                logprobs = await self._in_time(server.prompt_logprobs(sample.ids[: places[-1] + 1].tolist()))
                scores[index] = logprobs[places - 1]

        await asyncio.gather(*(ask_in_turn() for _ in range(_REQUESTS_AT_ONCE)))

    async def _check(self, student: ModelSource, longest: int, server: Client) -> None:
        models = json.loads(await self._in_time(server.get("/v1/models")))["data"]
        self._name = server.model = self._choose(models)
        context = models[0]["max_model_len"]  # the base's, since an adapter's entry has none
        if context <= longest:  # a request must leave room to write a token
            raise UserError(
                f"loss.teacher: the vLLM server at {self._url} has a context of {context} tokens, and this run needs "
                f"--max-model-len {longest + 1} or more. {HOW_TO_SHORTEN}"
            )

        async def decode(ids: list[int]) -> str:
            reply = await self._in_time(server.post("/detokenize", model=server.model, tokens=ids))
            return str(json.loads(reply)["prompt"])

        await check_same_decoding(student, decode)
        await self._in_time(server.prompt_logprobs(student.tokenizer.encode(_PROBE)[:longest]))

    def _choose(self, models: list[dict[str, Any]]) -> str:
        """The name to ask for. One model may be served under several."""
        names = [model["id"] for model in models]
        if self._name and self._name in names:
            return self._name
        if self._name or len({model["root"] for model in models}) > 1:
            raise UserError(f"Set loss.teacher_name to one of the models at {self._url}: {', '.join(names)}.")
        return str(names[0])
