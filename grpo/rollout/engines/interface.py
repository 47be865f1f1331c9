"""The `Engine` protocol, which turns prompt ids into sampled ids, and the records that go in and out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from grpo.records import FinishReason, Ids, Image, Routing
from grpo.rollout.config import GenerationConfig


@dataclass(frozen=True)
class SamplingParams:
    """How to choose a response's tokens, and when to stop."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    stop_token_ids: frozenset[int] = frozenset()  # the only tokens that stop; the model's own EOS must be among them
    stop_strings: tuple[str, ...] = ()  # a response stops at the token that completes one

    @classmethod
    def configured(cls, config: GenerationConfig, model_stop_ids: set[int]) -> Self:
        """A run's settings, with the model's own stop tokens added."""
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
        """The most tokens that a stop string can span. Each is at least a byte; one more keeps a leading space."""
        return max((len(stop.encode()) + 1 for stop in self.stop_strings), default=0)

    def has_stop_string(self, ids: Sequence[int], decode: Callable[[list[int]], str]) -> bool:
        """Whether the text of the last `stop_reach` ids contains a stop string."""
        tail = decode(list(ids[-self.stop_reach :]))
        return any(stop in tail for stop in self.stop_strings)


@dataclass(frozen=True, eq=False)
class Request:
    """What is asked of an engine: one response to one prompt."""

    prompt_ids: Ids
    sampling: SamplingParams
    seed: int
    generated: tuple[int, ...] = ()  # an interrupted response to go on with; it counts towards `max_tokens`
    group: int = 0  # requests with the same number share a prompt, and a lower number is needed sooner
    conversation: int | None = None  # requests with the same number are the turns of one episode
    images: tuple[Image, ...] = ()  # of the prompt
    routed_tokens: int = 0  # how many of the prompt's first tokens the caller has the routing of


@dataclass(frozen=True, eq=False)
class Generation:
    """An engine's answer to a `Request`: the new tokens, a stop token included.

    Log-probs are after temperature, and before top-k and top-p unless a vLLM plan has a `truncation`.
    """

    ids: Ids  # without the request's `generated`
    logprobs: NDArray[np.float32]  # one for each id
    versions: NDArray[np.int32]  # for each id, the version of the weights that sampled it
    finish_reason: FinishReason
    routing: Routing | None = None  # of the whole context and `ids`, less the last token, if the engine gives it

    def followed_by(self, rest: "Generation") -> "Generation":
        """Its tokens and then those of `rest`, whose context was this one's context and tokens."""
        return Generation(
            np.concatenate([self.ids, rest.ids]),
            np.concatenate([self.logprobs, rest.logprobs]),
            np.concatenate([self.versions, rest.versions]),
            rest.finish_reason,
            self._routing_with(rest),
        )

    def cut(self, length: int, finish_reason: FinishReason) -> "Generation":
        """Its first `length` tokens."""
        ids = self.ids[:length]
        routing = self.routing
        if routing is not None:
            dropped = len(self.ids) - len(ids)
            routing = routing[: len(routing) - dropped]
        return Generation(ids, self.logprobs[:length], self.versions[:length], finish_reason, routing)

    def _routing_with(self, rest: "Generation") -> Routing | None:
        """The routing of both. Where both know a token's experts, the first holds: its log-probs came from those."""
        if self.routing is None:
            return rest.routing
        routing = np.pad(self.routing, [(0, len(rest.ids)), (0, 0), (0, 0)], constant_values=-1)
        if rest.routing is None:
            return routing
        return np.where(routing >= 0, routing, rest.routing)


# The answer to a request that was aborted before its first token.
NOTHING = Generation(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.int32), "abort")


class Engine(Protocol):
    """Samples responses from the learner's weights. It sees only token ids, and knows no tasks, chats or rewards.

    Every method is called on one event loop, in this order for each version of the weights:

        await engine.update(version)    # the engine may now read the learner's weights
        await engine.generate(request)  # many at once, with an `interrupt` at any time
        await engine.release()          # the learner may now change them

    An engine that has its own copy of the weights goes on generating after `release`. One that uses the learner's
    model or GPU stops until the next `update`. A batch of requests is the engine's own affair: it takes any number,
    and queues what does not fit.

    It must keep three promises:

    1. Each log-prob is that of the sampled id under the weights that its version names. Only the request's settings
       apply, never a default that ships with the model, such as a repetition penalty.
    2. A request that it cannot finish, as when the weights change or a server dies, returns what it has with the
       reason `abort`. The caller sends it again with those ids in `generated`. An exception ends the run.
    3. It never blocks the event loop. Work on the learner's tensors goes to the `compute` executor that the engine is
       made with, which runs it on the learner's thread.

    To add an engine, write one of these, and give it a name in `ENGINES` in rollout/opening.py. Refuse what it
    cannot do in rollout/plan.py, which runs before any weights load.

    - One that runs in this process implements this protocol, as `LocalEngine` does in local/engine.py.
    - One that runs in other processes implements a `Replica` and a `Delivery`, and gives them to a `Fleet`, as
      vllm/opening.py does. The fleet is the `Engine`: it routes requests, checks each version and restarts the dead.
    """

    # Of the libraries that it runs in other processes, for the run's record. Known after the first `update`.
    library_versions: dict[str, str]

    async def generate(self, request: Request) -> Generation:
        """Samples the tokens that follow the prompt and `request.generated`.

        The finish reason is `stop` after a stop token or a stop string, `length` at `max_tokens`, and else `abort`.
        """

    async def interrupt(self) -> None:
        """Makes every request in flight return what it has, with the reason `abort`. Later requests are served."""

    async def update(self, version: int) -> None:
        """Switches to the learner's present weights, and stamps the tokens sampled from now on with `version`.

        It aborts the requests that run on other weights, and drops all that was cached from those.
        """

    async def release(self) -> None:
        """Leaves the learner's weights and device to the learner alone, until the next `update`."""

    def take_metrics(self) -> dict[str, float]:
        """The metrics since the last call, under the names that the step's log row gives them."""


def cut_at_stop_string(request: Request, rest: Generation, decode: Callable[[list[int]], str]) -> Generation:
    """Ends `rest` at a stop string that begins in `request.generated`.

    An engine that reads `generated` as part of the prompt misses such a string.
    """
    if not request.generated:
        return rest
    reach = request.sampling.stop_reach
    for length in range(1, min(reach, len(rest.ids)) + 1):
        ids = [*request.generated[-reach:], *rest.ids[:length].tolist()]
        if request.sampling.has_stop_string(ids, decode):
            return rest.cut(length, "stop")
    return rest
