"""The local engine's state for one request: the response so far, and the random numbers for the rest of it."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from grpo.models.packing import as_bytes, prefix_keys
from grpo.records import FinishReason
from grpo.rollout.engines.interface import Request


class RequestState:
    """A request in flight. It has a random number for each position, so its draws do not depend on its batch.

    Its `context` is what prefill reads: the prompt, and what had been written when it last joined the queue.
    Requests with equal contexts and images have the same `context_key`.
    """

    def __init__(self, request: Request, decode: Callable[[list[int]], str]) -> None:
        self.sampling = request.sampling
        self.images = request.images
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self._request = request
        self._earlier = request.generated
        self._decode = decode
        self._draws = np.random.default_rng(request.seed).random(request.sampling.max_tokens)
        self.finish_reason: FinishReason | None = None if self.tokens_left > 0 else "length"
        self.restart()

    def restart(self) -> None:
        """Makes all that it has written part of its context, to be read again."""
        written = np.array([*self._earlier, *self.ids], np.int32)
        self.context = np.concatenate([self._request.prompt_ids, written], dtype=np.int32)
        self.keys = prefix_keys(self.context, self.images)
        self.context_key = as_bytes(self.keys)
        self._ids_in_context = len(self.ids)

    @property
    def ids_past_context(self) -> list[int]:
        return self.ids[self._ids_in_context :]

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may write."""
        return self.sampling.max_tokens - len(self._earlier) - len(self.ids)

    @property
    def distribution(self) -> tuple[float, float, int]:
        """The settings that requests must share to be sampled in one batch."""
        return self.sampling.temperature, self.sampling.top_p, self.sampling.top_k

    def draws(self, count: int) -> NDArray[np.float64]:
        """The uniform random numbers of its next `count` tokens."""
        position = len(self._earlier) + len(self.ids)
        return self._draws[position : position + count]

    def append(self, token: int, logprob: float) -> None:
        """Adds a sampled token, which may finish the response."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        if token in self.sampling.stop_token_ids or self._wrote_stop_string():
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def _wrote_stop_string(self) -> bool:
        reach = self.sampling.stop_reach
        return reach > 0 and self.sampling.has_stop_string([*self._earlier[-reach:], *self.ids[-reach:]], self._decode)


def requeue(running: Sequence[RequestState], waiting: deque[RequestState]) -> None:
    """Puts the unfinished requests of a batch that is given up at the head of the queue."""
    for request in reversed(running):
        if not request.finish_reason:
            request.restart()
            waiting.appendleft(request)
