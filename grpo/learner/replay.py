"""What is kept of a `forward_backward` call, so that its gradient can be made again without its loss function."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.learner.loss import ScoreGradient
from grpo.models.packing import PADDING, MicroBatch, scored_tokens
from grpo.models.scores import Scores
from grpo.records import Ids, Image, Routing, Sample


@dataclass(frozen=True)
class _RecordedBatch:
    """A micro-batch's samples, end to end. They are copies, since the caller may use its arrays again."""

    ids: Ids
    loss_mask: NDArray[np.bool_]
    lengths: list[int]
    images: list[tuple[Image, ...]]
    routings: list[Routing | None]  # not copied, for their size
    token_types: list[Ids | None]  # the learner's own copies
    gradient: ScoreGradient


class RecordedCall:
    """A call's samples and the gradient of their scores. Recording is cheap, since few calls are ever replayed."""

    def __init__(self) -> None:
        self.batches: list[_RecordedBatch] = []

    def add(self, batch: MicroBatch, gradient: ScoreGradient) -> None:
        if batch is PADDING:
            return
        ids = [sample.ids for sample in batch.samples]
        loss_mask = np.concatenate([sample.loss_mask for sample in batch.samples])
        recorded = _RecordedBatch(
            ids=np.concatenate(ids),
            loss_mask=loss_mask,
            lengths=list(map(len, ids)),
            images=[sample.images for sample in batch.samples],
            routings=[sample.routing for sample in batch.samples],
            token_types=[sample.token_types for sample in batch.samples],
            gradient=gradient,
        )
        self.batches.append(recorded)


class Replay:
    """A recorded call as single samples, which may be packed in another way than they first were."""

    def __init__(self, call: RecordedCall) -> None:
        self.samples: list[Sample] = []
        self._gradients: list[ScoreGradient] = []
        for batch in call.batches:
            self._unpack(batch)

    def gradient(self, batch: MicroBatch, scores: Scores) -> ScoreGradient:
        """The recorded gradient of a micro-batch that was packed from `samples`."""
        gradients = [self._gradients[index] for index in batch.indices]
        if not gradients:
            return ScoreGradient(torch.zeros_like(scores.logprobs))
        logprobs = torch.cat([gradient.logprobs for gradient in gradients])
        if all(gradient.entropy is None for gradient in gradients):
            return ScoreGradient(logprobs)
        entropies = [torch.zeros_like(one.logprobs) if one.entropy is None else one.entropy for one in gradients]
        return ScoreGradient(logprobs, torch.cat(entropies))

    def _unpack(self, batch: _RecordedBatch) -> None:
        cuts = np.cumsum(batch.lengths)[:-1]
        gradient = batch.gradient
        start = 0
        parts = zip(
            np.split(batch.ids, cuts),
            np.split(batch.loss_mask, cuts),
            batch.images,
            batch.routings,
            batch.token_types,
            strict=True,
        )
        for ids, loss_mask, images, routing, token_types in parts:
            sample = Sample(ids, loss_mask, images=images, routing=routing, token_types=token_types)
            own = slice(start, start + scored_tokens(sample))
            entropy = None if gradient.entropy is None else gradient.entropy[own]
            self.samples.append(sample)
            self._gradients.append(ScoreGradient(gradient.logprobs[own], entropy))
            start = own.stop
