"""Lays a step's groups out as mini-batches, one for each update, and those as micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpo.buffer import GroupBufferEntry
from grpo.models.packing import MicroBatch, pack
from grpo.models.policy import TokenScores
from grpo.runtime.records import Response
from grpo.trainer.losses import Tokens, Totals


@dataclass(eq=False)
class Piece:
    """A micro-batch, and the log-probs that stay the same for all of a step's updates."""

    batch: MicroBatch
    advantages: list[float]
    old: Tensor | None = None  # if not set before the first pass, that pass's own
    reference: Tensor | None = None

    def tokens(self, scores: TokenScores) -> Tokens:
        if self.old is None:
            self.old = scores.logprobs.detach()
        responses, device = self.batch.responses, self.old.device
        lengths = np.array([response.loss_mask.sum() for response in responses])
        owner = np.repeat(np.arange(len(responses)), lengths)
        sampler = np.concatenate([response.logprobs[response.loss_mask] for response in responses])
        return Tokens(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old=self.old,
            sampler=torch.as_tensor(sampler, device=device),
            reference=self.reference,
            advantages=torch.as_tensor(np.array(self.advantages, np.float32)[owner], device=device),
            response=torch.as_tensor(owner, device=device),
            length=torch.as_tensor(lengths[owner], device=device),
        )


@dataclass(frozen=True, eq=False)
class MiniBatch:
    pieces: list[Piece]
    totals: Totals
    skipped: list[Response]  # in the totals, but with no gradient to compute


def mini_batch(
    groups: Sequence[GroupBufferEntry], budget: int, max_completion_length: int, skip_flat: bool
) -> MiniBatch:
    """A response with no reward is left out altogether. With `skip_flat`, one with zero advantage gets no pass."""
    pairs = (pair for group in groups for pair in zip(group.responses, group.advantages, strict=True))
    scored = [(response, advantage) for response, advantage in pairs if advantage is not None]
    totals = Totals(sum(int(response.loss_mask.sum()) for response, _ in scored), len(scored), max_completion_length)
    # One response always runs: it measures the sampler's gap, and gives Adam the zero gradient that it is owed.
    passed = [(response, advantage) for response, advantage in scored if advantage or not skip_flat] or scored[:1]
    responses = [response for response, _ in passed]
    pieces = [Piece(batch, [passed[index][1] for index in batch.indices]) for batch in pack(responses, budget)]
    seen = set(responses)
    return MiniBatch(pieces, totals, [response for response, _ in scored if response not in seen])
