"""What a rollout worker needs from an engine: ids in, ids out, one request at a time."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from grpo.runtime.records import FinishReason, Ids


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    prompt_ids: Ids
    sampling: Sampling
    seed: int
    generated: tuple[int, ...] = ()  # an interrupted response to go on with; it counts towards `max_tokens`


@dataclass(frozen=True, eq=False)
class Generation:
    """The new tokens, a stop token included. Log-probs are after temperature and before top-k and top-p."""

    ids: Ids
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    finish_reason: FinishReason


class Engine(Protocol):
    async def generate(self, request: Request) -> Generation: ...

    async def interrupt(self) -> None:
        """Makes every request in flight return what it has, with the reason `abort`."""

    async def update(self, version: int) -> None:
        """From now on, samples from the learner's present weights and stamps tokens with `version`."""
