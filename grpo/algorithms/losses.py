"""GRPO's family of losses, as pure functions of tokens.

Each gives every token its share of the update's loss, over counts that are taken from the whole update. So the shares
add up to the same loss however the batch is split.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.algorithms.config import LossConfig
from grpo.algorithms.teachers.interface import teacher_kl


@dataclass(frozen=True)
class Tokens:
    """N tokens of whole sequences; every tensor is [N]. Only `logprobs` and `entropy` carry gradients."""

    logprobs: Tensor
    entropy: Tensor
    old: Tensor  # the learner's log-probs at the start of the step
    sampler: Tensor
    reference: Tensor | None
    advantages: Tensor
    sequence: Tensor  # which sequence each token is of, from 0
    length: Tensor  # the number of tokens in its response, over all the branches of an episode
    teacher: Tensor | None = None  # its log-probs, NaN where it has none


@dataclass(frozen=True)
class Totals:
    """Counts over the whole update, responses that need no pass included."""

    tokens: int
    responses: int
    max_completion_length: int


class Surrogate(NamedTuple):
    """What a policy-gradient method makes of the ratios and advantages."""

    objective: Tensor  # [N], to maximise
    clipped: Tensor  # [N], bool


def ratios(tokens: Tokens, per_sequence: bool) -> Tensor:
    """current / old for each token: its own, or the geometric mean over its sequence.

    An episode's other branches may be in other micro-batches, so each branch has a mean of its own.
    """
    log_ratios = tokens.logprobs - tokens.old
    if not per_sequence:
        return log_ratios.exp()

    def sum_over_sequence(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, tokens.sequence, values).index_select(0, tokens.sequence)

    counts = sum_over_sequence(torch.ones_like(tokens.sequence))
    of_sequence = sum_over_sequence(log_ratios / counts).exp()
    if tokens.teacher is None:
        return of_sequence
    # GSPO-token: the same value, but each token's own advantage moves that token alone.
    return of_sequence.detach() * (tokens.logprobs - tokens.logprobs.detach()).exp()


def clipped_ratios(tokens: Tokens, ratio: Tensor, low: float, high: float) -> Surrogate:
    """PPO's min(r A, clip(r) A)."""
    clipped = ((ratio < low) & (tokens.advantages < 0)) | ((ratio > high) & (tokens.advantages > 0))
    return Surrogate(torch.where(clipped, ratio.clamp(low, high), ratio) * tokens.advantages, clipped)


def clipped_weights(tokens: Tokens, ratio: Tensor, low: float, high: float) -> Surrogate:
    """stop_gradient(clip(r)) A log p, so that a clipped token still has a gradient."""
    weights = ratio.detach().clamp(low, high)
    return Surrogate(weights * tokens.advantages * tokens.logprobs, (ratio < low) | (ratio > high))


def mean_of_response_means(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return values / tokens.length / totals.responses


def mean_of_tokens(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return values / max(totals.tokens, 1)


def over_token_budget(values: Tensor, tokens: Tokens, totals: Totals) -> Tensor:
    return values / (totals.responses * totals.max_completion_length)


class LossType(NamedTuple):
    """A built-in loss. Its surrogate must be 0 where the advantage is, since such responses get no pass."""

    surrogate: Callable[[Tokens, Tensor, float, float], Surrogate]
    average: Callable[[Tensor, Tokens, Totals], Tensor]
    is_per_sequence: bool = False  # whether its ratio always is, whatever `importance_sampling_level`


# By the names that `loss.type` takes.
LOSSES = {
    "grpo": LossType(clipped_ratios, mean_of_response_means),
    "dapo": LossType(clipped_ratios, mean_of_tokens),
    "dr_grpo": LossType(clipped_ratios, over_token_budget),
    "gspo": LossType(clipped_ratios, mean_of_response_means, is_per_sequence=True),
    "cispo": LossType(clipped_weights, mean_of_tokens),
}


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """ref / p - log(ref / p) - 1: never negative, and KL(p, ref) on average over p's samples."""
    return torch.expm1(reference - logprobs) - (reference - logprobs)


def policy_loss(
    tokens: Tokens, totals: Totals, config: LossConfig, custom: Callable[[Tokens, Tensor, Totals], Tensor] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's share of the loss, and its figures for the metrics. `custom` stands in for dapo's clipped term."""
    kind = LOSSES["dapo" if custom else config.type]
    figures = {}
    if tokens.teacher is not None:
        figures["teacher/kl"] = teacher_kl(tokens.old, tokens.teacher)
        tokens = replace(tokens, advantages=tokens.advantages - config.teacher_weight * figures["teacher/kl"])
    ratio = ratios(tokens, per_sequence=kind.is_per_sequence or config.importance_sampling_level == "sequence")
    objective, clipped = kind.surrogate(tokens, ratio, 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
    losses = custom(tokens, ratio, totals) if custom else -objective
    drift = tokens.old - tokens.sampler
    importance = drift.exp()
    if config.importance_cap:
        losses = losses * importance.clamp(max=config.importance_cap)
    figures |= {
        "clip_ratio/region_mean": clipped,
        "sampling/logprob_gap": drift.abs(),
        "sampling/importance_truncated": importance > (config.importance_cap or torch.inf),
    }
    if tokens.reference is not None:
        figures["kl"] = kl_estimate(tokens.logprobs, tokens.reference)
        if config.use_bias_correction_kl:
            figures["kl"] = figures["kl"] * ratios(tokens, per_sequence=False)
        if config.beta:
            losses = losses + config.beta * figures["kl"]
    loss = kind.average(losses, tokens, totals)
    if config.entropy_coef:
        loss = loss - config.entropy_coef * mean_of_tokens(tokens.entropy, tokens, totals)
    return loss, {name: values.detach() for name, values in figures.items()}


@dataclass(frozen=True)
class PolicyLoss:
    """`policy_loss` as the learner takes a loss: with an argument for each of the samples' arrays."""

    METRICS = ("clip_ratio/region_mean", "sampling/logprob_gap", "sampling/importance_truncated")

    config: LossConfig
    totals: Totals
    custom: Callable[[Tokens, Tensor, Totals], Tensor] | None = None

    def __call__(
        self,
        logprobs: Tensor,
        entropy: Tensor,
        sample_index: Tensor,
        advantages: Tensor,
        length: Tensor,
        sampler_logprobs: Tensor,
        ref_logprobs: Tensor | None = None,
        old_logprobs: Tensor | None = None,
        old_log_kept: Tensor | None = None,
        teacher_logprobs: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Without `old_logprobs`, no update has been made yet, and the present log-probs are the old ones."""
        if old_log_kept is not None:  # old / sampler is then a ratio of two truncated distributions
            sampler_logprobs = sampler_logprobs + old_log_kept
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old=logprobs.detach() if old_logprobs is None else old_logprobs,
            sampler=sampler_logprobs,
            reference=ref_logprobs,
            advantages=advantages,
            sequence=sample_index,
            length=length,
            teacher=teacher_logprobs,
        )
        return policy_loss(tokens, self.totals, self.config, self.custom)

    def after_truncation(
        self,
        logprobs: Tensor,
        entropy: Tensor,
        sample_index: Tensor,
        advantages: Tensor,
        length: Tensor,
        sampler_logprobs: Tensor,
        log_kept: Tensor,
        ref_logprobs: Tensor | None = None,
        teacher_logprobs: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The first pass, for a sampler whose log-probs follow top-k and top-p. Only this asks for `log_kept`."""
        return self(
            logprobs,
            entropy,
            sample_index,
            advantages,
            length,
            sampler_logprobs,
            ref_logprobs,
            old_log_kept=log_kept,
            teacher_logprobs=teacher_logprobs,
        )
