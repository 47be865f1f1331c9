"""Decoding on the plain path, through `generate`, which knows every model's own kind of cache."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo.models.policy import Policy
from grpo.rollout.local.sampling import BYTES_PER_LOGIT, Draft, extend
from grpo.runtime.phases import phase


class PlainDecoder:
    """Batches only prompts of equal length, since not every architecture is exact under padding."""

    def __init__(self, policy: Policy, waiting: deque[Draft], memory: int, interrupted: Callable[[], bool]) -> None:
        self._policy, self._waiting, self._memory, self._interrupted = policy, waiting, memory, interrupted
        self._batch: list[Draft] = []

    def step(self) -> bool:
        """Runs one batch to its end. Returns whether there was any."""
        if not self._waiting:
            return False
        first = self._waiting[0]
        row = (len(first.context) + first.allowance) * self._policy.cache_bytes_per_token
        row += self._policy.text_config.vocab_size * BYTES_PER_LOGIT
        alike = [draft for draft in list(self._waiting) if len(draft.context) == len(first.context)]
        self._batch = alike[: max(1, self._memory // row)]
        for draft in self._batch:
            self._waiting.remove(draft)
        with phase("decode"):
            self._generate()
        return True

    def _generate(self) -> None:
        policy = self._policy
        ids = torch.as_tensor(np.stack([draft.context for draft in self._batch]), device=policy.device).long()
        # `generate` would apply the checkpoint's own top-k or repetition penalty, which the learner does not.
        shipped, policy.language_model.generation_config = policy.language_model.generation_config, GenerationConfig()
        try:
            with policy.running(), policy.autocast():
                policy.model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(draft.allowance for draft in self._batch),
                    logits_processor=LogitsProcessorList([self._choose]),
                    stopping_criteria=StoppingCriteriaList([self._finished]),
                )
        finally:
            policy.language_model.generation_config = shipped

    def _choose(self, _ids: Tensor, logits: Tensor) -> Tensor:
        """Samples, then leaves greedy search no other token to take."""
        rows = [row for row, draft in enumerate(self._batch) if not draft.finish_reason]
        extend([self._batch[row] for row in rows], logits[rows].float())
        chosen = torch.tensor([draft.ids[-1:] for draft in self._batch], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def _finished(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        done = [bool(draft.finish_reason) or self._interrupted() for draft in self._batch]
        return torch.tensor(done, device=ids.device)
