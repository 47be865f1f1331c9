"""Decoding on the plain path, through `generate`, which knows every model's own kind of cache."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo.models.policy import Policy
from grpo.rollout.engines.local.request_state import RequestState, requeue
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT, extend
from grpo.runtime.phases import phase


class PlainDecoder:
    """The `Decoder` for any model. It batches only prompts of equal length, since some are not exact under padding."""

    def __init__(
        self, policy: Policy, waiting: deque[RequestState], memory: int, interrupted: Callable[[], bool]
    ) -> None:
        self._policy = policy
        self._waiting = waiting
        self.memory = memory
        self._interrupted = interrupted
        self.running: list[RequestState] = []
        self.bytes_needed = 0
        self.tokens_computed = 0

    def step(self) -> None:
        """Runs one batch to its end, or to LongRoPE's switch, where it is read again as a prompt."""
        first = self._waiting[0]
        row_bytes = (len(first.context) + first.tokens_left) * self._policy.cache_bytes_per_token
        row_bytes += self._policy.text_config.vocab_size * BYTES_PER_LOGIT
        kind = len(first.context), first.distribution
        alike = [request for request in list(self._waiting) if (len(request.context), request.distribution) == kind]
        self.running = alike[: max(1, self.memory // row_bytes)]
        self.bytes_needed = row_bytes * len(self.running)
        for request in self.running:
            self._waiting.remove(request)
        with phase("decode"):
            self._generate()
        self.tokens_computed += sum(
            len(request.context) + len(request.ids_past_context) - 1 for request in self.running
        )
        requeue(self.running, self._waiting)
        self.running = []

    def _new_tokens(self) -> int:
        """The most tokens that the batch may write with one cache."""
        tokens_left = max(request.tokens_left for request in self.running)
        length = len(self.running[0].context)
        switch = self._policy.rope_switch
        return min(tokens_left, switch - length + 1) if switch and length <= switch else tokens_left

    def _generate(self) -> None:
        policy = self._policy
        ids = torch.as_tensor(np.stack([request.context for request in self.running]), device=policy.device).long()
        # `generate` would apply the checkpoint's own top-k or repetition penalty, which the learner does not.
        shipped = policy.language_model.generation_config
        policy.language_model.generation_config = GenerationConfig()
        try:
            with policy.running():
                policy.model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=self._new_tokens(),
                    logits_processor=LogitsProcessorList([self._choose]),
                    stopping_criteria=StoppingCriteriaList([self._finished]),
                )
        finally:
            policy.language_model.generation_config = shipped

    def _choose(self, _ids: Tensor, logits: Tensor) -> Tensor:
        """A logits processor that samples each row's token, and leaves greedy search no other to take."""
        rows = [row for row, request in enumerate(self.running) if not request.finish_reason]
        extend([self.running[row] for row in rows], logits[rows])
        chosen = torch.tensor([request.ids[-1:] for request in self.running], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def _finished(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """A stopping criterion: whether each row is done."""
        done = [bool(request.finish_reason) or self._interrupted() for request in self.running]
        return torch.tensor(done, device=ids.device)
