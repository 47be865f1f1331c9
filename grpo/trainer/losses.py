"""The losses, as pure functions of packed tokens.

Each gives one micro-batch's share of the loss: its sums, over counts taken from the whole update. The shares
add up to the same loss however the batch was split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.trainer.loss_config import LossConfig


@dataclass(frozen=True)
class Tokens:
    """N tokens of whole responses; every tensor is [N]. Only `logprobs` and `entropy` carry gradients."""

    logprobs: Tensor
    entropy: Tensor
    old: Tensor  # the learner's log-probs at the start of the step
    sampler: Tensor
    reference: Tensor | None
    advantages: Tensor
    response: Tensor  # which response each token is of, from 0
    length: Tensor  # the number of tokens in that response


@dataclass(frozen=True)
class Totals:
    """Counts over the whole update, responses that need no pass included."""

    tokens: int
    responses: int
    max_completion_length: int


class Surrogate(NamedTuple):
    objective: Tensor  # [N], to maximise
    clipped: Tensor  # [N], bool


def clipped_tokens(tokens: Tokens, low: float, high: float) -> Surrogate:
    """PPO's min(r A, clip(r) A), with a ratio for each token."""
    return _pessimistic((tokens.logprobs - tokens.old).exp(), tokens.advantages, low, high)


def clipped_sequences(tokens: Tokens, low: float, high: float) -> Surrogate:
    """The same with one ratio for each response: the geometric mean of its tokens'."""
    shares = (tokens.logprobs - tokens.old) / tokens.length
    log_ratios = torch.zeros_like(shares).index_add(0, tokens.response, shares)
    return _pessimistic(log_ratios.index_select(0, tokens.response).exp(), tokens.advantages, low, high)


def clipped_weights(tokens: Tokens, low: float, high: float) -> Surrogate:
    """stop_gradient(clip(r)) A log p, so that a clipped token still has a gradient."""
    ratio = (tokens.logprobs - tokens.old).detach().exp()
    return Surrogate(ratio.clamp(low, high) * tokens.advantages * tokens.logprobs, (ratio < low) | (ratio > high))


def _pessimistic(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Surrogate:
    clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
    return Surrogate(torch.where(clipped, ratio.clamp(low, high), ratio) * advantages, clipped)


def mean_of_response_means(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return (values / tokens.length).sum() / totals.responses


def mean_of_tokens(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return values.sum() / totals.tokens


def over_token_budget(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return values.sum() / (totals.responses * totals.max_completion_length)


LOSSES: dict[str, tuple[Callable[[Tokens, float, float], Surrogate], Callable[[Tensor, Tokens, Totals], Tensor]]] = {
    "grpo": (clipped_tokens, mean_of_response_means),
    "dapo": (clipped_tokens, mean_of_tokens),
    "dr_grpo": (clipped_tokens, over_token_budget),
    "gspo": (clipped_sequences, mean_of_response_means),
    "cispo": (clipped_weights, mean_of_tokens),
}


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """ref / p - log(ref / p) - 1: never negative, and KL(p, ref) on average over p's samples."""
    return torch.expm1(reference - logprobs) - (reference - logprobs)


def policy_loss(tokens: Tokens, totals: Totals, config: LossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss, and per-token figures for the metrics."""
    surrogate, aggregate = LOSSES[config.type]
    objective, clipped = surrogate(tokens, 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
    drift = tokens.old - tokens.sampler
    importance = drift.exp()
    losses = -importance.clamp(max=config.importance_cap) * objective
    figures = {
        "clip_ratio/region_mean": clipped,
        "sampling/logprob_gap": drift.abs(),
        "sampling/importance_truncated": importance > config.importance_cap,
    }
    if tokens.reference is not None:
        figures["kl"] = kl_estimate(tokens.logprobs, tokens.reference)
        losses = losses + config.beta * figures["kl"]
    loss = aggregate(losses, tokens, totals)
    if config.entropy_coef:
        loss = loss - config.entropy_coef * mean_of_tokens(tokens.entropy, tokens, totals)
    return loss, {name: values.detach() for name, values in figures.items()}
