"""Decoding on the fast path: one batch after another, over one prefix cache and one snapshot of the weights."""

from collections import deque

import numpy as np
import torch

from grpo.models.forwards import replaced
from grpo.models.kernels import Kernels
from grpo.models.policy import Policy
from grpo.rollout.engines.local.batch import Batch
from grpo.rollout.engines.local.prefix_cache import PrefixCache
from grpo.rollout.engines.local.projections import decoding_projections
from grpo.rollout.engines.local.request_state import RequestState, requeue

# Of the memory, the prefix cache keeps what the waiting requests reuse, up to the first share. A batch takes up to the
# second share of the rest, which leaves the cache room to grow.
_MOST_FOR_REUSE = 2 / 3
_MOST_FOR_A_BATCH = 3 / 4
_MOST_FOR_STATES = 1 / 2  # of the prefix cache, in a hybrid


class SharedPrefixDecoder:
    """The `Decoder` of the fast path, which computes each shared prefix once. It is valid until the weights change."""

    def __init__(self, policy: Policy, kernels: Kernels, waiting: deque[RequestState], memory: int) -> None:
        self._policy = policy
        self._kernels = kernels
        self._waiting = waiting
        self.memory = memory
        self._projections = decoding_projections(policy.model, memory // 2) if kernels.joined_projections else {}
        self.prefixes = PrefixCache(policy.device)
        self.batch: Batch | None = None
        self.tokens_computed = 0

    @property
    def running(self) -> list[RequestState]:
        return self.batch.running if self.batch else []

    @property
    def bytes_needed(self) -> int:
        return round(self.batch.bytes_needed / _MOST_FOR_A_BATCH) if self.batch else 0

    def step(self) -> None:
        if self.batch and self.batch.is_outgrown:
            requeue(self.running, self._waiting)
            self.batch = None
        with torch.no_grad(), self._policy.using(self._kernels), self._policy.running(), replaced(self._projections):
            has_run = self.batch is not None and self._step(self.batch)
            if not has_run and self._waiting:
                self.batch = None  # its memory is the next one's
                self._step(self._new_batch())
        if not (self.running or self._waiting):
            self.batch = None

    def _step(self, batch: Batch) -> bool:
        before = batch.tokens_computed
        has_run = batch.step()
        self.tokens_computed += batch.tokens_computed - before
        return has_run

    def _new_batch(self) -> Batch:
        """Starts a batch for the waiting requests, and divides the memory between it and the prefix cache."""
        bytes_per_token = self._policy.cache_bytes_per_token
        is_reused = np.zeros(self.prefixes.capacity, np.bool_)
        for request in self._waiting:
            is_reused[self.prefixes.find(request.keys)] = True
        reuse_bytes = min(int(is_reused.sum()) * bytes_per_token, _MOST_FOR_REUSE * self.memory)
        batch_bytes = int(_MOST_FOR_A_BATCH * (self.memory - reuse_bytes))
        self.batch = Batch(self._policy, self.prefixes, self._waiting, memory=batch_bytes)
        room = max(0, self.memory - self.batch.bytes_needed)
        state_bytes = self._policy.survey.state_bytes
        states = int(_MOST_FOR_STATES * room) // state_bytes if state_bytes else 0
        self.prefixes.limit_to((room - states * state_bytes) // bytes_per_token, states)
        return self.batch
