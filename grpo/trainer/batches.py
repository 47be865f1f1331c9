"""Lays a step's groups out as mini-batches, one for each update, those as the ranks' shares, and those as pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from grpo.algorithms.losses import Tokens, Totals
from grpo.buffer import GroupBufferEntry
from grpo.models.packing import PADDING, MicroBatch, model_inputs, pack, split_evenly
from grpo.models.scores import Scores, TruncatedScores
from grpo.models.transfers import upload
from grpo.records import Response


@dataclass(eq=False)
class Piece:
    """A micro-batch, and the log-probs that stay the same for all of a step's updates."""

    batch: MicroBatch
    advantages: list[float]
    head_chunks: int | None = None
    old: Tensor | None = None  # if not set before the first pass, that pass's own
    log_kept: Tensor | None = None  # from the same pass, if the sampler's log-probs are taken after top-k and top-p
    reference: Tensor | None = None

    def keep_as_old(self, scores: Scores) -> None:
        self.old = scores.logprobs.detach()
        self.log_kept = scores.log_kept if isinstance(scores, TruncatedScores) else None

    def tokens(self, scores: Scores) -> Tokens:
        if self.old is None:
            self.keep_as_old(scores)
        assert self.old is not None
        responses, device = self.batch.responses, self.old.device
        lengths = np.array([response.loss_mask.sum() for response in responses])
        owner = np.repeat(np.arange(len(responses)), lengths)
        sampler = upload(np.concatenate([response.logprobs[response.loss_mask] for response in responses]), device)
        if self.log_kept is not None:  # old / sampler is then a ratio of two truncated distributions
            sampler = sampler + self.log_kept
        return Tokens(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old=self.old,
            sampler=sampler,
            reference=self.reference,
            advantages=upload(np.array(self.advantages, np.float32)[owner], device),
            response=upload(owner, device),
            length=upload(lengths[owner], device),
        )

    def split(self, budget: int) -> list["Piece"]:
        """The parts keep their log-probs: after an update the old ones could not be computed again."""
        lengths = [int(response.loss_mask.sum()) for response in self.batch.responses]

        def own(values: Tensor | None, part: MicroBatch) -> Tensor | None:
            if values is None:
                return None
            by_response = values.split(lengths)
            return torch.cat([by_response[index] for index in part.indices])

        return [
            Piece(
                part,
                [self.advantages[index] for index in part.indices],
                old=own(self.old, part),
                log_kept=own(self.log_kept, part),
                reference=own(self.reference, part),
            )
            for part in pack(self.batch.responses, budget)
        ]


@dataclass(frozen=True, eq=False)
class MiniBatch:
    responses: list[Response]
    advantages: list[float]
    totals: Totals
    skipped: list[Response]  # in the totals, but with no gradient to compute

    def shares(self, ranks: int) -> list["MiniBatch"]:
        """With about the same number of tokens to compute, a shared prefix counted once. A group may be split."""
        if ranks == 1:
            return [self]
        return [
            MiniBatch(
                [replace(self.responses[index], prompt="", text="", scores={}, extras={}) for index in part],
                [self.advantages[index] for index in part],
                self.totals,
                [] if rank else self.skipped,
            )
            for rank, part in enumerate(split_evenly([model_inputs(one) for one in self.responses], ranks))
        ]

    def pieces(self, budget: int) -> list[Piece]:
        batches = pack(self.responses, budget)
        return [Piece(batch, [self.advantages[index] for index in batch.indices]) for batch in batches]


def padded(pieces: list[Piece], count: int) -> list[Piece]:
    return pieces + [Piece(PADDING, [0.0]) for _ in range(count - len(pieces))]


def mini_batch(
    groups: Sequence[GroupBufferEntry], max_completion_length: int, skip_flat: bool, mask_truncated: bool = False
) -> MiniBatch:
    """A response with no reward is left out altogether. With `skip_flat`, one with zero advantage gets no pass.

    With `mask_truncated`, one that was cut off counts as a response of no tokens.
    """
    pairs = (pair for group in groups for pair in zip(group.responses, group.advantages, strict=True))
    scored = [(response, advantage) for response, advantage in pairs if advantage is not None]
    kept = [pair for pair in scored if not (mask_truncated and pair[0].finish_reason == "length")]
    totals = Totals(sum(int(response.loss_mask.sum()) for response, _ in kept), len(scored), max_completion_length)
    # One response runs even so, to measure the sampler's gap.
    passed = [(response, advantage) for response, advantage in kept if advantage or not skip_flat] or kept[:1]
    responses = [response for response, _ in passed]
    seen = set(responses)
    skipped = [response for response, _ in scored if response not in seen]
    return MiniBatch(responses, [advantage for _, advantage in passed], totals, skipped)
