"""The requests that the local engine has in flight: in this process, or spread over the ranks."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from grpo.models.hardware import working_memory
from grpo.models.policy import Policy
from grpo.models.weights import Weights, fill
from grpo.rollout.engine import Generation, Request
from grpo.rollout.local.plain import PlainDecoder
from grpo.rollout.local.sampling import Draft
from grpo.rollout.local.shared import SharedPrefixDecoder
from grpo.runtime.ranks import Ranks

_SECONDS_PER_TURN = 0.5


class Decoder(Protocol):
    def step(self) -> bool:
        """Takes drafts from the queue and extends them. Returns False once it can do no more."""


class Decoding:
    """Requests go by number. A decoder, with its cache and its snapshot of the weights, ends with the last of them."""

    def __init__(self, policy: Policy, tokenizer: Any, memory: int | None = None) -> None:
        self._policy, self._tokenizer, self._memory = policy, tokenizer, memory
        self.is_interrupted = False  # set from another thread, to end a long step early
        self._drafts: dict[int, Draft] = {}
        self._waiting: deque[Draft] = deque()
        self._decoder: Decoder | None = None

    def __len__(self) -> int:
        return len(self._drafts)

    @property
    def tokens_in_flight(self) -> int:
        return sum(len(draft.ids) for draft in list(self._drafts.values()))

    def advance(self, arrived: dict[int, Request], version: int) -> dict[int, Generation]:
        """Takes one step, and returns what it finished."""
        drafts = {number: Draft(request, self._tokenizer.decode) for number, request in arrived.items()}
        self._drafts |= drafts
        self._waiting.extend(draft for draft in drafts.values() if not draft.finish_reason)
        if self._waiting and not self._decoder:
            self._decoder = self._new_decoder()
        if self._decoder and not self._decoder.step():
            self._decoder = None
        return self._take(lambda draft: bool(draft.finish_reason), version)

    def stop(self, version: int) -> dict[int, Generation]:
        """Returns all the rest, as far as they got."""
        self._waiting.clear()
        return self._take(lambda _: True, version)

    def _new_decoder(self) -> Decoder:
        memory = self._memory or working_memory(self._policy.device)
        if self._policy.fast:
            return SharedPrefixDecoder(self._policy, self._waiting, memory)
        return PlainDecoder(self._policy, self._waiting, memory, lambda: self.is_interrupted)

    def _take(self, is_due: Callable[[Draft], bool], version: int) -> dict[int, Generation]:
        due = {number: self._drafts.pop(number) for number, draft in list(self._drafts.items()) if is_due(draft)}
        if not self._drafts:
            self._decoder = None
        return {
            number: Generation(
                np.array(draft.ids, np.int32),
                np.array(draft.logprobs, np.float32),
                np.full(len(draft.ids), version, np.int32),
                draft.finish_reason or "abort",
            )
            for number, draft in due.items()
        }


class SpreadDecoding:
    """Each rank decodes an equal share of the requests, in short turns so that the leader stays responsive.

    Under ZeRO-3 each has a gathered copy of the model meanwhile: ragged decoding would hang sharded ranks.
    """

    def __init__(self, weights: Weights, tokenizer: Any, memory: int | None, ranks: Ranks) -> None:
        self._weights, self._tokenizer, self._memory, self._ranks = weights, tokenizer, memory, ranks
        self.is_interrupted = False
        self._in_flight = 0
        self._own: Decoding | None = None
        ranks.serve(self)

    def emptied(self) -> "SpreadDecoding":
        """Forgets what an interrupted run left in flight."""
        self._in_flight = 0
        return self

    def advance(self, arrived: dict[int, Request], version: int) -> dict[int, Generation]:
        if not self._in_flight:
            self._ranks.call(self._begin)
        # In runs, which keeps most groups on one rank and their prompts computed once.
        runs = np.array_split(list(arrived), self._ranks.count)
        shares = [({number: arrived[number] for number in run.tolist()}, version) for run in runs]
        finished = _merged(self._ranks.each(self._take_turn, shares))
        self._in_flight += len(arrived) - len(finished)
        return finished if self._in_flight else finished | self.stop(version)

    def stop(self, version: int) -> dict[int, Generation]:
        self._in_flight = 0
        return _merged(self._ranks.each(self._end, [version] * self._ranks.count))

    def _begin(self) -> None:
        weights, policy = self._weights, self._weights.policy
        if weights.is_sharded:
            policy = fill(weights.hollow_policy(), weights.pieces(weights.trained | weights.frozen), policy.device)
        self._own = Decoding(policy, self._tokenizer, self._memory)

    def _take_turn(self, share: tuple[dict[int, Request], int]) -> dict[int, Generation]:
        assert self._own is not None
        deadline = time.monotonic() + _SECONDS_PER_TURN
        finished = self._own.advance(*share)
        while self._own and time.monotonic() < deadline:
            finished |= self._own.advance({}, share[1])
        return finished

    def _end(self, version: int) -> dict[int, Generation]:
        own, self._own = self._own, None
        return own.stop(version) if own else {}


def _merged(parts: list[dict[int, Generation]]) -> dict[int, Generation]:
    return {number: generation for part in parts for number, generation in part.items()}
