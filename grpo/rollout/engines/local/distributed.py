"""Data-parallel decoding: the local engine's requests, shared out among the learner's ranks."""

import time
from typing import Any

import numpy as np

from grpo.models.weights import Weights, fill
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.local.decoding import Decoding
from grpo.runtime.ranks import Ranks

_SECONDS_PER_TURN = 0.5

Finished = dict[int, Generation]


class DistributedDecoding:
    """A `Decoding` on each rank, driven as one. Ranks decode in short turns, so that the leader stays responsive.

    Under ZeRO-3 each has a gathered copy of the model until `forget`: ragged decoding would hang sharded ranks.
    """

    def __init__(self, weights: Weights, tokenizer: Any, memory: int | None, ranks: Ranks) -> None:
        self.tokens_computed = 0
        self.is_interrupted = False
        self._weights = weights
        self._ranks = ranks
        self._own = Decoding(weights.policy, tokenizer, memory)
        self._in_flight = 0
        self._has_begun = False
        self._homes: dict[int | None, int] = {}  # the rank whose cache has each conversation's earlier turns
        ranks.serve(self)

    def emptied(self) -> "DistributedDecoding":
        """Forgets the requests that an interrupted run left in flight, and returns itself."""
        self._in_flight = 0
        self._has_begun = False
        return self

    def advance(self, arrived: dict[int, Request], version: int) -> Finished:
        """Shares out the requests that have arrived, and has each rank take a turn. Returns the finished ones."""
        if not self._has_begun:
            self._homes = {}
            self._ranks.call(self._begin)
            self._has_begun = True
        turns = self._ranks.each(self._take_turn, [(share, version) for share in self._shares(arrived)])
        finished = _merged([own for own, _ in turns])
        self.tokens_computed += sum(tokens for _, tokens in turns)
        self._in_flight += len(arrived) - len(finished)
        return finished

    def stop(self, version: int) -> Finished:
        """Ends every request, and returns each as far as it got."""
        self.emptied()
        return _merged(self._ranks.each(self._end, [version] * self._ranks.count))

    def forget(self) -> None:
        """Frees every rank's caches, unless requests are in flight: the weights cannot change under those."""
        if self._has_begun and not self._in_flight:
            self.stop(version=0)

    def _shares(self, arrived: dict[int, Request]) -> list[dict[int, Request]]:
        """Each rank's part of the requests. A conversation's turn goes to the rank that has its earlier turns.

        New requests are cut into consecutive slices, which keeps most groups on one rank and their prompts computed
        once.
        """
        shares: list[dict[int, Request]] = [{} for _ in range(self._ranks.count)]
        new = []
        for number, request in arrived.items():
            if request.conversation in self._homes:
                shares[self._homes[request.conversation]][number] = request
            else:
                new.append(number)
        for rank, numbers in enumerate(np.array_split(new, self._ranks.count)):
            for number in numbers.tolist():
                shares[rank][number] = arrived[number]
                if arrived[number].conversation is not None:
                    self._homes[arrived[number].conversation] = rank
        return shares

    def _begin(self) -> None:
        """On each rank: starts afresh, on a gathered copy of the weights if they are sharded."""
        self._end(version=0)
        weights = self._weights
        if weights.is_sharded:
            pieces = weights.pieces(weights.trained | weights.frozen)
            self._own.policy = fill(weights.empty_policy(), pieces, weights.policy.device)

    def _take_turn(self, share: tuple[dict[int, Request], int]) -> tuple[Finished, int]:
        """On each rank: decodes for one turn. Returns the finished requests, and how many tokens it computed."""
        arrived, version = share
        deadline = time.monotonic() + _SECONDS_PER_TURN
        self._own.tokens_computed = 0
        finished = self._own.advance(arrived, version)
        while len(self._own) > 0 and time.monotonic() < deadline:
            finished |= self._own.advance({}, version)
        return finished, self._own.tokens_computed

    def _end(self, version: int) -> Finished:
        """On each rank: drops any gathered copy of the weights, and ends every request."""
        self._own.policy = self._weights.policy
        return self._own.stop(version)


def _merged(parts: list[Finished]) -> Finished:
    return {number: generation for part in parts for number, generation in part.items()}
