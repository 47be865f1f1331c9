"""What a rollout worker needs from an engine: ids in, ids out, one request at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from grpo.records import FinishReason, Ids
from grpo.rollout.config import GenerationConfig


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()

    @classmethod
    def configured(cls, config: GenerationConfig, model_stop_ids: set[int]) -> Self:
        return cls(
            max_tokens=config.max_completion_length,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            stop_token_ids=frozenset([*model_stop_ids, *config.stop_token_ids]),
            stop_strings=tuple(config.stop_strings),
        )

    @property
    def stop_reach(self) -> int:
        """The tokens that a stop string can span. Each is at least a byte; one more keeps a leading space."""
        return max((len(stop.encode()) + 1 for stop in self.stop_strings), default=0)

    def has_stop_string(self, ids: Sequence[int], decode: Callable[[list[int]], str]) -> bool:
        """Looks only at the end of `ids`."""
        tail = decode(list(ids[-self.stop_reach :]))
        return any(stop in tail for stop in self.stop_strings)


@dataclass(frozen=True, eq=False)
class Request:
    prompt_ids: Ids
    sampling: Sampling
    seed: int
    generated: tuple[int, ...] = ()  # an interrupted response to go on with; it counts towards `max_tokens`
    group: int = 0  # requests with the same number share a prompt, and a lower number is needed sooner
    conversation: int | None = None  # requests with the same number are the turns of one episode


@dataclass(frozen=True, eq=False)
class Generation:
    """The new tokens, a stop token included.

    Log-probs are after temperature, and before top-k and top-p unless a vLLM plan has a `truncation`.
    """

    ids: Ids
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    finish_reason: FinishReason

    def followed_by(self, rest: "Generation") -> "Generation":
        return Generation(
            np.concatenate([self.ids, rest.ids]),
            np.concatenate([self.logprobs, rest.logprobs]),
            np.concatenate([self.versions, rest.versions]),
            rest.finish_reason,
        )

    def cut(self, length: int, finish_reason: FinishReason) -> "Generation":
        return Generation(self.ids[:length], self.logprobs[:length], self.versions[:length], finish_reason)


NOTHING = Generation(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.int32), "abort")


class Engine(Protocol):
    library_versions: dict[str, str]  # of what it runs in other processes, known after the first `update`

    async def generate(self, request: Request) -> Generation: ...

    async def interrupt(self) -> None:
        """Makes every request in flight return what it has, with the reason `abort`."""

    async def update(self, version: int) -> None:
        """From now on, samples from the learner's present weights and stamps tokens with `version`."""

    async def release(self) -> None:
        """Until the next `update`, the learner's weights and device are the learner's alone."""

    def take_metrics(self) -> dict[str, float]:
        """Since the last call."""


def cut_at_stop_string(request: Request, rest: Generation, decode: Callable[[list[int]], str]) -> Generation:
    """For an engine that reads `generated` as prompt, and so misses a stop string that begins there."""
    reach = request.sampling.stop_reach if request.generated else 0
    for length in range(1, min(reach, len(rest.ids)) + 1):
        if request.sampling.has_stop_string([*request.generated[-reach:], *rest.ids[:length].tolist()], decode):
            return rest.cut(length, "stop")
    return rest
