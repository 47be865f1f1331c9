"""Supervised fine-tuning: the mean negative log-probability of the tokens whose mask is on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from grpo.learner.learner import Learner
from grpo.models.packing import scored_tokens
from grpo.records import Sample
from grpo.runtime.chunks import chunks_of

_TOKENS_PER_CALL = 262_144  # of a held-out set, which is never held whole


def sft_loss(logprobs: Tensor, weight: Tensor, sample_index: Tensor) -> Tensor:
    """Each token's loss. Naming `sample_index` gets it a whole micro-batch in one call."""
    return -weight * logprobs


def weighted_by_token(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with the `weight` that makes the sum of `sft_loss` a mean over their tokens."""
    weight = 1 / sum(map(scored_tokens, samples))
    return [replace(sample, arrays={"weight": weight}) for sample in samples]


def held_out_metrics(learner: Learner, samples: Iterable[Sample]) -> dict[str, float]:
    """The `loss` and the `entropy`, each a mean over all the tokens whose mask is on."""
    loss = 0.0
    entropy = 0.0
    tokens = 0
    for chunk in chunks_of(samples, lambda sample: len(sample.ids), _TOKENS_PER_CALL):
        result = learner.forward(weighted_by_token(chunk), sft_loss)
        count = sum(map(scored_tokens, chunk))
        loss += count * result.loss
        entropy += count * result.metrics["entropy"]
        tokens += count
    return {"loss": loss / tokens, "entropy": entropy / tokens}
